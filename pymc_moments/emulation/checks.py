"""Comparing an emulator with fresh simulations near its posterior."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, softmax

from pymc_moments.common import warn
from pymc_moments.emulation.learning import LearnedDensity
from pymc_moments.emulation.rounds import Posterior, Simulations

NOMINAL_COVERAGE = 0.9
# A fault is reported when it is this large, and also beyond `SIGNIFICANCE` standard errors.
MOST_ERROR_SHARE = 0.25
MOST_SPREAD_RATIO = 1.4
LEAST_COVERAGE = 0.8
SIGNIFICANCE = 3.5
MOST_RIVALS = 100
LEAST_P_VALUE = 1e-3
# Residuals are cut off here, so that one wild simulation cannot raise an alarm.
LARGEST_SCORE = 3.7

REMEDY = (
    "Add simulations (n_simulations, or Emulator.extend), use fewer or smoother statistics, or "
    "sample the original model with pm.sample()."
)
REMEDY_IF_NORMAL = (
    "It is one Gaussian, as the model asks. The usual cause is statistics that are far from "
    "normal, and pm.sample() then has the same fault. Emulate a mixture instead, with "
    "estimator='semiparametric', or add simulations (n_simulations, or Emulator.extend)."
)


def check_emulator(
    posterior: Posterior, trained: Simulations, fresh: Simulations, rng: np.random.Generator
) -> pd.DataFrame:
    """Tabulate the checks, one row a statistic. `fresh` holds each posterior draw twice running."""
    sources, tables = posterior.sources, {}
    for index, arguments in enumerate(sources(fresh.points)):
        likelihood, statistics = sources.problem.likelihoods[index], fresh.statistics[index]
        observed = likelihood.simulation.observed
        seen = np.concatenate([trained.statistics[index], statistics])
        columns = {
            "observed": observed,
            "least": np.nanmin(seen, axis=0),
            "greatest": np.nanmax(seen, axis=0),
            "noiseless": _noiseless(statistics),
            "normal": sources.normal[index],
            **_accuracy(posterior.densities[index], arguments, statistics, observed, rng),
        }
        tables[likelihood.name] = pd.DataFrame(columns, index=list(likelihood.simulation.names))
    return pd.concat(tables, names=["likelihood", "statistic"])


def _accuracy(
    density: LearnedDensity,
    arguments: np.ndarray,
    statistics: np.ndarray,
    observed: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return the columns that judge one density by the fresh simulations that succeeded."""
    succeeded = ~np.isnan(statistics[:, 0])
    used = np.isin(np.arange(len(observed)), density.statistics.kept)
    scores, covered, p_value = np.full(statistics.shape, np.nan), np.nan, np.nan
    if succeeded.any():
        fresh = arguments[succeeded], statistics[succeeded]
        scores[np.ix_(succeeded, used)] = density.normal_scores(*fresh, rng)
        covered = coverage(density, *fresh)
        p_value = predictive_p_value(density, *fresh, observed, rng)
    scores = np.clip(scores, -LARGEST_SCORE, LARGEST_SCORE)
    # Twins share the emulator's error at their parameters, but not their noise.
    products = pd.DataFrame(scores[::2] * scores[1::2])
    return {
        "used": used,
        "n_fresh": int(succeeded.sum()),
        "n_pairs": products.count().to_numpy(),
        "coverage": covered,
        "p_value": p_value,
        "error_share": products.mean().to_numpy(),
        "spread": pd.DataFrame(scores**2).mean().to_numpy() ** 0.5,
    }


def _noiseless(statistics: np.ndarray) -> np.ndarray:
    """Mark statistics that twins always share, yet that change from one pair to the next."""
    first, second = statistics[::2], statistics[1::2]
    whole = ~np.isnan(first[:, 0] + second[:, 0])
    first, second = first[whole], second[whole]
    changes = (first[1:] != first[:-1]).sum(axis=0)
    return (first == second).all(axis=0) & (changes > max(0.9 * len(first), 5))


