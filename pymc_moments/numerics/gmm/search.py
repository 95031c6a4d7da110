"""One minimisation of a GMM objective, as nonlinear least squares."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import least_squares, leastsq

from pymc_moments.numerics.columns import column_lengths, unit_columns
from pymc_moments.numerics.gmm.conditions import SMALLEST_STEP, ArrayFunction, Conditions
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from pymc_moments.numerics.gmm.weights import (
    DenseWeights,
    Weights,
    best_scaling,
    column_rank,
    left_inverse,
)

# Forward differences are too coarse for a Jacobian whose condition number exceeds this.
ILL_CONDITIONED = 1e3
# From this many parameters on, a Jacobian costs more than the extra steps taken to avoid one.
MANY_PARAMETERS = 5
# The scaled misfit reported where the moments are undefined, which makes the search step back.
UNDEFINED = 1e100


class Minimum(NamedTuple):
    """Where a search ended, and whether that was only because its iterations ran out."""

    theta: np.ndarray
    exhausted: bool = False


class _Stop(Exception):
    """Ends SciPy's search by our own rule, which is in standard errors."""


class GaussNewton(NamedTuple):
    """The step that would minimise the linearised misfit."""

    gain: float  # the size of the misfit that it removes
    length: float  # in units that give the Jacobian's columns length one
    is_ill_conditioned: bool

    @classmethod
    def at(cls, misfit: np.ndarray, slope: np.ndarray) -> Self:
        """Solve for the step."""
        slope = unit_columns(slope)
        step, _, _, strengths = np.linalg.lstsq(slope, misfit, rcond=1e-14)
        is_ill = strengths[-1] * ILL_CONDITIONED <= strengths[0]
        return cls(math.hypot(*(slope @ step).tolist()), math.hypot(*step.tolist()), is_ill)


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
    return _Search(
        lambda point: weights.whiten(conditions.at(point)[1]),
        lambda point, precise: weights.whiten(conditions.jacobian(point, precise)),
        conditions,
        lambda misfit: tolerance * (1 if calibrated else misfit),
        max_iter,
        use_secants=len(theta) >= MANY_PARAMETERS and not conditions.is_linear,
    ).run(theta)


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

    def jacobian(self, theta: np.ndarray, precise: bool = False) -> np.ndarray:
        """Return R G, with the rank-one change that makes the objective's gradient exact.

        With λ = S⁻¹ḡ held fixed, half the gradient is Gᵀλ − ½ ∂(λᵀSλ)/∂θ. The second term is the
        variance of one column, so it costs far less than differentiating S.
        """
        conditions, weights = self.conditions, self.weights(theta)
        residuals = self.residuals(theta)
        jacobian = weights.whiten(conditions.jacobian(theta, precise))
        if not residuals.any():
            return jacobian
        variance = conditions.variance_along(weights.pull_back(residuals), self.rule)
        here, slopes = variance(conditions.at(theta)[0]), np.zeros(len(theta))
        lengths = column_lengths(jacobian)
        for index in np.flatnonzero(lengths).tolist():
            step = conditions.resolution * np.sqrt(conditions.n_rows) / lengths[index]
            point = conditions.shifted(theta, index, max(step, SMALLEST_STEP * abs(theta[index])))
            slopes[index] = (variance(conditions.function(point)) - here) / (point - theta)[index]
        return jacobian - np.outer(residuals, np.nan_to_num(slopes)) / (2 * residuals @ residuals)

    def minimise(self, theta: np.ndarray, tolerance: float, max_iter: int) -> Minimum:
        """Find the local minimum next to `theta`."""
        search = _Search(
            self.residuals, self.jacobian, self.conditions, lambda _: tolerance, max_iter
        )
        return search.run(theta)


