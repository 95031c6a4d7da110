"""The means and sizes of a matrix's columns."""

import numpy as np


def column_means(rows: np.ndarray) -> np.ndarray:
    """Average the rows through BLAS, which is several times faster than ``mean(axis=0)``."""
    return np.ones(len(rows)) @ rows / len(rows)


def column_rms(rows: np.ndarray) -> np.ndarray:
    """Return each column's root mean square."""
    return np.sqrt(np.einsum("ij,ij->j", rows, rows) / len(rows))


def reciprocal(scale: np.ndarray) -> np.ndarray:
    """Return 1 / scale, with 0 where the scale is 0."""
    return 1 / np.where(scale > 0, scale, np.inf)


def column_lengths(matrix: np.ndarray) -> np.ndarray:
    """Return the Euclidean length of each column."""
    return np.hypot.reduce(matrix, axis=0, initial=0)


def unit_columns(matrix: np.ndarray) -> np.ndarray:
    """Scale each column to length one; zero columns stay zero."""
    return matrix * reciprocal(column_lengths(matrix))
