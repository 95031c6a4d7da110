"""Rounds of simulation that follow the emulated posterior."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import chdtri
from threadpoolctl import threadpool_limits

from pymc_moments.emulation.coding import informative_columns
from pymc_moments.emulation.learning import LearnedDensity, learn_density
from pymc_moments.emulation.sources import Sources
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin
from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import defended
from pymc_moments.numerics.tempering import LogDensity, Tempered, temper
from pymc_moments.population.groups import Group, whole_group
from pymc_moments.simulation.streams import new_key

# Rounds draw from prior × likelihood to this power. The wider spread pins down slopes, covers
# the emulator's own error, and keeps minor modes supplied with simulations.
ROUND_POWER = 0.4
# The height of the likelihood's peak is read at the simulation with this rank.
PEAK_RANK = 10
MOST_ROUNDS = 7
ROUND_PARTICLES = 1500
FINAL_PARTICLES = 4000


@dataclass(frozen=True)
class Simulations:
    """Everything simulated so far.

    Attributes
    ----------
    points : ndarray of shape (rows, coordinates)
    statistics : list of ndarray
        For each likelihood, a (rows, statistics) array, with NaN for failures.
    rounds : ndarray of int
        The round of each row. Round 0 is drawn from the prior.
    """

    points: np.ndarray
    statistics: list[np.ndarray]
    rounds: np.ndarray

    @classmethod
    def run(
        cls, problem: Problem, points: np.ndarray, rng: np.random.Generator, prior: bool = False
    ) -> "Simulations":
        """Simulate every likelihood once at each point. `prior` says that they follow the prior."""
        origin = Origin(len(points), np.zeros(len(points))) if prior else None
        found = [
            problem.statistics(likelihood, points, new_key(rng), 1, origin)[:, 0]
            for likelihood in problem.likelihoods
        ]
        return cls(points, found, np.zeros(len(points), int))

    def then(self, later: "Simulations") -> "Simulations":
        """Append further rounds."""
        return Simulations(
            np.concatenate([self.points, later.points]),
            [np.concatenate(pair) for pair in zip(self.statistics, later.statistics, strict=True)],
            np.concatenate([self.rounds, later.rounds + self.rounds.max() + 1]),
        )


class Posterior:
    """A problem's exact terms times its learned likelihoods.

    Attributes
    ----------
    densities : list of LearnedDensity
    cover : StudentMixture
        Where sampling starts. It covers the prior, and every mode that is known.
    """

    def __init__(
        self, sources: Sources, densities: Sequence[LearnedDensity], cover: StudentMixture
    ) -> None:
        self.sources, self.densities, self.cover = sources, list(densities), cover
        self._observed = [
            density.statistics.at_zero(likelihood.simulation.observed[None])
            for density, likelihood in zip(densities, sources.problem.likelihoods, strict=True)
        ]

    def log_likelihoods(self, points: np.ndarray) -> np.ndarray:
        """Return a (likelihoods, points) array, for points inside the prior's support."""
        parts = zip(self.densities, self.sources(points), self._observed, strict=True)
        with np.errstate(all="ignore"):
            values = np.array([density.log_density(rows, data) for density, rows, data in parts])
        return np.where(np.isnan(values), -np.inf, values)

    def log_density(self, points: np.ndarray, reshape: LogDensity = np.positive) -> np.ndarray:
        """Return the unnormalised log posterior, with `reshape` applied to the learned part."""
        values = self.sources.problem.log_density(points)
        if (inside := values > -np.inf).any():
            values[inside] += reshape(self.log_likelihoods(points[inside]).sum(axis=0))
        return values

    def widened(self, simulated: np.ndarray) -> LogDensity:
        """Make the log density that the next round draws from."""
        peak = np.sort(self.log_likelihoods(simulated).sum(axis=0))[-PEAK_RANK]
        dimension = min(sum(self.sources.sizes), simulated.shape[1])
        return partial(self.log_density, reshape=lambda logs: -flattened(peak - logs, dimension))

    def draw(self, size: int, rng: np.random.Generator) -> Tempered:
        """Return at least `size` nearly independent draws."""
        with _one_thread():
            return temper(self.log_density, self.cover, max(size, FINAL_PARTICLES), rng, (8, 100))


def flattened(drops: np.ndarray, dimension: int) -> np.ndarray:
    """Scale drops in log-likelihood by `ROUND_POWER` near the peak, and keep the deep ones whole.

    A network's far tails are much too heavy. Flattened as well, they would outweigh the peak
    under a wide prior, and the rounds would never close in.
    """
    # A flattened normal likelihood has nine tenths of its mass above this depth.
    knee = chdtri(dimension, 0.1) / 2 / ROUND_POWER
    return ROUND_POWER * drops + np.clip(1.6 * (drops - knee), 0, (1 - ROUND_POWER) * np.abs(drops))


