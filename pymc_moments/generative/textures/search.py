"""The search behind every synthesis: move noise until its statistics reach a goal."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.optimize import line_search

from pymc_moments.common import (
    RandomSeed,
    check_choice,
    check_count,
    check_positive,
    progress_bar,
    warn,
)
from pymc_moments.generative.arrays import Array
from pymc_moments.generative.textures.formulas import Families

MEMORY = 20  # iterations that L-BFGS remembers, each by two arrays like the noise
_LBFGS = optax.scale_by_lbfgs(MEMORY)
_fresh_memory = jax.jit(_LBFGS.init)
_next_direction = jax.jit(_LBFGS.update, donate_argnums=1)


@dataclass(frozen=True, repr=False, eq=False)
class Synthesis:
    """Noise shaped to match the statistics of a target.

    Attributes
    ----------
    signal : ndarray
        The new signal, in the target's units.
    loss : ndarray
        The weighted sum of the squared errors, at the start and after each iteration.
    errors : pandas.Series
        The final error of each family: the root mean square of its scaled gaps to the target.
    converged : bool
        Whether every family with a positive weight came within the tolerance.

    Examples
    --------
    >>> import pymc_moments as pmm
    >>> def cube(x):
    ...     return (x**3).mean()
    >>> result = pmm.synthesize([1, 2, 9], cube, random_seed=0, progressbar=False)
    >>> result.converged, result.signal.shape
    (True, (3,))
    """

    signal: np.ndarray
    loss: np.ndarray
    errors: pd.Series
    converged: bool

    @property
    def snr(self) -> pd.Series:
        """The signal-to-error ratio of each family, in decibels."""
        with np.errstate(divide="ignore"):
            return (-20 * np.log10(self.errors)).rename("snr")

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        table = pd.concat([self.errors, self.snr], axis=1).to_string(float_format="{:.3g}".format)
        return (
            f"Synthesis of shape {self.signal.shape}, {outcome} after {len(self.loss) - 1} "
            f"iterations\n{table}"
        )


class Goal(NamedTuple):
    """For each family: the target's values, the scales of its gaps, and its weight."""

    values: Families
    scales: Families
    weights: dict[str, float]


class Point(NamedTuple):
    """Noise, and how well the signal made from it matches the goal."""

    noise: np.ndarray
    loss: float
    gradient: np.ndarray
    errors: dict[str, float]


type Objective = Callable[[np.ndarray], Point]


def resolve_weights(
    defaults: Mapping[str, float], weights: Mapping[str, float] | None
) -> dict[str, float]:
    """Multiply each family's default weight by the user's."""
    if not isinstance(weights, Mapping | pd.Series | None):
        raise TypeError(
            f"weights must be a dict with keys among {list(defaults)}, got {weights!r}."
        )
    resolved = {name: float(weight) for name, weight in defaults.items()}
    for name, weight in ({} if weights is None else weights).items():
        check_choice("family", name, defaults)
        resolved[name] *= check_positive(f"weights[{name!r}]", weight, or_zero=True)
    if not any(resolved.values()):
        raise ValueError("Every weight is 0, so nothing is left to match. Give a positive weight.")
    return resolved


def noise_stream(random_seed: RandomSeed) -> np.random.Generator:
    """Derive a stream of its own, or a target simulated from the same seed would be copied."""
    return np.random.default_rng(np.random.default_rng(random_seed).integers(2**63))


def compile_loss(measure: Callable[[Array, Any], Families]) -> Callable[[Goal, Any], Objective]:
    """Turn ``measure(noise, context)`` into a maker of objectives that share their compilation."""

    def loss(noise: Array, goal: Goal, context: Any) -> tuple[Array, Families]:
        found = measure(noise, context)
        squares = {
            name: jnp.mean(((found[name] - values) / goal.scales[name]) ** 2)
            for name, values in goal.values.items()
        }
        return sum(goal.weights[name] * squares[name] for name in squares), squares

    evaluate = jax.jit(jax.value_and_grad(loss, has_aux=True))

    def bind(goal: Goal, context: Any) -> Objective:
        arguments = jax.device_put((goal, context))

        def objective(noise: np.ndarray) -> Point:
            (value, squares), gradient = jax.device_get(evaluate(noise, *arguments))
            errors = {name: float(squares[name]) ** 0.5 for name in goal.values}
            is_finite = np.isfinite(value) and np.isfinite(gradient).all()
            return Point(noise, float(value) if is_finite else np.inf, gradient, errors)

        return objective

    return bind


