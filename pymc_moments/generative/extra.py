"""What becomes of the public names that need the extra ``jax``, where it is not installed."""

from collections.abc import Callable
from typing import Any, NoReturn


class _StandIn:
    """Wait to be used before refusing, so that `help` and ``import *`` still work."""

    def __init__(self, name: str) -> None:
        self.__doc__ = (
            f"pymc_moments.{name} needs JAX and Optax. Install them by running "
            'pip install ".[jax]" in the folder that holds the source of pymc_moments.'
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(self.__doc__)

    load = __call__  # of FittedGenerator


def allow_missing_extra(load: Callable[[str], Any]) -> Callable[[str], Any]:
    """Make a loader of names give a stand-in for any whose module lacks JAX or Optax."""

    def load_or_stand_in(name: str) -> Any:
        try:
            return load(name)
        except ModuleNotFoundError as error:
            if error.name not in ("jax", "optax"):
                raise
            return _StandIn(name)

    return load_or_stand_in
