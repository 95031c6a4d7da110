"""What every check returns."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pymc_moments.common import list_names
from pymc_moments.estimation.report import WIDTH

# The chance that a test rejects a sound fit, however many statistics or parameters it covers.
FALSE_ALARM = 0.01


class NotApplicable(ValueError):
    """A check has nothing to say about this kind of fit."""


class NotPossible(NotApplicable):
    """A check would apply, but lacks something that it needs."""


@dataclass(frozen=True, repr=False, eq=False)
class Check:
    """The outcome of one check.

    Attributes
    ----------
    name : str
    data : xarray.Dataset
        The labelled figures behind the verdict and the plot.
    finding : str
        What was measured.
    problems : tuple of str
        What is wrong, and what to change.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> y = np.random.default_rng(0).geometric(0.2, 500)
    >>> fit = pmm.gmm(lambda p: np.c_[y - p["mu"], (y - p["mu"]) ** 2 - p["mu"]], {"mu": 1})
    >>> pmm.checks.moments(fit).passed
    False
    """

    name: str
    data: xr.Dataset
    finding: str
    problems: tuple[str, ...]
    _draw: Callable[[xr.Dataset], Any]

    @property
    def passed(self) -> bool:
        """Whether the check found no problem."""
        return not self.problems

    def plot(self) -> Any:
        """Draw the check. Return an ArviZ ``PlotCollection``, which has `show` and `savefig`."""
        return self._draw(self.data)

    def __repr__(self) -> str:
        head = f"{'ok' if self.passed else 'PROBLEM':<9}{self.name}: {self.finding}"
        return "\n".join([hanging(head), *(hanging(" " * 9 + text) for text in self.problems)])


def hanging(text: str) -> str:
    """Wrap text under a column of verdicts."""
    return textwrap.fill(text, WIDTH, subsequent_indent=" " * 9, break_on_hyphens=False)


def worst_names(names: Any, badness: Any, flagged: Any) -> str:
    """List the flagged names for a message, the worst first."""
    order = np.argsort(-np.asarray(badness), kind="stable")
    return list_names(np.asarray(names)[order].tolist(), np.asarray(flagged)[order], limit=5)
