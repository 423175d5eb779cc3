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
      - Curves and bands: bands.md
      - Your own functional: custom.md
      - Large data: large-data.md
  - Designs:
      - Fixed effects: fixed-effects.md
      - Difference-in-differences: did.md
      - Bounds for trends: trend-bounds.md
      - Synthetic control: synth.md
      - Instruments: instruments.md
      - Regression discontinuity: rd.md
      - Treatments over time: sequences.md
  - Outcomes:
      - Several outcomes and quantiles: outcomes.md
      - Ratios: ratios.md
      - Counts and binary outcomes: counts.md
      - Attrition: attrition.md
      - Survival: survival.md
  - Further questions:
      - Whom to treat: targeting.md
      - Mediation: mediation.md
      - Other populations and gaps: populations.md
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
