"""Settling synthetic likelihoods in a pilot run: `n_sim`, and what their estimators learn."""

from typing import TYPE_CHECKING

import numpy as np

from pymc_moments.common import is_auto
from pymc_moments.model.synthetic import InflatedEstimator, ShrinkageEstimator, SyntheticEstimator
from pymc_moments.numerics.synthetic import noise_variances
from pymc_moments.numerics.weights import clip_largest, normalise, resample
from pymc_moments.population.groups import Group
from pymc_moments.population.misfit import report_misfit
from pymc_moments.simulation.streams import new_key

if TYPE_CHECKING:
    from pymc_moments.population.smc import Annealer

# Noisier estimates make a chain stick; quieter ones cost more than they gain. The optimum is flat:
# from 0.75 to 1.1, the simulations per effective sample change by about a tenth.
TARGET_NOISE = 1.0
MOST_N_SIM = 5000
REPEATS = 6
SURVEY_DRAWS = 1000
# An estimator learns from simulations at this many points, whenever the temperature has fallen
# by COOLING, and at temperature 1 until the posterior stays where it is.
LESSON_POINTS = 24
LESSON_ELEMENTS = 2**25
COOLING = 4
MOST_FINAL_LESSONS = 3
MISFIT_POINTS = 5


class Tuner:
    """Adapts one synthetic likelihood while an annealer lowers its temperature.

    Attributes
    ----------
    noise : float
        The standard deviation of the log-likelihood estimate in the posterior; 0 if not measured.
    """

    def __init__(self, annealer: "Annealer", index: int, likelihood: SyntheticEstimator) -> None:
        self.annealer, self.index, self.likelihood = annealer, index, likelihood
        self.noise = 0.0
        self._succeeding = 1.0
        self._final_lessons = 0
        self.changes = 0  # lessons that have outdated earlier estimates
        self._learned_at = np.inf
        audited = isinstance(likelihood, ShrinkageEstimator)
        self._audit_size = self._lesson_size(1) // 3 if audited else 0
        wanted = max(200, 4 * len(likelihood.simulation.names))
        self._misfit_size = min(wanted, annealer.budget // self._share)

    @property
    def reserved(self) -> int:
        """Simulations that the annealer must leave for `finish`."""
        lesson = 0 if self._final_lessons else self._lesson_size(1)
        return LESSON_POINTS * (lesson + self._audit_size) + MISFIT_POINTS * self._misfit_size

    def start(self) -> None:
        """Drop redundant statistics, and give the estimator a first look at the prior."""
        group, likelihood = self.annealer.group, self.likelihood
        likelihood.searching = True
        allowed = self.annealer.budget // 10
        scattered = group.broad.draw(max(min(SURVEY_DRAWS, allowed // 5), 200), self.annealer.rng)
        scattered = scattered[group.log_prior(scattered) > -np.inf]
        points = scattered[:LESSON_POINTS]
        repeats = max(likelihood.n_sim, len(likelihood.simulation.names) // 4)
        repeats = min(repeats, allowed // LESSON_POINTS)
        if len(points) and repeats > 1:
            singles = self._simulate(scattered[: allowed // 5], 1)[:, 0]
            likelihood.survey(self._simulate(points, repeats), singles)
        if likelihood.learns and self._lesson_size(1) < likelihood.lesson_size(1) // 10:
            raise ValueError(
                f"The budget {self.annealer.budget} is too small to fit the "
                f"{likelihood.settings.estimator} estimator of {likelihood.name!r}. Use "
                f"pilot_simulations={self._share * likelihood.lesson_size(1)} or more."
            )
        if len(points) and (repeats := self._lesson_size(np.inf)):
            likelihood.learn(self._simulate(points, repeats), np.inf)

    def advance(self) -> None:
        """Follow a round of the annealer."""
        temperature = self._temperature
        due = temperature < self._learned_at / COOLING or temperature == 1 < self._learned_at
        cost = LESSON_POINTS * self._lesson_size(temperature)
        paid = temperature == 1 and not self._final_lessons
        if due and cost and (paid or cost <= self.annealer.left) and self._teach(temperature):
            self.annealer.rounds.clear()  # their estimates belong to another target
            self._quieten()
        elif temperature > 1:
            self._quieten()

    def finish(self) -> None:
        """Fix the estimator and `n_sim`, however far the annealer came."""
        if not self._final_lessons and self._lesson_size(1):
            self._teach(1)
        if isinstance(self.likelihood, ShrinkageEstimator):
            points = self._typical_points(LESSON_POINTS, outlying=True)
            self.likelihood.audit(self._simulate(points, self._audit_size))
        self.likelihood.searching = False
        self._choose_n_sim()
        self._check_fit()

    @property
    def _temperature(self) -> float:
        return self.annealer.widths[self.index]

    @property
    def _share(self) -> int:
        """The budget over the most simulations that a lesson may take at each point."""
        return 5 * LESSON_POINTS * len(self.annealer.synthetic)

    def _lesson_size(self, temperature: float) -> int:
        held = LESSON_ELEMENTS // (LESSON_POINTS * len(self.likelihood.simulation.names))
        affordable = self.annealer.budget // self._share
        return min(self.likelihood.lesson_size(temperature), held, affordable)

    def _simulate(self, points: np.ndarray, repeats: int) -> np.ndarray:
        group, key = self.annealer.group, new_key(self.annealer.rng)
        return group.problem.statistics(self.likelihood, group.complete(points), key, repeats)

    def _typical_points(self, count: int, outlying: bool = False) -> np.ndarray:
        """Draw particles by their weight, or by their share of the posterior's variance."""
        points, log_weights = self.annealer.particles.points, self.annealer.log_weights()
        if outlying:
            weights = normalise(log_weights)
            squares = (points - weights @ points) ** 2
            variances = np.maximum(weights @ squares, np.finfo(float).tiny)
            log_weights += np.log(0.05 + (squares / variances).mean(axis=1))
        return points[resample(clip_largest(log_weights, count), count, self.annealer.rng)]

    def _teach(self, temperature: float) -> bool:
        """Let the estimator learn at the particles, and tell whether the target has changed."""
        likelihood = self.likelihood
        repeats = self._lesson_size(temperature)
        statistics = self._simulate(self._typical_points(LESSON_POINTS), repeats)
        changed = likelihood.learn(statistics, temperature)
        self.changes += changed
        self._learned_at = temperature
        self._final_lessons += temperature == 1
        if repeats < self._lesson_size(temperature) <= self.annealer.left // LESSON_POINTS:
            return self._teach(temperature)  # the estimator has asked for a longer lesson
        # What was learned may have made the likelihood much sharper than the particles are.
        values = likelihood.outcomes(statistics)
        if len(values := values[values > -np.inf]) and self._final_lessons < MOST_FINAL_LESSONS:
            spread = np.ptp(np.quantile(values, [0.25, 0.75]))
            bearable = 1.5 * self.annealer.group.size**0.5 + 1
            if changed and spread > bearable * self._temperature:
                self.annealer.widths[self.index] = self._learned_at = float(spread / bearable)
        return changed

    def _excess_noise(self, n_points: int) -> float | None:
        """Measure the noise against its target, if the budget allows."""
        annealer, likelihood = self.annealer, self.likelihood
        if n_points * REPEATS * likelihood.n_sim > annealer.left:
            return None
        points = self._typical_points(n_points)
        simulation = likelihood.simulation
        before = simulation.n_simulations, simulation.n_failed
        noise = log_likelihood_noise(annealer.group, likelihood, points, annealer.rng)
        self.noise = noise if self._temperature == 1 else 0.0
        failed = (simulation.n_failed - before[1]) / (simulation.n_simulations - before[0])
        self._succeeding = max(1 - failed, 1e-3)
        return noise * len(annealer.synthetic) ** 0.5 / TARGET_NOISE

    def _quieten(self) -> None:
        """Raise `n_sim` where noise, and not the posterior, has begun to set the weights."""
        annealer, likelihood = self.annealer, self.likelihood
        # No later round follows up at temperature 1.
        for _ in range(3 if self._temperature == 1 else 1):
            if (excess := (self._excess_noise(6) or 0.0) / self._temperature) < 1.2:
                return
            # A misfit makes noise too, and more simulations would be wasted on a false mode.
            if annealer.leap():
                self.advance()
                return
            n_sim = simulations_for(likelihood, min(1.3 * excess, 2))
            if n_sim > likelihood.n_sim and is_auto(likelihood.settings.n_sim):
                likelihood.n_sim = n_sim
                annealer.rounds.clear()
            elif excess > 2:
                # More rounds would only fit the noise.
                annealer.widths[self.index], annealer.size = 1.0, 1

    def _check_fit(self) -> None:
        """Report a gross misfit, which a large `n_sim` would otherwise hide."""
        annealer, likelihood = self.annealer, self.likelihood
        named = isinstance(likelihood, InflatedEstimator) and likelihood.inflation.any()
        if named or not self._misfit_size:
            return
        log_weights = clip_largest(annealer.log_weights(annealer.untempered), MISFIT_POINTS)
        (rng,) = annealer.rng.spawn(1)  # a check must not change the next group's pilot run
        points = annealer.particles.points[resample(log_weights, MISFIT_POINTS, rng)]
        group = annealer.group
        statistics = group.problem.statistics(
            likelihood, group.complete(points), new_key(rng), self._misfit_size
        )
        report_misfit(likelihood, statistics, (self._temperature - 1) * group.size)

    def _choose_n_sim(self) -> None:
        likelihood = self.likelihood
        for _ in range(3):
            excess = self._excess_noise(24)
            if excess is None or not is_auto(likelihood.settings.n_sim):
                return
            n_sim = simulations_for(likelihood, min(excess, 3), self._succeeding)
            ratio, likelihood.n_sim = noise_ratio(likelihood, n_sim), n_sim
            self.noise /= ratio
            if 0.7 < ratio < 1.4:
                return


def log_likelihood_noise(
    group: Group, likelihood: SyntheticEstimator, points: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the usual standard deviation of repeated log-likelihood estimates at the points."""
    repeated = np.repeat(points, REPEATS, axis=0)
    values = group.outcomes(likelihood, repeated, rng).reshape(-1, REPEATS)
    # The median of sample variances is low by about this factor.
    return float(np.sqrt(np.median(noise_variances(values)) / (1 - 2 / (9 * (REPEATS - 1))) ** 3))


def simulations_for(
    likelihood: SyntheticEstimator, noise_ratio: float, succeeding: float = 1.0
) -> int:
    """Return the `n_sim` that divides the present noise by `noise_ratio`.

    Only the share of simulations that is `succeeding` counts toward the least number.
    """
    wanted = likelihood.fewest - 1 + _spare(likelihood, likelihood.n_sim) * noise_ratio**2
    least = likelihood.least_automatic / succeeding
    return int(np.clip(wanted, least, max(MOST_N_SIM, 10 * likelihood.fewest)))


def noise_ratio(likelihood: SyntheticEstimator, n_sim: int) -> float:
    """Return what changing to `n_sim` would divide the present noise by."""
    return (_spare(likelihood, n_sim) / _spare(likelihood, likelihood.n_sim)) ** 0.5


def _spare(likelihood: SyntheticEstimator, n_sim: int) -> int:
    return n_sim - likelihood.fewest + 1
