"""Fit PyMC models by matching statistics of the data."""

from typing import Any

from pymc_moments import generative, summaries
from pymc_moments.common import MomentsWarning
from pymc_moments.estimation.classical import mom
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.generalised import gmm, linear_gmm
from pymc_moments.model.moment_likelihood import MomentLikelihood
from pymc_moments.simulation.marks import batched

__all__ = [
    "Estimate",
    "MomentLikelihood",
    "MomentsWarning",
    "batched",
    "gmm",
    "linear_gmm",
    "mom",
    "summaries",
]
__all__ += generative.__all__


def __getattr__(name: str) -> Any:
    if name in generative.__all__:
        return getattr(generative, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
