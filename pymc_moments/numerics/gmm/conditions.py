"""Moment conditions as a function of a flat parameter vector, with their Jacobian."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_moments.numerics.columns import column_means, column_rms, reciprocal
from pymc_moments.numerics.gmm.covariance import CovarianceRule, FactoredCovariance

type ArrayFunction = Callable[[np.ndarray], np.ndarray]

SMALLEST_STEP = 1e-11  # relative to the parameter, below which rounding takes over
# A finite difference moves the means by about this share of the rows' spread.
RESOLUTION, SINGLE_RESOLUTION = 1e-7, 1e-3


class _Jacobian(NamedTuple):
    theta: np.ndarray
    mean: np.ndarray
    matrix: np.ndarray
    is_precise: bool


class Conditions:
    """A function that returns one row of moments for each observation.

    Subclasses change what the function returns (its *values*), and how the rows and their means
    follow from that. `derivative`, if set, returns the Jacobian of the means.
    """

    is_linear = False

    def __init__(
        self,
        function: ArrayFunction,
        n_rows: int,
        lower: np.ndarray,
        upper: np.ndarray,
        resolution: float = RESOLUTION,
    ) -> None:
        self.function = function
        self.n_rows = n_rows
        self.lower, self.upper = lower, upper
        self.derivative: ArrayFunction | None = None
        self.resolution = resolution
        self.slack = 10.0  # the factor by which a difference may miss the resolution
        self.has_jumps = False
        self.steps = np.zeros(len(lower))
        self._last: tuple[bytes, np.ndarray, np.ndarray] | None = None
        self._jacobian: _Jacobian | None = None

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """Return the mean moments."""
        return column_means(values)

    def change_of(self, change: np.ndarray) -> np.ndarray:
        """Return the change in the mean moments that a change in the values makes."""
        return self.mean_of(change)

    def rows_of(self, values: np.ndarray) -> np.ndarray:
        """Return the (rows, moments) matrix."""
        return values

    def spread_of(self, values: np.ndarray) -> np.ndarray:
        """Return the typical size of each moment in a row."""
        return column_rms(self.rows_of(values))

    def covariance_of(self, values: np.ndarray, rule: CovarianceRule) -> FactoredCovariance:
        """Return the covariance of the mean moments."""
        rows = self.rows_of(values)
        return rule(rows, overwrite=rows is not values)

    def variance_along(
        self, direction: np.ndarray, rule: CovarianceRule
    ) -> Callable[[np.ndarray], float]:
        """Make a function from values to the variance of one combination of the mean moments."""
        if rule.is_bilinear and rule.kind != "homoskedastic":
            combine = self._combiner(direction)
            return lambda values: rule(combine(values)[:, None], overwrite=True).diagonal()[0]
        return lambda values: float(direction @ (self.covariance_of(values, rule) @ direction))

    def _combiner(self, direction: np.ndarray) -> ArrayFunction:
        return lambda values: self.rows_of(values) @ direction

    def at(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the mean moments, remembering the latest point."""
        if self._last is None or self._last[0] != theta.tobytes():
            self.remember(theta, self.function(theta))
        assert self._last is not None
        return self._last[1:]

    def remember(self, theta: np.ndarray, values: np.ndarray) -> None:
        """Record values that are already known."""
        self._last = (theta.tobytes(), values, self.mean_of(values))

    def jacobian(self, theta: np.ndarray, precise: bool = False) -> np.ndarray:
        """Differentiate the mean moments: forwards, or centrally if `precise`."""
        known = self._jacobian
        if known and (
            self.is_linear or (known.is_precise >= precise and self._is_near(known, theta))
        ):
            return known.matrix
        if self.derivative is not None:
            matrix, precise = self.derivative(theta), True
        else:
            matrix = self._differences(theta, precise)
            precise |= self.has_jumps
        self._jacobian = _Jacobian(theta, self.at(theta)[1], matrix, precise)
        return matrix

    def _is_near(self, known: _Jacobian, theta: np.ndarray) -> bool:
        """Within a few steps of where it was taken, a forward difference is as good as new."""
        distance = np.abs(theta - known.theta)
        if known.is_precise or self.resolution > 1e-6 or not distance.any():
            return not distance.any()
        if (distance > 10 * self.steps).any():
            return False
        # On a plateau the steps are long, so check that the moments have hardly moved either.
        moved = np.abs(self.at(theta)[1] - known.mean)
        return bool((moved <= 10 * np.abs(known.matrix) @ self.steps).all())

    def treat_as_jumpy(self) -> None:
        """Take differences over many jumps from now on, as for the moments of a quantile."""
        self.has_jumps = True
        self.resolution, self.slack = self.n_rows ** (-1 / 3), 1.5
        self._jacobian = None

    def use_differences(self, jumpy: bool) -> None:
        """Give up the exact derivative, if there is one."""
        self.derivative = self._jacobian = None
        if jumpy:
            self.treat_as_jumpy()

    def shifted(self, theta: np.ndarray, index: int, step: float) -> np.ndarray:
        """Move one parameter by a step, the other way if a bound leaves more room there."""
        above, below = self.upper[index] - theta[index], theta[index] - self.lower[index]
        ahead, behind = (above, below) if step > 0 else (below, above)
        if abs(step) >= ahead:
            step = np.sign(step) * (ahead / 2 if ahead >= behind else -min(abs(step), behind / 2))
        point = theta.copy()
        point[index] += step
        return point

    def _differences(self, theta: np.ndarray, precise: bool) -> np.ndarray:
        values, mean = self.at(theta)
        spread = self.spread_of(values)
        if self._jacobian is not None:
            # A moment that fits perfectly still carries the rounding error of its terms.
            spread = np.maximum(spread, 1e-5 * np.abs(self._jacobian.matrix) @ np.abs(theta))
        per_spread, had_jumps = reciprocal(spread), self.has_jumps
        slopes, is_sound = self._reuse_steps(theta, mean, per_spread)
        for index in np.flatnonzero(~is_sound).tolist():
            slopes[index] = self._find_step(theta, index, mean, per_spread)
            if self.has_jumps != had_jumps:
                return self._differences(theta, precise)
        # Where rounding keeps a step from shrinking, forward differences are not to be trusted.
        is_long = slopes.any(axis=1) & (self.steps < 2 * SMALLEST_STEP * np.abs(theta))
        precise |= bool(is_long.any())
        for index in np.flatnonzero(slopes.any(axis=1) & (precise | self.has_jumps)).tolist():
            step, is_fine = self.steps[index], self.resolution <= 1e-6
            central = self._extrapolated(theta, index, per_spread) if precise and is_fine else None
            if central is None:
                central = self._central(
                    theta, index, 100 * step if is_fine and not is_long[index] else step
                )
            if np.isfinite(central).all():
                slopes[index] = central
        return slopes.T

    def _reuse_steps(
        self, theta: np.ndarray, mean: np.ndarray, per_spread: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take forward differences with the last steps. Also say which are still the right size."""
        steps = (theta + self.steps) - theta
        usable = (steps > SMALLEST_STEP * np.abs(theta)) & (theta + steps < self.upper)
        changes = np.zeros((len(theta), len(mean)))
        for index, point in zip(
            np.flatnonzero(usable), (theta + np.diag(steps))[usable], strict=True
        ):
            changes[index] = self.mean_of(self.function(point)) - mean
        sizes = np.abs(changes * per_spread).max(axis=1) / self.resolution
        return changes * reciprocal(steps)[:, None], (sizes < self.slack) & (sizes * self.slack > 1)

    def _central(self, theta: np.ndarray, index: int, length: float) -> np.ndarray:
        ahead, behind = theta.copy(), theta.copy()
        ahead[index] += length
        behind[index] -= length
        if ahead[index] >= self.upper[index] or behind[index] <= self.lower[index]:
            return np.array(np.nan)
        return (
            self.change_of(self.function(ahead) - self.function(behind)) / (ahead - behind)[index]
        )

    def _extrapolated(
        self, theta: np.ndarray, index: int, per_spread: np.ndarray
    ) -> np.ndarray | None:
        """Cancel the error of two long central differences, which suffer little from rounding."""
        near, far = (self._central(theta, index, k * self.steps[index]) for k in (1e4, 2e4))
        if np.abs((near - far) * per_spread).max() < 1e-4 * np.abs(near * per_spread).max():
            return near + (near - far) / 3
        return None

    def _find_step(
        self, theta: np.ndarray, index: int, mean: np.ndarray, per_spread: np.ndarray
    ) -> np.ndarray:
        """Search for a step that moves the means by `resolution`, so that units do not matter."""
        smallest = SMALLEST_STEP * abs(theta[index])
        step = max(self.steps[index] or self.resolution * (abs(theta[index]) or 1), smallest)
        too_small, too_large, widest = 0.0, np.inf, 1e24 * step
        slope, overshoot = np.zeros(len(mean)), None
        for _ in range(30):
            for sign in (1, -1):
                point = self.shifted(theta, index, sign * step)
                change = self.mean_of(self.function(point)) - mean
                if np.isfinite(change).all() and (sign < 0 or change.any() or not too_small):
                    break
            size = np.abs(change * per_spread).max() / self.resolution
            if np.isfinite(size) and change.any():
                taken = point[index] - theta[index]
                slope, self.steps[index] = change / taken, abs(taken)
                if (
                    size == 0
                    or 1 / self.slack < size < self.slack
                    or (size > 1 and step <= smallest)
                ):
                    return slope
            if size < 1:
                too_small = step
            else:
                too_large, overshoot = step, point if np.isfinite(size) else overshoot
            step *= 1e3 if size == 0 else np.clip(1 / size, 1e-6, 1e6) if size > 0 else 1e-3
            if not too_small < step < too_large:
                step = np.sqrt(too_small * too_large)
            step = max(step, smallest)
            if step > widest or too_large < 1.01 * too_small:
                break
        if overshoot is not None and not self.has_jumps and self.jumps_between(theta, overshoot):
            self.treat_as_jumpy()
        return slope

    def jumps_between(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Look for a discontinuity, by halving a segment around the cell that bends most."""
        ends = [self.function(point) for point in (first, second)]
        per_spread = reciprocal(np.maximum(*map(column_rms, ends)))
        for _ in range(45):
            centre = (first + second) / 2
            middle = self.function(centre)
            bend = ends[0] + ends[1]
            bend -= middle
            bend -= middle
            bend *= per_spread
            cell = np.abs(bend, out=bend).argmax()
            if not 0.1 < bend.flat[cell] < np.inf:
                return False
            left, right = (abs(end.flat[cell] - middle.flat[cell]) for end in ends)
            if left > right:
                second, ends[1] = centre, middle
            else:
                first, ends[0] = centre, middle
        return True


class Instrumented(Conditions):
    """Residuals (rows, equations) times instruments, kept apart to save forming their product."""

    def __init__(
        self,
        function: ArrayFunction,
        instruments: np.ndarray,
        lower: np.ndarray,
        upper: np.ndarray,
        resolution: float = RESOLUTION,
    ) -> None:
        super().__init__(function, len(instruments), lower, upper, resolution)
        self.instruments = instruments

    @cached_property
    def gram(self) -> np.ndarray:
        """ZᵀZ / n."""
        return self.instruments.T @ self.instruments / self.n_rows

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """Return the mean moments, equation by equation."""
        return (values.T @ self.instruments).ravel() / self.n_rows

    def rows_of(self, values: np.ndarray) -> np.ndarray:
        """Return each residual times each instrument."""
        if values.shape[1] == 1:
            return values * self.instruments
        return (values[:, :, None] * self.instruments[:, None, :]).reshape(self.n_rows, -1)

    def spread_of(self, values: np.ndarray) -> np.ndarray:
        """Return the size of each moment, were residuals and instruments unrelated."""
        return (column_rms(values)[:, None] * self.instrument_rms).ravel()

    @cached_property
    def instrument_rms(self) -> np.ndarray:
        """The size of each instrument."""
        return column_rms(self.instruments)

    def covariance_of(self, values: np.ndarray, rule: CovarianceRule) -> FactoredCovariance:
        """Return the covariance of the mean moments."""
        if rule.kind != "homoskedastic":
            return super().covariance_of(values, rule)
        matrix = np.kron(values.T @ values / self.n_rows, self.gram)
        return FactoredCovariance.of(matrix, self.n_rows)

    def _combiner(self, direction: np.ndarray) -> ArrayFunction:
        combined = self.instruments @ direction.reshape(-1, self.instruments.shape[1]).T
        return lambda values: np.einsum("ij,ij->i", values, combined)


class Separable(Conditions):
    """Fixed statistics of each observation, less the expectations that the function returns."""

    def __init__(
        self, function: ArrayFunction, statistics: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> None:
        super().__init__(function, len(statistics), lower, upper)
        self.statistics, self.observed = statistics, column_means(statistics)
        # Centred rows are the same at every parameter value, so they are multiplied out once.
        centred = statistics - self.observed
        self._covariance = centred.T @ centred / self.n_rows
        self.sd = np.sqrt(self._covariance.diagonal())

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """Return observed less expected."""
        return self.observed - values

    def change_of(self, change: np.ndarray) -> np.ndarray:
        """Return the change in observed less expected."""
        return -change

    def rows_of(self, values: np.ndarray) -> np.ndarray:
        """Return the statistics less their expectations."""
        return self.statistics - values

    def spread_of(self, values: np.ndarray) -> np.ndarray:
        """Return the typical size of each moment in a row."""
        return np.hypot(self.sd, self.mean_of(values))

    def covariance_of(self, values: np.ndarray, rule: CovarianceRule) -> FactoredCovariance:
        """Return the covariance of the mean moments, for independent rows."""
        return FactoredCovariance.of(self._covariance, self.n_rows)

    def jumps_between(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Say no: expectations are continuous in a distribution's parameters."""
        return False
