"""Rows of data to the dictionary b(X), the same for observed and counterfactual rows."""
