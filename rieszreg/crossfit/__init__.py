"""Folds, their sums, and the out-of-fold regression and representer."""
