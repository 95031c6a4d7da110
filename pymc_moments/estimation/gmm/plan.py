"""From moment conditions to an `Estimate`: what `gmm`, `linear_gmm` and `mom` share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.common import check_choice, check_count, check_fits
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.inference import LocalFit
from pymc_moments.estimation.inputs import ParameterLayout, as_numbers
from pymc_moments.numerics.gmm.conditions import Conditions, Instrumented
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from pymc_moments.numerics.gmm.search import GaussNewton
from pymc_moments.numerics.gmm.steps import METHODS, Steps
from pymc_moments.numerics.gmm.weights import (
    DenseWeights,
    LowRankWeights,
    Weights,
    column_rank,
    left_inverse,
)

TITLES = dict(
    zip(METHODS, ["One-step", "Two-step", "Iterated", "Continuously updated"], strict=True)
)
# A fit has converged when one more step would move no estimate by this many standard errors.
SETTLED, JUMPY_SETTLED = 1e-2, 1.0


@dataclass(frozen=True)
class Plan:
    """The options of a GMM fit, checked against each other."""

    method: str
    rule: CovarianceRule
    weights: Any = None
    rank: int | None = None
    max_iter: int = 200

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        object.__setattr__(self, "max_iter", check_count("max_iter", self.max_iter))
        if self.rank is None:
            return
        object.__setattr__(self, "rank", check_count("rank", self.rank, minimum=0))
        if self.method in ("one_step", "cue"):
            raise ValueError(
                f'rank shapes the weights of method="two_step" or "iterated", not {self.method!r}.'
            )
        if self.rule.prewhite or self.rule.kind == "homoskedastic":
            raise ValueError(
                "rank avoids the full matrix that prewhitening and homoskedastic errors need. "
                "Use one or the other."
            )

    def prepare(self, conditions: Conditions, names: list[Hashable], start: np.ndarray) -> Steps:
        """Check the options against the size of the problem."""
        n_rows, n_moments = conditions.n_rows, len(names)
        if self.rule.kind == "homoskedastic" and not isinstance(conditions, Instrumented):
            raise ValueError(
                'covariance="homoskedastic" needs residuals and instruments apart. '
                'Pass instruments=, or use covariance="robust".'
            )
        if n_moments < len(start):
            raise ValueError(
                f"Too few moments: {n_moments} cannot identify {len(start)} parameters. "
                "Add moments or instruments, or fix some parameters."
            )
        n_units = self.rule.count_units(n_rows)
        is_deliberate = self.method == "one_step" and self.weights is not None
        if n_rows < 2 or (n_rows <= n_moments and self.rank is None and not is_deliberate):
            raise ValueError(
                f"There are {n_moments} moments and only {n_rows} rows. The moments must be a "
                "(rows, moments) matrix, neither transposed nor averaged. If there really are so "
                "many, pass rank= for low-rank weights."
            )
        inverts = self.rank is None and self.method != "one_step" and n_moments > len(start)
        if inverts and n_units - self.rule.center < n_moments:
            raise ValueError(
                f"{n_units} clusters are too few to weigh {n_moments} moments. Use fewer moments, "
                'method="one_step", or rank= for low-rank weights.'
            )
        if self.rank is not None and self.rank >= min(n_units - 1, n_moments):
            raise ValueError(
                f"rank must be below {min(n_units - 1, n_moments)} for {n_moments} moments and "
                f"{n_units} rows or clusters, got {self.rank}."
            )
        if self.rank is None and not is_deliberate:
            check_fits(n_moments**2, "The weights", "Pass rank= for low-rank ones.")
        if isinstance(conditions, Instrumented) and self.rule.kind != "homoskedastic":
            check_fits(n_rows * n_moments, "The moments", "Use fewer instruments or equations.")
        return Steps(conditions, self.rule, names, start, self.rank, self.max_iter)

    def run(self, steps: Steps) -> None:
        """Carry out the fit."""
        instrumented = isinstance(steps.conditions, Instrumented)
        steps.run(self.method, first_weights(self.weights, list(steps.names), instrumented))

    def describe(self, steps: Steps) -> dict[str, Any]:
        """List the settings that a reader of the results needs."""
        rule, n_rows = self.rule, steps.conditions.n_rows
        details: dict[str, Any] = {"covariance": rule.kind}
        if rule.kind == "hac":
            details["kernel"] = rule.kernel + ", prewhitened" * rule.prewhite
            details["bandwidth"] = steps.covariance().bandwidth
        if rule.kind == "cluster":
            details["clusters"] = rule.count_units(n_rows)
        if self.rank is not None:
            details["rank of weights"] = self.rank
        if steps.conditions.has_jumps and steps.conditions.derivative is None:
            details["Jacobian"] = "wide differences, since the moments jump"
        return details | {"rows": n_rows}


def first_weights(weights: Any, names: list[Hashable], instrumented: bool) -> Weights | str | None:
    """Check the first step's W: a name, a diagonal or a matrix."""
    if weights is None or isinstance(weights, str):
        check_choice("weights", weights, [None, "identity", "diagonal"] + ["2sls"] * instrumented)
        if weights != "identity":
            return weights
        weights = np.ones(len(names))
    if isinstance(weights, pd.Series | pd.DataFrame):
        for axis, labels in enumerate(weights.axes):
            if set(labels) == set(names) and labels.is_unique:
                weights = weights.reindex(names, axis=axis)
            elif not isinstance(labels, pd.RangeIndex):
                raise ValueError(
                    f"weights is labelled {list(labels)}, but the moments are {names}."
                )
    matrix, size = as_numbers("weights", weights), len(names)
    if matrix.shape not in ((size,), (size, size)):
        raise ValueError(
            f"weights must be a ({size}, {size}) matrix or its diagonal, got shape {matrix.shape}."
        )
    diagonal = matrix if matrix.ndim == 1 else matrix.diagonal()
    if not (np.isfinite(matrix).all() and (diagonal >= 0).all() and diagonal.any()):
        raise ValueError("weights must be finite and positive semi-definite, and not all zero.")
    if np.count_nonzero(matrix) == np.count_nonzero(diagonal):
        return LowRankWeights.from_diagonal(diagonal)
    return DenseWeights.from_matrix(matrix)


