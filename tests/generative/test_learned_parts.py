"""The formulas, the coding and the example's reader: everything that needs no training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

jax = pytest.importorskip("jax")

from examples.digits import read_table  # noqa: E402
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


def test_limits_clip_and_round_but_pass_gradients():
    limits = Limits(np.zeros(3), np.full(3, 2.0), np.array([0.5, 0, 0]))
    raw = np.array([0.7, 0.7, -1])
    assert_allclose(jax.jit(limits.impose)(raw), [0.5, 0.7, 0])
    assert np.all(np.asarray(jax.jit(jax.grad(lambda x: limits.impose(x).sum()))(raw)) > 0)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b\n1,2.5\n-3,4\n", {}),
        ("\ufeff\r\na\t b\t\r\n1\t2.5\t\r\n\t\t\r\n−3\t4e0\t\r\n", {}),
        ("Survey\na;b\n1;2,5\n-3;4\n", {"skip": 1, "decimal": ","}),
        ('"",b,a,site\n1,2.5,1,x\n2,4,-3,y\n', {"columns": ["a", "b"]}),
    ],
)
def test_the_example_reads_tables_as_people_save_them(tmp_path, text, options):
    (path := tmp_path / "table.csv").write_bytes(text.encode())
    assert read_table(path, **options).to_dict("list") == {"a": [1, -3], "b": [2.5, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n\n1;2,5\n", "Line 3, column 'b': '2,5'"),
        ("a,b\n1,\n", "Line 2, column 'b'"),
        ("1,2\n3,4\n", "Add a header"),
        ("Survey\na,b\n1,2\n", "--skip"),
        (",a\n0,5\n", "--columns"),
    ],
)
def test_the_example_names_what_it_cannot_read(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_table(path)
