"""Seven tasks of the sbibm benchmark as PyMC models, and the score that it ranks methods by.

The tasks, observations, reference posteriors and published scores are those of Lueckmann, Boelts,
Greenberg, Gonçalves and Macke, "Benchmarking Simulation-Based Inference", AISTATS 2021. They are
read from ../shared/data/sbibm. Every model has one vector "theta" and one `pmm.ABC` named "x".

`score` has 2,000 draws a side, where the published C2ST has 10,000, so its sampling error is about
0.008. On so few draws the published classifier memorises in ten dimensions and misses fine
structure in two, and both faults flatter. So here it learns faster and stops on held-out accuracy,
and the score is the higher of its accuracy and that of a nearest-neighbour vote.
"""

from functools import cache
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pymc as pm
from scipy.linalg import block_diag
from scipy.special import expit
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

import pymc_moments as pmm

DATA = Path(__file__).parents[2] / "shared" / "data" / "sbibm"
MAIN_METHODS = ("REJ-ABC", "SMC-ABC", "NLE", "SNLE", "NPE", "SNPE", "NRE", "SNRE")


@pmm.batched
def two_moons(rng, theta):
    angle = rng.uniform(-np.pi / 2, np.pi / 2, len(theta))
    radius = rng.normal(0.1, 0.01, len(theta))
    first = radius * np.cos(angle) + 0.25 - np.abs(theta[:, 0] + theta[:, 1]) / np.sqrt(2)
    second = radius * np.sin(angle) + (theta[:, 1] - theta[:, 0]) / np.sqrt(2)
    return np.column_stack([first, second])


@pmm.batched
def gaussian_mixture(rng, theta):
    return rng.normal(theta, rng.choice([1.0, 0.1], (len(theta), 1)))


@pmm.batched
def gaussian_linear(rng, theta):
    return rng.normal(theta, np.sqrt(0.1))


@pmm.batched
def slcp(rng, theta):
    mean_1, mean_2, root_1, root_2, slope = theta.T[:, :, None]
    sd_1 = np.sqrt(root_1**4 + 1e-6)
    shared = np.tanh(slope) * root_1**2 * root_2**2 / sd_1
    own = np.sqrt(root_2**4 + 1e-6 - shared**2)
    first, second = rng.standard_normal((2, len(theta), 4))
    points = np.stack([mean_1 + sd_1 * first, mean_2 + shared * first + own * second], axis=-1)
    return points.reshape(len(theta), 8)


@pmm.batched
def bernoulli_glm(rng, theta):
    design = _table("bernoulli_glm/design_matrix.csv")
    return (rng.random((len(theta), len(design))) < expit(theta @ design.T)) @ design


@numba.njit
def _solve_pair(slopes, theta, start, interval, steps):
    """Record two states at ten times, with `steps` Runge-Kutta steps from each to the next."""
    paths, h = np.empty((len(theta), 2, 10)), interval / steps
    for row in range(len(theta)):
        (u, v), params = start, theta[row]
        for record in range(10):
            paths[row, 0, record], paths[row, 1, record] = u, v
            for _ in range(steps if record < 9 else 0):
                u1, v1 = slopes(u, v, params)
                u2, v2 = slopes(u + h / 2 * u1, v + h / 2 * v1, params)
                u3, v3 = slopes(u + h / 2 * u2, v + h / 2 * v2, params)
                u4, v4 = slopes(u + h * u3, v + h * v3, params)
                u += h / 6 * (u1 + 2 * u2 + 2 * u3 + u4)
                v += h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    return paths


@numba.njit
def _epidemic(susceptible, infected, params):
    infections = params[0] * susceptible * infected
    return -infections, infections - params[1] * infected


@numba.njit
def _predation(prey, predators, params):
    growth, loss, death, gain = params[0], params[1], params[2], params[3]
    return prey * (growth - loss * predators), predators * (gain * prey - death)


@pmm.batched
def sir(rng, theta):
    infected = _solve_pair(_epidemic, theta, (1 - 1e-6, 1e-6), 17.0, 136)[:, 1]
    return rng.binomial(1000, np.clip(np.nan_to_num(infected), 0, 1))


@pmm.batched
def lotka_volterra(rng, theta):
    states = _solve_pair(_predation, theta, (30.0, 1.0), 2.1, 105).reshape(len(theta), 20)
    return np.clip(states, 1e-10, 1e4) * np.exp(0.1 * rng.standard_normal(states.shape))


