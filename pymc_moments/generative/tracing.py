"""How JAX traces the user's functions, and when it reuses their compiled code."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import jax


def fresh(function: Callable) -> Callable:
    """Make JAX trace a user's function again, since its globals may have changed.

    Whoever has applied `jax.jit` has accepted frozen globals, and gets the compiled code reused.
    """
    return function if isinstance(function, jax.stages.Wrapped) else functools.partial(function)


@functools.lru_cache(maxsize=16)
def compiled(function: Callable, *fixed: Hashable) -> Callable:
    """Compile a function whose leading arguments are fixed.

    With `static_argnums`, JAX would keep the code of every `fresh` function, megabytes for each.
    """
    return jax.jit(functools.partial(function, *fixed))


@contextmanager
def explain_untraceable(name: str) -> Iterator[None]:
    """Say how to rewrite a function that needs its arguments' values while JAX traces it."""
    try:
        yield
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"JAX cannot differentiate {name}. Write it with jax.numpy in place of numpy and "
            "scipy, and with jnp.where in place of masks and of `if` on its arguments' values."
        ) from error
