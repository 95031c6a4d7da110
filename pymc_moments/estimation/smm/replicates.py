"""The statistics of replicates or resamples of the data, which the KL objective matches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.common import list_names
from pymc_moments.estimation.smm.sources import Source
from pymc_moments.model.definition import as_array
from pymc_moments.numerics.gmm.covariance import andrews_bandwidth

RESAMPLES, TRIAL_RESAMPLES = 1000, 50
FEWEST_BLOCKS = 10
# Resampling has broken the data's structure if it moves a statistic by this many of its own sds.
MOST_SHIFT = 2.0
REMEDY = "Pass replicates=, or use objective='synthetic'."


def replicated(sources: list[Source], replicates: Any) -> np.ndarray:
    """Return the user's replicates as (data sets, statistics)."""
    names = [source.name for source in sources]
    given = replicates if isinstance(replicates, Mapping) else {names[0]: replicates}
    given = {n: x.to_numpy() if isinstance(x, pd.DataFrame) else x for n, x in given.items()}
    if set(given) != set(names) or len(counts := {*map(len, given.values())}) > 1 or 0 in counts:
        raise ValueError(
            f"replicates needs the same number of data sets, at least one, for each of {names}."
        )
    parts = []
    for source in sources:
        rows = [source.summarise(data) for data in given[source.name]]
        shape = source.simulation.observed.shape
        if any(row.shape != shape for row in rows) or not np.isfinite(rows).all():
            raise ValueError(
                f"Each replicate of {source.name!r} must give {shape[0]} finite statistics, as the "
                "observed data do. The replicates go along the first axis."
            )
        parts.append(np.array(rows))
    return np.concatenate(parts, axis=1)


def resampled(source: Source, rng: np.random.Generator) -> np.ndarray:
    """Return the statistics of circular block resamples of the rows, centred on the data's."""
    data, observed = source.data, source.simulation.observed
    size = len(data) if isinstance(data, np.ndarray | pd.Series | pd.DataFrame) and data.ndim else 0
    if size < FEWEST_BLOCKS or source.simulation.functions.summary is None:
        raise ValueError(
            f"Resampling {source.name!r} needs a summary and at least {FEWEST_BLOCKS} rows; it has "
            f"{size}. {REMEDY}"
        )
    length, cause = block_length(data), "its rows follow each other too closely"
    while length * FEWEST_BLOCKS <= size:
        trial = _block_resamples(source, length, TRIAL_RESAMPLES, rng)
        slack = MOST_SHIFT * trial.std(axis=0) + 1e-9 * np.abs(observed)
        shifted = np.abs(trial.mean(axis=0) - observed) > slack
        if not shifted.any():
            runs = _block_resamples(source, length, RESAMPLES, rng)
            return runs - runs.mean(axis=0) + observed
        cause = f"that changes {list_names(source.simulation.names, shifted)}"
        length *= 2
    raise ValueError(
        f"{source.name!r} cannot be resampled, since {cause}. Rows with regressors, a trend or a "
        f"sorted order cannot trade places. {REMEDY}"
    )


def block_length(data: Any) -> int:
    """Choose a length from the serial dependence in the data's values and in their spread.

    The variance of a mean under circular blocks is Bartlett's estimate, so Andrews' rule applies.
    """
    if isinstance(data, pd.DataFrame):
        data = data.select_dtypes(["number", "bool"])
    if (array := as_array(data)) is None or not array.size:
        return 1
    columns = np.ma.masked_invalid(array.reshape(len(array), -1).astype(float))
    gaps = (columns - columns.mean(axis=0)).filled(0)
    with np.errstate(all="ignore"):
        length = andrews_bandwidth(np.hstack([gaps, np.abs(gaps)]), "bartlett", standardize=True)
    return max(round(np.fmin(length, len(array))), 1)


def _block_resamples(
    source: Source, length: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    size, runs = len(source.data), []
    for _ in range(count):
        firsts = rng.integers(size, size=(-(-size // length), 1))
        rows = (firsts + np.arange(length)).ravel()[:size] % size
        runs.append(source.summarise(source.data.take(rows, axis=0)))
    if not np.isfinite(runs).all():
        raise ValueError(
            f"Some resamples of {source.name!r} have statistics that are not finite. {REMEDY}"
        )
    return np.array(runs)
