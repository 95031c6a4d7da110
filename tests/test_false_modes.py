"""Synthetic posteriors with a quiet peak, beside a noisy region that tempering prefers."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_moments as pmm
from pymc_moments.population.scout import Scout
from tests import toys
from tests.toys import assert_mean, grid_moments, sample

SEEDS = range(3)


@pmm.batched
def logged_counts(rng, log_rate):
    return np.log1p(rng.poisson(np.exp(np.minimum(log_rate, 35))))


def counts_model(counts, mean=2, sd=3, **options):
    with pm.Model() as model:
        log_rate = pm.Normal("x", mean, sd, shape=len(counts))
        pmm.SyntheticLikelihood("y", logged_counts, log_rate, observed=np.log1p(counts), **options)
    return model


def counts_posterior(counts, mean=2, sd=3):
    grids = [np.log(count) + np.linspace(-8, 8, 801) / np.sqrt(count) for count in counts]
    moments = [
        grid_moments(grid, stats.poisson.pmf(count, np.exp(grid)) * stats.norm.pdf(grid, mean, sd))
        for count, grid in zip(counts, grids, strict=True)
    ]
    return np.transpose(moments)


def draws_of(model, pilot_seed, **options):
    with model:
        step = pmm.SyntheticMetropolis(pilot_seed=pilot_seed, **options)
    return sample(model, 300, tune=100, step=step).posterior


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("counts", "prior"),
    [([5000, 2000], (2, 3)), ([5000, 2000, 800, 30_000, 12_000], (2, 3)), ([5000, 2000], (0, 1))],
)
def test_logged_counts_under_a_wide_or_distant_prior(counts, prior, seed):
    draws = draws_of(counts_model(counts, *prior), seed)["x"]
    assert_mean(draws, counts_posterior(counts, *prior)[0])


@pytest.mark.parametrize("options", [{"n_sim": 50}, {"estimator": "unbiased"}])
def test_the_peak_is_found_with_other_options_and_a_small_budget(options):
    draws = draws_of(counts_model([5000, 2000], **options), 1, pilot_simulations=300_000)["x"]
    assert_mean(draws, counts_posterior([5000, 2000])[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_logit_shares_that_the_prior_takes_to_be_rare(seed):
    total, counts = 100_000, np.array([40_000, 70_000, 55_000])

    def logit(count):
        return np.log((count + 0.5) / (total - count + 0.5))

    with pm.Model() as model:
        shares = pmm.batched(lambda rng, x: logit(rng.binomial(total, special.expit(x))))
        pmm.SyntheticLikelihood("y", shares, pm.Normal("x", -8, 4, shape=3), observed=logit(counts))
    mean, _ = toys.normal_posterior(logit(counts) + 8, 1 / counts + 1 / (total - counts), 4)
    assert_mean(draws_of(model, seed)["x"], mean - 8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_large_scale_does_not_explain_away_a_mean_in_the_tail(seed):
    n, mean, sd = 200, 7.0, 0.05

    @pmm.batched
    def mean_and_sd(rng, mu, sigma):
        spread = np.sqrt(rng.chisquare(n - 1, len(mu)) / (n - 1))
        return np.c_[rng.normal(mu, sigma / n**0.5), sigma * spread]

    with pm.Model() as model:
        parameters = pm.Normal("mu"), pm.LogNormal("sigma", 0, 2)
        pmm.SyntheticLikelihood("y", mean_and_sd, *parameters, observed=[mean, sd])
    assert_mean(draws_of(model, seed)["mu"], toys.normal_posterior(mean, sd**2 / n, 1)[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_mirrored_peaks_are_all_kept(seed):
    with pm.Model() as model:
        log_rate = 2 * abs(pm.Normal("x", 0, 2, shape=2)) - 1
        pmm.SyntheticLikelihood("y", logged_counts, log_rate, observed=np.log1p([5000, 5000]))
    signs = draws_of(model, seed)["x"].values > 0
    assert_mean((signs @ [1, 2])[..., None] == np.arange(4), 0.25)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("size", [1, 2])
def test_a_peak_shares_the_posterior_with_a_noisy_region_that_fits_too(size, seed):
    def noise(x):
        return 0.002 + 3 * special.expit(4 - 4 * x)

    with pm.Model() as model:
        reading = pmm.batched(lambda rng, x: rng.normal(x, noise(x)))
        x = pm.Normal("x", 0, 2, shape=size)
        pmm.SyntheticLikelihood("y", reading, x, observed=[4.0] * size, estimator="unbiased")
    grid = np.linspace(-10, 10, 200_001)
    density = stats.norm.pdf(4, grid, noise(grid)) * stats.norm.pdf(grid, 0, 2)
    share, on_peak = density[grid > 3].sum() / density.sum(), draws_of(model, seed)["x"].values > 3
    assert_mean(on_peak, share)
    assert_mean(on_peak.all(axis=2), share**size)


def test_the_scout_changes_no_draw_of_an_easy_model(monkeypatch):
    scouted = draws_of(toys.toy(kind=pmm.SyntheticLikelihood), 0)["mu"]
    monkeypatch.setattr(Scout, "explore", lambda self: None)
    np.testing.assert_allclose(draws_of(toys.toy(kind=pmm.SyntheticLikelihood), 0)["mu"], scouted)


@pytest.mark.filterwarnings("ignore:With n_sim")
@pytest.mark.parametrize("budget", [None, 100_000])
def test_a_gross_misfit_is_reported_however_quiet_the_estimate(budget):
    five = pmm.batched(lambda rng, mu: rng.normal(mu[:, None], 1, (len(mu), 5)))
    model = toys.toy(five, None, pmm.SyntheticLikelihood, [1.0, 0, 12, 1, 1])
    with model, pytest.warns(pmm.MomentsWarning, match=r"lie \d+ standard deviations from"):
        pmm.SyntheticMetropolis(pilot_simulations=budget)