def _glm_prior():
    difference = np.eye(9) - np.eye(9, k=-1)
    factor = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    return pm.MvNormal("theta", np.zeros(10), np.linalg.inv(block_diag(0.5, factor.T @ factor)))


_DEFINITIONS = {
    "two_moons": (two_moons, lambda: pm.Uniform("theta", -1, 1, shape=2)),
    "gaussian_mixture": (gaussian_mixture, lambda: pm.Uniform("theta", -10, 10, shape=2)),
    "gaussian_linear": (gaussian_linear, lambda: pm.Normal("theta", 0, np.sqrt(0.1), shape=10)),
    "slcp": (slcp, lambda: pm.Uniform("theta", -3, 3, shape=5)),
    "bernoulli_glm": (bernoulli_glm, _glm_prior),
    "sir": (sir, lambda: pm.LogNormal("theta", np.log([0.4, 0.125]), [0.5, 0.2])),
    "lotka_volterra": (lotka_volterra, lambda: pm.LogNormal("theta", [-0.125, -3] * 2, 0.5)),
}
TASKS = tuple(_DEFINITIONS)


@cache
def _table(path):
    return pd.read_csv(DATA / path).to_numpy(float)


def observed(task, observation=1):
    """Return the observed vector."""
    return _table(f"{task}/obs_{observation}/observation.csv")[0]


def reference(task, observation=1):
    """Return 2,000 draws of theta from the true posterior."""
    return _table(f"{task}/obs_{observation}/reference_posterior.csv.gz")


def build_model(task, observation=1):
    """Return the task as a model, with the default options of `pmm.ABC`."""
    simulator, prior = _DEFINITIONS[task]
    with pm.Model() as model:
        pmm.ABC("x", simulator, prior(), observed=observed(task, observation))
    return model


def c2st(truth, draws):
    """Return the cross-validated accuracy of telling two samples of equal size apart."""
    rows = (np.concatenate([truth, draws]) - truth.mean(axis=0)) / truth.std(axis=0)
    perceptron = MLPClassifier(
        (10 * truth.shape[1],) * 2,
        learning_rate_init=0.01,
        early_stopping=True,
        n_iter_no_change=40,
        max_iter=10_000,
        random_state=0,
    )
    labels, folds = np.repeat([0, 1], len(truth)), KFold(5, shuffle=True, random_state=0)
    return max(
        float(cross_val_score(classifier, rows.astype(np.float32), labels, cv=folds).mean())
        for classifier in (perceptron, KNeighborsClassifier(25))
    )


def score(task, idata, observation=1):
    """Return the C2ST of a result with at least 2,000 draws: 0.5 is perfect, and 1 is worst.

    The classifier recognises repeated draws, so they raise the score.
    """
    truth = reference(task, observation)
    draws = idata["posterior"]["theta"].to_numpy().reshape(-1, truth.shape[1])
    if len(draws) < len(truth):
        raise ValueError(f"The score needs {len(truth)} draws, got {len(draws)}. Draw more.")
    return c2st(truth, np.random.default_rng(0).choice(draws, len(truth), replace=False))


def published(task, method, n_simulations, observation=None):
    """Return a published score: the mean over ten observations, unless one is given.

    `method` is a name such as "SMC-ABC" or "SNLE", or "best" for the lowest of `MAIN_METHODS`.
    `n_simulations` is 1,000, 10,000 or 100,000.
    """
    if observation is None:
        table = pd.read_csv(DATA / "c2st_means.csv", dtype={"budget": str})
    else:
        table = pd.read_csv(DATA / "c2st_by_observation.csv", dtype={"budget": str})
        table = table[table.num_observation == observation].rename(columns={"C2ST": "mean"})
    budget = {1000: "1e3", 10_000: "1e4", 100_000: "1e5"}[n_simulations]
    table = table[(table.task == task) & (table.budget == budget)]
    if method in ("best", *MAIN_METHODS):
        # The paper's own gaussian_mixture runs had a faulty simulator.
        source = "gaussian_mixture_rerun" if task == "gaussian_mixture" else "main_paper"
        table = table[table.source == source]
    table = table[table.algorithm.isin(MAIN_METHODS if method == "best" else [method])]
    if table.empty:
        raise ValueError(f"No score of {method!r} on {task!r} at {n_simulations} is published.")
    return float(table["mean"].min())
