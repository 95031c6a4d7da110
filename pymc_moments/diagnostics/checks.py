"""Checks of a finished fit. Each returns a `Check`, with labelled data, a verdict and a plot.

`pymc_moments.diagnose` runs all that apply.
"""

from pymc_moments.diagnostics.check import Check
from pymc_moments.diagnostics.estimates import moments
from pymc_moments.diagnostics.predictive import identification, misfit
from pymc_moments.diagnostics.ranks import calibration
from pymc_moments.diagnostics.sampling import sampling
from pymc_moments.diagnostics.synthetic import noise, normality
from pymc_moments.diagnostics.tolerance import annealing, epsilon

__all__ = [
    "Check",
    "annealing",
    "calibration",
    "epsilon",
    "identification",
    "misfit",
    "moments",
    "noise",
    "normality",
    "sampling",
]
