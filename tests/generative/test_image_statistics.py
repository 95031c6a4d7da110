import jax
import numpy as np
import pytest
import skimage.data
from numpy.testing import assert_allclose

import pymc_moments as pmm

GRAVEL = skimage.data.gravel()[:256, :256] / 255


def test_families_have_the_published_sizes():
    sizes = {name: values.size for name, values in pmm.image_statistics(GRAVEL).items()}
    assert sum(sizes.values()) == 710
    assert [sizes[f"{name}_autocorrelation"] for name in ("lowpass", "magnitude")] == [120, 384]
    assert [sizes[f"{name}_correlation"] for name in ("orientation", "scale", "phase")] == [
        24,
        48,
        96,
    ]


def test_gravel_agrees_with_plenoptic():
    # From plenoptic 2.1.1, whose spreads grow fourfold with each scale.
    found = pmm.image_statistics(GRAVEL)
    growth = 4 ** np.arange(5)
    pairs = [
        (found["pixel_kurtosis"], 2.9115),
        (found["highpass_variance"] * 1000, 0.5915),
        (found["lowpass_std"] * growth, [0.148, 0.5511, 1.8316, 4.6883, 9.6372]),
        (found["lowpass_skew"], [-0.4949, -0.3545, -0.005, 0.1664, 0.0857]),
        (found["lowpass_kurtosis"], [2.9303, 2.8633, 2.9468, 3.1616, 3.1272]),
        (
            found["lowpass_autocorrelation"][2, [0, 1, 5, 6, 7]],
            [0.664, 0.1312, 0.3992, 0.6515, 0.431],
        ),
        (found["magnitude_std"][:, 1] * growth[:4], [0.0205, 0.1097, 0.4697, 1.3974]),
        (found["magnitude_autocorrelation"][0, 0, [0, 6, 23]], [0.8997, 0.8699, 0.2268]),
        (found["scale_correlation"][:, 0, 1], [0.26, 0.2297, 0.1458]),
        (found["phase_correlation"][0, 0, [0, 4, 5, 7]], [-0.0142, -0.259, -0.1176, 0.1381]),
    ]
    for ours, theirs in pairs:
        assert_allclose(ours, theirs, rtol=5e-4, atol=2e-4)


@pytest.mark.parametrize("shape", [(128, 128), (131, 149)])
def test_a_grating_has_its_closed_form_at_any_size(shape):
    down, across = 2 * np.pi * np.divide([2, -1], shape)
    y, x = np.indices(shape)
    found = pmm.image_statistics(np.cos(down * y + across * x))
    rows, columns = (lags.ravel()[4:] for lags in np.mgrid[0:4, -3:4])
    for scale in range(5):
        expected = np.cos(2**scale * (down * rows + across * columns))
        assert_allclose(found["lowpass_autocorrelation"][scale], expected, atol=1e-4)
    assert_allclose(found["lowpass_kurtosis"][:4], 1.5, rtol=1e-4)
    assert_allclose(found["lowpass_std"][:4], 0.5**0.5, rtol=1e-4)
    assert_allclose(found["phase_correlation"], 0, atol=1e-6)  # Every band is empty.


def test_a_transposed_image_swaps_its_orientations():
    image = skimage.data.brick()[:101, :67]
    plain, turned = pmm.image_statistics(image), pmm.image_statistics(image.T)
    assert_allclose(turned["magnitude_std"], plain["magnitude_std"][:, [2, 1, 0, 3]])
    assert plain["magnitude_std"][0, 0] > 1.5 * plain["magnitude_std"][0, 2]  # Upright joints.


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(unit):
    image = skimage.data.astronaut()[:64, :70]
    plain, scaled = pmm.image_statistics(image), pmm.image_statistics(image * unit)
    degrees = {"mean": 1, "range": 1, "std": 1, "variance": 2}
    for name, values in plain.items():
        degree = degrees.get(name.split("_")[-1], 0)
        assert_allclose(scaled[name] / unit**degree, values, atol=1e-9)


def test_color_components_are_uncorrelated_and_grey_is_the_first():
    color = pmm.image_statistics(skimage.data.astronaut()[:64, :64])
    assert_allclose(color["color_correlation"], 0, atol=1e-9)
    grey = pmm.image_statistics(GRAVEL[:64, :64])
    as_color = pmm.image_statistics(np.dstack([GRAVEL[:64, :64]] * 3))
    assert_allclose(as_color["phase_correlation"][0], grey["phase_correlation"], atol=1e-3)
    assert_allclose(as_color["phase_correlation"][1:], 0, atol=1e-9)


def test_jax_computes_what_numpy_does():
    image = GRAVEL[:37, :42]
    traced = jax.jit(pmm.image_statistics)(image)
    for name, values in pmm.image_statistics(image).items():
        assert isinstance(values, np.ndarray | np.floating)
        assert_allclose(traced[name], values, atol=1e-5)


@pytest.mark.parametrize("function", ["image_statistics", "synthesize_image"])
@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.full((64, 64), 0.1), {}, "constant"),
        (np.full((64, 64, 3), [9, 0, 200]), {}, "constant"),
        (np.where(GRAVEL > 0.8, np.nan, GRAVEL), {}, "NaN"),
        (GRAVEL[:31], {}, "too small.*32 pixels"),
        (GRAVEL[:100], {"n_scales": 4}, "at most 3"),
        (GRAVEL, {"n_scales": 1}, "at least 2"),
        (np.broadcast_to(0, (30_000, 40_000, 3)), {}, "limit.*Crop or shrink"),
        (GRAVEL[0], {}, "must have shape"),
        (np.stack([GRAVEL] * 3), {}, "channels last"),
    ],
)
def test_bad_images_are_refused(function, image, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(pmm, function)(image, **options)
