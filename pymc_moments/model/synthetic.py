"""The synthetic likelihood as samplers see it, in the three stages of `likelihoods`."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pymc_moments.common import check_choice, check_count, check_fits, is_auto, warn
from pymc_moments.numerics import synthetic
from pymc_moments.numerics.copula import semiparametric
from pymc_moments.numerics.discrete import (
    contradicted,
    floored,
    minding_ties,
    normal_where_narrow,
    pinned,
    widened,
)
from pymc_moments.numerics.mismatch import fit_inflation, forgiving
from pymc_moments.numerics.ruler import Ruler, has_atoms, measure, unrounded, untied
from pymc_moments.numerics.synthetic import log_synthetic_likelihood, redundant_columns
from pymc_moments.numerics.whitening import (
    TOLERATED_LOSS,
    fit_whitening,
    largest_penalty,
    share_lifted,
)
from pymc_moments.simulation.simulation import Simulation

# Beyond this, the simulations that a whitening needs no longer fit in memory.
MOST_WHITENED = 300
# A smaller penalty saves under half of the simulations, and means that correlations change so much
# that its cost is underrated.
LEAST_PENALTY = 0.3


@dataclass(frozen=True)
class SyntheticSettings:
    """The options of `pymc_moments.SyntheticLikelihood`."""

    n_sim: Any
    estimator: str
    penalty: Any = "auto"

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, ESTIMATORS)
        if not is_auto(self.n_sim):
            check_count("n_sim", self.n_sim, minimum=2)
        if is_auto(self.penalty):
            return
        if self.estimator != "shrinkage":
            raise ValueError(
                f"penalty={self.penalty!r} needs estimator='shrinkage', got {self.estimator!r}."
            )
        if not isinstance(self.penalty, numbers.Real) or not 0 < float(self.penalty) <= 1:
            raise ValueError(
                f"penalty must be 'auto' or a number above 0 and at most 1, got {self.penalty!r}. "
                "For no shrinkage, use estimator='gaussian'."
            )

    def bind(self, name: str, simulation: Simulation) -> "SyntheticEstimator":
        """Apply the options to the observed statistics."""
        return ESTIMATORS[self.estimator](name, simulation, self)


class SyntheticEstimator:
    """A normal density for the observed statistics, fitted to `n_sim` simulations.

    Attributes
    ----------
    width : float
        The final temperature.
    fewest : int
        The smallest number of simulations that gives a density at all.
    least_automatic : int
        The smallest that a pilot run may choose. Fewer distort the posterior, even where the
        estimate is quiet.
    searching : bool
        Whether a pilot run is still looking for the posterior, for which some estimators use a
        stand-in.
    learns : bool
        Whether the pilot run must call `learn` on the posterior. For counts, it does so anyway.
    """

    width: float | None = 1.0
    searching = False
    learns: ClassVar[bool] = False
    _floor: ClassVar[int] = 50

    def __init__(self, name: str, simulation: Simulation, settings: SyntheticSettings) -> None:
        self.name = name
        self.simulation = simulation
        self.settings = settings
        n_statistics = len(simulation.names)
        self.fewest = self._fewest(n_statistics)
        self.least_automatic = max(self._floor, self.fewest + 9)
        self.n_sim = self.least_automatic if is_auto(settings.n_sim) else int(settings.n_sim)
        self._kept: np.ndarray | slice = slice(None)
        self._ruler = Ruler(simulation.observed, np.zeros(n_statistics), np.ones(n_statistics))
        self._continuous = True
        check_fits(
            3 * max(self.n_sim, n_statistics) * n_statistics,
            f"One estimate from {self.n_sim:,} simulations of {n_statistics:,} statistics",
            "Give a summary with fewer statistics, or a smaller n_sim.",
        )
        if self.n_sim < self.fewest:
            other = " estimator='shrinkage' needs fewer." if self.fewest > 20 else ""
            raise ValueError(
                f"n_sim={self.n_sim} cannot give the {settings.estimator} estimate for "
                f"{n_statistics} statistics. Use at least {self.least_automatic}, or 'auto'.{other}"
            )

    @property
    def settled(self) -> bool:
        """Whether no setting awaits a pilot run."""
        return not (is_auto(self.settings.n_sim) or self.learns)

    @property
    def learned(self) -> dict[str, Any]:
        """What a pilot run has learned, for results to record."""
        return {}

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Estimate the log density from the statistics that are kept, none of which failed."""
        return synthetic.gaussian(statistics, observed)

    def lesson_size(self, temperature: float) -> int:
        """Return the simulations that `learn` wants at each point, or 0 if it has no use now."""
        if self._continuous or temperature == np.inf:
            return 0
        return max(100, 2 * len(self.simulation.names))

    def learn(self, statistics: np.ndarray, temperature: float) -> bool:
        """Adapt to simulations at draws from a tempered posterior. Tell whether much changed."""
        if self._continuous:
            return False
        before, observed = self.outcomes(statistics), self._ruler.observed
        self._measure(statistics)
        same = np.allclose(before, self.outcomes(statistics), rtol=0, atol=0.05)
        return not (same and np.array_equal(observed, self._ruler.observed))

    def outcomes(self, statistics: np.ndarray) -> np.ndarray:
        """Reduce (rows, n_sim, statistics) to one log-likelihood estimate a row."""
        density = partial(minding_ties, self._for_counts, self._ruler.stepped)
        values = log_synthetic_likelihood(
            density, self._in_units(statistics), self._observed, self.fewest
        )
        return values - np.log(self._ruler.units).sum()

    def scores(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the estimates, which no scale affects."""
        return outcomes

    def log_value(self, scores: np.ndarray, width: float) -> np.ndarray:
        """Return the log-likelihood estimates at a temperature."""
        return scores / min(width, np.finfo(float).max)

    def survey(self, statistics: np.ndarray, scattered: np.ndarray) -> None:
        """Find the steps of counts, drop statistics that copy others, and name constant ones.

        `statistics` holds repeated simulations at several parameter values, and `scattered` single
        ones at many more, which show what happens only in a corner of the prior.
        """
        scattered = scattered[~np.isnan(scattered[:, 0])]
        self._drop_redundant(statistics, scattered)
        observed, kept = self.simulation.observed[self._kept], statistics[..., self._kept]
        self._ruler = Ruler(observed, np.zeros(len(observed)), _usual_sd(kept))
        samples = [*successes_at_each_point(kept), scattered[:, self._kept]]
        self._continuous = not has_atoms(samples, observed)
        if not self._continuous:
            self._ruler = measure(samples, self._ruler)

    def _drop_redundant(self, statistics: np.ndarray, scattered: np.ndarray) -> None:
        names, sd = np.array(self.simulation.names), _usual_sd(statistics)
        succeeded = ~np.isnan(statistics[:, :, 0])
        if succeeded.sum() - succeeded.any(axis=1).sum() < 2 * (len(names) + 1):
            return
        pooled = np.concatenate([statistics[succeeded], scattered])
        observed = unrounded(pooled, self.simulation.observed)
        constant = (pooled == pooled[0]).all(axis=0)
        if (impossible := constant & (pooled[0] != observed)).any():
            raise ValueError(
                f"The statistics {names[impossible].tolist()} of {self.name!r} are constant at "
                f"{pooled[0, impossible]} in simulations, but observed at {observed[impossible]}. "
                "Remove them from the summary, or change the model so that it can produce them."
            )
        # Of shares that sum to 1, keep any point mass: rounding may hide it in the others' sum.
        order = np.argsort(~(statistics == observed).all(axis=1).any(axis=0), kind="stable")
        copies = redundant_columns(pooled[None, :, order])[order.argsort()] & ~constant
        # A copy that the data contradict is a copy in part of the prior only.
        copies &= ~contradicted(pooled, observed, copies, sd)
        noiseless = redundant_columns(statistics) & ~redundant_columns(statistics[succeeded][None])
        if noiseless.any():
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

    def _measure(self, statistics: np.ndarray) -> None:
        """Measure the steps again: those of the prior may be far from those at the data."""
        kept = statistics[..., self._kept]
        if samples := successes_at_each_point(kept):
            ruler = measure(samples, self._ruler)
            self._ruler = replace(ruler, spreads=_usual_sd(untied(kept, ruler.ties)))

    def _for_counts(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Apply `density`, with no probability above 1 for the statistics that have steps."""
        return self.density(widened(statistics, self._ruler.stepped)[0], observed)

    def _in_units(self, statistics: np.ndarray) -> np.ndarray:
        """Return the kept statistics, in units of their steps, or else of their spread."""
        return self._ruler.read(statistics[..., self._kept])

    @property
    def _observed(self) -> np.ndarray:
        return self._ruler.target

    def _fewest(self, n_statistics: int) -> int:
        return n_statistics + 1

    def _successes(self, statistics: np.ndarray, fewest: int) -> Sequence[np.ndarray]:
        """Return the kept statistics of each point at which at least `fewest` succeeded."""
        return [self._in_units(sample) for sample in successes_at_each_point(statistics, fewest)]


def successes_at_each_point(statistics: np.ndarray, fewest: int = 1) -> list[np.ndarray]:
    """Return the simulations that succeeded, at each point with at least `fewest`."""
    samples = (rows[~np.isnan(rows[:, 0])] for rows in statistics)
    return [sample for sample in samples if len(sample) >= fewest]


def _usual_sd(statistics: np.ndarray) -> np.ndarray:
    """Return each statistic's median sd at one point, among those where it varies; or else 1."""
    with np.errstate(all="ignore"):
        sd = np.ma.masked_invalid(statistics - statistics[:, :1]).std(axis=1)
    return np.ma.median(np.ma.masked_equal(np.ma.masked_invalid(sd), 0), axis=0).filled(1.0)


class UnbiasedEstimator(SyntheticEstimator):
    """Ghurye and Olkin's estimate of the normal density."""

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Search with the plain estimate, since this one is zero over most of a wide prior."""
        estimate = synthetic.gaussian if self.searching else synthetic.unbiased
        return estimate(statistics, observed)

    def _fewest(self, n_statistics: int) -> int:
        return n_statistics + 4


class RobustEstimator(SyntheticEstimator):
    """A normal density that outlying simulations hardly move."""

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Estimate the log density."""
        return synthetic.robust(statistics, observed, partial(floored, stepped=self._ruler.stepped))

    def _for_counts(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        return self.density(statistics, observed)


class SemiparametricEstimator(SyntheticEstimator):
    """Kernel density estimates, joined by a Gaussian copula."""

    _floor = 200

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Estimate the log density."""
        return semiparametric(statistics, observed)

    def _for_counts(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        return normal_where_narrow(self.density, self._ruler.stepped, statistics, observed)


class ShrinkageEstimator(SyntheticEstimator):
    """A normal density with shrunken correlations, on axes that a pilot run chooses.

    Attributes
    ----------
    penalty : float
        The share of each correlation that is removed.
    """

    learns = True
    _floor = 100

    def __init__(self, name: str, simulation: Simulation, settings: SyntheticSettings) -> None:
        super().__init__(name, simulation, settings)
        if len(simulation.names) > MOST_WHITENED:
            raise ValueError(
                f"estimator='shrinkage' takes at most {MOST_WHITENED} statistics, but {name!r} has "
                f"{len(simulation.names)}. Give a summary with fewer."
            )
        self.penalty = 1.0 if is_auto(settings.penalty) else float(settings.penalty)
        self._whitening: np.ndarray | None = None
        self._effort = 1

    @property
    def learned(self) -> dict[str, Any]:
        """The penalty."""
        return {"penalty": self.penalty}

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Estimate the log density."""
        whitening = np.eye(len(observed)) if self._whitening is None else self._whitening
        return synthetic.shrunk(statistics, observed, whitening, self.penalty)

    def lesson_size(self, temperature: float) -> int:
        """Ask for many at the end, since errors in the axes stay in the posterior."""
        usual = max(400, 100 * len(self.simulation.names))
        return usual * self._effort if temperature == 1 else usual // 8

    def learn(self, statistics: np.ndarray, temperature: float) -> bool:
        """Choose the axes and the penalty."""
        if not self._continuous and temperature < np.inf:
            self._measure(statistics)
            self._whitening = None  # it was in the old units
        samples = self._successes(statistics, 12)
        fit = fit_whitening(samples) if len(samples) > 3 else None
        if fit is not None:
            self._whitening = fit.matrix
        # Only the posterior itself shows what a penalty costs.
        if fit is not None and temperature == 1 and is_auto(self.settings.penalty):
            self.penalty = largest_penalty(fit.information)
            if 1 < fit.information / TOLERATED_LOSS < 4:  # sharper axes may allow a full penalty
                self._effort = 3
        return True

    def audit(self, statistics: np.ndarray) -> None:
        """Give up shrinking if it saves little, or lends the posterior false tails.

        `statistics` holds simulations at draws that are picked for their share of the variance.
        """
        observed = self._observed
        samples = self._successes(statistics, 2 * len(observed) + 10)
        plain, shrunk = (
            np.array([estimate(sample[None], observed)[0] for sample in samples])
            for estimate in (synthetic.gaussian, self.density)
        )
        noise = len(observed) / (2 * min(map(len, samples), default=1)) ** 0.5
        distorts = share_lifted(plain, shrunk, noise) > TOLERATED_LOSS or self._whitening is None
        fewest, chosen = len(observed) + 1, self.settings.n_sim
        free = is_auto(self.settings.penalty) and (is_auto(chosen) or chosen >= fewest + 9)
        if free and (distorts or self.penalty < LEAST_PENALTY):
            self.penalty, self.fewest = 0.0, fewest
            self.least_automatic = max(self._floor, fewest + 9)
            self.n_sim = max(self.n_sim, self.least_automatic) if is_auto(chosen) else self.n_sim
        elif distorts:
            warn(
                f"With penalty={self.penalty:.2g}, shrinkage distorts the posterior: the "
                f"correlations of {self.name!r} rule out parameter values that it lets in. Leave "
                "penalty and n_sim at 'auto', or use estimator='gaussian'."
            )

    def _for_counts(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        # Shrunken correlations are never singular, so they would not reveal a tie.
        if self._ruler.stepped.any() and statistics.shape[1] > len(observed):
            statistics = pinned(statistics, observed, self._ruler.stepped)
        return super()._for_counts(statistics, observed)

    def _fewest(self, n_statistics: int) -> int:
        return 3


class InflatedEstimator(SyntheticEstimator):
    """A normal density with more variance for the statistics that the model cannot match.

    Attributes
    ----------
    inflation : ndarray
        The noise that is added to each statistic, in its own standard deviations.
    """

    learns = True

    def __init__(self, name: str, simulation: Simulation, settings: SyntheticSettings) -> None:
        super().__init__(name, simulation, settings)
        self.inflation = np.zeros(len(simulation.names))

    @property
    def learned(self) -> dict[str, Any]:
        """The inflation."""
        return {"inflation": self.inflation}

    def density(self, statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Search with heavy tails, which no statistic can drag far."""
        if self.searching:
            return forgiving(statistics, observed)
        return synthetic.inflated(statistics, observed, self.inflation[self._kept])

    def lesson_size(self, temperature: float) -> int:
        """Wait for the posterior: on the way there, statistics miss for want of a fit."""
        if temperature > 1:
            return super().lesson_size(temperature)
        return max(400, 30 * self.fewest) if self.searching else 0

    def learn(self, statistics: np.ndarray, temperature: float) -> bool:
        """Fix the inflation, and name the statistics that get any."""
        changed = super().learn(statistics, temperature)
        if temperature > 1:
            return changed
        self.searching = False
        if samples := self._successes(statistics, self.fewest + 9):
            observed = self._observed
            self.inflation[self._kept] = fit_inflation(samples, observed)
        if self.inflation.any():
            worst = np.argsort(-self.inflation)[: np.count_nonzero(self.inflation)]
            listed = ", ".join(
                f"{self.simulation.names[i]!r} ({self.inflation[i]:.3g})" for i in worst
            )
            warn(
                f"The model cannot match these statistics of {self.name!r} together with the rest, "
                f"so they get added noise (in their own standard deviations): {listed}. They now "
                "say little about the parameters. Improve the model, or remove them."
            )
        return changed or bool(self.inflation.any())


ESTIMATORS: dict[str, type[SyntheticEstimator]] = {
    "gaussian": SyntheticEstimator,
    "unbiased": UnbiasedEstimator,
    "shrinkage": ShrinkageEstimator,
    "semiparametric": SemiparametricEstimator,
    "robust": RobustEstimator,
    "inflated": InflatedEstimator,
}
