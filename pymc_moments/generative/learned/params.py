"""The parameters of generators and moment networks: arrays, nested in any way."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Params = Any  # arrays, nested in dicts, lists or tuples

FEW_PARAMETERS = 30


def count_parameters(params: Params) -> int:
    """Count the numbers in a nest of arrays."""
    return sum(np.size(leaf) for leaf in jax.tree.leaves(params))


def are_few(params: Params) -> bool:
    """Tell a simulator's parameters, each in units of its own, from a neural network's weights."""
    return count_parameters(params) <= FEW_PARAMETERS


def as_floats(tree: Any) -> Any:
    """Cast a nest of arrays to JAX's float type: single precision, unless the user chose double."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype=jnp.result_type(float)), tree)
