"""Small simulated problems, and checks, that several test modules use."""

import numpy as np
from scipy import stats
from scipy.special import digamma


def linear_iv(seed, n_rows=400, n_instruments=5):
    """Simulate y = 1 + 2 x + u with x endogenous and u heteroskedastic."""
    rng = np.random.default_rng(seed)
    Z = np.c_[np.ones(n_rows), rng.normal(size=(n_rows, n_instruments - 1))]
    shock = rng.normal(size=n_rows)
    X = np.c_[np.ones(n_rows), Z[:, 1:].sum(axis=1) + shock]
    noise = (0.5 * shock + rng.normal(size=n_rows)) * np.sqrt(0.5 + 0.5 * Z[:, 1] ** 2)
    return X @ [1.0, 2.0] + noise, X, Z


def raw_gamma_moments(y):
    def moments(theta):
        k, scale = theta
        return np.c_[
            y - k * scale,
            y**2 - k * (k + 1) * scale**2,
            y**3 - k * (k + 1) * (k + 2) * scale**3,
        ]

    return moments


def greene_gamma_moments(y):
    def moments(theta):
        shape, rate = theta
        return np.c_[
            y - shape / rate,
            y**2 - shape * (shape + 1) / rate**2,
            np.log(y) - digamma(shape) + np.log(rate),
            1 / y - rate / (shape - 1),
        ]

    return moments


def assert_same_fit(fit, other, units=1.0, tolerance=1e-4):
    """Check that `fit` is `other` with its parameters multiplied by `units`."""
    assert fit.converged
    assert other.converged
    errors = other.std_errors.to_numpy() * units
    gaps = (fit.params.to_numpy() - other.params.to_numpy() * units) / errors
    np.testing.assert_allclose(gaps, 0, atol=tolerance)
    np.testing.assert_allclose(fit.std_errors, errors, rtol=tolerance)
    np.testing.assert_allclose(fit.j_test.statistic, other.j_test.statistic, rtol=tolerance)
    assert fit.j_test.df == other.j_test.df


def assert_rate(events, rate):
    """Check each column's share of events against a binomial range of chance 0.999."""
    events = np.asarray(events)
    low, high = stats.binom.interval(0.999, len(events), rate)
    counts = events.sum(axis=0)
    assert np.all((low <= counts) & (counts <= high)), f"{counts / len(events)} is not {rate}"


def covers(fit, truth):
    return np.abs(fit.params.to_numpy() - truth) < 1.959964 * fit.std_errors.to_numpy()
