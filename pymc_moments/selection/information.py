"""How much statistics say about parameters, by regression between smooth functions of both.

Information is half the log of a ratio of variances, so it is the mutual information in nats where
everything is normal. Curved functions on both sides let it see a statistic that informs through
its spread, or through an even function of a parameter.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import linalg, special, stats

from pymc_moments.numerics.distances import decorrelation
from pymc_moments.numerics.scaling import Scaling

DEGREE = 4
N_FUNCTIONS = DEGREE + 1
# No variance is taken to fall below this share, so that exact relations stay finite.
FLOOR = 1e-9


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """Return centred columns of the same span with unit covariance; fewer, if some coincide."""
    centred = (columns - columns.mean(axis=0))[:, np.ptp(columns, axis=0) > 0]
    if centred.shape[1] == 0:
        return centred
    return centred @ decorrelation(centred.T @ centred / len(centred))


def smooth_functions(values: np.ndarray) -> np.ndarray:
    """Span the values themselves and polynomials in their ranks, padded with zero columns."""
    ranks = 2 * stats.rankdata(values) / (len(values) + 1) - 1
    scaled = Scaling.of(values[:, None])(values[:, None])
    basis = orthonormal(np.c_[scaled, legvander(ranks, DEGREE)[:, 1:]])
    return np.pad(basis, [(0, 0), (0, N_FUNCTIONS - basis.shape[1])])


def unexplained_by(index: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Return what is left of a response after any smooth function of one index."""
    knots = np.quantile(index, np.linspace(0, 1, 12))
    hats = np.column_stack([np.interp(index, knots, row) for row in np.eye(len(knots))])
    basis = orthonormal(np.c_[hats, smooth_functions(index)])
    return response - response.mean(axis=0) - basis @ (basis.T @ response) / len(index)


