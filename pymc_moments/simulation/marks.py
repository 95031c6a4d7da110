"""The mark that says a user function works on a whole batch at once."""

import functools
from collections.abc import Callable
from typing import Any, overload

from pymc_moments.common import check_count


@overload
def batched[**P, R](
    function: Callable[P, R], *, block_size: int | None = ...
) -> Callable[P, R]: ...
@overload
def batched[**P, R](
    *, block_size: int | None = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def batched(function: Any = None, *, block_size: int | None = None) -> Any:
    """Mark a simulator, summary or distance as working on a whole batch at once.

    Every parameter (or the data) then arrives with a leading batch axis, and the result must
    have that axis too. In a dict result, every value must have it.

    Parameters
    ----------
    function : callable
        The function to mark. It is left unchanged.
    block_size : int, optional
        The most rows that a simulator gets at once; by default up to 4,096. A block runs on one
        worker and is stored as a whole, so give a costly simulator a small one, as in
        ``@pmm.batched(block_size=20)``. Each block has its own random numbers, so the draws of a
        seed depend on this size.

    Returns
    -------
    callable
        The marked function.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> @pmm.batched
    ... def simulate(rng, mu):
    ...     return mu[:, None] + rng.standard_normal((len(mu), 25))
    >>> simulate(np.random.default_rng(0), np.zeros(3)).shape
    (3, 25)
    """
    if function is None:
        return functools.partial(batched, block_size=block_size)
    if not callable(function):
        raise TypeError(f"batched marks a function, got {function!r}. Name a size: block_size=20.")

    @functools.wraps(function, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    marked.is_batched = True  # type: ignore[attr-defined]
    if block_size is not None:
        marked.block_size = check_count("block_size", block_size)  # type: ignore[attr-defined]
    return marked


def is_batched(function: Any) -> bool:
    """Tell whether a function is marked. A callable class may set ``is_batched = True``."""
    return getattr(function, "is_batched", False)
