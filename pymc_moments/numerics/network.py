"""A small perceptron that trains in NumPy, and runs in NumPy or PyTensor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numba
import numpy as np

# Takes the outputs for some rows and those rows' indices. Returns each row's loss, and its
# gradient with respect to that row's outputs.
type Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

BATCH_SIZE = 256
LEARNING_RATE = 6e-3
# Held-out loss is measured after each stretch, at the mean of its weights. A stretch is a pass
# through the rows, or this many steps if that is more.
STRETCH = 60
# Stretches without progress before the learning rate is cut, and cuts before training ends.
PATIENCE = 3
CUTS = 2


@dataclass(frozen=True)
class Network:
    """A perceptron with SiLU activations and a linear last layer.

    Attributes
    ----------
    sizes : tuple of int
        The number of inputs, of units in each hidden layer, and of outputs.
    parameters : ndarray
        Layer by layer, an (inputs, outputs) matrix in row order, followed by the biases.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(-2, 2, (1000, 1))
    >>> start = Network.initial((1, 16, 16, 1), rng)
    >>> fit, loss = train(start, x, squared_error(x**2), np.arange(1000) < 100, rng)
    >>> np.allclose(fit(np.array([[-1.0], [1.5]])), [[1.0], [2.25]], atol=0.1)
    True
    """

    sizes: tuple[int, ...]
    parameters: np.ndarray

    @classmethod
    def initial(cls, sizes: Sequence[int], rng: np.random.Generator, output: Any = 0) -> "Network":
        """Make a network for standardised inputs that returns `output` everywhere."""
        count = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
        network = cls(tuple(sizes), np.zeros(count, np.float32))
        *hidden, (_, last_biases) = network.layers
        for matrix, biases in hidden:
            matrix[:] = rng.standard_normal(matrix.shape) / np.sqrt(max(len(matrix), 1))
            biases[:] = rng.normal(0, 0.5, biases.shape)
        last_biases[:] = output
        return network

    @property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each layer's matrix and biases, as views of `parameters`."""
        layers, start = [], 0
        for fan_in, fan_out in pairwise(self.sizes):
            stop = start + (fan_in + 1) * fan_out
            block = self.parameters[start:stop].reshape(fan_in + 1, fan_out)
            layers.append((block[:-1], block[-1]))
            start = stop
        return layers

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map (rows, inputs) to (rows, outputs), in the precision of the inputs."""
        layers = [(m.astype(inputs.dtype), b.astype(inputs.dtype)) for m, b in self.layers]
        return _forward(layers, inputs, np)[0]


def run_together(networks: Sequence[Network], inputs: Any, xp: Any) -> Any:
    """Run networks of one shape in a single short graph, and return (networks, rows, outputs).

    `xp` is ``numpy`` or ``pytensor.tensor``.
    """
    layers = [
        (np.array([m for m, _ in same], float), np.array([b[None] for _, b in same], float))
        for same in zip(*(network.layers for network in networks), strict=True)
    ]
    return _forward(layers, inputs, xp)[0]


def _forward(layers: Sequence[tuple[Any, Any]], values: Any, xp: Any) -> tuple[Any, list[Any]]:
    """Return the outputs, and each hidden layer's values and sigmoid gates."""
    hidden = []
    for matrix, biases in layers[:-1]:
        values = values @ matrix + biases
        gates = xp.tanh(values * 0.5) * 0.5 + 0.5
        values = values * gates
        hidden.append((values, gates))
    return values @ layers[-1][0] + layers[-1][1], hidden


def loss_gradient(network: Network, inputs: np.ndarray, loss: Loss, rows: np.ndarray) -> np.ndarray:
    """Return the gradient of the summed loss of some rows, with respect to the parameters."""
    layers, batch = network.layers, inputs[rows]
    outputs, hidden = _forward(layers, batch, np)
    _, slopes = loss(outputs, rows)
    gradient = Network(network.sizes, np.empty_like(network.parameters))
    ones = np.ones(len(rows), slopes.dtype)
    for index, (matrix, biases) in reversed(list(enumerate(gradient.layers))):
        values = hidden[index - 1][0] if index else batch
        np.matmul(values.T, slopes, out=matrix)
        np.matmul(ones, slopes, out=biases)
        if index:
            slopes = slopes @ layers[index][0].T
            _through_silu(slopes.ravel(), values.ravel(), hidden[index - 1][1].ravel())
    return gradient.parameters


