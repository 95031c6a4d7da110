import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_moments as pmm
from pymc_moments.population import importance
from tests import toys
from tests.toys import assert_mean, assert_moments, noisy, sample_abc, toy

METHODS = ["rejection", "importance", "smc"]


def assert_evidence(attrs, expected):
    assert 0 < attrs["log_evidence_se"] < 0.1
    assert abs(attrs["log_evidence"] - np.log(expected)) < toys.SIGMAS * attrs["log_evidence_se"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("kernel", "n_sim"), [*((k, 1) for k in toys.KERNELS), ("uniform", 5)])
def test_posterior_and_evidence(method, kernel, n_sim):
    mean, sd, evidence = toys.toy_by_quadrature(lambda gap: toys.KERNELS[kernel](gap / 0.3))
    idata = sample_abc(toy(kernel=kernel, epsilon=0.3, n_sim=n_sim), 4000, method=method)
    assert_moments(idata.posterior["mu"], mean, sd)
    assert_evidence(idata.attrs, evidence)
    assert idata.attrs["weighted_ess"] >= 4000


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kernel", ["uniform", "gaussian"])
def test_automatic_epsilon(method, kernel):
    idata = sample_abc(toy(kernel=kernel), method=method)
    assert_moments(idata.posterior["mu"], *toys.toy_posterior())


def test_smc_and_the_step_methods_share_one_target():
    model = toy()
    population, chains = sample_abc(model, 100), toys.sample(model, 10)
    for name in ("abc_epsilon", "abc_scale"):
        assert np.unique(population.sample_stats[name]) == np.unique(chains.sample_stats[name])


def test_importance_with_a_hard_kernel_is_rejection():
    first, second = (sample_abc(toy(epsilon=0.2), method=method) for method in METHODS[:2])
    assert first.posterior["mu"].equals(second.posterior["mu"])


def counted(simulator):
    def simulate(rng, mu):
        simulate.means.append(simulator(rng, mu))
        return simulate.means[-1]

    simulate.means = []
    return simulate


def test_keep_gives_exactly_the_nearest_share():
    simulate = counted(noisy(0.2))
    model = toy(pmm.batched(simulate), None, observed=1.0, epsilon=5.0)
    idata = sample_abc(model, 100, method="rejection", keep=0.01, n_simulations=20_000)
    nearest = np.sort(np.abs(np.concatenate(simulate.means) - 1))[:200]
    np.testing.assert_allclose(np.sort(idata.particles["distance"]), nearest)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"epsilon": 0.3, "n_sim": 3}])
def test_budget_is_a_hard_cap_and_is_used(method, options):
    simulate = counted(noisy(0.2))
    idata = sample_abc(
        toy(pmm.batched(simulate), None, observed=1.0, **options),
        method=method,
        n_simulations=10_000,
    )
    assert 9_997 < sum(map(len, simulate.means)) == idata.attrs["n_simulations"] <= 10_000


@pytest.mark.parametrize("method", METHODS)
def test_potentials_orderings_and_ordinary_likelihoods_are_respected(method):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        pair = pm.Normal(
            "pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
        )
        pm.Potential("tilt", -2 * (mu - 1) ** 2)
        pm.Normal("exact", mu, 0.5, observed=1.5)
        pm.Deterministic("gap", pair[1] - pair[0])
        pmm.ABC("y", noisy(0.5), mu, observed=0.0, kernel="gaussian", epsilon=0.5)
    posterior = sample_abc(model, method=method).posterior
    assert_moments(posterior["mu"], *toys.normal_posterior(1.0, 0.1))
    assert_mean(posterior["gap"], 2 / np.sqrt(np.pi))


