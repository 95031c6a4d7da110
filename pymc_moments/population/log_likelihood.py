"""Evaluating simulator likelihoods at given parameter values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import ancestors

from pymc_moments.common import RandomSeed, check_count, check_fits
from pymc_moments.model import graph
from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.model.problem import Problem
from pymc_moments.population.pilot import run_pilots
from pymc_moments.simulation.streams import new_key
from pymc_moments.simulation.workers import sharing_workers


@sharing_workers
def log_likelihood(
    point: Mapping[str, Any],
    *,
    n_repeats: int = 1,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
) -> np.ndarray:
    """Estimate the simulator log-likelihood afresh at given parameter values.

    Automatic settings are those that ``pm.sample`` would use, and cost the same pilot run.

    Parameters
    ----------
    point : dict
        A value for each variable that feeds a simulator, by name, on its natural scale. PyMC's
        transformed names, as in ``model.initial_point()``, work too.
    n_repeats : int
        How many independent estimates to make.
    executor : optional
        As for `sample_abc`.
    model : pm.Model, optional
        By default, the model in context.
    random_seed : int or Generator, optional

    Returns
    -------
    ndarray of shape (n_repeats,)
        The estimates, summed over the model's simulator likelihoods. For ABC each is the log of
        the mean kernel value, so a miss under a hard kernel gives minus infinity.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu):
    ...     return rng.normal(mu)
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.SyntheticLikelihood("y", simulate, mu, observed=0.0, n_sim=500)
    ...     estimates = pmm.log_likelihood({"mu": 0.0}, n_repeats=20, random_seed=1)
    >>> round(float(estimates.mean()), 1)
    -0.9
    """
    model = pm.modelcontext(model)
    n_repeats = check_count("n_repeats", n_repeats)
    check_fits(n_repeats, "The result", "Use a smaller n_repeats.")
    variables = graph.require_simulator_likelihoods(model)
    arguments = [_arguments(model, variable, point) for variable in variables]
    rng = np.random.default_rng(random_seed)
    total = np.zeros(n_repeats)
    for likelihood, params in zip(_settled(model, variables, executor), arguments, strict=True):
        assert likelihood.width is not None
        batch = max(1, 2**20 // (likelihood.n_sim * len(likelihood.simulation.names)))
        for part in np.split(total, range(batch, n_repeats, batch)):
            rows = [np.broadcast_to(param, (len(part), *param.shape)) for param in params]
            statistics = likelihood.simulation.run(rows, len(part), new_key(rng), likelihood.n_sim)
            scores = likelihood.scores(likelihood.outcomes(statistics))
            part += likelihood.log_value(scores, likelihood.width)
    return total


def _settled(model: pm.Model, variables: list[Any], executor: Any) -> list[Likelihood]:
    likelihoods = [graph.bind(model, variable, executor) for variable in variables]
    if all(likelihood.settled for likelihood in likelihoods):
        return likelihoods
    problem = Problem(model, graph.claimed_by(model, variables), executor)
    run_pilots(problem, seed=0, budget=None)
    piloted = {likelihood.name: likelihood for likelihood in problem.likelihoods}
    return [piloted.get(likelihood.name, likelihood) for likelihood in likelihoods]


def _arguments(model: pm.Model, variable: Any, point: Mapping[str, Any]) -> list[np.ndarray]:
    """Evaluate a simulator's arguments at the point."""
    params = graph.parameters_of(variable)
    used = set(ancestors(params, blockers=model.basic_RVs))
    given = {
        rv: graph.evaluate([model.rvs_to_values[rv]])[0] for rv in model.observed_RVs if rv in used
    }
    transformed = {var: point[var.name] for var in model.value_vars if var.name in point}
    for rv in (rv for rv in model.free_RVs if rv in used):
        if rv.name in point:
            given[rv] = np.asarray(point[rv.name])
        elif model.rvs_to_values[rv] in transformed:
            (given[rv],) = graph.evaluate(model.replace_rvs_by_values([rv]), transformed)
        else:
            raise ValueError(f"point has {list(point)}, but also needs a value for {rv.name!r}.")
        if not np.array_equal(given[rv], given[rv].astype(rv.dtype)) and "int" in rv.dtype:
            raise ValueError(f"{rv.name!r} takes whole numbers, got {given[rv]}.")
    return graph.evaluate(params, given)
