"""Fit PyMC models by matching statistics of the data."""

from pymc_moments.common import MomentsWarning
from pymc_moments.simulation.marks import batched

__all__ = [
    "MomentsWarning",
    "batched",
]
