"""The summary object: how statistics are evaluated, labelled and joined into one vector."""

import abc
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.common import check_count
from pymc_moments.simulation.layout import element_names
from pymc_moments.simulation.marks import is_batched
from pymc_moments.summaries import loops
from pymc_moments.summaries.arrays import Batch, as_array, as_batch, in_chunks

type Values = np.ndarray | dict[str, np.ndarray]

# The most that one ready-made summary may be asked for.
MOST_STATISTICS = 1_000_000


class Summary(abc.ABC):
    """Named statistics of a whole batch of data sets. Join them with ``+`` or `combine`.

    Pass one as ``summary=`` to any likelihood. Calling it takes a batch: an array with a leading
    batch axis, or a list of data sets of different lengths. `of` takes a single data set.

    Attributes
    ----------
    names : tuple of str, or None
        The labels of the (batch, statistics) result. None where they depend on the data, as with
        your own functions; the result is then a dict of named values.

    Examples
    --------
    >>> from pymc_moments import summaries
    >>> summary = summaries.mean() + summaries.zeros()
    >>> summary.names
    ('mean', 'zeros')
    >>> summary([[0, 1, 5], [0, 0, 3]])
    array([[2., 1.],
           [1., 2.]])
    """

    is_batched = True
    names: tuple[str, ...] | None = None

    @abc.abstractmethod
    def evaluate(self, batch: Batch) -> Values:
        """Compute the statistics of an array, or of a list of arrays of different shapes."""

    @np.errstate(all="ignore")
    def __call__(self, data: Any) -> Values:
        """Summarise a batch of data sets."""
        return self.evaluate(as_batch(data))

    def of(self, data: Any) -> pd.Series:
        """Summarise a single data set.

        Examples
        --------
        >>> from pymc_moments import summaries
        >>> summaries.moments(2).of([1, 3])
        mean    2.0
        sd      1.0
        dtype: float64
        """
        values = _named(self, self(as_array(data)[np.newaxis]))
        return pd.Series(
            {
                label: value
                for name, block in values.items()
                for label, value in zip(
                    element_names(name, block.shape[1:]), block.flat, strict=True
                )
            },
            dtype=float,
        )

    def after(self, transform: Callable[[np.ndarray], Any], name: str | None = None) -> "Summary":
        """Take these statistics of transformed data.

        Parameters
        ----------
        transform : callable
            Maps a batch of data sets to another, as ``np.log1p`` and ``np.diff`` do.
        name : str, optional
            Goes before each label. The default is the function's name.

        Examples
        --------
        >>> import numpy as np
        >>> from pymc_moments import summaries
        >>> summaries.mean().after(np.diff).of([1, 2, 7]).to_dict()
        {'diff.mean': 3.0}
        """
        prefix = _function_name(transform, "transformed") if name is None else name
        return _Prefixed(self, prefix, functools.partial(_call_on_copy, transform))

    def per_column(self, columns: Sequence[str] | Mapping[str, int]) -> "Summary":
        """Take these statistics of each column of (observations, columns) data.

        Parameters
        ----------
        columns : sequence of str, or dict
            A name for each column in order, or the positions of some columns by name.

        Examples
        --------
        >>> from pymc_moments import summaries
        >>> summaries.mean().per_column(["hare", "lynx"]).of([[30, 4], [50, 6]]).to_dict()
        {'hare.mean': 40.0, 'lynx.mean': 5.0}
        """
        if isinstance(columns, str) or not isinstance(columns, Iterable):
            raise TypeError(f"columns must be a list of names or a dict, got {columns!r}.")
        width = None
        if not isinstance(columns, Mapping):
            width = len(columns)
            columns = {name: i for i, name in enumerate(_distinct(columns))}
        return _Joined(
            _Prefixed(
                self,
                str(name),
                functools.partial(_column, check_count("A column's position", i, 0), width),
            )
            for name, i in columns.items()
        )

    def __add__(self, other: Callable[..., Any]) -> "Summary":
        return combine(self, other)

    def __radd__(self, other: Callable[..., Any]) -> "Summary":
        return combine(other, self)

    def __repr__(self) -> str:
        return f"Summary({', '.join(self.names or ['labels depend on the data'])})"


