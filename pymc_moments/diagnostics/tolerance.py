"""How epsilon fell, and whether it fell far enough."""

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy import stats

from pymc_moments.common import RandomSeed
from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import Check, NotApplicable, NotPossible, worst_names
from pymc_moments.diagnostics.fit import Fit
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.numerics.regression import adjust_by_mode
from pymc_moments.numerics.weights import effective_size
from pymc_moments.population.adjustment import FARTHEST
from pymc_moments.population.reports import MOST_PARTICLES, REPORTED_WIDENING

SHARES = (0.05, 0.1, 0.25, 0.5, 0.75, 1.0)
# This nearest share of the draws is compared with all of them.
NEAREST = 0.25
FEWEST_EFFECTIVE = 50
# In posterior standard deviations.
LARGEST_SHIFT = 0.5
SIGMAS = 3.5


def epsilon(
    fit: xr.DataTree, *, model: pm.Model | None = None, random_seed: RandomSeed = None
) -> Check:
    """Show how an ABC posterior changes as epsilon falls, and estimate it at epsilon 0.

    It uses the recorded distances and statistics, and simulates nothing. It fails if epsilon
    leaves a parameter 20% too wide, or half a standard deviation off.

    Parameters
    ----------
    fit, model, random_seed
        As for `misfit`. In a result of ``pm.sample``, only widths are judged without the model.

    Returns
    -------
    Check
        Its data hold each parameter's ``mean`` and ``sd`` in the nearest ``share`` of the draws,
        regression's ``mean_at_zero`` and ``sd_at_zero``, and the ``widening`` and ``shift``.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> mu, noise = np.random.default_rng(0).normal(size=(2, 20_000))
    >>> table = pmm.ReferenceTable({"mu": mu}, {"x": mu + 0.2 * noise}, observed=[0.0])
    >>> [pmm.checks.epsilon(table.sample(epsilon=e, random_seed=1)).passed for e in (0.05, 0.5)]
    [True, False]
    """
    read = Fit.of(fit, model, random_seed)
    suffixes = _abc_suffixes(read)
    draws = read.draws.loc[:, np.ptp(read.draws.to_numpy(), axis=0) > 0]
    values, distances = draws.to_numpy(), _distances(read, suffixes)
    size = 0.0
    if values.size and len(values) >= FEWEST_EFFECTIVE:
        chains = values.T.reshape(values.shape[1], read.posterior.sizes["chain"], -1)
        size = min(np.median(array_stats.ess(chains, method="mean")), len(values))
    if not size >= FEWEST_EFFECTIVE:
        raise NotPossible(f"This needs {FEWEST_EFFECTIVE} effective draws. Draw more.")
    limits = np.quantile(distances, SHARES)
    subsets = [values[distances <= limit] for limit in limits]
    means, sds = (np.array([f(part, axis=0) for part in subsets]) for f in (np.mean, np.std))
    mean_at_zero, sd_at_zero = _at_zero(read, suffixes, values)

    # The nearest draws show what a regression misses, but only beyond their own noise.
    error = np.sqrt((1 / NEAREST - 1) / size)
    sd_error = error * np.sqrt(np.maximum(stats.kurtosis(values) + 2, 1)) / 2
    floor, near = 1e-6 * sds[-1], SHARES.index(NEAREST)
    direct = sds[-1] / np.maximum(sds[near], floor)
    direct = np.where(np.log(direct) > SIGMAS * sd_error, direct, 1.0)
    widening = np.fmax(sds[-1] / np.maximum(sd_at_zero, floor), direct)
    shift = (means[-1] - mean_at_zero) / sds[-1]
    wide = widening > max(REPORTED_WIDENING, 1 + SIGMAS / np.sqrt(2 * size))
    off = np.abs(shift) > max(LARGEST_SHIFT, SIGMAS * error)

    names, faults = draws.columns, []
    if wide.any():
        listed = worst_names(names, widening, wide)
        faults.append(f"makes {listed} up to {widening.max():.1f} times as wide as it should be")
    if off.any():
        listed = worst_names(names, np.abs(shift), off)
        faults.append(f"moves {listed} by up to {np.abs(shift).max():.1f} sd")
    problem = (
        f"Epsilon is too large: it {', and '.join(faults)}. Lower it, or use "
        "pmm.sample_abc(adjust='linear'). If closer matches are too rare, use fewer statistics "
        "(pmm.select_statistics, pmm.learn_summary) or pmm.SyntheticLikelihood."
    )
    by_parameter = {"mean_at_zero": mean_at_zero, "sd_at_zero": sd_at_zero, "shift": shift}
    by_parameter |= {"widening": widening, "flagged": wide | off}
    data = xr.Dataset(
        {"mean": (("share", "parameter"), means), "sd": (("share", "parameter"), sds)}
        | {name: ("parameter", column) for name, column in by_parameter.items()},
        {"share": list(SHARES), "distance": ("share", limits), "parameter": list(names)},
    )
    finding = f"the posterior is up to {max(widening.max() - 1, 0):.0%} wider than at epsilon 0"
    return Check("epsilon", data, finding, (problem,) if faults else (), plots.epsilon)


