"""Statistics of a data set's values, whatever their order."""

from collections.abc import Sequence

import numpy as np

from pymc_moments.common import check_count
from pymc_moments.summaries import loops
from pymc_moments.summaries.base import MOST_STATISTICS, Statistic, Summary
from pymc_moments.summaries.sorting import sorted_rows


def mean() -> Summary:
    """Take the mean, labelled ``mean``.

    Examples
    --------
    >>> mean().of([1, 2, 6]).to_dict()
    {'mean': 3.0}
    """
    return Statistic(["mean"], loops.means)


def moments(order: int = 4) -> Summary:
    """Take the ``mean``, ``sd``, ``skewness``, ``kurtosis`` and then ``moment[5]`` onwards.

    All divide by the number of observations. From the third they are means of powers of the
    standardised data, so the kurtosis of a normal distribution is 3.

    Parameters
    ----------
    order : int
        How many moments to take.

    Examples
    --------
    >>> moments().of([1, 1, 3, 3]).to_dict()
    {'mean': 2.0, 'sd': 1.0, 'skewness': 0.0, 'kurtosis': 1.0}
    """
    order = check_count("order", order, 1, MOST_STATISTICS)
    names = ["mean", "sd", "skewness", "kurtosis", *(f"moment[{k}]" for k in range(5, order + 1))]
    return mean() if order == 1 else Statistic(names[:order], loops.moments, order)


def zeros() -> Summary:
    """Count the values that are zero, labelled ``zeros``.

    Examples
    --------
    >>> zeros().of([0, 4, 0]).to_dict()
    {'zeros': 2.0}
    """
    return Statistic(["zeros"], loops.zeros)


def quantiles(probabilities: float | Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9)) -> Summary:
    """Take quantiles as `numpy.quantile` does, labelled ``quantile[0.1]`` and so on.

    Parameters
    ----------
    probabilities : float or sequence of float
        Between 0 (the minimum) and 1 (the maximum).

    Examples
    --------
    >>> quantiles([0.5, 1]).of([4, 1, 2, 9]).to_dict()
    {'quantile[0.5]': 3.0, 'quantile[1]': 9.0}
    """
    levels = np.array(probabilities, dtype=float, ndmin=1)
    if levels.ndim != 1 or len(levels) == 0 or not np.all((levels >= 0) & (levels <= 1)):
        raise ValueError(
            f"probabilities must be one or more numbers from 0 to 1, got {probabilities!r}."
        )
    return Statistic([f"quantile[{level:g}]" for level in levels], _quantiles, levels)


def octiles() -> Summary:
    """Take robust measures of location, scale, skewness and kurtosis from the octiles E₁..E₇.

    They are ``median`` = E₄, ``iqr`` = E₆ − E₂, ``octile_skewness`` = (E₆ + E₂ − 2E₄) / iqr and
    ``octile_kurtosis`` = (E₇ − E₅ + E₃ − E₁) / iqr. They exist however heavy the tails are.

    Examples
    --------
    >>> octiles().of(range(9)).to_dict()
    {'median': 4.0, 'iqr': 4.0, 'octile_skewness': 0.0, 'octile_kurtosis': 1.0}
    """
    return Statistic(["median", "iqr", "octile_skewness", "octile_kurtosis"], _octiles)


def mean_minus_median() -> Summary:
    """Measure skew in the data's own units, labelled ``mean_minus_median``.

    Examples
    --------
    >>> mean_minus_median().of([1, 2, 9]).to_dict()
    {'mean_minus_median': 2.0}
    """
    return Statistic(["mean_minus_median"], _mean_minus_median)


def sorted_data(size: int) -> Summary:
    """Sort the data, labelled ``sorted[0]`` and so on.

    The Euclidean distance between two such vectors is √size times the 2-Wasserstein distance.

    Parameters
    ----------
    size : int
        The number of observations. A data set of another length gives this many evenly spaced
        quantiles, from its minimum to its maximum.

    Examples
    --------
    >>> sorted_data(3).of([5, 1, 2]).tolist()
    [1.0, 2.0, 5.0]
    """
    size = check_count("size", size, 1, MOST_STATISTICS)
    return Statistic([f"sorted[{i}]" for i in range(size)], _sorted_data, size)


def _sorted_data(batch: np.ndarray, size: int) -> np.ndarray:
    if batch.shape[1] == size:
        return sorted_rows(batch)
    return _quantiles(batch, np.linspace(0, 1, size))


def _quantiles(batch: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return loops.interpolate_ranks(sorted_rows(batch), levels)


_OCTILE_LEVELS = np.arange(1, 8) / 8
_MEDIAN_LEVEL = np.array([0.5])


def _octiles(batch: np.ndarray) -> np.ndarray:
    e1, e2, e3, e4, e5, e6, e7 = _quantiles(batch, _OCTILE_LEVELS).T
    iqr = e6 - e2
    spread = np.where(iqr > 0, iqr, np.nan)
    return np.column_stack([e4, iqr, (e6 + e2 - 2 * e4) / spread, (e7 - e5 + e3 - e1) / spread])


def _mean_minus_median(batch: np.ndarray) -> np.ndarray:
    return loops.means(batch) - _quantiles(batch, _MEDIAN_LEVEL)
