"""The filters of a complex steerable pyramid, in the frequency domain, for any image size."""

from functools import lru_cache
from math import ceil, comb
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from pymc_moments.generative.arrays import Array, namespace
from pymc_moments.generative.textures.formulas import mirror_counts

N_ORIENTATIONS = 4
LONGEST_LAG = 3


class Level(NamedTuple):
    """The filters of one scale, on a grid just fine enough for that scale.

    The waves turn the power of a real FFT on the grid into autocovariances.
    """

    lowpass: Array  # (rows, columns)
    bands: Array  # (orientations, rows, columns): this scale's, then the next one's if it has any
    row_waves: Array  # (cosine and sine, lags from 0, rows)
    column_waves: Array  # (cosine and sine, lags of both signs, columns // 2 + 1)


class Pyramid(NamedTuple):
    """The levels from fine to coarse. The last is the low-pass residual, and has no bands."""

    highpass: Array
    levels: tuple[Level, ...]


def frequencies(shape: tuple[int, ...], grid: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertical and horizontal frequencies of a grid, in radians per image pixel."""
    down, across = (2 * np.pi * np.fft.fftfreq(m) * m / n for n, m in zip(shape, grid, strict=True))
    return down[:, None], across[None, :]


def lowpass_gain(radius: np.ndarray, scale: int) -> np.ndarray:
    """Fall from 1 to 0 as a cosine of log frequency, over the octave below pi / 2**scale."""
    octave = np.log2(np.clip(radius * 2**scale / np.pi, 0.5, 1))
    return np.sin(-np.pi / 2 * octave)


def _band_gains(down: np.ndarray, across: np.ndarray, scale: int) -> np.ndarray:
    """Return one scale's oriented filters. Each covers a half plane, so its output is analytic."""
    radius = np.hypot(down, across)
    radial = lowpass_gain(radius, scale) * np.sqrt(1 - lowpass_gain(radius, scale + 1) ** 2)
    directions = np.pi * np.arange(N_ORIENTATIONS)[:, None, None] / N_ORIENTATIONS
    order = N_ORIENTATIONS - 1
    angular = np.maximum(np.cos(np.arctan2(down, across) - directions), 0) ** order
    # With this gain the real parts of the bands share out the image's variance exactly.
    gain = 2 * np.sqrt(4**order / (N_ORIENTATIONS * comb(2 * order, order)))
    return gain * radial * angular


def _waves(lags: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    phase = np.outer(lags, frequency)
    return np.stack([np.cos(phase), np.sin(phase)])


def _level(shape: tuple[int, ...], scale: int, n_scales: int) -> Level:
    grid = tuple(next_fast_len(ceil(n / 2**scale)) for n in shape)
    down, across = frequencies(shape, grid)
    bands = [_band_gains(down, across, k) for k in range(scale, min(scale + 2, n_scales))]
    lags = 2**scale * np.arange(-LONGEST_LAG, LONGEST_LAG + 1)
    counts = mirror_counts(grid[1])
    return Level(
        lowpass=lowpass_gain(np.hypot(down, across), scale) ** 2,
        bands=np.reshape(bands, (-1, *grid)),
        row_waves=_waves(lags[LONGEST_LAG:], down),
        column_waves=_waves(lags, np.abs(across[0, : len(counts)])) * counts,
    )


@lru_cache(maxsize=2)
def build_pyramid(shape: tuple[int, ...], n_scales: int) -> Pyramid:
    """Make the filters for images of one shape."""
    radius = np.hypot(*frequencies(shape, shape))
    return Pyramid(
        highpass=np.sqrt(1 - lowpass_gain(radius, 0) ** 2),
        levels=tuple(_level(shape, scale, n_scales) for scale in range(n_scales + 1)),
    )


def regrid(spectrum: Array, grid: tuple[int, ...]) -> Array:
    """Drop or add high frequencies on the last two axes, which resamples the image."""
    xp = namespace(spectrum)
    for axis, new in zip((-2, -1), grid, strict=True):
        old = spectrum.shape[axis]
        if new != old:
            kept = min(old, new)
            positive, _, negative = xp.split(spectrum, [(kept + 1) // 2, old - kept // 2], axis)
            gap = list(spectrum.shape)
            gap[axis] = new - kept
            spectrum = xp.concatenate([positive, xp.zeros(gap, spectrum.dtype), negative], axis)
    return spectrum


def autocovariance(half_power: Array, level: Level) -> Array:
    """Return the circular autocovariances at the 25 distinct lags of a 7×7 window, lag 0 first."""
    cosines, sines = level.row_waves
    column_cosines, column_sines = level.column_waves
    table = cosines @ half_power @ column_cosines.T - sines @ half_power @ column_sines.T
    return table.reshape(*table.shape[:-2], -1)[..., LONGEST_LAG:]
