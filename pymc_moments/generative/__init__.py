"""Generation by moment matching. It needs the extra ``jax``, which is imported on first use."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

# Each public name, and the module of this package that defines it. A name listed here is
# `pmm.NAME` too.
_MODULES: dict[str, str] = {
    "FittedGenerator": "generator",
    "Synthesis": "matching",
    "fit_generator": "learned",
    "load_generator": "generator",
    "synthesize": "synthesis",
    "synthesize_image": "image",
    "synthesize_sound": "sound",
}

__all__ = sorted(_MODULES)


def _refusal(name: str) -> Callable[..., NoReturn]:
    """Stand in for a public name, so that `help` and ``import *`` work without the extra."""
    message = (
        f"pymc_moments.{name} needs JAX and Optax. Install them by running "
        'pip install ".[jax]" in the folder that holds the source of pymc_moments.'
    )

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(message)

    refuse.__name__, refuse.__doc__ = name, message
    return refuse


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not all(map(find_spec, ["jax", "optax"])):
        return _refusal(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
