"""Independence proposals that are efficient in the bulk and safe in the tails."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import bisect

from pymc_moments.numerics.mixture import StudentMixture, blend, fit_mixture
from pymc_moments.numerics.weights import clip_largest, effective_size, log_sum, resample

# Shares of the fitted bulk, of a much wider copy, and of the whole prior.
SHARES = (0.9, 0.07, 0.03)
# What earlier stages get on top of those.
LADDER_SHARE = 0.3
TAIL_DOF = 4.0
# The draws that a chain should stand at one state, on average over the posterior.
MEAN_HOLD = 1.2


def defended(
    bulk: StudentMixture, broad: StudentMixture, stages: Sequence[StudentMixture] = ()
) -> StudentMixture:
    """Add wide components, which bound the weights and keep every mode within reach.

    `stages` are fits at wider epsilons. They cover the long, thin tails that a sharp likelihood
    often has, and that a few hundred particles cannot show.
    """
    reach = 1 + 1.5 / np.sqrt(bulk.means.shape[1])
    ladder = [stage.widened(1, TAIL_DOF) for stage in spaced(stages)]
    return blend(
        [bulk, bulk.widened(reach, TAIL_DOF), broad, *ladder],
        [*SHARES, *(LADDER_SHARE / len(ladder) for _ in ladder)],
    )


def around(points: np.ndarray, bulk: StudentMixture) -> StudentMixture:
    """Search near each point, on several scales below that of `bulk`."""
    scales = np.tile(10.0 ** -np.arange(1, 5), len(points))
    factors = scales[:, None, None] * np.diag(np.sqrt(bulk.variance))
    even = np.ones(len(scales))
    return StudentMixture(even / even.sum(), np.repeat(points, 4, axis=0), factors, TAIL_DOF * even)


def spaced(stages: Sequence[StudentMixture]) -> Sequence[StudentMixture]:
    """Return up to six stages, evenly spaced back from the last."""
    return stages[::-1][:: max(1, -(-len(stages) // 6))]


def fit_bulk(
    points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> StudentMixture:
    """Fit a mixture to particles, levelling the weights as far as a stable fit needs."""
    needed = 5 * points.shape[1] + 10
    levelled = clip_largest(log_weights, 3)
    if effective_size(levelled) < needed:
        levelled = clip_largest(log_weights, needed)
    alive = levelled > levelled.max() - 30
    return fit_mixture(points[alive], levelled[alive], rng)


def leverage(points: np.ndarray, bulk: StudentMixture) -> np.ndarray:
    """Return how much each point adds to the variance of a posterior mean, up to a factor."""
    squares = (points - bulk.mean) ** 2 / bulk.variance
    return np.minimum(squares, 9).mean(axis=1) + 0.05


def widen_for_sampling(
    bulk: StudentMixture,
    broad: StudentMixture,
    points: np.ndarray,
    log_weights: np.ndarray,
    log_targets: np.ndarray,
    rng: np.random.Generator,
) -> StudentMixture:
    """Widen `bulk` to give the most precise posterior means for each simulation.

    That means minimising the posterior mean of leverage × prior × likelihood estimate / proposal.
    `log_targets` holds prior × likelihood estimate. For hard ABC on a normal posterior in d
    dimensions, the best variance is 2 + 2 / d times the posterior's.
    """
    chosen = resample(clip_largest(log_weights, 3), 600, rng)
    points = points[chosen]
    log_targets = log_targets[chosen] + np.log(leverage(points, bulk))
    options = [bulk.widened(factor) for factor in (2.0, 1.7, 1.5, 1.35, 1.2, 1.1, 1.0)]
    costs = np.array(
        [log_sum(log_targets - defended(o, broad).log_density(points)) for o in options]
    )
    # Particles are scarce in the tails, which flatters narrow proposals, so ties go to the wider.
    return options[int((costs < costs.min() + 0.03).argmax())]


class Threshold(NamedTuple):
    """A weight c that is worth one draw.

    Attributes
    ----------
    pass_cost : float
        1 / E min(1, w / c): the proposals that it takes for one to pass.
    draw_cost : float
        c / E w: the proposals whose weights add up to c.
    """

    log_value: float
    pass_cost: float
    draw_cost: float


def weight_threshold(
    log_weights: np.ndarray, leverages: np.ndarray, n_proposed: int, most: float
) -> Threshold:
    """Choose the lowest c at which draws are nearly independent, unless a pass takes over `most`.

    A state of weight w is held for about max(1, w / c) draws. `log_weights` holds the finite ones
    among `n_proposed`.
    """
    top = log_weights.max()
    weights = np.exp(np.maximum(log_weights - top, -600))
    # The largest few weights are too noisy to chase.
    levelled = np.maximum(np.exp(clip_largest(log_weights, 3) - top), 1e-250)
    mass = levelled * leverages / (levelled @ leverages)

    def pass_cost(log_c: float) -> float:
        return float(n_proposed / np.minimum(weights / np.exp(log_c), 1).sum())

    def is_enough(log_c: float) -> bool:
        return (
            mass @ np.maximum(levelled / np.exp(log_c), 1) <= MEAN_HOLD or pass_cost(log_c) >= most
        )

    low = max(float(log_weights.min() - top), -500) - 1
    log_c = bisect(lambda x: is_enough(x) - 0.5, low, 0, xtol=0.02) if not is_enough(low) else low
    return Threshold(top + log_c, pass_cost(log_c), n_proposed * np.exp(log_c) / weights.sum())
