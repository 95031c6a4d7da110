"""The moments of a network, their weights, and the two losses of the method of learned moments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pymc_moments.generative.learned.params import Params

type Network = Callable[[Params, jax.Array], Any]
type Moments = list[jax.Array]

MOST_WHITENED = 256  # rows of a gradient matrix; whitening more costs more than it saves
PENALTY = 0.1  # λ, which holds ‖∇f‖² near its starting value
N_PENALIZED = 8  # examples in each classifier step


def scores_and_hidden(network: Network, params: Params, x: jax.Array) -> tuple[jax.Array, Moments]:
    """Call a network that returns scores, or scores and hidden activations."""
    result = network(params, x)
    scores, hidden = result if isinstance(result, tuple) else (result, [])
    return scores.reshape(len(x)), jax.tree.leaves(hidden)


def mean_moments(network: Network, params: Params, x: jax.Array) -> Moments:
    """Average [∇f(x), x, the hidden activations] over the rows of x.

    The mean of the gradients is the gradient of the mean, so no (rows, moments) matrix is formed.
    """

    def mean_score(params: Params) -> tuple[jax.Array, Moments]:
        scores, hidden = scores_and_hidden(network, params, x)
        return scores.mean(), hidden

    gradient, hidden = jax.grad(mean_score, has_aux=True)(params)
    return [*jax.tree.leaves(gradient), *(values.mean(0).ravel() for values in [x, *hidden])]


def block_weight(group_means: jax.Array, group_size: int) -> jax.Array:
    """Weigh one block of moments by its spread across groups of the data.

    The result is a number that gives the block's moments unit variance on average. For a matrix
    it is a matrix, which also half-whitens the rows: they follow a layer's correlated inputs.
    """
    deviations = group_means - group_means.mean(0)
    squares = jnp.mean(deviations**2)
    varies = squares > 1e-10 * jnp.mean(group_means**2)  # beyond rounding
    squares = jnp.where(varies, squares, 1)
    weight = jnp.where(varies, 1 / (squares * group_size), 0)
    if deviations.ndim != 3 or deviations.shape[1] > MOST_WHITENED:
        return weight
    n_groups, n_rows, n_columns = deviations.shape
    rows = jnp.einsum("gij,gkj->ik", deviations, deviations) / (squares * n_groups * n_columns)
    return weight * jnp.linalg.inv(rows + jnp.eye(n_rows))


def moment_loss(first: Moments, second: Moments, target: Moments, weights: Moments) -> jax.Array:
    """Estimate the weighted mean squared gap to the target, from two independent batches.

    The square of one batch's gap would also penalise the generator's variance, and so shrink it.
    """
    blocks = zip(first, second, target, weights, strict=True)
    terms = jnp.stack([jnp.vdot(jnp.dot(w, a - t), b - t) for a, b, t, w in blocks])
    return terms.sum() / sum(block.size for block in target)


def gradient_size(network: Network, params: Params, x: jax.Array) -> jax.Array:
    """Average ‖∇f(x)‖² over the rows of x."""
    gradient = jax.grad(lambda params, row: scores_and_hidden(network, params, row[None])[0][0])
    leaves = jax.tree.leaves(jax.vmap(gradient, (None, 0))(params, x))
    return jnp.stack([jnp.sum(leaf**2) for leaf in leaves]).sum() / len(x)


def classifier_loss(
    network: Network, params: Params, real: jax.Array, fake: jax.Array, usual_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the logistic loss plus λ (‖∇f‖² / usual_size − 1)², and the accuracy."""
    x = jnp.concatenate([real, fake])
    signs = jnp.repeat(jnp.array([1.0, -1.0]), len(real))
    margins = signs * scores_and_hidden(network, params, x)[0]
    size = gradient_size(network, params, x[:: len(x) // N_PENALIZED])
    loss = jax.nn.softplus(-margins).mean() + PENALTY * (size / usual_size - 1) ** 2
    return loss, jnp.mean(margins > 0)
