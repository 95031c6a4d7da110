"""Priors with spikes, point masses, mass against their bounds, or ties between simulators."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_moments as pmm
from pymc_moments.numerics.scaling import Scaling
from tests.toys import SIGMAS, assert_mean, noisy, sample, sample_abc

PILED_UP = {
    "beta": (
        lambda: pm.Beta("p", 0.01, 0.01),
        lambda rng, p: rng.binomial(20, p),
        20,
        stats.betabinom.logpmf(20, 20, 0.01, 0.01),
    ),
    "gamma": (
        lambda: pm.Gamma("rate", 0.001, 0.001),
        lambda rng, rate: rng.poisson(rate),
        0,
        0.001 * np.log(0.001 / 1.001),
    ),
    "dirichlet": (
        lambda: pm.Dirichlet("p", [0.01] * 3),
        lambda rng, p: rng.multinomial(10, p),
        [10, 0, 0],
        stats.dirichlet_multinomial.logpmf([10, 0, 0], [0.01] * 3, 10),
    ),
}


@pytest.mark.parametrize("method", ["smc", "rejection"])
@pytest.mark.parametrize("name", PILED_UP)
def test_mass_that_rounds_onto_a_bound_is_kept(name, method):
    prior, simulate, observed, exact = PILED_UP[name]
    with pm.Model() as model:
        pmm.ABC("y", pmm.batched(simulate), prior(), observed=observed, epsilon=0)
    attrs = sample_abc(model, method=method).attrs
    assert abs(attrs["log_evidence"] - exact) < SIGMAS * attrs["log_evidence_se"]


def test_a_chain_treats_both_bounds_alike_and_simulators_get_neither():
    @pmm.batched
    def imbalance(rng, p):
        assert ((p > 0) & (p < 1)).all()
        return np.abs(rng.binomial(20, p) - 10)

    with pm.Model() as model:
        pmm.ABC("y", imbalance, pm.Beta("p", 0.01, 0.01), observed=10)
    assert_mean(sample(model, 300).posterior["p"] > 0.5, 0.5)


def test_emulation_under_a_prior_whose_median_nearly_underflows():
    with pm.Model():
        counts = pmm.batched(lambda rng, rate: rng.poisson(rate))
        pmm.SyntheticLikelihood("y", counts, pm.Gamma("rate", 0.001, 0.001), observed=50)
        idata = pmm.sample_emulated(n_simulations=2000, random_seed=1, progressbar=False)
    # The emulator learns a mean from a few hundred of its simulations, so 200 are allowed for.
    assert_mean(idata.posterior["rate"], 50, slack=SIGMAS * np.sqrt(50 / 200))


def vague_rate(observed):
    with pm.Model() as model:
        counts = pmm.batched(lambda rng, rate: rng.poisson(rate[:, None], (len(rate), 3)))
        pmm.ABC("y", counts, pm.Gamma("rate", 0.001, 0.001), observed=observed)
    return model


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("observed", [[4, 6, 5], [1, 0, 0]])
def test_smm_starts_off_the_plateau_where_every_count_is_zero(observed, seed):
    fit = pmm.smm(model=vague_rate(observed), random_seed=seed, progressbar=False)
    mean = np.mean(observed)
    assert abs(fit.params["rate"] - mean) < SIGMAS * np.sqrt(mean / 3 / fit.details["n_sim"])


def test_scaling_keeps_the_order_of_values_across_all_decades():
    values = np.geomspace(np.finfo(float).tiny, 1e4, 1000)[:, None]
    scaled = Scaling.of(np.vstack([values[:1].repeat(500, axis=0), values]))(values)
    assert np.isfinite(scaled).all()
    assert (np.diff(scaled[100:, 0]) > 0).all()


def test_a_point_mass_is_refused_where_it_would_be_missed():
    with pm.Model() as model:
        effect = pm.Censored("effect", pm.Normal.dist(), lower=0, upper=None)
        pmm.ABC("y", noisy(0.3), effect, observed=0.0, kernel="gaussian", epsilon=0.4)
    for sampler in (sample, sample_abc):
        with pytest.raises(ValueError, match=r"'effect' has a point mass at 0.*rejection"):
            sampler(model)
    draws = sample_abc(model, method="rejection").posterior["effect"]
    at_zero, above = stats.norm.pdf(0, 0, [0.5, np.hypot(0.5, 1)])
    assert_mean(draws == 0, at_zero / (at_zero + above))


def spike_and_slab(n_others=0):
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.math.switch(pm.Bernoulli("slab", 0.5), 1, 1e-3))
        if n_others:
            pm.Normal("others", shape=n_others)
        pmm.ABC("y", noisy(0.3), effect, observed=0.0, kernel="gaussian", epsilon=0.4)
    return model


def test_a_chain_moves_between_a_spike_and_its_slab():
    slab, spike = stats.norm.logpdf(0, 0, np.hypot(0.5, [1, 1e-3]))
    assert_mean(sample(spike_and_slab()).posterior["slab"], special.expit(slab - spike))
    with spike_and_slab(30), pytest.warns(pmm.MomentsWarning, match="separate modes.*slab"):
        pmm.ABCMetropolis()


def squares(correlation, size=2):
    with pm.Model() as model:
        x = pm.MvNormal("x", 0.2, correlation + (1 - correlation) * np.eye(size))
        for index in range(size):
            pmm.ABC(f"y{index}", noisy(0.2), x[index] ** 2, observed=2.0)
    return model


def test_two_simulators_change_mode_together_when_their_prior_ties_them():
    x = np.random.default_rng(0).multivariate_normal([0.2, 0.2], 0.97 + 0.03 * np.eye(2), 10**6)
    exact = np.average(x[:, 0] > 0, weights=stats.norm.pdf(2, x**2, 0.2).prod(axis=1))
    assert_mean(sample(squares(0.97), 300).posterior["x"][..., 0] > 0, exact)
    with squares(0.97, size=7), pytest.warns(pmm.MomentsWarning, match="separate modes"):
        pmm.ABCMetropolis()


def test_variables_that_cannot_hold_a_chain_stay_apart():
    assert len(pmm.ABCMetropolis(model=squares(0.0)).pilots) == 2
    with pm.Model():
        pmm.ABC("y", noisy(0.3), pm.Normal("mu", pm.Bernoulli("shift", 0.5)), observed=0.0)
        assert not pmm.ABCMetropolis().problem.shared
