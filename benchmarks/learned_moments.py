"""Compare learned moments with random ones and with a tuned RBF-MMD generator.

Run ``python -m benchmarks.learned_moments``, on one core (``taskset -c 0``). ``--seeds 3`` gives
medians, and ``--only ring`` one part.

All three methods share the generator network, the coding of the data and the optimiser, so only
the loss differs. Random moments and MMD get as many steps as fit in the CPU time that learned
moments take with their defaults, compilation included. MMD's tuning is free.
"""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.spatial.distance import cdist, pdist
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier

import pymc_moments as pmm
from pymc_moments.generative.learned import networks
from pymc_moments.generative.learned.coding import encode
from pymc_moments.generative.learned.params import as_floats
from pymc_moments.generative.learned.training import GENERATOR_ADAM, learning_rates

MMD_BATCH, MMD_CHUNK, TUNING_STEPS = 256, 100, 1500
# In median distances. Each kernel is a sum of Gaussians.
MMD_BANDWIDTHS = [(0.02, 0.06, 0.2), (0.05, 0.15, 0.5), (0.15, 0.3), (0.25, 0.5)]
MMD_RATES = [1.5e-3, 4e-3]


def ring(rng):
    """Return training and held-out points from eight Gaussians of sd 0.1 on a circle."""
    angle = rng.integers(8, size=8000) * np.pi / 4
    points = 2 * np.column_stack([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.1, (8000, 2))
    return points[:4000], points[4000:]


def digits(rng):
    images = rng.permutation(load_digits().images)
    return images[:1000], images[1000:]


def flat(rows):
    return rows.reshape(len(rows), -1)


def accuracy(sample, held_out, repeats=2):
    """Score how well extra trees tell samples from held-out data. 0.5 is perfect."""
    labels = np.repeat([0, 1], len(held_out))
    trees = ExtraTreesClassifier(100, bootstrap=True, oob_score=True, random_state=0)
    samples = [sample(len(held_out), random_seed=seed) for seed in range(repeats)]
    tables = [np.vstack([flat(rows), flat(held_out)]) for rows in samples]
    return np.mean([trees.fit(table, labels).oob_score_ for table in tables])


def novelty(sample, training, held_out):
    """Compare samples' and held-out rows' distance to the training data. Copies give 0."""
    ours, theirs = (
        np.median(cdist(flat(rows), flat(training)).min(axis=1))
        for rows in (sample(500, random_seed=0), held_out[:500])
    )
    return ours / theirs


@jax.jit
def mmd_steps(state, batches, limits, bandwidths):
    def kernel(a, b):
        squares = (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T
        return sum(jnp.exp(squares * (-0.5 / h**2)) for h in bandwidths)

    def loss(params, noise, real):  # unbiased, up to a constant
        fake = limits.impose(networks.perceptron(params, noise))
        return (
            kernel(fake, fake).sum() / (MMD_BATCH * (MMD_BATCH - 1)) - 2 * kernel(fake, real).mean()
        )

    def step(state, batch):
        (params, adam), (noise, real, rate) = state, batch
        updates, adam = GENERATOR_ADAM.update(jax.grad(loss)(params, noise, real), adam)
        return (optax.apply_updates(params, jax.tree.map(lambda u: -rate * u, updates)), adam), None

    return jax.lax.scan(step, state, batches)[0]


def fit_mmd(data, bandwidths, rate, seed, n_steps):
    rng = np.random.default_rng(seed)
    coding, coded = encode(data)
    noise_dim = networks.default_noise_dim(coded.shape[1])
    params = networks.start_perceptron(rng, noise_dim, coded.shape[1])
    widths = np.median(pdist(coded[:600])) * np.array(bandwidths)
    coded, params, limits, widths = as_floats((coded, params, coding.limits, widths))
    state = params, jax.jit(GENERATOR_ADAM.init)(params)
    for rates in learning_rates(rate, n_steps).reshape(-1, MMD_CHUNK):
        noise = rng.standard_normal((MMD_CHUNK, MMD_BATCH, noise_dim), dtype=np.float32)
        real = coded[rng.integers(len(coded), size=(MMD_CHUNK, MMD_BATCH))]
        state = jax.block_until_ready(mmd_steps(state, (noise, real, rates), limits, widths))
    params = jax.device_get(state[0])

    def sample(n, *, random_seed):
        noise = np.random.default_rng(random_seed).normal(size=(n, noise_dim))
        return coding.decode(networks.perceptron(params, noise))

    return sample


def fit_moments(data, moments, seed, n_steps=None):
    fit = pmm.fit_generator(
        data, moments=moments, n_steps=n_steps, random_seed=seed, progressbar=False
    )
    return fit.sample


def timed(fit, *, cold, **options):
    if cold:
        jax.clear_caches()
    began = time.process_time()
    return fit(**options), time.process_time() - began


def fit_within(fit, seconds):
    """Time two short fits, and then take as many steps as fill the given CPU time."""
    cold, warm = (timed(fit, cold=cold, n_steps=500)[1] for cold in (True, False))
    n_steps = 500 * (seconds - (cold - warm)) / warm
    return timed(fit, cold=True, n_steps=MMD_CHUNK * max(1, round(n_steps / MMD_CHUNK)))


def tune_bandwidths(training, held_out):
    """Pick the kernel in short runs, by the very score that is reported."""

    def score(bandwidths):
        return accuracy(fit_mmd(training, bandwidths, MMD_RATES[-1], 0, TUNING_STEPS), held_out)

    return min(MMD_BANDWIDTHS, key=score)


def compare_generators(load, n_seeds):
    bandwidths = tune_bandwidths(*load(np.random.default_rng(0)))
    figures = []
    for seed in range(n_seeds):
        training, held_out = load(np.random.default_rng(seed))
        learned = timed(functools.partial(fit_moments, training, "learned", seed), cold=True)
        # Short runs favour too high a learning rate, so each rate gets a full run.
        rivals = [functools.partial(fit_moments, training, "random", seed)]
        rivals += [functools.partial(fit_mmd, training, bandwidths, r, seed) for r in MMD_RATES]
        figures.append(
            [
                (accuracy(sample, held_out), novelty(sample, training, held_out), seconds)
                for sample, seconds in [learned, *(fit_within(fit, learned[1]) for fit in rivals)]
            ]
        )
    names = ["learned", "random", *(f"MMD {bandwidths}, rate {rate}" for rate in MMD_RATES)]
    targets = ["lowest", "above learned", *["at or above learned"] * len(MMD_RATES)]
    for name, row, target in zip(names, np.median(figures, axis=0), targets, strict=True):
        cells = f"{row[0]:.3f} | {target} | {row[1]:.2f} | {row[2]:.1f}"
        print(f"| {load.__name__} | {name} | {cells} |", flush=True)


G_AND_K = {"a": 3.0, "log_b": 0.0, "g": 2.0, "k": 0.5}


@jax.jit
def g_and_k(params, noise):
    z = noise[:, 0]
    skew = 1 + 0.8 * jnp.tanh(params["g"] * z / 2)
    return params["a"] + jnp.exp(params["log_b"]) * skew * (1 + z**2) ** params["k"] * z


def simulator_errors(moments, n_rows, seed):
    data = np.asarray(g_and_k(G_AND_K, np.random.default_rng(seed).normal(size=(n_rows, 1))))
    start = {"a": 2.0, "log_b": 0.5, "g": 0.5, "k": 0.1}
    fit = pmm.fit_generator(
        data, moments=moments, generator=g_and_k, start=start, random_seed=seed, progressbar=False
    )
    return [fit.params[name] - value for name, value in G_AND_K.items()]


def compare_estimates(n_repeats):
    print(f"\nRoot mean squared error on the g-and-k distribution, over {n_repeats} data sets.")
    print("Targets: it falls as the data grow, and is lower for learned moments.\n")
    print(f"| rows | moments | {' | '.join(G_AND_K)} |\n|---|---|---|---|---|---|")
    for n_rows, moments in itertools.product([250, 4000], ["learned", "random"]):
        errors = np.array([simulator_errors(moments, n_rows, seed) for seed in range(n_repeats)])
        cells = " | ".join(f"{value:.3f}" for value in np.sqrt((errors**2).mean(axis=0)))
        print(f"| {n_rows} | {moments} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["ring", "digits", "simulator"])
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    if loads := [load for load in (ring, digits) if options.only in (None, load.__name__)]:
        print("| data | moments | accuracy (0.5 is best) | target | novelty (copies: 0) | CPU s |")
        print("|---|---|---|---|---|---|")
    for load in loads:
        compare_generators(load, options.seeds)
    if options.only in (None, "simulator"):
        compare_estimates(16 * options.seeds)


if __name__ == "__main__":
    main()
