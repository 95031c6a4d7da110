import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_moments.emulation.coding import (
    OPEN_END,
    ArgumentCoding,
    StatisticCoding,
    fit_warp,
    informative_columns,
    warp,
)
from pymc_moments.emulation.fence import Fence
from pymc_moments.emulation.rounds import ROUND_POWER, flattened
from pymc_moments.model.graph import UNCOMPILED
from pymc_moments.numerics.conditional_mixture import Mixture, Values, log_normal_mass
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.network import Network, loss_gradient, squared_error, train
from pymc_moments.numerics.tempering import temper


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def points(values):
    return Values(values, np.zeros_like(values), np.zeros_like(values))


def central_differences(function, at, step):
    steps = step * np.eye(at.shape[-1])
    return np.array([(function(at + h) - function(at - h)) / (2 * step) for h in steps]).T


def test_backpropagation_matches_differences(rng):
    sizes = (3, 5, 4, 2)
    parameters = rng.normal(0, 0.7, len(Network.initial(sizes, rng).parameters))
    inputs, rows, loss = rng.normal(size=(7, 3)), np.arange(7), squared_error(rng.random((7, 2)))
    expected = central_differences(
        lambda p: loss(Network(sizes, p)(inputs), rows)[0].sum(), parameters, 1e-6
    )
    found = loss_gradient(Network(sizes, parameters), inputs, loss, rows)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_regression_reaches_the_noise_and_does_not_memorise_it(rng):
    x = rng.uniform(-2, 2, (2000, 2))
    signal = np.column_stack([np.sin(2 * x[:, 0]) * x[:, 1], np.zeros(len(x))])
    loss = squared_error(signal + rng.normal(0, 0.3, signal.shape))
    fit, _ = train(Network.initial((2, 32, 32, 2), rng), x, loss, np.arange(2000) < 300, rng)
    assert (np.sqrt(((fit(x) - signal) ** 2).mean(axis=0)) < 0.1).all()


def test_weights_set_how_much_rows_count(rng):
    targets = np.arange(2000)[:, None] % 2
    weights = np.where(targets[:, 0], 1, 0.25)
    start, inputs = Network.initial((1, 4, 1), rng), np.zeros((2000, 1))
    fit, _ = train(
        start, inputs, squared_error(targets), np.arange(2000) < 400, rng, weights=weights
    )
    assert fit(inputs[:1])[0, 0] == pytest.approx(0.8, abs=0.03)


def test_density_is_the_gaussian_mixture_scaled_by_success(rng):
    mixture = Mixture(2, 3, 2)
    outputs, values = rng.normal(0, 0.5, mixture.n_outputs), rng.normal(size=(5, 3))
    logits, means, logs, entries = np.split(outputs, [3, 9, 15])
    expected = 0
    for c in range(2):
        factor = np.diag(np.exp(logs[3 * c : 3 * c + 3]))
        factor[np.tril_indices(3, -1)] = entries[3 * c : 3 * c + 3]
        normal = stats.multivariate_normal(means[3 * c :][:3], np.linalg.inv(factor.T @ factor))
        expected += np.exp(logits[c]) / np.exp(logits).sum() * normal.pdf(values)
    found = mixture.log_density(np.tile(outputs, (5, 1)), points(values))
    np.testing.assert_allclose(found, np.log(expected))


def test_cell_probabilities_sum_to_one(rng):
    mixture = Mixture(3, 2, 1)
    grid = np.stack(np.meshgrid(np.arange(4.0), np.arange(4.0)), -1).reshape(-1, 2)
    cells = Values(grid, np.where(grid == 0, -1e9, -0.5), np.where(grid == 3, 1e9, 0.5))
    outputs = rng.normal(size=mixture.n_outputs)
    outputs[3] = -50  # no failures
    total = np.exp(mixture.log_density(np.tile(outputs, (16, 1)), cells)).sum()
    assert total == pytest.approx(1)


