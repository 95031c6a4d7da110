"""Ordinary models whose counts, spikes and extinctions trip up automatic settings."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_moments as pmm
from pymc_moments.numerics import discrete, ruler, synthetic
from pymc_moments.numerics.distances import tightening
from pymc_moments.numerics.mixture import fit_mixture
from tests import toys
from tests.toys import assert_mean, assert_moments, grid_moments, noisy, sample, sample_abc

QUIET = {"random_seed": 1, "progressbar": False}


def test_counts_that_stop_growing_keep_their_likelihood():
    """Nobody is left after day 30, so the last two cumulative counts are equal, as in the data."""
    days = np.array([0, 2, 30, 60, np.inf])

    def chances(rate):
        return -np.diff(np.exp(-rate[:, None] * days), axis=1)

    @pmm.batched
    def deaths(rng, rate):
        strays = rng.poisson(20, (len(rate), 1)) * [0, 1, 1]
        return rng.multinomial(300, chances(rate))[:, :3].cumsum(axis=1) + strays

    with pm.Model() as model:
        rate = pm.LogNormal("rate", -1, 1)
        pmm.SyntheticLikelihood("y", deaths, rate, observed=[210, 320, 320], n_sim=400)
    grid = np.linspace(0.3, 1, 2000)
    exact = stats.multinomial.pmf([210, 90, 0, 0], 300, chances(grid))
    exact *= stats.lognorm.pdf(grid, 1, scale=np.exp(-1))
    assert_moments(sample(model, 400).posterior["rate"], *grid_moments(grid, exact))


@pytest.mark.parametrize("seed", range(3))
def test_a_tie_is_a_point_mass_only_if_the_data_share_it(seed):
    free = np.random.default_rng(seed).normal(size=(4, 60, 2))
    tied, observed = np.dstack([free, free @ [2.0, -1.0]]), np.array([0.5, 0.25, 0.75])
    found, broken = (
        discrete.minding_ties(synthetic.gaussian, np.zeros(3, bool), tied, observed + gap)
        for gap in (0, np.array([0, 0, 0.1]))
    )
    np.testing.assert_allclose(found, synthetic.gaussian(free, observed[:2]))
    assert not np.isfinite(broken).any()


def test_a_count_of_zero_gives_one_posterior_in_any_units():
    draws = []
    for unit in (1, 2.0**-20):
        with pm.Model() as model:
            deaths = pmm.batched(lambda rng, x, unit=unit: rng.poisson(np.exp(x)) * unit)
            pmm.SyntheticLikelihood("y", deaths, pm.Normal("x", -4, 1.5), observed=0.0)
        draws.append(sample(model, 300).posterior["x"])
    np.testing.assert_allclose(*draws, rtol=1e-6)


@pytest.mark.parametrize(
    ("transform", "step"), [(lambda n: n / 700, 1 / 700), (np.log1p, np.log(2))]
)
def test_a_point_mass_is_one_step_wide(transform, step):
    counts = np.random.default_rng(0).poisson([[1e-9], [0.1], [0.2], [30]], (4, 100))
    assert ruler.step_of(transform(counts), 0.0) == pytest.approx(step)


def test_steps_are_measured_near_the_data_and_only_for_counts():
    rng = np.random.default_rng(0)
    counts = rng.poisson([[3], [40], [3000]], (3, 100))
    assert ruler.step_of(np.log(counts + 1), np.log(3001)) == pytest.approx(1 / 3001, rel=0.1)
    assert ruler.step_of([*counts, rng.integers(10**7, size=1000)], 10**6) == 1
    assert ruler.step_of(rng.normal(size=(3, 100)), 0.0) == 0


def test_one_stray_count_leaves_zero_a_probability_below_one():
    samples = np.zeros((2, 50, 2))
    samples[..., 0] = np.arange(50)
    samples[1, 7, 1] = 1
    stepped, observed = np.array([False, True]), np.array([24.5, 0])
    none, stray = synthetic.gaussian(discrete.widened(samples, stepped)[0], observed)
    # The other statistic is taken given the count, and so from the simulations without the stray.
    others = np.delete(np.arange(50), 7)
    assert stray == pytest.approx(
        -np.pi / 50**2 + stats.norm.logpdf(24.5, others.mean(), others.std())
    )
    assert none == pytest.approx(stats.norm.logpdf(24.5, 24.5, np.arange(50).std(ddof=1)))


def test_shares_that_were_rounded_for_a_table_still_count_as_summing_to_one():
    @pmm.batched
    def shares(rng, p):
        return rng.multinomial(200, np.c_[p * p, 2 * p * (1 - p), (1 - p) ** 2]) / 200

    with pm.Model():
        observed = pd.Series({"AA": 0.146, "Aa": 0.474, "aa": 0.379})
        pmm.SyntheticLikelihood("y", shares, pm.Uniform("p"), observed=observed)
        with pytest.warns(pmm.MomentsWarning, match=r"Dropped the statistics \['aa'\]"):
            pmm.SyntheticMetropolis()


@pytest.mark.parametrize("seed", range(3))
def test_a_centred_hierarchy_does_not_collapse_at_its_default_start(seed):
    with pm.Model() as model:
        groups = pm.Normal("groups", 0, pm.HalfNormal("scale"), shape=4)
        pmm.SyntheticLikelihood("y", noisy(0.3), groups, observed=[-1, 1, 0.5, -0.5])
    # The posterior has under 1e-7 of its mass below 0.01.
    assert sample(model, 20, tune=30, random_seed=seed).posterior["scale"].min() > 0.01


def test_models_that_differ_only_in_a_correlation_are_told_apart():
    @pmm.batched
    def triple(rng, mu, rho):
        a, b = rng.normal(size=(2, len(mu)))
        return np.c_[rng.normal(mu, 0.1), a, rho * a + np.sqrt(1 - rho**2) * b]

    models = {}
    for rho in (0.7, -0.7):
        with pm.Model() as models[rho]:
            pmm.ABC("y", triple, pm.Normal("mu", 0, 5), rho, observed=[0, 1.0, 1.0])
    best = pmm.compare_abc(models, draws=300, **QUIET).iloc[0]
    assert best.name == 0.7
    assert best["probability"] > 0.5 + toys.SIGMAS * 0.5 / np.sqrt(300)


def test_a_statistic_that_is_a_copy_over_most_of_the_prior_is_kept():
    @pmm.batched
    def before_and_after(rng, dose):
        before = rng.normal(size=len(dose))
        return np.c_[before, before + (dose > 2) * rng.normal(dose, 0.05)]

    with pm.Model() as model:
        pmm.SyntheticLikelihood("y", before_and_after, pm.Normal("dose"), observed=[0, 2.5])
    mean, _ = toys.normal_posterior(2.5, 0.05**2, prior_sd=1)
    assert_mean(sample(model, 300).posterior["dose"], mean)


def test_failed_simulations_do_not_count_toward_the_least_n_sim():
    mostly_failing = pmm.batched(
        lambda rng, mu: np.where(rng.random(len(mu)) < 0.1, rng.normal(mu), np.nan)
    )
    with toys.toy(mostly_failing, None, pmm.SyntheticLikelihood, 1.0):
        (likelihood,) = pmm.SyntheticMetropolis().problem.likelihoods
    # The pilot counts successes among at least 7,200 simulations.
    assert likelihood.n_sim * 0.1 > 50 * (1 - toys.SIGMAS * np.sqrt(0.9 / 720))


def test_a_small_outbreak_is_told_from_an_extinction():
    @pmm.batched
    def outbreak(rng, r, delay):
        new = total = np.ones(len(r), int)
        while new.any():
            new = rng.poisson(r * new) * (total < 3000)
            total = total + new
        return np.c_[np.minimum(total, 3000), rng.normal(delay, 0.5)]

    with pm.Model() as model:
        pmm.ABC("y", outbreak, pm.Gamma("r", 10, 5), pm.Normal("delay"), observed=[10, 0.0])
    # The size is Borel, which is conjugate. Extinctions alone would give a mean of 1.67, or 1.4 sd
    # too much, and a tenth of an sd is allowed for epsilon.
    exact = stats.gamma(10 + 9, scale=1 / (5 + 10))
    assert_mean(sample_abc(model, 500).posterior["r"], exact.mean(), slack=0.1 * exact.std())


@pytest.mark.parametrize("n_statistics", [2, 3, 8])
def test_bell_shaped_statistics_are_not_tightened(n_statistics):
    gaps = np.random.default_rng(0).normal(0.7, 1, (10_000, n_statistics))
    assert (tightening(gaps, np.ones(n_statistics, bool)) == 1).all()


def spike_and_slab(y, **options):
    with pm.Model() as model:
        slab = pm.Bernoulli("slab", 0.05)
        effects = pm.Normal("effects", 0, pm.math.switch(slab, 1, 0.001), shape=4)
        pmm.ABC("y", noisy(0.3), effects, observed=y, **options)
    return model


def test_an_automatic_epsilon_does_not_stop_in_the_spike():
    # The slab has 98% of the posterior, but only 1% at the epsilons on the way there.
    idata = sample_abc(spike_and_slab([0.8, -0.7, 0.75, -0.8]), 200)
    assert idata.posterior["slab"].mean() > 0.98 - toys.SIGMAS * np.sqrt(0.98 * 0.02 / 100)


def test_data_from_the_rare_slab_of_a_prior():
    y, width = np.array([0.8, -0.8, 0.7, -0.7]), 0.2
    model = spike_and_slab(y, kernel="gaussian", epsilon=width)
    wide, narrow = (stats.norm.logpdf(y, 0, np.hypot(sd, np.hypot(0.3, width))) for sd in (1, 0))
    exact = special.expit((wide - narrow).sum() + special.logit(0.05))
    idata = sample_abc(model, 200)
    error = np.sqrt(exact * (1 - exact) * (1 / 200 + 1 / idata.attrs["weighted_ess"]))
    assert abs(idata.posterior["slab"].mean() - exact) < toys.SIGMAS * error


def test_a_mixture_follows_a_spike_beside_a_slab():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 3)) * np.repeat([1, 1e-4], 500)[:, None]
    fit = fit_mixture(points, np.zeros(1000), rng)
    assert np.diagonal(fit.factors, axis1=1, axis2=2).max(axis=1).min() < 2e-4


def test_noise_among_the_statistics_does_not_blur_a_comparison():
    @pmm.batched
    def means_and_noise(rng, a, b):
        return np.c_[rng.normal(a, 0.1), rng.normal(b, 0.1), rng.normal(size=(len(a), 2))]

    observed, models = np.array([5.0, 5.5, 0, 0]), {}
    for name, second in {"same": "a", "different": "b"}.items():
        with pm.Model() as models[name]:
            means = {key: pm.Normal(key, 0, 10) for key in dict.fromkeys(["a", second])}
            pmm.ABC("y", means_and_noise, means["a"], means[second], observed=observed)
    table = pmm.compare_abc(models, draws=200, **QUIET)
    same, different = (
        stats.multivariate_normal.logpdf(observed[:2], cov=100 * tie + 0.01 * np.eye(2))
        for tie in (np.ones((2, 2)), np.eye(2))
    )
    # At the prior's scales, the other model would win.
    found = table["log_evidence"]["different"] - table["log_evidence"]["same"]
    assert abs(found - (different - same)) < toys.SIGMAS * np.hypot(*table["log_evidence_se"])


def test_a_statistic_that_only_tells_models_apart_keeps_its_weight():
    models = {}
    for name, shift in {"low": 0.0, "high": 2.0}.items():
        pair = pmm.batched(lambda rng, mu, shift: rng.normal(np.c_[mu, shift], [0.1, 1]))
        with pm.Model() as models[name]:
            pmm.ABC("y", pair, pm.Normal("mu", 0, 5), shift, observed=[1.0, 2.0])
    high = pmm.compare_abc(models, draws=500, **QUIET).loc["high"]
    assert abs(high["probability"] - special.expit(2)) < toys.SIGMAS * high["probability_se"]


class TestTable:
    rng = np.random.default_rng(0)
    label, theta = rng.integers(2, size=50_000), rng.normal(0, 3, 50_000)
    statistics: ClassVar = {
        "sharp": rng.normal((1 + 2 * label) * theta, 0.1),
        "junk": rng.normal(size=50_000),
    }
    table = pmm.ReferenceTable({"label": label, "theta": theta}, statistics)

    def test_observed_values_follow_the_order_of_the_chosen_statistics(self):
        idata = self.table.sample(statistics=["junk", "sharp"], observed=[0, 4], keep=0.01)
        assert idata.sample_stats["abc_observed"].sel(statistic="sharp")[0, 0] == 4

    def test_each_label_gets_its_own_adjustment(self):
        options = {"statistics": "sharp", "observed": [0], "keep": 0.1, "random_seed": 1}
        particles = self.table.sample(adjust="linear", **options).particles
        for label, slope in enumerate([1, 3]):
            theta = particles["theta"].values[particles["label"] == label]
            assert_moments(theta[None], *toys.normal_posterior(0, (0.1 / slope) ** 2))

    def test_a_table_too_small_for_the_posterior_says_so(self, caplog):
        small = pmm.ReferenceTable(
            {"theta": self.theta[:3000]},
            {"x": self.theta[:3000] + 0.01 * self.statistics["junk"][:3000]},
        )
        small.sample(observed=[0], random_seed=1)
        assert "wider than epsilon 0" in caplog.text
