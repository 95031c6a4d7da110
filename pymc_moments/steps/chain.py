"""One Markov chain over the parameters of a model's simulators."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import numpy as np
from pymc.stats.convergence import SamplerWarning, WarningType

from pymc_moments.model.likelihoods import ABCLikelihood, Likelihood
from pymc_moments.model.problem import Problem
from pymc_moments.population.pilot import Pilot
from pymc_moments.steps.tuning import GroupSampler

# Tuning needs this many updates. With fewer tuning draws, each draw runs several.
FEWEST_TUNING_UPDATES = 100
# Longer vectors of statistics would swell every result.
MOST_RECORDED_STATISTICS = 100


type Declared = dict[str, tuple[Any, list[int] | None]]


def _declare_for(likelihood: Likelihood, problem: Problem) -> Declared:
    """Declare one likelihood's statistics, adding its name if the model has several."""
    kinds: Declared = {"synthetic_log_likelihood": (float, []), "synthetic_n_sim": (int, [])}
    if isinstance(likelihood, ABCLikelihood):
        kinds = {"abc_epsilon": (float, []), "abc_distance": (float, [])}
        if (size := len(likelihood.names)) <= MOST_RECORDED_STATISTICS:
            kinds |= {"abc_summary": (float, [size]), "abc_scale": (float, [size])}
    else:
        learned = likelihood.learned.items()
        kinds |= {f"synthetic_{name}": (float, list(np.shape(value))) for name, value in learned}
    suffix = "" if problem.n_model_likelihoods == 1 else f"_{likelihood.name}"
    return {kind + suffix: spec for kind, spec in kinds.items()}


def declare_statistics(problem: Problem) -> Declared:
    """Return the type and shape of everything that a draw records."""
    declared: Declared = {
        "simulator_acceptance": (float, []),
        "n_simulations": (int, []),
        "n_failed_simulations": (int, []),
        "total_simulations": (int, []),
        "warning": (SamplerWarning, None),
    }
    for likelihood in problem.likelihoods:
        declared |= _declare_for(likelihood, problem)
    return declared


