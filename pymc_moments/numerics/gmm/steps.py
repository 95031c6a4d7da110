"""The steps of GMM: a first fit, efficient reweighting, and continuous updating."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pymc_moments.common import list_names
from pymc_moments.numerics.columns import column_rms, reciprocal
from pymc_moments.numerics.gmm.conditions import Conditions, Instrumented
from pymc_moments.numerics.gmm.covariance import CovarianceRule, FactoredCovariance
from pymc_moments.numerics.gmm.search import UpdatedObjective, minimise
from pymc_moments.numerics.gmm.weights import (
    DenseWeights,
    LowRankWeights,
    Weights,
    column_rank,
    independent_columns,
)

METHODS = ("one_step", "two_step", "iterated", "cue")
TOLERANCE = 1e-6  # in standard errors
JUMPY_TOLERANCE = 0.05
# A moment whose standard deviation is below this share of its size does not vary.
CONSTANT_SHARE = 1e-12


@dataclass
class Steps:
    """A GMM fit in progress. After `run`, the attributes describe the last minimisation."""

    conditions: Conditions
    rule: CovarianceRule
    names: Sequence[object]
    theta: np.ndarray
    rank: int | None = None
    max_iter: int = 200

    weights: Weights = field(init=False)
    keep: np.ndarray = field(init=False)  # the moments that are not redundant
    is_efficient: bool = False
    exhausted: bool = False
    updated: UpdatedObjective | None = None
    _covariance: tuple[bytes, FactoredCovariance] | None = None

    def run(self, method: str, first: Weights | str | None) -> None:
        """Fit from the current point. `first` is weights, "diagonal", "2sls", or the default."""
        conditions = self.conditions
        self.keep = np.ones(len(self.names), dtype=bool)
        self.is_efficient, self.exhausted, self.updated = False, False, None
        is_small = self.rank is None and len(self.names) < conditions.n_rows
        is_rough = first is None and not (isinstance(conditions, Instrumented) and is_small)
        if first is None:
            first = "diagonal" if is_rough else "2sls"

        if isinstance(conditions, Instrumented) and is_small:
            n_equations = len(self.names) // len(conditions.gram)
            self.keep = np.tile(independent_columns(conditions.gram)[0], n_equations)
        self._first_step(first, method)
        if is_small and not isinstance(conditions, Instrumented) and self._drop_redundant():
            self._first_step(first, method)
        if self.is_solved():
            return
        # Under homoskedasticity 2SLS is efficient, and reweighting only gives J its scale.
        is_sargan = self.rule.kind == "homoskedastic" and first == "2sls"
        if method == "one_step" and not (is_sargan and self._values().shape[1] == 1):
            return

        self.is_efficient = self.rank is None
        if method == "iterated":
            self.exhausted |= not self._iterate(self._efficient_weights, TOLERANCE, self.max_iter)
        else:
            # Diagonal weights can fit badly when moments are highly correlated, and S estimated at
            # a bad fit is too large. So after that default, a long move earns another round.
            long_move = 3 * np.sqrt(len(self.theta))
            self._iterate(self._efficient_weights, TOLERANCE, 5 if is_rough else 1, long_move)
        if method == "cue":
            self._efficient_weights()  # names the cause if S has no inverse here
            self.updated = UpdatedObjective(conditions, self.rule, self.keep)
            tolerance = self._tolerance(TOLERANCE)
            self.theta, self.exhausted = self.updated.minimise(self.theta, tolerance, self.max_iter)
            self.weights = self.updated.weights(self.theta)

    def covariance(self) -> FactoredCovariance:
        """Return the covariance of the mean moments at the current point."""
        if self._covariance is None or self._covariance[0] != self.theta.tobytes():
            self._covariance = None  # frees the old rows first
            covariance = self.conditions.covariance_of(self._values(), self.rule)
            self._covariance = self.theta.tobytes(), covariance
        return self._covariance[1]

    def probe(self) -> np.ndarray:
        """Return a move of all parameters, within bounds, that is worth about a standard error."""
        conditions, theta = self.conditions, self.theta
        error = conditions.spread_of(self._values()) / np.sqrt(conditions.n_rows)
        effects = np.abs(conditions.jacobian(theta) * reciprocal(error)[:, None]).max(axis=0)
        room = np.minimum(theta - conditions.lower, conditions.upper - theta) / 2
        irregular = np.cos(1 + 2.4 * np.arange(len(theta)))
        size = np.minimum(reciprocal(effects), room) * (1 + np.abs(irregular)) / 2
        return size * np.sign(irregular)

    def finds_jumps(self) -> bool:
        """Whether the moments are discontinuous near the current point."""
        move = self.probe()
        return self.conditions.jumps_between(self.theta - move, self.theta + move)

    def _values(self) -> np.ndarray:
        return self.conditions.at(self.theta)[0]

    def _tolerance(self, tolerance: float) -> float:
        return JUMPY_TOLERANCE if self.conditions.has_jumps else tolerance

    def _minimise(self, weights: Weights, tolerance: float, calibrated: bool) -> None:
        self.weights = weights
        self.theta, exhausted = minimise(
            self.conditions,
            self.theta,
            weights,
            tolerance=self._tolerance(tolerance),
            calibrated=calibrated,
            max_iter=self.max_iter,
        )
        self.exhausted |= exhausted

    def _iterate(
        self, reweigh: Callable[[], Weights], tolerance: float, rounds: int, settled: float = 0
    ) -> bool:
        """Reweigh and refit until the estimate stays put, or within `settled`. Say if it did."""
        for _ in range(rounds):
            before = self.theta
            self._minimise(reweigh(), tolerance, calibrated=True)
            move = self.weights.whiten(self.conditions.jacobian(self.theta) @ (self.theta - before))
            if np.linalg.norm(move) <= max(self._tolerance(tolerance), settled):
                return True
            if self.exhausted:
                break
        return False

    def _first_step(self, first: Weights | str, method: str) -> None:
        conditions = self.conditions
        if first == "2sls":
            assert isinstance(conditions, Instrumented)
            root = DenseWeights.from_covariance(conditions.gram).root
            first = DenseWeights(np.kron(np.eye(self._values().shape[1]), root))
        if not isinstance(first, str):
            self._minimise(first, TOLERANCE, calibrated=False)
        elif isinstance(conditions, Instrumented) and self._values().shape[1] == 1:
            diagonal = self.keep * reciprocal(conditions.instrument_rms**2)
            self._minimise(LowRankWeights.from_diagonal(diagonal), TOLERANCE, calibrated=False)
        else:
            self._diagonal_step(is_final=method == "one_step" or self.keep.sum() == len(self.theta))

    def _diagonal_step(self, is_final: bool) -> None:
        """Weigh by inverse variances at the fit itself, so that the start leaves no trace."""
        conditions = self.conditions
        spread = conditions.spread_of(self._values())
        spread = np.where(spread > 0, spread, 1)

        def reweigh() -> Weights:
            values, mean = conditions.at(self.theta)
            size = conditions.spread_of(values)
            sd = np.sqrt(np.maximum(size**2 - mean**2, 0))
            if (sd < 1e-3 * size).any():  # the shortcut has lost its digits
                sd = column_rms(conditions.rows_of(values) - mean)
            # A moment that does not vary keeps the scale it had.
            np.copyto(spread, sd, where=sd > CONSTANT_SHARE * size)
            return LowRankWeights.from_diagonal(self.keep * conditions.n_rows / spread**2)

        self._minimise(reweigh(), 1.0, calibrated=True)
        self.exhausted = False  # that pass only had to come near
        # Weights that never settle are still valid weights, so that is no failure.
        self._iterate(reweigh, TOLERANCE if is_final else 1e-4, min(self.max_iter, 30))
        if is_final:
            self._minimise(self.weights, TOLERANCE, calibrated=False)

    def _drop_redundant(self) -> bool:
        """Drop the moments that others determine, here and at nearby parameter values."""
        rows = self.conditions.rows_of(self._values())
        gram = rows.T @ rows / len(rows)
        if independent_columns(gram)[0].all():
            return False
        slopes = self.conditions.jacobian(self.theta, precise=True)
        per_spread = reciprocal(np.sqrt(gram.diagonal()))
        slopes = slopes * reciprocal(np.linalg.norm(slopes * per_spread[:, None], axis=0))
        self.keep = independent_columns(gram + slopes @ slopes.T)[0]
        return not self.keep.all()

    def is_solved(self) -> bool:
        """Whether there are as many moments as parameters and all are zero, so no W matters."""
        if self.keep.sum() > len(self.theta):
            return False
        gap = self.conditions.at(self.theta)[1]
        jacobian = self.weights.whiten(self.conditions.jacobian(self.theta))
        error = self.conditions.spread_of(self._values()) / np.sqrt(self.conditions.n_rows)
        noise = 1e-12 * np.abs(self.conditions.jacobian(self.theta)) @ np.abs(self.theta)
        is_zero = np.abs(gap) <= 10 * self._tolerance(TOLERANCE) * error + noise
        return bool(is_zero.all()) and column_rank(jacobian) == self.keep.sum()

    def _efficient_weights(self) -> Weights:
        covariance = self.covariance()
        size = self.conditions.spread_of(self._values())
        varies = covariance.diagonal() * self.conditions.n_rows > (CONSTANT_SHARE * size) ** 2
        weights: Weights
        if self.rank is None:
            weights = DenseWeights.from_covariance(covariance.dense(), self.keep & varies)
            singular = self.keep & ~weights.used
        else:
            weights = LowRankWeights.from_covariance(covariance, self.rank)
            singular = ~varies & (size > 0)
        if singular.any():
            raise ValueError(
                f"The moments' covariance has no inverse: {list_names(self.names, singular)} "
                "does not vary across rows or clusters, or only in step with other moments. "
                "A dummy for a single row or cluster does that, and so does a perfect fit. "
                'Remove the moment, or use method="one_step".'
            )
        return weights