@pytest.mark.parametrize("method", ["rejection", "smc"])
def test_hierarchical_integer_and_simplex_parameters(method):
    simulate = pmm.batched(lambda rng, n, p: np.c_[rng.binomial(n, 0.5), rng.multinomial(2, p)])
    with pm.Model() as model:
        count = pm.Poisson("count", pm.Gamma("rate", 4, 1))
        pmm.ABC("y", simulate, count, pm.Dirichlet("shares", np.ones(3)), observed=[3, 2, 0, 0])
    idata = sample_abc(model, method=method, adjust="linear")
    assert_moments(idata.posterior["rate"], 7 / 1.5, np.sqrt(7) / 1.5)
    assert_mean(idata.posterior["count"], 3 + 7 / 3)
    assert_mean(idata.posterior["shares"], [0.6, 0.2, 0.2])
    assert_evidence(idata.attrs, stats.nbinom.pmf(3, 4, 2 / 3) / 6)


def test_flat_prior_needs_smc():
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.2), pm.Flat("mu"), observed=30.0)
    with pytest.raises(ValueError, match="method='smc'"):
        sample_abc(model, method="rejection")
    assert_moments(sample_abc(model).posterior["mu"], 30, 0.2)


def test_importance_from_a_proposal_is_right_and_cheaper():
    model = toy(kernel="gaussian", epsilon=0.05)
    from_prior = sample_abc(model, method="importance")
    estimate = pmm.gmm(lambda p: (toys.DATA - p["mu"])[:, None], {"mu": 0.0})
    off_centre = {"mu": np.random.default_rng(0).normal(1.2, 0.3, 500)}
    for proposal in (estimate, from_prior, off_centre):
        idata = sample_abc(model, method="importance", proposal=proposal)
        assert_moments(idata.posterior["mu"], *toys.toy_posterior(0.05))
        assert idata.attrs["n_simulations"] < from_prior.attrs["n_simulations"] / 2


@pytest.mark.parametrize("adjust", ["linear", "ridge"])
def test_adjustment_removes_the_bias_of_a_wide_epsilon(adjust):
    idata = sample_abc(toy(epsilon=2.0), method="rejection", adjust=adjust)
    assert_moments(idata.posterior["mu"], *toys.toy_posterior())


def test_adjustment_keeps_bounds_and_modes():
    with pm.Model() as model:
        theta, share = pm.Normal("theta", 0, 2), pm.Uniform("share")
        simulate = pmm.batched(lambda rng, t, s: noisy(0.1)(rng, np.c_[np.abs(t), s]))
        pmm.ABC("y", simulate, theta, share, observed=[2.0, 0.0], epsilon=0.6)
    posterior = sample_abc(model, adjust="linear").posterior
    assert (posterior["share"] > 0).all()
    assert_mean(posterior["theta"] > 0, 0.5)
    assert_moments(abs(posterior["theta"]), *toys.normal_posterior(2, 0.01, prior_sd=2))


def test_result_is_aligned_honest_and_survives_netcdf(tmp_path):
    with pm.Model(coords={"axis": ["x", "y"]}) as model:
        theta = pm.Normal("theta", 0, 3, dims="axis")
        pm.Deterministic("double", 2 * theta, dims="axis")
        pmm.ABC(
            "y",
            noisy(1e-7),
            theta,
            observed=[1.0, 2.0],
            kernel="gaussian",
            epsilon=0.5,
            dims="axis",
        )
    sample_abc(model, 10_000, method="importance", n_simulations=8000).to_netcdf(
        tmp_path / "fit.nc"
    )
    idata = xr.load_datatree(tmp_path / "fit.nc")
    theta, stats_ = idata.posterior["theta"], idata.sample_stats
    np.testing.assert_allclose(stats_["abc_summary"], theta, atol=1e-5)
    np.testing.assert_allclose(
        stats_["abc_distance"], np.linalg.norm(theta - [1, 2], axis=-1), atol=1e-5
    )
    np.testing.assert_allclose(idata.particles["theta"][stats_["abc_particle"][0].values], theta[0])
    np.testing.assert_allclose(idata.posterior["double"], 2 * theta)
    weights = np.exp(idata.particles["log_weight"])
    assert idata.attrs["weighted_ess"] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    # ArviZ's own estimate has an error of about a quarter at this size.
    assert az.ess(idata)["theta"].max() < 2 * idata.attrs["weighted_ess"] < 2000
    predictive = pm.sample_posterior_predictive(
        idata.sel(draw=slice(9)), model=model, progressbar=False
    )
    np.testing.assert_allclose(predictive.posterior_predictive["y"], theta[:, :10], atol=1e-5)


