"""Putting a simulator's arguments and statistics on scales that a small network learns well.

Scales are set by the *focus*, the simulations near the posterior. The others are drawn in
logarithmically, so that they still teach the network where the likelihood is low.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtri_exp
from scipy.stats import rankdata

from pymc_moments.numerics.conditional_mixture import NUMPY, Values
from pymc_moments.numerics.distances import decorrelation, robust_scale, trimmed_covariance
from pymc_moments.numerics.synthetic import redundant_columns

# Standardised values beyond this grow logarithmically.
LINEAR_RANGE = 5.0
# A statistic's values stand for cells once more than this share of them are repeats.
REPEAT_SHARE = 0.02
# Stands for the open end of the lowest and the highest cell.
OPEN_END = 1e9
# What a warp must gain over the straight line, in nats a simulation.
WARP_GAIN = 0.005
# The widths of the warps on offer, as shares of the distance from their origin to the median.
WARP_SHARES = (2.5, 1.0, 0.3, 0.02)
MOST_WARP_ROWS = 3000
IMPUTATIONS = 5
# As a share of a column's range. Under Gamma(0.001, 0.001) the usual spread would overflow squares.
LEAST_SCALE = 1e-100


def squash(values: Any, xp: Any = NUMPY) -> Any:
    """Keep values within `LINEAR_RANGE`, and continue smoothly with a logarithm."""
    inside = xp.clip(values, -LINEAR_RANGE, LINEAR_RANGE)
    return inside * (1 + xp.log(xp.maximum(abs(values), LINEAR_RANGE) / LINEAR_RANGE))


def warp(values: Any, knots: np.ndarray, xp: Any = NUMPY) -> Any:
    """Apply asinh((value − origin) / width) to the bent columns, and only rescale the others.

    The rows of `knots` are the origins, the widths, and 1 for bent or 0 for straight.
    """
    scaled = (values - knots[0]) / knots[1]
    return xp.where(knots[2] > 0, xp.arcsinh(scaled), scaled) if knots[2].any() else scaled


def fit_warp(
    values: np.ndarray,
    ends: np.ndarray,
    features: np.ndarray,
    limits: Any = (-np.inf, np.inf),
    shares: Sequence[float] = WARP_SHARES,
    observed: np.ndarray | None = None,
) -> np.ndarray:
    """Choose each column's warp as Box and Cox do, by the likelihood of a normal regression.

    Both the mean and the log variance are regressed on `features`. `ends` holds the least and
    the greatest value that each column has ever taken. Values beyond `limits` are censored, as in
    the emulator's open cells, for a pile of zeros would otherwise pass for skew. With `observed`,
    warps that are steepest there are tried too.
    """
    center = np.median(values, axis=0)
    least = LEAST_SCALE * (ends[1] - ends[0])
    scale = np.maximum(robust_scale(values, center), least)
    options = [np.array([center, scale, 0 * scale])]
    for origin in (*ends, values.min(axis=0), values.max(axis=0)):
        reach = np.where(origin == center, scale, np.maximum(np.abs(origin - center), least))
        options += [np.array([origin, share * reach, 1 + 0 * reach]) for share in shares]
    if observed is not None and shares:
        # Both tails may span many orders of magnitude, and detail matters near the data.
        for reach in np.quantile(np.abs(values - observed), (0.05, 0.3), axis=0):
            options.append(np.array([observed, np.where(reach > 0, reach, scale), 1 + 0 * reach]))
    basis, seen = np.linalg.qr(features)[0], np.clip(values, *limits)
    sides, scores = np.sign(values - seen), []
    for knots in options:
        terms = _regression_terms(warp(values, knots), warp(seen, knots), sides, basis)
        slopes = 1 / knots[1] / np.hypot(1, knots[2] * (values - knots[0]) / knots[1])
        scores.append((terms + np.log(slopes) * (sides == 0)).mean(axis=0) - WARP_GAIN * knots[2])
    return np.array(options)[np.argmax(scores, axis=0), :, np.arange(len(center))].T


def _regression_terms(
    values: np.ndarray, seen: np.ndarray, sides: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Return each value's log-likelihood under a heteroskedastic regression on `basis`.

    Where `sides` is −1 or 1, a value is only known to lie on that side of `seen`. It is imputed.
    """
    values, hidden = values.copy(), np.nonzero(sides)
    log_shares = np.log(_scattered(len(values)))[hidden[0]]
    for _ in range(IMPUTATIONS if sides.any() else 1):
        means = basis @ (basis.T @ values)
        squares = (values - means) ** 2
        squares += 0.02 * np.median(squares, axis=0) + 1e-20
        variances = np.exp(basis @ (basis.T @ np.log(squares)))
        variances *= (squares / variances).mean(axis=0)
        steps = sides[hidden] * np.sqrt(variances[hidden])
        log_masses = log_ndtr((means[hidden] - seen[hidden]) / steps)
        values[hidden] = means[hidden] - steps * ndtri_exp(log_masses + log_shares)
    terms = -(np.log(2 * np.pi * variances) + squares / variances) / 2
    terms[hidden] = log_masses
    return terms


