"""One scale and one epsilon for several models, so that their evidences are comparable."""

import numpy as np
from scipy.stats import chisquare

from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.distances import WIDEST_RADIUS, euclidean
from pymc_moments.numerics.weights import resample
from pymc_moments.population.groups import whole_group
from pymc_moments.population.importance import draw_prior
from pymc_moments.population.pilot import ABC_BUDGET
from pymc_moments.population.smc import Annealer

SCALE_DRAWS = 10_000
# A model can afford a kernel of about this many times less volume than its own pilot run chose.
MOST_TIGHTENING = 10


def share_settings(
    problems: list[Problem], likelihoods: list[ABCLikelihood], rng: np.random.Generator
) -> None:
    """Settle automatic scales and epsilon, alike for all models."""
    first = likelihoods[0]
    automatic, learns = first.width is None, first.learns_scale
    samples = [_plausible_points(problem, automatic and learns, rng) for problem in problems]
    closest = min(likelihoods, key=lambda lik: np.inf if lik.width is None else lik.width)
    finest, own_scale = closest.width, closest.scale * closest.weights
    if learns:
        simulated = [
            problem.outcomes(likelihood, points, rng)[:, :1]
            for problem, likelihood, points in zip(problems, likelihoods, samples, strict=True)
        ]
        shared = _shared_scale(likelihoods, simulated) if automatic and not first.whitens else None
        pooled = rng.permutation(np.concatenate(simulated))  # only the first rows are read
        for likelihood in likelihoods:
            if shared is None:
                likelihood.learn_scale(pooled)
            else:
                likelihood.scale = shared
            likelihood.learns_scale = False
    if not automatic:
        return
    width = _smallest_epsilon(problems, None, rng)
    # A model that misses the data can set the tightest scales, and then its miss sets epsilon.
    if finest is not None and width > 2 * finest:
        width = min(width, _smallest_epsilon(problems, finest, rng))
        scale = _affordable_scale(first.scale, own_scale)
        if width > max(2 * finest, WIDEST_RADIUS) and scale is not None and not first.whitens:
            for likelihood in likelihoods:
                likelihood.scale = scale
            width = _smallest_epsilon(problems, finest, rng)
    for likelihood in likelihoods:
        likelihood.width = width


def _affordable_scale(shared: np.ndarray, own: np.ndarray) -> np.ndarray | None:
    """Loosen a shared scale toward a model's own, or return None if it is near enough."""
    tighter = np.log(np.maximum(own / shared, 1))
    excess = tighter.sum() - np.log(MOST_TIGHTENING)
    return shared * np.exp(tighter * excess / tighter.sum()) if excess > 0 else None


def _smallest_epsilon(
    problems: list[Problem], goal: float | None, rng: np.random.Generator
) -> float:
    """Return how far any model gets toward an epsilon, or by the automatic rule."""
    smallest = np.inf
    for problem in problems:
        if smallest != goal:
            problem.likelihoods[0].width = goal
            smallest = min(smallest, _annealed(problem, rng).widths[0])
    return smallest


def _annealed(problem: Problem, rng: np.random.Generator) -> Annealer:
    annealer = Annealer(whole_group(problem, rng), rng, ABC_BUDGET)
    list(annealer.run())
    return annealer


def _plausible_points(problem: Problem, fitted: bool, rng: np.random.Generator) -> np.ndarray:
    """Draw from the prior, which must be proper, or from a pilot run's posterior."""
    points, log_weights = draw_prior(problem, SCALE_DRAWS, rng)
    if not fitted:
        return points[log_weights > -np.inf]
    annealer = _annealed(problem, rng)
    return annealer.particles.points[resample(annealer.log_weights(), SCALE_DRAWS, rng)]


def _shared_scale(likelihoods: list[ABCLikelihood], simulated: list[np.ndarray]) -> np.ndarray:
    """Give each statistic the tightest scale that any model's pilot run found.

    Those that say nothing within a model stay light only if all models match them equally often.
    """
    in_full = np.min([lik.scale * lik.weights for lik in likelihoods], axis=0)
    idle = np.max([lik.weights for lik in likelihoods], axis=0) < 0.5
    gaps = [(outcomes[:, 0] - likelihoods[0].observed) / in_full for outcomes in simulated]
    gaps = [rows[~np.isnan(rows[:, 0])] for rows in gaps]
    subsets = [np.flatnonzero(idle), *np.flatnonzero(idle)[:, None]] if idle.any() else []
    for columns in subsets:
        if _unevenness([euclidean(rows[:, columns]) for rows in gaps]) < 0.05 / len(subsets):
            return in_full
    return np.where(idle, np.min([lik.scale for lik in likelihoods], axis=0), in_full)


def _unevenness(distances: list[np.ndarray]) -> float:
    """Return a p-value for all models having the same share of the smallest distances."""
    sizes, p_values = np.array([len(own) for own in distances]), [1.0]
    for radius in np.quantile(np.concatenate(distances), [0.01, 0.1]):
        near = np.array([(own <= radius).sum() for own in distances])
        if len(near) > 1 and sizes.all():
            p_values.append(chisquare(near, near.sum() * sizes / sizes.sum()).pvalue)
    return min(p_values)
