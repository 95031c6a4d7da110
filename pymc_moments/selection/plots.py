"""The plot of a selection."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.drawing import (
    MOST_PANELS,
    MOST_ROWS,
    MUTED,
    USUAL,
    height_for,
    label_rows,
    legend,
    panels,
    plain,
)


def information(bits: pd.DataFrame, roles: pd.Series) -> Any:
    """Draw a bar for each statistic, in a panel for each parameter."""
    bits, roles = bits.iloc[:MOST_ROWS, :MOST_PANELS], roles.iloc[:MOST_ROWS]
    width = max(2.6, 6 / bits.shape[1])
    collection, axes = panels(bits.shape[1], width, height_for(len(bits)), sharey=True, sharex=True)
    for axis, name in zip(axes, bits, strict=True):
        for role, colour in {"kept": USUAL, "redundant": "C2", "useless": MUTED}.items():
            if len(rows := np.flatnonzero(roles == role)):
                axis.hlines(rows, 0, bits[name].iloc[rows], color=colour)
                axis.plot(bits[name].iloc[rows], rows, "o", color=colour, label=role)
        label_rows(axis, bits.index)
        axis.set(title=plain(name), xlabel="bits, used alone")
    legend(axes[0])
    return collection