def _scattered(count: int) -> np.ndarray:
    """Return numbers that cover (0, 1) evenly, in an order that follows no pattern of the rows."""
    return np.arange(1, count + 1) * 0.6180339887 % 1


@dataclass(frozen=True)
class ArgumentCoding:
    """A simulator's flattened arguments, warped and whitened into a network's inputs."""

    knots: np.ndarray
    center: np.ndarray
    rotation: np.ndarray

    @classmethod
    def fit(cls, arguments: np.ndarray, focus: np.ndarray, n_prior: int) -> "ArgumentCoding":
        """Warp so that the first `n_prior` rows are symmetric, and whiten the focus."""
        prior = arguments[: min(n_prior, MOST_WARP_ROWS)]
        knots = fit_warp(prior, _ends(arguments), np.ones((len(prior), 1)))
        # Whole numbers would be pulled apart by a warp that rewards their ties.
        knots[2] *= [len(np.unique(column)) > 20 for column in prior.T]
        warped = warp(arguments, knots)
        center = np.median(warped[focus], axis=0)
        least = LEAST_SCALE * np.ptp(warped, axis=0)
        scale = np.maximum(robust_scale(warped[focus], center), least)
        covariance = trimmed_covariance((warped[focus] - center) / scale)
        # An argument that is constant in the focus must still tell the other rows apart.
        everywhere = np.atleast_2d(np.cov(np.tanh((warped - center) / scale / 100), rowvar=False))
        covariance += np.diag(np.diag(covariance) < 1e-12) * np.diag(everywhere) * 1e4
        return cls(knots, center, decorrelation(covariance) / scale[:, None])

    def __call__(self, arguments: Any, xp: Any = NUMPY) -> Any:
        """Return the (rows, inputs) array."""
        return squash((warp(arguments, self.knots, xp) - self.center) @ self.rotation, xp)


@dataclass(frozen=True)
class StatisticCoding:
    """Statistics as whitened residuals from a linear regression on the network's inputs.

    Every step is one to one and triangular, and its Jacobian is free of the parameters, so the
    likelihood changes only by a constant factor.

    Attributes
    ----------
    kept : ndarray of int
        The statistics that carry information of their own.
    moves : ndarray of shape (2, kept)
        A value to replace, or NaN for none, and its stand-in. See `_spike_moves`.
    edges : ndarray of shape (edges, kept)
        For a statistic with repeated values, the midpoints between them, padded with infinity.
    knots, center, rotation : ndarray
        The warp and the whitening that come before `squash`.
    slopes, whitening : ndarray
        The regression, with the intercept last, and the whitening of its residuals.
    """

    kept: np.ndarray
    moves: np.ndarray
    edges: np.ndarray
    knots: np.ndarray
    center: np.ndarray
    rotation: np.ndarray
    slopes: np.ndarray
    whitening: np.ndarray

    @classmethod
    def fit(
        cls,
        statistics: np.ndarray,
        observed: np.ndarray,
        inputs: np.ndarray,
        focus: np.ndarray,
        straight: bool = False,
    ) -> "StatisticCoding":
        """Fit to simulations that succeeded. `straight` keeps the statistics' own scales."""
        kept = informative_columns(statistics)
        statistics, observed = statistics[:, kept], observed[kept]
        moves = np.full((2, len(kept)), np.nan) if straight else _spike_moves(statistics, observed)
        statistics, observed = _moved(statistics, moves), _moved(observed, moves)
        edges = _cell_edges(np.vstack([statistics, observed]))
        near, inputs = statistics[focus], inputs[focus]
        latest = slice(-MOST_WARP_ROWS, None)
        features = _polynomial(inputs[latest])
        # Spreading values over their cells stops a warp from profiting by their ties.
        low, high = _bounded_cells(near[latest], edges)
        spread = low + (high - low) * _scattered(len(low))[:, None]
        shares = () if straight else WARP_SHARES
        knots = fit_warp(spread, _ends(statistics), features, _outer_edges(edges), shares, observed)

        warped = warp(near, knots)
        center = np.median(warped, axis=0)
        widths = np.median(warp(high, knots) - warp(low, knots), axis=0)
        scale = np.maximum(robust_scale(warped, center), widths)
        covariance = trimmed_covariance((warped - center) / scale)
        rotation = _inverse_root(covariance, widths / scale) / scale
        squashed = squash((warped - center) @ rotation.T)
        design = np.column_stack([inputs, np.ones(len(inputs))])
        gram = design.T @ design + 1e-3 * np.eye(design.shape[1])
        slopes = np.linalg.solve(gram, design.T @ squashed)
        covariance = np.atleast_2d(np.cov(squashed - design @ slopes, rowvar=False))
        whitening = _inverse_root(covariance, widths * np.diag(rotation))
        return cls(kept, moves, edges, knots, center, rotation, slopes, whitening)

    def at_zero(self, statistics: np.ndarray) -> Values:
        """Code statistics as if the inputs were zero. Failures stay NaN."""
        statistics = _moved(statistics[:, self.kept], self.moves)
        warped = warp(statistics, self.knots)
        rotated = (warped - self.center) @ self.rotation.T
        squashed = squash(rotated)
        offsets = []
        for end in _cells(statistics, self.edges):
            moved = rotated + (warp(end, self.knots) - warped) * np.diag(self.rotation)
            offset = (squash(moved) - squashed) * np.diag(self.whitening)
            offsets.append(np.clip(offset, -OPEN_END, OPEN_END))
        return Values((squashed - self.slopes[-1]) @ self.whitening.T, *offsets)

    def residuals(self, coded: Values, inputs: Any) -> Values:
        """Subtract from the result of `at_zero` what the inputs predict."""
        return coded._replace(values=coded.values - inputs @ (self.slopes[:-1] @ self.whitening.T))


