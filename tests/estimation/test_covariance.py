"""The fast covariance formulas against their definitions, summed lag by lag."""

import numpy as np
import pytest
from scipy import signal

from pymc_moments.numerics.gmm.covariance import CovarianceRule, andrews_bandwidth
from pymc_moments.numerics.gmm.weights import LowRankWeights


def quadratic_spectral(x):
    angle = 6 * np.pi * x / 5
    return 3 * (np.sin(angle) / angle - np.cos(angle)) / angle**2


KERNELS = {
    "bartlett": lambda x: max(0, 1 - x),
    "parzen": lambda x: 1 - 6 * x**2 + 6 * x**3 if x < 0.5 else 2 * max(0, 1 - x) ** 3,
    "quadratic_spectral": quadratic_spectral,
}


def autoregressive(n_rows, n_columns, slope=0.6):
    noise = np.random.default_rng(0).normal(size=(n_rows, n_columns))
    return signal.lfilter([1], [1, -slope], noise, axis=0)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("n_rows", "bandwidth"), [(50, 0.7), (50, 4), (50, 80), (5200, 12.5)])
def test_hac(kernel, n_rows, bandwidth):
    rows = autoregressive(n_rows, 3) + 1
    h = rows - rows.mean(axis=0)
    expected = h.T @ h
    for lag in range(1, n_rows):
        if weight := KERNELS[kernel](lag / bandwidth):
            product = h[lag:].T @ h[:-lag]
            expected += weight * (product + product.T)
    covariance = CovarianceRule("hac", kernel=kernel, bandwidth=bandwidth)(rows)
    np.testing.assert_allclose(covariance.dense() * n_rows**2, expected, rtol=1e-8)
    np.testing.assert_allclose(covariance @ np.eye(3), covariance.dense())
    np.testing.assert_allclose(covariance.diagonal(), covariance.dense().diagonal())


@pytest.mark.parametrize(
    ("kernel", "bandwidth"), [("bartlett", 9), ("bartlett", 150), ("quadratic_spectral", 0.9)]
)
def test_hac_across_blocks_of_rows(kernel, bandwidth):
    n_rows = 70_000
    h = autoregressive(n_rows, 1)
    autocovariances = signal.correlate(h[:, 0], h[:, 0])[n_rows - 1 :]
    weights = [KERNELS[kernel](lag / bandwidth) for lag in range(1, n_rows)]
    expected = (autocovariances[0] + 2 * autocovariances[1:] @ weights) / n_rows**2
    covariance = CovarianceRule("hac", center=False, kernel=kernel, bandwidth=bandwidth)(h)
    assert covariance.dense()[0, 0] / expected == pytest.approx(1, rel=1e-7)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("bartlett", 1.1447 * (1e5 * 4 * 0.36 / (0.4**2 * 1.6**2)) ** (1 / 3)),
        ("parzen", 2.6614 * (1e5 * 4 * 0.36 / 0.4**4) ** (1 / 5)),
    ],
)
def test_andrews_rule_for_a_known_process(kernel, expected):
    chosen = andrews_bandwidth(autoregressive(100_000, 2), kernel, standardize=True)
    assert chosen == pytest.approx(expected, rel=0.02)


def test_low_rank_weights_invert_diagonal_plus_leading_components():
    rows = autoregressive(60, 8) @ np.triu(np.ones((8, 8))) * np.logspace(-9, 9, 8)
    covariance = CovarianceRule()(rows)
    values, vectors = np.linalg.eigh(np.corrcoef(rows.T))
    approximation = vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T
    np.fill_diagonal(approximation, 1)
    weights, sd = LowRankWeights.from_covariance(covariance, 2), np.sqrt(covariance.diagonal())
    standardised = sd[:, None] * weights.pull_back(weights.whiten(np.diag(sd)))
    np.testing.assert_allclose(standardised, np.linalg.inv(approximation), atol=1e-7)
