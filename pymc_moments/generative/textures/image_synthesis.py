"""Synthesis of image textures."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pymc_moments.common import RandomSeed, check_count, check_fits
from pymc_moments.generative.arrays import Array, namespace
from pymc_moments.generative.textures.formulas import Families, power
from pymc_moments.generative.textures.image_statistics import (
    RESIDUAL_SIDE,
    VARIANCE_FLOOR,
    as_channels,
    choose_scales,
    measure_image,
    principal_colors,
)
from pymc_moments.generative.textures.pyramid import (
    Pyramid,
    build_pyramid,
    frequencies,
    lowpass_gain,
)
from pymc_moments.generative.textures.search import (
    Goal,
    Synthesis,
    compile_loss,
    match,
    noise_stream,
    resolve_weights,
)

# Noise that starts weaker than the target seldom leaves its range.
START_CONTRAST = 0.5
# Few pixels leave the range, so their mean square needs a large weight to count.
RANGE_WEIGHT = 10
# The spread of a band with less than this share of the image's is matched in absolute terms.
FAINT = 0.05
# The memory of a search, in numbers of 8 bytes: the filters, and what each channel adds.
NUMBERS_PER_PIXEL, NUMBERS_PER_VALUE = 30, 70


class _Canvas(NamedTuple):
    """What turns noise into an image, and measures it. Channels are centred, in one unit."""

    gains: Array  # (components, rows, columns // 2 + 1)
    axes: Array  # (components, channels)
    low: Array  # (channels, 1, 1)
    high: Array
    pyramid: Pyramid


def synthesize_image(
    image: ArrayLike,
    *,
    shape: tuple[int, int] | None = None,
    n_scales: int | None = None,
    weights: Mapping[str, float] | None = None,
    tolerance: float = 7e-4,
    max_iter: int = 3000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Synthesis:
    """Make a new image with the texture of a given one.

    Noise is shaped until it has the image's Portilla-Simoncelli statistics (`image_statistics`).
    Its pixels stay within the image's range, and it tiles without seams.

    Parameters
    ----------
    image : array_like
        Shape (rows, columns), or (rows, columns, channels) with up to four channels, in any units.
        Each side needs at least 32 pixels.
    shape : (int, int), optional
        Rows and columns of the output, by default the image's. A side shorter than the coarsest
        filters (128 pixels with four scales) is cut from a larger result.
    n_scales : int, optional
        Scales of the pyramid, by default 4 or as many as fit. More capture larger structures.
    weights : dict of str to float, optional
        Factors on the weights of families named as in `image_statistics`. Zero frees a family.
    tolerance : float
        Stop when every family's error is this small. Errors of variances, standard deviations and
        kurtoses are relative, and those of correlations and skews absolute.
    max_iter : int
        Stop with a warning after this many iterations.
    random_seed : int, Generator or SeedSequence, optional
        Seed of the starting noise.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    Synthesis
        Its ``signal`` has the image's channels, units and dtype. Its ``errors`` are measured
        before the final clipping to the range and rounding to the dtype.

    Examples
    --------
    >>> import pymc_moments as pmm
    >>> from skimage.data import gravel
    >>> patch = gravel()[:48, :48]
    >>> result = pmm.synthesize_image(patch, shape=(64, 64), random_seed=0, progressbar=False)
    >>> result.signal.shape, result.signal.dtype
    ((64, 64), dtype('uint8'))
    """
    channels = as_channels(image)
    n_scales = choose_scales(channels.shape[1:], n_scales)
    rows, columns = channels.shape[1:] if shape is None else _check_shape(shape)
    size = tuple(max(side, RESIDUAL_SIDE * 2**n_scales) for side in (rows, columns))
    check_fits(
        (NUMBERS_PER_PIXEL + NUMBERS_PER_VALUE * len(channels)) * prod(size),
        f"A search for an image of shape {size}",
        "Pass a smaller shape, and tile the result.",
    )

    mean = channels.mean((1, 2), keepdims=True)
    unit = (channels - mean).std()
    target = (channels - mean) / unit
    variances, axes = principal_colors(target)
    axes = axes[variances > VARIANCE_FLOOR]
    goal = _goal(target, axes, n_scales, weights)
    canvas = _canvas(target, axes, size, n_scales)
    noise = noise_stream(random_seed).standard_normal((len(axes), *size), np.float32)
    result = match(
        _bind(goal, canvas),
        START_CONTRAST * noise,
        goal.weights,
        tolerance=tolerance,
        max_iter=max_iter,
        progressbar=progressbar,
    )
    painted = mean + unit * _paint(result.signal, canvas)[:, :rows, :columns]
    return replace(result, signal=_like(np.asarray(image), painted))


def _check_shape(shape: tuple[int, int]) -> tuple[int, int]:
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (rows, columns), without channels, got {shape!r}.")
    return check_count("shape[0]", shape[0]), check_count("shape[1]", shape[1])


def _goal(
    target: np.ndarray, axes: np.ndarray, n_scales: int, weights: Mapping[str, float] | None
) -> Goal:
    values = measure_image(target, axes, build_pyramid(target.shape[1:], n_scales))
    values["pixel_range"] = np.zeros(())  # No excess: see _measure.
    scales = {}
    for name, value in values.items():
        least = FAINT**2 if name.endswith("variance") else FAINT if name.endswith("std") else 1
        scales[name] = np.maximum(np.abs(value), least)
    # Equal weights on families slow the large ones down, and equal weights on statistics the
    # small ones. This lies midway.
    defaults = {name: value.size**0.5 for name, value in values.items()}
    defaults["pixel_range"] = RANGE_WEIGHT
    return Goal(values, scales, resolve_weights(defaults, weights))


def _canvas(target: np.ndarray, axes: np.ndarray, size: tuple[int, ...], n_scales: int) -> _Canvas:
    components = np.tensordot(axes, target, 1)
    return _Canvas(
        gains=np.stack([_step_gain(component, size, n_scales) for component in components]),
        axes=axes,
        low=target.min((1, 2), keepdims=True),
        high=target.max((1, 2), keepdims=True),
        pyramid=build_pyramid(size, n_scales),
    )


def _octaves(shape: tuple[int, ...], n_scales: int) -> list[np.ndarray]:
    """Split the frequency plane into the pyramid's rings, which sum to 1."""
    radius = np.hypot(*frequencies(shape, shape))
    below = [lowpass_gain(radius, scale) ** 2 for scale in range(n_scales + 1)]
    return [outer - inner for outer, inner in pairwise([np.ones(shape), *below, np.zeros(shape)])]


