"""Putting columns of any units and any tails on one footing."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import rankdata

from pymc_moments.numerics.distances import robust_scale

# Values further than this many robust standard deviations from the median are drawn in.
REACH = 4.0
# A column with this share of its values beyond `REACH` spans orders of magnitude.
WILD_SHARE = 0.02


def uniform_scores(values: np.ndarray) -> np.ndarray:
    """Replace each column by its ranks within (0, 1), which no unit or outlier affects."""
    return (rankdata(values, axis=0) - 0.5) / len(values)


def standardised(columns: np.ndarray) -> np.ndarray:
    """Give columns of moderate size a mean of 0 and an sd of 1. Constant ones become 0."""
    sd = columns.std(axis=0)
    return (columns - columns.mean(axis=0)) / np.where(sd > 1e-9, sd, np.inf)


@dataclass(frozen=True)
class Scaling:
    """A rising map of each column to about unit spread, linear wherever the tails allow.

    Attributes
    ----------
    knee : ndarray
        The size above which a column is taken on a log scale; infinite for most columns.
    centre, spread : ndarray
    """

    knee: np.ndarray
    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray) -> Self:
        """Fit the map to a finite (rows, columns) array."""
        centre, spread = _centre_and_spread(columns)
        knee = np.full(len(centre), np.inf)
        wild = (np.abs(columns - centre) > REACH * spread).mean(axis=0) > WILD_SHARE
        for index in np.flatnonzero(wild):
            sizes = np.abs(columns[:, index])
            knee[index] = max(np.quantile(sizes[sizes > 0], 0.05), 1e-300 * sizes.max())
        return cls(knee, *_centre_and_spread(_bent(columns, knee)))

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        """Apply the map."""
        z = (_bent(columns, self.knee) - self.centre) / self.spread
        far = np.abs(z) > REACH
        z[far] = np.sign(z[far]) * (REACH + np.log1p(np.abs(z[far]) - REACH))
        return z


def _bent(columns: np.ndarray, knee: np.ndarray) -> np.ndarray:
    wild = np.isfinite(knee)
    if wild.any():
        columns = columns.copy()
        columns[:, wild] = np.arcsinh(columns[:, wild] / knee[wild])
    return columns


def _centre_and_spread(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centre = np.median(columns, axis=0)
    spread = robust_scale(columns, centre)
    # The median gap says nothing of a column that mostly takes one value.
    mostly_tied = (columns == centre).mean(axis=0) >= 0.5
    return centre, np.where(mostly_tied, np.maximum(columns.std(axis=0), spread), spread)