class Information:
    """Regressions of parameters on any subset of statistics, from one matrix of products.

    Parameters
    ----------
    parameters, statistics : ndarray
        Finite, with one row for each simulation. No parameter is constant.
    """

    def __init__(self, parameters: np.ndarray, statistics: np.ndarray) -> None:
        self.n, self.k = statistics.shape
        self._statistics = statistics
        features = np.hstack([smooth_functions(column) for column in statistics.T])
        self._gram = features.T @ features / self.n
        self._df = np.diag(self._gram).reshape(self.k, -1).sum(axis=1).round()
        self._gram[np.diag_indices_from(self._gram)] += FLOOR
        bases = [smooth_functions(column) for column in parameters.T]
        self._products = np.stack([features.T @ basis / self.n for basis in bases])

        # Each parameter gives two responses: the function of it that all statistics predict best,
        # and the best of what that prediction leaves, such as the sign after the size.
        factor, firsts, seconds = linalg.cho_factor(self._gram), [], []

        def best_predicted(responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            products = features.T @ responses / self.n
            slopes = linalg.cho_solve(factor, products)
            direction = np.linalg.eigh(products.T @ slopes)[1][:, -1]
            return responses @ direction, features @ (slopes @ direction)

        for basis in bases:
            first, prediction = best_predicted(basis)
            firsts.append(first)
            others = basis - np.outer(first, first @ basis / self.n)
            if others.var(axis=0).sum() > 0.5:  # a binary parameter has no other function
                seconds.append(best_predicted(unexplained_by(prediction, others))[0])
        blocks = [orthonormal(np.column_stack(part)) for part in (firsts, seconds) if part]
        sizes = [block.shape[1] for block in blocks]
        self._same_block = linalg.block_diag(*(np.ones((size, size)) for size in sizes))
        self._cross = features.T @ np.hstack(blocks) / self.n
        # Twice what a useless statistic gains by chance, as in Akaike's criterion.
        self._price = self._df * sum(sizes) / self.n

    def alone(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each statistic's information about each parameter, and a p-value for none."""
        products = self._products.reshape(-1, self.k, N_FUNCTIONS, N_FUNCTIONS)
        squares = np.linalg.svd(products, compute_uv=False).transpose(1, 0, 2) ** 2
        df = np.maximum(self._df[:, None], 1) * N_FUNCTIONS
        p_values = special.chdtrc(df, self.n * squares.sum(axis=2))
        return -np.log(np.maximum(1 - squares[..., 0], FLOOR)) / 2, p_values

    def order(self) -> tuple[list[int], np.ndarray]:
        """Add statistics greedily, bar exact copies. Return them, and the running information."""
        gram, cross, left = self._gram.copy(), self._cross.copy(), np.eye(self._cross.shape[1])
        copies, chosen, totals = _Copies(self._statistics), [], [0.0]
        while len(candidates := np.flatnonzero(~copies.found)):
            rows = _rows(candidates)
            own = gram[rows[:, :, None], rows[:, None, :]]
            explained = cross[rows].transpose(0, 2, 1) @ np.linalg.solve(own, cross[rows])
            gains = self._nats(left - explained) - self._nats(left) - self._price[candidates]
            # Among equals, rounding must not decide: the first one listed wins.
            best = np.argmax(gains >= gains.max() - 1e-6)
            slopes = np.linalg.solve(own[best], gram[rows[best]])
            cross -= slopes.T @ cross[rows[best]]
            gram -= slopes.T @ gram[rows[best]]
            left = left - explained[best]
            chosen.append(int(candidates[best]))
            totals.append(totals[-1] + gains[best])
            copies.add(chosen[-1])
        return chosen, np.array(totals)

    def pruned(self, chosen: Sequence[int], needed: float) -> tuple[list[int], np.ndarray]:
        """Drop statistics while the rest hold `needed`. Return those, and the loss without each."""
        kept = list(chosen)
        while True:
            rows = _rows(np.array(kept)).ravel()
            inverse = np.linalg.inv(self._gram[np.ix_(rows, rows)])
            slopes = inverse @ self._cross[rows]
            left = np.eye(slopes.shape[1]) - self._cross[rows].T @ slopes
            local = _rows(np.arange(len(kept)))
            own = inverse[local[:, :, None], local[:, None, :]]
            lost = slopes[local].transpose(0, 2, 1) @ np.linalg.solve(own, slopes[local])
            losses = self._nats(left) - self._nats(left + lost) - self._price[kept]
            total = self._nats(left) - self._price[kept].sum()
            if len(kept) == 1 or total - losses.min() < needed:
                return kept, losses
            del kept[losses.argmin()]

    def _nats(self, left: np.ndarray) -> np.ndarray:
        variances = np.linalg.eigvalsh(left * self._same_block)
        return -np.log(np.maximum(variances, FLOOR)).sum(axis=-1) / 2


def _rows(statistics: np.ndarray) -> np.ndarray:
    return statistics[:, None] * N_FUNCTIONS + np.arange(N_FUNCTIONS)


class _Copies:
    """Marks statistics that are constant, linear in the chosen ones, or monotone in one of them."""

    def __init__(self, statistics: np.ndarray) -> None:
        sample = statistics[:: max(1, len(statistics) // max(2000, 4 * statistics.shape[1]))]
        self.found = np.ptp(statistics, axis=0) == 0
        self._ranks = stats.rankdata(sample, axis=0) - (len(sample) + 1) / 2
        # Every row gets about the same say, or one huge value would make columns look collinear.
        centred = np.c_[sample - np.median(sample, axis=0), np.ones(len(sample))]
        sizes = np.quantile(np.abs(centred), 0.9, axis=0)
        centred /= np.where(sizes > 0, sizes, np.abs(centred).max(axis=0) + 1e-300)
        self._left = centred / np.abs(centred).max(axis=1, keepdims=True)
        self._squares = (self._left**2).sum(axis=0)
        self._remove(-1)

    def add(self, chosen: int) -> None:
        self._remove(chosen)
        ranks = self._ranks[:, [chosen]]
        monotone = (self._ranks == ranks).all(axis=0) | (self._ranks == -ranks).all(axis=0)
        linear = (self._left**2).sum(axis=0) < 1e-12 * self._squares
        # A rare event may be constant in the sample, which says nothing of it.
        self.found |= (monotone | linear[:-1]) & self._ranks.any(axis=0)
        self.found[chosen] = True

    def _remove(self, index: int) -> None:
        column = self._left[:, index].copy()
        if column.any():
            self._left -= np.outer(column, column @ self._left / (column @ column))
