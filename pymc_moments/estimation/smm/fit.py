"""The simulated method of moments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import RandomSeed, check_choice, check_count, is_auto, progress_bar
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.smm.inference import j_test, linearise
from pymc_moments.estimation.smm.sources import BareSimulator, SimulatedModel, Source
from pymc_moments.numerics.columns import list_names
from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.smm.intervals import error_factors
from pymc_moments.numerics.smm.region import choose_starts
from pymc_moments.numerics.smm.search import Effort, Search, Solution
from pymc_moments.simulation.functions import Catch
from pymc_moments.simulation.streams import new_key
from pymc_moments.simulation.workers import sharing_workers

TITLES = {
    "moments": "Simulated method of moments",
    "synthetic": "Maximum synthetic likelihood",
    "kl": "Minimum KL divergence between Gaussian statistics",
}
MOST_STATISTICS = 500
# With the covariance in the objective, the features number the square of the statistics.
MOST_STATISTICS_WITH_COVARIANCE = 60
RESAMPLES = 1000
# Another solution is a rival if it is this many standard errors away, and this near in deviance.
RIVAL_DISTANCE, RIVAL_DEVIANCE = 4.0, 4.0

type Fitted = BareSimulator | SimulatedModel


@sharing_workers
def smm(
    *,
    summary: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
    objective: str = "moments",
    n_sim: int | str = "auto",
    n_starts: int = 4,
    max_iter: int = 30,
    start: Any = None,
    replicates: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    block_length: int | None = None,
    simulator: Callable[..., Any] | None = None,
    observed: Any = None,
    bounds: Any = None,
    catch: Catch = (),
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = False,
) -> Estimate:
    """Find the parameters whose simulations match the statistics of the data.

    It minimises (s − μ(θ))ᵀ Σ⁻¹ (s − μ(θ)), where s holds the observed statistics, and μ and Σ are
    their mean and covariance in simulations with fixed random numbers. The priors give bounds and
    starting points, and have no other say.

    Parameters
    ----------
    summary : callable or dict, optional
        ``summary(data)``, or a dict of such functions by observed variable. By default `ABC` and
        `SyntheticLikelihood` use their own, and ordinary likelihoods get statistics that suit them.
    objective : {"moments", "synthetic", "kl"}
        ``"synthetic"`` maximises Wood's N(s; μ(θ), Σ(θ)), which also learns from how the noise
        depends on θ. ``"kl"`` minimises the divergence of that Gaussian from one fitted to
        `replicates`, or else to bootstrap resamples of the data.
    n_sim : int or "auto"
        The simulations in μ(θ). They add a share of 1 / n_sim to the variance, which the errors
        include. By default, 500 or more.
    n_starts : int
        How many starts to descend from, chosen far apart among the best of many tried points.
    max_iter : int
        The most times that one descent measures new weights and slopes.
    start : dict, optional
        One more start. With `simulator` it is required, and has one entry for each parameter in
        order; an array is a single parameter.
    replicates : sequence of data sets, or a dict of them by observed variable, optional
        For ``"kl"``: independent data sets, each like a simulated one, to fit in place of the
        observed.
    block_length : int, optional
        For ``"kl"`` on a time series: resample blocks of this many rows, and not single rows.
    simulator, observed, bounds, catch : optional
        To fit ``simulator(rng, *params)`` to data without a model. `bounds` are as for `gmm`, and
        `catch` as for `ABC`.
    executor : "processes", int, Executor or dask.distributed.Client, optional
        Where simulations run. By default, in this process.
    model : pm.Model, optional
        By default, the model in context.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    Estimate
        `params` holds the variables that feed the data. `initvals` holds them too, followed by
        values for the model's other free variables, and has a finite log density.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> @pmm.batched
    ... def simulate(rng, mu):
    ...     return rng.normal(mu[:, None], 1, (len(mu), 25))
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", simulate, mu, summary=pmm.summaries.mean(), observed=np.ones(25))
    ...     fit = pmm.smm(random_seed=1)
    >>> print(f"{fit.params['mu']:.1f} ± {fit.std_errors['mu']:.1f}")
    1.0 ± 0.2
    """
    check_choice("objective", objective, TITLES)
    n_starts, max_iter = check_count("n_starts", n_starts), check_count("max_iter", max_iter)
    count = None if is_auto(n_sim) else check_count("n_sim", n_sim)
    if objective != "kl" and (replicates is not None or block_length is not None):
        raise ValueError(f"replicates and block_length need objective='kl', not {objective!r}.")
    rng = np.random.default_rng(random_seed)
    fitted: Fitted
    if simulator is not None and model is None:
        fitted = BareSimulator(simulator, observed, summary, start, bounds, catch, executor, rng)
    elif simulator is None and observed is None and bounds is None and not catch:
        fitted = SimulatedModel(pm.modelcontext(model), summary, start, executor, rng)
    else:
        raise ValueError(
            "Fit either a model, whose priors and likelihoods give the bounds, the data and catch, "
            "or simulator= with observed= and start=."
        )
    targets = np.concatenate([source.simulation.observed for source in fitted.sources])[None]
    coarse, fine = _efforts(targets.shape[1], objective != "moments", count, max_iter)
    if objective == "kl":
        targets = _replicated(fitted.sources, replicates, block_length, rng)
    if replicates is not None and count is None:
        fine = replace(fine, mean=max(fine.mean, 50 * len(targets)))
    keys = new_key(rng), new_key(rng), new_key(rng)
    scout = Search(fitted.region, fitted.simulate, targets, keys, coarse)
    search = replace(scout, effort=fine, with_products=objective != "moments")
    # Far from the data, slopes overflow. Such points count as failures.
    with progress_bar(progressbar) as bar, np.errstate(over="ignore", invalid="ignore"):
        task = bar.add_task("Simulated moments", total=n_starts + len(fitted.start) + 1, status="")
        solution, rivals = _solve(fitted, scout, search, n_starts, rng, lambda: bar.advance(task))
        bar.update(task, total=1, completed=1)
    n_data_sets = 1 if replicates is None else len(targets)
    return _conclude(fitted, search, solution, rivals, objective, n_data_sets)


def _efforts(
    size: int, with_covariance: bool, n_sim: int | None, max_iter: int
) -> tuple[Effort, Effort]:
    """Return the simulation counts for exploring and for the final fit of `size` statistics."""
    most = MOST_STATISTICS_WITH_COVARIANCE if with_covariance else MOST_STATISTICS
    if size > most:
        raise ValueError(
            f"There are {size} statistics, and this objective handles at most {most}. Pass a "
            "summary that returns fewer."
        )
    slope = max(500, min(5 * size**2, 5000) if with_covariance else 10 * size)
    coarse = Effort(50, 50, max(150, 4 * size), min(max_iter, 20))
    return coarse, Effort(n_sim or slope, slope, max(2000, 20 * size), max_iter)


def _replicated(
    sources: list[Source], replicates: Any, block_length: int | None, rng: np.random.Generator
) -> np.ndarray:
    """Return the statistics of the user's replicates, or of resamples centred on the data."""
    if replicates is None:
        length = check_count("block_length", 1 if block_length is None else block_length)
        return np.concatenate([_resampled(source, length, rng) for source in sources], axis=1)
    if block_length is not None:
        raise ValueError("block_length is for resampling the data. With replicates, leave it out.")
    names = [source.name for source in sources]
    given = replicates if isinstance(replicates, Mapping) else {names[0]: replicates}
    given = {n: x.to_numpy() if isinstance(x, pd.DataFrame) else x for n, x in given.items()}
    if set(given) != set(names) or len(counts := {*map(len, given.values())}) > 1 or 0 in counts:
        raise ValueError(
            f"replicates needs the same number of data sets, at least one, for each of {names}."
        )
    parts = []
    for source in sources:
        rows = [source.summarise(data) for data in given[source.name]]
        shape = source.simulation.observed.shape
        if any(row.shape != shape or not np.isfinite(row).all() for row in rows):
            raise ValueError(
                f"Each replicate of {source.name!r} must give {shape[0]} finite statistics, as the "
                "observed data do. The replicates go along the first axis."
            )
        parts.append(np.array(rows))
    return np.concatenate(parts, axis=1)


