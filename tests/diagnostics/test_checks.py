import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_moments as pmm
from pymc_moments.simulation import pools, workers
from tests import toys

matplotlib.use("agg")


def repeated(k, kind=pmm.ABC, observed=None, noise=lambda z: z, **options):
    """Model k readings of mu, each with its own noise."""

    @pmm.batched
    def simulate(rng, mu):
        return mu[:, None] + noise(rng.standard_normal((len(mu), k)))

    if observed is None:
        observed = simulate(np.random.default_rng(0), np.ones(1))[0]
    with pm.Model() as model:
        kind("y", simulate, pm.Normal("mu", 0, 3), observed=observed, **options)
    return model


def exact_fit(observed, n_sim=None, seed=0):
    """Lay out the exact posterior of `repeated` as a sampler's result."""
    mean, sd = toys.normal_posterior(np.mean(observed), 1 / len(observed))
    groups = {"posterior": {"mu": np.random.default_rng(seed).normal(mean, sd, (2, 500))}}
    if n_sim:
        groups["sample_stats"] = {"synthetic_n_sim": np.full((2, 500), n_sim)}
    return az.from_dict(groups)


def readings(k):
    return 1 + np.random.default_rng(0).standard_normal(k)


@cache
def abc_fit(epsilon):
    model = toys.toy(kernel="gaussian", epsilon=epsilon)
    return model, toys.sample_abc(model)


@cache
def chain_fit():
    model = toys.toy(summary=pmm.summaries.moments(2))
    return model, toys.sample(model, 500, tune=200, discard_tuned_samples=False)


def draws_without_error(check):
    figure = check.plot().viz["figure"].item()
    figure.canvas.draw()
    plt.close(figure)


def test_good_fits_of_each_abc_sampler_pass_every_check():
    for model, idata in (abc_fit(0.03), chain_fit()):
        report = pmm.diagnose(idata, model=model, random_seed=1)
        assert report.passed, report
        assert set(report.checks) == {
            "misfit",
            "annealing",
            "sampling",
            "epsilon",
            "identification",
        }
        assert str(report).startswith("No check found a problem.")
    for check in report.checks.values():
        draws_without_error(check)


def test_a_good_synthetic_fit_passes_and_a_starved_one_does_not():
    model = repeated(8, pmm.SyntheticLikelihood)
    report = pmm.diagnose(toys.sample(model, 400, tune=100), model=model, random_seed=1)
    assert report.passed, report
    assert {"noise", "normality"} <= set(report.checks)
    starved = pmm.diagnose(exact_fit(readings(8), n_sim=10), model=model, random_seed=1)
    assert starved.failed == ["noise"]
    draws_without_error(starved["noise"])


@pytest.mark.slow
def test_a_good_emulated_fit_passes_and_the_emulators_faults_are_passed_on():
    model = toys.toy()
    idata = pmm.sample_emulated(n_simulations=600, model=model, random_seed=1, progressbar=False)
    assert pmm.diagnose(idata, model=model, random_seed=1).passed
    idata["emulator_check"]["coverage"] = 0.3 * idata["emulator_check"]["coverage"] ** 0
    assert "30% of the time" in pmm.checks.sampling(idata).problems[0]


def test_a_wrong_model_is_caught_and_its_statistic_named():
    model = toys.toy(summary=pmm.summaries.moments(2), observed=2.5 * toys.DATA)
    report = pmm.diagnose(
        toys.sample_abc(model, 500, n_simulations=20_000), model=model, random_seed=1
    )
    assert report.failed[0] == "misfit"
    assert "does not reproduce the observed sd." in report["misfit"].problems[0]


@pytest.mark.parametrize("k", [3, 50])
def test_misfit_with_few_and_many_statistics(k):
    good, bad = readings(k), readings(k) + 10 * (np.arange(k) == 2)
    checks = [
        pmm.checks.misfit(exact_fit(data), model=repeated(k, observed=data), random_seed=1)
        for data in (good, bad)
    ]
    assert [check.passed for check in checks] == [True, False]
    assert checks[1].data["flagged"].sel(source="posterior", statistic="statistic[2]")
    draws_without_error(checks[1])


