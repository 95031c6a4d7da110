"""Small models with known posteriors, and checks with tolerances from Monte Carlo error."""

import arviz as az
import numpy as np
import pymc as pm

import pymc_moments as pmm

DATA = np.random.default_rng(0).normal(1, 1, 25)
# Hundreds of checks run, so each must fail by chance less than once in ten thousand.
SIGMAS = 4


def simulate(rng, mu):
    return rng.normal(mu, 1, 25)


@pmm.batched
def simulate_batch(rng, mu):
    return mu[:, None] + rng.standard_normal((len(mu), 25))


@pmm.batched
def mean_batch(data):
    return data.mean(axis=1)


def noisy(sd):
    return pmm.batched(lambda rng, theta: theta + sd * rng.standard_normal(theta.shape))


def toy(simulator=simulate_batch, summary=mean_batch, kind=pmm.ABC, observed=DATA, **options):
    """25 draws from N(mu, 1) with mu ~ N(0, sd 3), summarised by their mean."""
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        kind("y", simulator, mu, summary=summary, observed=observed, **options)
    return model


def normal_posterior(observed, variance, prior_sd=3.0):
    posterior_variance = 1 / (1 / prior_sd**2 + 1 / variance)
    return posterior_variance * observed / variance, np.sqrt(posterior_variance)


def toy_posterior(epsilon=0.0):
    """Return the toy's mean and sd under a Gaussian kernel."""
    return normal_posterior(DATA.mean(), 1 / 25 + epsilon**2)


def grid_moments(grid, density):
    weights = density / density.sum()
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def toy_by_quadrature(kernel):
    """Return the toy's mean, sd and evidence under any kernel of the gap between the means."""
    mu, gap = np.linspace(-6, 8, 1401), np.linspace(-5, 5, 4000)
    density = np.exp(-12.5 * (DATA.mean() + gap - mu[:, None]) ** 2) * 5 / np.sqrt(2 * np.pi)
    joint = density @ kernel(np.abs(gap)) * np.exp(-(mu**2) / 18) / (3 * np.sqrt(2 * np.pi))
    return *grid_moments(mu, joint), joint.sum() * (mu[1] - mu[0]) * (gap[1] - gap[0])


KERNELS = {
    "uniform": lambda u: (u <= 1) * 1.0,
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "laplace": lambda u: np.exp(-u),
}


def sample(model, draws=1000, **options):
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False} | options
    with model:
        return pm.sample(draws, compute_convergence_checks=False, **options)


def sample_abc(model, draws=2000, **options):
    options = {"random_seed": 1, "progressbar": False} | options
    return pmm.sample_abc(draws, model=model, **options)


def assert_mean(values, expected, slack=0.0):
    """Check the mean of a (chain, draw, ...) array, and that the chains are long enough to tell."""
    values = np.asarray(values, dtype=float)
    columns = values.reshape(*values.shape[:2], -1)
    for index, truth in enumerate(np.broadcast_to(expected, values.shape[2:]).ravel()):
        column = columns[:, :, index]
        size = az.ess(column, method="mean")
        assert size > 100
        assert abs(column.mean() - truth) < SIGMAS * column.std() / np.sqrt(size) + slack


def assert_moments(draws, mean, sd):
    assert_mean(draws, mean)
    assert_mean((np.asarray(draws) - mean) ** 2, np.square(sd))
