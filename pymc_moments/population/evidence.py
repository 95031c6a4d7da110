"""Comparing models by their ABC evidence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from rich.progress import Progress
from scipy.special import softmax
from scipy.stats import chisquare

from pymc_moments.common import RandomSeed, check_count, progress_bar, warn
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.weights import resample
from pymc_moments.population.groups import whole_group
from pymc_moments.population.importance import draw_prior
from pymc_moments.population.pilot import ABC_BUDGET
from pymc_moments.population.results import log_evidence
from pymc_moments.population.run import Run, abc_problem
from pymc_moments.population.smc import Annealer
from pymc_moments.simulation.workers import sharing_workers

SCALE_DRAWS = 10_000
# A model that fits far worse than the best would take any number of simulations to measure well.
MOST_SIMULATIONS_A_DRAW = 1000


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
    and an automatic epsilon is the smallest that any model would then get.

    The result concerns the statistics, and not the data. Statistics that are sufficient within each
    model can still fail to tell the models apart.

    Parameters
    ----------
    models : dict of pm.Model
        Each has one `ABC` likelihood, with the same observed statistics and options.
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
    problems = {name: abc_problem(model, executor) for name, model in models.items()}
    likelihoods = _comparable(problems)
    _share_settings(list(problems.values()), likelihoods, rng)

    with progress_bar(progressbar) as bar:
        rows = {
            name: _evidence(name, problem, draws, bar, rng) for name, problem in problems.items()
        }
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
    return table.sort_values("log_evidence", ascending=False)


def _evidence(
    name: str, problem: Problem, draws: int, bar: Progress, rng: np.random.Generator
) -> tuple[float, float, int]:
    """Return a model's log evidence, its error, and the simulations that it has taken."""
    task, run = bar.add_task(str(name), total=draws, status=""), Run(problem, draws, None, rng)
    # Fresh particles from a finished proposal give an unbiased evidence.
    for stage in run.sequential(pooled=False):
        status = f"{problem.n_simulations:,} simulations"
        bar.update(task, completed=stage.weighted_ess, status=status)
        if run.collector.n_drawn >= max(MOST_SIMULATIONS_A_DRAW * draws, ABC_BUDGET):
            break
    population = run.collector.population
    return *log_evidence(population.log_weights, population.n_drawn), problem.n_simulations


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


def _share_settings(
    problems: list[Problem], likelihoods: list[ABCLikelihood], rng: np.random.Generator
) -> None:
    """Settle automatic scales and epsilon, alike for all models."""
    first, pairs = likelihoods[0], list(zip(problems, likelihoods, strict=True))
    automatic, learns, whitens = first.width is None, first.learns_scale, first.whitens
    samples = [_plausible_points(problem, automatic and learns, rng) for problem in problems]
    if learns:
        simulated = [
            problem.outcomes(likelihood, points, rng)[:, :1]
            for (problem, likelihood), points in zip(pairs, samples, strict=True)
        ]
        shared = _shared_scale(likelihoods, simulated) if automatic and not whitens else None
        for likelihood in likelihoods:
            if shared is None:
                likelihood.learn_scale(np.concatenate(simulated))
            else:
                likelihood.scale = shared
            likelihood.learns_scale = False
    if automatic:
        for problem, likelihood in pairs:
            likelihood.width = None
            _annealed(problem, rng)
        smallest = min(np.inf if lik.width is None else lik.width for lik in likelihoods)
        for likelihood in likelihoods:
            likelihood.width = smallest


def _annealed(problem: Problem, rng: np.random.Generator) -> Annealer:
    annealer = Annealer(whole_group(problem, rng), rng, ABC_BUDGET)
    list(annealer.run())
    return annealer


def _plausible_points(problem: Problem, fitted: bool, rng: np.random.Generator) -> np.ndarray:
    """Draw from the prior, which must be proper, or from a pilot run's posterior."""
    points, log_weights = draw_prior(problem, SCALE_DRAWS, rng)
    if not fitted:
        return points[log_weights > -np.inf]
    annealer = _annealed(problem, rng)
    return annealer.particles.points[resample(annealer.log_weights(), SCALE_DRAWS, rng)]


def _shared_scale(likelihoods: list[ABCLikelihood], simulated: list[np.ndarray]) -> np.ndarray:
    """Give each statistic the tightest scale that any model's pilot run found.

    Those that say nothing within a model stay light only if all models match them equally often.
    """
    in_full = np.min([lik.scale * lik.weights for lik in likelihoods], axis=0)
    idle = np.max([lik.weights for lik in likelihoods], axis=0) < 0.5
    gaps = [(outcomes[:, 0] - likelihoods[0].observed) / in_full for outcomes in simulated]
    gaps = [rows[~np.isnan(rows[:, 0])] for rows in gaps]
    subsets = [np.flatnonzero(idle), *np.flatnonzero(idle)[:, None]] if idle.any() else []
    for columns in subsets:
        if _unevenness([euclidean(rows[:, columns]) for rows in gaps]) < 0.05 / len(subsets):
            return in_full
    return np.where(idle, np.min([lik.scale for lik in likelihoods], axis=0), in_full)


def _unevenness(distances: list[np.ndarray]) -> float:
    """Return a p-value for all models having the same share of the smallest distances."""
    sizes, p_values = np.array([len(own) for own in distances]), [1.0]
    for radius in np.quantile(np.concatenate(distances), [0.01, 0.1]):
        near = np.array([(own <= radius).sum() for own in distances])
        if len(near) > 1 and sizes.all():
            p_values.append(chisquare(near, near.sum() * sizes / sizes.sum()).pvalue)
    return min(p_values)
