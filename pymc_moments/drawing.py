"""Panels and labels for every plot.

Figures are ArviZ ``PlotCollection`` objects, drawn with matplotlib in the current style.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

MOST_ROWS = 60
MOST_PANELS = 12
USUAL, FLAGGED, MUTED = "C0", "C1", "0.7"


def panels(count: int, width: float, height: float, wrap: int = 4, **options: Any) -> Any:
    """Return a ``PlotCollection`` of panels with the given size in inches, and their axes."""
    from arviz_plots import PlotCollection

    size = (width * min(count, wrap), height * -(-count // wrap))
    collection = PlotCollection.wrap(
        xr.Dataset({"panels": ("panel", np.arange(count))}, {"panel": np.arange(count)}),
        cols=["panel"],
        col_wrap=wrap,
        backend="matplotlib",
        figure_kwargs={"figsize": size, "figsize_units": "inches", "layout": "constrained"}
        | options,
    )
    axes = collection.viz["plot"].to_numpy().ravel()
    for axis in axes:
        axis.tick_params(labelsize="medium")
    return collection, axes


def plain(label: Any) -> str:
    """Keep a user's label from being read as mathematics, or from crowding out the plot."""
    text = str(label)
    return (text if len(text) <= 32 else f"{text[:20]}…{text[-11:]}").replace("$", r"\$")


def height_for(n_rows: int) -> float:
    """Return the inches that a panel with labelled rows needs."""
    return max(2.8, 1.4 + 0.17 * n_rows)


def label_rows(axis: Any, labels: Iterable[Any]) -> None:
    """Name the rows 0, 1, ... from the top down."""
    texts = [plain(label) for label in labels]
    axis.set_yticks(range(len(texts)), texts, fontsize="medium" if len(texts) < 15 else 9)
    axis.set_ylim(len(texts) - 0.4, -0.6)


def largest(values: Any, count: int) -> np.ndarray:
    """Return the positions of the `count` largest values, in their own order."""
    return np.sort(np.argsort(-np.nan_to_num(np.asarray(values)), kind="stable")[:count])


def legend(axis: Any) -> None:
    """Put the labels of one panel under the figure."""
    handles, labels = axis.get_legend_handles_labels()
    axis.figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize="medium")
