"""Expectations of statistics under a distribution at given parameter values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from scipy.integrate import cubature

MOST_TERMS = 1_000_000  # in a sum over a discrete distribution


def raised(x: np.ndarray, order: float) -> np.ndarray:
    """Return xᵒʳᵈᵉʳ. For small whole orders, multiplying is far faster than NumPy's power."""
    return raised(x, order - 1) * x if order in range(3, 9) else x**order


@dataclass(frozen=True)
class Statistic:
    """A function of one observation. Those of the form (y − centre)ᵒʳᵈᵉʳ have an order."""

    label: str
    function: Callable[[np.ndarray], Any]
    order: float | None = None
    centre: float = 0.0

    @classmethod
    def power(cls, label: str, order: float, centre: float = 0.0) -> "Statistic":
        """Make the statistic (y − centre)ᵒʳᵈᵉʳ."""
        return cls(label, lambda y: raised(y - centre, order), order, centre)


def evaluate(statistics: Sequence[Statistic], y: np.ndarray) -> np.ndarray:
    """Return a (values, statistics) matrix."""
    columns = [np.asarray(statistic.function(y), dtype=float) for statistic in statistics]
    for statistic, column in zip(statistics, columns, strict=True):
        if column.shape != y.shape:
            raise ValueError(
                f"The moment {statistic.label} must return one value for each observation, got "
                f"shape {column.shape} for {len(y)} of them. Do not average."
            )
    return np.array(columns).T  # NumPy reduces contiguous columns several times faster


class Law:
    """A SciPy distribution with its arguments, replaced by zero with probability 1 − psi.

    SciPy's own frozen distributions take longer to make than a whole fit does. Where SciPy has to
    search for each quantile, `stand_in` is a law with quick quantiles and tails at least as heavy.
    """

    def __init__(
        self,
        kind: Any,
        *shapes: float,
        psi: float = 1.0,
        stand_in: "Law | None" = None,
        **placing: float,
    ) -> None:
        self.kind, self.shapes, self.psi, self.placing = kind, shapes, psi, placing
        self.stand_in = stand_in
        self.is_discrete = hasattr(kind, "pmf")

    def call(self, method: str, *first: Any, **options: Any) -> Any:
        """Call a method of the distribution, without its inflated zeros."""
        return getattr(self.kind, method)(*first, *self.shapes, **self.placing, **options)

    def expect(
        self, statistics: Sequence[Statistic], spread: np.ndarray, accuracy: float = 1e-10
    ) -> np.ndarray:
        """Return each statistic's expectation, not finite where there is none.

        Quadrature aims for `accuracy` times `spread`, each statistic's typical variation.
        """
        is_known = np.array([statistic.order in (1, 2, 3, 4) for statistic in statistics])
        known = list(compress(statistics, is_known))
        others = list(compress(statistics, ~is_known))
        expected = np.empty(len(statistics))
        if known:
            expected[is_known] = self._powers(known)
        if others and self.is_discrete:
            expected[~is_known] = self._sum(others)
        elif others:
            expected[~is_known] = self._integrate(others, spread[~is_known], accuracy)
        if self.psi == 1:
            return expected
        return self.psi * expected + (1 - self.psi) * evaluate(statistics, np.zeros(1))[0]

    def covariance(self, statistics: Sequence[Statistic], spread: np.ndarray) -> np.ndarray:
        """Return the covariance matrix of the statistics, not finite if there is none."""
        means, pairs = self.expect(statistics, spread), np.triu_indices(len(statistics))

        def product(i: Any, j: Any) -> Statistic:
            first, second = statistics[i].function, statistics[j].function
            return Statistic("product", lambda y: (first(y) - means[i]) * (second(y) - means[j]))

        matrix = np.empty((len(statistics),) * 2)
        products = list(map(product, *pairs))
        matrix[pairs] = matrix.T[pairs] = self.expect(
            products, np.outer(spread, spread)[pairs], 1e-8
        )
        return matrix

    def tail_growth(self, statistics: Sequence[Statistic]) -> np.ndarray:
        """Return e, where each statistic grows as u⁻ᵉ with the tail probability u.

        Its mean exists if e < 1, and its variance if e < 1/2.
        """
        if self.is_discrete:  # the discrete families all have exponential tails or none
            return np.zeros(len(statistics))
        chances = np.array([0.5, 1e-8, 1e-12])
        growth = []
        for side in ("ppf", "isf"):
            middle, near, far = evaluate(statistics, (self.stand_in or self).call(side, chances))
            growth.append(np.log(np.abs((far - middle) / (near - middle))) / math.log(1e4))
        return np.nan_to_num(growth, nan=0, posinf=0, neginf=0).max(axis=0)

    def _powers(self, statistics: Sequence[Statistic]) -> list[float]:
        orders = [int(statistic.order or 0) for statistic in statistics]
        shape = np.zeros(4)
        shape[: max(orders)] = self.call("stats", moments="mvsk"[: max(orders)])
        mean, variance, skew, kurtosis = shape
        central = [1, 0, variance, skew * variance**1.5, (kurtosis + 3) * variance**2]
        return [
            sum(math.comb(k, j) * central[j] * (mean - s.centre) ** (k - j) for j in range(k + 1))
            for k, s in zip(orders, statistics, strict=True)
        ]

    def _sum(self, statistics: Sequence[Statistic]) -> np.ndarray:
        (mean, variance), (lowest, highest) = self.call("stats"), self.call("support")
        # Forty standard deviations, and forty e-foldings of an over-dispersed tail.
        reach = 40 * (np.sqrt(variance) + variance / mean + 1)
        lowest, highest = max(lowest, np.floor(mean - reach)), min(highest, mean + reach)
        if not highest - lowest < MOST_TERMS:
            return np.full(len(statistics), np.nan)
        y = np.arange(lowest, highest + 1, dtype=float)
        chances = self.call("pmf", y)
        return chances[chances != 0] @ evaluate(statistics, y[chances != 0])

    def _integrate(
        self, statistics: Sequence[Statistic], spread: np.ndarray, accuracy: float
    ) -> np.ndarray:
        """Integrate over quantiles, which needs no knowledge of location or scale."""
        sampler = self.stand_in or self
        median = sampler.call("ppf", np.array([0.5]))
        if not np.isfinite(median).all() or self.tail_growth(statistics).max() >= 1:
            return np.full(len(statistics), np.nan)
        middle = np.nan_to_num(evaluate(statistics, median)[0], posinf=0, neginf=0)

        def integrand(depth: np.ndarray) -> np.ndarray:
            chance = np.exp(-(depth**2)) / 2
            y = np.concatenate([sampler.call(side, chance[:, 0]) for side in ("ppf", "isf")])
            values = evaluate(statistics, y) - middle
            # A far quantile rounds to the end of the support, where a statistic may be infinite.
            values[np.isinf(values)] = 0
            if self.stand_in:
                values *= np.exp(self.call("logpdf", y) - sampler.call("logpdf", y))[:, None]
            return (values[: len(depth)] + values[len(depth) :]) * 2 * depth * chance / spread

        result = cubature(
            integrand, [0.0], [9.0], atol=accuracy, rtol=accuracy, max_subdivisions=100
        )
        return np.where(
            result.error < 1e4 * accuracy * (1 + np.abs(result.estimate)),
            middle + spread * result.estimate,
            np.nan,
        )