def _step_gain(component: np.ndarray, size: tuple[int, ...], n_scales: int) -> np.ndarray:
    """Return a filter on the noise that makes every scale's statistics equally sensitive to it.

    Their sensitivity is inverse to the scale's contrast, so that contrast is the gain.
    """
    spectrum = power(np.fft.fft2(component) / component.size)
    rings = zip(_octaves(component.shape, n_scales), _octaves(size, n_scales), strict=True)
    gain = sum(np.sqrt(np.vdot(spectrum, old) + VARIANCE_FLOOR) * new for old, new in rings)
    return (gain * component.std() / np.sqrt(np.mean(gain**2)))[:, : size[1] // 2 + 1]


def _paint(noise: Array, canvas: _Canvas) -> Array:
    xp = namespace(noise)
    components = xp.fft.irfft2(xp.fft.rfft2(noise) * canvas.gains, noise.shape[1:])
    return xp.tensordot(canvas.axes.T, components, 1)


def _measure(noise: Array, canvas: _Canvas) -> Families:
    channels = _paint(noise, canvas)
    # The minimum and maximum would move one pixel a step, and clipping would freeze pixels for
    # good. So every pixel outside the target's range is pulled back by its excess.
    excess = channels - channels.clip(canvas.low, canvas.high)
    return measure_image(channels, canvas.axes, canvas.pyramid) | {"pixel_range": excess}


_bind = compile_loss(_measure)


def _like(image: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Give the result the layout and dtype of the user's image, within its exact range."""
    pixels = channels[0] if image.ndim == 2 else channels.transpose(1, 2, 0)
    pixels = np.clip(pixels, image.min((0, 1)), image.max((0, 1)))
    return np.ascontiguousarray(pixels if image.dtype.kind == "f" else pixels.round(), image.dtype)