def match(
    objective: Objective,
    noise: np.ndarray,
    weights: Mapping[str, float],
    *,
    tolerance: float,
    max_iter: int,
    progressbar: bool,
) -> Synthesis:
    """Move the noise until every weighted family is within the tolerance, and return it."""
    max_iter = check_count("max_iter", max_iter)
    check_positive("tolerance", tolerance, or_zero=True)
    wanted = [name for name, weight in weights.items() if weight > 0]
    losses: list[float] = []
    with progress_bar(progressbar) as progress:
        task = progress.add_task("Shaping noise", total=max_iter, status="compiling")
        for n_iter, point in enumerate(descend(objective, noise)):
            losses.append(point.loss)
            worst = max(wanted, key=point.errors.__getitem__)
            error = point.errors[worst]
            progress.update(task, completed=n_iter, status=f"{n_iter}: {worst} off by {error:.2g}")
            if error <= tolerance or n_iter == max_iter:
                break
        progress.update(task, completed=max_iter)
    if error > tolerance:
        remedy = (
            "Raise max_iter, or that family's weight."
            if n_iter == max_iter
            else "No step lowers the loss further: the output may be too small to match so many "
            "statistics, or they may not be smooth."
        )
        warn(
            f"After {n_iter} iterations the error of {worst!r} is {error:.2g}, above the tolerance "
            f"of {tolerance:g}. {remedy}"
        )
    errors = pd.Series(point.errors, name="error")
    return Synthesis(point.noise, np.array(losses), errors, bool(error <= tolerance))


def descend(objective: Objective, noise: np.ndarray) -> Iterator[Point]:
    """Yield the start and each L-BFGS step, until not even a fresh memory finds a lower loss.

    Optax gives the directions and SciPy the step lengths. Optax's own line search would compile
    the loss twice, and SciPy's L-BFGS-B spends longer on a step than an image's gradient takes.
    """
    point = objective(noise)
    if point.loss == np.inf:
        raise ValueError(
            "The loss or its gradient is NaN or infinite at the starting noise. Look for a root, "
            "logarithm or division at zero in the statistics, in either branch of a jnp.where too."
        )
    if point.loss > 0 and not point.gradient.any():
        raise ValueError(
            "The statistics have no gradient with respect to the signal. Replace counts and "
            "thresholds with smooth versions, such as jax.nn.sigmoid."
        )
    yield point
    while True:
        state, restart = _fresh_memory(point.noise), point
        while True:
            direction, state = _next_direction(point.gradient, state, point.noise)
            better = _search_line(objective, point, -np.asarray(direction))
            if better is None:
                break
            yield (point := better)
        if point is restart:
            return


def _search_line(objective: Objective, start: Point, direction: np.ndarray) -> Point | None:
    """Return a lower point along the direction, or None if there is none."""
    tried = {0.0: start}

    def at(length: np.ndarray) -> Point:
        key = length.item()
        if key not in tried:
            tried[key] = objective(start.noise + key * direction)
        return tried[key]

    def slope(length: np.ndarray) -> np.ndarray:
        return np.atleast_1d(np.vdot(at(length).gradient, direction))

    with warnings.catch_warnings():
        # A search that misses the Wolfe conditions has usually still found a lower point.
        warnings.simplefilter("ignore", RuntimeWarning)
        line_search(lambda length: at(length).loss, slope, np.zeros(1), np.ones(1), maxiter=30)
    best = min(tried.values(), key=lambda point: point.loss)
    return None if best is start else best