def _resampled(source: Source, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return the statistics of circular block resamples of the data's rows."""
    data, observed = source.data, source.simulation.observed
    size = len(data) if isinstance(data, np.ndarray | pd.Series | pd.DataFrame) and data.ndim else 0
    if size < 5 * length or source.simulation.functions.summary is None:
        raise ValueError(
            f"Resampling {source.name!r} needs a summary and at least five blocks of {length} "
            f"rows; it has {size} rows. Pass replicates=, or use objective='synthetic'."
        )
    firsts = rng.integers(size, size=(RESAMPLES, -(-size // length), 1))
    rows = (((first + np.arange(length)).ravel()[:size]) % size for first in firsts)
    runs = np.array([source.summarise(data.take(chosen, axis=0)) for chosen in rows])
    if not np.isfinite(runs).all():
        raise ValueError(
            f"Some resamples of {source.name!r} have statistics that are not finite. Pass "
            "replicates=, or use objective='synthetic'."
        )
    return runs - runs.mean(axis=0) + observed


def _solve(
    fitted: Fitted,
    scout: Search,
    search: Search,
    n_starts: int,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> tuple[Solution, list[Solution]]:
    """Descend cheaply from every start, and carefully from the best. Return it with its rivals."""

    def simulate_once(points: np.ndarray) -> np.ndarray:
        return fitted.simulate(points, new_key(rng), 1)

    def deviance(solution: Solution) -> float:
        return solution.features.deviance(search.targets)

    region = fitted.region
    starts, spread = choose_starts(
        region, simulate_once, search.targets.mean(axis=0), n_starts, rng
    )
    _check_noise(simulate_once, np.vstack([starts, region.candidates[:30]]))
    found: list[Solution] = []
    for point in np.vstack([fitted.start, starts]):
        if solution := scout.descend(point, np.diag(spread / 3), found):
            found.append(solution)
        tick()
    found.sort(key=deviance)
    polished: list[Solution] = []
    for solution in found:
        # The cheap deviances are noisy, so near misses get a careful look too.
        is_near_miss = deviance(solution) < deviance(found[0]) + 3 * RIVAL_DEVIANCE
        is_new = all(other.distance(solution.point) > RIVAL_DISTANCE for other in polished)
        if not polished or (is_near_miss and is_new and solution.is_isolated):
            better = search.polish(solution, polished)
            polished += [better] if better else []
    if not polished:
        raise ValueError(
            "Too many simulations failed near every start to estimate the covariance of the "
            "statistics. Make the simulator fail less often, or pass a better start=."
        )
    best, *others = sorted(polished, key=deviance)
    rivals = [
        other
        for other in others
        if other.is_isolated
        and best.is_isolated
        and deviance(other) < deviance(best) + RIVAL_DEVIANCE
        and best.distance(other.point) > RIVAL_DISTANCE
    ]
    return search.rounded(best), rivals


def _check_noise(simulate_once: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> None:
    first = simulate_once(points)
    if np.isfinite(first).any() and np.array_equal(first, simulate_once(points), equal_nan=True):
        raise ValueError(
            "The simulated statistics have no noise, so they cannot be weighted and the estimates "
            "would have no errors. Add observation noise, drawn from rng, to the simulator."
        )


def _conclude(
    fitted: Fitted,
    search: Search,
    solution: Solution,
    rivals: list[Solution],
    objective: str,
    n_data_sets: int,
) -> Estimate:
    """Work out the errors, check the fit and label it."""
    features, point, labels = solution.features, solution.point, fitted.labels
    runs = search.usable_runs(point, features)
    runs = runs if len(runs) else features.sample
    observed, noise = search.targets.mean(axis=0), 1 / n_data_sets + 1 / len(runs)

    def of_parameters(at: Solution) -> np.ndarray:
        probes = fitted.natural(at.slopes.probes.reshape(-1, len(point)))
        return at.slopes.along_axes(probes.reshape(2, len(point), -1))

    local = linearise(solution, of_parameters(solution), observed, runs.mean(axis=0), noise)
    errors = local.std_errors / np.sqrt(noise * n_data_sets)
    factors = error_factors(search, solution, of_parameters, errors, n_data_sets)
    local = replace(local, cov=local.cov * np.outer(factors, factors))
    names = [
        f"{source.name}: {name}" if len(fitted.sources) > 1 else name
        for source in fitted.sources
        for name in source.simulation.names
    ]
    is_chosen = [source.is_chosen for source in fitted.sources for _ in source.simulation.names]
    notes = []
    if (missed := features.constant & (features.mean != observed)).any():
        notes.append(
            f"The statistics {list_names(names, missed)} never vary in simulations at the "
            "estimate, yet differ from the data's, so the errors do not hold. Change the model, "
            "or drop them."
        )
    for rival in rivals:
        values = zip(labels[:8], fitted.natural(rival.point[None])[0], strict=False)
        listed = ", ".join(f"{label} = {value:.4g}" for label, value in values)
        notes.append(
            f"Another solution fits about as well: {listed}. The errors describe this one only. "
            "Add statistics or bounds that tell them apart."
        )
    simulations = [source.simulation for source in fitted.sources]
    details: dict[str, Any] = {"n_sim": search.effort.mean}
    details["simulations"] = sum(simulation.n_simulations for simulation in simulations)
    if n_failed := sum(simulation.n_failed for simulation in simulations):
        details["failed simulations"] = n_failed
    if features.share < 1:
        details["failed or collapsed at the estimate"] = f"{1 - features.share:.1%}"
    estimate = Estimate.from_fit(
        local,
        title=TITLES[objective],
        params=pd.Series(
            fitted.natural(point[None])[0], pd.Index(labels, tupleize_cols=False), name="estimate"
        ),
        moment_names=names,
        initvals=fitted.initvals(point),
        failure=None
        if solution.converged
        else "the estimate kept moving. Raise max_iter, or use statistics that are nearer normal",
        j_reason=None if objective == "moments" else "it belongs to objective='moments'",
        at_bound=_at_bound(fitted, search, solution) & ~local.unidentified,
        redundant=~features.weights.used & np.array(is_chosen),
        details=details,
        notes=notes,
    )
    if estimate.j_test.reason:
        return estimate
    return replace(estimate, j_test=j_test(solution, local.gap, len(runs), estimate.j_test.df))


def _at_bound(fitted: Fitted, search: Search, solution: Solution) -> np.ndarray:
    """Mark the reported parameters that cannot move a fiftieth of their error in some direction."""
    region, point = search.region, solution.point
    errors = euclidean(solution.axes)
    moves = np.diag(np.where(region.discrete, 0.0, errors / 50))
    here, at_bound = fitted.natural(point[None])[0], np.zeros(len(fitted.labels), bool)
    scale = np.zeros(len(here))
    changes = []
    for move in moves:
        sides = np.array([point + move, point - move])
        allowed = region.allows(sides)
        change = np.abs(fitted.natural(sides[allowed][:1]) - here).sum(axis=0)
        scale = np.maximum(scale, change)
        changes += [] if allowed.all() else [change]
    for change in changes:
        at_bound |= change > 0.5 * scale
    return at_bound
