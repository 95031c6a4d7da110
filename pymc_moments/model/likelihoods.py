"""Simulator likelihoods as samplers see them: arrays in, noisy log-likelihoods out.

Both kinds work in three stages, so that samplers can anneal without simulating again:
``outcomes`` reduces simulations to what is worth keeping, ``scores`` applies the current scales,
and ``log_value`` applies a width, which is epsilon for ABC and a temperature otherwise.
"""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.common import check_choice, check_count, check_fits, is_auto
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.numerics.distances import (
    NORMS,
    decorrelation,
    robust_scale,
    tightening,
    trimmed_covariance,
)
from pymc_moments.numerics.kernels import KERNELS, log_mean_kernel
from pymc_moments.numerics.relevance import MOST_ROWS, informative_weights
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.simulation import Simulation

# Scales are learned from at most this many simulations.
MOST_SCALE_ROWS = 20_000
MOST_DECORRELATED = 1000


@dataclass(frozen=True)
class ABCSettings:
    """The options of `pymc_moments.ABC`."""

    kernel: str
    epsilon: Any
    distance: str | Callable[..., Any]
    scale: Any
    n_sim: int

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        check_count("n_sim", self.n_sim)
        if not callable(self.distance):
            check_choice("distance", self.distance, NORMS)
        if is_auto(self.epsilon):
            return
        if not isinstance(self.epsilon, numbers.Real) or not 0 <= float(self.epsilon) < np.inf:
            raise ValueError(
                f"epsilon must be 'auto' or one finite number of at least 0, got {self.epsilon!r}. "
                "For a width of its own on each statistic, use scale."
            )
        if self.epsilon == 0 and self.kernel != "uniform":
            raise ValueError(
                f"The {self.kernel} kernel needs epsilon above 0. For exact matches, use "
                "kernel='uniform'."
            )

    def bind(self, name: str, simulation: Simulation) -> "ABCLikelihood":
        """Apply the options to the observed statistics."""
        return ABCLikelihood(name, simulation, self)


