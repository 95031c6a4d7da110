"""The cochlear and modulation filters of the sound model, for any sample rate and length."""

from functools import lru_cache
from itertools import groupby
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len

from pymc_moments.generative.arrays import Array, namespace
from pymc_moments.generative.textures.formulas import mirror_counts, power

ENVELOPE_RATE = 400
COMPRESSION = 0.3
MODULATION_CENTERS = np.geomspace(0.5, 200, 20)
MODULATION_Q = 2
OCTAVE_CENTERS = 100 / 2.0 ** np.arange(6, -1, -1)
# A band is sampled at this multiple of its width or more, since compressing its envelope adds
# harmonics that would alias.
OVERSAMPLING = 3
# Silence lies 60 dB under the sound's power. Rumble below 50 Hz, which is hard to hear however
# strong, is left out of that power.
SILENCE, RUMBLE = 1e-6, 50


class BandGroup(NamedTuple):
    """Neighbouring cochlear bands that are sampled at one rate."""

    bins: Array  # (bands, width): which bins of the sound's spectrum each band reads
    gains: Array  # (bands, samples): the filter on those bins, then zeros


class Cochlea(NamedTuple):
    """Every filter for sounds of one length and sample rate."""

    hearing: Array  # (bins,): turns the power of the spectrum into variance without rumble
    groups: tuple[BandGroup, ...]
    modulation: Array  # (filters, envelope bins): power gains, counting negative frequencies
    octaves: Array  # (filters, envelope bins): amplitude gains


class Response(NamedTuple):
    """What the cochlea makes of a sound."""

    variances: Array  # (bands,)
    envelopes: Array  # (bands, envelope bins): Fourier coefficients
    silence: Array  # The power added to every band, so that compression stays smooth at zero.


def erb_number(hertz: Array) -> Array:
    """Count the auditory filter widths below a frequency (Glasberg and Moore, 1990)."""
    return 9.265 * np.log1p(hertz / (24.7 * 9.265))


def band_positions(length: int, rate: float) -> np.ndarray:
    """Place each bin of a sound's spectrum on a scale where band k has its centre at k.

    The centres are evenly spaced in ERB. At a rate of 20 kHz there are 30 bands between a low-pass
    at 20 Hz and a high-pass at 10 kHz. Other rates keep these centres, and as many as fit.
    """
    return np.clip(_position(np.fft.rfftfreq(length, 1 / rate)), 0, count_bands(rate) - 1)


def count_bands(rate: float) -> int:
    """Count the bands whose centres lie at or below the Nyquist frequency."""
    return int(round(_position(rate / 2), 9)) + 1


def _position(hertz: Array) -> Array:
    first = erb_number(20)
    return (erb_number(hertz) - first) / ((erb_number(10_000) - first) / 31)


def _half_cosine(offset: np.ndarray) -> np.ndarray:
    return np.cos(np.pi / 2 * offset, where=np.abs(offset) < 1, out=np.zeros_like(offset))


def _band_groups(length: int, rate: float, n_frames: int) -> tuple[BandGroup, ...]:
    """Shift each band down to 0 Hz, which keeps its envelope and needs far fewer samples."""
    positions, counts = band_positions(length, rate), mirror_counts(length)
    n_bands = count_bands(rate)
    supports = [np.flatnonzero(np.abs(positions - band) < 1) for band in range(n_bands)]

    def n_samples(band: int) -> int:
        return n_frames * 2 ** max(1, ceil(log2(OVERSAMPLING * len(supports[band]) / n_frames)))

    groups = []
    for size, members in groupby(range(n_bands), n_samples):
        bands = list(members)
        bins = np.zeros((len(bands), max(len(supports[band]) for band in bands)), int)
        shifted = np.zeros((len(bands), size))
        for row, band in enumerate(bands):
            support = supports[band]
            bins[row, : len(support)] = support
            # Neighbouring half cosines overlap so that their squares sum to 1.
            gain = _half_cosine(positions[support] - band)
            shifted[row, : len(support)] = gain * counts[support] * size / length
        groups.append(BandGroup(bins, shifted))
    return tuple(groups)


@lru_cache(maxsize=2)
def build_cochlea(length: int, rate: float, slowest: float) -> Cochlea:
    """Make the filters for one length and rate, with no modulation filter under `slowest` Hz."""
    duration = length / rate
    n_frames = 2 * next_fast_len(round(ENVELOPE_RATE * duration / 2))
    hertz = np.arange(n_frames // 2 + 1) / duration
    centers = MODULATION_CENTERS[slowest <= MODULATION_CENTERS, None]
    modulation = _half_cosine(MODULATION_Q * (hertz / centers - 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        octaves = _half_cosine(np.log2(hertz / OCTAVE_CENTERS[:, None]))
    hearing = 1 - 1 / (1 + (np.fft.rfftfreq(length, 1 / rate) / RUMBLE) ** 4)
    return Cochlea(
        hearing=hearing * mirror_counts(length) / length**2,
        groups=_band_groups(length, rate, n_frames),
        modulation=modulation**2 * mirror_counts(n_frames),
        octaves=octaves,
    )


def listen(signal: Array, cochlea: Cochlea) -> Response:
    """Split a sound into bands, and take their compressed envelopes."""
    xp = namespace(signal)
    spectrum = xp.fft.rfft(signal - signal.mean())
    silence = SILENCE * (power(spectrum) * cochlea.hearing).sum()
    n_bins = cochlea.octaves.shape[1]
    variances, envelopes = [], []
    for bins, gains in cochlea.groups:
        width, size = bins.shape[1], gains.shape[1]
        intensity = power(xp.fft.ifft(spectrum[bins] * gains[:, :width], size)) + silence
        compressed = xp.exp(COMPRESSION / 2 * xp.log(intensity))
        variances.append(intensity.mean(-1) / 2)
        envelopes.append(xp.fft.rfft(compressed)[:, :n_bins] / size)
    return Response(xp.concatenate(variances), xp.concatenate(envelopes), silence)
