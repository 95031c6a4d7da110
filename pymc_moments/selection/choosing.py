"""Ranking statistics by their information, and pruning them."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import RandomSeed, check_fits, warn
from pymc_moments.population.table import ReferenceTable
from pymc_moments.selection import plots
from pymc_moments.selection.information import N_FUNCTIONS, Information
from pymc_moments.selection.training import training_set
from pymc_moments.summaries import Summary

MOST_STATISTICS = 500
ROWS_PER_FUNCTION = 4
# The chance of calling any useless statistic informative.
FALSE_ALARM = 0.01


@dataclass(frozen=True, repr=False, eq=False)
class Selection:
    """Statistics ranked by their information, and a summary of those worth keeping.

    Information is in bits: one bit halves a posterior's standard deviation.

    Attributes
    ----------
    summary : Summary
        The kept statistics, to pass as ``summary=``.
    information : DataFrame
        What each statistic (rows) says about each parameter when used alone.
    ranking : DataFrame
        ``role`` is ``"kept"``, ``"redundant"`` (informative, but adding little to those) or
        ``"useless"``. ``bits_lost`` is the cost of dropping a kept statistic, and ``resembles``
        names the kept one that is closest to a redundant one.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> mu, noise = np.random.default_rng(0).normal(size=(2, 2000))
    >>> table = pmm.ReferenceTable({"mu": mu}, {"junk": noise, "mean": mu + noise[::-1]})
    >>> pmm.select_statistics(table).kept
    ['mean']
    """

    summary: Summary
    information: pd.DataFrame
    ranking: pd.DataFrame

    @property
    def kept(self) -> list[str]:
        """The names of the kept statistics, in the order of `summary`."""
        return list(self.summary.names or ())

    def plot(self) -> Any:
        """Draw each statistic's information about each parameter. Return a ``PlotCollection``."""
        return plots.information(self.information, self.ranking["role"])

    def __repr__(self) -> str:
        table = pd.concat([self.information, self.ranking], axis=1)
        text = table.to_string(float_format="{:.2f}".format, na_rep="", max_rows=60)
        return f"Kept {len(self.kept)} of {len(table)} statistics. Information in bits:\n{text}"


def select_statistics(
    table: ReferenceTable | None = None,
    *,
    var_names: Sequence[str] | str | None = None,
    tolerance: float = 0.05,
    n_simulations: int = 20_000,
    near: Any = None,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Selection:
    """Rank a summary's statistics, and keep the few that hold nearly all of their information.

    Parameters
    ----------
    table : ReferenceTable, optional
        Simulations to use; by default new ones from the model. Rows count equally, whatever their
        weights. If the table has no model, the pruned summary takes its rows of statistics as data.
    var_names : sequence of str, optional
        The parameters that matter; by default all that feed the simulator.
    tolerance : float
        The share by which pruning may widen the posterior, summed over the parameters.
    n_simulations : int
    near : DataTree, Estimate or dict of draws, optional
        A rough fit. Most simulations are then made around it, and the rest across the prior.
    executor : optional
        As for `sample_abc`.
    model : pm.Model, optional
        A model with one simulator likelihood, whose summary gives up to 500 candidates. By
        default, the model in context.
    random_seed : int or Generator, optional
    progressbar : bool

    Returns
    -------
    Selection

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu):
    ...     return rng.normal(mu, 1, 25)
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", simulate, mu, summary=pmm.summaries.moments(), observed=np.arange(25))
    ...     selection = pmm.select_statistics(n_simulations=2000, random_seed=1, progressbar=False)
    >>> selection.kept
    ['mean']
    """
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be a share from 0 to below 1, got {tolerance!r}.")
    rng = np.random.default_rng(random_seed)
    training = training_set(
        table, model, var_names, n_simulations, near, rng, _check_size, executor, progressbar
    )
    statistics, names = training.statistics, training.statistics.columns
    found = Information(training.parameters.to_numpy(), statistics.to_numpy())
    alone, p_values = found.alone()
    informative = p_values < FALSE_ALARM / p_values.size
    order, totals = found.order()
    if totals.max() <= 0 or not (informative.any() or totals.max() > np.log1p(tolerance)):
        raise ValueError(
            f"None of the {len(names)} statistics shows any information about "
            f"{list(training.parameters)}. Try other statistics, or more simulations."
        )
    if len(unseen := training.parameters.columns[~informative.any(axis=0)]):
        warn(f"No statistic on its own says anything about {list(unseen)}. Add some that do.")
    needed = totals.max() - min(np.log1p(tolerance), totals.max() / 2)
    kept, losses = found.pruned(order[: np.argmax(totals >= needed)], needed)

    ranking = pd.DataFrame({"role": np.where(informative.any(axis=1), "redundant", "useless")})
    ranking.loc[kept, "role"] = "kept"
    ranking["bits_lost"] = pd.Series(losses / np.log(2), kept)
    ranking["resembles"] = _closest(statistics, kept, ranking.index[ranking["role"] == "redundant"])
    # Kept statistics come first, and useless ones last.
    rows = np.lexsort([-alone.sum(axis=1), ranking["role"].to_numpy(str)])
    information = pd.DataFrame(alone / np.log(2), names, training.parameters.columns)
    kept = sorted(kept)
    summary = training.derive(functools.partial(np.take, indices=kept, axis=1), list(names[kept]))
    return Selection(summary, information.iloc[rows], ranking.set_axis(names).iloc[rows])


def _check_size(n_rows: int, n_statistics: int) -> None:
    if n_statistics > MOST_STATISTICS:
        raise ValueError(
            f"Selection takes at most {MOST_STATISTICS} statistics, got {n_statistics}. Use "
            "pmm.learn_summary for more."
        )
    check_fits(2 * N_FUNCTIONS * n_rows * n_statistics, "Ranking", "Use fewer simulations.")
    if n_rows < (fewest := ROWS_PER_FUNCTION * N_FUNCTIONS * n_statistics):
        raise ValueError(
            f"Ranking {n_statistics} statistics takes at least {fewest:,} simulations that "
            f"succeed, got {n_rows:,}. Run more."
        )


def _closest(statistics: pd.DataFrame, kept: list[int], others: pd.Index) -> pd.Series:
    ranks = statistics.iloc[:: max(1, len(statistics) // 5000)].rank().to_numpy()
    ranks = ranks - ranks.mean(axis=0)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1)
    closest = np.abs(ranks[:, others].T @ ranks[:, kept]).argmax(axis=1)
    return pd.Series(statistics.columns[kept][closest], others)
