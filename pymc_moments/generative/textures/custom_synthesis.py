"""Synthesis from the user's own differentiable statistics."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from pymc_moments.common import RandomSeed, check_count, check_fits
from pymc_moments.generative.arrays import Array, as_finite
from pymc_moments.generative.textures.formulas import Families
from pymc_moments.generative.textures.search import (
    MEMORY,
    Goal,
    Synthesis,
    compile_loss,
    match,
    noise_stream,
    resolve_weights,
)
from pymc_moments.generative.tracing import explain_untraceable, fresh

# Draws of noise that tell how far each statistic moves by chance.
N_PROBES = 16
# The search's memory and its trial points, for each value of the output.
NUMBERS_PER_VALUE = 2 * MEMORY + 16


def synthesize(
    target: ArrayLike,
    statistics: Callable[[Array], Any],
    *,
    shape: int | tuple[int, ...] | None = None,
    weights: Mapping[str, float] | None = None,
    tolerance: float = 1e-3,
    max_iter: int = 2000,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> Synthesis:
    """Shape white noise until its statistics match a target's.

    The loss is the weighted sum of the families' squared errors. A family's error is the root mean
    square of its statistics' gaps. Each gap is relative to the target's value or, where that is
    smaller, to the statistic's spread over draws of the starting noise, so units do not matter.

    Parameters
    ----------
    target : array_like
        A signal of any shape.
    statistics : callable
        Maps a signal to an array, or to a dict of arrays with one for each family. Write it with
        `jax.numpy`, so that it can be differentiated. Wrap it in `jax.jit` if later calls
        should reuse the compiled code.
    shape : int or tuple of int, optional
        Shape of the output, by default the target's. The statistics must keep their own shape, and
        should be averages, not sums.
    weights : dict of str to float, optional
        Weights of the families, by default 1. Zero frees a family.
    tolerance : float
        Stop when every family's error is this small.
    max_iter : int
        Stop with a warning after this many iterations.
    random_seed : int, Generator or SeedSequence, optional
        Seed of the starting noise, which has the target's mean and variance.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    Synthesis
        The ``signal``, the history of the ``loss`` and the ``errors`` of the families.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> def statistics(x):
    ...     return {"square": (x**2).mean(), "lag": (x[1:] * x[:-1]).mean()}
    >>> wave = np.sin(np.arange(500) / 2)
    >>> result = pmm.synthesize(wave, statistics, random_seed=0, progressbar=False)
    >>> print(f"{statistics(wave)['lag']:.2f} {statistics(result.signal)['lag']:.2f}")
    0.44 0.44
    """
    signal = as_finite("target", target)
    if signal.size < 2 or np.ptp(signal) == 0:
        raise ValueError(
            f"target of shape {signal.shape} is constant or empty, so it has no texture to match. "
            "Use a target whose values vary."
        )
    if not callable(statistics):
        raise TypeError(f"statistics must be a function of one signal, got {statistics!r}.")
    sides = signal.shape if shape is None else np.atleast_1d(shape).tolist()
    size = tuple(check_count("each side of shape", side) for side in sides)
    check_fits(
        NUMBERS_PER_VALUE * prod(size), f"A search for shape {size}", "Pass a smaller shape."
    )
    rng = noise_stream(random_seed)
    mean, std = float(signal.mean()), float(signal.std())
    families, bind = _compile(fresh(statistics))

    # The precision holds for this block and this thread only.
    with explain_untraceable("statistics"), jax.enable_x64(_takes_double(families, signal)):
        values = {name: np.asarray(v, float) for name, v in families(signal).items()}
        probes = [families(mean + std * rng.standard_normal(size)) for _ in range(N_PROBES)]
        scales = {name: _scale(name, values[name], [p[name] for p in probes]) for name in values}
        goal = Goal(values, scales, resolve_weights(dict.fromkeys(values, 1), weights))
        result = match(
            bind(goal, (mean, std)),
            rng.standard_normal(size).astype(jnp.result_type(float)),
            goal.weights,
            tolerance=tolerance,
            max_iter=max_iter,
            progressbar=progressbar,
        )
    return replace(result, signal=mean + std * result.signal.astype(float))


@lru_cache(maxsize=4)
def _compile(statistics: Callable[[Array], Any]) -> tuple[Callable, Callable]:
    """Return the statistics as a function of a signal, and the maker of their objectives."""
    # JAX sorts the keys of a plain dict.
    families = jax.jit(lambda signal: OrderedDict(_as_families(statistics(signal))))

    def measure(noise: Array, mean_and_std: tuple[float, float]) -> Families:
        mean, std = mean_and_std
        return families(mean + std * noise)

    return families, compile_loss(measure)


def _as_families(found: Any) -> Families:
    """Return named real arrays. A complex statistic counts as its two parts."""
    families = {}
    for name, part in (found if isinstance(found, Mapping) else {"statistics": found}).items():
        leaves = [jnp.ravel(leaf) for leaf in jax.tree.leaves(part)]
        if not sum(leaf.size for leaf in leaves):
            raise ValueError(f"statistics returned no numbers for {name!r}, got {part!r}.")
        flat = jnp.concatenate(leaves)
        families[str(name)] = jnp.append(flat.real, flat.imag) if jnp.iscomplexobj(flat) else flat
    if not families:
        raise ValueError("statistics returned an empty dict. Return at least one family.")
    return families


def _takes_double(families: Callable[[Array], Families], signal: np.ndarray) -> bool:
    """Tell whether JAX can trace the statistics in double precision.

    High powers of data in large or small units overflow single precision. But some operations,
    such as a convolution with a float32 kernel, refuse to mix the two.
    """
    try:
        with jax.enable_x64(True):
            jax.eval_shape(families, signal)
    except TypeError:
        return False
    return True


def _scale(name: str, value: np.ndarray, probes: list[np.ndarray]) -> np.ndarray:
    """Return the scale of each of a family's gaps, checking that the family can be matched."""
    if probes[0].shape != value.shape:
        raise ValueError(
            f"{name!r} holds {value.size} statistics for the target and {probes[0].size} for the "
            "output. Use statistics whose number does not depend on the shape, or leave shape out."
        )
    if not np.isfinite(value).all():
        raise ValueError(f"{name!r} is NaN or infinite for the target. Drop it, or guard it.")
    if not np.isfinite(probes).all():
        raise ValueError(
            f"{name!r} is NaN or infinite for Gaussian noise. It must be defined for all real "
            "values: for positive data, synthesize their logarithm."
        )
    scale = np.maximum(np.abs(value), np.std(probes, axis=0))
    return np.where(scale > 0, scale, 1)
