"""Covariance, intervals, bands and tests, written once against the scores."""
