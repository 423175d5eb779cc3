"""From a formula and data to checked studies, ready to be cross-fitted."""
