"""The classical method of moments, for one PyMC distribution and independent observations."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from pymc_moments.common import check_choice, check_count, check_fits, list_names
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.gmm.plan import Plan, check_minimum, conclude, linearise
from pymc_moments.estimation.inference import LocalFit
from pymc_moments.estimation.inputs import ParameterLayout, check_finite, checked_columns
from pymc_moments.estimation.mom.families import FAMILIES, Family, Sample
from pymc_moments.estimation.mom.laws import Law, Statistic, evaluate
from pymc_moments.numerics.gmm.conditions import Separable
from pymc_moments.numerics.gmm.covariance import CovarianceRule

CENTRAL_LABELS = {2: "variance", 3: "third central moment", 4: "fourth central moment"}
HIGHEST_ORDER = 20


def mom(
    distribution: type,
    data: Any,
    *,
    fixed: Mapping[str, float] | None = None,
    moments: Any = None,
    covariance: str = "auto",
) -> Estimate:
    """Fit a distribution to independent observations by the method of moments.

    Solves mean f(y) = E f(y), in closed form where there is one.

    Parameters
    ----------
    distribution : class
        A PyMC distribution, such as ``pm.InverseGamma``.
    data : (rows,) array
        The observations.
    fixed : dict, optional
        Parameters to hold at given values. The binomial families need ``n``.
    moments : int, list or dict, optional
        A number k for the mean and the central moments up to k; or a list of powers of y,
        ``"log"`` and functions of y; or a dict that labels those. By default the lowest moments
        that identify the parameters. With more moments than parameters, the fit is efficient GMM
        and has a J test.
    covariance : {"auto", "model", "robust"}
        Where standard errors take the covariance of f(y) from: the fitted distribution, or the
        sample. The sample's is valid whatever the distribution, but too small when tails are
        long. ``"auto"`` uses the model's unless the data clearly vary more.

    Returns
    -------
    Estimate
        If the fitted tails are too heavy for standard errors, they are NaN and there is a warning.

    Raises
    ------
    ValueError
        If the solution lies outside the parameter space, or the moments do not exist.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> y = 18 / np.random.default_rng(0).gamma(10.0, size=200_000)
    >>> pmm.mom(pm.InverseGamma, y).params.round().to_dict()
    {'alpha': 10.0, 'beta': 18.0}
    """
    check_choice("covariance", covariance, ("auto", "model", "robust"))
    name, family = _find_family(distribution)
    fixed = _check_fixed(name, family, fixed)
    free = [parameter for parameter in family.space if parameter not in fixed]
    lower, upper = np.array([family.space[parameter] for parameter in free]).T

    def law(theta: np.ndarray) -> Law:
        return family.law(**dict(zip(free, theta, strict=True)), **fixed)

    y = _check_data(name, family, data, fixed.get("n", np.inf))
    with np.errstate(all="ignore"):
        sample = Sample(y, fixed.get("n", np.nan))
        is_closed = family.is_exact and moments is None and len(free) == len(family.space)
        start = _start(name, family, sample, free, is_closed)
        if law(start).is_discrete and (y != y.round()).any():
            raise ValueError(f"{name} data must be whole numbers, got {y[y != y.round()][0]}.")

        statistics = _statistics(moments, family, sample, fixed, len(free))
        names: list[Any] = [statistic.label for statistic in statistics]
        if len(y) <= len(names):
            raise ValueError(f"{len(names)} moments need more than {len(y)} observations.")
        check_fits(len(y) * len(names), "The moments of the data", "Use fewer rows or moments.")
        rows = evaluate(statistics, y)
        check_finite("The moments of the data", rows, names, "Choose moments defined for all data.")
        conditions = Separable(lambda t: law(t).expect(statistics, spread), rows, lower, upper)
        spread = np.where(conditions.sd > 0, conditions.sd, 1)
        absent = ~np.isfinite(conditions.at(start)[0])
        if absent.any():
            raise ValueError(
                f"The moments do not exist: {name}({_show(free, start, fixed)}) has no finite "
                f"expectation for {list_names(names, absent)}. {family.advice}"
            )

        plan = Plan("two_step", CovarianceRule(), max_iter=60)
        steps = plan.prepare(conditions, names, start)
        plan.run(steps)
        local = linearise(steps, observed=conditions.observed)
        failure, at_bound = check_minimum(steps, local)
        if at_bound.any() or (failure and len(names) == len(free)):
            raise ValueError(
                f"The solution leaves the parameter space: no {name} distribution was found with "
                f"the data's {list_names(names, steps.keep)}. The search ended at "
                f"{_show(free, steps.theta)}. {family.advice}"
            )
        fitted = law(steps.theta)
        too_heavy = fitted.tail_growth(statistics) >= 0.5
        by_model = None
        if covariance != "robust" and not too_heavy.any():
            by_model = _with_covariance(local, fitted.covariance(statistics, spread) / len(y))
        if by_model and covariance == "auto" and _vary_more(rows, by_model):
            by_model = None

    local, notes = by_model or local, _support_notes(name, fitted, y)
    if too_heavy.any():
        local = dataclasses.replace(local, cov=np.full_like(local.cov, np.nan))
        notes.insert(
            0,
            f"The moments needed may not exist: {name}({_show(free, steps.theta, fixed)}) has "
            f"tails too heavy to put a standard error on the sample's "
            f"{list_names(names, too_heavy)}. The estimate may be far off too, as it always lands "
            f"where the matched moments are finite. {family.advice}",
        )
    details = {"covariance": "model" if by_model else "robust"}
    return conclude(
        plan,
        steps,
        local,
        ParameterLayout(dict.fromkeys(free, 0.0)),
        title=f"Method of moments for {name}",
        details=details | ({"fixed": _show([], [], fixed)} if fixed else {}),
        notes=notes,
        j_reason="the moments have no finite variance" if too_heavy.any() else None,
    )


def _with_covariance(local: LocalFit, covariance: np.ndarray) -> LocalFit | None:
    """Redo the errors under another covariance of the moments, if that is finite."""
    if not np.isfinite(covariance).all():
        return None
    return LocalFit.from_moments(
        local.observed, local.fitted, local.jacobian, covariance, local.weights
    )


def _support_notes(name: str, fitted: Law, y: np.ndarray) -> list[str]:
    lowest, highest = fitted.call("support")
    if not (y.min() < lowest or y.max() > highest):
        return []
    return [
        f"The solution leaves the parameter space: the fitted {name} covers {lowest:.6g} to "
        f"{highest:.6g}, but the data run from {y.min():.6g} to {y.max():.6g}. Their "
        "likelihood is zero there, so it cannot start a sampler."
    ]


def _vary_more(rows: np.ndarray, local: LocalFit) -> bool:
    """Whether the rows' influences on an estimate vary clearly more than `local` expects."""
    squares = (local.sensitivity / np.sqrt(len(rows)) @ (rows - local.observed).T) ** 2
    excess = squares.mean(axis=1) - local.cov.diagonal()
    return bool((excess > 2 * squares.std(axis=1) / np.sqrt(len(rows))).any())