def test_unreachable_epsilon_keeps_the_work_done():
    with pytest.warns(pmm.MomentsWarning, match=r"out of reach.*best distance"):
        idata = sample_abc(toy(epsilon=1e-12), n_simulations=50_000)
    assert_moments(idata.posterior["mu"], *toys.toy_posterior())
    with pytest.raises(RuntimeError, match="best distance"):
        sample_abc(toy(epsilon=1e-12), method="rejection")


def test_tiny_soft_kernel_warns_of_one_effective_particle():
    with pytest.warns(pmm.MomentsWarning, match="weighted ESS is only 1,"):
        idata = sample_abc(
            toy(kernel="gaussian", epsilon=1e-9), method="importance", n_simulations=5000
        )
    assert np.isfinite(idata.posterior["mu"]).all()


def test_heavy_tailed_weights_warn():
    with toy(epsilon=50.0) as model:
        pm.Potential("tail", 0.9 * model["mu"] ** 2 / 18)
    with pytest.warns(pmm.MomentsWarning, match="Pareto k|weighted ESS"):
        sample_abc(model, 100, method="importance", n_simulations=5000)


@pytest.mark.parametrize("method", METHODS)
def test_thinning_for_memory_changes_nothing(method, monkeypatch):
    monkeypatch.setattr(importance, "CAPACITY", 1)
    mean, sd, evidence = toys.toy_by_quadrature(lambda gap: np.exp(-gap / 0.3))
    idata = sample_abc(
        toy(kernel="laplace", epsilon=0.3), 500, method=method, n_simulations=200_000
    )
    assert idata.particles.sizes["particle"] <= 5000
    assert_moments(idata.posterior["mu"], mean, sd)
    assert_evidence(idata.attrs, evidence)


def test_a_million_simulations_to_keep_a_hundred():
    model = toy(summary=pmm.batched(lambda x: x[:, :20]))
    sample_abc(model, 100, method="rejection", keep=0.1)
    tracemalloc.start()
    idata = sample_abc(model, 100, method="rejection", keep=1e-4, n_simulations=1_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert idata.particles.sizes["particle"] == 100
    assert peak < 1_000_000 * 20 * 8 / 2


@pytest.mark.parametrize("method", METHODS)
def test_seed_decides_the_draws(method):
    model = toy()
    first, again, other = (
        sample_abc(model, 200, method=method, random_seed=s).posterior["mu"]
        for s in (1, np.random.default_rng(1), 2)
    )
    assert first.equals(again)
    assert not np.isin(first, other).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mcmc"}, "Choose from"),
        ({"adjust": True}, "Choose from"),
        ({"keep": 0.1}, "method='rejection'"),
        ({"keep": 5, "method": "rejection"}, "share"),
        ({"proposal": {}}, "method='importance'"),
        ({"n_simulations": 0}, "n_simulations"),
        ({"draws": 10**10}, "the limit is"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sample_abc(toy(), **options)


def test_synthetic_likelihood_is_refused():
    with pytest.raises(ValueError, match="sample_emulated"):
        sample_abc(toy(kind=pmm.SyntheticLikelihood))


def prior_model(sd, observed=1.0, **options):
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.5), pm.Normal("mu", 0, sd), observed=observed, **options)
    return model


