"""The texture statistics of McDermott and Simoncelli (2011)."""

import numbers

import numpy as np
from numpy.typing import ArrayLike

from pymc_moments.common import check_fits
from pymc_moments.generative.arrays import Array, as_finite, is_traced, namespace
from pymc_moments.generative.textures.cochlea import (
    ENVELOPE_RATE,
    Cochlea,
    build_cochlea,
    count_bands,
    listen,
)
from pymc_moments.generative.textures.formulas import Families, power, shape_moments

BAND_OFFSETS = (1, 2, 3, 5, 8, 11, 16, 21)
MODULATION_OFFSETS = (1, 2)
# An envelope that varies by less than this share of its mean counts as steady.
STEADY = 1e-3
FADE_SECONDS = 0.01
LEAST_DURATION, LEAST_RATE, MOST_CHANNELS = 0.5, 1000, 8
# The memory that measuring takes for each sample, and for each frame of each band's envelope.
NUMBERS_PER_SAMPLE, NUMBERS_PER_FRAME = 12, 45


def sound_statistics(signal: ArrayLike, rate: float) -> Families:
    """Measure the McDermott-Simoncelli texture statistics of a sound.

    The sound is measured with NumPy, so the function needs no JAX and is safe as the ``summary``
    of an ABC model on several cores. JAX can differentiate it too.

    Parameters
    ----------
    signal : array_like
        At least half a second of sound, with shape (samples,) or (samples, channels). Channels
        are averaged.
    rate : float
        Samples per second.

    Returns
    -------
    dict of str to ndarray
        One array for each family. There are 32 cochlear bands at 20 kHz, more at higher rates and
        fewer at lower ones. Modulation filters slower than one cycle per sound are left out.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> statistics = pmm.sound_statistics(np.random.default_rng(0).random(40_000), 20_000)
    >>> statistics["modulation_power"].shape
    (32, 20)
    """
    mono = as_mono(signal, rate)
    return measure_sound(mend_seam(mono, rate), cochlea_for(mono, rate))


def cochleagram(signal: ArrayLike, rate: float) -> Array:
    """Compute the compressed envelopes of a sound's cochlear bands.

    Parameters
    ----------
    signal, rate
        As for `sound_statistics`.

    Returns
    -------
    ndarray
        Shape (bands, frames), from the lowest band up, at 400 frames a second or slightly more.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> pmm.cochleagram(np.random.default_rng(0).random(20_000), 20_000).shape
    (32, 400)
    """
    mono = as_mono(signal, rate)
    return _waveforms(listen(mend_seam(mono, rate), cochlea_for(mono, rate)).envelopes)


def cochlea_for(mono: Array, rate: float, length: int | None = None) -> Cochlea:
    """Make the filters that suit this sound, for signals of its own length or another."""
    return build_cochlea(length or len(mono), float(rate), slowest=float(rate) / len(mono))


def numbers_held(length: int, rate: float) -> float:
    """Estimate the memory that it takes to measure a sound, in numbers of 8 bytes."""
    n_frames = count_bands(rate) * ENVELOPE_RATE * length / rate
    return NUMBERS_PER_SAMPLE * length + NUMBERS_PER_FRAME * n_frames


def as_mono(signal: Array, rate: float) -> Array:
    """Check a sound and its rate, and average its channels."""
    if not (isinstance(rate, numbers.Real) and LEAST_RATE <= rate < np.inf):
        raise ValueError(
            f"rate must be the number of samples per second, at least {LEAST_RATE}, such as 44100. "
            f"Got {rate!r}."
        )
    length = max(np.shape(signal), default=0)
    check_fits(
        numbers_held(length, float(rate)),
        f"Measuring {length / rate:.0f} s of sound at {rate:g} Hz",
        "Cut it: a few seconds describe most textures.",
    )
    samples = signal if is_traced(signal) else as_finite("signal", signal)
    if not (samples.ndim == 1 or (samples.ndim == 2 and 1 <= samples.shape[1] <= MOST_CHANNELS)):
        raise ValueError(
            f"signal must have shape (samples,) or (samples, channels) with 1 to {MOST_CHANNELS} "
            f"channels, got {samples.shape}. If the channels come first, transpose it."
        )
    if len(samples) < LEAST_DURATION * rate:
        raise ValueError(
            f"signal lasts {len(samples) / rate:.3g} s ({len(samples)} samples at {rate:g} Hz), "
            f"too short for the filters, which need {LEAST_DURATION} s. Use a longer recording."
        )
    mono = samples if samples.ndim == 1 else samples.mean(1)
    if not is_traced(mono):
        _check_audible(mono, samples)
    return mono


