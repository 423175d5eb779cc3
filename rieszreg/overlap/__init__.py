"""Whether the data identify an effect, and trimming to the rows where they do."""