class Chain:
    """The state that a step method keeps between draws."""

    def __init__(
        self,
        problem: Problem,
        pilots: Sequence[Pilot],
        n_pilot_simulations: int,
        schedule: Sequence[float] | None,
        rng: np.random.Generator,
        tune: int,
        draws: int,
    ) -> None:
        self.problem, self.pilots, self.schedule, self.rng = problem, pilots, schedule, rng
        self.tune, self.draws = tune, draws
        problem.restart()
        self.samplers: list[GroupSampler] = []
        self._names = {lik.name: list(_declare_for(lik, problem)) for lik in problem.likelihoods}
        self._count = self._accepted = self._proposed = 0
        self._counts = (problem.n_simulations, problem.n_failed)
        self._statistics: dict[str, Any] = {}
        self._start_count = problem.n_simulations
        self._start_failed = problem.n_failed
        self._n_pilot_simulations = n_pilot_simulations
        self._values: dict[str, np.ndarray] = {}
        self._first_seen: dict[str, list[np.ndarray]] = {}
        self._moves = [0] * len(pilots)
        self._standing = [0] * len(pilots)
        self._longest_stand = [0] * len(pilots)

    def step(
        self, point: Mapping[str, np.ndarray], tuning: bool
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the new values of the chain's variables, and the draw's statistics."""
        problem = self.problem
        others: dict[str, np.ndarray] = {}
        if self.samplers:
            self._follow(point)
        else:
            self._start(point)
            others = problem.context.unflatten(self.context)
        updates = 1
        if tuning:  # the first tuning draw is the starting point itself
            updates = ceil(self._n_tuning / max(self.tune - 1, 1)) if self._count else 0
        accepted = 0
        for index, sampler in enumerate(self.samplers):
            while not tuning and sampler.tuning:
                sampler.update()
            for _ in range(updates):
                if tuning and not sampler.tuning:
                    break
                moved, tried = sampler.update()
                accepted += moved
                self._accepted, self._proposed = self._accepted + moved, self._proposed + tried
                if not tuning:
                    self._watch(index, moved)
        if accepted or self._count <= self.tune:
            if len(self.samplers) > 1:
                self._check_separation()
            self._values = problem.space.unflatten(self.position)
            self._statistics = self._likelihood_statistics()
        self._count += 1
        (simulated, failed), self._counts = self._counts, (problem.n_simulations, problem.n_failed)
        statistics = {
            "simulator_acceptance": self._accepted / max(self._proposed, 1),
            "n_simulations": self._counts[0] - simulated,
            "n_failed_simulations": self._counts[1] - failed,
            "total_simulations": self._n_pilot_simulations + self._counts[0] - self._start_count,
            "warning": self._closing_message() if self.finished else None,
        }
        if self._count == self.tune:
            self._accepted = self._proposed = 0
        return others | self._values, statistics | self._statistics

    @property
    def finished(self) -> bool:
        """Whether the latest draw was the chain's last."""
        return self._count == self.tune + self.draws

    def holds(self, token: str, params: Sequence[np.ndarray]) -> bool:
        """Tell whether another step evaluates logp with a simulator's parameters left alone."""
        if self.samplers:
            current = [
                rows[0]
                for rows in self.problem.parameters(self.position[None])[
                    self.problem.tokens.index(token)
                ]
            ]
        else:
            current = self._first_seen.setdefault(token, [np.array(param) for param in params])
        return all(
            np.shape(mine) == np.shape(theirs)
            and np.allclose(
                mine,
                theirs,
                rtol=1e-7,
                atol=1e-12 * np.abs(mine * 1.0).max(initial=1e-290),
                equal_nan=True,
            )
            for mine, theirs in zip(current, params, strict=True)
        )

    @property
    def _n_tuning(self) -> int:
        return max(self.tune - 1, FEWEST_TUNING_UPDATES)

    def _start(self, point: Mapping[str, np.ndarray]) -> None:
        problem = self.problem
        self.position, self.context = problem.space.flatten(point), problem.context.flatten(point)
        finite = np.isfinite(self.position).all()
        if not finite or problem.log_density(self.position[None], self.context)[0] == -np.inf:
            values = {
                var.name: np.asarray(point[var.name]).tolist() for var in problem.space.variables
            }
            raise ValueError(
                f"The chain starts at {values} (on PyMC's unconstrained scale), where the prior "
                "density is zero. Give initvals strictly inside the priors' support."
            )
        if problem.context.size or problem.shared:
            self._leave_default_start()
        self.samplers = [
            GroupSampler(
                pilot,
                self.position,
                self.context,
                self._n_tuning,
                self.draws,
                self.schedule,
                self.rng,
            )
            for pilot in self.pilots
        ]

    def _leave_default_start(self) -> None:
        """Start from the pilot's fit, if other steps would otherwise see PyMC's default values.

        These put every group of a hierarchy on its mean, which draws its scale toward zero without
        limit. NUTS may have taken one such step already, so that is undone.
        """
        problem, space = self.problem, self.problem.space
        given, default = space.unflatten(self.position), problem.initial_point
        own = given.keys() - problem.shared
        if not all(np.array_equal(given[name], default[name]) for name in own):
            return
        points = np.empty((100, space.size))
        for pilot in self.pilots:
            points[:, pilot.group.coordinates] = pilot.bulk.draw(len(points), self.rng)
        contexts = [self.context, problem.context.flatten(default)]
        densities = np.array([problem.log_density(points, context) for context in contexts])
        if len(inside := np.flatnonzero(densities.max(axis=0) > -np.inf)):
            # The median keeps clear of the proposal's heavy tails.
            row = inside[np.argsort(densities.max(axis=0)[inside])[len(inside) // 2]]
            self.position, self.context = points[row], contexts[densities[:, row].argmax()]

    def _follow(self, point: Mapping[str, np.ndarray]) -> None:
        """Take in the other steps' moves."""
        shared = self.problem.shared
        for name, value in self._values.items():
            if name in shared:
                continue
            if point[name] is not value and not np.array_equal(point[name], value):
                raise ValueError(
                    f"Another step method changed {name!r}, which feeds a simulator. That gives a "
                    "wrong posterior, so assign it to one pmm step method and to no other."
                )
        if self.problem.context.size:
            self.context[:] = self.problem.context.flatten(point)
        if shared:
            space = self.problem.space
            # An integer keeps its place within the interval that stands for it.
            offsets = np.where(space.discrete, self.position - np.floor(self.position + 0.5), 0)
            self.position[:] = space.flatten(point) + offsets
            self._values = space.unflatten(self.position)
            for sampler in self.samplers:
                sampler.walker.follow()

    def _check_separation(self) -> None:
        """Make sure that no simulator reads another group's coordinates, as the pilot found."""
        problem = self.problem
        groups = [sampler.group for sampler in self.samplers]
        rows = [
            self.position[None],
            *(g.complete(self.position[g.coordinates][None]) for g in groups),
        ]
        parameters = problem.parameters(np.concatenate(rows))
        for row, group in enumerate(groups, start=1):
            for likelihood in group.likelihoods:
                params = parameters[problem.likelihoods.index(likelihood)]
                if not all(
                    np.allclose(param[0], param[row], rtol=1e-9, atol=0, equal_nan=True)
                    for param in params
                ):
                    raise RuntimeError(
                        f"The simulator of {likelihood.name!r} reads some parameters only in a "
                        "rare part of the prior, which the pilot run missed. Pass those parameters "
                        "to it as arguments of their own."
                    )

    def _watch(self, index: int, moved: int) -> None:
        self._moves[index] += moved > 0
        self._standing[index] = 0 if moved else self._standing[index] + 1
        self._longest_stand[index] = max(self._longest_stand[index], self._standing[index])

    def _closing_message(self) -> SamplerWarning | None:
        """Report a stuck chain and failed simulations. PyMC logs this in the parent process."""
        messages = [
            f"A chain was stuck: it moved in {moves} of {self.draws} draws, and stood still for "
            f"{stand} in a row. Do not trust these draws; {pilot.advice}."
            for pilot, moves, stand in zip(
                self.pilots, self._moves, self._longest_stand, strict=True
            )
            if self.draws >= 10 and (moves < 0.15 * self.draws or stand > max(30, 0.1 * self.draws))
        ]
        if failed := self.problem.n_failed - self._start_failed:
            total = self.problem.n_simulations - self._start_count
            messages.append(
                f"{failed:,} of a chain's {total:,} simulations failed ({failed / total:.1%}). "
                "They count as outcomes that do not match the data."
            )
        return (
            SamplerWarning(WarningType.CONVERGENCE, "\n".join(messages), "warn")
            if messages
            else None
        )

    def _likelihood_statistics(self) -> dict[str, Any]:
        statistics: dict[str, Any] = {}
        for sampler in self.samplers:
            state, widths = sampler.walker.state, sampler.walker.widths
            for index, likelihood in enumerate(sampler.group.likelihoods):
                scores = state.scores[index][0]
                values: tuple[Any, ...]
                if isinstance(likelihood, ABCLikelihood):
                    nearest = scores.argmin()
                    summary = state.outcomes[index][0, nearest].copy()
                    values = (widths[index], scores[nearest], summary, likelihood.scale)
                else:
                    values = (scores, likelihood.n_sim, *likelihood.learned.values())
                statistics.update(zip(self._names[likelihood.name], values, strict=False))
        return statistics