class Discrepancy:
    """How far simulated statistics are from the observed ones, and what a kernel makes of that.

    Attributes
    ----------
    width : float or None
        The final epsilon, or None until a pilot run has chosen it.
    scale : ndarray
        What each statistic is divided by.
    learns_scale : bool
        Whether simulations may still change the scale.
    """

    def __init__(
        self, name: str, names: tuple[str, ...], observed: np.ndarray, settings: ABCSettings
    ) -> None:
        self.name, self.names, self.observed, self.settings = name, names, observed, settings
        self.width = None if is_auto(settings.epsilon) else float(settings.epsilon)
        self.scale = np.ones(len(names))
        self._rotation: np.ndarray | None = None
        self._weights: np.ndarray | None = None
        self.whitens = settings.distance == "mahalanobis"
        if self.whitens and len(names) > MOST_DECORRELATED:
            raise ValueError(
                f"The Mahalanobis distance takes at most {MOST_DECORRELATED:,} statistics, but "
                f"{name!r} has {len(names):,}. Give a summary with fewer."
            )
        if settings.scale is None:
            # A user's distance gives the statistics a meaning that scaling would destroy.
            self.learns_scale = self.whitens or (
                self.width is None and not callable(settings.distance)
            )
        else:
            self.learns_scale = is_auto(settings.scale)
            if not self.learns_scale:
                self._set_scale(settings.scale)

    @property
    def settled(self) -> bool:
        """Whether no setting awaits a pilot run."""
        return self.width is not None and not self.learns_scale

    def scores(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the (rows, n_sim) distances. A failed simulation is infinitely far."""
        statistics = outcomes.reshape(-1, outcomes.shape[-1])
        observed, distance = self.observed, self.settings.distance
        with np.errstate(all="ignore"):
            if callable(distance):
                distances = _user_distances(
                    distance, statistics / self.scale, observed / self.scale
                )
            else:
                gaps = (statistics - observed) / self.scale
                distances = NORMS[distance](
                    gaps if self._rotation is None else gaps @ self._rotation
                )
        distances[np.isnan(distances)] = np.inf
        return distances.reshape(outcomes.shape[:2])

    def log_value(self, scores: np.ndarray, width: float) -> np.ndarray:
        """Return the log-likelihood estimates at an epsilon."""
        return log_mean_kernel(self.settings.kernel, scores, width)

    def learn_scale(self, outcomes: np.ndarray, points: np.ndarray | None = None) -> bool:
        """Fit the scale to simulations, and tell whether enough of them had succeeded.

        Given their `points`, an automatic epsilon also weights statistics by their information.
        """
        statistics = outcomes.reshape(-1, outcomes.shape[-1])
        rows = np.flatnonzero(~np.isnan(statistics[:, 0]))[:MOST_SCALE_ROWS]
        statistics, sample = statistics[rows], statistics[rows[:MOST_ROWS]]
        if len(sample) < 10 + 2 * sample.shape[1] * self.whitens:
            return False
        self.scale = robust_scale(sample, self.observed)
        if self.whitens:
            self._rotation = decorrelation(trimmed_covariance(sample / self.scale))
        elif points is not None and self.width is None:
            scaled = (statistics - self.observed) / self.scale
            points = points[rows // outcomes.shape[1]]
            self._weights = informative_weights(points, scaled, self._weights)
            weights = self.weights
            self.scale = self.scale / weights / tightening(scaled * weights, weights > 0.5)
        return True

    @property
    def weights(self) -> np.ndarray:
        """How far each statistic counts for its information, up to 1."""
        return np.ones(len(self.names)) if self._weights is None else self._weights

    def _set_scale(self, scale: Any) -> None:
        names = self.names
        if isinstance(scale, pd.Series) and scale.index.inferred_type == "string":
            scale = scale.to_dict()
        if isinstance(scale, Mapping):
            stems = [name if name in scale else name.rpartition("[")[0] for name in names]
            if set(stems) != set(scale):
                raise ValueError(f"scale has the keys {list(scale)}; give one for each of {names}.")
            scale = [scale[stem] for stem in stems]
        if isinstance(scale, str):
            raise ValueError(f"scale must be None, 'auto' or positive numbers, got {scale!r}.")
        values = np.asarray(scale, dtype=float)
        if self.whitens and values.shape == (len(names), len(names)):
            if np.isfinite(values).all() and np.allclose(values, values.T, atol=0):
                self._rotation = decorrelation(values)
                if self._rotation.shape == values.shape:
                    return
            raise ValueError(f"scale must be a positive definite covariance, got {scale!r}.")
        if values.size not in (1, len(names)):
            raise ValueError(
                f"scale has {values.size} values for {len(names)} statistic(s). Give one number, "
                "or one for each statistic."
            )
        if not (np.isfinite(values) & (values > 0)).all():
            raise ValueError(f"scale must be positive and finite, got {scale!r}.")
        self.scale = self.scale * values.ravel()


class ABCLikelihood(Discrepancy):
    """The mean kernel value of `n_sim` simulations."""

    def __init__(self, name: str, simulation: Simulation, settings: ABCSettings) -> None:
        super().__init__(name, simulation.names, simulation.observed, settings)
        self.simulation = simulation
        self.n_sim = int(settings.n_sim)
        check_fits(
            1000 * self.n_sim * len(self.names),
            f"A thousand particles with n_sim={self.n_sim:,} and {len(self.names):,} statistics",
            "Give a summary with fewer statistics, or a smaller n_sim.",
        )

    def outcomes(self, statistics: np.ndarray) -> np.ndarray:
        """Keep the (rows, n_sim, statistics) array whole, since scales may change."""
        return statistics


def _user_distances(
    distance: Callable[..., Any], statistics: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    distances = np.full(len(statistics), np.inf)
    succeeded = ~np.isnan(statistics[:, 0])
    simulated = statistics[succeeded]
    if len(simulated) == 0:
        return distances
    copies = np.tile(observed, (len(simulated), 1))
    found = (
        distance(simulated, copies) if is_batched(distance) else [*map(distance, simulated, copies)]
    )
    values = np.asarray(found, dtype=float)
    if values.size != len(simulated):
        raise ValueError(
            f"distance(simulated, observed) must give one number for each simulation, but gave "
            f"shape {values.shape} for {len(simulated)} of them."
        )
    if (values < 0).any():
        raise ValueError(
            f"The distance returned {np.nanmin(values)}, but must never be negative. Return 0 for "
            "a perfect match and more for worse ones."
        )
    distances[succeeded] = values.ravel()
    return distances


type Likelihood = ABCLikelihood | SyntheticEstimator
