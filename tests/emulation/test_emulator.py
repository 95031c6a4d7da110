from dataclasses import replace

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_moments as pmm
from pymc_moments.emulation.checks import check_emulator, warn_of_faults
from pymc_moments.emulation.rounds import Posterior, Simulations
from pymc_moments.model.graph import UNCOMPILED

QUIET = {"random_seed": 0, "progressbar": False}
DESIGN = np.column_stack([np.ones(20), np.linspace(-1, 1, 20)])
DATA = DESIGN @ [1.0, -0.5]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2))
MEAN, SD = COVARIANCE @ DESIGN.T @ DATA, np.sqrt(np.diag(COVARIANCE))


@pmm.batched
def simulate(rng, means, sd):
    return rng.normal(means, sd[:, None])


@pmm.batched
def summary(y):
    return {"level": y.sum(axis=1), "trend": y @ DESIGN[:, 1]}


def regression(data=DATA, prior_sd=1.0, noise=1.0, kind=pmm.ABC):
    with pm.Model(coords={"term": ["level", "trend"]}) as model:
        beta = pm.Normal("beta", 0, prior_sd, dims="term")
        means = pm.Data("design", DESIGN) @ beta
        y = kind("y", simulate, means, noise, summary=summary, observed=pm.Data("data", data))
        pm.Deterministic("first_residual", y[0] - beta[0])
    return model


@pytest.fixture(scope="module")
def emulator():
    return pmm.Emulator.fit(1000, model=regression(), **QUIET)


def assert_is_the_posterior(beta, mean=MEAN, sd=SD):
    np.testing.assert_array_less(np.abs(beta.mean(["chain", "draw"]) - mean), 0.25 * sd)
    np.testing.assert_allclose(beta.std(["chain", "draw"]), sd, rtol=0.15)


def test_the_result_is_plain_arviz_and_survives_netcdf(emulator, tmp_path):
    idata = emulator.sample(random_seed=0)
    assert_is_the_posterior(idata.posterior["beta"])
    assert idata.posterior["beta"].shape == (1, 1000, 2)
    assert az.summary(idata, var_names="beta")["ess_bulk"].min() > 700
    idata.to_netcdf(tmp_path / "fit.nc")
    loaded = xr.load_datatree(tmp_path / "fit.nc")
    assert loaded.attrs["n_simulations"] == 1000
    assert loaded["emulator_check"]["statistic"].to_numpy().tolist() == ["level", "trend"]


def with_a_further_term(emulator):
    """Return the model, and its exact posterior's mean and standard deviation."""
    with emulator.to_model() as model:
        pm.Normal("more", model["beta"][1], 0.2, observed=0.5)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN + np.diag([1, 26]))
    return model, covariance @ (DESIGN.T @ DATA + [0, 12.5]), np.sqrt(np.diag(covariance))


def test_the_emulated_model_takes_a_further_term_under_nuts(emulator):
    model, mean, sd = with_a_further_term(emulator)
    idata = pm.sample(500, tune=300, chains=2, cores=1, quiet=True, model=model, **QUIET)
    assert not idata.sample_stats["diverging"].any()
    assert_is_the_posterior(idata.posterior["beta"], mean, sd)


@pytest.mark.slow
def test_the_emulated_model_under_map(emulator):
    model, mean, sd = with_a_further_term(emulator)
    found = pm.find_MAP(model=model, return_inferencedata=True, jitter=False, progressbar=False)
    mode = {name: values.to_numpy()[0, 0] for name, values in found.posterior.items()}
    np.testing.assert_array_less(np.abs(mode["beta"] - mean), 0.3 * sd)
    assert mode["first_residual"] == pytest.approx(DATA[0] - mode["beta"][0])


@pytest.mark.slow
def test_the_emulated_model_under_smc(emulator):
    idata = pm.sample_smc(1000, chains=2, cores=1, model=emulator.to_model(), **QUIET)
    assert_is_the_posterior(idata.posterior["beta"])


