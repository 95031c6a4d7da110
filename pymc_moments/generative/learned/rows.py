"""Check the data that a generator learns from, and give its samples the same form."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_moments.common import check_fits
from pymc_moments.generative.arrays import as_finite

FEWEST_ROWS = 10
MOST_VALUES_IN_A_ROW = 4096
COPIES = 3  # of the data while they are coded, and of a sample while it is restored


class Form(NamedTuple):
    """How the data were held.

    Attributes
    ----------
    kind : {"array", "series", "frame"}
    shape : tuple of int
        The shape of one row.
    labels : list
        The columns' labels, for pandas objects.
    dtypes : list of str
        The NumPy type of each column, or of the whole array.
    """

    kind: str
    shape: tuple[int, ...]
    labels: list[Any]
    dtypes: list[str]

    def restore(self, rows: np.ndarray, *, cast: bool) -> Any:
        """Give rows the data's shape and labels and, if `cast`, its types."""
        rows = rows.reshape(len(rows), *self.shape)
        dtypes = self.dtypes if cast else ["float64"] * len(self.dtypes)
        if self.kind == "array":
            return _cast(rows, dtypes[0])
        if self.kind == "series":
            return pd.Series(_cast(rows, dtypes[0]), name=self.labels[0])
        frame = pd.DataFrame(dict(enumerate(map(_cast, rows.T, dtypes))))
        return frame.set_axis(pd.Index(self.labels), axis=1)


def read_rows(data: Any) -> tuple[np.ndarray, Form]:
    """Return the data as finite floats with the observations along axis 0, or refuse them."""
    check_fits(
        COPIES * prod(np.shape(data)),
        f"Coding data of shape {np.shape(data)}",
        "Fit to a random subset of the rows.",
    )
    if isinstance(data, pd.Series | pd.DataFrame):
        rows, form = _read_pandas(data)
    else:
        rows = as_finite("data", data)
        form = Form("array", rows.shape[1:], [], [np.asarray(data).dtype.name])
    if rows.ndim == 0 or len(rows) < FEWEST_ROWS or not 0 < rows[0].size <= MOST_VALUES_IN_A_ROW:
        raise ValueError(
            f"data must have at least {FEWEST_ROWS} observations along axis 0, each of 1 to "
            f"{MOST_VALUES_IN_A_ROW} values, got shape {rows.shape}. Shrink large images first."
        )
    if np.all(rows == rows[0]):
        raise ValueError("Every observation in data is the same, so there is nothing to learn.")
    return rows, form


def _read_pandas(data: pd.Series | pd.DataFrame) -> tuple[np.ndarray, Form]:
    frame = pd.DataFrame(data).infer_objects()
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in frame.dtypes]
    if bad := [
        label for label, dtype in zip(frame, dtypes, strict=True) if dtype.kind not in "biuf"
    ]:
        raise TypeError(
            f"The columns {bad} do not hold numbers. Drop them, or code them with "
            "pandas.get_dummies or pandas.to_numeric."
        )
    rows = frame.to_numpy(dtype=float, na_value=np.nan)
    if bad := frame.columns[~np.isfinite(rows).all(axis=0)].tolist():
        raise ValueError(
            f"The columns {bad} have missing or infinite values. Drop those rows, as "
            "data.dropna() does, or fill them in."
        )
    names = [dtype.name for dtype in dtypes]
    if isinstance(data, pd.Series):
        return rows[:, 0], Form("series", (), [data.name], names)
    return rows, Form("frame", rows.shape[1:], frame.columns.tolist(), names)


def _cast(values: np.ndarray, dtype: str) -> np.ndarray:
    return (values if np.dtype(dtype).kind == "f" else np.round(values)).astype(dtype)