def _abc_suffixes(read: Fit) -> list[str]:
    if suffixes := read.suffixes("abc_distance"):
        return suffixes
    raise NotApplicable("This needs an ABC fit, with abc_distance in its sample_stats.")


def _distances(read: Fit, suffixes: list[str]) -> np.ndarray:
    """Return each draw's distance; with several likelihoods, the largest share of an epsilon."""
    distances = [read.stats[f"abc_distance{suffix}"].values.ravel() for suffix in suffixes]
    if len(suffixes) == 1:
        return distances[0]
    widths = [float(read.stats[f"abc_epsilon{suffix}"].max()) or 1.0 for suffix in suffixes]
    return np.max(np.transpose(distances) / widths, axis=1)


def _at_zero(read: Fit, suffixes: list[str], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and sd after regression adjustment, or NaN for what cannot be told."""
    unknown = np.full(values.shape[1], np.nan)
    if not all(f"abc_summary{suffix}" in read.stats for suffix in suffixes):
        return unknown, unknown
    recorded = [read.stats[f"abc_summary{suffix}"].values for suffix in suffixes]
    statistics = np.hstack([part.reshape(len(values), -1) for part in recorded])
    centre = statistics.mean(axis=0)
    matched = [part for part in map(read.matched, suffixes) if part is not None]
    if matched:
        observed = np.concatenate(matched)
        too_far = np.abs(observed - centre) > FARTHEST * statistics.std(axis=0)
        centre = np.where(too_far, centre, observed)
    # Repeats of one simulation would defeat the regression's leave-one-out errors.
    _, rows, counts = np.unique(
        np.c_[values, statistics], axis=0, return_index=True, return_counts=True
    )
    chosen = read.rng.permutation(len(rows))[:MOST_PARTICLES]
    rows, counts = rows[chosen], counts[chosen]
    if effective_size(np.log(counts)) < FEWEST_EFFECTIVE:
        return unknown, unknown
    middle, spread = values.mean(axis=0), values.std(axis=0)
    standard = (values[rows] - middle) / spread
    adjusted = adjust_by_mode(standard, statistics[rows] - centre, np.log(counts), True, read.rng)
    mean = np.average(adjusted, axis=0, weights=counts)
    sd = np.sqrt(np.average((adjusted - mean) ** 2, axis=0, weights=counts))
    return middle + spread * mean if matched else unknown, spread * sd


def annealing(fit: xr.DataTree, *, model: pm.Model | None = None) -> Check:
    """Show epsilon against the simulations spent, and check that it reached its final value.

    Parameters
    ----------
    fit, model
        As for `misfit`. A result of ``pm.sample`` holds the path only with
        ``discard_tuned_samples=False``. With the model, its own epsilon is the target.

    Returns
    -------
    Check
        Its data hold ``epsilon`` and ``total_simulations`` by chain and step.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu), mu, observed=0.0, epsilon=0.3)
    ...     pmm.checks.annealing(pmm.sample_abc(200, random_seed=1, progressbar=False))
    ok       annealing: epsilon ended at 0.3
    """
    read = Fit.of(fit, model)
    suffixes = _abc_suffixes(read)
    names, problems, ends = [f"epsilon{suffix}" for suffix in suffixes], [], []
    if rounds := read.group("annealing"):
        path = rounds["epsilon"].values.reshape(rounds.sizes["round"], -1).T[:, None]
        spent, n_tuning = rounds["total_simulations"].values[None], 0
    elif "total_simulations" in read.stats:
        groups = [group for group in (read.group("warmup_sample_stats"), read.stats) if group]
        path = np.array([np.hstack([g[f"abc_{name}"].values for g in groups]) for name in names])
        spent = np.hstack([group["total_simulations"].values for group in groups])
        n_tuning = spent.shape[1] - read.stats.sizes["draw"]
    else:
        raise NotApplicable("This fit did not anneal.")
    if read.tree.attrs.get("interrupted"):
        problems.append("The run was interrupted. Run it again, with store= so that it can resume.")
    for name, suffix in zip(names, suffixes, strict=True):
        recorded = read.stats[f"abc_{name}"].values
        ends.append(f"{name} ended at {recorded.max():.3g}")
        likelihood = read.model and read.likelihood(suffix)
        asked = likelihood.width if isinstance(likelihood, ABCLikelihood) else None
        if recorded.min() < recorded.max():
            problems.append(
                f"The draws mix values of {name} from {recorded.min():.3g} to {recorded.max():.3g},"
                " so they have no single target. Drop tuning draws, and do not merge such runs."
            )
        elif asked is not None and recorded.max() > asked:
            problems.append(
                f"The model asks for {name} {asked:.3g}, which the run did not reach. Raise "
                "n_simulations, or use fewer statistics."
            )
    data = xr.Dataset(
        {
            "epsilon": (("likelihood", "chain", "step"), path),
            "total_simulations": (("chain", "step"), spent),
        },
        {"likelihood": [suffix.removeprefix("_") for suffix in suffixes]},
        {"n_tuning": n_tuning, "has_path": int(bool(rounds) or n_tuning > 0)},
    )
    return Check("annealing", data, ", ".join(ends), tuple(problems), plots.annealing)
