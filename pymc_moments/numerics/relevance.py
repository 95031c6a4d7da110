"""How much each statistic says about the parameters, judged from simulations."""

from itertools import combinations

import numpy as np
from scipy.special import chdtri, ndtri

from pymc_moments.numerics.scaling import standardised, uniform_scores

MOST_ROWS = 6000
FALSE_ALARM = 1e-3
# An uninformative statistic keeps this weight, which leaves its scale finite.
LEAST_WEIGHT = 0.003
N_PROBES, N_NEIGHBOURS = 300, 8


def relevance(points: np.ndarray, statistics: np.ndarray) -> np.ndarray:
    """Return the share of each statistic's variation that bears on the parameters.

    It is the largest of three: what the parameters explain of its level, what they explain of its
    spread, and what it adds to the other statistics in predicting one parameter. The parameters
    enter through waves and products, so even functions count. What chance could give is zero.
    """
    uniform, scores = uniform_scores(points), standardised(ndtri(uniform_scores(statistics)))
    normal, (n, d) = ndtri(uniform), points.shape
    waves = [np.cos(np.pi * order * uniform) for order in range(1, 6 if d <= 10 else 3)]
    products = [normal[:, [i]] * normal[:, [j]] for i, j in combinations(range(d), 2) if d <= 8]
    basis = np.linalg.qr(standardised(np.hstack([normal, normal**2, *waves, *products])))[0]
    shares = [
        _beyond_chance(((basis.T @ response) ** 2).sum(axis=0) / n, basis.shape[1], n)
        for response in (scores, standardised(np.abs(scores)))
    ]
    # A statistic that ignores the parameters can still cancel another's noise.
    precision = np.linalg.inv(scores.T @ scores / n + 1e-6 * np.eye(scores.shape[1]))
    slopes = precision @ scores.T @ normal / n
    added = slopes**2 / np.diag(precision)[:, None]
    partial = added / (added + (normal - scores @ slopes).var(axis=0) + 1e-12)
    alone = _beyond_chance(partial.max(axis=1), 1, n - scores.shape[1], FALSE_ALARM / d)
    return np.max([*shares, alone], axis=0)


def neighbour_errors(points: np.ndarray, scaled: np.ndarray, n_probes: int) -> np.ndarray:
    """Run a small ABC for each of the first rows against the others, and return its log error."""
    probes, table = scaled[:n_probes], scaled[n_probes:]
    distances = np.einsum("ij,ij->i", table, table) - 2 * probes @ table.T
    nearest = np.argpartition(distances, N_NEIGHBOURS, axis=1)[:, :N_NEIGHBOURS]
    squares = (points[n_probes:][nearest] - points[:n_probes, None]) ** 2
    return np.log(squares.mean(axis=1) + 1e-12).sum(axis=1)


def informative_weights(
    points: np.ndarray, scaled: np.ndarray, earlier: np.ndarray | None = None
) -> np.ndarray | None:
    """Weight scaled statistics by their relevance, if held-out rows show that this helps.

    A weight falls only gradually from an `earlier` one: among narrower proposals, a statistic that
    has ruled out a distant mode can look idle.
    """
    points, scaled = points[:MOST_ROWS], scaled[:MOST_ROWS]
    n_probes = min(N_PROBES, len(points) // 4)
    if scaled.shape[1] == 1 or len(points) < 100 + 4 * scaled.shape[1] + 30 * points.shape[1]:
        return earlier
    weights = np.sqrt(relevance(points[n_probes:], scaled[n_probes:]))
    if not weights.any():
        return earlier
    weights = np.maximum(
        weights / weights.max(), LEAST_WEIGHT if earlier is None else earlier / 2.5
    )
    # A statistic that rarely differs from the data costs few hits, and gives little to judge by.
    weights = np.where((scaled == 0).mean(axis=0) > 0.9, 1.0, np.maximum(weights, LEAST_WEIGHT))
    ranks, bounded = ndtri(uniform_scores(points)), np.clip(scaled, -1e6, 1e6)
    plain, weighted = (neighbour_errors(ranks, bounded * w, n_probes) for w in (1.0, weights))
    gains = plain - weighted
    # To take up weights, or to drop them again, needs clear evidence.
    bar = (2 if earlier is None else -2) * gains.std() / np.sqrt(n_probes)
    return weights if gains.mean() > bar else None


def _beyond_chance(
    shares: np.ndarray, terms: int, n: int, level: float = FALSE_ALARM
) -> np.ndarray:
    return np.where(shares * n > chdtri(terms, level), shares - terms / n, 0.0)
