"""The result of every point estimator."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from pymc_moments.common import list_names, warn
from pymc_moments.estimation.inference import ChiSquaredTest, LocalFit, wald_test
from pymc_moments.estimation.report import Summary
from pymc_moments.numerics.columns import reciprocal


@dataclass(frozen=True)
class Identification:
    """Whether the moments pin the parameters down near the estimate.

    Attributes
    ----------
    rank : int
        The rank of the standardised Jacobian.
    unidentified : tuple
        The parameters that can move without changing any moment.
    redundant : tuple
        The moments that other moments determine. They are not counted.
    condition_number : float
        Of the standardised Jacobian. It is large when parameters can nearly offset each other.
    """

    rank: int
    unidentified: tuple[Hashable, ...]
    redundant: tuple[Hashable, ...]
    condition_number: float

    @property
    def identified(self) -> bool:
        """Whether every parameter is locally identified."""
        return not self.unidentified


@dataclass(frozen=True, repr=False, eq=False)
class Estimate:
    """A point estimate with its uncertainty and its checks.

    Attributes
    ----------
    params, std_errors : pandas.Series
        The estimates and their sandwich standard errors, one entry for each scalar.
    cov : pandas.DataFrame
        The covariance of the estimates.
    j_test : ChiSquaredTest
        The test of the over-identifying moments: `statistic`, `df` and `pvalue`, or the `reason`
        why it is not valid.
    converged : bool
        Whether the search reached a minimum. If not, `message` says what stopped it.
    initvals : dict
        The estimates by variable name and in their own shapes, for ``pm.sample(initvals=...)``.
    identification : Identification
        The rank check.
    details : dict
        The settings and sizes of the fit, such as the HAC bandwidth.
    notes : tuple of str
        Every warning that the fit gave.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> y = np.random.default_rng(0).poisson(3.0, 500)
    >>> fit = pmm.gmm(lambda p: np.c_[y - p["mu"], (y - p["mu"]) ** 2 - p["mu"]], {"mu": 1})
    >>> low, high = fit.conf_int().loc["mu"]
    >>> bool(low < 3 < high), fit.j_test.df
    (True, 1)
    """

    title: str
    params: pd.Series
    j_test: ChiSquaredTest
    converged: bool
    message: str
    initvals: dict[str, Any]
    identification: Identification
    details: dict[str, Any]
    notes: tuple[str, ...]
    moment_names: pd.Index
    local: LocalFit = field(repr=False)

    @classmethod
    def from_fit(
        cls,
        local: LocalFit,
        *,
        title: str,
        params: np.ndarray,
        labels: Sequence[Hashable],
        moment_names: Sequence[Hashable],
        initvals: dict[str, Any],
        failure: str | None = None,
        j_reason: str | None = None,
        at_bound: np.ndarray | None = None,
        redundant: np.ndarray | None = None,
        details: Mapping[str, Any] | None = None,
        notes: Sequence[str] = (),
    ) -> Self:
        """Label a fit, test it, and warn of whatever limits it. Estimators end by calling this.

        Parameters
        ----------
        local
            The fit, linearised at its estimate.
        title, params, labels, moment_names, initvals, details
            Labels and values to carry.
        failure
            Why the search did not converge, if it did not.
        j_reason
            Why the objective is not chi-squared, if it is not.
        at_bound
            A mask of the parameters that sit on a bound.
        redundant
            A mask of the moments that were dropped; by default those without weight.
        notes
            Further warnings.
        """
        names, notes = list(labels), list(notes)
        redundant = ~local.weights.used if redundant is None else redundant
        if failure:
            notes.insert(0, f"The search did not converge: {failure}.")
            j_reason = j_reason or "the search did not converge"
        if redundant.any():
            notes.append(
                f"Redundant moments were dropped, since others determine them: "
                f"{list_names(moment_names, redundant)}."
            )
        if local.unidentified.any():
            notes.append(
                f"The moments do not identify {list_names(names, local.unidentified)}: other "
                "values fit as well, so these are arbitrary and have no standard errors. "
                "Fix a parameter, add moments that depend on it, or try another start."
            )
        if at_bound is not None and at_bound.any():
            notes.append(
                f"The estimate of {list_names(names, at_bound)} is on a bound, where standard "
                "errors and intervals do not hold. Widen the bound, or fix the parameter."
            )
            j_reason = j_reason or "an estimate is on a bound"
        for note in notes:
            warn(note)
        return cls(
            title=title,
            params=pd.Series(params, pd.Index(names, tupleize_cols=False), name="estimate"),
            j_test=local.j_test(
                min(local.weights.rank, int((~redundant).sum())) - local.rank, j_reason
            ),
            converged=failure is None,
            message=failure or "converged",
            initvals=initvals,
            identification=Identification(
                rank=local.rank,
                unidentified=tuple(compress(names, local.unidentified)),
                redundant=tuple(compress(moment_names, redundant)),
                condition_number=local.condition_number,
            ),
            details=dict(details or {}),
            notes=tuple(notes),
            moment_names=pd.Index(moment_names, tupleize_cols=False),
            local=local,
        )

    @property
    def std_errors(self) -> pd.Series:
        """The sandwich standard errors."""
        return pd.Series(self.local.std_errors, self.params.index, name="std_error")

    @property
    def cov(self) -> pd.DataFrame:
        """The sandwich covariance of the estimates."""
        return pd.DataFrame(self.local.cov, self.params.index, self.params.index, copy=True)

    @property
    def jacobian(self) -> pd.DataFrame:
        """The derivative of each fitted moment (rows) by each parameter."""
        return pd.DataFrame(self.local.jacobian, self.moment_names, self.params.index, copy=True)

    @property
    def moments(self) -> pd.DataFrame:
        """The fitted against the observed moments, one row each.

        `std_error` is the sampling error of `observed`, and `gap` is observed less fitted. `z` is
        the gap over its own standard error, which allows for the parameters having been fitted;
        it is NaN for a moment that the fit always matches.
        """
        local = self.local
        return pd.DataFrame(
            {
                "observed": local.observed,
                "fitted": local.fitted,
                "std_error": local.observed_sd,
                "gap": local.gap,
                "z": local.gap / np.where(local.gap_sd > 0, local.gap_sd, np.nan),
            },
            self.moment_names,
        )

    def sensitivity(self, *, standardize: bool = True) -> pd.DataFrame:
        """Show how far each estimate (rows) moves when an observed moment rises, W held fixed.

        Parameters
        ----------
        standardize : bool
            Give standard errors of the estimate for one standard error of the moment. Otherwise
            give (GᵀWG)⁻¹GᵀW, in the units of the problem.
        """
        matrix = self.local.sensitivity
        if standardize:
            matrix = matrix * self.local.observed_sd * reciprocal(self.local.std_errors)[:, None]
            matrix[np.isnan(self.local.std_errors)] = np.nan
        return pd.DataFrame(matrix, self.params.index, self.moment_names, copy=True)

    def conf_int(self, prob: float = 0.95) -> pd.DataFrame:
        """Return normal confidence intervals of coverage `prob`, as `lower` and `upper`."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must lie between 0 and 1, such as 0.95; got {prob!r}.")
        margin = special.ndtri((1 + prob) / 2) * self.std_errors
        return pd.DataFrame({"lower": self.params - margin, "upper": self.params + margin})

    def wald_test(
        self, restrictions: Mapping[Any, float] | Callable[[pd.Series], Any] | Any, value: Any = 0
    ) -> ChiSquaredTest:
        """Test restrictions on the parameters.

        Parameters
        ----------
        restrictions : dict, function or array
            Values by label, as in ``{"educ": 0}``; a function of `params` that returns one or more
            numbers; or a matrix R with a column for each parameter.
        value : float or array
            What the function, or R times the parameters, equals under the null hypothesis.
        """
        theta = self.params.to_numpy()
        if isinstance(restrictions, pd.Series):
            restrictions = restrictions.to_frame().T
        if isinstance(restrictions, Mapping):
            if np.any(value):
                raise ValueError("A dict holds its own values, so leave `value` out.")
            slopes = np.eye(len(theta))[_positions(self.params.index, list(restrictions))]
            current, value = slopes @ theta, list(restrictions.values())
        elif callable(restrictions):
            current, slopes = self._linearise(restrictions)
        else:
            slopes = np.atleast_2d(np.asarray(restrictions, dtype=float))
            if isinstance(restrictions, pd.DataFrame):
                columns = _positions(self.params.index, list(restrictions.columns))
                slopes = slopes @ np.eye(len(theta))[columns]
            if slopes.ndim != 2 or slopes.shape[1] != len(theta):
                raise ValueError(
                    f"The restrictions need one column for each of the {len(theta)} parameters, "
                    f"got shape {slopes.shape}."
                )
            current = slopes @ theta
        if not len(current) or np.shape(value) not in ((), current.shape):
            raise ValueError(
                f"Got {len(current)} restrictions and values of shape {np.shape(value)}. "
                "Give at least one restriction, and one value for each."
            )
        return wald_test(current - np.asarray(value, dtype=float), slopes, self.local.cov)

    def _linearise(self, function: Callable[[pd.Series], Any]) -> tuple[np.ndarray, np.ndarray]:
        def evaluate(point: pd.Series) -> np.ndarray:
            return np.asarray(function(point), dtype=float).ravel()

        errors = self.local.std_errors
        steps = 1e-4 * np.where(errors > 0, errors, np.abs(self.params.to_numpy()) + 1e-300)
        changes = [evaluate(self.params + d) - evaluate(self.params - d) for d in np.diag(steps)]
        return evaluate(self.params.copy()), np.column_stack(changes) / (2 * steps)

    def difference_test(self, suspects: Any) -> ChiSquaredTest:
        """Test some of the moments, taking the others as valid (the difference-in-J or C test).

        The fit without the suspects uses the same moment covariance, so the statistic is never
        negative. It is linearised at this estimate, which is exact for a linear model.

        Parameters
        ----------
        suspects : label or list
            The moments to test, by label or position.
        """
        is_list = isinstance(suspects, list | tuple | range | np.ndarray | pd.Index)
        positions = _positions(self.moment_names, list(suspects) if is_list else [suspects])
        if self.j_test.reason:
            return ChiSquaredTest(math.nan, len(positions), self.j_test.reason)
        remaining, df = self.local.j_without(positions)
        if df == 0:
            raise ValueError(
                f"{suspects!r} cannot be tested: those moments are redundant, or the parameters "
                "are not identified without them."
            )
        return ChiSquaredTest(max(self.j_test.statistic - remaining, 0.0), df)

    def summary(self, prob: float = 0.95) -> Summary:
        """Lay the estimate out as text, which a notebook shows as tables.

        Parameters
        ----------
        prob : float
            The coverage of the intervals.
        """
        intervals, z = self.conf_int(prob).to_numpy(), self.params / self.std_errors
        table = pd.DataFrame(
            np.column_stack(
                [self.params, self.std_errors, z, 2 * special.ndtr(-z.abs()), intervals]
            ),
            self.params.index,
            ["estimate", "std error", "z", "p", f"{50 - 50 * prob:g}%", f"{50 + 50 * prob:g}%"],
        )
        facts = {
            name: f"{value:.4g}" if isinstance(value, float) else str(value)
            for name, value in self.details.items()
        }
        facts["moments"] = str(len(self.moment_names))
        facts["J test"] = repr(self.j_test)
        facts["identified"] = "yes" if self.identification.identified else "no"
        facts["converged"] = "yes" if self.converged else "no"
        return Summary.of(self.title, table, facts, self.notes)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().html


def _positions(labels: pd.Index, chosen: list[Any]) -> np.ndarray:
    """Look up labels, or else whole numbers as positions."""
    known, positions = list(labels), []
    for label in chosen:
        if label in known:
            positions.append(known.index(label))
        elif np.issubdtype(type(label), np.integer) and -len(known) <= label < len(known):
            positions.append(label % len(known))
        else:
            listed = list_names(known, np.ones(len(known), dtype=bool), limit=20)
            raise ValueError(f"{label!r} is unknown. Choose from: {listed}.")
    return np.array(positions, dtype=int)