def test_a_prior_far_from_the_data_is_caught():
    data = readings(3) + 16
    check = pmm.checks.misfit(exact_fit(data), model=repeated(3, observed=data), random_seed=1)
    assert "The prior hardly ever" in check.problems[0]


def test_too_large_an_epsilon_is_measured():
    model, idata = abc_fit(0.4)
    report = pmm.diagnose(idata, model=model, random_seed=1)
    assert report.failed == ["epsilon"]
    (mean, exact), (_, wide) = toys.toy_posterior(), toys.toy_posterior(0.4)
    data, error = report["epsilon"].data, toys.SIGMAS / np.sqrt(1000)
    assert data["widening"].item() == pytest.approx(wide / exact, rel=error)
    assert data["mean_at_zero"].item() == pytest.approx(mean, abs=error * exact)


@pytest.mark.parametrize("k", [3, 50, 120])
def test_epsilon_with_few_and_many_statistics(k):
    rng = np.random.default_rng(0)
    statistics = rng.standard_normal((1000, k))
    for slope, passes in [(0.0, True), (2.0, False)]:
        mu = rng.standard_normal(1000) + slope * statistics.sum(axis=1) / np.sqrt(k)
        stats = {
            "abc_summary": statistics[None],
            "abc_distance": np.linalg.norm(statistics, axis=1)[None],
        }
        idata = az.from_dict({"posterior": {"mu": 1e9 * mu[None]}, "sample_stats": stats})
        assert pmm.checks.epsilon(idata, random_seed=1).passed == passes


def test_annealing_that_stops_short_is_caught():
    model = toys.toy(epsilon=1e-9)
    with pytest.warns(pmm.MomentsWarning):
        idata = toys.sample_abc(model, 200, n_simulations=5000)
    check = pmm.checks.annealing(idata, model=model)
    assert "did not reach" in check.problems[0]
    draws_without_error(check)
    mixed = chain_fit()[1].copy(deep=True)
    mixed["sample_stats"] = mixed["warmup_sample_stats"]
    assert "no single target" in pmm.checks.annealing(mixed).problems[0]


def test_too_few_simulations_leave_too_few_draws():
    model = toys.toy(epsilon=0.1)
    with pytest.warns(pmm.MomentsWarning):
        idata = toys.sample_abc(model, method="rejection", n_simulations=1000)
    report = pmm.diagnose(idata, model=model, random_seed=1)
    assert report.failed == ["sampling"]
    assert "Run more simulations" in report["sampling"].problems[0]


def test_noise_matches_repeated_estimates_and_its_advice_works():
    def measured(n_sim):
        model = repeated(50, pmm.SyntheticLikelihood, n_sim=n_sim)
        point = {"mu": readings(50).mean()}
        return pmm.log_likelihood(point, n_repeats=60, model=model, random_seed=2).std()

    model = repeated(50, pmm.SyntheticLikelihood)
    check = pmm.checks.noise(exact_fit(readings(50), n_sim=150), model=model, random_seed=1)
    assert check.data["sd"].sel(multiple=1).item() == pytest.approx(measured(150), rel=0.4)
    advised = int(check.problems[0].split("n_sim=")[1].split(",")[0])
    assert 0.5 < measured(advised) < 1.6