@pytest.mark.parametrize("options", [{"kernel": "gaussian", "epsilon": 0.3}, {}])
def test_model_probabilities_match_the_closed_form(options):
    models = {"wide": prior_model(5, **options), "tight": prior_model(1, **options)}
    table = pmm.compare_abc(models, random_seed=1, progressbar=False)
    density = stats.norm.pdf(
        1, 0, np.sqrt(np.array([1, 25]) + 0.25 + options.get("epsilon", 0) ** 2)
    )
    assert list(table.index) == ["tight", "wide"]
    assert (
        abs(table["probability"] - density / density.sum()) < toys.SIGMAS * table["probability_se"]
    ).all()
    assert (table["probability_se"] < 0.01).all()
    if options:
        errors = table["log_evidence"] - np.log(density * 0.3 * np.sqrt(2 * np.pi))
        assert (abs(errors) < toys.SIGMAS * table["log_evidence_se"]).all()


@pytest.mark.parametrize("other", [{"epsilon": 0.2}, {"epsilon": 0.1, "observed": 2.0}])
def test_models_that_measure_different_things_are_not_compared(other):
    with pytest.raises(ValueError, match="comparable only"):
        pmm.compare_abc({"a": prior_model(1, epsilon=0.1), "b": prior_model(2, **other)})


class TestReferenceTable:
    def test_other_tolerances_statistics_and_data_need_no_simulation(self, tmp_path):
        simulate = counted(lambda rng, mu: np.c_[rng.normal(mu, 0.2), rng.normal(mu, 1)])
        model = toy(
            pmm.batched(simulate),
            pmm.batched(lambda x: {"sharp": x[:, 0], "blunt": x[:, 1]}),
            observed=[1.0, 0.0],
        )
        pmm.reference_table(60_000, model=model, random_seed=1, progressbar=False).save(
            tmp_path / "table.nc"
        )
        table = pmm.ReferenceTable.load(tmp_path / "table.nc", model=model)
        soft = {"kernel": "gaussian", "epsilon": 0.3, "random_seed": 1}
        assert_moments(
            table.sample(statistics=["blunt"], **soft).posterior["mu"],
            *toys.normal_posterior(0, 1.09),
        )
        moved = table.sample(statistics=["sharp"], observed={"sharp": -2}, **soft)
        assert_moments(moved.posterior["mu"], *toys.normal_posterior(-2, 0.13))
        adjusted = table.sample(keep=0.1, adjust="linear", random_seed=1)
        assert_moments(adjusted.posterior["mu"], *toys.normal_posterior(25 / 26, 1 / 26))
        assert sum(map(len, simulate.means)) == 60_000

    def test_users_own_table(self):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(
            {"rate": rng.gamma(2, 2, 50_000), "label": rng.integers(2, size=50_000)}
        )
        frame["count"] = rng.poisson(frame["rate"])
        frame.loc[::10, "count"] = np.nan
        table = pmm.ReferenceTable(frame[["rate", "label"]], frame[["count"]])
        posterior = table.sample(observed=[0], epsilon=0, adjust="linear", random_seed=1).posterior
        assert_moments(posterior["rate"], 2 / 1.5, np.sqrt(2) / 1.5)
        assert set(np.unique(posterior["label"])) == {0, 1}
        with pytest.raises(ValueError, match="same order"):
            pmm.ReferenceTable(frame[["rate"]], frame[["count"]][::-1])
        with pytest.raises(ValueError, match=r"lacks finite values for .*'count'"):
            table.sample(observed={"total": 3})

    def test_own_table_of_a_vector_parameter(self):
        rng = np.random.default_rng(0)
        theta = rng.normal(0, 3, (50_000, 2))
        table = pmm.ReferenceTable({"theta": theta}, rng.normal(theta, 0.5))
        idata = table.sample(observed=[1, -1], keep=0.02, adjust="linear", random_seed=1)
        assert_moments(idata.posterior["theta"], *toys.normal_posterior(np.array([1, -1]), 0.25))

    def test_table_too_large_for_memory(self):
        with pytest.raises(ValueError, match="the limit is"):
            pmm.reference_table(10**10, model=toy())


