"""The simulated method of moments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from rich.progress import Progress

from pymc_moments.common import (
    RandomSeed,
    check_choice,
    check_count,
    check_fits,
    is_auto,
    list_names,
    progress_bar,
)
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.estimation.inference import LocalFit
from pymc_moments.estimation.smm.inference import at_bound, checked_fit, j_test, linearise
from pymc_moments.estimation.smm.replicates import replicated, resampled
from pymc_moments.estimation.smm.sources import BareSimulator, Fitted, SimulatedModel
from pymc_moments.numerics.smm.features import Targets
from pymc_moments.numerics.smm.region import rounded
from pymc_moments.numerics.smm.search import Effort, Search, Solution
from pymc_moments.numerics.smm.starts import best_descent, choose_starts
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
# Each mean, slope and covariance gets at least this many simulations for each replicate.
RUNS_PER_REPLICATE = 100
KEPT_MOVING = "the estimate kept moving. Raise max_iter, or use statistics that are nearer normal"
INTERRUPTED = "it was interrupted, so this is the best point so far, with rough errors"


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
    simulator: Callable[..., Any] | None = None,
    observed: Any = None,
    bounds: Any = None,
    catch: Catch = (),
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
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
        `replicates`, or else to block bootstrap resamples of the data's rows.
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
        values for the model's other free variables, and has a finite log density. After Ctrl-C it
        holds the best point so far, and `converged` is false.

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
    ...     fit = pmm.smm(random_seed=1, progressbar=False)
    >>> print(f"{fit.params['mu']:.1f} ± {fit.std_errors['mu']:.1f}")
    1.0 ± 0.2
    """
    check_choice("objective", objective, TITLES)
    n_starts, max_iter = check_count("n_starts", n_starts), check_count("max_iter", max_iter)
    count = None if is_auto(n_sim) else check_count("n_sim", n_sim)
    if objective != "kl" and replicates is not None:
        raise ValueError(f"replicates need objective='kl', not {objective!r}.")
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
    targets = _targets(fitted, objective, replicates, rng)
    coarse, fine = _efforts(targets, count, max_iter)
    keys = new_key(rng), new_key(rng), new_key(rng)
    # Far from the data, slopes overflow. Such points count as failures.
    with progress_bar(progressbar) as bar, np.errstate(over="ignore", invalid="ignore"):
        watch = _Watch(fitted, bar)
        search = Search(fitted.region, fitted.simulate, targets, keys, fine, watch)
        scout = replace(search, targets=Targets(targets.statistics), effort=coarse)
        try:
            starts = _starts(fitted, targets, n_starts, rng)
            solution, rivals = best_descent(scout, search, *starts)
            watch.best = solution
            local, n_runs = checked_fit(search, solution, fitted.natural)
            failure = None if solution.converged else KEPT_MOVING
        except KeyboardInterrupt:
            if watch.best is None:
                raise
            solution = replace(watch.best, point=rounded(watch.best.point, fitted.region.discrete))
            runs, rivals, failure = solution.features.sample, [], INTERRUPTED
            local, n_runs = linearise(solution, fitted.natural, runs, targets), len(runs)
        watch.show(total=1, completed=1)
    estimate = _labelled(fitted, solution, rivals, local, objective, failure, fine.mean)
    if estimate.j_test.reason:
        return estimate
    return replace(estimate, j_test=j_test(solution, local.gap, n_runs, estimate.j_test.df))


class _Watch:
    """Shows how a search goes, and keeps its best point in case of Ctrl-C."""

    def __init__(self, fitted: Fitted, bar: Progress) -> None:
        self.best: Solution | None = None
        self._sources, self._bar = fitted.sources, bar
        self._task = bar.add_task("Simulated moments", total=None, status="")

    def __call__(self, solution: Solution) -> None:
        if self.best is None or solution.features.deviance < self.best.features.deviance:
            self.best = solution
        self.show()

    def show(self, **fields: Any) -> None:
        """Update the count of simulations."""
        spent = sum(source.simulation.n_simulations for source in self._sources)
        self._bar.update(self._task, status=f"{spent:,} simulations", **fields)


