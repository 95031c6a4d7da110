"""Simulated moments on bare simulators: closed forms, rough objectives, objectives and refusals."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, signal, stats

import pymc_moments as pmm
from benchmarks.models import RICKER
from examples import influenza
from pymc_moments.estimation.smm.inference import upper_tail
from pymc_moments.estimation.smm.replicates import block_length, resampled
from pymc_moments.estimation.smm.sources import Source
from pymc_moments.numerics.smm.features import collapse_floors
from pymc_moments.numerics.smm.intervals import half_width, normal_score
from pymc_moments.simulation.functions import UserFunctions

N = 100
DATA = np.random.default_rng(0).normal(1, 2, N)
# The noise of 500 simulations, in standard errors, times four.
NOISE = 4 / np.sqrt(500)


@pmm.batched
def normal(rng, mu, sd):
    return mu[:, None] + sd[:, None] * rng.standard_normal((len(mu), N))


@pmm.batched
def mean_and_variance(data):
    return {"mean": data.mean(axis=1), "variance": data.var(axis=1, ddof=1)}


@pmm.batched
def shifted(rng, mu):
    return mu[:, None] + rng.standard_normal((len(mu), 3))


def fit_normal(**options):
    defaults = {
        "simulator": normal,
        "observed": DATA,
        "summary": mean_and_variance,
        "start": {"mu": -20, "sd": 0.1},
        "bounds": {"sd": (0, None)},
        "random_seed": 1,
    }
    return pmm.smm(**defaults | options)


def fit_shift(observed=(0.5, 1, 2), **options):
    defaults = {"simulator": shifted, "start": {"mu": 0}, "random_seed": 1}
    return pmm.smm(observed=observed, **defaults | options)


def assert_near(fit, expected, errors=NOISE):
    assert fit.converged
    assert (np.abs(fit.params - expected) < errors * fit.std_errors).all(), fit


def test_matches_the_closed_form():
    fit, sd = fit_normal(), DATA.std(ddof=1)
    assert_near(fit, [DATA.mean(), sd])
    np.testing.assert_allclose(fit.std_errors, sd / np.sqrt([N, 2 * N]), rtol=0.08)
    np.testing.assert_allclose(fit.jacobian, [[1, 0], [0, 2 * sd]], atol=0.1)
    assert list(fit.moments.index) == ["mean", "variance"]
    assert "exactly identified" in fit.j_test.reason


def test_j_is_the_weighted_misfit_and_its_p_value_is_chi_squared_for_normal_statistics():
    fit = fit_shift([0, 1, 3], n_sim=5000)
    assert fit.j_test.statistic == pytest.approx(14 / 3, rel=0.15)
    assert fit.j_test.df == 2
    assert fit.j_test.pvalue == pytest.approx(stats.chi2.sf(fit.j_test.statistic, 2), abs=0.027)
    assert fit.difference_test(2).statistic == pytest.approx(14 / 3 - 1 / 2, rel=0.15)
    assert fit_shift([0, 1, 12]).j_test.pvalue < 1e-9


def test_random_numbers_are_fixed_across_parameter_values():
    """With fresh noise, one simulation for each value would give nothing to solve."""
    seen = {}

    def simulate(rng, mu):
        noise = rng.normal()
        seen.setdefault(noise, set()).add(mu)
        return mu + noise

    fit = fit_shift(3.0, simulator=simulate, start={"mu": -50}, n_sim=1)
    assert fit.converged
    assert abs(fit.moments["gap"].iloc[0]) < 0.011
    assert len(seen[min(seen, key=lambda noise: abs(fit.params["mu"] + noise - 3))]) > 1


@pytest.mark.parametrize("n_sim", [1, 4])
def test_errors_count_simulation_noise(n_sim):
    expected = np.sqrt((1 + 1 / n_sim) / 3)
    assert fit_shift(n_sim=n_sim).std_errors["mu"] == pytest.approx(expected, rel=0.07)


def test_the_seed_decides_the_result():
    first = fit_shift().params["mu"]
    assert fit_shift(random_seed=np.random.default_rng(1)).params["mu"] == first
    assert fit_shift(random_seed=2).params["mu"] != first


def test_units_never_matter():
    units = np.array([1e9, 1e-6])
    fit = fit_normal()
    scaled = fit_normal(
        simulator=pmm.batched(lambda rng, mu, sd: normal(rng, mu / units[0], sd / units[1])),
        summary=pmm.batched(lambda y: np.c_[1e-9 * y.mean(axis=1), 1e12 * y.var(axis=1, ddof=1)]),
        start={"mu": -20 * units[0], "sd": 0.1 * units[1]},
    )
    np.testing.assert_allclose(scaled.params / units, fit.params, rtol=1e-3)
    np.testing.assert_allclose(scaled.std_errors / units, fit.std_errors, rtol=1e-2)


@pytest.mark.parametrize("unit", [1e-7, 1e7])
def test_a_start_of_zero_says_nothing_of_the_scale(unit):
    fit = fit_shift(simulator=pmm.batched(lambda rng, mu: shifted(rng, mu / unit)))
    assert_near(fit, 3.5 / 3 * unit)
    assert fit.std_errors["mu"] == pytest.approx(unit / np.sqrt(3), rel=0.07)


def test_one_count_is_enough():
    poisson = pmm.batched(lambda rng, rate: rng.poisson(rate))
    fit = fit_shift(40, simulator=poisson, start={"rate": 1}, bounds=(0, None))
    assert_near(fit, 40)
    assert fit.std_errors["rate"] == pytest.approx(np.sqrt(40), rel=0.15)


def test_chaos_with_statistics_in_wild_units():
    fit = pmm.smm(
        simulator=RICKER.simulator,
        observed=RICKER.observed,
        summary=RICKER.summary,
        start={"log_r": 4.9, "sigma": 0.7, "phi": 5},
        bounds=RICKER.bounds,
        random_seed=1,
    )
    assert_near(fit, list(RICKER.truth), errors=3)
    assert (fit.std_errors < [0.4, 0.3, 1.5]).all()


def test_outbreaks_that_die_out_do_not_drag_the_fit():
    """A quarter die out, which takes a quarter off the mean peak of all runs."""
    summary = pmm.batched(lambda cases: np.c_[cases.max(axis=1), cases.sum(axis=1)])
    truth = np.array([1.9, 0.48])
    runs = influenza.outbreak(np.random.default_rng(0), *np.tile(truth[:, None], 2000))
    typical = summary(runs[runs.max(axis=1) > 50]).mean(axis=0)
    fit = pmm.smm(
        simulator=pmm.batched(lambda rng, *params: summary(influenza.outbreak(rng, *params))),
        observed=typical,
        start={"beta": 1, "gamma": 0.9},
        bounds={"beta": (0.5, 5), "gamma": (0.1, 1)},
        random_seed=1,
    )
    assert_near(fit, truth, errors=0.5)
    assert (fit.std_errors < 0.2 * truth).all()


@pytest.mark.parametrize(
    "draws",
    [
        lambda rng: rng.poisson(0.7, 2000),
        lambda rng: rng.integers(2, size=2000),
        lambda rng: rng.lognormal(0, 2, 2000),
        lambda rng: rng.normal(size=2000) + 20 * (rng.random(2000) < 0.75),
    ],
)
def test_skewed_discrete_or_two_humped_statistics_are_not_collapses(draws):
    values = draws(np.random.default_rng(0)).astype(float)
    for observed in np.quantile(values, [0.6, 0.9]):
        assert collapse_floors(values[:, None], np.array([observed]))[0] == -np.inf


def test_failed_simulations_are_counted_and_left_out():
    def flaky(rng, mu):
        if rng.random() < 0.3:
            raise ArithmeticError
        return rng.normal(mu, 1, 3)

    fit = fit_shift(simulator=flaky, catch=ArithmeticError)
    assert_near(fit, 3.5 / 3, errors=NOISE / np.sqrt(0.7))
    share = fit.details["failed simulations"] / fit.details["simulations"]
    assert share == pytest.approx(0.3, abs=0.06)


def test_the_synthetic_likelihood_learns_from_the_noise():
    """The mean of these statistics is zero whatever the parameter."""
    spread = pmm.batched(lambda rng, sd: sd[:, None] * rng.standard_normal((len(sd), 12)))
    options = {"simulator": spread, "start": {"sd": 9}, "bounds": (0, 50)}
    fit = fit_shift(DATA[:12], objective="synthetic", **options)
    sd = np.sqrt(np.mean(DATA[:12] ** 2))
    assert_near(fit, sd, errors=0.3)
    assert 0.9 < fit.std_errors["sd"] / (sd / np.sqrt(24)) < 1.5
    assert "moments" in fit.j_test.reason


@pytest.mark.parametrize("seed", range(20))
def test_noise_in_the_means_does_not_drive_a_scale_to_zero(seed):
    """The cheap search matches only the means, which a scale moves by simulation noise alone."""
    simulate = pmm.batched(lambda rng, mu, sd: rng.normal(mu, sd, (20, len(mu))).T)
    y = np.random.default_rng(seed).normal(10, 2, 20)
    options = {"start": {"mu": 5, "sd": 1}, "bounds": (0, None), "n_starts": 1, "random_seed": seed}
    fit = fit_shift(y, simulator=simulate, objective="synthetic", **options)
    # Weights and slopes from 2,000 runs of 230 features add noise of about a fifth of an error.
    assert_near(fit, [y.mean(), y.std()], errors=0.8)


def test_the_synthetic_likelihood_includes_the_determinant():
    scaled = pmm.batched(lambda rng, mu: mu[:, None] * (1 + 0.5 * shifted(rng, 0 * mu)))
    observed = np.array([1.0, 5.0, 3.0])
    best = optimize.minimize_scalar(
        lambda mu: -stats.norm.logpdf(observed, mu, mu / 2).sum(), bounds=(0.1, 20)
    )
    options = {"simulator": scaled, "start": {"mu": 1}, "bounds": (0, None)}
    assert_near(fit_shift(observed, objective="synthetic", **options), best.x)


def test_kl_on_replicates_is_their_joint_synthetic_likelihood():
    pair = pmm.batched(lambda rng, mu, sd: mu + sd * rng.standard_normal(len(mu)))
    fit = fit_normal(
        simulator=pair, summary=None, observed=DATA[0], replicates=DATA, objective="kl"
    )
    assert_near(fit, [DATA.mean(), DATA.std()], errors=4 / np.sqrt(50))
    expected = DATA.std() / np.sqrt([N, 2 * N])
    np.testing.assert_allclose(fit.std_errors, expected, rtol=0.15)


def test_kl_on_replicates_finds_a_parameter_that_only_the_variance_shows():
    """The variance levels off as the shape grows, so differences over long distances mislead."""
    counts = pmm.batched(lambda rng, mu, shape: rng.negative_binomial(shape, shape / (shape + mu)))
    y = np.random.default_rng(0).negative_binomial(3, 3 / 8, 300)
    options = {"simulator": counts, "start": {"mu": 3, "shape": 1}, "bounds": (0, None)}
    fit = fit_shift(y[0], replicates=y, objective="kl", n_starts=1, **options)
    exact = pmm.mom(pm.NegativeBinomial, y)
    assert_near(fit, exact.params.to_numpy(), errors=4 / np.sqrt(100))
    ratios = fit.std_errors.to_numpy() / exact.std_errors.to_numpy()
    assert ((ratios > 0.9) & (ratios < 1.5)).all()


def test_kl_by_bootstrap_finds_a_scale_from_the_mean_alone():
    fit = fit_normal(summary=pmm.summaries.mean(), objective="kl")
    assert fit.params["mu"] == pytest.approx(DATA.mean(), abs=0.2 * NOISE)
    assert fit.params["sd"] == pytest.approx(DATA.std(), rel=0.2)


@pytest.mark.parametrize("form", [np.asarray, lambda y: pd.DataFrame({"y": 1e9 * y, "site": "a"})])
def test_resampling_keeps_the_dependence_in_a_series(form):
    """Resampling single rows would put the mean's error at a third of the truth."""
    y = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=3000))
    # Andrews' rule gives 45 for these values, and less for their spread.
    assert 35 < block_length(form(y)) < 55
    source = Source.of("y", UserFunctions(normal, np.mean, ()), y, None)
    error = resampled(source, np.random.default_rng(0)).std()
    assert error == pytest.approx(1 / (1 - 0.8) / np.sqrt(3000), rel=0.3)