def squared_error(targets: np.ndarray) -> Loss:
    """Make the loss of plain regression on standardised (rows, outputs) targets."""
    targets = targets.astype(np.float32)

    def loss(outputs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = outputs - targets[rows]
        return (errors**2).sum(axis=1) / 2, errors

    return loss


def train(
    start: Network,
    inputs: np.ndarray,
    loss: Loss,
    held_out: np.ndarray,
    rng: np.random.Generator,
    *,
    weights: np.ndarray | None = None,
    paces: np.ndarray | None = None,
    weight_decay: float = 0.1,
    max_steps: int = 6000,
) -> tuple[Network, float]:
    """Train by AdamW until held-out rows stop improving. Return the best network and their loss.

    Parameters
    ----------
    start : Network
        It is left unchanged, and is itself the result if training never beats it.
    inputs : ndarray of shape (rows, inputs)
    loss : callable
    held_out : ndarray of bool
        The rows that only judge the fit.
    rng : Generator
    weights : ndarray, optional
        How much each row counts.
    paces : ndarray, optional
        For each output, how fast its dependence on the inputs is learned. A slow one stays
        nearly constant unless the data insist.
    weight_decay : float
    max_steps : int
    """
    inputs = inputs.astype(np.float32)
    weights = np.ones(len(inputs)) if weights is None else weights
    judges = np.flatnonzero(held_out)

    def judge(network: Network) -> float:
        return float(np.average(loss(network(inputs[judges]), judges)[0], weights=weights[judges]))

    network = Network(start.sizes, start.parameters.copy())
    rates, decays = (Network(start.sizes, np.ones_like(start.parameters)) for _ in range(2))
    rates.layers[-1][0][:] = 1 if paces is None else paces
    for matrix, biases in decays.layers:
        matrix[:], biases[:] = weight_decay, 0
    moments = np.zeros((2, len(start.parameters)), np.float32)
    batches = _batches(np.where(held_out, 0, weights), rng)
    best, lowest = start, judge(start)
    rate, stalled, cuts = LEARNING_RATE, 0, 0
    stretch = max(STRETCH, len(inputs) // BATCH_SIZE)
    for done in range(0, max_steps, stretch):
        total = np.zeros_like(start.parameters)
        for step in range(done + 1, done + stretch + 1):
            gradient = loss_gradient(network, inputs, loss, next(batches))
            # The rate rises gently, and falls in time for the last step.
            now = min(rate, LEARNING_RATE * min(step / 30, 2.0 - 2 * done / max_steps))
            _adam(
                network.parameters,
                gradient,
                moments,
                rates.parameters,
                decays.parameters,
                now,
                step,
            )
            total += network.parameters
        mean = Network(start.sizes, total / stretch)
        value = judge(mean)
        stalled = 0 if value < lowest - 1e-3 else stalled + 1
        if value < lowest:
            best, lowest = mean, value
        if stalled == PATIENCE:
            if cuts == CUTS:
                break
            rate, stalled, cuts = rate / 3, 0, cuts + 1
    return best, lowest


def _batches(weights: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Pass through the rows again and again, taking each with a chance set by its weight."""
    chances = weights / weights.max()
    while True:
        rows = rng.permutation(np.flatnonzero(rng.random(len(chances)) < chances))
        yield from np.array_split(rows, -(-len(rows) // BATCH_SIZE))


@numba.njit(cache=True, fastmath=True)
def _through_silu(slopes: np.ndarray, values: np.ndarray, gates: np.ndarray) -> None:
    for index in range(len(slopes)):
        slopes[index] *= gates[index] + values[index] - values[index] * gates[index]


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _adam(
    parameters: np.ndarray,
    gradient: np.ndarray,
    moments: np.ndarray,
    paces: np.ndarray,
    decays: np.ndarray,
    rate: float,
    step: int,
) -> None:
    mean, square = moments[0], moments[1]
    # These shares give plain averages at first, which need no correction for starting at zero.
    fast, slow = np.float32(max(0.1, 1 / step)), np.float32(max(0.01, 1 / step))
    size, tiny = np.float32(rate), np.float32(1e-6)
    for index in range(len(parameters)):
        # The offsets keep numbers out of the subnormal range, where arithmetic crawls.
        slope = gradient[index] + tiny * tiny
        mean[index] += fast * (slope - mean[index])
        square[index] += slow * (slope * slope - square[index])
        move = paces[index] * mean[index] / (np.sqrt(square[index]) + tiny)
        parameters[index] -= size * (move + decays[index] * parameters[index])
