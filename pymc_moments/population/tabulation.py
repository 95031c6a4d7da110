"""Simulating a reference table from a model's prior."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import RandomSeed, check_count, check_fits, progress_bar, warn
from pymc_moments.model import graph
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin
from pymc_moments.population.importance import draw_prior
from pymc_moments.population.table import ReferenceTable
from pymc_moments.simulation.store import StorePath
from pymc_moments.simulation.streams import new_key

LARGEST_BATCH = 20_000


def reference_table(
    n_simulations: int = 100_000,
    *,
    executor: Any = None,
    store: StorePath | None = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> ReferenceTable:
    """Simulate from a model's prior, and keep every parameter and statistic.

    Parameters
    ----------
    n_simulations : int
        The number of rows. The table may hold at most 2²⁹ numbers (4 GB).
    executor, store : optional
        As for `sample_abc`. After Ctrl-C, the table holds the batches that had finished.
    model : pm.Model, optional
        A model with one simulator likelihood, of either kind. By default, the model in context.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    ReferenceTable

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0)
    ...     table = pmm.reference_table(50_000, random_seed=1, progressbar=False)
    >>> idata = table.sample(observed=[2.0], adjust="linear", random_seed=1)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    2.0
    """
    model = pm.modelcontext(model)
    n_simulations = check_count("n_simulations", n_simulations)
    graph.require_simulator_likelihoods(model)
    problem = Problem(model, executor=executor, store=store)
    if len(problem.likelihoods) != 1:
        raise ValueError(
            f"A table needs one simulator likelihood with free parameters, "
            f"got {len(problem.likelihoods)}."
        )
    (likelihood,) = problem.likelihoods
    names, observed = likelihood.simulation.names, likelihood.simulation.observed
    check_fits(
        n_simulations * (problem.space.size + len(names)),
        "The table",
        "Use fewer simulations or statistics, or pmm.sample_abc, which keeps only the hits.",
    )
    parts = []
    with problem.running(random_seed) as rng, progress_bar(progressbar) as bar:
        task = bar.add_task("Reference table", total=n_simulations, status="")
        try:
            for part in _prior_batches(problem, n_simulations, rng):
                parts.append(part)
                bar.update(task, completed=problem.n_simulations)
        except KeyboardInterrupt:
            if not parts:
                raise
            warn(f"The run was interrupted, so the table is short. {problem.how_to_resume}")
    points, statistics, origins = zip(*parts, strict=True)
    log_weight = np.concatenate([origin.log_prior for origin in origins])
    return ReferenceTable(
        problem.values(np.concatenate(points), deterministics=False),
        pd.DataFrame(np.concatenate(statistics), columns=names),
        observed=observed,
        log_weight=log_weight + np.log(len(log_weight) / sum(origin.n_drawn for origin in origins)),
        model=model,
    )


def _prior_batches(
    problem: Problem, n_simulations: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, Origin]]:
    """Yield points from the prior, with their statistics and their origin."""
    n_drawn = 0.0
    while (left := n_simulations - problem.n_simulations) > 0:
        count = min(LARGEST_BATCH, max(2 * problem.n_simulations, 1000))
        points, log_weight = draw_prior(problem, count, rng)
        rows = np.flatnonzero(log_weight > -np.inf)[:left]
        origin = Origin(count if len(rows) < left else rows[-1] + 1, log_weight[rows])
        n_drawn += origin.n_drawn
        if n_drawn > 10_000 * (problem.n_simulations + len(rows) + 10):
            raise RuntimeError(
                "Constraints rule out nearly all of the prior. Use pmm.sample_abc()."
            )
        found = problem.statistics(problem.likelihoods[0], points[rows], new_key(rng), 1, origin)
        yield points[rows], found[:, 0], origin
