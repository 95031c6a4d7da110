"""The texture statistics of Portilla and Simoncelli (2000)."""

from collections import defaultdict
from math import log2, prod

import numpy as np
from numpy.typing import ArrayLike

from pymc_moments.common import check_count, check_fits
from pymc_moments.generative.arrays import Array, as_finite, is_traced, namespace
from pymc_moments.generative.textures.formulas import Families, power, shape_moments
from pymc_moments.generative.textures.pyramid import (
    N_ORIENTATIONS,
    Level,
    Pyramid,
    autocovariance,
    build_pyramid,
    regrid,
)

# A band with less than this share of the image's variance counts as empty: its correlations
# fade to zero, where they would otherwise describe rounding error.
VARIANCE_FLOOR = 1e-6
# The low-pass residual must be wider than the 7×7 window of lags.
RESIDUAL_SIDE = 8
FEWEST_SCALES, DEFAULT_SCALES = 2, 4
# The filters and their responses, for each channel of each pixel.
NUMBERS_PER_VALUE = 60


def image_statistics(image: ArrayLike, *, n_scales: int | None = None) -> Families:
    """Measure the Portilla-Simoncelli texture statistics of an image.

    The image is treated as periodic. It is measured with NumPy, so the function needs no JAX
    and is safe as the ``summary`` of an ABC model on several cores. JAX can differentiate it too.

    Parameters
    ----------
    image : array_like
        Shape (rows, columns), or (rows, columns, channels) with up to four channels. Each side
        needs at least 32 pixels.
    n_scales : int, optional
        Scales of the steerable pyramid. The default is 4, or as many as fit in an image with a
        side under 128 pixels.

    Returns
    -------
    dict of str to ndarray
        One array for each family: 710 numbers in all for a grey image and four scales. For a
        colour image the first axis is the channel (pixel families) or the principal component of
        the colours (pyramid families), and three ``color_`` families link the components.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> statistics = pmm.image_statistics(np.random.default_rng(0).random((128, 128)))
    >>> sum(family.size for family in statistics.values())
    710
    """
    channels = as_channels(image)
    pyramid = build_pyramid(channels.shape[1:], choose_scales(channels.shape[1:], n_scales))
    _, axes = principal_colors(channels)
    families = measure_image(channels, axes, pyramid)
    if np.ndim(image) == 2:
        return {name: values[0] for name, values in families.items()}
    return families


def as_channels(image: Array) -> Array:
    """Check an image, and return it with shape (channels, rows, columns)."""
    check_fits(
        NUMBERS_PER_VALUE * prod(np.shape(image)),
        f"Measuring an image of shape {np.shape(image)}",
        "Crop or shrink it: a piece of 256×256 pixels describes most textures.",
    )
    pixels = image if is_traced(image) else as_finite("image", image)
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and 1 <= pixels.shape[2] <= 4)):
        raise ValueError(
            "image must have shape (rows, columns) or (rows, columns, channels) with 1 to 4 "
            f"channels, got {pixels.shape}. Pass one image, with its channels last."
        )
    smallest = RESIDUAL_SIDE * 2**FEWEST_SCALES
    if min(pixels.shape[:2]) < smallest:
        raise ValueError(
            f"image of shape {pixels.shape} is too small for the filters, which need at least "
            f"{smallest} pixels a side. Use a larger piece of the texture."
        )
    if not is_traced(pixels) and (pixels == pixels[0, 0]).all():
        raise ValueError(
            f"image is constant (every pixel is {pixels[0, 0]}), so it has no texture to "
            "measure. Use an image whose pixels vary."
        )
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def choose_scales(shape: tuple[int, ...], n_scales: int | None) -> int:
    """Return the number of scales, checking that they fit in the image."""
    most = int(log2(min(shape) / RESIDUAL_SIDE))
    if n_scales is None:
        return min(most, DEFAULT_SCALES)
    n_scales = check_count("n_scales", n_scales, FEWEST_SCALES)
    if n_scales > most:
        raise ValueError(
            f"image of shape {shape} is too small for n_scales={n_scales}. Use at most {most} "
            "scales, or double the image's shorter side for each further scale."
        )
    return n_scales


def principal_colors(channels: Array) -> tuple[Array, Array]:
    """Return the variances and axes (as rows) of the colours' components, the largest first."""
    xp = namespace(channels)
    variances, axes = xp.linalg.eigh(xp.atleast_2d(xp.cov(_flat(channels), bias=True)))
    # Eigenvectors have no sign of their own. These weights are far from perpendicular to the
    # usual luminance and opponent axes, so similar images get the same signs.
    signs = xp.where(3.0 ** np.arange(len(axes)) @ axes < 0, -1, 1)
    return variances[::-1], (axes * signs).T[::-1]


