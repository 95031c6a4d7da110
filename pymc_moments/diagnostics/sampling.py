"""Whether the sampler did its job: mixing, weights, failed simulations and emulators."""

import warnings

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats

from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import Check, worst_names
from pymc_moments.diagnostics.fit import Fit
from pymc_moments.emulation.checks import warn_of_faults
from pymc_moments.population.results import FEWEST_EFFECTIVE

HIGHEST_R_HAT = 1.05
MOST_FAILED = 0.5


def sampling(fit: xr.DataTree, *, model: pm.Model | None = None) -> Check:
    """Check R-hat, the effective sample size, failed simulations and an emulator's own checks.

    Parameters
    ----------
    fit, model
        As for `misfit`. The model only narrows the check to the simulator's parameters.

    Returns
    -------
    Check
        Its data hold each parameter's ``ess``, ``r_hat`` and ``draws``.

    Examples
    --------
    >>> import arviz as az
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> apart = np.random.default_rng(0).normal([[0], [3]], 1, (2, 500))
    >>> pmm.checks.sampling(az.from_dict({"posterior": {"mu": apart}})).passed
    False
    """
    read = Fit.of(fit, model)
    names = read.draws.columns
    chains = read.draws.to_numpy().T.reshape(len(names), read.posterior.sizes["chain"], -1)
    moves = np.ptp(chains, axis=(1, 2)) > 0
    # A count or a label may rightly take one value, but a real number that does is stuck.
    ess = np.where(chains[:, 0, 0] % 1 == 0, np.nan, 1.0)
    r_hat = np.full(len(names), np.nan)
    if moves.any() and chains.shape[2] >= 4:
        with np.errstate(all="ignore"):
            ess[moves] = array_stats.ess(chains[moves])
            if chains.shape[1] > 1:
                r_hat[moves] = array_stats.rhat(chains[moves])
    ess = np.minimum(ess, read.tree.attrs.get("weighted_ess", np.inf))
    least = 1.0 if np.isnan(ess).all() else np.nanmin(ess)
    finding, problems = f"the least effective sample size is {least:,.0f}", []
    if (apart := r_hat > HIGHEST_R_HAT).any():
        problems.append(
            f"The chains disagree on {worst_names(names, r_hat, apart)}, with R-hat up to "
            f"{np.nanmax(r_hat):.2f}. {_remedy(read)}"
        )
    elif least < FEWEST_EFFECTIVE:
        problems.append(
            f"Too few effective draws: under {FEWEST_EFFECTIVE} leave the posterior rough. "
            f"{_remedy(read)}"
        )
    if "diverging" in read.stats and (count := int(read.stats["diverging"].sum())):
        problems.append(f"NUTS diverged {count} times. Raise target_accept, or reparameterise.")
    if failed := _failed_share(read):
        finding += f", and {failed:.1%} of simulations failed"
    if failed > MOST_FAILED:
        problems.append(
            "Most simulations failed, and each counts as evidence against its parameters. If that "
            "is not meant, make the simulator and the summary return finite values."
        )
    data = xr.Dataset(
        {
            "ess": ("parameter", ess),
            "r_hat": ("parameter", r_hat),
            "draws": (("parameter", "chain", "draw"), chains),
        },
        {"parameter": list(names)},
    )
    return Check("sampling", data, finding, (*problems, *_emulator_faults(read)), plots.sampling)


def _remedy(read: Fit) -> str:
    if "weighted_ess" in read.tree.attrs:
        return "Run more simulations, or raise epsilon."
    if read.suffixes("synthetic_n_sim"):
        return "Draw more, or raise n_sim."
    return "Draw more, or raise epsilon." if read.suffixes("abc_epsilon") else "Tune and draw more."


def _failed_share(read: Fit) -> float:
    names = ("n_failed_simulations", "n_simulations")
    failed, total = (
        float(read.stats[name].sum()) if name in read.stats else read.tree.attrs.get(name, 0)
        for name in names
    )
    return failed / max(total, 1)


def _emulator_faults(read: Fit) -> list[str]:
    if not (table := read.group("emulator_check")):
        return []
    with warnings.catch_warnings(record=True, action="always") as given:
        warn_of_faults(table.to_dataframe().set_index(["likelihood", "statistic"]))
    return [str(warning.message) for warning in given or ()]
