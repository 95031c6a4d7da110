"""Emulated posteriors against exact ones.

An emulator fitted to n simulations near the posterior errs in the mean by a few times 1/√n
posterior standard deviations, and the tolerances allow about three times that.
"""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm
from benchmarks import emulation, sbibm_tasks


def sample(n_simulations, random_seed=0, **options):
    idata = pmm.sample_emulated(
        4000, n_simulations=n_simulations, random_seed=random_seed, progressbar=False, **options
    )
    assert idata.attrs["n_simulations"] <= n_simulations
    return idata


def assert_matches(draws, mean, sd, tolerance=0.2):
    assert float(draws.mean()) == pytest.approx(mean, abs=tolerance * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=tolerance * 0.75)


def moments(grid, density):
    mean = np.average(grid, weights=density)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=density))


@pmm.batched
def noisy(rng, mu, sd):
    return rng.normal(mu, sd)


@pytest.mark.slow
def test_a_prior_far_wider_than_the_posterior_in_tiny_units():
    with pm.Model():
        mu = pm.Normal("mu", 0, 1e-5)
        pmm.SyntheticLikelihood("y", noisy, mu, 1e-9, observed=3e-6)
        assert_matches(sample(1500).posterior["mu"], 3e-6, 1e-9)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_vague_priors_on_a_mean_and_its_scale(seed):
    @pmm.batched
    def mean_and_variance(rng, mu, sd):
        return np.column_stack(
            [rng.normal(mu, sd / 30**0.5), sd**2 * rng.chisquare(29, len(mu)) / 29]
        )

    with pm.Model():
        params = pm.Normal("mu", 0, 1000), pm.HalfCauchy("sd", 25)
        pmm.ABC("y", mean_and_variance, *params, observed=[5.0, 0.25])
        posterior = sample(3000, seed).posterior
    # Both priors are flat here, which makes the variance inverse gamma.
    variance = stats.invgamma(14, scale=29 * 0.25 / 2)
    assert_matches(posterior["mu"], 5, np.sqrt(variance.mean() / 30))
    assert_matches(posterior["sd"] ** 2, variance.mean(), variance.std())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_poisson_regression_whose_prior_spans_many_orders_of_magnitude(seed):
    rng, truth = np.random.default_rng(5), np.array([1.0, 0.5, -0.3])
    design = np.column_stack([np.ones(50), rng.normal(size=(50, 2))])

    @pmm.batched
    def sums(rng, beta):
        return rng.poisson(np.exp(np.minimum(beta @ design.T, 30))) @ design

    observed = sums(rng, truth[None])[0]
    with pm.Model():
        pmm.ABC("y", sums, pm.Normal("beta", 0, 10, shape=3), observed=observed)
        draws = sample(5000, seed).posterior["beta"].to_numpy()[0]
    grid = truth + rng.uniform(-0.6, 0.6, (200_000, 3))
    logs = grid @ observed - np.exp(grid @ design.T).sum(axis=1) - (grid**2).sum(axis=1) / 200
    for column, values in zip(draws.T, grid.T, strict=True):
        assert_matches(column, *moments(values, np.exp(logs - logs.max())))


@pytest.mark.slow
def test_separated_modes_get_their_weights():
    with pm.Model():
        mu = pm.Normal("mu", 0.4, 1.5)
        pmm.ABC("y", noisy, mu**2, 0.3, observed=4.0)
        draws = sample(1500).posterior["mu"].to_numpy()
    grid = np.linspace(-3, 3, 6001)
    density = stats.norm.pdf(grid, 0.4, 1.5) * stats.norm.pdf(4, grid**2, 0.3)
    assert (draws < 0).mean() == pytest.approx(density[grid < 0].sum() / density.sum(), abs=0.03)
    assert_matches(draws[draws < 0], *moments(grid, density * (grid < 0)))


def test_modes_that_only_the_simulator_knows_of():
    @pmm.batched
    def folded(rng, mu):
        return rng.normal(np.where(mu < 0, -3 * mu, mu), 0.1)

    with pm.Model():
        pmm.ABC("y", folded, pm.Uniform("mu", -4, 4), observed=3.0)
        draws = sample(2000).posterior["mu"].to_numpy()
    assert (draws < 0).mean() == pytest.approx(0.25, abs=0.05)
    assert_matches(draws[draws < 0], -1, 0.1 / 3, tolerance=0.3)
    assert_matches(draws[draws > 0], 3, 0.1)


@pytest.mark.slow
def test_a_count_of_zero_beside_skewed_constant_and_copied_statistics():
    @pmm.batched
    def simulate(rng, rate):
        count, wait = rng.poisson(rate), rng.exponential(1 / rate)
        return np.column_stack([count, wait, np.ones_like(wait), 3 * count, wait**2])

    with pm.Model():
        pmm.ABC("y", simulate, pm.Gamma("rate", 3, 1), observed=[0, 0.5, 1, 0, 0.25])
        idata = sample(2000)
    assert_matches(idata.posterior["rate"], 4 / 2.5, 2 / 2.5)
    assert idata.emulator_check["used"].to_numpy().tolist() == [True, True, False, False, False]


