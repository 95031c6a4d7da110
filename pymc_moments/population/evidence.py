"""Comparing models by their ABC evidence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from rich.progress import Progress
from scipy.special import softmax

from pymc_moments.common import RandomSeed, check_count, progress_bar, warn
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.population.pilot import ABC_BUDGET
from pymc_moments.population.reports import report_epsilon
from pymc_moments.population.results import Population
from pymc_moments.population.run import Run, abc_problem
from pymc_moments.population.sharing import share_settings
from pymc_moments.simulation.workers import sharing_workers

# A model that fits far worse than the best would take any number of simulations to measure well.
MOST_SIMULATIONS_A_DRAW = 1000
LEAST_REPORTED_PROBABILITY = 0.05


@sharing_workers
def compare_abc(
    models: Mapping[str, pm.Model],
    *,
    draws: int = 2000,
    executor: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Compare models of the same statistics by their ABC evidence.

    The evidence is the prior predictive mean of the kernel. It is comparable only under one
    distance and one epsilon, so each statistic gets the tightest automatic scale of any model,
    and an automatic epsilon is the smallest that any model can then reach.

    The result concerns the statistics, and not the data. Statistics that are sufficient within each
    model can still fail to tell the models apart.

    Parameters
    ----------
    models : dict of pm.Model
        Each has one `ABC` likelihood, with the same observed statistics and options. A null model
        needs no free variable.
    draws : int
        The effective sample size for each model. The log evidence has an error near 1 / √draws,
        or more for a model that fits too badly to get there.
    executor : optional
        As for `sample_abc`.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    DataFrame
        One row for each model, best first: ``log_evidence``, its ``probability`` under equal prior
        odds, their Monte Carlo errors, ``epsilon`` and ``n_simulations``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def build(prior_sd):
    ...     with pm.Model() as model:
    ...         mu = pm.Normal("mu", 0, prior_sd)
    ...         pmm.ABC("y", lambda rng, mu: rng.normal(mu), mu, observed=0.5, epsilon=0.2)
    ...     return model
    >>> models = {"vague": build(30), "modest": build(1)}
    >>> list(pmm.compare_abc(models, random_seed=1, progressbar=False).index)
    ['modest', 'vague']
    """
    if (
        not isinstance(models, Mapping)
        or not all(isinstance(m, pm.Model) for m in models.values())
        or not models
    ):
        raise TypeError(f"models must be a dict of names and PyMC models, got {models!r:.200}.")
    draws = check_count("draws", draws)
    rng = np.random.default_rng(random_seed)
    problems = {name: _problem(model, executor) for name, model in models.items()}
    likelihoods = _comparable(problems)
    share_settings(list(problems.values()), likelihoods, rng)

    with progress_bar(progressbar) as bar:
        fits = {name: _fit(name, problem, draws, bar, rng) for name, problem in problems.items()}
    rows = {name: (*fit.log_evidence(), fit.problem.n_simulations) for name, fit in fits.items()}
    table = pd.DataFrame.from_dict(
        rows, orient="index", columns=["log_evidence", "log_evidence_se", "n_simulations"]
    )
    if missed := list(table.index[table["log_evidence"] == -np.inf]):
        message = f"No simulation of {missed} came within epsilon {likelihoods[0].width:.3g}"
        if len(missed) == len(table):
            raise RuntimeError(f"{message}. Raise epsilon, or use epsilon='auto'.")
        warn(f"{message}, so the evidence is too small to measure.")
    probability = softmax(table["log_evidence"].to_numpy())
    slopes = np.diag(probability) - np.outer(probability, probability)
    errors = np.nan_to_num(table["log_evidence_se"].to_numpy(), posinf=0)
    table.insert(2, "probability", probability)
    table.insert(3, "probability_se", np.sqrt(slopes**2 @ errors**2))
    table.insert(4, "epsilon", likelihoods[0].width)
    for (name, fit), chance in zip(fits.items(), probability, strict=True):
        if chance >= LEAST_REPORTED_PROBABILITY:
            report_epsilon(fit, fit.problem.space.names, adjusted=False, compared=name)
    return table.sort_values("log_evidence", ascending=False)


def _problem(model: pm.Model, executor: Any) -> Problem:
    """Read a model. A point null gets a variable to sample, which leaves its evidence alone."""
    if not model.free_RVs:
        with (model := model.copy()):
            pm.Normal("_unused")
    return abc_problem(model, executor, keeps_fixed=True)


def _fit(
    name: str, problem: Problem, draws: int, bar: Progress, rng: np.random.Generator
) -> Population:
    """Sample one model at the shared epsilon."""
    task, run = bar.add_task(str(name), total=draws, status=""), Run(problem, draws, None, rng)
    # Fresh particles from a finished proposal give an unbiased evidence.
    for stage in run.sequential(pooled=False):
        status = f"{problem.n_simulations:,} simulations"
        bar.update(task, completed=stage.weighted_ess, status=status)
        if run.collector.n_drawn >= max(MOST_SIMULATIONS_A_DRAW * draws, ABC_BUDGET):
            break
    return run.collector.population


def _comparable(problems: Mapping[str, Problem]) -> list[ABCLikelihood]:
    """Return each model's likelihood, having checked that all measure the same thing."""
    found: list[ABCLikelihood] = []
    for name, problem in problems.items():
        if len(problem.likelihoods) != 1:
            raise ValueError(
                f"{name!r} has several ABC likelihoods. Join them into one to compare."
            )
        (likelihood,) = problem.likelihoods
        assert isinstance(likelihood, ABCLikelihood)
        found.append(likelihood)
        first = found[0]
        pairs = {
            option: (getattr(first.settings, option), getattr(likelihood.settings, option))
            for option in ("kernel", "epsilon", "distance", "scale")
        } | {"observed statistics": (first.observed, likelihood.observed)}
        for what, (one, other) in pairs.items():
            if not np.array_equal(one, other):
                raise ValueError(
                    f"{name!r} has the {what} {other}, but the first model has {one}. Evidence is "
                    "comparable only with the same statistics, distance, scale, kernel and epsilon."
                )
    return found