def test_pytensor_and_numpy_agree_until_the_data_change(emulator):
    model, idata = emulator.to_model(), emulator.sample(3, random_seed=0)
    logp = model.compile_logp(mode=UNCOMPILED)
    points = [{"beta": beta} for beta in idata.posterior["beta"].to_numpy()[0]]
    np.testing.assert_allclose([*map(logp, points)], idata.sample_stats["lp"][0], atol=1e-4)
    beyond_the_fence = MEAN + 30 * SD
    expected = emulator._posterior.log_density(beyond_the_fence[None])[0]
    assert logp({"beta": beyond_the_fence}) == pytest.approx(expected, rel=1e-4)
    slope = model.compile_dlogp(mode=UNCOMPILED)({"beta": MEAN + SD})
    exact = -np.linalg.solve(COVARIANCE, SD)
    np.testing.assert_allclose(slope * SD, exact * SD, atol=0.3)
    assert model.first_residual.eval({model.beta: MEAN}, mode=UNCOMPILED) == DATA[0] - MEAN[0]
    assert model.emulator is emulator
    for name, new, old in [("data", DATA[:5], DATA), ("design", 2 * DESIGN, DESIGN)]:
        pm.set_data({name: new}, model=model)
        with pytest.raises(ValueError, match=f"other values of '{name}'"):
            logp(points[0])
        pm.set_data({name: old}, model=model)


def test_save_load_and_extend(emulator, tmp_path):
    emulator.save(tmp_path / "emulator.nc")
    model = regression()
    loaded = pmm.Emulator.load(tmp_path / "emulator.nc", model=model)
    assert loaded.check.equals(emulator.check)
    assert loaded.sample(random_seed=1).posterior.equals(emulator.sample(random_seed=1).posterior)
    extended = loaded.extend(500, **QUIET)
    assert (loaded.n_simulations, extended.n_simulations) == (1000, 1500)
    assert_is_the_posterior(extended.sample(random_seed=0).posterior["beta"])
    starts = np.array([start["beta"] for start in extended.initvals(3, random_seed=0)])
    assert starts.shape == (3, 2)
    assert (np.abs(starts - MEAN) < 5 * SD).all()
    pm.set_data({"data": DATA + 1}, model=model)
    with pytest.raises(ValueError, match="set_data has changed"):
        loaded.sample()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": DATA + 0.01}, "observed data"),
        ({"prior_sd": 2.0}, "priors"),
        ({"noise": 2.0}, "simulator arguments"),
        ({"kind": pmm.SyntheticLikelihood}, "kinds of likelihood"),
    ],
)
def test_loading_refuses_another_model(emulator, tmp_path, change, named):
    emulator.save(tmp_path / "emulator.nc")
    with pytest.raises(ValueError, match=f"other {named}"):
        pmm.Emulator.load(tmp_path / "emulator.nc", model=regression(**change))


def test_loading_refuses_another_format(tmp_path):
    xr.Dataset(attrs={"format": "pymc_moments.emulator", "version": 2}).to_netcdf(tmp_path / "x.nc")
    with pytest.raises(ValueError, match="version 2"):
        pmm.Emulator.load(tmp_path / "x.nc", model=regression())


def test_a_seed_fixes_every_simulation_and_the_budget_is_exact():
    calls = []

    def recording(rng, mu):
        calls.append(rng.normal(mu))
        return calls[-1]

    with pm.Model():
        pmm.ABC("y", recording, pm.Normal("mu"), observed=0.3)
        first, second = (pmm.sample_emulated(n_simulations=501, **QUIET) for _ in range(2))
    assert len(calls) == 1002
    assert calls[:501] == calls[501:]
    assert first.posterior.equals(second.posterior)


def test_the_check_catches_an_overconfident_emulator(emulator):
    good, rng = emulator._posterior, np.random.default_rng(0)
    (density,) = good.densities
    narrow = replace(density.statistics, whitening=3 * density.statistics.whitening)
    bad = Posterior(good.sources, [replace(density, statistics=narrow)], good.cover)
    twins = np.repeat(rng.multivariate_normal(MEAN, COVARIANCE, 200), 2, axis=0)
    fresh = Simulations.run(good.sources.problem, twins, rng)
    check = check_emulator(good, fresh, fresh, rng)
    np.testing.assert_allclose(check["coverage"], 0.9, atol=0.06)
    warn_of_faults(check)
    with pytest.warns(pmm.MomentsWarning, match="misjudges the spread.*90% regions"):
        warn_of_faults(check_emulator(bad, fresh, fresh, rng))
    with pytest.warns(pmm.MomentsWarning, match="far from normal"):
        warn_of_faults(check.assign(normal=True, coverage=0.7))