@pytest.mark.slow
def test_data_on_a_spike_inside_a_continuous_range():
    @pmm.batched
    def mean_change(rng, rate, mu):
        events = rng.poisson(rate)
        return np.where(events > 0, rng.normal(mu, np.maximum(events, 1) ** -0.5), 0)

    with pm.Model():
        pmm.ABC("y", mean_change, pm.Gamma("rate", 3, 1), pm.Normal("mu"), observed=0.0)
        posterior = sample(3000).posterior
    # Exactly zero says that nothing happened, and nothing about mu.
    assert_matches(posterior["rate"], 3 / 2, 3**0.5 / 2)
    assert_matches(posterior["mu"], 0, 1)


def test_a_synthetic_likelihood_stays_normal_for_a_skewed_statistic():
    @pmm.batched
    def skewed(rng, mu):
        return mu + rng.gamma(2, 2**-0.5, len(mu)) - 2**0.5

    with pm.Model():
        pmm.SyntheticLikelihood("y", skewed, pm.Normal("mu"), observed=0.0)
        draws = sample(1500).posterior["mu"]
    assert_matches(draws, 0, 0.5**0.5)
    # Given the statistic itself, mu could not exceed √2, and the skewness would be near −0.6.
    assert abs(stats.skew(draws[0])) < 0.3


def test_failures_scale_the_likelihood():
    @pmm.batched
    def fragile(rng, mu):
        return np.where(rng.random(len(mu)) < stats.norm.cdf(2 * mu), rng.normal(mu), np.nan)

    with pm.Model():
        pmm.ABC("y", fragile, pm.Normal("mu"), observed=-0.5)
        idata = sample(2000)
    grid = np.linspace(-5, 5, 2001)
    density = stats.norm.pdf(grid) * stats.norm.pdf(-0.5, grid) * stats.norm.cdf(2 * grid)
    assert_matches(idata.posterior["mu"], *moments(grid, density))
    assert 400 < idata.attrs["n_failed_simulations"] < 1200


@pytest.mark.slow
def test_several_likelihoods_under_a_hyperprior_beside_an_ordinary_one():
    with pm.Model(coords={"site": ["a", "b"]}):
        centre = pm.Normal("centre")
        effects = pm.Normal("effects", centre, 1, dims="site")
        pm.Deterministic("contrast", effects[1] - effects[0])
        pmm.ABC("a", noisy, effects[0], 0.5, observed=1.0)
        pmm.SyntheticLikelihood("b", noisy, effects[1], 0.5, observed=3.0)
        pm.Normal("direct", centre, 0.5, observed=0.0)
        posterior = sample(1601).posterior
    covariance = np.linalg.inv([[7, -1, -1], [-1, 5, 0], [-1, 0, 5]])
    mean, sd = covariance @ [0, 4, 12], np.sqrt(np.diag(covariance))
    assert_matches(posterior["centre"], mean[0], sd[0])
    assert_matches(posterior["effects"].sel(site="b"), mean[2], sd[2])
    assert_matches(posterior["contrast"], mean[2] - mean[1], np.sqrt(2 / 5))


@pytest.mark.slow
def test_an_integer_parameter_under_a_potential():
    @pmm.batched
    def survivors(rng, n):
        assert (n >= 6).all()
        return rng.binomial(n, 0.5)

    with pm.Model():
        n = pm.DiscreteUniform("n", 1, 20)
        pm.Potential("at_least_six", pm.math.switch(n >= 6, 0, -np.inf))
        pmm.ABC("y", survivors, n, observed=4)
        draws = sample(1500).posterior["n"]
    grid = np.arange(6, 21)
    assert draws.dtype.kind == "i"
    assert_matches(draws, *moments(grid, stats.binom.pmf(4, grid, 0.5)))


@pytest.mark.slow
def test_a_flat_prior():
    with pm.Model():
        pmm.ABC("y", noisy, pm.Flat("mu"), 2.0, observed=50.0)
        assert_matches(sample(1500).posterior["mu"], 50, 2)


SKEWED = pytest.mark.xfail(
    reason="Scores 0.55 to 0.58 from run to run, against 0.553. The statistics are skewed, and a "
    "Gaussian with their exact mean and covariance has much the same bias.",
    raises=AssertionError,
    strict=False,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [pytest.param(task, marks=[SKEWED] * (task == "bernoulli_glm")) for task in sbibm_tasks.TASKS],
)
def test_sbibm_scores_reach_the_best_published(task, shared_data):
    idata = sample(10_000, model=sbibm_tasks.build_model(task, 2))
    assert sbibm_tasks.score(task, idata, 2) <= sbibm_tasks.published(task, "best", 10_000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_moments.MomentsWarning")  # some data sets are extreme
def test_simulation_based_calibration():
    ranks = emulation.calibration_ranks(40, emulation.CALIBRATION_BUDGET, np.random.default_rng(0))
    assert min(min(emulation.uniformity(column)) for column in ranks.T) > 0.01 / 4