def _targets(fitted: Fitted, objective: str, replicates: Any, rng: np.random.Generator) -> Targets:
    observed = np.concatenate([source.simulation.observed for source in fitted.sources])
    most = MOST_STATISTICS if objective == "moments" else MOST_STATISTICS_WITH_COVARIANCE
    if len(observed) > most:
        raise ValueError(
            f"There are {len(observed)} statistics, and objective={objective!r} handles at most "
            f"{most}. Pass a summary that returns fewer."
        )
    if objective != "kl":
        return Targets(observed[None], with_products=objective == "synthetic")
    if replicates is None:
        resamples = [resampled(source, rng) for source in fitted.sources]
        return Targets(np.concatenate(resamples, axis=1), with_products=True)
    statistics = replicated(fitted.sources, replicates)
    return Targets(statistics, len(statistics), with_products=True)


def _efforts(targets: Targets, n_sim: int | None, max_iter: int) -> tuple[Effort, Effort]:
    """Return the simulation counts for exploring and for the final fit."""
    size, least = len(targets.mean), RUNS_PER_REPLICATE * targets.n_data_sets
    slope = max(500, least, min(5 * size**2, 5000) if targets.with_products else 10 * size)
    fine = Effort(n_sim or slope, slope, max(2000, least, 20 * size), max_iter)
    remedy = "Lower n_sim, or join replicates into fewer, larger data sets."
    check_fits(max(fine.mean, fine.covariance) * size, "The simulations at one point", remedy)
    return Effort(50, 50, max(150, 4 * size), min(max_iter, 20)), fine


def _starts(
    fitted: Fitted, targets: Targets, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the user's start followed by chosen ones, and the spread of the points near them."""

    def simulate_once(points: np.ndarray) -> np.ndarray:
        return fitted.simulate(points, new_key(rng), 1)

    starts, spread = choose_starts(fitted.region, simulate_once, targets.mean, count, rng)
    points = np.vstack([starts, fitted.region.candidates[:30]])
    first = simulate_once(points)
    if np.isfinite(first).any() and np.array_equal(first, simulate_once(points), equal_nan=True):
        raise ValueError(
            "The simulated statistics have no noise, so they cannot be weighted and the estimates "
            "would have no errors. Add observation noise, drawn from rng, to the simulator."
        )
    return np.vstack([fitted.start, starts]), spread


def _labelled(
    fitted: Fitted,
    solution: Solution,
    rivals: list[Solution],
    local: LocalFit,
    objective: str,
    failure: str | None,
    n_sim: int,
) -> Estimate:
    """Name the parameters and statistics, and say what limits the fit."""
    features, point, labels = solution.features, solution.point, fitted.labels
    names = [
        f"{source.name}: {name}" if len(fitted.sources) > 1 else name
        for source in fitted.sources
        for name in source.simulation.names
    ]
    is_chosen = [source.is_chosen for source in fitted.sources for _ in source.simulation.names]
    notes = []
    if (missed := features.constant & (features.mean != local.observed)).any():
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
    details: dict[str, Any] = {"n_sim": n_sim}
    details["simulations"] = sum(simulation.n_simulations for simulation in simulations)
    if n_failed := sum(simulation.n_failed for simulation in simulations):
        details["failed simulations"] = n_failed
    if features.share < 1:
        details["failed or collapsed at the estimate"] = f"{1 - features.share:.1%}"
    return Estimate.from_fit(
        local,
        title=TITLES[objective],
        params=fitted.natural(point[None])[0],
        labels=labels,
        moment_names=names,
        initvals=fitted.initvals(point),
        failure=failure,
        j_reason=None if objective == "moments" else "it belongs to objective='moments'",
        at_bound=at_bound(fitted.region, solution, fitted.natural) & ~local.unidentified,
        redundant=~features.weights.used & np.array(is_chosen),
        details=details,
        notes=notes,
    )
