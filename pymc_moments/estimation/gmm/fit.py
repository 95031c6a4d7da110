"""The generalised method of moments, for any moment function and for linear models."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.gmm.plan import TITLES, Plan, conclude, linearise
from pymc_moments.estimation.gmm.user_moments import check_jacobian, wrap_moments
from pymc_moments.estimation.inputs import ParameterLayout, check_aligned, checked_columns
from pymc_moments.numerics.gmm.conditions import Instrumented
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from pymc_moments.numerics.gmm.weights import DenseWeights

WEAK_INSTRUMENTS = 10  # the usual rule of thumb for the first-stage F


def gmm(
    moments: Callable[[Any], Any],
    start: Any,
    *,
    instruments: Any = None,
    method: str = "two_step",
    covariance: str = "robust",
    center: bool = True,
    clusters: Any = None,
    kernel: str | None = None,
    bandwidth: float | str | None = None,
    prewhite: bool = False,
    weights: Any = None,
    rank: int | None = None,
    bounds: Any = None,
    jacobian: Callable[[Any], Any] | str | None = None,
    max_iter: int = 200,
) -> Estimate:
    """Fit parameters by the generalised method of moments.

    Minimises ḡ(θ)ᵀWḡ(θ), where ḡ is the mean of the rows of ``moments(θ)``. The search is local.

    Parameters
    ----------
    moments : callable
        ``moments(params)`` returns a (rows, moments) array, DataFrame or dict of columns whose
        expectation is zero at the true parameters. With `instruments` it returns residuals, one
        column an equation. It may be written in PyTensor, which makes the Jacobian exact.
    start : array, dict or pandas.Series
        Starting values. `params` comes in the same form; a dict may hold arrays.
    instruments : (rows, instruments) array or DataFrame, optional
        Each one multiplies each residual. This is faster than forming the products yourself.
    method : {"two_step", "one_step", "iterated", "cue"}
        After the first step, refit with W = S⁻¹ once, never, until the estimate settles, or with
        S(θ) inside the objective.
    covariance : {"robust", "homoskedastic", "hac", "cluster"}
        How the moments' covariance S is estimated, for weights and standard errors alike.
    center : bool
        Subtract each column's mean before estimating S. The homoskedastic S has no such term.
    clusters : array, optional
        One label a row, for ``covariance="cluster"``.
    kernel : {"bartlett", "parzen", "quadratic_spectral"}, optional
        The HAC kernel; Bartlett's by default.
    bandwidth : float, "auto" or "andrews", optional
        Lag j has weight k(j / bandwidth), so L Newey-West lags are L + 1. ``"andrews"`` is
        Andrews' rule as published. The default, ``"auto"``, applies it to standardised moments.
    prewhite : bool
        Filter the moments with a VAR(1) before the HAC kernel.
    weights : array, "identity", "diagonal" or "2sls", optional
        The first step's W, as a matrix, a diagonal or a name. The default is 2SLS with
        instruments, and otherwise ``"diagonal"``, the moments' inverse variances.
    rank : int, optional
        Weigh later steps by S approximated as diagonal plus this rank, never forming S. It allows
        more moments than rows. Zero gives diagonal weights.
    bounds : dict or list, optional
        ``(lower, upper)`` pairs by name or position, or one pair for all; None for no bound.
    jacobian : callable or "pytensor", optional
        ``jacobian(params)`` returns the derivative of the mean moments, (moments, parameters), or
        of what `moments` returns, with the parameters on a last axis. ``"pytensor"`` marks a
        moment function that accepts only symbolic parameters.
    max_iter : int
        The limit on iterations in each minimisation, and on rounds of reweighting.

    Returns
    -------
    Estimate

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> y = np.random.default_rng(0).gamma(3.0, 2.0, 20_000)
    >>> def moments(p):
    ...     k, s = p["shape"], p["scale"]
    ...     return np.c_[y - k * s, y**2 - k * (k + 1) * s**2, 1 / y - 1 / ((k - 1) * s)]
    >>> fit = pmm.gmm(moments, {"shape": 2, "scale": 1})
    >>> fit.params.round().to_dict(), fit.j_test.df
    ({'shape': 3.0, 'scale': 2.0}, 1)
    """
    rule = CovarianceRule.from_options(covariance, center, clusters, kernel, bandwidth, prewhite)
    plan, layout = Plan(method, rule, weights, rank, max_iter), ParameterLayout(start)
    # A search may step where the moments overflow or are undefined. It then steps back.
    with np.errstate(all="ignore"):
        conditions, names = wrap_moments(moments, jacobian, layout, bounds, instruments, clusters)
        steps = plan.prepare(conditions, names, layout.start)
        plan.run(steps)
        if callable(jacobian):
            if not steps.finds_jumps():
                check_jacobian(steps)
            else:
                conditions.treat_as_jumpy()
        elif not conditions.has_jumps:
            # PyTensor's gradient of a jump is zero, so differences take over in both cases.
            is_flat = conditions.derivative and not conditions.jacobian(steps.theta).any(0).all()
            if is_flat or steps.finds_jumps():
                conditions.use_differences(jumpy=not is_flat)
                plan.run(steps)
        return conclude(plan, steps, linearise(steps), layout, title=f"{TITLES[method]} GMM")


def linear_gmm(
    y: Any,
    X: Any,
    Z: Any,
    *,
    method: str = "two_step",
    covariance: str = "robust",
    center: bool = True,
    clusters: Any = None,
    kernel: str | None = None,
    bandwidth: float | str | None = None,
    prewhite: bool = False,
    weights: Any = None,
    rank: int | None = None,
    bounds: Any = None,
    max_iter: int = 200,
) -> Estimate:
    """Fit y = Xβ + u with instruments Z, by GMM in closed form.

    Parameters
    ----------
    y : (rows,) array or Series
        The response.
    X : (rows, regressors) array or DataFrame
        The regressors. No intercept is added. Column names label the estimates.
    Z : (rows, instruments) array or DataFrame
        All instruments, the exogenous regressors included.
    method, weights, rank, bounds, max_iter
        As in `gmm`. ``method="one_step"`` is two-stage least squares.
    covariance, center, clusters, kernel, bandwidth, prewhite
        As in `gmm`.

    Returns
    -------
    Estimate
        Its `details` hold the Cragg-Donald first-stage F. Below 10 there is a warning.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> rng = np.random.default_rng(0)
    >>> Z, u = rng.normal(size=(5000, 2)), rng.normal(size=5000)
    >>> x = Z.sum(axis=1) + u
    >>> pmm.linear_gmm(2 * x + u, x, Z).params.round(1).to_dict()
    {'beta[0]': 2.0}
    """
    rule = CovarianceRule.from_options(covariance, center, clusters, kernel, bandwidth, prewhite)
    plan = Plan(method, rule, weights, rank, max_iter)
    response, _ = checked_columns("y", y, "y")
    regressors, labels = checked_columns("X", X, "beta")
    instruments, names = checked_columns("Z", Z, "z")
    check_aligned(y=y, X=X, Z=Z, clusters=clusters)
    check_aligned(y=response, X=regressors, Z=instruments)
    if response.shape[1] != 1:
        raise ValueError(
            f"y must be one column, got {response.shape[1]}. For a system of equations, "
            "use gmm with instruments."
        )
    zeros = np.zeros(len(labels))
    layout = ParameterLayout(zeros, "beta")
    if layout.labels != labels:
        layout = ParameterLayout(pd.Series(zeros, pd.Index(labels, tupleize_cols=False)))

    n_rows, (lower, upper) = len(response), layout.limits(bounds)
    slopes = instruments.T @ regressors / n_rows
    conditions = Instrumented(
        lambda beta: response - (regressors @ beta)[:, None], instruments, lower, upper
    )
    conditions.derivative, conditions.is_linear = lambda _: -slopes, True
    with np.errstate(all="ignore"):
        steps = plan.prepare(conditions, names, zeros.clip(lower, upper))
        plan.run(steps)
        local = linearise(steps, observed=conditions.mean_of(response))
        details, notes = {}, []
        if rank is None and len(names) < n_rows and not local.unidentified.any():
            strength = cragg_donald(
                regressors.T @ regressors / n_rows, slopes, conditions.gram, n_rows
            )
            details = {"first-stage F": strength} if np.isfinite(strength) else {}
            if strength < WEAK_INSTRUMENTS:
                notes.append(
                    f"The instruments are weak (first-stage F = {strength:.3g}, below "
                    f"{WEAK_INSTRUMENTS}), so estimates may be biased and intervals too narrow. "
                    "Use fewer, stronger instruments."
                )
        title = f"{TITLES[method]} linear GMM"
        return conclude(plan, steps, local, layout, title=title, details=details, notes=notes)


def cragg_donald(xx: np.ndarray, zx: np.ndarray, zz: np.ndarray, n_rows: int) -> float:
    """Return the first-stage F of the combination of regressors that Z predicts worst."""
    instruments, regressors = DenseWeights.from_covariance(zz), DenseWeights.from_covariance(xx)
    correlations = linalg.svdvals(instruments.whiten(regressors.whiten(zx.T).T)) ** 2
    n_exogenous = int((correlations > 1 - 1e-6).sum())
    if n_exogenous == len(correlations):
        return np.inf
    weakest, n_excluded = correlations[-1], instruments.rank - n_exogenous
    return float((n_rows - instruments.rank) / n_excluded * weakest / (1 - weakest))
