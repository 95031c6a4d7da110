"""One minimisation of a GMM objective, as nonlinear least squares."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pymc_moments.numerics.moment_conditions import ArrayFunction, Conditions
from pymc_moments.numerics.moment_covariance import CovarianceRule
from pymc_moments.numerics.moment_weights import (
    RANK_TOLERANCE,
    DenseWeights,
    Weights,
    best_scaling,
    column_rank,
    left_inverse,
)

# Forward differences are too coarse for a Jacobian whose condition number exceeds this.
ILL_CONDITIONED = 1e3


class Minimum(NamedTuple):
    """Where a search ended, and whether that was only because its iterations ran out."""

    theta: np.ndarray
    exhausted: bool = False


class _Stop(Exception):
    """Ends SciPy's search by our own rule, which is in standard errors."""


def weighted_jacobian(conditions: Conditions, theta: np.ndarray, weights: Weights) -> np.ndarray:
    """Return R G, with G as precise as its conditioning demands."""
    jacobian = weights.whiten(conditions.jacobian(theta))
    if conditions.derivative is None and column_rank(jacobian, 1 / ILL_CONDITIONED) < len(theta):
        return weights.whiten(conditions.jacobian(theta, precise=True))
    return jacobian


def minimise(
    conditions: Conditions,
    theta: np.ndarray,
    weights: Weights,
    *,
    tolerance: float,
    calibrated: bool,
    max_iter: int,
) -> Minimum:
    """Minimise ḡᵀWḡ for a fixed W.

    With `calibrated` weights R ḡ is in standard errors, and so is the tolerance. With any others
    the tolerance is relative to the misfit.
    """
    if conditions.is_linear:
        solution = _solve_linear(conditions, theta, weights)
        if ((conditions.lower <= solution) & (solution <= conditions.upper)).all():
            return Minimum(solution)
    return _search(
        lambda point: weights.whiten(conditions.at(point)[1]),
        lambda point: weighted_jacobian(conditions, point, weights),
        conditions,
        theta,
        lambda misfit: tolerance * (1 if calibrated else misfit),
        max_iter,
    )


def _solve_linear(conditions: Conditions, theta: np.ndarray, weights: Weights) -> np.ndarray:
    values, mean = conditions.at(theta)
    jacobian = conditions.jacobian(theta)
    rank = column_rank(best_scaling(jacobian, weights, conditions.spread_of(values)))
    return theta - left_inverse(weights.whiten(jacobian), rank) @ weights.whiten(mean)


class UpdatedObjective:
    """The continuously updated objective ḡᵀS(θ)⁻¹ḡ as a sum of squares."""

    def __init__(self, conditions: Conditions, rule: CovarianceRule, keep: np.ndarray) -> None:
        self.conditions, self.rule, self.keep = conditions, rule, keep
        self._last: tuple[bytes, DenseWeights] | None = None

    def weights(self, theta: np.ndarray) -> DenseWeights:
        """Return S(θ)⁻¹."""
        if self._last is None or self._last[0] != theta.tobytes():
            covariance = self.conditions.covariance_of(self.conditions.at(theta)[0], self.rule)
            self._last = (
                theta.tobytes(),
                DenseWeights.from_covariance(covariance.dense(), self.keep),
            )
        return self._last[1]

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """Return R(θ) ḡ(θ), or NaN where S(θ) has no inverse."""
        mean, size = self.conditions.at(theta)[1], self.keep.sum()
        if not np.isfinite(mean).all() or self.weights(theta).rank < size:
            return np.full(size, np.nan)
        return self.weights(theta).whiten(mean)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """Return R G, with the rank-one change that makes the objective's gradient exact.

        With λ = S⁻¹ḡ held fixed, half the gradient is Gᵀλ − ½ ∂(λᵀSλ)/∂θ. The second term is the
        variance of one column, so it costs far less than differentiating S.
        """
        conditions, weights = self.conditions, self.weights(theta)
        residuals = self.residuals(theta)
        jacobian = weighted_jacobian(conditions, theta, weights)
        if not residuals.any():
            return jacobian
        variance = conditions.variance_along(weights.pull_back(residuals), self.rule)
        here, slopes = variance(conditions.at(theta)[0]), np.zeros(len(theta))
        lengths = np.linalg.norm(jacobian, axis=0)
        for index in np.flatnonzero(lengths):
            step = conditions.resolution * np.sqrt(conditions.n_rows) / lengths[index]
            point = conditions.shifted(theta, index, max(step, 1e-11 * abs(theta[index])))
            slopes[index] = (variance(conditions.function(point)) - here) / (point - theta)[index]
        return jacobian - np.outer(residuals, np.nan_to_num(slopes)) / (2 * residuals @ residuals)

    def minimise(self, theta: np.ndarray, tolerance: float, max_iter: int) -> Minimum:
        """Find the local minimum next to `theta`."""
        return _search(
            self.residuals, self.jacobian, self.conditions, theta, lambda _: tolerance, max_iter
        )


def _search(
    residuals: ArrayFunction,
    jacobian: ArrayFunction,
    conditions: Conditions,
    start: np.ndarray,
    tolerance: Callable[[float], float],
    max_iter: int,
) -> Minimum:
    """Run SciPy's trust-region least squares in units taken from the problem itself."""
    lower, upper = conditions.lower, conditions.upper

    def remaining(misfit: np.ndarray, slope: np.ndarray) -> tuple[bool, float]:
        """Say whether a Gauss-Newton step would gain too little, and how long it would be."""
        lengths = np.linalg.norm(slope, axis=0)
        slope = slope / np.where(lengths > 0, lengths, 1)
        step = np.linalg.lstsq(slope, misfit, rcond=RANK_TOLERANCE**2)[0]
        is_done = np.linalg.norm(slope @ step) <= tolerance(float(np.linalg.norm(misfit)))
        return bool(is_done), float(np.linalg.norm(step))

    first_misfit, first_slope = residuals(start), jacobian(start)
    is_done, length = remaining(first_misfit, first_slope)
    if is_done:
        return Minimum(start)
    # SciPy's first trust region has radius 1. Make that hold the first Gauss-Newton step.
    size = float(np.linalg.norm(first_misfit))
    unit = min(1.5 * length, 100 * size)
    lengths = np.linalg.norm(first_slope, axis=0)
    scale = np.where(lengths > 0, unit / lengths, np.where(start != 0, np.abs(start), 1))
    iterations = 0

    def to_theta(z: np.ndarray) -> np.ndarray:
        return np.clip(start + scale * z, lower, upper)

    def scaled_jacobian(z: np.ndarray) -> np.ndarray:
        nonlocal iterations
        theta = to_theta(z)
        slope = jacobian(theta) if z.any() else first_slope
        if iterations and remaining(residuals(theta), slope)[0]:
            raise _Stop(Minimum(theta))
        if iterations >= max_iter:
            raise _Stop(Minimum(theta, exhausted=True))
        iterations += 1
        return slope * (scale / unit)

    try:
        result = least_squares(
            lambda z: residuals(to_theta(z)) / unit,
            np.zeros(len(start)),
            scaled_jacobian,
            bounds=((lower - start) / scale, (upper - start) / scale),
            x_scale="jac",
            ftol=1e-15,
            xtol=1e-13,
            gtol=None,
            max_nfev=50 + 10 * max_iter,
        )
    except _Stop as stop:
        return stop.args[0]
    return Minimum(to_theta(result.x), exhausted=result.status == 0)