def measure_image(channels: Array, axes: Array, pyramid: Pyramid) -> Families:
    """Compute every family, with the channel or the colour component as its first axis."""
    xp = namespace(channels)
    pixels = _flat(channels)
    mean = pixels.mean(-1)
    centered = pixels - mean[:, None]
    floor = VARIANCE_FLOOR * (centered**2).mean()
    std = _std(centered, floor)
    skew, kurtosis = shape_moments(centered, std)
    components = axes @ centered
    spectrum = xp.fft.fft2(components.reshape(-1, *channels.shape[1:])) / pixels.shape[1]
    families = {
        "pixel_mean": mean,
        "pixel_variance": std**2,
        "pixel_skew": skew,
        "pixel_kurtosis": kurtosis,
        "pixel_range": xp.stack([pixels.min(-1), pixels.max(-1)], -1),
        "highpass_variance": _flat(power(spectrum) * pyramid.highpass**2).sum(-1) + floor,
    }
    if len(axes) > 1:
        families["color_correlation"] = _pair_correlations(components, _std(components, floor))

    by_scale = defaultdict(list)
    for level in pyramid.levels:
        spectrum = regrid(spectrum, level.lowpass.shape)
        found = _lowpass_statistics(spectrum, level, floor)
        if len(level.bands):
            found |= _band_statistics(spectrum, level, floor)
        for name, values in found.items():
            by_scale[name].append(values)
    return families | {name: xp.stack(values, 1) for name, values in by_scale.items()}


def _lowpass_statistics(spectrum: Array, level: Level, floor: Array) -> Families:
    """Describe the image rebuilt from this scale and all coarser ones."""
    xp = namespace(spectrum)
    grid = level.lowpass.shape
    half = (spectrum * level.lowpass)[..., : grid[1] // 2 + 1]
    covariance = autocovariance(power(half), level)
    std = xp.sqrt(covariance[..., 0] + floor)
    skew, kurtosis = shape_moments(_flat(xp.fft.irfft2(half, grid)) * prod(grid), std)
    return {
        "lowpass_std": std,
        "lowpass_skew": skew,
        "lowpass_kurtosis": kurtosis,
        "lowpass_autocorrelation": covariance[..., 1:] / std[..., None] ** 2,
    }


def _band_statistics(spectrum: Array, level: Level, floor: Array) -> Families:
    """Describe one scale's oriented bands, and their links to the next coarser scale."""
    xp = namespace(spectrum)
    grid = level.lowpass.shape
    # A factor i makes the real part of a band the response of the odd, edge-finding filter.
    spectrum = spectrum[:, None] * (1j * prod(grid))

    def respond(filters: Array) -> tuple[Array, Array, Array]:
        bands = _flat(xp.fft.ifft2(spectrum * filters))
        real, imag = bands.real, bands.imag
        return real, imag, xp.sqrt(real**2 + imag**2 + floor)

    real, _, magnitude = respond(level.bands[:N_ORIENTATIONS])
    magnitude = _center(magnitude)
    half_power = power(xp.fft.rfft2(magnitude.reshape(len(spectrum), -1, *grid)))
    covariance = autocovariance(half_power, level) / prod(grid) / prod(grid)
    std, real_std = xp.sqrt(covariance[..., 0] + floor), _std(real, floor)
    found = {
        "magnitude_std": std,
        "magnitude_autocorrelation": covariance[..., 1:] / std[..., None] ** 2,
        "orientation_correlation": _pair_correlations(magnitude, std),
    }
    if len(spectrum) > 1:
        found["color_band_correlation"] = _pair_correlations(real.swapaxes(0, 1), real_std.T).T
        found["color_magnitude_correlation"] = _pair_correlations(magnitude.swapaxes(0, 1), std.T).T
    if len(level.bands) > N_ORIENTATIONS:
        x, y, parent = respond(level.bands[N_ORIENTATIONS:])
        # The coarser band turns half as fast, so its phase is doubled before the comparison.
        doubled = (x**2 - y**2) / parent, 2 * x * y / parent
        parent = _center(parent)
        found["scale_correlation"] = _correlations(magnitude, std, parent, _std(parent, floor))
        found["phase_correlation"] = xp.concatenate(
            [_correlations(real, real_std, part, _std(part, floor)) for part in doubled], -1
        )
    return found


def _flat(images: Array) -> Array:
    return images.reshape(*images.shape[:-2], -1)


def _center(rows: Array) -> Array:
    return rows - rows.mean(-1, keepdims=True)


def _std(centered: Array, floor: Array) -> Array:
    return namespace(centered).sqrt((centered**2).mean(-1) + floor)


def _correlations(first: Array, first_std: Array, second: Array, second_std: Array) -> Array:
    # Scaling the products, not the rows, saves several passes over the image.
    covariance = namespace(first).einsum("...in,...jn->...ij", first, second) / first.shape[-1]
    return covariance / (first_std[..., :, None] * second_std[..., None, :])


def _pair_correlations(rows: Array, std: Array) -> Array:
    first, second = np.triu_indices(rows.shape[-2], 1)
    return _correlations(rows, std, rows, std)[..., first, second]