def _check_audible(mono: np.ndarray, samples: np.ndarray) -> None:
    loudest = np.ptp(samples, axis=0).max()
    if loudest == 0:
        raise ValueError(
            f"signal is silent (its value is {mono[0]:g} throughout), so it has no texture to "
            "measure. Use a recording with sound in it."
        )
    if np.ptp(mono) < 0.01 * loudest:  # Rounding keeps opposite channels from cancelling exactly.
        raise ValueError("The channels of signal cancel into silence. Pass one of them.")


def mend_seam(mono: Array, rate: float) -> Array:
    """Fade a sound in and out if the FFT, which joins its ends, would hear a click there.

    The join counts as a click if it bends much more sharply than any point of the sound itself.
    """
    xp = namespace(mono)
    bends = xp.abs(xp.roll(mono, 1) - 2 * mono + xp.roll(mono, -1))
    is_click = xp.maximum(bends[0], bends[-1]) > 1.5 * bends[1:-1].max()
    seconds_in = np.minimum(np.arange(len(mono)), np.arange(len(mono))[::-1]) / rate
    fade = np.sin(np.pi / 2 * np.minimum(seconds_in / FADE_SECONDS, 1)) ** 2
    return xp.where(is_click, (mono - mono.mean()) * fade, mono)


def measure_sound(signal: Array, cochlea: Cochlea) -> Families:
    """Compute every family."""
    xp = namespace(signal)
    band_variance, coefficients, silence = listen(signal, cochlea)
    mean = coefficients[:, 0].real
    centered = _waveforms(coefficients) - mean[:, None]
    variance = (centered**2).mean(-1)
    # Ratios would describe rounding error in a band that is all but silent, such as one above a
    # codec's cut-off. This divisor takes them to zero there, and is 1 elsewhere.
    muting = 1 + (3 * silence / band_variance) ** 2

    def divisor(variances: Array) -> Array:
        return (xp.sqrt(variances.T + (STEADY * mean) ** 2) * muting).T

    std = divisor(variance)
    skew, kurtosis = shape_moments(centered, std)
    covariance = xp.einsum("it,jt->ij", centered, centered) / centered.shape[1]
    correlation = covariance / xp.outer(std, std)
    octave_std = divisor(power(coefficients) @ (cochlea.octaves**2).T)
    return {
        "band_variance": band_variance,
        "envelope_mean": mean,
        "envelope_variation": variance / (mean * muting) ** 2,
        "envelope_skew": skew,
        "envelope_kurtosis": kurtosis,
        "envelope_correlation": xp.concatenate([correlation.diagonal(k) for k in BAND_OFFSETS]),
        "modulation_power": power(coefficients) @ cochlea.modulation.T / std[:, None] ** 2,
        "modulation_across_bands": _across_bands(coefficients, cochlea.octaves, octave_std),
        "modulation_within_bands": _within_bands(coefficients, cochlea.octaves, octave_std),
    }


def _waveforms(coefficients: Array) -> Array:
    return namespace(coefficients).fft.irfft(coefficients) * 2 * (coefficients.shape[-1] - 1)


def _across_bands(coefficients: Array, octaves: Array, std: Array) -> Array:
    """Correlate each modulation octave but the slowest between nearby cochlear bands."""
    correlations = []
    for k in MODULATION_OFFSETS:
        cross_spectrum = (coefficients[:-k].conj() * coefficients[k:]).real
        correlations.append(cross_spectrum @ (octaves**2).T / (std[:-k] * std[k:]))
    return namespace(std).concatenate(correlations)[:, 1:]


def _within_bands(coefficients: Array, octaves: Array, std: Array) -> Array:
    """Correlate neighbouring modulation octaves, which tells sudden onsets from sudden endings."""
    xp = namespace(coefficients)
    n_frames = 2 * (coefficients.shape[-1] - 1)
    analytic = xp.fft.ifft(coefficients[:, None] * octaves * (n_frames / std[..., None]), n_frames)
    slow, fast = analytic[:, :-1], analytic[:, 1:]
    # Doubling its phase brings the slower octave to the frequency of the faster one.
    doubled = slow * slow * (1 / xp.sqrt(power(slow) + STEADY**2))
    correlation = (doubled.conj() * fast).mean(-1)
    return xp.stack([correlation.real, correlation.imag], -1)
