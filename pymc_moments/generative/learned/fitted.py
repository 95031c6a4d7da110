"""A fitted generator: sampling, saving and loading."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import jax
import numpy as np
import pandas as pd

from pymc_moments.common import RandomSeed, check_count, check_fits
from pymc_moments.generative.learned.coding import Coding
from pymc_moments.generative.learned.networks import perceptron
from pymc_moments.generative.learned.params import Params, as_floats, count_parameters
from pymc_moments.generative.learned.rows import COPIES, Form

FORMAT, VERSION = "pymc_moments.generator", 1
_ROWS_AT_ONCE = 2**14

type Generator = Callable[[Params, Any], Any]


@dataclass(frozen=True, repr=False, eq=False)
class FittedGenerator:
    """What `fit_generator` returns: a source of new data like those that it was fitted to.

    Attributes
    ----------
    params : nest of arrays
        The fitted parameters. With your own generator they are laid out like ``start``.
    history : pandas.DataFrame
        For each round of training, the moment ``loss`` and the classifier's ``accuracy``, which
        is NaN while the classifier is untrained.
    n_moments : int
        How many moments were matched.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> counts = np.random.default_rng(0).poisson(3, size=(500, 2))
    >>> fit = pmm.fit_generator(counts, n_steps=20, random_seed=1, progressbar=False)
    >>> new = fit.sample(100, random_seed=2)
    >>> new.shape, new.dtype
    ((100, 2), dtype('int64'))
    """

    params: Params
    history: pd.DataFrame
    n_moments: int
    noise_dim: int
    form: Form
    source: Coding | Generator  # how to decode the default network, or the user's function

    def sample(self, n: int, *, random_seed: RandomSeed = None) -> Any:
        """Draw n new observations, as an array, Series or DataFrame like the data."""
        n = check_count("n", n)
        check_fits(COPIES * n * prod(self.form.shape), f"Drawing n={n:,}", "Draw it in parts.")
        rng = np.random.default_rng(random_seed)
        sizes = (min(_ROWS_AT_ONCE, n - done) for done in range(0, n, _ROWS_AT_ONCE))
        noises = (rng.standard_normal((size, self.noise_dim)) for size in sizes)
        rows = np.concatenate([self._generate(noise) for noise in noises])
        return self.form.restore(rows, cast=isinstance(self.source, Coding))

    def _generate(self, noise: np.ndarray) -> np.ndarray:
        if isinstance(self.source, Coding):  # in NumPy, so that it is safe in forked workers
            return self.source.decode(perceptron(self.params, noise))
        return np.asarray(self.source(*jax.device_put(as_floats((self.params, noise)))), float)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy ``.npz`` archive, which holds no code, for `load`."""
        arrays = {"history": self.history.reset_index().to_numpy(dtype=float)}
        if isinstance(self.source, Coding):
            arrays |= {f"coding.{name}": value for name, value in self.source._asdict().items()}
        header = {
            "format": FORMAT,
            "version": VERSION,
            "params": _pack(self.params, arrays),
            "n_moments": self.n_moments,
            "noise_dim": self.noise_dim,
            "form": self.form._asdict(),
        }
        text = json.dumps(header, default=str)
        with open(path, "wb") as file:  # given a name, NumPy would append a suffix
            np.savez(file, header=text, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, generator: Generator | None = None
    ) -> "FittedGenerator":
        """Read a file that `save` wrote. It holds no code, so pass your own `generator` again."""
        try:
            fields = _read(path)
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a generator in version {VERSION} of the saved format: {error}. "
                "Give a file written by FittedGenerator.save, or upgrade pymc_moments if the file "
                "is newer."
            ) from error
        if "source" not in fields and generator is None:
            raise ValueError(
                f"{path} holds the parameters of your own generator, but not its code. Pass the "
                "function: FittedGenerator.load(path, generator=...)."
            )
        if "source" in fields and generator is not None:
            raise ValueError(f"{path} holds the default network, so leave out generator.")
        fields.setdefault("source", generator)
        return cls(**fields)

    def __repr__(self) -> str:
        return (
            f"FittedGenerator of rows of shape {self.form.shape}: {count_parameters(self.params)} "
            f"parameters fitted to {self.n_moments} moments in {self.history.index[-1]} steps"
        )


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the fields of a saved generator. Only the default network has its ``source`` there."""
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        header = json.loads(archive["header"].item())
        if (header["format"], header["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is version {header['version']} of {header['format']}")
        form = Form(**header["form"])
        labels = [tuple(label) if isinstance(label, list) else label for label in form.labels]
        history = pd.DataFrame(archive["history"], columns=["step", "loss", "accuracy"])
        fields = {
            "params": _unpack(header["params"], archive),
            "history": history.astype({"step": int}).set_index("step"),
            "n_moments": header["n_moments"],
            "noise_dim": header["noise_dim"],
            "form": form._replace(shape=tuple(form.shape), labels=labels),
        }
        if "coding.codes" in archive:
            fields["source"] = Coding(*(archive[f"coding.{name}"] for name in Coding._fields))
    return fields


def _pack(params: Params, arrays: dict[str, np.ndarray]) -> Any:
    """Describe a nest for JSON, and move its leaves into `arrays`."""
    if type(params) is dict and all(isinstance(key, str) for key in params):
        return {"dict": {key: _pack(value, arrays) for key, value in params.items()}}
    if type(params) in (list, tuple):
        return {type(params).__name__: [_pack(value, arrays) for value in params]}
    if not isinstance(params, np.ndarray | np.generic):
        raise TypeError(
            "Only arrays nested in lists, tuples and dicts with str keys can be saved, got "
            f"{type(params).__name__}. Give start in that form."
        )
    arrays[name := f"params.{len(arrays)}"] = np.asarray(params)
    return name


def _unpack(nest: Any, archive: Any) -> Params:
    match nest:
        case {"dict": dict(items)}:
            return {key: _unpack(value, archive) for key, value in items.items()}
        case {"list": items}:
            return [_unpack(value, archive) for value in items]
        case {"tuple": items}:
            return tuple(_unpack(value, archive) for value in items)
    return archive[nest][()]