def run_rounds(
    sources: Sources,
    n_points: int,
    earlier: tuple[Simulations, Posterior] | None,
    rng: np.random.Generator,
    report: Callable[[int, str], None],
) -> Iterator[tuple[Simulations, Posterior]]:
    """Simulate at `n_points` more points. After each round, yield all simulations and the fit."""
    problem = sources.problem
    prior = whole_group(problem, rng)
    n_rounds = int(np.clip(n_points // (2 * max(sources.fewest_successes) + 150), 1, MOST_ROUNDS))
    sizes = [len(part) for part in np.array_split(np.arange(n_points), n_rounds)]
    simulations, posterior = earlier or (None, None)
    for index, size in enumerate(sizes):
        report(sum(sizes[:index]), f"round {index + 1} of {n_rounds}")
        with _one_thread():
            points, cover = _propose(prior, posterior, simulations, max(size, ROUND_PARTICLES), rng)
        fresh = Simulations.run(problem, points[:size], rng, posterior is None and prior.proper)
        simulations = fresh if simulations is None else simulations.then(fresh)
        is_last = index == n_rounds - 1
        if posterior is None and not _can_learn(sources, simulations, is_last):
            simulations.rounds[:] = 0
            continue
        if is_last:
            report(n_points, "final fit")
        with _one_thread():
            densities = _learn(sources, simulations, posterior, points, is_last, rng)
        posterior = Posterior(sources, densities, cover)
        yield simulations, posterior


def _one_thread() -> threadpool_limits:
    """Keep BLAS from threading matrices this small, which is slow and changes the rounding."""
    return threadpool_limits(1, "blas")


def _propose(
    prior: Group,
    posterior: Posterior | None,
    simulations: Simulations | None,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, StudentMixture]:
    """Return points to simulate at, and a cover for the next posterior."""
    if posterior is not None and simulations is not None:
        drawn = temper(posterior.widened(simulations.points), posterior.cover, count, rng, (3, 8))
        # A fading trace of earlier rounds keeps one poor fit from losing a mode for good.
        return drawn.points, blend([defended(drawn.fit, prior.broad), posterior.cover], [0.7, 0.3])
    if prior.proper:
        drawn = temper(prior.log_prior, prior.broad, count, rng, (3, 8))
        return drawn.points, defended(drawn.fit, prior.broad)
    points = prior.broad.draw(20 * count, rng)
    return points[prior.log_prior(points) > -np.inf][:count], prior.broad


def _can_learn(sources: Sources, simulations: Simulations, is_last: bool) -> bool:
    """Tell whether the prior has given enough. At the end of the budget, refuse if it has not."""
    needed = sources.fewest_successes
    parts = zip(sources.problem.likelihoods, simulations.statistics, needed, strict=True)
    for likelihood, statistics, fewest in parts:
        succeeded = statistics[~np.isnan(statistics[:, 0])]
        if len(succeeded) < fewest:
            fault = (
                f"Only {len(succeeded)} of {len(statistics)} simulations of {likelihood.name!r} "
                f"gave finite statistics, and an emulator needs {fewest}. Fix the simulator, "
                "narrow the prior to where it works, or raise n_simulations."
            )
        elif len(informative_columns(succeeded)) == 0:
            fault = (
                f"Every statistic of {likelihood.name!r} was constant in {len(succeeded)} "
                "simulations. Give a summary that responds to the parameters, or narrow the prior."
            )
        else:
            continue
        if is_last:
            raise ValueError(fault)
        return False
    return True


def _learn(
    sources: Sources,
    simulations: Simulations,
    previous: Posterior | None,
    proposed: np.ndarray,
    thorough: bool,
    rng: np.random.Generator,
) -> list[LearnedDensity]:
    """Fit each likelihood, with its focus where the previous fit rates it as high as `proposed`."""
    n_prior, densities = int((simulations.rounds == 0).sum()), []
    needed = sources.fewest_successes
    ratings = np.zeros((len(needed), len(simulations.points)))
    bars = np.zeros(len(needed))
    if previous is not None:
        ratings = previous.log_likelihoods(simulations.points)
        bars = np.quantile(previous.log_likelihoods(proposed), 0.02, axis=1)
    for index, arguments in enumerate(sources(simulations.points)):
        statistics, rating = simulations.statistics[index], ratings[index]
        lowest_needed = np.sort(rating[~np.isnan(statistics[:, 0])])[-needed[index]]
        usable = np.isfinite(arguments).all(axis=1)
        size = previous.densities[index].components if previous else 1
        densities.append(
            learn_density(
                arguments[usable],
                statistics[usable],
                sources.problem.likelihoods[index].simulation.observed,
                rating[usable] >= min(bars[index], lowest_needed),
                n_prior=n_prior,
                components=None if sources.normal[index] else size,
                thorough=thorough,
                rng=rng,
            )
        )
    return densities