def plateau(prior_sd, observed=30, **options):
    """Nearly all of the prior gives 0 or 100 successes."""
    with pm.Model() as model:
        chance = pm.math.sigmoid(pm.Normal("logit", 0, prior_sd))
        simulate = pmm.batched(lambda rng, p: rng.binomial(100, p))
        pmm.ABC("y", simulate, chance, observed=observed, **options)
    return model


@pytest.mark.parametrize("options", [{}, {"kernel": "gaussian"}, {"epsilon": 0}])
@pytest.mark.parametrize("fit", [sample_abc, toys.sample])
def test_epsilon_leaves_a_plateau_of_ties(fit, options):
    mean, variance = (
        special.polygamma(0, 30) - special.polygamma(0, 70),
        special.polygamma(1, [30, 70]).sum(),
    )
    assert_moments(fit(plateau(3000, **options)).posterior["logit"], mean, np.sqrt(variance))


@pytest.mark.parametrize("method", ["rejection", "smc"])
def test_plateau_that_cannot_be_left_is_reported(method):
    with pytest.warns(pmm.MomentsWarning, match="one and the same"):
        sample_abc(plateau(1e9), method=method)


@pytest.mark.parametrize("fit", [sample_abc, toys.sample])
def test_angle_in_a_nested_model(fit):
    with pm.Model() as model:
        angle = pm.VonMises("angle", 0, 1)
        with pm.Model("site"):
            options = {"kernel": "gaussian", "epsilon": 0.4}
            pmm.ABC("y", noisy(0.3), pm.math.cos(angle), observed=-1.0, **options)
    grid = np.linspace(-np.pi, np.pi, 2000)
    density = np.exp(np.cos(grid) - 2 * (np.cos(grid) + 1) ** 2)
    assert_moments(fit(model).posterior["angle"], *toys.grid_moments(grid, density))


def test_adjustment_moves_counts_that_span_many_values():
    with pm.Model() as model:
        pmm.ABC("y", noisy(10), pm.DiscreteUniform("n", 0, 1000), observed=500.0, epsilon=100)
    posterior = sample_abc(model, adjust="linear").posterior
    assert posterior["n"].dtype.kind == "i"
    # Spreading an integer over its interval and rounding it again each add 1/12 to the variance.
    assert_moments(posterior["n"], 500, np.sqrt(100 + 1 / 6))


def test_data_that_no_simulation_matches_are_reported(caplog):
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.05), pm.Normal("theta") ** 2, observed=-0.5)
    sample_abc(model, 200)
    assert "to one side of the observed statistics ['statistic']" in caplog.text


@pytest.mark.parametrize("fit", [sample_abc, toys.sample])
def test_epsilon_leaves_a_noisy_plateau(fit):
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.03), pm.math.sigmoid(pm.Normal("logit", 0, 1000)), observed=0.3)
    grid = np.linspace(-3, 1, 2000)
    exact = toys.grid_moments(grid, stats.norm.pdf(0.3, special.expit(grid), 0.03))
    assert_moments(fit(model).posterior["logit"], *exact)


def test_narrow_basin_that_matches_beats_a_broad_one_that_does_not():
    with pm.Model() as model:
        theta = pm.Uniform("theta", -10, 10)
        level = pm.math.minimum(0.3 + 0.2 * abs(theta + 5), 100 * abs(theta - 5))
        pmm.ABC("y", noisy(0.05), level, observed=0.0)
    assert_moments(sample_abc(model).posterior["theta"], 5, 0.0005)


def test_a_costly_pilot_does_not_end_the_run_before_it_has_particles(monkeypatch):
    monkeypatch.setattr("pymc_moments.population.importance.SIMULATIONS_TO_JUDGE", 10_000)
    models = {"one": toy(), "same": toy()}
    table = pmm.compare_abc(models, draws=300, random_seed=1, progressbar=False)
    assert (abs(table["probability"] - 0.5) < toys.SIGMAS * table["probability_se"]).all()
    assert toys.sample_abc(toy(), 300).attrs["weighted_ess"] >= 300
