"""Weight matrices, held as a root R with W = RᵀR, and weighted least squares with them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, eigsh

from pymc_moments.numerics.columns import column_lengths, reciprocal, unit_columns
from pymc_moments.numerics.gmm.covariance import FactoredCovariance

# A moment is redundant when those before it leave less than this share of its variance.
REDUNDANT_SHARE = 1e-12
# Singular values of a standardised Jacobian below this share of the largest count as zero.
RANK_TOLERANCE = 1e-7
# A low-rank weight leaves each moment at least this share of its variance as its own.
LEAST_OWN_SHARE = 1e-4


@dataclass(frozen=True)
class DenseWeights:
    """A full weight matrix. The root has one row for each moment that counts."""

    root: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        """Factorise a symmetric positive semi-definite W."""
        scale = np.sqrt(np.abs(matrix.diagonal()))
        standardised = unit_diagonal(matrix)
        values, vectors = np.linalg.eigh((standardised + standardised.T) / 2)
        if np.abs(standardised - standardised.T).max() > 1e-5 or values[0] < -1e-10 * values[-1]:
            raise ValueError("weights must be a symmetric, positive semi-definite matrix.")
        kept = values > 1e-15 * len(values) * values[-1]
        return cls((vectors[:, kept] * np.sqrt(values[kept])).T * scale)

    @classmethod
    def from_covariance(cls, covariance: np.ndarray, keep: np.ndarray | None = None) -> Self:
        """Invert a covariance. Redundant moments, and those outside `keep`, get no weight."""
        kept, factor = independent_columns(covariance, keep)
        root = np.zeros((len(factor), len(covariance)))
        if len(factor):
            inverse = linalg.lapack.dtrtri(factor, lower=True)[0]
            root[:, kept] = inverse / np.sqrt(covariance.diagonal()[kept])
        return cls(root)

    @property
    def rank(self) -> int:
        """The number of independent moments with any weight."""
        return len(self.root)

    @property
    def used(self) -> np.ndarray:
        """A mask of the moments with any weight."""
        return self.root.any(axis=0)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """Return R x."""
        return self.root @ x

    def pull_back(self, x: np.ndarray) -> np.ndarray:
        """Return Rᵀ x."""
        return self.root.T @ x


@dataclass(frozen=True)
class LowRankWeights:
    """The inverse of diagonal plus low rank: R = (I − basis diag(shrink) basisᵀ) diag(scale)."""

    scale: np.ndarray
    basis: np.ndarray
    shrink: np.ndarray

    @classmethod
    def from_diagonal(cls, diagonal: np.ndarray) -> Self:
        """Make the weight matrix with this diagonal and nothing else."""
        return cls(np.sqrt(diagonal), np.zeros((len(diagonal), 0)), np.zeros(0))

    @classmethod
    def from_covariance(cls, covariance: FactoredCovariance, rank: int) -> Self:
        """Keep the leading components of the correlation matrix, and each moment's variance."""
        precision = reciprocal(covariance.diagonal())
        if rank == 0:
            return cls.from_diagonal(precision)
        scale, size = np.sqrt(precision), len(precision)
        correlation = LinearOperator(
            (size, size), matvec=lambda x: scale * (covariance @ (scale * x.ravel())), dtype=float
        )
        # A fixed, irregular start makes the iteration repeatable.
        values, vectors = eigsh(correlation, rank, v0=np.cos(np.arange(size) ** 2), tol=1e-9)
        loadings = vectors * np.sqrt(values.clip(0))
        own = np.sqrt(np.maximum(1 - (loadings**2).sum(axis=1), LEAST_OWN_SHARE))
        basis, strength, _ = np.linalg.svd(loadings / own[:, None], full_matrices=False)
        return cls(scale / own, basis, 1 - 1 / np.sqrt(1 + strength**2))

    @property
    def rank(self) -> int:
        """The number of moments with any weight."""
        return int(self.used.sum())

    @property
    def used(self) -> np.ndarray:
        """A mask of the moments with any weight."""
        return self.scale > 0

    def whiten(self, x: np.ndarray) -> np.ndarray:
        """Return R x."""
        return self._deflate(x.T * self.scale).T

    def pull_back(self, x: np.ndarray) -> np.ndarray:
        """Return Rᵀ x."""
        return (self._deflate(x.T) * self.scale).T

    def _deflate(self, x: np.ndarray) -> np.ndarray:
        return x - (x @ self.basis * self.shrink) @ self.basis.T


type Weights = DenseWeights | LowRankWeights


def unit_diagonal(covariance: np.ndarray) -> np.ndarray:
    """Scale a symmetric matrix to a unit diagonal; zero rows stay zero."""
    scale = reciprocal(np.sqrt(np.abs(covariance.diagonal())))
    return covariance * scale * scale[:, None]


def independent_columns(
    covariance: np.ndarray, keep: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Drop each column that those before it determine.

    Returns a mask of the others, and the Cholesky factor of their correlation matrix.
    """
    correlation = unit_diagonal(covariance)
    kept = covariance.diagonal() > 0
    if keep is not None:
        kept &= keep
    while kept.any():
        factor, failed_at = linalg.lapack.dpotrf(correlation[kept][:, kept], lower=True)
        redundant = factor.diagonal() ** 2 < REDUNDANT_SHARE
        if failed_at:
            redundant[failed_at - 1] = True
        if not redundant.any():
            return kept, factor
        kept[np.flatnonzero(kept)[redundant.argmax()]] = False
    return kept, np.zeros((0, 0))


def column_rank(matrix: np.ndarray, tolerance: float = RANK_TOLERANCE) -> int:
    """Return the rank of a matrix whatever the units of its columns."""
    values = np.linalg.svd(unit_columns(matrix), compute_uv=False)
    return int((values > tolerance * values.max(initial=0)).sum())


def left_inverse(matrix: np.ndarray, rank: int) -> np.ndarray:
    """Return the least-squares operator that uses the `rank` most independent columns.

    QR with sorted rows and pivoted columns stays accurate when the rows differ hugely in size,
    as they do under identity weights.
    """
    inverse = np.zeros(matrix.shape[::-1])
    if rank == 0:
        return inverse
    scale = reciprocal(column_lengths(matrix))
    scaled = matrix * scale
    order = np.argsort(-np.abs(scaled).max(axis=1))
    q, r, pivots = linalg.qr(scaled[order], mode="economic", pivoting=True, check_finite=False)
    rank = min(rank, int(np.count_nonzero(r.diagonal())))
    inverse[np.ix_(pivots[:rank], order)] = np.linalg.solve(r[:rank, :rank], q[:, :rank].T)
    return inverse * scale[:, None]


def best_scaling(jacobian: np.ndarray, weights: Weights, spread: np.ndarray) -> np.ndarray:
    """Standardise a Jacobian for judging its rank.

    Weights can hide a moment that has small units, and dividing by each moment's spread alone
    does not separate correlated moments. So use the scaling that is better conditioned.
    """
    weighted = unit_columns(weights.whiten(jacobian))
    if weights.rank < weights.used.sum() or column_rank(weighted, 1e-3) == jacobian.shape[1]:
        return weighted
    scaled = unit_columns(jacobian * (reciprocal(spread) * weights.used)[:, None])
    return max(weighted, scaled, key=column_rank)
