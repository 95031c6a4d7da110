"""What every entry point shares: seeds, argument checks, warnings and the progress bar."""

import logging
import numbers
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

type RandomSeed = int | np.random.Generator | np.random.SeedSequence | None

# A child of PyMC's logger, so that it is shown and silenced along with PyMC's own messages.
logger = logging.getLogger("pymc.moments")

MOST_NUMBERS = 2**29


class MomentsWarning(UserWarning):
    """A result may not mean what it seems to. The message says why and what to change.

    Examples
    --------
    >>> import warnings
    >>> import pymc_moments as pmm
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pmm.MomentsWarning)
    """


def warn(message: str) -> None:
    """Give a `MomentsWarning` that points at the user's line."""
    warnings.warn(message, MomentsWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def is_auto(value: Any) -> bool:
    """Tell whether an option, which may be an array, is left to the pilot run."""
    return isinstance(value, str) and value == "auto"


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a value that is not one of the choices, and list them."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Choose from {list(choices)}.")


def check_count(name: str, value: Any, minimum: int = 1, maximum: float = np.inf) -> int:
    """Return a whole number from `minimum` to `maximum` as an int, or refuse it."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(value).is_integer() and value >= minimum):
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    if value > maximum:
        raise ValueError(f"{name}={value:,} is past the limit of {maximum:,}. Ask for fewer.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return a finite number above zero as a float, or refuse it."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < np.inf and (value or or_zero)):
        wanted = "finite and 0 or more" if or_zero else "a positive number"
        raise ValueError(f"{name} must be {wanted}, got {value!r}.")
    return float(value)


def check_fits(numbers: float, what: str, remedy: str) -> None:
    """Refuse a request whose arrays alone would take over 4 GB."""
    if numbers > MOST_NUMBERS:
        raise ValueError(
            f"{what} would hold {numbers:,.0f} numbers, and the limit is {MOST_NUMBERS:,}. {remedy}"
        )


def list_names(names: Sequence[object], chosen: np.ndarray, limit: int = 8) -> str:
    """Join the names under a mask for a message."""
    indices = np.flatnonzero(chosen)
    listed = ", ".join(str(names[index]) for index in indices[:limit])
    return listed + (f" and {len(indices) - limit} more" if len(indices) > limit else "")


def progress_bar(show: bool) -> Progress:
    """Make a rich progress display. Give each task a ``status`` field of plain text."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeElapsedColumn(),
        disable=not show,
    )
