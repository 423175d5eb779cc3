site_name: rieszreg
site_description: Debiased machine learning with formulas, regression tables and honest bands
# Links name files, so the built site also opens from a folder.
use_directory_urls: false

theme:
  name: material
  font: false # the site fetches nothing from the network
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

nav:
  - Home: index.md
  - Estimating:
      - From design to formula: designs.md
      - Formulas: formulas.md
      - Data: data.md
      - Estimands: estimands.md
      - Fixed effects: fixed-effects.md
      - Instruments: instruments.md
      - Curves and bands: bands.md
      - Difference-in-differences: did.md
      - Synthetic control: synth.md
      - Bounds for trends: trend-bounds.md
      - Several outcomes and quantiles: outcomes.md
      - Whom to treat: targeting.md
      - Regression discontinuity: rd.md
      - Mediation: mediation.md
      - Attrition: attrition.md
      - Other populations and gaps: populations.md
      - Ratios: ratios.md
      - Treatments over time: sequences.md
      - Survival: survival.md
      - Counts and binary outcomes: counts.md
      - Your own functional: custom.md
      - Large data: large-data.md
  - Checking and reporting:
      - Surveys, time series and maps: errors.md
      - Diagnostics and sensitivity: diagnostics.md
      - Tables and figures: tables.md
  - Background:
      - The method: method.md
      - Benchmarks: benchmarks.md
      - Coming from other packages: coming-from.md
  - Reference: reference.md
  - API: api.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            separate_signature: true

validation:
  omitted_files: warn
  anchors: warn
