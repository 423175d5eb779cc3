"""Tables and plots, drawn from plain data."""
