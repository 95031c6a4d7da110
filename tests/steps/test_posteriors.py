"""The step methods against posteriors that are known exactly."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_moments as pmm
from pymc_moments.steps import independence, tuning
from tests import toys
from tests.toys import assert_mean, assert_moments, noisy, sample, toy


def test_toy_through_plain_sample():
    idata = sample(toy(toys.simulate, np.mean, kernel="gaussian", epsilon=0.02))
    assert_moments(idata.posterior["mu"], *toys.toy_posterior(0.02))
    assert az.ess(idata)["mu"] > 400


@pytest.mark.parametrize("n_sim", [1, 5])
@pytest.mark.parametrize("kernel", toys.KERNELS)
def test_kernels(kernel, n_sim):
    mean, sd, _ = toys.toy_by_quadrature(lambda gap: toys.KERNELS[kernel](gap / 0.3))
    idata = sample(toy(kernel=kernel, epsilon=0.3, n_sim=n_sim), 3000)
    assert_moments(idata.posterior["mu"], mean, sd)


@pytest.mark.parametrize("options", [{}, {"kernel": "gaussian"}, {"distance": "mahalanobis"}])
def test_automatic_epsilon(options):
    assert_moments(sample(toy(**options)).posterior["mu"], *toys.toy_posterior())


@pytest.mark.parametrize("n_sim", ["auto", 8])
def test_synthetic_likelihood_targets_the_mean_of_its_estimate(n_sim):
    idata = sample(toy(kind=pmm.SyntheticLikelihood, n_sim=n_sim), 5000)
    m = int(idata.sample_stats["synthetic_n_sim"][0, 0])
    assert m == (50 if n_sim == "auto" else n_sim)
    grid = np.linspace(-2, 4, 1201)
    variances = stats.chi2.ppf(np.linspace(0, 1, 2001)[1::2], m - 1) / (m - 1) / 25
    density = stats.norm.pdf(toys.DATA.mean(), grid[:, None], np.sqrt(variances + 1 / 25 / m))
    assert_moments(
        idata.posterior["mu"],
        *toys.grid_moments(grid, density.mean(axis=1) * stats.norm.pdf(grid, 0, 3)),
    )


def flaky(share):
    @pmm.batched
    def simulate(rng, mu):
        fails = rng.random(len(mu)) < share(mu)
        return np.where(fails[:, None], np.nan, toys.simulate_batch(rng, mu))

    return simulate


def test_random_failures_are_counted_and_change_nothing(caplog):
    idata = sample(toy(flaky(lambda mu: 0.05), kernel="gaussian", epsilon=0.2))
    assert_moments(idata.posterior["mu"], *toys.toy_posterior(0.2))
    failed, total = (
        idata.sample_stats[name].sum().item() for name in ("n_failed_simulations", "n_simulations")
    )
    assert stats.binomtest(failed, total, 0.05).pvalue > 1e-4
    assert "simulations failed" in caplog.text


@pytest.mark.parametrize("kind", [pmm.ABC, pmm.SyntheticLikelihood])
def test_failures_that_depend_on_the_parameter_scale_the_likelihood(kind):
    options = {"n_sim": 400} if kind is pmm.SyntheticLikelihood else {}
    idata = sample(toy(flaky(lambda mu: np.where(mu > 1, 0.6, 0.1)), kind=kind, **options))
    above = stats.norm.sf(1, *toys.toy_posterior())
    assert_mean(idata.posterior["mu"] > 1, 0.4 * above / (0.4 * above + 0.9 * (1 - above)))


def test_constant_summary_returns_the_prior_and_never_leaves_its_support():
    @pmm.batched
    def simulate(rng, sigma, share, free):
        assert (sigma > 0).all()
        assert ((share > 0) & (share < 1)).all()
        assert (free >= 0).all()
        return 0 * rng.normal(sigma)

    with pm.Model() as model:
        params = (
            pm.HalfNormal("sigma"),
            pm.Beta("share", 0.5, 0.5),
            pm.Exponential("free", 1, default_transform=None),
        )
        pmm.ABC("y", simulate, *params, observed=0)
    posterior = sample(model, 3000).posterior
    assert_moments(posterior["sigma"], *np.array(stats.halfnorm.stats()) ** [1, 0.5])
    assert_moments(posterior["share"], 0.5, np.sqrt(1 / 8))
    assert_moments(posterior["free"], 1, 1)


def test_integer_simplex_ordered_and_matrix_parameters_together(tmp_path):
    @pmm.batched
    def simulate(rng, n, label, shares, pair, matrix, single):
        assert n.dtype.kind == label.dtype.kind == "i"
        assert (matrix.shape[1:], single.shape[1:]) == ((2, 2), (1,))
        coin = rng.random(len(n)) < np.array([0.1, 0.5, 0.9])[label]
        return np.c_[rng.binomial(n, 0.5), coin, rng.multinomial(2, shares)]

    with pm.Model(coords={"kind": list("abc"), "row": [1, 2], "column": [3, 4]}) as model:
        label = pm.Categorical("label", [0.5, 0.3, 0.2])
        params = (
            pm.Poisson("n", 4),
            label,
            pm.Dirichlet("shares", np.ones(3), dims="kind"),
            pm.Normal(
                "pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
            ),
            pm.Normal("matrix", np.arange(4).reshape(2, 2), dims=("row", "column")),
            pm.Normal("single", shape=1),
        )
        pm.Potential("indexed", pm.math.constant(np.log([1, 1, 2]))[label])
        pmm.ABC("y", simulate, *params, observed=[3, 1, 2, 0, 0], epsilon=0)
    sample(model).to_netcdf(tmp_path / "fit.nc")
    posterior = xr.load_datatree(tmp_path / "fit.nc").posterior
    assert_moments(posterior["n"], 5, np.sqrt(2))
    assert_mean(posterior["label"].values[..., None] == [0, 1, 2], np.array([5, 15, 36]) / 56)
    assert_mean(posterior["shares"], [0.6, 0.2, 0.2])
    assert_mean(posterior["pair"], np.array([-1, 1]) / np.sqrt(np.pi))
    assert_moments(posterior["matrix"], np.arange(4).reshape(2, 2), 1)
    assert posterior["matrix"].dims[2:] == ("row", "column")


def test_flat_prior_far_from_the_start():
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.2), pm.Flat("mu"), observed=300.0)
    assert_moments(sample(model).posterior["mu"], 300, 0.2)


@pytest.mark.parametrize("kind", [pmm.ABC, pmm.SyntheticLikelihood])
def test_units_never_matter(kind):
    def fit(parameter_units, statistic_units):
        with pm.Model() as model:
            theta = pm.Normal("theta", 0, 3 * parameter_units)
            simulate = pmm.batched(
                lambda rng, t: noisy(0.2)(rng, t / parameter_units) * statistic_units
            )
            kind("y", simulate, theta, observed=statistic_units)
        return sample(model, 100).posterior["theta"] / parameter_units

    # Powers of two rescale without rounding, so even the draws agree.
    np.testing.assert_allclose(
        fit(2.0 ** np.array([-20, 13]), 2.0 ** np.array([30, -30])),
        fit(np.ones(2), np.ones(2)),
        atol=1e-6,
    )


@pytest.mark.parametrize("kind", [pmm.ABC, pmm.SyntheticLikelihood])
def test_two_modes_from_one_start(kind):
    with pm.Model() as model:
        kind("y", noisy(0.1), pm.Normal("theta", 0.5, 2) ** 2, observed=4.0)
    right = sample(model, initvals={"theta": 2.0}).posterior["theta"] > 0
    for chain in right:
        assert_mean([chain], 1 / (1 + np.exp(-0.5)))


@pytest.mark.parametrize(
    ("kind", "options", "variance"),
    [(pmm.ABC, {"kernel": "gaussian", "epsilon": 0.5}, 0.29), (pmm.SyntheticLikelihood, {}, 0.04)],
)
def test_twenty_parameters(kind, options, variance):
    observed = np.linspace(-1.5, 1.5, 20)
    with pm.Model() as model:
        kind("y", noisy(0.2), pm.Normal("theta", shape=20), observed=observed, **options)
    idata = sample(model)
    mean, sd = toys.normal_posterior(observed, variance, prior_sd=1)
    standard = (idata.posterior["theta"] - mean) / sd
    assert_mean(standard, 0)
    assert_mean((standard**2).mean("theta_dim_0"), 1)
    assert az.ess(idata)["theta"].min() > 400


def test_local_moves_alone_are_exact(monkeypatch):
    monkeypatch.setattr(independence.IndependenceMove, "run", lambda *args: None)
    monkeypatch.setattr(tuning, "UPDATES_TO_FIND_A_HIT", 5000)
    mean, sd, _ = toys.toy_by_quadrature(lambda gap: gap <= 0.1)
    assert_moments(sample(toy(epsilon=0.1), 1500).posterior["mu"], mean, sd)


GROUPS = np.array([-1, 0, 0.5, 1, 2, 3])


@pytest.mark.parametrize("separate", [False, True])
def test_six_groups_under_a_hyperprior(separate):
    options = {"kernel": "gaussian", "epsilon": 0.5}
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("centre", 0, 2), 1, shape=6)
        if separate:
            for j in range(6):
                pmm.ABC(f"y{j}", noisy(0.5), theta[j], observed=GROUPS[j], **options)
        else:
            pmm.ABC("y", noisy(0.5), theta, observed=GROUPS, **options)
    idata = sample(model, tune=300)
    assert "tree_depth" in idata.sample_stats
    mean, sd = toys.normal_posterior(GROUPS.mean(), 1.5 / 6, prior_sd=2)
    assert_moments(idata.posterior["centre"], mean, sd)
    assert_moments(idata.posterior["theta"], (mean + 2 * GROUPS) / 3, np.sqrt(1 / 3 + sd**2 / 9))


def test_support_that_depends_on_another_steps_variable():
    with pm.Model() as model:
        wide = pm.Bernoulli("wide", 0.5)
        count = pm.DiscreteUniform("count", 0, 2 + 6 * wide)
        pmm.ABC("y", pmm.batched(lambda rng, n: rng.binomial(n, 0.5)), count, observed=2, epsilon=0)
        step = pmm.ABCMetropolis([count])
    narrow, broad = (stats.binom.pmf(2, np.arange(top + 1), 0.5).mean() for top in (2, 8))
    assert_mean(sample(model, 4000, step=step).posterior["wide"], broad / (narrow + broad))


@pytest.mark.parametrize("explicit", [False, True])
def test_beside_nuts_and_gibbs(explicit):
    with toy(kernel="gaussian", epsilon=0.2) as model:
        coin = pm.Bernoulli("coin", 0.3)
        pm.Categorical("label", [0.2, 0.3, 0.5])
        pm.Normal("other", 2, 1)
        step = [pm.BinaryGibbsMetropolis([coin]), pmm.ABCMetropolis()] if explicit else None
    posterior = sample(model, step=step, tune=200).posterior
    assert_moments(posterior["mu"], *toys.toy_posterior(0.2))
    assert_moments(posterior["other"], 2, 1)
    assert_mean(posterior["coin"], 0.3)
    assert_mean(posterior["label"], 1.3)


def test_both_kinds_beside_an_ordinary_likelihood():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        pmm.ABC("a", noisy(0.5), mu, observed=0.0, kernel="gaussian", epsilon=0.5)
        pmm.SyntheticLikelihood("b", noisy(0.5), mu, observed=1.0, n_sim=300)
        pm.Normal("c", mu, 0.5, observed=1.5)
    idata = sample(model)
    assert_moments(idata.posterior["mu"], *toys.normal_posterior(1.0, 0.1))
    assert (idata.sample_stats["abc_epsilon_a"] == 0.5).all()


def test_outbreak_matches_brute_force_rejection():
    @pmm.batched
    def outbreak(rng, beta, gamma):
        susceptible, infected, days = np.full(len(beta), 762), np.ones(len(beta), int), []
        for _ in range(56):
            new = rng.binomial(susceptible, -np.expm1(-beta * infected / 763 / 4))
            infected = infected + new - rng.binomial(infected, -np.expm1(-gamma / 4))
            susceptible = susceptible - new
            days.append(infected)
        return np.transpose(days[3::4])

    in_bed = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
    with pm.Model() as model:
        beta, gamma = pm.Uniform("beta", 0.5, 5), pm.Uniform("gamma", 0.1, 1)
        pmm.ABC("y", outbreak, beta, gamma, observed=in_bed, epsilon=80)
    posterior = sample(model).posterior
    # The slack is the rounding of the reference figures.
    for name, mean, sd, rounding in [("beta", 1.83, 0.17, 0.005), ("gamma", 0.489, 0.032, 0.0005)]:
        assert_mean(posterior[name], mean, slack=rounding)
        assert_mean((posterior[name] - mean) ** 2, sd**2, slack=2 * sd * rounding)


@pytest.mark.slow
def test_synthetic_likelihood_reproduces_the_exact_ma2_posterior(shared_data):
    @pmm.batched
    def simulate(rng, first, second):
        z = rng.standard_normal((len(first), 52))
        return z[:, 2:] + first[:, None] * z[:, 1:-1] + second[:, None] * z[:, :-2]

    with pm.Model() as model:
        first, second = pm.Uniform("first", -2, 2), pm.Uniform("second", -1, 1)
        pm.Potential("triangle", pm.math.switch(abs(first) < 1 + second, 0, -np.inf))
        series = pd.read_csv(shared_data / "ma2" / "ma2.csv").iloc[:, -1]
        pmm.SyntheticLikelihood("y", simulate, first, second, observed=series)
    posterior = sample(model).posterior
    assert_moments(posterior["first"], 0.574357, 0.152345)
    assert_moments(posterior["second"], 0.108507, 0.152225)
    product = (posterior["first"] - 0.574357) * (posterior["second"] - 0.108507)
    assert_mean(product, 0.713614 * 0.152345 * 0.152225)


@pytest.mark.parametrize("slope", [0.0, 0.03])
def test_two_useful_statistics_among_thirty_noisy_ones(slope):
    @pmm.batched
    def simulate(rng, theta):
        return np.c_[noisy(0.2)(rng, theta), noisy(1)(rng, slope * np.tile(theta, 15))]

    observed = simulate(np.random.default_rng(0), np.array([[1.0, -1.0]]))[0]
    with pm.Model() as model:
        pmm.ABC("y", simulate, pm.Normal("theta", 0, 3, shape=2), observed=observed)
    sd = (1 / 9 + 25 + 15 * slope**2) ** -0.5
    np.testing.assert_allclose(
        sample(model).posterior["theta"].std(("chain", "draw")), sd, rtol=0.15
    )


def test_weights_keep_statistics_that_inform_by_spread_evenness_or_sign():
    @pmm.batched
    def simulate(rng, theta, spread):
        noise = rng.standard_normal((len(theta), 23))
        signs = np.sign(theta) + 0.3 * noise[:, 1]
        return np.c_[theta**2 + 0.2 * noise[:, 0], signs, spread * noise[:, 2], noise[:, 3:]]

    with pm.Model() as model:
        params = pm.Normal("theta", 0, 2), pm.Uniform("spread", 0.1, 5)
        pmm.ABC("y", simulate, *params, observed=np.r_[4, 1, 0, np.zeros(20)])
    posterior = sample(model).posterior
    assert (posterior["theta"] > 0).all()
    assert posterior["theta"].std() < 0.075  # 0.05 at epsilon 0
    # Its likelihood is 1 / spread, which epsilon can only blunt; the prior's median is 2.55.
    assert posterior["spread"].median() < 1.3


def test_integer_that_bounds_a_simulators_integer():
    with pm.Model() as model:
        seen = pm.Binomial("seen", pm.DiscreteUniform("total", 0, 1000), 0.9)
        pmm.ABC("y", pmm.batched(lambda rng, k: rng.binomial(k, 0.5)), seen, observed=400)
    grid = np.arange(1001)
    exact = toys.grid_moments(grid, stats.binom.pmf(400, grid, 0.45))
    assert_moments(sample(model).posterior["total"], *exact)


def test_prior_that_spans_a_hundred_decades():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, tau=pm.Gamma("tau", 0.001, 0.001))
        pmm.ABC("y", noisy(0.2), theta, observed=1.0)
    grid = np.linspace(-1, 3, 2000)
    density = stats.t.pdf(grid, 0.002) * stats.norm.pdf(1, grid, 0.2)
    assert_moments(sample(model, tune=300).posterior["theta"], *toys.grid_moments(grid, density))


def test_modes_under_a_tight_hyperprior():
    def build(n_others):
        with pm.Model() as model:
            theta = pm.Normal("theta", pm.Normal("centre", 0.5, 2), 0.2)
            pm.Poisson("others", 3, shape=n_others)
            pmm.ABC("y", noisy(0.1), theta**2, observed=4.0)
        return model

    posterior = sample(build(1), tune=300, initvals={"theta": 2, "centre": 2}).posterior
    assert_mean(posterior["theta"] > 0, 1 / (1 + np.exp(-2 / 4.04)))
    assert_mean((posterior["centre"] - (100 * posterior["theta"] + 0.5) / 101) ** 2, 4 / 101)
    assert_moments(posterior["others"], 3, np.sqrt(3))
    with build(30), pytest.warns(pmm.MomentsWarning, match="separate modes.*centre"):
        pmm.ABCMetropolis()


def test_ordinary_data_with_an_unknown_sd_beside_a_simulator():
    with pm.Model() as model:
        a, b = pm.Flat("a"), pm.Normal("b", 0, 10)
        pm.Normal("z", a, pm.HalfFlat("sd"), observed=toys.DATA)
        pmm.ABC("y", noisy(0.1), a + b, observed=3.0)
    posterior = sample(model, tune=300).posterior
    grid = np.linspace(-2, 4, 4000)
    density = (toys.DATA.var() + (toys.DATA.mean() - grid) ** 2) ** -12 * stats.norm.pdf(
        3, grid, 10
    )
    assert_moments(posterior["a"], *toys.grid_moments(grid, density))
    assert_mean(posterior["a"] + posterior["b"], 3, slack=0.001)
