"""Whether the model can produce the observed statistics, and whether they inform its parameters."""

from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special

from pymc_moments.common import RandomSeed, check_count, check_fits, list_names
from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import FALSE_ALARM, Check, NotPossible, worst_names
from pymc_moments.diagnostics.fit import Fit
from pymc_moments.diagnostics.oddness import oddness
from pymc_moments.drawing import largest
from pymc_moments.numerics.distances import decorrelation
from pymc_moments.numerics.regression import fit_linear
from pymc_moments.population.results import labelled
from pymc_moments.selection.information import smooth_functions
from pymc_moments.simulation.workers import sharing_workers

# With fewer, no p-value could be small enough to fail the test.
FEWEST_SIMULATIONS = 800
MOST_STATISTICS = 2000
# A posterior that keeps this share of the prior's standard deviation has learned next to nothing.
UNINFORMED = 0.85
# A ridge keeps this share along its length, and is this many times as long as it is thick.
RIDGE, RIDGE_LENGTH = 0.5, 4.0
MOST_ON_RIDGE = 24


@sharing_workers
def misfit(
    fit: xr.DataTree,
    *,
    n_simulations: int = 2000,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
) -> Check:
    """Compare the observed statistics with prior and posterior predictive ones.

    Each comparison is one Monte Carlo test of all the statistics, singly and together. The two
    reject a true model at most about 1% of the time.

    Parameters
    ----------
    fit : DataTree
        The result of any sampler.
    n_simulations : int
        Simulations from the prior, and again from the posterior.
    executor : optional
        As for `sample_abc`.
    model : pm.Model, optional
        The model that was fitted. By default, the model in context.
    random_seed : int or Generator, optional

    Returns
    -------
    Check
        Its data hold ``observed``, and for each ``source`` the ``simulated`` statistics, the
        observed ones' normal scores ``z`` and ``z_given_rest``, and the ``p_value``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 1, 2), mu, observed=[-5, 5])
    ...     idata = pmm.reference_table(5000, progressbar=False).sample(random_seed=1)
    ...     pmm.checks.misfit(idata, random_seed=1).passed
    False
    """
    read = Fit.of(fit, model, random_seed, executor)
    count = check_count("n_simulations", n_simulations, FEWEST_SIMULATIONS)
    names = read.labels(read.likelihoods)
    if len(names) > MOST_STATISTICS:
        raise NotPossible(f"This takes at most {MOST_STATISTICS} statistics, got {len(names)}.")
    held = 10 * count * (len(names) + read.problem.space.size)
    check_fits(held, f"Testing {count:,} simulations", "Use a smaller n_simulations.")
    observed = np.concatenate([read.observed(lik) for lik in read.likelihoods])
    parts = {}
    for source, points in {"prior": read.prior_points, "posterior": read.points}.items():
        if points is not None:
            chosen = np.resize(read.rng.permutation(points), (count, points.shape[1]))
            simulated = np.hstack([read.simulate(lik, chosen)[:, 0] for lik in read.likelihoods])
            succeeded = np.isfinite(simulated).all(axis=1)
            if succeeded.sum() >= FEWEST_SIMULATIONS:
                parts[source] = _compare(observed, simulated, succeeded)
            elif source == "posterior":
                raise NotPossible(
                    f"Only {succeeded.sum()} of {count} simulations from the posterior succeeded, "
                    f"and the test needs {FEWEST_SIMULATIONS}. Raise n_simulations."
                )
    data = xr.concat(parts.values(), "source").assign_coords(source=list(parts), statistic=names)
    data["observed"] = ("statistic", observed)
    p_values = data["p_value"].to_series()
    finding = ", ".join(f"{source} predictive p = {p:.2g}" for source, p in p_values.items())
    return Check("misfit", data, finding, _misfit_problems(data), plots.misfit)


def _compare(observed: np.ndarray, simulated: np.ndarray, succeeded: np.ndarray) -> xr.Dataset:
    odd = oddness(observed, simulated[succeeded], FALSE_ALARM / 2)
    found = {name: (["statistic"] * np.ndim(v), v) for name, v in odd._asdict().items()}
    data = xr.Dataset(found | {"simulated": (["simulation", "statistic"], simulated)})
    alone, jointly = abs(data["z"]) > odd.limit, abs(data["z_given_rest"]) > odd.limit_given_rest
    # One wild statistic makes all that correlate with it look odd given the rest.
    flagged = alone if alone.any() else jointly
    return data.assign(flagged=flagged & (odd.p_value <= FALSE_ALARM / 2))


def _misfit_problems(data: xr.Dataset) -> tuple[str, ...]:
    failed = data["source"].values[data["p_value"] <= FALSE_ALARM / 2]
    if len(failed) == 0:
        return ()
    part = data.sel(source=failed[-1])
    if (abs(part["z"]) > part["limit"]).any():
        what = f"the observed {worst_names(part['statistic'], abs(part['z']), part['flagged'])}"
    else:
        size = abs(part["z_given_rest"]).to_numpy()
        flagged = part["flagged"] if part["flagged"].any() else size >= np.sort(size)[-3:][0]
        what = (
            f"the observed {worst_names(part['statistic'], size, flagged)} together with the "
            "other statistics"
        )
    if failed[-1] == "prior":
        return (
            f"The prior hardly ever produces {what}, so it pulls against the data. Check its "
            "location and units, or widen it.",
        )
    return (
        f"The fitted model does not reproduce {what}. Its parameters may be biased and their "
        "intervals too narrow. Change the simulator, widen the prior if the draws crowd its edge, "
        "or drop statistics that the model is not meant to explain.",
    )