def one_parameter(simulator, observed):
    with pm.Model() as model:
        pmm.ABC("y", pmm.batched(simulator), pm.Uniform("mu", 0, 1), observed=observed)
    return model


@pytest.mark.slow
def test_the_check_catches_detail_too_fine_to_learn():
    model = one_parameter(lambda rng, mu: rng.normal(np.sin(3000 * mu), 0.05), 0.5)
    with pytest.warns(pmm.MomentsWarning, match="misses how"):
        pmm.Emulator.fit(1200, model=model, **QUIET)


@pytest.mark.slow
def test_a_statistic_without_noise_is_named():
    model = one_parameter(lambda rng, mu: np.column_stack([rng.normal(mu), mu**2]), [0.5, 0.25])
    with pytest.warns(pmm.MomentsWarning, match=r"\[1\]'\] of 'y' follow from the parameters"):
        pmm.Emulator.fit(400, model=model, **QUIET)


def test_data_outside_the_simulations_are_named():
    model = one_parameter(lambda rng, mu: np.column_stack([rng.normal(mu), mu * 0]), [0.5, 1.0])
    with pytest.warns(pmm.MomentsWarning, match=r"\[1\]'\] of 'y' lie outside all"):
        pmm.Emulator.fit(400, model=model, **QUIET)


@pytest.mark.slow
def test_data_that_are_odd_only_in_combination_are_reported():
    def twins(rng, mu):
        return rng.normal(rng.normal(mu)[:, None], 0.1, (len(mu), 2))

    with pytest.warns(pmm.MomentsWarning, match="Taken together"):
        pmm.Emulator.fit(1000, model=one_parameter(twins, [0.0, 1.0]), **QUIET)


@pytest.mark.parametrize(
    ("simulator", "observed", "n_simulations", "message"),
    [
        (lambda rng, mu: rng.normal(mu) * np.nan, 0.0, 500, "Only 0 of 460 simulations"),
        (lambda rng, mu: rng.normal(mu) * 0, 0.0, 500, "was constant"),
        (lambda rng, mu: rng.normal(mu), 0.0, 50, "Use at least 148"),
        (lambda rng, mu: rng.normal(mu), 0.0, 1e3 + 0.5, "whole number"),
        (lambda rng, mu: rng.normal(mu), 0.0, 10**9, "Lower n_simulations"),
        (lambda rng, mu: rng.random((len(mu), 201)), np.zeros(201), 9999, "201 statistics"),
    ],
)
def test_hopeless_requests_are_refused(simulator, observed, n_simulations, message):
    with pytest.raises(ValueError, match=message):
        pmm.emulate(n_simulations, model=one_parameter(simulator, observed), **QUIET)


def test_draws_that_cannot_fit_in_memory_are_refused(emulator):
    with pytest.raises(ValueError, match="Ask for fewer"):
        emulator.sample(10**10)
    with pytest.raises(ValueError, match="Ask for fewer"):
        pmm.sample_emulated(10**10, model=regression())


def test_an_interrupted_fit_gives_a_model_and_can_be_saved(tmp_path):
    calls = iter(range(500))

    def interrupted(rng, mu):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return rng.normal(mu, 0.5)

    with pm.Model():
        pmm.ABC("y", interrupted, pm.Normal("mu"), observed=0.3)
        with pytest.warns(pmm.MomentsWarning, match="interrupted"):
            smooth = pmm.emulate(3000, **QUIET)
        smooth.emulator.save(tmp_path / "rough.nc")
        with pytest.warns(pmm.MomentsWarning, match="could not be checked"):
            idata = pmm.Emulator.load(tmp_path / "rough.nc").sample(1, random_seed=0)
    logp = smooth.compile_logp(mode=UNCOMPILED)({"mu": idata.posterior["mu"].item()})
    assert logp == pytest.approx(idata.sample_stats["lp"].item(), abs=1e-4)


def test_a_model_without_a_simulator_is_refused():
    with pm.Model(), pytest.raises(ValueError, match="no simulator likelihood"):
        pmm.sample_emulated()
