"""Independence proposals that are efficient in the bulk and safe in the tails."""

import numpy as np

from pymc_moments.numerics.mixture import StudentMixture, blend, fit_mixture
from pymc_moments.numerics.weights import clip_largest, effective_size, log_sum, resample

# Shares of the fitted bulk, of a much wider copy, and of the whole prior.
SHARES = (0.9, 0.07, 0.03)
TAIL_DOF = 4.0
# The autocorrelation time that a rejection-sampling chain aims for.
AUTOCORRELATION_TIME = 1.4


def defended(bulk: StudentMixture, broad: StudentMixture) -> StudentMixture:
    """Add wide components, which bound the weights and keep every mode within reach."""
    reach = 1 + 1.5 / np.sqrt(bulk.means.shape[1])
    return blend([bulk, bulk.widened(reach, TAIL_DOF), broad], SHARES)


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
    squares = (points - bulk.weights @ bulk.means) ** 2 / bulk.variance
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


def rejection_threshold(
    log_weights: np.ndarray, leverages: np.ndarray, n_proposed: int, most: float
) -> tuple[float, float]:
    """Choose log c for a rejection-sampling chain, and return it with the proposals a pass takes.

    With H(c) = c / E min(w, c) proposals for a pass, a state of weight w is held for
    H(max(w, c)) / H(c) iterations. An effective sample is cheapest at the posterior median of w,
    and hardly dearer above it, so c rises until the draws are nearly independent, or H is `most`.

    `log_weights` holds the finite ones among `n_proposed`.
    """
    order = np.argsort(log_weights)
    top = log_weights[order[-1]]
    weights = np.exp(np.maximum(log_weights[order] - top, -600))
    costs = n_proposed * weights / (np.cumsum(weights) + weights * np.arange(len(weights))[::-1])
    mass = weights * leverages[order]
    below, held = np.cumsum(mass), mass * costs
    mean_hold = (below * costs + held.sum() - np.cumsum(held)) / below[-1] / costs
    # The largest few weights are too noisy to chase.
    enough = (2 * mean_hold - 1 <= AUTOCORRELATION_TIME) | (below >= 0.95 * below[-1])
    index = min(int(enough.argmax()), max(int(np.searchsorted(costs, most, side="right")) - 1, 0))
    return float(top + np.log(weights[index])), float(costs[index])
