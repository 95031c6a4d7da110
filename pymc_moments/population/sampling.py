"""Population ABC: rejection, importance sampling and sequential Monte Carlo."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_moments.common import RandomSeed, check_choice, check_count, progress_bar
from pymc_moments.population.adjustment import check_adjust
from pymc_moments.population.narrowing import check_keep
from pymc_moments.population.reports import report_epsilon
from pymc_moments.population.results import Population
from pymc_moments.population.run import Run, Stage, abc_problem
from pymc_moments.simulation.store import StorePath

METHODS = ("smc", "importance", "rejection")


def sample_abc(
    draws: int = 1000,
    *,
    method: str = "smc",
    n_simulations: int | None = None,
    adjust: str | None = None,
    keep: float | None = None,
    proposal: Any = None,
    executor: Any = None,
    store: StorePath | None = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Sample a model with `ABC` likelihoods, by a population of weighted particles.

    Parameters
    ----------
    draws : int
        The number of equally weighted draws. Without `n_simulations`, the run goes on until the
        particles are worth as many.
    method : {"smc", "importance", "rejection"}
        ``"smc"`` adapts epsilon, the scales and its proposal over several rounds. ``"importance"``
        weights draws from the prior or from `proposal` by the kernel. ``"rejection"`` accepts
        draws from the prior with the kernel's probability.
    n_simulations : int, optional
        A hard cap on simulations, all of which are used. An automatic epsilon then falls as far as
        this budget allows.
    adjust : {"linear", "ridge"}, optional
        Regress the parameters on the statistics, and remove the effect of each particle's gap to
        the observed ones. It acts on the unconstrained scale, and on each mode by itself.
    keep : float, optional
        For rejection and importance sampling: ignore the model's epsilon, and keep this nearest
        share of the simulations.
    proposal : Estimate, DataTree or dict of draws, optional
        For importance sampling: where to look. It is widened and given heavy tails.
    executor : "processes", int, Executor or dask.distributed.Client, optional
        Where simulations run: on all local cores, in that many processes, or on an executor of
        your own. By default, in this process. The draws are the same everywhere.
    store : path, optional
        A folder that keeps simulations as they finish. The same call then resumes a stopped run,
        and `ReferenceTable.from_store` reads them.
    model : pm.Model, optional
        By default, the model in context.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    DataTree
        ``posterior`` holds the draws, and ``sample_stats`` their distances and statistics.
        ``particles`` holds the particles with their ``log_weight``, and ``annealing`` the history
        of epsilon. ``attrs`` has ``weighted_ess``, ``pareto_k``, ``n_simulations``,
        ``n_failed_simulations``, ``log_evidence`` and ``log_evidence_se``. After Ctrl-C, it holds
        the last whole round, and ``attrs["interrupted"]`` is 1.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0)
    ...     idata = pmm.sample_abc(adjust="linear", random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["mu"].std()), 1)
    0.2
    """
    draws = check_count("draws", draws)
    check_choice("method", method, METHODS)
    check_keep(keep)
    if n_simulations is not None:
        n_simulations = check_count("n_simulations", n_simulations)
    if keep is not None and method == "smc":
        raise ValueError(
            "keep needs method='rejection' or 'importance'; SMC adapts epsilon itself."
        )
    if proposal is not None and method != "importance":
        raise ValueError(f"proposal needs method='importance', got method={method!r}.")
    problem = abc_problem(pm.modelcontext(model), executor, store)
    check_adjust(adjust, sum(len(lik.simulation.names) for lik in problem.likelihoods))
    history: list[Stage] = []
    with problem.running(random_seed) as rng:
        run = Run(problem, draws, n_simulations, rng)
        if method == "smc":
            stages = run.sequential(adjusted=adjust is not None)
        else:
            stages = run.direct(method == "rejection", keep, proposal)
        population, interrupted = _follow(run, stages, history, method, progressbar)
    if keep is None and not interrupted:
        population = population.below_ties()
        report_epsilon(population, problem.space.names, adjust is not None)
    attrs = {
        "method": method,
        "n_simulations": problem.n_simulations,
        "n_failed_simulations": problem.n_failed,
        "interrupted": int(interrupted),
    }
    tree = population.to_datatree(draws, adjust, rng, attrs)
    tree["annealing"] = _annealing(history, [lik.name for lik in problem.likelihoods])
    return tree


def _follow(
    run: Run, stages: Iterator[Stage], history: list[Stage], method: str, progressbar: bool
) -> tuple[Population, bool]:
    """Run and record the stages. Return the particles, and whether Ctrl-C ended the run."""
    try:
        with progress_bar(progressbar) as bar:
            task = bar.add_task(f"ABC ({method})", total=1, status="")
            for stage in stages:
                history.append(stage)
                epsilons, size, spent = stage
                bar.update(
                    task,
                    completed=spent / run.budget if run.budget else size / run.draws,
                    status=f"epsilon {epsilons[0]:.3g}, ESS {size:,.0f}, {spent:,} simulations",
                )
            bar.update(task, completed=1)
    except KeyboardInterrupt:
        if not history or (population := run.interrupted()) is None:
            raise
        return population, True
    return run.finish(), False


def _annealing(history: list[Stage], names: list[str]) -> xr.Dataset:
    epsilons, sizes, spent = map(np.array, zip(*history, strict=True))
    path = xr.Dataset(
        {
            "epsilon": (("round", "likelihood"), epsilons),
            "weighted_ess": ("round", sizes),
            "total_simulations": ("round", spent),
        },
        coords={"round": np.arange(len(history)), "likelihood": names},
    )
    return path.squeeze("likelihood", drop=True) if len(names) == 1 else path
