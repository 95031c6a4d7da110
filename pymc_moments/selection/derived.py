"""A summary that is computed from another summary's statistics."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numba.extending import is_jitted

from pymc_moments.simulation.layout import Layout
from pymc_moments.simulation.marks import is_batched
from pymc_moments.summaries.arrays import Batch, as_array
from pymc_moments.summaries.base import Summary


class Derived(Summary):
    """A function of the candidate statistics, which takes data just as their summary does.

    Parameters
    ----------
    summary : callable or None
        What gives the candidates; None if the data are their own statistics.
    layout : Layout
        What that summary returns.
    formula : callable
        Maps (batch, candidates) to (batch, statistics).
    names : sequence of str
    """

    names: tuple[str, ...]

    def __init__(
        self,
        summary: Callable[..., Any] | None,
        layout: Layout,
        formula: Callable[[np.ndarray], np.ndarray],
        names: Sequence[str],
    ) -> None:
        self.summary, self.layout, self.formula, self.names = summary, layout, formula, tuple(names)
        # A plain summary may need its data as they are: a DataFrame, a tree, a list of events.
        self.is_batched = summary is None or is_batched(summary) or is_jitted(summary)

    def __call__(self, data: Any) -> Any:
        """Summarise a batch, or one data set if the candidates' summary is a plain function."""
        return super().__call__(data) if self.is_batched else self._one_by_one([data])[0]

    def of(self, data: Any) -> pd.Series:
        """Summarise a single data set."""
        values = self(as_array(data)[None])[0] if self.is_batched else self(data)
        return pd.Series(values, self.names)

    def evaluate(self, batch: Batch) -> np.ndarray:
        """Compute the statistics of a batch."""
        if self.summary is not None and not is_batched(self.summary):
            return self._one_by_one([data.copy() for data in batch])
        values = batch if self.summary is None else self.summary(batch)
        return self.formula(self.layout.flatten(values, len(batch)))

    def _one_by_one(self, data_sets: Sequence[Any]) -> np.ndarray:
        assert self.summary is not None
        rows = [self.layout.flatten(self.summary(data)) for data in data_sets]
        return self.formula(np.reshape(rows, (len(rows), len(self.layout.names))))
