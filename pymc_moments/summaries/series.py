"""Statistics of evenly spaced time series."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.fft

from pymc_moments.common import check_count
from pymc_moments.summaries import loops
from pymc_moments.summaries.arrays import observed_array
from pymc_moments.summaries.base import MOST_STATISTICS, Statistic, Summary
from pymc_moments.summaries.sorting import sorted_rows

type Lags = int | Sequence[int]


def autocovariances(lags: Lags) -> Summary:
    """Take autocovariances, labelled ``acov[0]`` and so on by lag.

    At lag k this is the mean of (yₜ − ȳ)(yₜ₊ₖ − ȳ) over the T − k pairs.

    Parameters
    ----------
    lags : int or sequence of int
        The lags, or the largest of all lags from 0.

    Examples
    --------
    >>> autocovariances(1).of([0, 4, 0, 4]).to_dict()
    {'acov[0]': 4.0, 'acov[1]': -4.0}
    """
    chosen = _lags(lags, 0)
    names = [f"acov[{lag}]" for lag in chosen]
    return Statistic(names, loops.autocovariances, chosen, False, min_length=chosen.max() + 1)


def autocorrelations(lags: Lags) -> Summary:
    """Take autocorrelations, labelled ``acf[1]`` and so on by lag.

    At lag k this is Σ(yₜ − ȳ)(yₜ₊ₖ − ȳ) / Σ(yₜ − ȳ)², which lies between −1 and 1.

    Parameters
    ----------
    lags : int or sequence of int
        The lags, or the largest of all lags from 1.

    Examples
    --------
    >>> autocorrelations(2).of([0, 4, 0, 4]).to_dict()
    {'acf[1]': -0.75, 'acf[2]': 0.5}
    """
    chosen = _lags(lags, 1)
    names = [f"acf[{lag}]" for lag in chosen]
    return Statistic(names, loops.autocovariances, chosen, True, min_length=chosen.max() + 1)


def cross_correlations(lags: Lags = 0, columns: Sequence[int] = (0, 1)) -> Summary:
    """Correlate two columns of (time, columns) data, labelled ``ccf_0_1[-1]`` and so on by lag.

    At lag k this is Σ(xₜ − x̄)(yₜ₊ₖ − ȳ) / √(Σ(xₜ − x̄)² Σ(yₜ − ȳ)²), so a peak at a positive lag
    means that the first column leads.

    Parameters
    ----------
    lags : int or sequence of int
        The lags, or L for all lags from −L to L.
    columns : sequence of int
        The columns' positions. With more than two, every pair is taken.

    Examples
    --------
    >>> cross_correlations([1]).of([[0, 0], [4, 4], [0, 0], [4, 4]]).to_dict()
    {'ccf_0_1[1]': -0.75}
    """
    if np.ndim(lags) == 0:
        longest = check_count("lags", lags, 0, MOST_STATISTICS // 2)
        lags = range(-longest, longest + 1)
    chosen = _lags(lags, -np.iinfo(np.int32).max)
    positions = _whole_numbers("columns", columns, 0)
    if len(set(positions)) < max(2, len(positions)):
        raise ValueError(f"columns must be two or more different positions, got {columns!r}.")
    pairs = list(itertools.combinations(positions.tolist(), 2))
    return Statistic(
        [f"ccf_{i}_{j}[{lag}]" for i, j in pairs for lag in chosen],
        _cross_correlations,
        pairs,
        chosen,
        min_length=abs(chosen).max() + 1,
        multivariate=True,
    )


def autoregression(lags: Lags, powers: Sequence[int] | None = None) -> Summary:
    """Regress the series on its own past, labelled ``ar[1]``, ``ar[1]^2`` and so on.

    The series' mean is subtracted first, and the least-squares fit has no intercept. The
    coefficients are zero if the series is constant over the times that the longest lag reads, as
    after an extinction, and NaN if the regressors are otherwise collinear.

    Parameters
    ----------
    lags : int or sequence of int
        Each regressor's lag, or the largest of all lags from 1.
    powers : sequence of int, optional
        Each regressor's power. The default is a linear autoregression.

    Examples
    --------
    >>> autoregression(1).of([0, 4, 0, 4]).to_dict()
    {'ar[1]': -1.0}
    >>> autoregression([1, 1, 6], powers=[1, 2, 1]).names
    ('ar[1]', 'ar[1]^2', 'ar[6]')
    """
    chosen = _lags(lags, 1)
    degrees = np.ones_like(chosen) if powers is None else _whole_numbers("powers", powers, 1)
    if len(degrees) != len(chosen):
        raise ValueError(
            f"Each regressor needs a lag and a power, got lags {chosen.tolist()} and powers "
            f"{degrees.tolist()}. Repeat a lag to use several of its powers."
        )
    names = [f"ar[{k}]" + (f"^{p}" if p > 1 else "") for k, p in zip(chosen, degrees, strict=True)]
    shortest = chosen.max() + max(2, len(chosen))
    return Statistic(names, loops.autoregression, chosen, degrees, min_length=shortest)


def ordered_differences(observed: Any, degree: int = 3) -> Summary:
    """Take Wood's regression of ordered differences, labelled ``ordered_diff[1]`` and so on.

    The series' first differences are centred, sorted, and regressed without an intercept on powers
    of the observed series' own. This compares the shapes of the two distributions of steps. The
    observed series gives (1, 0, 0), and a series of another length NaN.

    Parameters
    ----------
    observed : array_like
        The observed series.
    degree : int
        The highest power.

    Examples
    --------
    >>> ordered_differences([0, 1, 5, 3], degree=1).of([0, 2, 10, 6]).round(9).to_dict()
    {'ordered_diff[1]': 2.0}
    """
    powers = np.arange(1, check_count("degree", degree, 1, 60) + 1)
    series = observed_array(observed)
    steps = np.sort(loops.centered_differences(series[np.newaxis])[0])
    unit = abs(steps).max()
    is_rounding = unit <= 8 * np.finfo(float).eps * abs(series).max()
    if is_rounding or np.linalg.matrix_rank(design := (steps[:, None] / unit) ** powers) < degree:
        raise ValueError(
            f"The differences of observed take too few distinct values for degree={degree}. "
            "Lower the degree, or use other statistics."
        )
    weights = np.ascontiguousarray(np.linalg.pinv(design) / unit ** powers[:, None])
    return Statistic([f"ordered_diff[{p}]" for p in powers], _ordered_differences, weights)


def turning_points() -> Summary:
    """Count peaks and troughs, labelled ``turning_points``. Each edge of a plateau counts a half.

    Examples
    --------
    >>> turning_points().of([0, 3, 1, 2, 2]).to_dict()
    {'turning_points': 2.5}
    """
    return Statistic(["turning_points"], loops.turning_points, min_length=2)


def spectral_bands(bands: int | Sequence[float] = 4, *, log: bool = True) -> Summary:
    """Average the periodogram over bands of frequency, labelled ``log_power[0]`` and so on.

    The periodogram is |Σ yₜ exp(−2πift)|² / T, so white noise has its variance as the power in
    every band. A band includes its upper edge only; one that holds no Fourier frequency gives NaN.

    Parameters
    ----------
    bands : int or sequence of float
        The bands' edges, in cycles per step from 0 to 0.5. A number gives that many octaves down
        from 0.5, the lowest of which reaches to 0 and needs a series of length 2**bands.
    log : bool
        Take logarithms, which are nearer to normal. Otherwise the labels are ``power[0]`` onwards.

    Examples
    --------
    >>> spectral_bands([0, 0.25, 0.5], log=False).of([1, -1, 1, -1]).to_dict()
    {'power[0]': 0.0, 'power[1]': 4.0}
    """
    if np.ndim(bands) == 0:
        edges = np.append(0, 0.5 ** np.arange(check_count("bands", bands, 1, 60), 0, -1))
    else:
        edges = np.array(bands, dtype=float)
    is_rising = edges.ndim == 1 and len(edges) > 1 and np.all(np.diff(edges) > 0)
    if not (is_rising and edges[0] >= 0 and edges[-1] <= 0.5):
        raise ValueError(
            f"bands must be rising edges from 0 to 0.5 cycles per step, got {bands!r}. "
            "Divide frequencies by the sampling rate."
        )
    names = [f"{'log_' if log else ''}power[{band}]" for band in range(len(edges) - 1)]
    return Statistic(names, _spectral_bands, edges, log, min_length=2)


def _whole_numbers(name: str, values: Any, minimum: int) -> np.ndarray:
    if np.ndim(values) != 1 or len(values) == 0:
        raise ValueError(f"{name} must be a sequence of whole numbers, got {values!r}.")
    return np.array([check_count(f"Each of {name}", value, minimum) for value in values])


def _lags(lags: Lags, first: int) -> np.ndarray:
    if np.ndim(lags) == 0:
        return np.arange(first, check_count("lags", lags, first, MOST_STATISTICS) + 1)
    return _whole_numbers("lags", lags, first)


def _cross_correlations(
    batch: np.ndarray, pairs: list[tuple[int, int]], lags: np.ndarray
) -> np.ndarray:
    if (needed := max(map(max, pairs)) + 1) > batch.shape[2]:
        raise ValueError(
            f"cross_correlations needs data sets of shape (time, at least {needed}), "
            f"got {batch.shape[1:]}."
        )
    columns = np.ascontiguousarray(batch.transpose(2, 0, 1))
    return np.hstack([loops.cross_correlations(columns[i], columns[j], lags) for i, j in pairs])


def _ordered_differences(batch: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if batch.shape[1] != weights.shape[1] + 1:
        return np.full((len(batch), len(weights)), np.nan)
    return loops.project(sorted_rows(loops.centered_differences(batch)), weights)


def _spectral_bands(batch: np.ndarray, edges: np.ndarray, log: bool) -> np.ndarray:
    # Subtracting a value changes frequency 0 alone, and gives a constant series no power at all.
    spectra = scipy.fft.rfft(batch - batch[:, :1])
    return loops.band_power(spectra.view(float), batch.shape[1], edges, log)
