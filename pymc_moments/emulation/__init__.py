"""Synthetic likelihoods learned across parameter values."""
