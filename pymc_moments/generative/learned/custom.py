"""The user's own generator and moment network: checks, and the form that training calls."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pymc_moments.generative.learned.coding import Squash
from pymc_moments.generative.learned.fitted import Generator
from pymc_moments.generative.learned.moments import Network, mean_moments
from pymc_moments.generative.learned.params import Params, are_few, as_floats
from pymc_moments.generative.learned.training import strides
from pymc_moments.generative.tracing import compiled, explain_untraceable


@dataclass(frozen=True)
class CustomDraw:
    """The user's generator, as a `training.Draw`."""

    generator: Generator
    shape: tuple[int, ...]

    def __call__(self, params: Params, noise: jax.Array, squash: Squash) -> jax.Array:
        """Generate a batch, and code it."""
        rows, expected = jnp.asarray(self.generator(params, noise)), (len(noise), *self.shape)
        if rows.squeeze().shape != np.empty(expected).squeeze().shape:
            raise ValueError(
                f"generator(params, noise) turned noise of shape {noise.shape} into shape "
                f"{rows.shape}. It must return one observation for each row: shape {expected}."
            )
        return squash.apply(rows.reshape(expected))


def check_pair(name: str, function: Any, start_name: str, start: Any) -> None:
    """Refuse a function without its starting parameters, or those without the function."""
    if (function is None) != (start is None):
        raise ValueError(f"{name} and {start_name} go together: give both, or neither.")
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function of (params, a batch), got {function!r}.")


def read_params(name: str, params: Params) -> Params:
    """Return starting parameters as arrays of floats, or refuse them."""
    leaves = jax.tree.leaves(params)
    if not leaves or not all(
        np.asarray(leaf).dtype.kind in "iuf" and np.isfinite(leaf).all() for leaf in leaves
    ):
        raise ValueError(f"{name} must hold finite numbers, and only those, got {params!r:.200}.")
    return as_floats(params)


def check_generator(draw: CustomDraw, params: Params, noise: Any, squash: Squash) -> None:
    """Refuse a generator that gradients cannot move from its start."""
    if np.any(np.spacing(np.abs(squash.center)) > 0.01 * squash.scale):
        raise ValueError(
            "The data vary too little beside their size for JAX's single precision. Subtract a "
            "typical value from them, or call jax.config.update('jax_enable_x64', True)."
        )
    with explain_untraceable("generator"):
        rows = np.asarray(compiled(draw)(params, noise, squash))
    if not np.isfinite(rows).all():
        raise ValueError("The generator gives NaN or infinite values at start. Start elsewhere.")
    if are_few(params):
        lengths = np.asarray(compiled(strides, draw)(params, noise, squash))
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


def count_moments(network: Network, params: Params, x: np.ndarray) -> int:
    """Check what a network returns for a batch, and count the moments that it gives."""
    with explain_untraceable("network"):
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