@dataclass
class _Search:
    """SciPy's least squares, run in units taken from the problem and stopped by our own rule."""

    residuals: ArrayFunction
    jacobian: Callable[[np.ndarray, bool], np.ndarray]  # of a point, and whether to be precise
    conditions: Conditions
    tolerance: Callable[[float], float]  # of the gain left, given the size of the misfit
    max_iter: int
    use_secants: bool = False
    iterations: int = 0
    is_secant: bool = False

    def run(self, start: np.ndarray) -> Minimum:
        """Search from `start`."""
        lower, upper = self.conditions.lower, self.conditions.upper
        self.theta, self.misfit = start, self.residuals(start)
        gain, length, _ = self._linearise()
        size = math.hypot(*self.misfit)
        if gain <= self.tolerance(size):
            return Minimum(start)
        # The first trust region has radius 1. Make that hold the first Gauss-Newton step.
        unit = min(1.5 * length, 100 * size)
        lengths = column_lengths(self.slope)
        scale = np.where(lengths > 0, unit / lengths, np.where(start != 0, np.abs(start), 1))
        first_misfit, first_slope = self.misfit, self.slope

        def to_theta(z: np.ndarray) -> np.ndarray:
            return np.minimum(np.maximum(start + scale * z, lower), upper)

        def residuals(z: np.ndarray) -> np.ndarray:
            misfit = (self.residuals(to_theta(z)) if np.count_nonzero(z) else first_misfit) / unit
            return misfit if math.isfinite(misfit @ misfit) else np.full(len(misfit), UNDEFINED)

        def jacobian(z: np.ndarray) -> np.ndarray:
            return (self._advance(to_theta(z)) if np.count_nonzero(z) else first_slope) * (
                scale / unit
            )

        origin, limit = np.zeros(len(start)), 50 + 10 * self.max_iter
        options = {"ftol": 1e-15, "xtol": 1e-13}
        try:
            if np.isinf(lower).all() and np.isinf(upper).all() and len(first_misfit) >= len(start):
                # MINPACK has no bounds, but a fraction of the overhead.
                z, *_, status = leastsq(
                    residuals,
                    origin,
                    Dfun=jacobian,
                    full_output=True,
                    maxfev=limit,
                    factor=1,
                    **options,
                )
                ran_out = status == 5
            else:
                bounds = (lower - start) / scale, (upper - start) / scale
                result = least_squares(
                    residuals,
                    origin,
                    jacobian,
                    bounds,
                    x_scale="jac",
                    gtol=None,
                    max_nfev=limit,
                    **options,
                )
                z, ran_out = result.x, result.status == 0
        except _Stop as stop:
            return stop.args[0]
        if self.is_secant:  # the approximate Jacobian may be what stopped it
            self.use_secants = self.is_secant = False
            return self.run(to_theta(z))
        return Minimum(to_theta(z), exhausted=ran_out)

    def _advance(self, theta: np.ndarray) -> np.ndarray:
        """Move to a point that the search has accepted. Stop there, or return its Jacobian."""
        misfit = self.residuals(theta)
        size = math.hypot(*misfit)
        secant = self._secant(theta, misfit) if self.use_secants else None
        self.theta, self.misfit, self.is_secant = theta, misfit, False
        self.iterations += 1
        # Far from the minimum a rough Jacobian points the way as well as a new one would.
        if secant is not None and GaussNewton.at(
            misfit, secant
        ).gain > 0.01 * size > self.tolerance(size):
            self.slope, self.is_secant = secant, True
        elif self._linearise().gain <= self.tolerance(size):
            raise _Stop(Minimum(theta))
        if self.iterations >= self.max_iter:
            raise _Stop(Minimum(theta, exhausted=True))
        return self.slope

    def _linearise(self) -> GaussNewton:
        """Take a new Jacobian, as precise as its conditioning demands."""
        for precise in (False, True):
            self.slope = self.jacobian(self.theta, precise)
            step = GaussNewton.at(self.misfit, self.slope)
            if not step.is_ill_conditioned:
                break
        return step

    def _secant(self, theta: np.ndarray, misfit: np.ndarray) -> np.ndarray | None:
        """Return Broyden's update of the Jacobian, if that foretold the last step well."""
        step, change = theta - self.theta, misfit - self.misfit
        surprise = change - self.slope @ step
        if not surprise @ surprise < 0.1 * (change @ change):
            return None
        weighted = step * column_lengths(self.slope) ** 2
        return self.slope + np.outer(surprise, weighted) / (weighted @ step)
