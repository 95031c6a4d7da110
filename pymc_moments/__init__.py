"""Fit PyMC models by matching statistics of the data."""

from typing import Any

from pymc_moments import generative, summaries
from pymc_moments.common import MomentsWarning
from pymc_moments.emulation.emulator import Emulator, emulate, sample_emulated
from pymc_moments.estimation.classical import mom
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.generalised import gmm, linear_gmm
from pymc_moments.estimation.simulated import smm
from pymc_moments.generative.image_model import image_statistics
from pymc_moments.generative.sound_model import cochleagram, sound_statistics
from pymc_moments.model.convert import from_simulator
from pymc_moments.model.distributions import ABC, SyntheticLikelihood
from pymc_moments.model.moment_likelihood import MomentLikelihood
from pymc_moments.population.evaluation import log_likelihood
from pymc_moments.population.evidence import compare_abc
from pymc_moments.population.sampling import sample_abc
from pymc_moments.population.table import ReferenceTable, reference_table
from pymc_moments.simulation.functions import SimulationError
from pymc_moments.simulation.marks import batched
from pymc_moments.steps.methods import ABCMetropolis, SyntheticMetropolis

__all__ = [
    "ABC",
    "ABCMetropolis",
    "Emulator",
    "Estimate",
    "MomentLikelihood",
    "MomentsWarning",
    "ReferenceTable",
    "SimulationError",
    "SyntheticLikelihood",
    "SyntheticMetropolis",
    "batched",
    "cochleagram",
    "compare_abc",
    "emulate",
    "from_simulator",
    "gmm",
    "image_statistics",
    "linear_gmm",
    "log_likelihood",
    "mom",
    "reference_table",
    "sample_abc",
    "sample_emulated",
    "smm",
    "sound_statistics",
    "summaries",
]
__all__ += generative.__all__


def __getattr__(name: str) -> Any:
    if name in generative.__all__:
        return getattr(generative, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