def test_rows_that_cannot_trade_places_are_not_resampled():
    """Shuffling y against its regressor would pass the slope off as noise."""
    x = np.random.default_rng(1).normal(size=N)
    with pytest.raises(ValueError, match="cannot be resampled, since that changes slope"):
        fit_normal(observed=DATA + 3 * x, summary=lambda y: {"slope": x @ y}, objective="kl")
    with pytest.raises(ValueError, match="rows follow each other too closely"):
        fit_normal(observed=np.sort(DATA), objective="kl")


@pytest.mark.parametrize("objective", ["moments", "synthetic"])
def test_noisy_slopes_do_not_make_errors_smaller_than_any_estimator_has(objective):
    @pmm.batched
    def simulate(rng, means):
        rng.random(int(1e6 * means[0].sum()) % 1000)  # out of step, as rejection samplers get
        return np.repeat(means, 6, axis=1) + rng.standard_normal((len(means), 48))

    observed = np.random.default_rng(0).normal(3, 1, 48)
    fit = fit_shift(observed, simulator=simulate, start=np.ones(8), n_starts=1, objective=objective)
    assert 1 < fit.std_errors.mean() * np.sqrt(6) < 1.15


@pytest.mark.parametrize("objective", ["moments", "synthetic"])
def test_ctrl_c_keeps_the_best_point_so_far(objective):
    def fit_until(budget):
        @pmm.batched
        def simulate(rng, mu):
            nonlocal budget
            if (budget := budget - len(mu)) < 0:
                raise KeyboardInterrupt
            return shifted(rng, mu)

        return fit_shift(simulator=simulate, start={"mu": -30}, objective=objective)

    total = fit_until(np.inf).details["simulations"]
    for budget in (total // 3, total - 1):
        with pytest.warns(pmm.MomentsWarning, match="interrupted"):
            fit = fit_until(budget)
        assert not fit.converged
        assert fit.j_test.reason
        assert fit.initvals["mu"] == pytest.approx(3.5 / 3, abs=np.sqrt(1 / 3))
        assert fit.std_errors["mu"] == pytest.approx(np.sqrt(1 / 3), rel=0.3)
    with pytest.raises(KeyboardInterrupt):
        fit_until(100)


def test_progress_shows_by_default(capsys):
    options = {"simulator": shifted, "observed": [1, 2, 3], "start": {"mu": 0}}
    pmm.smm(progressbar=False, **options)
    assert not capsys.readouterr().out.strip()
    count = pmm.smm(**options).details["simulations"]
    assert f"{count:,} simulations" in capsys.readouterr().out


def test_pandas_data_and_array_parameters():
    def simulate(rng, means):
        return pd.DataFrame(rng.normal(means, 1, (4, 2)), columns=["a", "b"])

    observed = pd.DataFrame({"a": [1, 2, 3, 2], "b": [5, 6, 5, 4]})
    summary = lambda frame: frame.to_numpy().mean(axis=0)  # noqa: E731
    fit = fit_shift(observed, simulator=simulate, summary=summary, start=[0, 0], n_starts=1)
    assert_near(fit, [2, 5])
    assert fit.initvals["theta"].shape == (2,)


def test_a_second_solution_is_named():
    squared = pmm.batched(lambda rng, mu: shifted(rng, 10 * mu**2))
    with pytest.warns(pmm.MomentsWarning, match="Another solution fits about as well: mu = "):
        fit = fit_shift([40, 40, 40], simulator=squared, bounds=(-5, 5))
    assert abs(fit.params["mu"]) == pytest.approx(2, abs=0.01)


def test_several_starts_escape_a_local_minimum():
    wavy = pmm.batched(lambda rng, mu: np.c_[20 * np.sin(mu), mu] + rng.normal(size=(len(mu), 2)))
    fit = fit_shift([20 * np.sin(13), 13], simulator=wavy, bounds=(-20, 20), n_starts=8)
    assert_near(fit, 13)


def test_unidentified_parameters_and_repeated_statistics_are_named():
    def simulate(rng, a, b, c):
        runs = shifted(rng, a + b) + np.c_[c, 0 * c, -c]
        return np.c_[runs, 2 * runs[:, 0]]

    options = {"simulator": pmm.batched(simulate), "start": dict.fromkeys("abc", 1)}
    with pytest.warns(pmm.MomentsWarning, match=r"identify a, b:|dropped.*statistic\[3\]"):
        fit = fit_shift([3, 1, 0, 6], **options)
    assert fit.identification.unidentified == ("a", "b")
    assert fit.identification.redundant == ("statistic[3]",)
    assert fit.std_errors["c"] == pytest.approx(np.sqrt(0.5), rel=0.07)
    assert fit.j_test.df == 1


def test_running_out_of_iterations_is_reported():
    with pytest.warns(pmm.MomentsWarning) as caught:
        fit = fit_normal(max_iter=1, start={"mu": 1e6, "sd": 1e-6})
    assert not fit.converged
    assert "did not converge" in str(caught[0].message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "wood"}, "objective='wood' is unknown"),
        ({"n_sim": 0}, "n_sim must be"),
        ({"n_sim": 10**9}, "would hold 3,000,000,000 numbers"),
        ({"start": None}, "also needs observed=data and start"),
        ({"bounds": (1, 2)}, "start of mu must lie strictly inside"),
        ({"replicates": [[1, 2, 3]]}, "need objective='kl'"),
        ({"objective": "kl"}, "Resampling 'data' needs"),
        ({"objective": "kl", "replicates": [[1, 2]]}, "must give 3 finite statistics"),
        ({"observed": [1, np.nan, 2]}, "not finite"),
        ({"observed": np.zeros(501)}, "501 statistics"),
        ({"simulator": lambda rng, mu: np.full(3, rng.random() * np.nan)}, "simulations failed"),
        ({"simulator": lambda rng, mu: np.full(3, mu + 0 * rng.random())}, "have no noise"),
        ({"simulator": None}, "Fit either a model"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_shift(**options)


def test_the_tail_beyond_the_simulations_continues_a_chi_squared_one():
    draws = stats.chi2.ppf((np.arange(2000) + 0.5) / 2000, 2)
    for value in (1, 6, 20):
        assert upper_tail(value, draws) == pytest.approx(stats.chi2.sf(value, 2), rel=0.15)


@pytest.mark.parametrize("variation", [0.0, 0.1, 0.25])
def test_widened_intervals_for_a_scale_cover_exactly(variation):
    """The estimate is θ (1 + variation Z), and its error is variation times the estimate."""
    sides = [{d: 1 + sign * variation * d for d in (2.0, 3.9)} for sign in (1, -1)]
    width, z = half_width(sides), stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    assert np.mean(np.abs(z) < width * (1 + variation * z)) == pytest.approx(0.95, abs=3e-4)


def test_errors_widen_for_a_scale_and_not_for_a_location_beside_it():
    @pmm.batched
    def simulate(rng, mu, scale):
        noise = rng.standard_normal((len(mu), 2))
        return np.c_[mu + noise[:, 0], scale * (1 + 0.25 * noise[:, 1])]

    options = {"start": {"mu": 0, "scale": 1}, "bounds": {"scale": (0, None)}}
    fit = fit_shift([3, 8], simulator=simulate, **options)
    # Such an interval misses only below the truth, so it must do that 5% of the time.
    one_sided = stats.norm.ppf(0.95)
    error = 2 * one_sided / (1 - 0.25 * one_sided) / stats.norm.ppf(0.975)
    np.testing.assert_allclose(fit.std_errors, [1, error], rtol=0.1)


@pytest.mark.parametrize("sign", [1, -1])
def test_normal_scores_undo_the_skew_of_a_gamma_variable(sign):
    for level in (0.025, 0.5, 0.975):
        z = sign * (stats.gamma.ppf(level, 4) - 4) / 2
        assert normal_score(z, sign) == pytest.approx(sign * stats.norm.ppf(level), abs=0.02)