def linearise(steps: Steps, observed: np.ndarray | None = None) -> LocalFit:
    """Linearise a finished fit. Without `observed`, the model's value of each moment is zero."""
    conditions, theta = steps.conditions, steps.theta
    gap = conditions.at(theta)[1]
    observed = gap if observed is None else observed
    covariance = steps.covariance()
    step = GaussNewton.at(
        steps.weights.whiten(gap), steps.weights.whiten(conditions.jacobian(theta))
    )
    jacobian = -conditions.jacobian(theta, precise=step.is_ill_conditioned)
    return LocalFit.from_moments(observed, observed - gap, jacobian, covariance, steps.weights)


def check_minimum(steps: Steps, local: LocalFit) -> tuple[str | None, np.ndarray]:
    """Say why a fit is not at a minimum, if it is not, and which parameters are on a bound."""
    conditions, theta, weights = steps.conditions, steps.theta, steps.weights
    errors = np.nan_to_num(local.std_errors)
    # With data that fit perfectly, the standard errors are rounding errors.
    margin = errors + 1e-7 * np.abs(theta)
    at_bound = np.minimum(theta - conditions.lower, conditions.upper - theta) <= 1e-4 * margin
    if steps.exhausted:
        return (
            f"it used up max_iter={steps.max_iter} iterations. Raise that, or start nearer",
            at_bound,
        )
    settled = JUMPY_SETTLED if conditions.has_jumps else SETTLED
    if steps.keep.sum() == len(theta) and not at_bound.any() and not conditions.is_linear:
        floor = 1e-9 * np.abs(local.jacobian) @ np.abs(theta)
        if (np.abs(local.gap) > settled * local.observed_sd + floor).any():
            return "no parameter values were found that set all moments to zero", at_bound

    free = ~at_bound
    slopes = steps.updated.jacobian(theta) if steps.updated else weights.whiten(-local.jacobian)
    rank = min(local.rank, free.sum()) if local.rank == len(theta) else column_rank(slopes[:, free])
    step = np.abs(left_inverse(slopes[:, free], rank) @ weights.whiten(local.gap))
    if ((step > settled * margin[free]) & np.isfinite(local.std_errors[free])).any():
        return "it stalled short of a minimum. Try another start, or bounds", at_bound
    return None, at_bound


def conclude(
    plan: Plan,
    steps: Steps,
    local: LocalFit,
    layout: ParameterLayout,
    *,
    title: str,
    details: dict[str, Any] | None = None,
    notes: Sequence[str] = (),
    j_reason: str | None = None,
) -> Estimate:
    """Check a finished fit and label it."""
    failure, at_bound = check_minimum(steps, local)
    if (local.observed_sd < 1e-14 * np.abs(local.jacobian) @ np.abs(steps.theta)).all():
        j_reason = "the model fits every row exactly"
    elif plan.rank is not None:
        j_reason = "J is chi-squared only under the full efficient weights, not low-rank ones"
    elif not steps.is_efficient:
        j_reason = 'J is chi-squared only under efficient weights; use method="two_step"'
    notes = list(notes)
    n_clusters = plan.rule.count_units(steps.conditions.n_rows)
    if plan.rule.kind == "cluster" and n_clusters <= len(steps.theta):
        notes.append(
            f"{n_clusters} clusters are too few for {len(steps.theta)} parameters: the standard "
            "errors may be far too small. Cluster more finely."
        )
    return Estimate.from_fit(
        local,
        title=title,
        params=steps.theta,
        labels=layout.labels,
        moment_names=steps.names,
        initvals=layout.split(steps.theta.copy()),
        failure=failure,
        j_reason=j_reason,
        at_bound=at_bound,
        redundant=~steps.keep,
        details=plan.describe(steps) | (details or {}),
        notes=notes,
    )