@pytest.mark.parametrize("band", [0, 1, 3])
def test_training_loss_is_the_negative_log_density_with_its_gradient(rng, band):
    mixture, rows = Mixture(2, 4, band), np.arange(6)
    given = Values(
        rng.normal(0, 0.5, (6, 4)).round(2),
        np.tile([0, -0.4, -1e9, -0.001], (6, 1)),
        np.tile([0, 0.7, 0.3, 0.002], (6, 1)),
    )
    outputs = rng.normal(0, 0.3, (6, mixture.n_outputs))
    values, gradient = mixture.loss(given)(outputs.astype(np.float32), rows)
    np.testing.assert_allclose(values, -mixture.log_density(outputs, given), atol=1e-4)
    expected = central_differences(lambda at: -mixture.log_density(at, given), outputs, 1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)


def test_a_failure_costs_its_own_log_probability():
    outputs = np.log(np.float32([[0.75, 0.25, 1, 1]]))
    loss = Mixture(1, 1, 0).loss(points(np.array([[np.nan]])))
    value, gradient = loss(outputs, np.arange(1))
    assert value == pytest.approx(-np.log(0.25))
    np.testing.assert_allclose(gradient, [[0.75, -0.75, 0, 0]], atol=1e-6)


def test_normal_mass_and_its_gradient_hold_in_the_far_tails():
    z = np.array([-300.0, -30, -1, 0, 2, 30, 300])
    expected = stats.norm.logcdf(0.5 - np.abs(z))
    expected += np.log1p(-np.exp(stats.norm.logcdf(-0.5 - np.abs(z)) - expected))
    np.testing.assert_allclose(log_normal_mass(z - 0.5, z + 0.5), expected)
    shift = pt.dvector()
    slope = pt.grad(log_normal_mass(shift - 1e9, shift, pt).sum(), shift)
    expected = np.exp(stats.norm.logpdf(z) - stats.norm.logcdf(z))
    found = pytensor.function([shift], slope, mode=UNCOMPILED)(z)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


def test_chain_cdf_is_uniform_for_true_draws(rng):
    mixture, n = Mixture(2, 2, 1), 4000
    outputs = np.array([0, 0, -50, -2, -2, 2, 2, 0, 0, 0, 0, 0, 0.0])
    values = rng.choice([-2, 2], (n, 1)) + rng.standard_normal((n, 2))
    values[:, 1] = values[:, 1].round()
    half = np.tile([0, 0.5], (n, 1))
    cdf, _ = mixture.chain_cdf(
        np.tile(outputs, (n, 1)), Values(values, -half, half), rng.random((n, 2))
    )
    assert min(stats.kstest(column, "uniform").pvalue for column in cdf.T) > 1e-3
    assert abs(np.corrcoef(cdf.T)[0, 1]) < 4 / np.sqrt(n)


def test_warps_undo_skew_of_either_sign_and_leave_normal_noise_alone(rng):
    x = rng.normal(size=2000)
    z = x[:, None] + rng.normal(size=(2000, 3))
    values = np.column_stack([z[:, 0], np.exp(z[:, 1]), 5 - np.exp(z[:, 2])])
    ends = np.array([values.min(axis=0), values.max(axis=0)])
    knots = fit_warp(values, ends, np.column_stack([np.ones_like(x), x]))
    assert knots[2].tolist() == [0, 1, 1]
    assert np.abs(stats.skew(warp(values, knots))).max() < 0.3


def test_a_pile_of_zeros_does_not_pass_for_skew(rng):
    x = rng.normal(size=3000)
    values = np.round(np.maximum(5 * (x + rng.normal(size=3000)), 0))[:, None]
    coding = StatisticCoding.fit(values, values[0], x[:, None], np.ones(3000, bool))
    assert coding.knots[2].tolist() == [0]