def coverage(density: LearnedDensity, arguments: np.ndarray, statistics: np.ndarray) -> float:
    """Return how often a fresh simulation's own arguments fall in its 90% likelihood region.

    Its rivals are other draws from the same distribution, so the share is 0.9 for a true density,
    and lower for one that makes posteriors too narrow or puts them in the wrong place.
    """
    coded = density.statistics.at_zero(statistics)
    ranks = np.empty(len(arguments))
    for row in range(len(arguments)):
        # Every second row is a twin, and the first of these rivals is the row itself.
        rivals = np.roll(arguments, -row, axis=0)[: 2 * MOST_RIVALS : 2]
        values = density.log_density(rivals, coded.rows(slice(row, row + 1)))
        ranks[row] = softmax(values)[values > values[0]].sum()
    return float((ranks <= NOMINAL_COVERAGE).mean())


def predictive_p_value(
    density: LearnedDensity,
    arguments: np.ndarray,
    statistics: np.ndarray,
    observed: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """Return the share of fresh simulations that the emulator finds odder than the data.

    A few simulations cannot resolve a small share, so the emulator's own tail is a lower bound.
    """
    fresh, data = (
        density.log_density(arguments, density.statistics.at_zero(rows))
        for rows in (statistics, observed[None])
    )
    scores = density.normal_scores(arguments, observed[None], rng)
    tail = chdtrc(scores.shape[1], (scores**2).sum(axis=1)).mean()
    return float(max((fresh <= np.median(data)).mean(), tail))


def warn_of_faults(check: pd.DataFrame) -> None:
    """Warn where the data lie outside the simulations, and where the emulator is poor."""
    for name, table in check.groupby(level="likelihood", sort=False):
        table = table.droplevel("likelihood")
        first = table.iloc[0]
        rounding = 1e-9 * np.abs(table["observed"])
        below, above = table["least"] - table["observed"], table["observed"] - table["greatest"]
        if (outside := (below > rounding) | (above > rounding)).any():
            warn(
                f"The observed statistics {table.index[outside].tolist()[:10]} of {name!r} lie "
                "outside all that was simulated, so the posterior rests on extrapolation. Widen "
                "the prior, change the model, or remove those statistics."
            )
        elif first["p_value"] < LEAST_P_VALUE:
            warn(
                f"Taken together, the observed statistics of {name!r} are odder than all "
                f"{first['n_fresh']} fresh simulations from the posterior. The model may be unable "
                "to match them, and the posterior then rests on extrapolation."
            )
        if first["n_fresh"] < 10:
            warn(
                f"The emulator of {name!r} could not be checked: only {first['n_fresh']} fresh "
                "simulations from the posterior succeeded. Raise n_simulations."
            )
        elif table["noiseless"].any():
            warn(
                f"The statistics {table.index[table['noiseless']].tolist()[:10]} of {name!r} "
                "follow from the parameters without noise, so they have no density and the "
                "posterior's width is arbitrary. Add observation noise to the simulator, or use "
                "pmm.sample_abc."
            )
        elif faults := _faults(table):
            remedy = REMEDY_IF_NORMAL if first["normal"] else REMEDY
            warn(f"The emulator of {name!r} is poor near the posterior: {faults}. {remedy}")


def _faults(table: pd.DataFrame) -> str:
    n_fresh, covered = table["n_fresh"].iloc[0], table["coverage"].iloc[0]
    missed = table["error_share"] > np.maximum(
        MOST_ERROR_SHARE, SIGNIFICANCE * table["spread"] ** 2 / np.sqrt(table["n_pairs"])
    )
    misjudged = np.abs(np.log(table["spread"])) > max(
        np.log(MOST_SPREAD_RATIO), SIGNIFICANCE / np.sqrt(n_fresh)
    )
    error = np.sqrt(NOMINAL_COVERAGE * (1 - NOMINAL_COVERAGE) / n_fresh)
    faults = []
    if missed.any():
        faults.append(f"it misses how {table.index[missed].tolist()[:10]} follow the parameters")
    if misjudged.any():
        faults.append(f"it misjudges the spread of {table.index[misjudged].tolist()[:10]}")
    if covered < min(LEAST_COVERAGE, NOMINAL_COVERAGE - SIGNIFICANCE * error):
        faults.append(f"its 90% regions hold the true parameters only {covered:.0%} of the time")
    return "; ".join(faults)