@pytest.mark.parametrize("k", [3, 50])
def test_normality_with_few_and_many_statistics(k):
    def skew_one(z):
        return np.where(np.arange(k) == 1, np.exp(z), z)

    good, bad = (
        pmm.checks.normality(exact_fit(readings(k)), model=repeated(k, **options), random_seed=1)
        for options in ({}, {"noise": skew_one})
    )
    assert good.passed
    assert "far from normal: statistic[1]." in bad.problems[0]
    draws_without_error(bad)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda a, b: np.c_[a, b], None),
        (lambda a, b: np.c_[a + b, a - b], None),
        (lambda a, b: np.c_[a, a], "posterior of b is about as wide"),
        (lambda a, b: np.c_[a + b, a + b], "a, b offset each other"),
        (lambda a, b: np.c_[a * b, a * b], "a, b offset each other"),
    ],
)
def test_identification(mean, message):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 3, (2, 200_000))
    gaps = mean(a, b) - mean(1.2, 1.4)
    kept = rng.random(len(a)) < np.exp(-(gaps**2).sum(axis=1) / (2 * 0.1**2))
    idata = az.from_dict({"posterior": {"a": a[kept][None], "b": 1e6 * b[kept][None]}})
    with pm.Model():
        pm.Uniform("a", 0, 3), pm.Uniform("b", 0, 3e6)
        check = pmm.checks.identification(idata, random_seed=1)
    problems = check.problems
    assert len(problems) == (message is not None)
    assert all(message in problem for problem in problems)
    if check.data["on_ridge"].any():
        draws_without_error(check)


def instrumented(rng, k, fault=0.0):
    z, (u, v) = rng.standard_normal((2000, k)), rng.standard_normal((2, 2000))
    x = z.sum(axis=1) / np.sqrt(k) + u + v
    return pmm.linear_gmm(x + u + fault * z[:, 1], x[:, None], z)


@pytest.mark.parametrize("k", [3, 50])
def test_moments_are_quiet_on_valid_instruments_and_name_a_bad_one(k):
    rng = np.random.default_rng(0)
    assert sum(not pmm.checks.moments(instrumented(rng, k)).passed for _ in range(50)) <= 3
    fit = instrumented(rng, k, fault=0.2)
    check = pmm.diagnose(fit)["moments"]
    assert f"the worst are {fit.moment_names[1]}" in check.problems[0]
    np.testing.assert_allclose(check.data["sensitivity"], fit.sensitivity())
    draws_without_error(check)


def test_a_simulated_estimate_is_judged_by_its_own_test():
    def check(data):
        model = toys.toy(summary=pmm.summaries.moments(2), observed=data)
        with warnings.catch_warnings(action="ignore", category=pmm.MomentsWarning):
            return pmm.checks.moments(pmm.smm(model=model, random_seed=1))

    assert check(toys.DATA).passed
    assert "the worst are sd" in check(2.5 * toys.DATA).problems[-1]


def test_an_unidentified_estimate_is_reported():
    y = np.random.default_rng(0).normal(size=200)
    with pytest.warns(pmm.MomentsWarning):
        fit = pmm.gmm(lambda p: np.c_[y - p["a"], y**2 - 1 - p["a"] ** 2], {"a": 0.1, "b": 1})
    report = pmm.diagnose(fit)
    assert "do not identify b" in " ".join(report["moments"].problems)
    draws_without_error(report["moments"])


def test_calibration_from_a_table():
    rng = np.random.default_rng(0)
    mu = rng.normal(size=(10_000, 2))
    table = pmm.ReferenceTable(
        {"a": mu[:, 0], "b": mu[:, 1]}, mu + [0.5, 0.05] * rng.normal(size=mu.shape)
    )
    wide = pmm.checks.calibration(table, keep=0.2, random_seed=1)
    assert wide.data["flagged"].sel(parameter="b")
    assert "too wide" in wide.problems[0]
    draws_without_error(wide)
    assert pmm.checks.calibration(table, adjust="linear", n_tests=100, random_seed=1).passed
    with pytest.raises(ValueError, match="Raise keep"):
        pmm.checks.calibration(table, keep=1e-4)


