"""The models on which the samplers meet their peers. Every package calls these same functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numba
import numpy as np
import pymc as pm
from scipy.special import ndtri

import pymc_moments as pmm
from examples import ricker as example


@dataclass(frozen=True)
class Case:
    """A model with uniform priors. It is ABC if it has an epsilon, and synthetic otherwise."""

    name: str
    bounds: dict[str, tuple[float, float]]
    truth: tuple[float, ...]
    simulator: Callable
    summary: Callable
    observed: np.ndarray
    epsilon: float | None = None

    def using(self, simulator, summary):
        return replace(self, simulator=simulator, summary=summary)

    def priors(self):
        return [pm.Uniform(name, *bounds) for name, bounds in self.bounds.items()]

    def model(self):
        """Build our model, with every option but epsilon left at its default."""
        data = {"summary": self.summary, "observed": self.observed}
        with pm.Model() as model:
            if self.epsilon is None:
                pmm.SyntheticLikelihood("y", self.simulator, *self.priors(), **data)
            else:
                pmm.ABC("y", self.simulator, *self.priors(), epsilon=self.epsilon, **data)
        return model


def observe(simulator, truth):
    return simulator(np.random.default_rng(0), *np.array(truth)[:, None])[0]


def moving_average(length):
    @pmm.batched
    def simulate(rng, theta1, theta2):
        noise = rng.standard_normal((len(theta1), length + 2))
        return noise[:, 2:] + theta1[:, None] * noise[:, 1:-1] + theta2[:, None] * noise[:, :-2]

    return simulate


@pmm.batched
def lagged_products(series):
    n = series.shape[1]
    means = [np.vecdot(series[:, lag:], series[:, : n - lag]) / (n - lag) for lag in range(3)]
    return np.stack(means, axis=1)


def plain_moving_average(rng, theta1, theta2):
    noise = rng.standard_normal(102)
    return noise[2:] + theta1 * noise[1:-1] + theta2 * noise[:-2]


def plain_lagged_products(series):
    n = len(series)
    return np.array([np.mean(series[lag:] * series[: n - lag]) for lag in range(3)])


@numba.njit
def numba_lagged_products(series):
    means = np.empty(3)
    for lag in range(3):
        total = 0.0
        for t in range(lag, len(series)):
            total += series[t] * series[t - lag]
        means[lag] = total / (len(series) - lag)
    return means


@pmm.batched
def g_and_k_octiles(rng, a, b, g, k):
    """Draw the seven octiles of 999 values directly, from the gamma spacings of uniform ones."""
    spacings = rng.standard_gamma(125, (8, len(a))).cumsum(axis=0)
    z = ndtri(spacings[:-1] / spacings[-1])
    return (a + b * (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z**2) ** k * z).T


@pmm.batched
def octile_shape(octiles):
    """Return robust measures of location, spread, skewness and kurtosis."""
    e1, e2, e3, e4, e5, e6, e7 = octiles.T
    spread = e6 - e2
    shape = [(e6 + e2 - 2 * e4) / spread, (e7 - e5 + e3 - e1) / spread / 3]
    return np.stack([e4, np.log(spread), *shape], axis=1)


@pmm.batched
def ricker(rng, log_r, sigma, phi):
    return example.ricker(rng, log_r, sigma, phi, generations=[50])


@pmm.batched
def unchanged(data):
    return data


def _case(name, bounds, truth, simulator, summary, epsilon=None):
    return Case(name, bounds, truth, simulator, summary, observe(simulator, truth), epsilon)


_MA2_BOUNDS = {"theta1": (0, 2), "theta2": (-1, 1)}
MA2 = _case("ma2", _MA2_BOUNDS, (0.6, 0.2), moving_average(100), lagged_products, epsilon=0.1)
MA2_PLAIN = MA2.using(plain_moving_average, plain_lagged_products)
MA2_NUMBA = MA2.using(numba.njit(plain_moving_average), numba_lagged_products)
G_AND_K = _case(
    "g-and-k",
    {"a": (0, 10), "b": (0, 10), "g": (0, 4), "k": (0, 2)},
    (3, 1, 1, 0.5),
    g_and_k_octiles,
    octile_shape,
    epsilon=0.07,
)

_RICKER_TRUTH = tuple(example.TRUTH.values())
RICKER = _case(
    "ricker",
    {"log_r": (3, 5), "sigma": (0.01, 0.81), "phi": (4, 20)},
    _RICKER_TRUTH,
    ricker,
    pmm.summaries.ricker(observe(ricker, _RICKER_TRUTH)),
)
# All 50 values are statistics, so the covariance costs more than the simulations.
MA2_SERIES = _case("ma2-series", _MA2_BOUNDS, (0.6, 0.2), moving_average(50), unchanged)