def _show(names: list[str], values: Any, fixed: Mapping[str, float] | None = None) -> str:
    pairs = dict(zip(names, values, strict=True)) | dict(fixed or {})
    return ", ".join(f"{name}={value:.4g}" for name, value in pairs.items())


def _find_family(distribution: Any) -> tuple[str, Family]:
    for name, family in FAMILIES.items():
        if distribution is getattr(pm, name):
            return name, family
    error = ValueError if isinstance(distribution, type) else TypeError
    raise error(
        f"mom cannot fit {getattr(distribution, '__name__', distribution)!r}. Pass one of these "
        f"classes from PyMC, uncalled: {', '.join(sorted(FAMILIES))}. For others, use gmm or smm."
    )


def _check_fixed(name: str, family: Family, fixed: Mapping[str, float] | None) -> dict[str, float]:
    fixed, checked = dict(fixed or {}), {}
    if family.has_trials:
        if "n" not in fixed:
            raise ValueError(f'{name} needs its number of trials, as in fixed={{"n": 10}}.')
        checked["n"] = float(check_count("n", fixed.pop("n")))
    for parameter, value in fixed.items():
        if parameter not in family.space:
            raise ValueError(f"Cannot fix {parameter!r}: mom fits {name} by {list(family.space)}.")
        lower, upper = family.space[parameter]
        if not (isinstance(value, numbers.Real) and lower < float(value) < upper):
            raise ValueError(f"{parameter} must be a number in ({lower}, {upper}), got {value!r}.")
        checked[parameter] = float(value)
    if len(fixed) == len(family.space):
        raise ValueError(f"Every parameter of {name} is fixed. Leave at least one to estimate.")
    return checked


