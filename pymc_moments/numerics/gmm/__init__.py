"""Moment conditions on arrays: covariances, weights and the search."""
