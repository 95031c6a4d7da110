import sys

import numpy as np
import pytest
import skimage.data
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pymc_moments as pmm
from benchmarks.textures import likeness
from examples import image_texture

# Most tests share one output size and number of scales, and so one compilation.
GRAVEL = skimage.data.gravel()[:48, :48]


def run(image, shape=(64, 64), **options):
    return pmm.synthesize_image(
        image, shape=shape, **{"random_seed": 0, "progressbar": False} | options
    )


def assert_same_texture(found, target):
    wanted = pmm.image_statistics(target)
    got = pmm.image_statistics(found, n_scales=len(wanted["lowpass_std"].T) - 1)
    for name, values in wanted.items():
        if name.endswith(("correlation", "skew")):
            assert np.sqrt(np.mean((got[name] - values) ** 2)) < 3e-3, name
        elif name != "pixel_range":
            assert_allclose(got[name], values, rtol=1e-2, err_msg=name)
    assert (found.min((0, 1)) >= target.min((0, 1))).all()
    assert (found.max((0, 1)) <= target.max((0, 1))).all()


@pytest.fixture(scope="module")
def result():
    return run(GRAVEL.astype(float))


def test_a_larger_image_has_the_targets_statistics(result):
    assert result.converged
    assert result.signal.shape == (64, 64)
    assert_same_texture(result.signal, GRAVEL)


def test_seeds_give_different_images(result):
    assert likeness(run(GRAVEL, random_seed=1).signal, result.signal) < 0.6


def test_the_dtype_is_kept_and_does_not_change_the_image(result):
    assert_array_equal(run(GRAVEL).signal, result.signal.round().astype(np.uint8), strict=True)
    assert_array_equal(run(GRAVEL.astype("f4")).signal, result.signal.astype("f4"), strict=True)
    assert run(GRAVEL > 128, tolerance=0.1).signal.dtype == bool


@pytest.mark.parametrize("unit", [2.0**-40, 2.0**40])
def test_units_do_not_matter(result, unit):
    assert_allclose(run(GRAVEL * unit).signal / unit, result.signal)


def test_an_output_smaller_than_the_filters_is_cut_from_a_larger_one():
    small, full = (run(GRAVEL, shape, tolerance=100) for shape in [(9, 64), (32, 64)])
    assert_array_equal(small.signal, full.signal[:9])


def test_color_with_constant_alpha_and_an_odd_size():
    color = skimage.data.immunohistochemistry()[100:140, :50] / 255
    result = run(np.dstack([color, np.ones((40, 50))]), (67, 75))
    assert result.signal.shape == (67, 75, 4)
    assert (result.signal[..., 3] == 1).all()
    assert_same_texture(result.signal[..., :3], color)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (64, "rows, columns"),
        ((64, 64, 3), "without channels"),
        ((0, 9), "at least 1"),
        ((10**5, 10**5), "limit"),
    ],
)
def test_bad_shapes_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        run(GRAVEL, shape)


def test_the_example_turns_a_file_into_a_file(tmp_path, monkeypatch, result):
    source, output = tmp_path / "in.png", tmp_path / "new" / "out.png"
    Image.fromarray(GRAVEL).save(source)
    monkeypatch.setattr(sys, "argv", ["", str(source), "--shape", "64", "64", f"--output={output}"])
    image_texture.main()
    assert_array_equal(image_texture.read(output), result.signal.round())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gravel", "brick", "grass"])
def test_photographs_are_matched_and_not_copied(name):
    target = getattr(skimage.data, name)()[:256, :256] / 255
    result = run(target, None)
    assert result.converged
    assert_same_texture(result.signal, target)
    assert likeness(result.signal, target) < 0.5
