"""Checks and plots of a finished fit."""

from pymc_moments.diagnostics import checks

__all__ = ["checks"]