def test_calibration_honours_importance_weights():
    rng = np.random.default_rng(0)
    mu = rng.normal(1, 2, 20_000)
    log_weight = (mu - 1) ** 2 / 8 - mu**2 / 2
    table = pmm.ReferenceTable({"mu": mu}, {"x": rng.normal(mu, 1)}, log_weight=log_weight)
    assert pmm.checks.calibration(table, random_seed=1).passed


@pytest.mark.slow
def test_calibration_reads_simuk():
    simuk = pytest.importorskip("simuk")
    options = {"draws": 100, "tune": 100, "chains": 1, "progressbar": False}
    # The ranks keep to about 0.3 to 0.7. With 25 of them, the test would only just see that.
    sbc = simuk.SBC(toys.toy(epsilon=2.0), num_simulations=80, sample_kwargs=options, seed=1)
    sbc.run_simulations()
    assert "mu are too wide" in pmm.checks.calibration(sbc, random_seed=1).problems[0]


def test_several_likelihoods_and_labelled_parameters():
    with pm.Model(coords={"site": ["north", "$south"]}) as model:
        mu = pm.Normal("mu", 0, 3, dims="site")
        pmm.ABC("first", toys.noisy(0.2), mu[0], observed=1.0, epsilon=0.1)
        pmm.ABC("second", toys.noisy(0.2), mu[1], observed=-1.0, epsilon=1.0)
    report = pmm.diagnose(toys.sample_abc(model, 1000), model=model, random_seed=1)
    assert report.failed == ["epsilon"]
    assert "makes mu[$south] up to" in report["epsilon"].problems[0]
    assert report["misfit"].data["statistic"].values.tolist() == [
        "first: statistic",
        "second: statistic",
    ]
    draws_without_error(report["annealing"])


def test_a_saved_fit_without_its_model_says_what_was_skipped(tmp_path):
    abc_fit(0.03)[1].to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    report = pmm.diagnose(xr.load_datatree(tmp_path / "fit.nc", engine="h5netcdf"), random_seed=1)
    assert (report.failed, list(report.skipped)) == ([], ["misfit", "identification"])
    assert not report.passed
    assert "Pass model=" in str(report)


def test_the_wrong_model_or_input_is_refused():
    model, idata = abc_fit(0.03)
    with pytest.raises(ValueError, match="not those of the fit"):
        pmm.diagnose(idata, model=toys.toy(observed=toys.DATA + 1))
    with pytest.raises(TypeError, match="posterior group"):
        pmm.diagnose(model)
    with pytest.raises(ValueError, match="SyntheticLikelihood"):
        pmm.checks.noise(idata, model=model)


def test_a_table_fit_is_judged_against_the_statistics_that_it_matched():
    summary = pmm.summaries.moments(2)
    model = toys.toy(summary=summary)
    table = pmm.reference_table(20_000, model=model, random_seed=1, progressbar=False)
    assert "observed_data" in table.sample(random_seed=1).children
    possible, impossible = (table.sample(observed=[5.0, sd], random_seed=1) for sd in (1.0, 1.9))
    assert "observed_data" not in possible.children
    assert possible.sample_stats["abc_observed"][0, 0].values.tolist() == [5.0, 1.0]
    assert pmm.checks.misfit(possible, model=model, random_seed=1).passed
    assert not pmm.checks.misfit(impossible, model=model, random_seed=1).passed
    with pytest.raises(ValueError, match=r"other statistics.*\['sd'\] are unknown"):
        pmm.checks.misfit(table.sample(observed=[5.0], statistics="mean"), model=model)


def test_a_diagnosis_keeps_its_workers_until_it_ends(monkeypatch):
    model, idata = abc_fit(0.03)
    released = []

    class CountedPool(pools.Pool):
        def release(self):
            released.append(self)

    with ThreadPoolExecutor(1) as threads:
        monkeypatch.setattr(workers, "pool_of", CountedPool)
        pmm.diagnose(idata, model=model, executor=threads, random_seed=1)
    assert len(released) == 1
