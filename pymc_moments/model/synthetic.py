"""The synthetic likelihood as samplers see it, in the three stages of `likelihoods`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_moments.common import check_choice, check_count, is_auto, warn
from pymc_moments.numerics.synthetic import ESTIMATORS, log_synthetic_likelihood, redundant_columns
from pymc_moments.simulation.simulation import Simulation


@dataclass(frozen=True)
class SyntheticSettings:
    """The options of `pymc_moments.SyntheticLikelihood`."""

    n_sim: Any
    estimator: str

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        if not is_auto(self.n_sim):
            check_count("n_sim", self.n_sim, minimum=2)

    def bind(self, name: str, simulation: Simulation) -> "SyntheticEstimator":
        """Apply the options to the observed statistics."""
        return SyntheticEstimator(name, simulation, self)


class SyntheticEstimator:
    """A density for the observed statistics, fitted to `n_sim` simulations.

    Attributes
    ----------
    width : float
        The final temperature.
    fewest : int
        The smallest number of simulations that gives a density at all.
    """

    width: float | None = 1.0

    def __init__(self, name: str, simulation: Simulation, settings: SyntheticSettings) -> None:
        self.name = name
        self.simulation = simulation
        self.settings = settings
        n_statistics = len(simulation.names)
        self.fewest = n_statistics + 1
        # Fewer simulations widen the posterior, even where the estimate is quiet.
        self.least_automatic = max(50, n_statistics + 10)
        self.n_sim = self.least_automatic if is_auto(settings.n_sim) else int(settings.n_sim)
        self._kept: np.ndarray | slice = slice(None)
        if self.n_sim < self.fewest:
            raise ValueError(
                f"n_sim={self.n_sim} cannot give a covariance for {n_statistics} statistics. Use "
                f"at least {self.least_automatic}, or 'auto'."
            )

    @property
    def settled(self) -> bool:
        """Whether no setting awaits a pilot run."""
        return not is_auto(self.settings.n_sim)

    def outcomes(self, statistics: np.ndarray) -> np.ndarray:
        """Reduce (rows, n_sim, statistics) to one log-likelihood estimate a row."""
        return log_synthetic_likelihood(
            ESTIMATORS[self.settings.estimator],
            statistics[:, :, self._kept],
            self.simulation.observed[self._kept],
            self.fewest,
        )

    def scores(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the estimates, which no scale affects."""
        return outcomes

    def log_value(self, scores: np.ndarray, width: float) -> np.ndarray:
        """Return the log-likelihood estimates at a temperature."""
        return scores / min(width, np.finfo(float).max)

    def drop_redundant(self, statistics: np.ndarray) -> None:
        """Drop statistics that copy others, and name those that are constant in every simulation.

        `statistics` holds repeated simulations at several parameter values.
        """
        names, observed = np.array(self.simulation.names), self.simulation.observed
        succeeded = ~np.isnan(statistics[:, :, 0])
        if succeeded.sum() - succeeded.any(axis=1).sum() < 2 * self.fewest:
            return
        pooled = statistics[succeeded]
        constant = (pooled == pooled[0]).all(axis=0)
        if (impossible := constant & (pooled[0] != observed)).any():
            raise ValueError(
                f"The statistics {names[impossible].tolist()} of {self.name!r} are constant at "
                f"{pooled[0, impossible]} in simulations, but observed at {observed[impossible]}. "
                "Remove them from the summary, or change the model so that it can produce them."
            )
        copies = redundant_columns(pooled[None]) & ~constant
        if (noiseless := redundant_columns(statistics) & ~copies & ~constant).any():
            raise ValueError(
                f"The statistics {names[noiseless].tolist()} of {self.name!r} follow from the "
                "parameters and the other statistics without noise, so they have no density. Add "
                "observation noise to the simulator, remove them, or use pmm.ABC."
            )
        if (copies | constant).any():
            warn(
                f"Dropped the statistics {names[copies | constant].tolist()} of {self.name!r}: "
                "they are constant, or duplicate others. Remove them from the summary."
            )
            # A constant one stays as a point mass, in case it varies where the pilot did not look.
            self._kept = np.flatnonzero(~copies)