class Statistic(Summary):
    """A formula from a C-ordered float64 batch to a (batch, statistics) array, with its labels.

    Data sets are (observations,) or, if `multivariate`, (observations, columns). Those with fewer
    than `min_length` observations get NaN, and the formula never sees them.
    """

    names: tuple[str, ...]

    def __init__(
        self,
        names: Iterable[str],
        formula: Callable[..., np.ndarray],
        *arguments: Any,
        min_length: int = 1,
        multivariate: bool = False,
    ) -> None:
        self.names = _distinct(names)
        self.formula = loops.by_name(formula)
        self.arguments = arguments
        self.min_length = min_length
        self.multivariate = multivariate

    def evaluate(self, batch: Batch) -> np.ndarray:
        """Compute the statistics, for all data sets of one shape at a time."""
        if isinstance(batch, np.ndarray):
            return in_chunks(self._apply, self._checked(batch))
        rows_by_shape = defaultdict(list)
        for row, data in enumerate(batch):
            rows_by_shape[data.shape].append(row)
        values = np.empty((len(batch), len(self.names)))
        for rows in rows_by_shape.values():
            values[rows] = self.evaluate(np.stack([batch[row] for row in rows]))
        return values

    def _checked(self, batch: np.ndarray) -> np.ndarray:
        if batch.ndim == 2:
            return batch[..., np.newaxis] if self.multivariate else batch
        if batch.ndim == 3 and self.multivariate:
            return batch
        if batch.ndim == 3 and batch.shape[2] == 1:
            return batch[..., 0]
        if batch.ndim < 2:
            remedy = "For a single data set, call summary.of(data)."
        elif batch.ndim == 3:
            remedy = "For data with several columns, use summary.per_column(names)."
        else:
            remedy = "Reshape the data with summary.after(transform)."
        axes = "batch, observations, columns" if self.multivariate else "batch, observations"
        raise ValueError(f"{self!r} needs an array of shape ({axes}), got {batch.shape}. {remedy}")

    def _apply(self, batch: np.ndarray) -> np.ndarray:
        if batch.shape[1] < self.min_length or len(batch) == 0:
            return np.full((len(batch), len(self.names)), np.nan)
        return self.formula(batch, *self.arguments)


def combine(*parts: Callable[..., Any], **named_parts: Callable[..., Any]) -> Summary:
    """Join ready-made statistics and your own functions into one labelled vector.

    Parameters
    ----------
    *parts : callable
        Summaries, or plain or batched functions that return a number, an array or a dict. A
        function's values are labelled by its name, or by the keys of its dict.
    **named_parts : callable
        The same. The keyword replaces a function's name, and goes before any other label.

    Returns
    -------
    Summary

    Examples
    --------
    >>> from pymc_moments import summaries
    >>> summary = summaries.combine(summaries.mean(), peak=max)
    >>> summary.of([1, 7, 4]).to_dict()
    {'mean': 4.0, 'peak': 7.0}
    """
    flat: list[Summary] = []
    for keyword, part in [*((None, part) for part in parts), *named_parts.items()]:
        if not callable(part):
            raise TypeError(f"Only summaries and functions can be combined, got {part!r}.")
        if inspect.isfunction(part) and str(part.__module__).startswith(__package__):
            raise TypeError(f"{part.__name__} makes a summary: call it, as {part.__name__}(...).")
        if not isinstance(part, Summary):
            name = _function_name(part, f"statistic_{len(flat)}")
            flat.append(_UserFunction(part, name, keyword))
        elif keyword is not None:
            flat.append(_Prefixed(part, keyword))
        else:
            flat.extend(part.parts if isinstance(part, _Joined) else [part])
    return _Joined(flat)


class _Joined(Summary):
    def __init__(self, parts: Iterable[Summary]) -> None:
        self.parts = tuple(parts)
        if not self.parts:
            raise ValueError("A summary needs at least one statistic, got none.")
        known = _distinct(name for part in self.parts for name in part.names or ())
        self.names = known if all(part.names for part in self.parts) else None
        self.is_ready_made = all(isinstance(part, Statistic) for part in self.parts)

    def evaluate(self, batch: Batch) -> Values:
        if self.names is None:
            blocks = [_named(part, part.evaluate(batch)) for part in self.parts]
            _distinct(name for block in blocks for name in block)
            return {name: value for block in blocks for name, value in block.items()}
        if self.is_ready_made and isinstance(batch, np.ndarray) and batch.ndim > 1:
            return in_chunks(self._side_by_side, batch)
        return self._side_by_side(batch)

    def _side_by_side(self, batch: Batch) -> np.ndarray:
        blocks: list[Any] = [part.evaluate(batch) for part in self.parts]
        return np.concatenate(blocks, axis=1)


