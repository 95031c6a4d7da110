"""How well a point estimate fits its moments, and which of them it rests on."""

import numpy as np
import xarray as xr
from scipy import special

from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import FALSE_ALARM, Check, worst_names
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.smm.inference import SimulatedTest


def moments(fit: Estimate) -> Check:
    """Test an estimate's moments singly and together, and show how it depends on each.

    The two tests reject a true model at most 1% of the time, in large samples; `smm` is judged
    by its simulated J test alone. The estimate's own warnings, such as an unidentified parameter,
    count as problems too.

    Parameters
    ----------
    fit : Estimate
        From `mom`, `gmm`, `linear_gmm` or `smm`.

    Returns
    -------
    Check
        Its data hold the columns of `Estimate.moments`, and the standardised ``sensitivity``.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> y = np.random.default_rng(0).poisson(3.0, 500)
    >>> fit = pmm.gmm(lambda p: np.c_[y - p["mu"], (y - p["mu"]) ** 2 - p["mu"]], {"mu": 1})
    >>> pmm.checks.moments(fit).passed
    True
    """
    if not isinstance(fit, Estimate):
        raise TypeError(
            f"This needs an Estimate, got {type(fit).__name__}. For a sampler's result, use "
            "pmm.checks.misfit or pmm.diagnose."
        )
    table, names = fit.moments, list(map(str, fit.moment_names))
    size = np.nan_to_num(np.abs(table["z"].to_numpy()))
    limit = -special.ndtri(FALSE_ALARM / 4 / max(int(np.count_nonzero(size)), 1))
    # Away from a minimum, gaps say nothing about the model.
    flagged, problems = (size > limit) & fit.converged, list(fit.notes)
    rejected = fit.j_test.pvalue < FALSE_ALARM / 2
    if isinstance(fit.j_test, SimulatedTest):
        # The statistics of one short series are seldom normal, and only this test allows for that.
        rejected = fit.j_test.pvalue < FALSE_ALARM
        flagged &= rejected
    # A moment that is nearly matched inherits a large z from the one that pulls on it.
    missed = flagged & (table["gap"].abs() > table["std_error"]).to_numpy()
    flagged = missed if missed.any() else flagged
    if rejected or flagged.any():
        listed = worst_names(names, size, flagged if flagged.any() else size >= 0.8 * size.max())
        problems.append(
            f"The model cannot match all of its moments; the worst are {listed}. The estimates "
            "then depend on the weights. Change the model, or test suspects with difference_test."
        )
    data = xr.Dataset(
        {name: ("moment", column.to_numpy()) for name, column in table.items()}
        | {
            "flagged": ("moment", flagged),
            "sensitivity": (("parameter", "moment"), fit.sensitivity().to_numpy()),
        },
        {"moment": names, "parameter": list(map(str, fit.params.index))},
        {"limit": limit},
    )
    return Check("moments", data, f"J test {fit.j_test!r}", tuple(problems), plots.moments)
