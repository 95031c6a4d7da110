"""The formulas and the coding: everything that needs no training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

jax = pytest.importorskip("jax")

from pymc_moments.generative.learned import moments as lm  # noqa: E402
from pymc_moments.generative.learned import networks  # noqa: E402
from pymc_moments.generative.learned.coding import Limits, encode  # noqa: E402
from pymc_moments.generative.learned.training import is_ready_to_learn  # noqa: E402


def test_moments_are_the_gradient_the_input_and_the_activations():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 2))
    params = networks.start_waves(rng, x, 0)
    angle, gain, amplitude = x @ params["frequency"] + params["phase"], 0.2, params["amplitude"]
    slope = gain * amplitude * np.cos(angle)
    sines = np.sin(angle).mean(0)
    gradient = [gain * sines, x.T @ slope / 30, amplitude * sines, 1, slope.mean(0)]
    found = jax.jit(lm.mean_moments, static_argnums=0)(networks.waves, params, x)
    for block, expected in zip(found, [*gradient, x.mean(0), gain * sines], strict=True):
        assert_allclose(block, expected, atol=1e-3 * np.abs(expected).max())


def test_the_loss_is_unbiased():
    first, second = np.random.default_rng(1).normal(0.5, 1, size=(2, 20_000))
    assert abs(lm.moment_loss([first], [second], [first * 0], [1.0]) - 0.25) < 4 * 1.23 / 141


def test_weights_are_inverse_variances_and_ignore_constants():
    weigh = jax.jit(lm.block_weight)
    means = np.random.default_rng(2).normal(7, 3 / 8, size=(2000, 5))
    assert_allclose(weigh(means, 64), 1 / 9, rtol=4 * np.sqrt(2 / means.size))
    assert weigh(0.1 + 1e-9 * means, 64) == 0


def test_classifier_loss_has_its_closed_form():
    real, fake = np.full((8, 1), 2.0), np.zeros((8, 1))
    loss, accuracy = jax.jit(lm.classifier_loss, static_argnums=0)(
        lambda w, x: w * (x - 1), 3.0, real, fake, 0.25
    )
    assert_allclose(loss, np.log1p(np.exp(-3)) + 0.1 * (1 / 0.25 - 1) ** 2, rtol=1e-5)
    assert accuracy == 1


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(
    ("losses", "expected"),
    [([], False), ([1, 0.2], False), ([1, 0.05], True), ([1, 0.05, 2], True), ([1] * 10, True)],
)
def test_learning_starts_once_the_loss_has_fallen_or_time_is_up(losses, expected, unit):
    assert is_ready_to_learn([unit * loss for loss in losses], 30) == expected


def awkward_table():
    rng, n = np.random.default_rng(3), 500
    rain = rng.lognormal(size=n) * (rng.random(n) < 0.2)
    counts = np.round(rng.lognormal(3, 2, n))
    return np.column_stack(
        [rng.normal(size=n), rain, counts, rng.integers(5, size=n) / 4, np.full(n, 0.1)]
    )


def test_coding_tames_tails_and_can_be_undone():
    table = awkward_table()
    coding, coded = encode(table)
    assert np.abs(coded).max() < 4
    assert_array_equal(coding.step, [0, 0, 1, 0.25, 0])
    decoded = coding.decode(coded)
    assert_allclose(decoded[:, 0], table[:, 0])
    # Rank-coded columns are exact up to the spacing of the knots, which is at most 5 ranks here.
    for before, after in zip(table.T[1:3], decoded.T[1:3], strict=True):
        between = (before > np.minimum(before, after)[:, None]) & (
            before < np.maximum(before, after)[:, None]
        )
        assert between.sum(axis=1).max() <= 5
    assert_array_equal(decoded[:, 1] == 0, table[:, 1] == 0)
    assert_array_equal(decoded[:, 3:], table[:, 3:])


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_coding_ignores_units(unit):
    table = awkward_table()
    (plain, coded), (scaled, scaled_coded) = encode(table), encode(table * unit)
    assert_allclose(scaled_coded, coded, atol=1e-9)
    probe = np.random.default_rng(4).normal(size=table.shape)
    assert_allclose(scaled.decode(probe) / unit, plain.decode(probe), rtol=1e-9, atol=1e-9)


def test_pixels_share_one_scale_and_keep_their_own_ranges():
    images = np.random.default_rng(5).binomial(16, [[0.1, 0.5], [0.9, 0]], size=(50, 2, 2)) / 16
    flat = images.reshape(50, 4)
    coding, coded = encode(images)
    assert_allclose(coded, 3 * (flat - flat.mean(0)) / np.ptp(flat))
    assert_allclose(coding.decode(coded), flat)
    assert_allclose(coding.decode(np.full((1, 4), 9.0))[0], flat.max(0))


def test_limits_clip_and_round_but_pass_gradients():
    limits = Limits(np.zeros(3), np.full(3, 2.0), np.array([0.5, 0, 0]))
    raw = np.array([0.7, 0.7, -1])
    assert_allclose(jax.jit(limits.impose)(raw), [0.5, 0.7, 0])
    assert np.all(np.asarray(jax.jit(jax.grad(lambda x: limits.impose(x).sum()))(raw)) > 0)
