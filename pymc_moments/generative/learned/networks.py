"""The default generator and moment network."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import pdist

from pymc_moments.generative.arrays import Array, namespace
from pymc_moments.generative.learned.coding import Limits
from pymc_moments.generative.learned.params import Params

FEWEST_WAVES = 512


def perceptron(layers: Params, noise: Array) -> Array:
    """Map (rows, noise) to (rows, columns) through ReLU layers, in NumPy or JAX."""
    xp, hidden = namespace(noise), noise
    for weights, bias in layers[:-1]:
        hidden = hidden @ weights + bias
        hidden = xp.where(hidden > 0, 2**0.5 * hidden, 0)
    weights, bias = layers[-1]
    return hidden @ weights + bias


# Equal instances share compiled code, so a second fit of the same kind compiles nothing.
@dataclass(frozen=True)
class DefaultDraw:
    """The perceptron, as a `training.Draw` of observations of one shape."""

    shape: tuple[int, ...]

    def __call__(self, params: Params, noise: jax.Array, limits: Limits) -> jax.Array:
        """Generate a coded batch."""
        return limits.impose(perceptron(params, noise)).reshape(len(noise), *self.shape)


def default_noise_dim(n_columns: int) -> int:
    """Choose how many normal draws feed the perceptron."""
    return int(np.clip(2 * n_columns, 8, 16))


def start_perceptron(rng: np.random.Generator, noise_dim: int, n_columns: int) -> Params:
    """Draw two hidden layers, 64 wide for 2 columns and 128 for 64."""
    width = 8 * round(8 * (n_columns / 2) ** 0.2)
    shapes = [(noise_dim, width), (width, width), (width, n_columns)]
    return [[rng.normal(0, n_in**-0.5, (n_in, n_out)), np.zeros(n_out)] for n_in, n_out in shapes]


def waves(params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Score rows by one hidden layer of sines, and return the activations too.

    The gradient holds the empirical characteristic function and its slope at each frequency, so
    even the untrained network's moments see every order of dependence. Every moment of a unit grows
    with its gain or its amplitude, so training moves weight to the frequencies that discriminate.
    """
    sines, _ = _sine_and_cosine(x.reshape(len(x), -1) @ params["frequency"] + params["phase"])
    hidden = sines * params["gain"]
    return hidden @ params["amplitude"] + params["offset"], hidden


def start_waves(rng: np.random.Generator, coded: np.ndarray, min_moments: int) -> Params:
    """Draw frequencies for all scales from the data's extent down to that of near neighbours."""
    flat = coded.reshape(len(coded), -1)
    n_columns = flat.shape[1]
    width = max(FEWEST_WAVES, 64 * -(-min_moments // (64 * (n_columns + 3))))
    distances = pdist(flat[rng.choice(len(flat), min(len(flat), 600), replace=False)])
    near, typical = np.quantile(distances[distances > 0] if distances.any() else 1, [0.01, 0.5])
    return {
        "frequency": rng.normal(
            0, np.geomspace(2 / typical, 1.5 / near, width), (n_columns, width)
        ),
        "phase": rng.uniform(-np.pi, np.pi, width),
        "gain": np.full(width, 0.2),
        "amplitude": rng.normal(0, width**-0.5, width),
        "offset": np.zeros(()),
    }


@jax.custom_jvp
def _sine_and_cosine(angle: jax.Array) -> tuple[jax.Array, jax.Array]:
    turns = angle * (0.5 / np.pi)
    return _sine_of_turns(turns), _sine_of_turns(turns + 0.25)


@_sine_and_cosine.defjvp
def _rotate(angles: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    sine, cosine = _sine_and_cosine(*angles)
    return (sine, cosine), (cosine * tangents[0], -sine * tangents[0])


def _sine_of_turns(turns: jax.Array) -> jax.Array:
    """Approximate sin(2π turns) within 5e-4. XLA's own sine is slow on CPUs."""
    turns -= jnp.round(turns)
    square = turns * turns
    return turns * (1 - 4 * square) * (6.279 + square * (-15.988 + square * 14.041))
