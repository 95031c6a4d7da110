"""The mark that says a user function works on a whole batch at once."""

import functools
from collections.abc import Callable
from typing import Any


def batched[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a simulator, summary or distance as working on a whole batch at once.

    Every parameter (or the data) then arrives with a leading batch axis, and the result must
    have that axis too. In a dict result, every value must have it.

    Parameters
    ----------
    function : callable
        The function to mark. It is left unchanged.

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

    @functools.wraps(function, updated=())
    def marked(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    marked.is_batched = True  # type: ignore[attr-defined]
    return marked


def is_batched(function: Any) -> bool:
    """Tell whether a function is marked. A callable class may set ``is_batched = True``."""
    return getattr(function, "is_batched", False)
