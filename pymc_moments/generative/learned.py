"""The method of learned moments: `fit_generator`."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pymc_moments.common import RandomSeed, check_choice, check_count, warn
from pymc_moments.generative import generator_networks as networks
from pymc_moments.generative.generator import FittedGenerator, Generator
from pymc_moments.generative.generator_coding import Limits, Squash, encode
from pymc_moments.generative.generator_data import read_rows
from pymc_moments.generative.generator_networks import Params, count_parameters
from pymc_moments.generative.learned_moments import Network, mean_moments
from pymc_moments.generative.learned_training import (
    FEW_PARAMETERS,
    Settings,
    as_floats,
    strides,
    train,
)

# The default steps and learning rate.
_FOR_MANY_PARAMETERS = 5000, 4e-3
_FOR_FEW_PARAMETERS = 1000, 3e-2
_N_TRIAL_ROWS = 256


def fit_generator(
    data: Any,
    *,
    moments: str = "learned",
    generator: Generator | None = None,
    start: Params | None = None,
    noise_dim: int | None = None,
    network: Network | None = None,
    network_start: Params | None = None,
    steps: int | None = None,
    batch_size: int = 256,
    learning_rate: float | None = None,
    penalty: float = 0.1,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> FittedGenerator:
    """Fit a generator by the method of learned moments (Ravuri and others, 2018).

    The moments of an observation x are Φ(x) = [∇f(x), x, the hidden activations of f], where f is
    a scalar network and the gradient is with respect to its parameters. The generator g minimises
    a weighted ‖mean Φ(data) − mean Φ(g(noise))‖². Now and then f is retrained to tell the data
    from generated rows, so that its moments come to describe where they still differ.

    Parameters
    ----------
    data : array_like, Series or DataFrame
        Independent observations along axis 0: numbers, a table in any units, or small images.
    moments : {"learned", "random"}
        ``"random"`` leaves the moment network untrained.
    generator : callable, optional
        Your own network or differentiable simulator, in JAX. ``generator(params, noise)`` maps
        (rows, noise_dim) standard normal draws to as many observations, in the data's units. The
        default is a small perceptron that keeps to each column's range and grid.
    start : dict or other nest of arrays
        The starting parameters of `generator`.
    noise_dim : int, optional
        The number of normal draws for each observation. The default is the size of an observation
        for your own generator, and 8 to 16 otherwise.
    network : callable, optional
        Your own moment network, in JAX, with smooth activations. ``network(params, x)`` maps a
        batch of standardised observations to a score for each, or to a tuple of the scores and
        any hidden activations. It must treat each row apart from the others.
    network_start : nest of arrays
        The starting parameters of `network`.
    steps : int, optional
        Generator steps, rounded up to a multiple of 20. The default is 5,000, or 1,000 for a
        generator of at most 30 parameters.
    batch_size : int
        Generated rows in each step.
    learning_rate : float, optional
        The generator's peak rate in Adam. The default is 0.004. With at most 30 parameters it is
        0.03, and measured by how far a step moves the standardised output.
    penalty : float
        How strongly the classifier holds ‖∇f‖² at its starting value.
    random_seed : int, Generator or SeedSequence, optional
    progressbar : bool

    Returns
    -------
    FittedGenerator
        It has ``sample(n, random_seed=)``, ``params``, ``history`` and ``save(path)``.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> data = np.random.default_rng(0).normal(5, 1, size=1000)
    >>> fit = pmm.fit_generator(
    ...     data,
    ...     generator=lambda params, noise: params["mu"] + noise[:, 0],
    ...     start={"mu": 3.0},
    ...     steps=400,
    ...     random_seed=1,
    ...     progressbar=False,
    ... )
    >>> round(fit.params["mu"])
    5
    """
    check_choice("moments", moments, ["learned", "random"])
    _check_pair("generator", generator, "start", start)
    _check_pair("network", network, "network_start", network_start)
    rows, form = read_rows(data)
    rng = np.random.default_rng(random_seed)
    n_values = rows[0].size
    has_few = generator is not None and count_parameters(start) <= FEW_PARAMETERS
    usual_steps, usual_rate = _FOR_FEW_PARAMETERS if has_few else _FOR_MANY_PARAMETERS
    usual_noise = networks.default_noise_dim(n_values) if generator is None else n_values
    settings = Settings(
        is_learned=moments == "learned",
        steps=check_count("steps", usual_steps if steps is None else steps),
        batch_size=check_count("batch_size", batch_size, 2),
        noise_dim=check_count("noise_dim", usual_noise if noise_dim is None else noise_dim),
        learning_rate=usual_rate if learning_rate is None else learning_rate,
        penalty=penalty,
    )
    if not (isinstance(rate := settings.learning_rate, numbers.Real) and 0 < rate < np.inf):
        raise ValueError(f"learning_rate must be a positive number, got {rate!r}.")
    if not (isinstance(penalty, numbers.Real) and 0 <= penalty < np.inf):
        raise ValueError(f"penalty must be a finite number of 0 or more, got {penalty!r}.")

    draw: _DefaultDraw | _OwnDraw
    context: Limits | Squash
    if generator is None:
        coding, coded = encode(rows)
        draw, context = _DefaultDraw(form.shape), coding.limits
        params = networks.start_perceptron(rng, settings.noise_dim, n_values)
    else:
        draw, context = _OwnDraw(_fresh(generator), form.shape), Squash.of(rows)
        coded, params = context.apply(rows), _checked_params("start", start)
        noise = rng.standard_normal((_N_TRIAL_ROWS, settings.noise_dim))
        _check_generator(draw, *as_floats((params, noise, context)))
    coded = coded.reshape(rows.shape)
    if network is None:
        network = networks.waves
        network_start = networks.start_waves(rng, coded, count_parameters(params))
    else:
        network = _fresh(network)
    network_params = _checked_params("network_start", network_start)
    n_moments = _count_moments(network, network_params, as_floats(coded[:7]))
    if n_moments < count_parameters(params):
        warn(
            f"The network gives {n_moments} moments, too few to identify the generator's "
            f"{count_parameters(params)} parameters. Use a larger network or a smaller generator."
        )

    params, history = train(
        coded, draw, context, params, network, network_params, settings, rng, progressbar
    )
    if has_few:
        _warn_of_misfit(history, len(rows))
    source = coding if generator is None else generator
    return FittedGenerator(params, history, n_moments, settings.noise_dim, form, source)


# Equal instances share compiled code, so a second fit of the same kind compiles nothing.
@dataclass(frozen=True)
class _DefaultDraw:
    shape: tuple[int, ...]

    def __call__(self, params: Params, noise: jax.Array, limits: Limits) -> jax.Array:
        return limits.impose(networks.perceptron(params, noise)).reshape(len(noise), *self.shape)


@dataclass(frozen=True)
class _OwnDraw:
    generator: Generator
    shape: tuple[int, ...]

    def __call__(self, params: Params, noise: jax.Array, squash: Squash) -> jax.Array:
        rows, expected = jnp.asarray(self.generator(params, noise)), (len(noise), *self.shape)
        if rows.squeeze().shape != np.empty(expected).squeeze().shape:
            raise ValueError(
                f"generator(params, noise) turned noise of shape {noise.shape} into shape "
                f"{rows.shape}. It must return one observation for each row: shape {expected}."
            )
        return squash.apply(rows.reshape(expected))


def _fresh(function: Any) -> Any:
    """Make JAX trace a user's function again, since its globals may have changed.

    Whoever has applied `jax.jit` has accepted frozen globals, and gets the compiled code reused.
    """
    return function if isinstance(function, jax.stages.Wrapped) else functools.partial(function)


def _check_pair(name: str, function: Any, start_name: str, start: Any) -> None:
    if (function is None) != (start is None):
        raise ValueError(f"{name} and {start_name} go together: give both, or neither.")
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function of (params, a batch), got {function!r}.")


def _checked_params(name: str, params: Params) -> Params:
    leaves = jax.tree.leaves(params)
    if not leaves or not all(
        np.asarray(leaf).dtype.kind in "iuf" and np.isfinite(leaf).all() for leaf in leaves
    ):
        raise ValueError(f"{name} must hold finite numbers, and only those, got {params!r:.200}.")
    return as_floats(params)


def _check_generator(draw: _OwnDraw, params: Params, noise: Any, squash: Squash) -> None:
    if np.any(np.spacing(np.abs(squash.center)) > 0.01 * squash.scale):
        raise ValueError(
            "The data vary too little beside their size for JAX's single precision. Subtract a "
            "typical value from them, or call jax.config.update('jax_enable_x64', True)."
        )
    try:
        rows = np.asarray(jax.jit(draw)(params, noise, squash))
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot trace the generator. Write it with jax.numpy, and with jax.numpy.where in "
            "place of if statements on the parameters or the noise."
        ) from error
    if not np.isfinite(rows).all():
        raise ValueError("The generator gives NaN or infinite values at start. Start elsewhere.")
    if count_parameters(params) <= FEW_PARAMETERS:
        lengths = np.asarray(strides(draw, params, noise, squash))
        names = [
            jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(params)
            for index in np.ndindex(leaf.shape)
        ]
        if stuck := [
            f"params{n}" for n, x in zip(names, lengths, strict=True) if not 0 < x < np.inf
        ]:
            raise ValueError(
                f"At start, the generator's derivative is zero or not finite for {', '.join(stuck)}"
                ". Start elsewhere. If the output jumps, as counts do, use pmm.smm or pmm.ABC."
            )


def _count_moments(network: Network, params: Params, x: np.ndarray) -> int:
    result = jax.eval_shape(network, params, x)
    scores, hidden = result if isinstance(result, tuple) and len(result) == 2 else (result, [])
    is_per_row = all(leaf.shape[:1] == (len(x),) for leaf in jax.tree.leaves(hidden))
    if getattr(scores, "shape", None) not in [(len(x),), (len(x), 1)] or not is_per_row:
        raise ValueError(
            f"For a batch of shape {x.shape}, network(params, x) must return {len(x)} scores, or a "
            f"tuple (scores, hidden) whose arrays all have {len(x)} rows. It returned {result}."
        )
    blocks = jax.eval_shape(functools.partial(mean_moments, network), params, x)
    return sum(block.size for block in blocks)


def _warn_of_misfit(history: pd.DataFrame, n_rows: int) -> None:
    # Sampling error alone leaves a loss near 1 / n_rows.
    loss = history["loss"].iloc[len(history) // 2 :].mean()
    if loss > 0.005 + 10 / n_rows:
        warn(
            f"The fitted generator misses the data's moments by {loss**0.5:.2g} standard "
            f"deviations, where sampling error explains about {n_rows**-0.5:.2g}. Start nearer the "
            "data or raise steps. If the gap stays, the generator cannot produce such data."
        )