def identification(
    fit: xr.DataTree, *, model: pm.Model | None = None, random_seed: RandomSeed = None
) -> Check:
    """Find parameters, and combinations of them, that the fit leaves as wide as the prior.

    Widths are measured on the scale where each prior is a standard normal, so neither units nor
    heavy tails matter. Nothing is simulated.

    Parameters
    ----------
    fit, model, random_seed
        As for `misfit`.

    Returns
    -------
    Check
        Its data hold each parameter's ``sd_ratio``, posterior over prior, and whether it is
        ``on_ridge``, straight or curved.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     a, b = pm.Normal("a"), pm.Normal("b")
    ...     y = pmm.ABC("y", lambda rng, a, b: rng.normal(a + b, 0.1), a, b, observed=1.0)
    ...     idata = pmm.reference_table(5000, progressbar=False).sample(random_seed=1)
    ...     pmm.checks.identification(idata).passed
    False
    """
    read = Fit.of(fit, model, random_seed)
    if read.prior_points is None:
        raise NotPossible("This needs draws from the prior. Use proper priors.")
    values = read.problem.values(read.prior_points, deterministics=False)
    prior = read.table(labelled(read.problem, {k: v[None] for k, v in values.items()}, ["c", "d"]))
    varies = np.ptp(prior.to_numpy(), axis=0) > 0
    names = read.draws.columns[varies]
    prior, posterior = prior.to_numpy()[:, varies], read.draws.to_numpy()[:, varies]
    before, after = (_prior_scores(prior, draws) for draws in (prior, posterior))
    ratios = after.std(axis=0) / before.std(axis=0)
    ridge = _ridge(before, after, ratios)
    # A posterior that has moved has learned something, however wide it is.
    uninformed = (ratios > UNINFORMED) & (np.abs(after.mean(axis=0)) < 1) & ~ridge

    problems = []
    if uninformed.any():
        problems.append(
            f"The posterior of {worst_names(names, ratios, uninformed)} is about as wide as the "
            "prior: the statistics say little there, or fit several separate values. Add "
            "statistics that respond (see pmm.select_statistics), or fix the value."
        )
    if ridge.any():
        problems.append(
            f"The parameters {list_names(list(names), ridge)} offset each other, and only the "
            "prior limits how far. Add a statistic that tells them apart, fix one of them, or "
            "report only the combination that is known."
        )
    data = xr.Dataset(
        {
            "sd_ratio": ("parameter", ratios),
            "on_ridge": ("parameter", ridge),
            "flagged": ("parameter", uninformed | ridge),
            "prior": (("prior_draw", "parameter"), prior),
            "posterior": (("draw", "parameter"), posterior),
        },
        {"parameter": list(names)},
    )
    finding = f"{names[ratios.argmax()]} keeps the most of its prior sd, {ratios.max():.0%}"
    return Check("identification", data, finding, tuple(problems), plots.identification)


def _prior_scores(prior: np.ndarray, draws: np.ndarray) -> np.ndarray:
    scores = []
    for reference, values in zip(prior.T, draws.T, strict=True):
        levels, counts = np.unique(reference, return_counts=True)
        normal = special.ndtri((counts.cumsum() - counts / 2) / len(reference))
        scores.append(np.interp(values, levels, normal))
    return np.column_stack(scores)


def _ridge(before: np.ndarray, after: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """Mark parameters that pin each other down, yet together range over much of the prior."""
    members = np.zeros(len(ratios), bool)
    among = largest(ratios, MOST_ON_RIDGE)
    among = among[ratios[among] > 0]
    if len(among) > 1:
        # What the prior itself ties together, as in a simplex, is no fault of the data.
        free = _share_left(before[:, among]) > 2 / RIDGE_LENGTH
        members[among] = free & (_share_left(after[:, among]) < 1 / RIDGE_LENGTH)
    if members.sum() < 2:
        return np.zeros_like(members)
    rotated = after[:, members] @ decorrelation(np.cov(before[:, members].T))
    return members & (np.linalg.eigvalsh(np.atleast_2d(np.cov(rotated.T)))[-1] > RIDGE**2)


def _share_left(draws: np.ndarray) -> np.ndarray:
    """Return the share of each column's sd that smooth functions of the others leave."""
    draws = np.unique(draws[:: max(1, len(draws) // 1000)], axis=0)
    bases, weights = [smooth_functions(x) for x in draws.T], np.full(len(draws), 1 / len(draws))
    left = [
        fit_linear(np.hstack(bases[:i] + bases[i + 1 :]), draws[:, [i]], weights).residuals.std()
        for i in range(len(bases))
    ]
    sd = draws.std(axis=0)
    return np.divide(left, sd, out=np.ones(len(sd)), where=sd > 0)
