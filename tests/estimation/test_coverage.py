"""Over repeated data sets, 95% intervals cover 95% of the time and tests reject 5%."""

import numpy as np
import pymc as pm
import pytest
from scipy import signal

import pymc_moments as pmm
from tests.estimation.problems import assert_rate, covers, linear_iv


def inverse_gamma(rng):
    y = 3 / rng.gamma(1.5, size=1000)
    return pmm.mom(pm.InverseGamma, y, moments=["log", -1]), [1.5, 3]


def light_inverse_gamma(rng):
    return pmm.mom(pm.InverseGamma, 3 / rng.gamma(8, size=2000)), [8, 3]


def negative_binomial(rng):
    return pmm.mom(pm.NegativeBinomial, rng.negative_binomial(4, 0.4, 2000)), [6, 4]


def beta_with_a_spare_moment(rng):
    return pmm.mom(pm.Beta, rng.beta(2, 3, 2000), moments=3), [2, 3]


def linear_cue(rng):
    return pmm.linear_gmm(*linear_iv(rng, 2000), method="cue"), [1, 2]


def exponential_regression(rng):
    y, X, Z = linear_iv(rng, 2000)
    y = y - X @ [1, 2] + np.exp(X @ [0.5, 0.2])
    return pmm.gmm(lambda b: Z * (y - np.exp(X @ b))[:, None], [0, 0]), [0.5, 0.2]


def identity_weights(rng):
    return pmm.linear_gmm(*linear_iv(rng, 2000), method="one_step", weights="identity"), [1, 2]


def serially_correlated(rng):
    series = signal.lfilter([1], [1, -0.6], rng.normal(size=(3000, 4)), axis=0)
    Z, u = series[:, :3], series[:, 3]
    x = Z.sum(axis=1) + u
    return pmm.linear_gmm(2 * x + u, x, Z, covariance="hac", prewhite=True), [2]


def clustered(rng):
    groups = rng.integers(400, size=2000)
    columns = rng.normal(size=(400, 4))[groups] + rng.normal(size=(2000, 4))
    Z, u = columns[:, :3], columns[:, 3]
    x = Z.sum(axis=1) + u
    return pmm.linear_gmm(2 * x + u, x, Z, covariance="cluster", clusters=groups), [2]


def more_moments_than_rows(rng):
    loadings = 1 + np.cos(np.arange(200))
    data = 3 + rng.normal(size=(150, 1)) * loadings + rng.normal(size=(150, 200))
    return pmm.gmm(lambda mu: data - mu, 0.0, rank=1), [3]


def quantile_regression(rng):
    X = np.c_[np.ones(2000), rng.normal(size=2000)]
    y = X @ [1, 2] + rng.logistic(size=2000)
    return pmm.gmm(lambda b: (y < X @ b) - 0.5, [0, 0], instruments=X), [1, 2]


QUICK = [
    light_inverse_gamma,
    negative_binomial,
    beta_with_a_spare_moment,
    linear_cue,
    exponential_regression,
    identity_weights,
    serially_correlated,
    clustered,
]
COSTLY = [inverse_gamma, more_moments_than_rows, quantile_regression]


@pytest.mark.parametrize(
    ("experiment", "repeats"),
    [(experiment, 300) for experiment in QUICK]
    + [pytest.param(experiment, 2000, marks=pytest.mark.slow) for experiment in QUICK]
    + [pytest.param(experiment, 600, marks=pytest.mark.slow) for experiment in COSTLY],
)
def test_calibration(experiment, repeats):
    covered, rejected = [], []
    for rng in np.random.default_rng(0).spawn(repeats):
        fit, truth = experiment(rng)
        covered.append(covers(fit, truth))
        if fit.j_test.reason is None:
            tests = [fit.j_test, fit.difference_test(-1)]
            rejected.append([test.pvalue < 0.05 for test in tests])
    print(
        "coverage", np.mean(covered, axis=0), "rejection", np.mean(rejected or [[np.nan]], axis=0)
    )
    assert_rate(covered, 0.95)
    if rejected:
        assert_rate(rejected, 0.05)
