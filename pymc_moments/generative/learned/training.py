"""Training in rounds: retrain the moment network a little, then match its moments."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.flatten_util import ravel_pytree

from pymc_moments.common import progress_bar
from pymc_moments.generative.learned.moments import (
    Network,
    block_weight,
    classifier_loss,
    gradient_size,
    mean_moments,
    moment_loss,
)
from pymc_moments.generative.learned.params import Params, are_few, as_floats
from pymc_moments.generative.tracing import compiled

GENERATOR_STEPS = 20  # in a round
GENERATOR_BATCH = 256
CLASSIFIER_STEPS = 5
CLASSIFIER_BATCH = 128
N_GROUPS, GROUP_SIZE = 16, 64  # the data rows that give a round's target and weights

GENERATOR_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-12)

# Maps parameters, (rows, noise) and fixed arrays to a batch of coded data. It must be hashable.
type Draw = Callable[[Params, jax.Array, Any], jax.Array]


class Settings(NamedTuple):
    """What the user chose, once defaults are filled in."""

    is_learned: bool
    n_steps: int
    noise_dim: int
    learning_rate: float


class _State(NamedTuple):
    params: Params
    params_adam: optax.OptState
    network_params: Params
    network_adam: optax.OptState


class _Fixed(NamedTuple):
    context: Any
    usual_gradient_size: jax.Array
    longest_strides: jax.Array | None


class _Batches(NamedTuple):
    real: np.ndarray
    classifier_noise: np.ndarray
    groups: np.ndarray
    noise: np.ndarray
    rates: np.ndarray


@functools.lru_cache
def learning_rates(peak: float, n_steps: int) -> np.ndarray:
    """Warm up, then decay along a cosine."""
    schedule = optax.warmup_cosine_decay_schedule(0, peak, n_steps // 30, n_steps, peak / 100)
    return np.asarray(jax.jit(schedule)(np.arange(n_steps)))


def strides(draw: Draw, params: Params, noise: jax.Array, context: Any) -> jax.Array:
    """Give the change in each parameter that moves a coded row by about 1."""
    flat, unravel = ravel_pytree(params)
    slopes = jax.jacfwd(lambda flat: draw(unravel(flat), noise, context))(flat)
    return jnp.sum(slopes**2 / len(noise), axis=tuple(range(slopes.ndim - 1))) ** -0.5


def steps_to_average_over(n_rows: int) -> int:
    """Count the steps after which the averaged half of the rounds has seen every row."""
    return 2 * GENERATOR_STEPS * -(-n_rows // (N_GROUPS * GROUP_SIZE))


def is_ready_to_learn(losses: list[float], n_rounds: int) -> bool:
    """Say whether the untrained moments are matched, or have had a third of the rounds.

    They spread a network's output over all the data. A classifier trained sooner rewards piling
    rows on the first clusters found, and the others then fill only by a trickle across the gaps.
    """
    return len(losses) >= n_rounds // 3 or any(loss < losses[0] / 10 for loss in losses)


def train(
    coded: np.ndarray,
    draw: Draw,
    context: Any,
    params: Params,
    network: Network,
    network_params: Params,
    settings: Settings,
    rng: np.random.Generator,
    progressbar: bool,
) -> tuple[Params, pd.DataFrame]:
    """Return the generator's parameters, and the loss and classifier accuracy of each round."""
    coded, context, params, network_params = as_floats((coded, context, params, network_params))
    has_few = are_few(params)
    longest = None
    if has_few:  # without a cap, a parameter runs away wherever its effect saturates
        noise = _normals(rng, GENERATOR_BATCH, settings.noise_dim)
        longest = compiled(strides, draw)(params, noise, context)
    some_rows = coded[rng.choice(len(coded), 64)]
    state, size = compiled(_begin, network)(params, network_params, some_rows)
    fixed = jax.device_put(_Fixed(context, size, longest))
    n_rounds = -(-settings.n_steps // GENERATOR_STEPS)
    run_round = compiled(_round, draw, network, settings.is_learned)
    losses: list[float] = []
    accuracies, path = [], []
    with progress_bar(progressbar) as progress:
        task = progress.add_task("Matching moments", total=n_rounds, status="compiling")
        for batches in _batches(coded, n_rounds, settings, rng):
            before = state.params
            is_ready = has_few or is_ready_to_learn(losses, n_rounds)
            state, (loss, accuracy) = run_round(is_ready, state, fixed, batches)
            losses.append(float(loss))
            accuracies.append(float(accuracy))
            if not np.isfinite(losses[-1]):
                _refuse_divergence(len(losses) * GENERATOR_STEPS, before if has_few else None)
            if has_few:
                path.append(jax.device_get(state.params))
            progress.update(task, advance=1, status=f"loss {losses[-1]:.2g}")
    index = pd.RangeIndex(1, n_rounds + 1, name="step") * GENERATOR_STEPS
    history = pd.DataFrame({"loss": losses, "accuracy": accuracies}, index)
    if has_few:  # averaging removes most of the simulation noise
        late = path[n_rounds // 2 :]
        return jax.tree.map(lambda *values: np.mean(values, axis=0, dtype=float), *late), history
    return jax.device_get(state.params), history


def _classifier_optimizer(has_few: bool) -> optax.GradientTransformation:
    # A few parameters need only a few smooth moments, and decay fades those that carry noise.
    # A network needs the fine ones too.
    rate, decay = (1e-2, 0.3) if has_few else (3e-3, 0.0)
    return optax.adamw(rate, b1=0.5, b2=0.99, weight_decay=decay)


def _normals(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return as_floats(rng.standard_normal(shape, dtype=np.float32))


def _batches(
    coded: np.ndarray, n_rounds: int, settings: Settings, rng: np.random.Generator
) -> Iterator[_Batches]:
    """Draw in NumPy, which is faster than JAX and keeps the data's length out of compiled code."""
    queue = np.empty(0, dtype=int)
    all_rates = learning_rates(settings.learning_rate, n_rounds * GENERATOR_STEPS)
    for rates in all_rates.reshape(n_rounds, -1):
        while len(queue) < N_GROUPS * GROUP_SIZE:  # whole epochs, so that all rows count equally
            queue = np.append(queue, rng.permutation(len(coded)))
        rows, queue = np.split(queue, [N_GROUPS * GROUP_SIZE])
        yield _Batches(
            real=coded[rng.integers(len(coded), size=(CLASSIFIER_STEPS, CLASSIFIER_BATCH))],
            classifier_noise=_normals(rng, CLASSIFIER_STEPS, CLASSIFIER_BATCH, settings.noise_dim),
            groups=coded[rng.permutation(rows).reshape(N_GROUPS, GROUP_SIZE)],
            noise=_normals(rng, GENERATOR_STEPS, GENERATOR_BATCH, settings.noise_dim),
            rates=rates,
        )


def _begin(
    network: Network, params: Params, network_params: Params, x: jax.Array
) -> tuple[_State, jax.Array]:
    adams = GENERATOR_ADAM.init(params), _classifier_optimizer(False).init(network_params)
    state = _State(params, adams[0], network_params, adams[1])
    return state, gradient_size(network, network_params, x)


def _round(
    draw: Draw,
    network: Network,
    is_learned: bool,
    is_ready: bool,
    state: _State,
    fixed: _Fixed,
    batches: _Batches,
) -> tuple[_State, tuple[jax.Array, Any]]:
    accuracy: Any = jnp.nan
    if is_learned:  # is_ready is traced, so that one compilation serves both phases
        state, accuracy = jax.lax.cond(
            is_ready,
            lambda: _train_classifier(draw, network, state, fixed, batches),
            lambda: (state, jnp.float32(jnp.nan)),
        )
    state, loss = _train_generator(draw, network, state, fixed, batches)
    is_finite = jnp.isfinite(ravel_pytree(state.params)[0]).all()
    return state, (jnp.where(is_finite, loss, jnp.nan), accuracy)


def _train_classifier(
    draw: Draw, network: Network, state: _State, fixed: _Fixed, batches: _Batches
) -> tuple[_State, jax.Array]:
    optimizer = _classifier_optimizer(has_few=fixed.longest_strides is not None)

    def step(carry: tuple, batch: tuple) -> tuple[tuple, jax.Array]:
        (network_params, adam), (real, noise) = carry, batch
        fake = draw(state.params, noise, fixed.context)
        gradient, accuracy = jax.grad(classifier_loss, argnums=1, has_aux=True)(
            network, network_params, real, fake, fixed.usual_gradient_size
        )
        updates, adam = optimizer.update(gradient, adam, network_params)
        return (optax.apply_updates(network_params, updates), adam), accuracy

    (network_params, adam), accuracies = jax.lax.scan(
        step, (state.network_params, state.network_adam), (batches.real, batches.classifier_noise)
    )
    accuracy = accuracies.mean().astype(jnp.float32)
    return state._replace(network_params=network_params, network_adam=adam), accuracy


def _train_generator(
    draw: Draw, network: Network, state: _State, fixed: _Fixed, batches: _Batches
) -> tuple[_State, jax.Array]:
    moments = functools.partial(mean_moments, network, state.network_params)
    group_means = jax.vmap(moments)(jnp.asarray(batches.groups))
    target = [block.mean(0) for block in group_means]
    weights = [block_weight(block, GROUP_SIZE) for block in group_means]

    def loss(params: Params, noise: jax.Array) -> jax.Array:
        first, second = jnp.array_split(draw(params, noise, fixed.context), 2)
        return moment_loss(moments(first), moments(second), target, weights)

    def step(carry: tuple, batch: tuple) -> tuple[tuple, jax.Array]:
        (params, adam), (noise, rate) = carry, batch
        value, gradient = jax.value_and_grad(loss)(params, noise)
        if fixed.longest_strides is None:
            units = jax.tree.map(lambda _: 1.0, params)
        else:  # named parameters have units of their own, which Adam must not see
            now = strides(draw, params, noise, fixed.context)
            units = ravel_pytree(params)[1](jnp.minimum(now, fixed.longest_strides))
        updates, adam = GENERATOR_ADAM.update(jax.tree.map(jnp.multiply, gradient, units), adam)
        params = jax.tree.map(lambda p, u, unit: p - rate * unit * u, params, updates, units)
        return (params, adam), value

    (params, adam), losses = jax.lax.scan(
        step, (state.params, state.params_adam), (batches.noise, batches.rates)
    )
    return state._replace(params=params, params_adam=adam), losses.mean()


def _refuse_divergence(step: int, params: Params | None) -> None:
    where = "" if params is None else f" after {jax.tree.map(np.ndarray.tolist, as_floats(params))}"
    raise FloatingPointError(
        f"The loss or its gradient stopped being finite by step {step}{where}. Make the generator "
        "and the network finite for all real parameters (fit the logarithm of a positive one), "
        "start nearer the data, or lower learning_rate."
    )