def test_only_an_observed_spike_among_rare_values_gets_an_open_cell(rng):
    spiked = rng.normal(size=(1000, 2)) * (rng.random((1000, 2)) < 0.7)
    values = np.column_stack([spiked, rng.poisson(3, 1000)])
    observed, inputs = np.array([0.0, 0.5, 3.0]), rng.normal(size=(1000, 1))
    coding = StatisticCoding.fit(values, observed, inputs, np.ones(1000, bool))
    assert (coding.at_zero(observed[None]).below[0] == -OPEN_END).tolist() == [True, False, False]


def test_coding_ignores_units(rng):
    arguments = rng.lognormal(size=(500, 2))
    statistics = np.column_stack([rng.poisson(arguments[:, 0]), rng.gamma(2, arguments[:, 1])])
    focus, results = np.arange(500) > 100, []
    for unit in (np.ones(2), np.array([1e9, 1e-9])):
        inputs = ArgumentCoding.fit(arguments * unit, focus, 100)(arguments * unit)
        coding = StatisticCoding.fit(statistics * unit, statistics[0] * unit, inputs, focus)
        results.append(
            [np.abs(inputs), *coding.residuals(coding.at_zero(statistics * unit), inputs)]
        )
    np.testing.assert_allclose(*results, atol=1e-6)
    _, _, below, above = results[0]
    assert (above[:, 0] > below[:, 0]).all()
    assert (above[:, 1] == below[:, 1]).all()


def test_constants_and_copies_are_left_out(rng):
    a, b = rng.random((2, 300))
    columns = [a, 0 * a + 7, b, a - 2 * b, np.exp(-b), a * b + rng.random(300)]
    assert informative_columns(np.column_stack(columns)).tolist() == [0, 2, 5]


def test_products_and_ratios_are_left_out_unless_their_sign_is_news(rng):
    mean, sd, sign = rng.normal(size=300), rng.gamma(3, size=300), rng.choice([-1, 1], 300)
    columns = [mean, sd, 1e9 * sd / mean, sd**2 / mean, sign * sd * mean, rng.random(300) < 0.5]
    assert informative_columns(np.column_stack(columns)).tolist() == [0, 1, 4, 5]


def test_the_fence_ignores_a_stray_tail_that_no_simulation_bears_out(rng):
    inputs = np.vstack([rng.normal(size=(1000, 1)), rng.normal(30, 1, (100, 1))])
    gaps = rng.normal(inputs, 0.6)
    ratings = np.maximum(stats.norm.logpdf(inputs[:, 0], 0, 0.6), -6)
    for final in (False, True):
        fence = Fence.around(inputs, ratings, gaps, np.ones(1100, bool), final)
        assert (fence.penalty(np.array([[-1.8], [1.8]])) == 0).all()
        assert fence.penalty(inputs[1000:]).min() > 100


def test_rounds_flatten_the_peak_and_leave_deep_tails_alone():
    drops = np.linspace(-5, 40, 1000)
    found = flattened(drops, 3)
    np.testing.assert_allclose(found[drops < 7], ROUND_POWER * drops[drops < 7])
    np.testing.assert_allclose(found[drops > 13], drops[drops > 13])
    assert (np.diff(found) > 0).all()


def test_tempering_weighs_modes_of_different_widths(rng):
    def log_target(x):
        narrow = np.log(0.25) + stats.norm.logpdf(x, -3, 0.1).sum(axis=1)
        return np.logaddexp(narrow, np.log(0.75) + stats.norm.logpdf(x, 3, 0.5).sum(axis=1))

    start = StudentMixture(np.ones(1), np.zeros((1, 2)), 4 * np.eye(2)[None], np.full(1, 5.0))
    drawn = temper(log_target, start, 4000, rng, (8, 100))
    left = drawn.points[:, 0] < 0
    assert left.mean() == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / 4000))
    assert drawn.points[left].std() == pytest.approx(0.1, rel=0.07)
    assert drawn.memory < 0.1