def _check_data(name: str, family: Family, data: Any, n_trials: float) -> np.ndarray:
    columns, _ = checked_columns("data", data, "y")
    if columns.shape[1] != 1:
        raise ValueError(f"data must be one column of observations, got shape {columns.shape}.")
    y = columns[:, 0]
    lowest, highest = family.support[0], min(family.support[1], n_trials)
    if y.min() < lowest or y.max() > highest:
        raise ValueError(
            f"{name} data must lie in its support, {lowest:g} to {highest:g}; these run from "
            f"{y.min():g} to {y.max():g}. Choose another distribution."
        )
    if y.min() == y.max():
        raise ValueError(
            f"The data do not vary (all are {y[0]:g}); mom needs two different values."
        )
    return y


def _start(
    name: str, family: Family, sample: Sample, free: list[str], is_closed: bool
) -> np.ndarray:
    """Solve in closed form, or find a point in the parameter space to search from."""
    solution = dict(zip(family.space, family.solve(sample), strict=True))
    if not all(family.space[p][0] < solution[p] < family.space[p][1] for p in free):
        if is_closed or family.fallback is None:
            raise ValueError(
                f"The solution leaves the parameter space: no {name} distribution has the data's "
                f"moments (mean {sample.m:.4g}, variance {sample.v:.4g}, skewness "
                f"{sample.skew:.3g}, excess kurtosis {sample.kurtosis:.3g}). The equations give "
                f"{_show([], [], solution)}. {family.advice}"
            )
        solution = dict(zip(family.space, family.fallback(sample), strict=True))
    return np.array([solution[parameter] for parameter in free], dtype=float)


def _statistics(
    moments: Any, family: Family, sample: Sample, fixed: dict[str, float], n_free: int
) -> list[Statistic]:
    if moments is None or isinstance(moments, numbers.Number):
        # Central moments span the same equations as raw ones, and survive a large mean.
        centre = fixed.get(family.mean or "", sample.m)
        if moments is None:
            orders = list(family.orders[family.mean in fixed :][:n_free])
        else:
            orders = list(range(1, _check_order(moments) + 1))
        return [
            Statistic.power(CENTRAL_LABELS.get(k, f"central moment {k}"), k, centre)
            if k > 1
            else Statistic.power("mean", 1)
            for k in orders
        ]
    if isinstance(moments, Mapping):
        return [
            dataclasses.replace(_statistic(moment, 0), label=label)
            for label, moment in moments.items()
        ]
    if isinstance(moments, str) or not np.iterable(moments):
        moments = [moments]
    if not len(moments):
        raise ValueError("moments is empty. Give at least one for each free parameter.")
    return [_statistic(moment, index) for index, moment in enumerate(moments)]


def _check_order(moments: Any) -> int:
    if (order := check_count("moments", moments)) > HIGHEST_ORDER:
        raise ValueError(
            f"moments={order} asks for every power up to {order}, and the limit is "
            f"{HIGHEST_ORDER}. Samples say little of high powers; try 4 or fewer."
        )
    return order


def _statistic(moment: Any, index: int) -> Statistic:
    if callable(moment):
        name = getattr(moment, "__name__", "")
        return Statistic(f"{name}(y)" if name.isidentifier() else f"f{index}(y)", moment)
    if isinstance(moment, numbers.Real) and moment != 0:
        return Statistic.power("y" if moment == 1 else f"y^{float(moment):g}", float(moment))
    if moment == "log":
        return Statistic("log(y)", np.log)
    raise ValueError(f'A moment is a non-zero power, "log" or a function of y; got {moment!r}.')