def informative_columns(statistics: np.ndarray) -> np.ndarray:
    """List the statistics that do not follow from earlier ones, as far as that can be seen.

    The others are constant, monotone in one, or a weighted sum, product or ratio of several. They
    have no joint density, and a network would read information into its error in fitting one.
    """
    ranks = rankdata(statistics, axis=0) - (len(statistics) + 1) / 2
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 0.1)
    copies = (np.triu(np.abs(ranks.T @ ranks), 1) > 1 - 1e-13).any(axis=0)
    logs = np.log(np.where(statistics == 0, 1, np.abs(statistics)))
    products = redundant_columns(logs[None]) & redundant_columns(np.sign(statistics)[None])
    return np.flatnonzero(~(copies | products | redundant_columns(statistics[None])))


def _ends(values: np.ndarray) -> np.ndarray:
    return np.array([values.min(axis=0), values.max(axis=0)])


def _polynomial(inputs: np.ndarray) -> np.ndarray:
    """Return the terms of a quadratic, or as many of the first as the rows can support."""
    leading = inputs[:, :15]
    rows, columns = np.triu_indices(leading.shape[1], 1)
    terms = [np.ones(len(inputs)), inputs, inputs**2, leading[:, rows] * leading[:, columns]]
    return np.column_stack(terms)[:, : max(1, len(inputs) // 10)]


def _inverse_root(covariance: np.ndarray, cell_widths: np.ndarray) -> np.ndarray:
    """Return the triangular whitening of standardised values that are spread over their cells."""
    floor = cell_widths**2 / 12 + 1e-10 * np.maximum(np.diag(covariance), 1e-4)
    return np.tril(np.linalg.inv(np.linalg.cholesky(covariance + np.diag(floor))))


def _spike_moves(statistics: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Move an observed value below all others, if it is common and its neighbours are rare.

    Among them its cell would be too thin for a Gaussian to fill, whereas the lowest cell is open.
    """
    moves = np.full((2, len(observed)), np.nan)
    for column in np.flatnonzero((statistics == observed).mean(axis=0) > REPEAT_SHARE):
        values, counts = np.unique(statistics[:, column], return_counts=True)
        at = int(np.searchsorted(values, observed[column]))
        if 0 < at < len(values) - 1 and counts[at] > 10 * max(counts[at - 1], counts[at + 1]):
            moves[:, column] = values[at], values[0] - np.median(np.abs(values - values[at]))
    return moves


def _moved(statistics: np.ndarray, moves: np.ndarray) -> np.ndarray:
    return np.where(statistics == moves[0], moves[1], statistics)


def _cell_edges(statistics: np.ndarray) -> np.ndarray:
    """Return the midpoints between the values of each column that has many repeats."""
    ordered = np.sort(statistics, axis=0)
    # Equal values may differ by rounding, when their terms were added in another order.
    distinct = np.diff(ordered, axis=0) > 1e-13 * np.abs(ordered[1:])
    distinct &= distinct.mean(axis=0) < 1 - REPEAT_SHARE
    midpoints = np.where(distinct, ordered[1:] / 2 + ordered[:-1] / 2, np.inf)
    return np.sort(midpoints, axis=0)[: distinct.sum(axis=0).max() + 1]


def _outer_edges(edges: np.ndarray) -> np.ndarray:
    """Return where each column's two open cells begin, which is at infinity if it has none."""
    last = np.where(np.isfinite(edges), edges, -np.inf).max(axis=0)
    return np.where(np.isfinite(edges[0]), [edges[0], last], [[-np.inf], [np.inf]])


def _cells(statistics: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of each value's cell. A continuous value is both of its own ends."""
    low, high = statistics.copy(), statistics.copy()
    for column in np.flatnonzero(np.isfinite(edges[0])):
        ends = np.concatenate([[-np.inf], edges[:, column], [np.inf]])
        place = np.searchsorted(edges[:, column], statistics[:, column])
        low[:, column], high[:, column] = ends[place], ends[place + 1]
    return low, high


def _bounded_cells(statistics: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return cells that are centred on their values, and reach the nearer edge."""
    low, high = _cells(statistics, edges)
    half = np.minimum(statistics - low, high - statistics)
    return statistics - half, statistics + half
