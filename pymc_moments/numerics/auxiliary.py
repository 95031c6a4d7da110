"""Statistics for an ordinary likelihood whose user has not chosen any."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pymc_moments.numerics.columns import unit_columns
from pymc_moments.numerics.distances import robust_scale

# Vectors up to this length give every cross-product; longer ones are read as series.
MOST_COLUMNS = 8
LAGS = 3


def pattern_basis(patterns: np.ndarray, most: int) -> np.ndarray:
    """Return a constant and the main patterns among (observations, patterns), orthonormal."""
    size = len(patterns)
    patterns = patterns[:, np.isfinite(patterns).all(axis=0)]
    varies = np.ptp(patterns, axis=0) > 1e-10 * np.abs(patterns).max(axis=0)
    centred = unit_columns(patterns[:, varies] - patterns[:, varies].mean(axis=0))
    basis, strengths, _ = np.linalg.svd(centred, full_matrices=False)
    count = min(most, int((strengths > 1e-4 * strengths.max(initial=0)).sum()))
    return np.column_stack([np.full(size, size**-0.5), basis[:, :count]])


@dataclass(frozen=True)
class AuxiliaryStatistics:
    """The scores of a simple model that is fitted to the data once (Gallant and Tauchen, 1996).

    Residuals from the data's own regression on `basis` are softened by asinh, so that heavy tails
    do no harm. The statistics are their regression on the basis and their powers, with products of
    neighbours where the likelihood ties observations together.

    Attributes
    ----------
    basis, spread_basis : ndarray of shape (observations, patterns)
        What the residuals, and their squares, are regressed on.
    levels : ndarray
        For data that take a few values only, those whose shares replace the powers.
    length : int
        The length of the dependent vectors along the last axis; 1 for independent observations.
    """

    basis: np.ndarray
    spread_basis: np.ndarray
    fitted: np.ndarray
    scale: float
    levels: np.ndarray
    n_powers: int
    length: int
    is_batched = True

    @classmethod
    def of(
        cls, data: np.ndarray, patterns: list[np.ndarray], n_params: int, length: int
    ) -> Self | None:
        """Build the statistics, or return None where the data are too few to need any.

        `patterns` holds, for each of the likelihood's parameters that differs between observations,
        its values at several parameter points, as (observations, points).
        """
        values = data.astype(float).ravel()
        size = len(values)
        columns = np.tile(np.eye(length), (size // length, 1)) if length <= MOST_COLUMNS else None
        # Dependent vectors get a mean for each element, unless there is but one vector.
        shared = [columns] if columns is not None and 1 < length < size else []
        most = min(2 * n_params + length * len(shared), size - 1)
        basis = pattern_basis(np.column_stack([np.ones(size), *patterns, *shared]), most)
        if basis.shape[1] == size:
            return None
        spread_basis = basis if len(patterns) > 1 and basis.shape[1] < size / 10 else basis[:, :1]
        fitted = basis @ (basis.T @ values) if basis.shape[1] > 1 else np.median(values)
        residuals = (values - fitted)[:, None]
        is_saturated = np.abs(residuals).max() <= 1e-9 * np.abs(values).max()
        spread = values[:, None] if is_saturated else residuals
        scale = 3 * float(robust_scale(spread, np.zeros(1))[0])
        distinct = np.unique(values)
        is_coded = data.dtype.kind != "f" and 1 < len(distinct) <= min(n_params + 1, size / 5)
        n_powers = 1 if is_coded or is_saturated else min(max(3, min(n_params + 1, 6)), size // 4)
        if basis.shape[1] > 1:
            n_powers = min(n_powers, 3)
        if not is_saturated:
            n_powers = min(n_powers, len(distinct) - 1)
        levels = distinct[2:] if is_coded else distinct[:0]
        return cls(basis, spread_basis, np.asarray(fitted), scale, levels, n_powers, length)

    def __call__(self, data: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named statistics of a batch of data sets."""
        values = data.reshape(len(data), -1)
        root = np.sqrt(values.shape[1])
        soft = np.arcsinh((values - self.fitted) / self.scale)
        statistics, power = {"location": soft @ self.basis / root}, soft
        for order in range(2, self.n_powers + 1):
            power = power * soft
            basis = self.spread_basis if order == 2 else self.basis[:, :1]
            statistics["spread" if order == 2 else f"power{order}"] = power @ basis / root
        for level in self.levels:
            statistics[f"share of {level:g}"] = (values == level).mean(axis=1)
        vectors = soft.reshape(len(data), -1, self.length)
        if 1 < self.length <= MOST_COLUMNS and vectors.shape[1] > 2 * self.length:
            rows, columns = np.triu_indices(self.length)
            # The first square follows from the others and the spread.
            statistics["product"] = (vectors.mT @ vectors)[:, rows[1:], columns[1:]] / root**2
        elif self.length > 1:
            for lag in range(1, min(LAGS, self.length // 3) + 1):
                products = np.vecdot(vectors[..., lag:], vectors[..., :-lag])
                statistics[f"lag{lag}"] = products.sum(axis=1) / root**2
        return {
            name: part[:, 0] if part.shape[1:] == (1,) else part
            for name, part in statistics.items()
        }