class _Prefixed(Summary):
    def __init__(
        self, inner: Summary, prefix: str, transform: Callable[[np.ndarray], Any] | None = None
    ) -> None:
        self.inner = inner
        self.prefix = f"{prefix}." if prefix else ""
        self.transform = transform
        self.names = inner.names and tuple(self.prefix + name for name in inner.names)

    def evaluate(self, batch: Batch) -> Values:
        if self.transform is not None:
            if isinstance(batch, list):
                batch = as_batch([self.transform(data[np.newaxis])[0] for data in batch])
            else:
                batch = as_batch(self.transform(batch))
        values = self.inner.evaluate(batch)
        if isinstance(values, dict):
            return {self.prefix + name: value for name, value in values.items()}
        return values


class _UserFunction(Summary):
    def __init__(self, function: Callable[..., Any], name: str, keyword: str | None) -> None:
        self.function = function
        self.name = keyword or name
        self.prefix = f"{keyword}." if keyword else ""

    def evaluate(self, batch: Batch) -> Values:
        # The function gets a copy, so that it cannot change what the other parts see.
        data = [row.copy() for row in batch] if isinstance(batch, list) else batch.copy()
        if is_batched(self.function):
            values = self._blocks(self.function(data))
        else:
            values = self._stacked([self.function(row) for row in data])
        for name, block in values.items():
            if block.shape[:1] != (len(batch),):
                raise ValueError(
                    f"{name} has shape {block.shape} for a batch of {len(batch)} data sets. "
                    "A batched function must keep the leading batch axis."
                )
        return values

    def _blocks(self, result: Any) -> dict[str, np.ndarray]:
        names = getattr(self.function, "names", None)
        if names is not None and not isinstance(result, Mapping):
            result = dict(zip(names, np.transpose(result), strict=True))
        if isinstance(result, Mapping | pd.DataFrame):
            return {f"{self.prefix}{key}": np.asarray(result[key], dtype=float) for key in result}
        return {self.name: np.asarray(result, dtype=float)}

    def _stacked(self, results: list[Any]) -> dict[str, np.ndarray]:
        try:
            if results and isinstance(results[0], Mapping | pd.Series):
                keys = dict(results[0])
                return self._blocks({key: [result[key] for result in results] for key in keys})
            return self._blocks(results)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.name} must return numbers of the same shape and names for every data set. "
                f"Its first result was {results[0]!r}, and joining it to the rest gave {error!r}."
            ) from error


def _named(summary: Summary, values: Values) -> dict[str, np.ndarray]:
    if isinstance(values, dict):
        return values
    return dict(zip(summary.names or (), values.T, strict=True))


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"The labels {repeated} occur more than once. Drop the repeats, or tell them apart "
            "with a keyword: combine(first, other=second)."
        )
    return tuple(counts)


def _function_name(function: Callable[..., Any], default: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else default


def _call_on_copy(transform: Callable[[np.ndarray], Any], batch: np.ndarray) -> Any:
    # As floats, because differences and squares of small or unsigned integers wrap around.
    result = transform(batch.astype(float))
    if np.isscalar(result) or len(result) != len(batch):
        raise ValueError(
            f"The transform turned a batch of shape {batch.shape} into shape {np.shape(result)}. "
            "It must keep the leading batch axis."
        )
    return result


def _column(position: int, width: int | None, batch: np.ndarray) -> np.ndarray:
    if batch.ndim > 1 and batch.shape[1] == 0:
        return np.empty((len(batch), 0))
    if batch.ndim != 3 or position >= batch.shape[2] or width not in (None, batch.shape[2]):
        raise ValueError(
            f"per_column needs data sets of shape (observations, "
            f"{width or f'at least {position + 1}'}), got {batch.shape[1:]}."
        )
    return batch[:, :, position]
