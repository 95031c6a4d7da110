"""Simulation-based calibration: where true parameters rank among their posterior draws."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from pymc_moments.common import RandomSeed, check_count
from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import FALSE_ALARM, Check, worst_names
from pymc_moments.model.likelihoods import MOST_SCALE_ROWS, ABCSettings, Discrepancy
from pymc_moments.numerics.weights import normalise, resample
from pymc_moments.population.adjustment import check_adjust, moved_points
from pymc_moments.population.narrowing import check_keep
from pymc_moments.population.table import ReferenceTable
from pymc_moments.simulation.layout import scalar_columns

FEWEST_KEPT = 20
INTERVALS = (0.5, 0.9)


def calibration(
    source: Any,
    *,
    keep: float = 0.01,
    adjust: str | None = None,
    n_tests: int = 300,
    random_seed: RandomSeed = None,
) -> Check:
    """Test whether posteriors hold the true parameters as often as they claim.

    ArviZ's test of uniform ranks rejects a calibrated method about 1% of the time, over all
    parameters. The prior itself is calibrated, so use `identification` as well.

    Parameters
    ----------
    source : ReferenceTable or simuk.SBC
        In a table, rows stand in for the data one at a time, and rejection ABC runs on the others,
        with no new simulation. An ``SBC`` must have run, and tests ``pm.sample`` itself.
    keep, adjust
        For a table: as for `ReferenceTable.sample`.
    n_tests : int
        For a table: how many rows to test.
    random_seed : int or Generator, optional

    Returns
    -------
    Check
        Its data hold the ranks as ``pit``, each parameter's ``p_value``, and the ``coverage`` of
        its central intervals.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> mu, noise = np.random.default_rng(0).normal(size=(2, 5000))
    >>> table = pmm.ReferenceTable({"mu": mu}, {"x": mu + 0.1 * noise})
    >>> [pmm.checks.calibration(table, keep=keep, random_seed=1).passed for keep in (0.01, 0.3)]
    [True, False]
    """
    rng = np.random.default_rng(random_seed)
    if isinstance(source, ReferenceTable):
        check_adjust(adjust, source.statistics.shape[1])
        check_keep(keep)
        pit = _table_ranks(source, keep, adjust, check_count("n_tests", n_tests, 20), rng)
    elif isinstance(getattr(source, "simulations", None), xr.DataTree):
        pit = _simuk_ranks(source, rng)
    else:
        raise TypeError(
            "calibration needs a pmm.ReferenceTable, or a simuk.SBC after run_simulations(), got "
            f"{type(source).__name__}."
        )
    names, values = pit.columns, pit.to_numpy()
    p_values = np.atleast_1d(array_stats.uniformity_test(values.T)[0])
    flagged = p_values < FALSE_ALARM / len(names)
    coverage = np.array([(np.abs(values - 0.5) < level / 2).mean(axis=0) for level in INTERVALS])
    # Both are standard normal for uniform ranks.
    lean = (values.mean(axis=0) - 0.5) * np.sqrt(12 * len(values))
    outward = (np.abs(values - 0.5).mean(axis=0) - 0.25) * np.sqrt(48 * len(values))
    biased = np.abs(lean) > np.abs(outward)
    faults = {
        "too wide. Lower epsilon or keep, use adjust='linear', or use fewer statistics": (
            ~biased & (outward < 0)
        ),
        "too narrow. Raise n_sim or the draws, drop any adjustment, and check normality": (
            ~biased & (outward >= 0)
        ),
        "biased. Lower epsilon or keep, drop any adjustment, and check normality": biased,
    }
    problems = tuple(
        f"The posteriors of {worst_names(names, -p_values, flagged & kind)} are {fault}."
        for fault, kind in faults.items()
        if (flagged & kind).any()
    )
    data = xr.Dataset(
        {
            "pit": (("test", "parameter"), values),
            "p_value": ("parameter", p_values),
            "coverage": (("interval", "parameter"), coverage),
            "flagged": ("parameter", flagged),
        },
        {"parameter": list(names), "interval": list(INTERVALS)},
        {"level": FALSE_ALARM / len(names)},
    )
    worst = p_values.argmin()
    finding = (
        f"in {len(values)} tests, the 50% and 90% intervals of {names[worst]} held the truth "
        f"{coverage[0, worst]:.0%} and {coverage[1, worst]:.0%} of the time"
    )
    return Check("calibration", data, finding, problems, plots.calibration)


def _table_ranks(
    table: ReferenceTable, keep: float, adjust: str | None, n_tests: int, rng: np.random.Generator
) -> pd.DataFrame:
    usable = np.isfinite(np.c_[table.statistics, table.log_weight]).all(axis=1)
    statistics, log_weight = table.statistics.to_numpy()[usable], table.log_weight[usable]
    count = min(round(keep * len(table)), len(statistics) - 1)
    if count < FEWEST_KEPT or len(statistics) < n_tests:
        raise ValueError(
            f"keep={keep} leaves {max(count, 0)} of {len(statistics):,} usable rows, and "
            f"{n_tests} tests need at least {FEWEST_KEPT} each. Raise keep, or simulate more."
        )
    problem = table.problem
    points = problem.points(table.parameters, rng)[usable]
    varies = np.ptp(points, axis=0) > 0
    settings = ABCSettings("uniform", "auto", "euclidean", None, 1)
    measure = Discrepancy("table", tuple(table.statistics), np.median(statistics, axis=0), settings)
    rows = rng.permutation(len(points))[:MOST_SCALE_ROWS]
    measure.learn_scale(statistics[rows, None], points[rows][:, varies])

    pit, shuffled = [], rng.permutation(len(points))
    for row in shuffled[resample(log_weight[shuffled], n_tests, rng)]:
        measure.observed = statistics[row]
        distances = measure.scores(statistics[:, None])[:, 0]
        distances[row] = np.inf
        near = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
        draws, weights = points[near], normalise(log_weight[near])
        if adjust is not None:
            gaps = statistics[near] - statistics[row]
            draws = moved_points(problem, draws, log_weight[near], gaps, adjust, rng)
        # The truth is one more draw, and a random place within its own weight makes ranks smooth.
        own = weights @ weights
        below = (weights @ (draws < points[row]))[varies]
        pit.append((below + own * rng.random(len(below))) / (1 + own))
    return pd.DataFrame(pit, columns=np.array(problem.space.names)[varies])


def _simuk_ranks(sbc: Any, rng: np.random.Generator) -> pd.DataFrame:
    if not sbc.keep_fits:
        raise ValueError("Ranks need the number of draws behind them. Give SBC keep_fits=True.")
    (group,), n_draws = sbc.simulations.children.values(), sbc.posteriors[0].sizes["sample"]
    ranks = scalar_columns({str(name): var.values[0] for name, var in group.data_vars.items()})
    return (ranks + rng.random(ranks.shape)) / (n_draws + 1)
