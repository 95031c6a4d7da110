"""Large-sample inference for any estimator that minimises a weighted gap between statistics."""

import math
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy import special

from pymc_moments.numerics.gmm.weights import (
    RANK_TOLERANCE,
    Weights,
    best_scaling,
    column_rank,
    left_inverse,
)


class Covariance(Protocol):
    """A covariance matrix as an array, or in a form that is never multiplied out."""

    def __matmul__(self, other: np.ndarray, /) -> np.ndarray: ...

    def diagonal(self) -> np.ndarray:
        """Return the variances."""


@dataclass(frozen=True, repr=False)
class ChiSquaredTest:
    """The result of a test.

    Attributes
    ----------
    statistic, df, pvalue
        The statistic, its degrees of freedom, and its chi-squared upper tail.
    reason : str or None
        Why the test is not valid. The statistic and the p-value are then NaN.

    Examples
    --------
    >>> ChiSquaredTest(3.8415, 1)
    chi2(1) = 3.841, p = 0.05
    """

    statistic: float
    df: int
    reason: str | None = None

    @property
    def pvalue(self) -> float:
        """The chance of so large a statistic under the null hypothesis."""
        return float(special.chdtrc(self.df, self.statistic))

    def __repr__(self) -> str:
        if self.reason:
            return f"not available: {self.reason}"
        return f"chi2({self.df}) = {self.statistic:.4g}, p = {self.pvalue:.3g}"


@dataclass(frozen=True)
class LocalFit:
    """A fit, linearised at its estimate. Arrays carry no labels here."""

    observed: np.ndarray
    fitted: np.ndarray
    jacobian: np.ndarray
    weights: Weights
    rank: int
    unidentified: np.ndarray  # a mask of the parameters
    condition_number: float
    sensitivity: np.ndarray
    cov: np.ndarray
    observed_sd: np.ndarray
    gap_sd: np.ndarray

    @classmethod
    def from_moments(
        cls,
        observed: np.ndarray,
        fitted: np.ndarray,
        jacobian: np.ndarray,
        covariance: Covariance,
        weights: Weights,
        rank_tolerance: float = RANK_TOLERANCE,
    ) -> Self:
        """Work out the sandwich, the sensitivity and what is identified.

        Parameters
        ----------
        observed, fitted : (moments,) arrays
            The statistics of the data, and of the model at the estimate.
        jacobian : (moments, parameters) array
            G, the derivative of `fitted`.
        covariance : (moments, moments) array
            V, the covariance of ``observed - fitted`` at the true parameters. It is S / n for a
            mean of n rows, and includes any simulation noise.
        weights
            W, as minimised. For a J test it estimates V⁻¹: ``DenseWeights.from_covariance(V)``.
        rank_tolerance
            The relative error of G. Directions that move the moments less count as unidentified.
        """
        n_params = jacobian.shape[1]
        variance = covariance.diagonal().clip(0)
        scaled = best_scaling(jacobian, weights, np.sqrt(variance))
        _, strengths, directions = np.linalg.svd(scaled, full_matrices=len(scaled) < n_params)
        rank = int((strengths > rank_tolerance * strengths.max(initial=0)).sum())
        unidentified = np.linalg.norm(directions[rank:], axis=0) > math.sqrt(rank_tolerance)

        sensitivity = weights.pull_back(left_inverse(weights.whiten(jacobian), rank).T).T
        cross = covariance @ sensitivity.T
        cov = sensitivity @ cross
        cov = (cov + cov.T) / 2
        # The diagonal of (I − GΛ) V (I − GΛ)ᵀ, which is zero for a moment that is fitted exactly.
        gap_variance = variance + ((jacobian @ cov - 2 * cross) * jacobian).sum(axis=1)
        gap_variance[gap_variance < 1e-9 * variance] = 0
        if weights.rank <= rank:
            gap_variance[weights.used] = 0
        cov[unidentified] = cov[:, unidentified] = sensitivity[unidentified] = np.nan
        return cls(
            observed=observed,
            fitted=fitted,
            jacobian=jacobian,
            weights=weights,
            rank=rank,
            unidentified=unidentified,
            condition_number=float(strengths[0] / strengths[-1]) if rank == n_params else math.inf,
            sensitivity=sensitivity,
            cov=cov,
            observed_sd=np.sqrt(variance),
            gap_sd=np.sqrt(gap_variance),
        )

    @property
    def gap(self) -> np.ndarray:
        """Observed less fitted."""
        return self.observed - self.fitted

    @property
    def std_errors(self) -> np.ndarray:
        """The sandwich standard errors."""
        return np.sqrt(self.cov.diagonal().clip(0))

    def j_test(self, df: int, reason: str | None) -> ChiSquaredTest:
        """Test the over-identifying moments, unless there is a reason why that is not valid."""
        if df <= 0:
            reason = "the model is exactly identified, so no moment is left over to test it"
        if reason:
            return ChiSquaredTest(math.nan, max(df, 0), reason)
        return ChiSquaredTest(float(np.sum(self.weights.whiten(self.gap) ** 2)), df)

    def j_without(self, suspects: np.ndarray) -> tuple[float, int]:
        """Return the least J left when some moments may miss freely, and how many that frees.

        Giving a moment an offset of its own is the same as dropping it from both the gap and V.
        The fit itself is among the candidates, so the result cannot exceed J.
        """
        offsets = np.zeros((len(self.gap), len(suspects)))
        offsets[suspects, np.arange(len(suspects))] = 1
        design = self.weights.whiten(np.column_stack([self.jacobian, offsets]))
        misfit, rank = self.weights.whiten(self.gap), column_rank(design)
        left = misfit - design @ (left_inverse(design, rank) @ misfit)
        return min(float(left @ left), float(misfit @ misfit)), rank - self.rank


def wald_test(miss: np.ndarray, slopes: np.ndarray, cov: np.ndarray) -> ChiSquaredTest:
    """Test that restrictions with these values and this Jacobian are zero."""
    involved = slopes.any(axis=0)
    slopes, cov = slopes[:, involved], cov[np.ix_(involved, involved)]
    if np.isnan(cov).any():
        return ChiSquaredTest(math.nan, len(miss), "a parameter in it has no standard error")
    variance = slopes @ cov @ slopes.T
    sd = np.sqrt(variance.diagonal())
    if not (sd > 0).all() or np.linalg.eigvalsh(variance / np.outer(sd, sd))[0] < 1e-12:
        raise ValueError(
            "The restrictions are not independent: one is empty or follows from the others, or "
            "there are more than the covariance of the estimates can support. Test fewer."
        )
    z = miss / sd
    return ChiSquaredTest(float(z @ np.linalg.solve(variance / np.outer(sd, sd), z)), len(miss))
