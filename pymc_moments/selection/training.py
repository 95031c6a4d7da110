"""The simulations that statistics are chosen and learned from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import check_count
from pymc_moments.model import graph
from pymc_moments.model.problem import Problem
from pymc_moments.population.importance import proposal_from
from pymc_moments.population.table import ReferenceTable
from pymc_moments.population.tabulation import reference_table
from pymc_moments.selection.derived import Derived
from pymc_moments.simulation.layout import Layout, scalar_columns
from pymc_moments.simulation.streams import new_key

FEWEST_ROWS = 500
# With `near`, this share still comes from the prior, so that distant data do not look close.
PRIOR_SHARE = 0.2


@dataclass(frozen=True)
class Training:
    """Simulations that succeeded, with a column for each scalar, and the summary behind them."""

    parameters: pd.DataFrame
    statistics: pd.DataFrame
    summary: Callable[..., Any] | None
    layout: Layout

    def derive(self, formula: Callable[[np.ndarray], np.ndarray], names: Sequence[str]) -> Derived:
        """Return the summary of data that applies `formula` to these statistics."""
        return Derived(self.summary, self.layout, formula, names)


def training_set(
    table: ReferenceTable | None,
    model: pm.Model | None,
    var_names: Sequence[str] | str | None,
    n_simulations: int,
    near: Any,
    rng: np.random.Generator,
    check_size: Callable[[int, int], None],
    executor: Any,
    progressbar: bool,
) -> Training:
    """Read a table, or simulate from a model. `check_size` may refuse (rows, statistics)."""
    if table is None:
        count = check_count("n_simulations", n_simulations, FEWEST_ROWS)
        model = pm.modelcontext(model)
        for likelihood in graph.require_simulator_likelihoods(model):
            check_size(count, len(graph.bind(model, likelihood).simulation.names))
        from_prior = count if near is None else round(PRIOR_SHARE * count)
        table = reference_table(
            from_prior, model=model, executor=executor, random_seed=rng, progressbar=progressbar
        )
        if near is not None:
            table = _with_rows_near(table, near, count - from_prior, executor, rng)
    elif not isinstance(table, ReferenceTable):
        raise TypeError(
            f"table must be a ReferenceTable, got {type(table).__name__}. Pass a model as model=, "
            "and your own simulations as pmm.ReferenceTable(parameters, statistics)."
        )
    elif near is not None or model is not None:
        raise ValueError("model and near say what to simulate, so give them or a table, not both.")

    names = tuple(table.statistics)
    summary, layout = None, Layout(None, ((len(names),),), names)
    chosen, problem = list(table.parameters), table.problem
    if [lik.simulation.names for lik in problem.likelihoods] == [names]:
        simulation = problem.likelihoods[0].simulation
        summary, layout = simulation.functions.summary, simulation.layout
        chosen = graph.simulator_inputs(problem.model)
    if var_names is not None:
        chosen = [var_names] if isinstance(var_names, str) else list(var_names)
    if not chosen or not set(chosen) <= set(table.parameters):
        raise ValueError(f"var_names={chosen} must be among {list(table.parameters)}.")

    parameters = scalar_columns({name: table.parameters[name] for name in chosen})
    usable = np.isfinite(np.c_[table.statistics, parameters, table.log_weight]).all(axis=1)
    if usable.sum() < FEWEST_ROWS:
        raise ValueError(
            f"Only {usable.sum()} of {len(table)} simulations have finite statistics, and at least "
            f"{FEWEST_ROWS} must. Run more, or remove the statistics that fail."
        )
    check_size(int(usable.sum()), len(names))
    parameters = parameters.loc[usable, np.ptp(parameters[usable].to_numpy(), axis=0) > 0]
    if parameters.empty:
        raise ValueError(f"The parameters {chosen} never vary. Draw them from a prior.")
    return Training(parameters, table.statistics[usable], summary, layout)


def _with_rows_near(
    table: ReferenceTable, near: Any, count: int, executor: Any, rng: np.random.Generator
) -> ReferenceTable:
    problem = Problem(table.problem.model, executor=executor)
    mixture, group = proposal_from(problem, near, rng)
    points = group.complete(mixture.draw(4 * count, rng))
    points = points[problem.log_density(points) > -np.inf][:count]
    with problem.running(rng):
        found = problem.statistics(problem.likelihoods[0], points, new_key(rng))[:, 0]
    values = problem.values(points, deterministics=False)
    return ReferenceTable(
        {name: np.concatenate([old, values[name]]) for name, old in table.parameters.items()},
        pd.DataFrame(np.concatenate([table.statistics, found]), columns=table.statistics.columns),
        model=problem.model,
    )
