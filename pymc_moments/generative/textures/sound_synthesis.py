"""Synthesis of sound textures."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_moments.common import RandomSeed, check_fits
from pymc_moments.generative.arrays import Array, namespace
from pymc_moments.generative.textures.cochlea import (
    MODULATION_CENTERS,
    SILENCE,
    Cochlea,
    band_positions,
)
from pymc_moments.generative.textures.formulas import Families, power
from pymc_moments.generative.textures.search import (
    Goal,
    Synthesis,
    compile_loss,
    match,
    noise_stream,
    resolve_weights,
)
from pymc_moments.generative.textures.sound_statistics import (
    as_mono,
    cochlea_for,
    measure_sound,
    mend_seam,
    numbers_held,
)

# The levels and the slow modulations are the last to settle under equal weights.
DEFAULT_WEIGHTS = {"envelope_mean": 10, "modulation_power": 3}
# A steady tone has families that are zero, whose errors cannot be relative.
LEAST_SCALE = 0.01
# The starting noise follows the target's spectrum at this many points in each band.
POINTS_PER_BAND = 4
# A search takes this many times the memory of measuring its output.
SEARCH_MEMORY = 3


class _Voice(NamedTuple):
    """What turns noise into a sound of unit variance, and measures it."""

    gain: Array  # (samples // 2 + 1,)
    cochlea: Cochlea


def synthesize_sound(
    signal: ArrayLike,
    rate: float,
    *,
    duration: float | None = None,
    weights: Mapping[str, float] | None = None,
    tolerance: float = 0.02,
    max_iter: int = 2000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Synthesis:
    """Make a new sound with the texture of a given one.

    Noise is shaped until it has the sound's McDermott-Simoncelli statistics (`sound_statistics`).

    Parameters
    ----------
    signal : array_like
        At least half a second of sound in any units, with shape (samples,) or (samples, channels).
        Channels are averaged.
    rate : float
        Samples per second, of the output too.
    duration : float, optional
        Seconds of output, by default the sound's. An output shorter than both the sound and the
        slowest modulation (2 s) is cut from a longer result.
    weights : dict of str to float, optional
        Factors on the weights of families named as in `sound_statistics`. Zero frees a family.
    tolerance : float
        Stop when every family's error, relative to the family's size, is this small. The default
        is a signal-to-error ratio of 34 dB.
    max_iter : int
        Stop with a warning after this many iterations.
    random_seed : int, Generator or SeedSequence, optional
        Seed of the starting noise.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    Synthesis
        Its ``signal`` is mono, as floats in the sound's units. It is as loud as the sound, but its
        peaks can be higher. Its ``snr`` gives each family's signal-to-error ratio.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> crackle = np.random.default_rng(0).standard_t(3, 8000)
    >>> result = pmm.synthesize_sound(crackle, 4000, random_seed=0, progressbar=False)
    >>> result.signal.shape, bool(result.snr.min() >= 30)
    ((8000,), True)
    """
    mono = as_mono(signal, rate)
    length = len(mono) if duration is None else _count_samples(duration, rate)
    check_fits(
        SEARCH_MEMORY * numbers_held(length, float(rate)),
        f"A search for {length / rate:.0f} s of sound at {rate:g} Hz",
        "Pass a shorter duration, and loop the result.",
    )
    size = max(length, min(len(mono), round(float(rate) / MODULATION_CENTERS[0])))

    target = mend_seam((mono - mono.mean()) / mono.std(), rate)
    goal = _goal(target, rate, weights)
    gain, noise = _start(target, size, rate, noise_stream(random_seed))
    voice = _Voice(gain, cochlea_for(target, rate, size))
    result = match(
        _bind(goal, voice),
        noise,
        goal.weights,
        tolerance=tolerance,
        max_iter=max_iter,
        progressbar=progressbar,
    )
    return replace(result, signal=mono.mean() + mono.std() * _play(result.signal, voice)[:length])


def _count_samples(duration: float, rate: float) -> int:
    if not (isinstance(duration, numbers.Real) and 1 / rate <= duration < np.inf):
        raise ValueError(f"duration must be a positive number of seconds, got {duration!r}.")
    return round(float(duration) * float(rate))


def _goal(target: np.ndarray, rate: float, weights: Mapping[str, float] | None) -> Goal:
    values = measure_sound(target, cochlea_for(target, rate))
    scales = {name: max(np.sqrt(np.mean(value**2)), LEAST_SCALE) for name, value in values.items()}
    # Judged as one family, the loudest band would hide the errors of all the others.
    scales["band_variance"] = values["band_variance"] + 10 * SILENCE
    defaults = dict.fromkeys(values, 1) | DEFAULT_WEIGHTS
    return Goal(values, scales, resolve_weights(defaults, weights))


def _start(
    target: np.ndarray, length: int, rate: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a filter and noise that together give the target's smoothed spectrum."""
    spectrum = power(np.fft.rfft(target)) / len(target)
    old, new = band_positions(len(target), rate), band_positions(length, rate)
    _, cell, counts = np.unique(
        (POINTS_PER_BAND * old).round(), return_inverse=True, return_counts=True
    )
    centers, density = (np.bincount(cell, values) / counts for values in (old, spectrum))
    density = np.exp(np.interp(new, centers, np.log(density + SILENCE / 10)))
    # Steps follow the spectrum, but empty bands must be able to move too. And a wide band averages
    # over more values, so it needs larger steps to move its statistics as far.
    widths = np.bincount(new.round().astype(int))
    width = np.interp(new, np.arange(len(widths)), widths / widths.mean())
    gain = np.sqrt(density + 100 * SILENCE) * np.cbrt(width)
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * np.sqrt(density) / gain, length)
    gain[0] = 0
    return gain, noise.astype(np.float32)


def _play(noise: Array, voice: _Voice) -> Array:
    xp = namespace(noise)
    return xp.fft.irfft(xp.fft.rfft(noise) * voice.gain, len(noise))


def _measure(noise: Array, voice: _Voice) -> Families:
    return measure_sound(_play(noise, voice), voice.cochlea)


_bind = compile_loss(_measure)
