"""The pilot run, which settles scales, epsilon and `n_sim` once for all chains."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_moments.common import check_count, logger, warn
from pymc_moments.model.problem import Problem
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.numerics.mixture import StudentMixture, blend
from pymc_moments.numerics.proposals import defended, spaced
from pymc_moments.numerics.regression import separate_modes
from pymc_moments.numerics.weights import effective_size, normalise
from pymc_moments.population.groups import Group, independent_groups, whole_group
from pymc_moments.population.noise import TARGET_NOISE, simulations_for
from pymc_moments.population.reports import report_epsilon
from pymc_moments.population.results import Population
from pymc_moments.population.smc import Annealer

ABC_BUDGET = 1_000_000
SYNTHETIC_BUDGET = 5_000_000
# With fewer effective particles at a user's epsilon, a chain would hardly ever move.
FEWEST_HITS = 10


@dataclass(frozen=True)
class Pilot:
    """What the pilot run of one group hands to the chains.

    Attributes
    ----------
    bulk : StudentMixture
        A proposal fitted to the posterior.
    stages : list of StudentMixture
        Those fitted on the way from the prior.
    efficiency : float
        The effective samples expected of one proposal.
    starting_widths : list of float
        For each likelihood, a width at which about half of the prior's simulations hit.
    has_modes : bool
        Whether the particles fall into separate modes. It is judged only for a conditional group.
    advice : str
        What to change if a chain sticks.
    """

    group: Group
    bulk: StudentMixture
    stages: list[StudentMixture]
    efficiency: float
    starting_widths: list[float]
    has_modes: bool
    advice: str

    @cached_property
    def ladder(self) -> StudentMixture:
        """A proposal for annealing, which covers every stage from the prior to the posterior."""
        stages = [self.group.broad, *spaced(self.stages)]
        return blend([*stages, self.bulk], [1] * len(stages) + [len(stages)])

    def defended(self, bulk: StudentMixture) -> StudentMixture:
        """Give a fit to the posterior its defensive tails."""
        return defended(bulk, self.group.broad, self.stages)


def run_pilots(
    problem: Problem, apart: bool = True, *, seed: int, budget: int | None
) -> list[Pilot]:
    """Settle the problem's likelihoods, in place. Each group may spend `budget` simulations."""
    if budget is not None:
        budget = check_count("pilot_simulations", budget, minimum=100)
    rng = np.random.default_rng(check_count("pilot_seed", seed, minimum=0))
    groups = independent_groups(problem, rng) if apart else [whole_group(problem, rng)]
    return [_run_pilot(group, rng, budget) for group in groups]


def _run_pilot(group: Group, rng: np.random.Generator, budget: int | None) -> Pilot:
    has_synthetic = any(isinstance(lik, SyntheticEstimator) for lik in group.likelihoods)
    annealer = Annealer(group, rng, budget or (SYNTHETIC_BUDGET if has_synthetic else ABC_BUDGET))
    for _ in annealer.run():
        pass
    efficiency = annealer.efficiency * _share_left_at_final_widths(annealer)
    settings = [f"epsilon {lik.width:.3g} for {lik.name}" for lik in annealer.abc.values()]
    settings += [f"n_sim {lik.n_sim} for {lik.name}" for lik in annealer.synthetic.values()]
    logger.info("Pilot run of %s simulations: %s", f"{annealer.spent:,}", ", ".join(settings))

    if annealer.abc and not annealer.synthetic and annealer.arrived:
        likelihoods = list(annealer.abc.values())
        population = Population(
            group.problem, likelihoods, annealer.widths, annealer.particles, np.inf
        )
        names = np.array(group.problem.space.names)[group.coordinates].tolist()
        report_epsilon(population, names, adjusted=False)

    advice = [
        f"raise epsilon of {lik.name!r} above {lik.width:.3g}" for lik in annealer.abc.values()
    ]
    for tuner in annealer.tuners:
        likelihood, noise = tuner.likelihood, tuner.noise
        suggested = max(simulations_for(likelihood, noise / TARGET_NOISE), 2 * likelihood.n_sim)
        advice.append(f"give {likelihood.name!r} n_sim={suggested}")
        if noise > 3 * TARGET_NOISE:
            warn(
                f"With n_sim={likelihood.n_sim}, the log-likelihood of {likelihood.name!r} has a "
                f"standard deviation of {noise:.1f}, so chains will be stuck for long spells. Try "
                f"n_sim={suggested}, or remove statistics that the model cannot match."
            )
    widths = [max(annealer.typical.get(i, 0.0), width) for i, width in enumerate(annealer.widths)]
    return Pilot(
        group,
        annealer.bulk,
        annealer.stages,
        efficiency,
        widths,
        _has_modes(annealer),
        " or ".join(advice),
    )


def _has_modes(annealer: Annealer) -> bool:
    log_weights = annealer.log_weights()
    if not annealer.group.conditional or effective_size(log_weights) < 30:
        return False
    alive = log_weights > log_weights.max() - 30
    modes = separate_modes(annealer.particles.points[alive], log_weights[alive], annealer.rng)
    return bool(np.bincount(modes, normalise(log_weights[alive])).max() < 0.98)


def _share_left_at_final_widths(annealer: Annealer) -> float:
    """Refuse an epsilon that is out of reach, and say how much rarer hits are at one that isn't."""
    final = list(annealer.widths)
    for index, likelihood in annealer.abc.items():
        final[index] = likelihood.width if likelihood.width is not None else -1.0
    reached = effective_size(annealer.log_weights())
    left = effective_size(annealer.log_weights(final)) if min(final, default=0) >= 0 else 0.0
    if annealer.abc and left < FEWEST_HITS and (final != annealer.widths or not annealer.synthetic):
        reports = [
            f"{lik.name!r} reached epsilon {annealer.widths[index]:.3g} on the way to "
            f"{lik.settings.epsilon}, and its best distance was {annealer.closest[index]:.3g}"
            for index, lik in annealer.abc.items()
        ]
        raise RuntimeError(
            f"Epsilon is out of reach within the pilot run's {annealer.spent:,} simulations: "
            f"{'; '.join(reports)}. Raise epsilon, use epsilon='auto' or fewer statistics, or "
            "raise the step method's pilot_simulations."
        )
    return min(1.0, left / reached) if annealer.abc else 1.0
