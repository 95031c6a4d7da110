"""A fitted generator: sampling, saving and loading."""

import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from pymc_moments.common import RandomSeed, check_count
from pymc_moments.generative.generator_coding import Coding
from pymc_moments.generative.generator_data import Form
from pymc_moments.generative.generator_networks import Params, count_parameters, perceptron
from pymc_moments.generative.learned_training import as_floats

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
    >>> import pymc_moments as pmm
    >>> fit = pmm.fit_generator(data)  # doctest: +SKIP
    >>> fit.sample(100, random_seed=1)  # doctest: +SKIP
    >>> fit.save("generator.npz")  # doctest: +SKIP
    """

    params: Params
    history: pd.DataFrame
    n_moments: int
    noise_dim: int
    form: Form
    source: Coding | Generator  # how to decode the default network, or the user's function

    def sample(self, n: int, random_seed: RandomSeed = None) -> Any:
        """Draw n new observations, as an array, Series or DataFrame like the data."""
        rng = np.random.default_rng(random_seed)
        noise = rng.standard_normal((check_count("n", n), self.noise_dim))
        chunks = np.split(noise, range(_ROWS_AT_ONCE, len(noise), _ROWS_AT_ONCE))
        rows = np.concatenate([self._generate(chunk) for chunk in chunks])
        return self.form.restore(rows, cast=isinstance(self.source, Coding))

    def _generate(self, noise: np.ndarray) -> np.ndarray:
        if isinstance(self.source, Coding):  # in NumPy, so that it is safe in forked workers
            return self.source.decode(perceptron(self.params, noise))
        return np.asarray(self.source(*jax.device_put(as_floats((self.params, noise)))), float)

    def save(self, path: str | os.PathLike) -> None:
        """Write a NumPy ``.npz`` archive, which holds no code, for `load_generator`."""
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

    def __repr__(self) -> str:
        return (
            f"FittedGenerator of rows of shape {self.form.shape}: {count_parameters(self.params)} "
            f"parameters fitted to {self.n_moments} moments in {self.history.index[-1]} steps"
        )


def load_generator(path: str | os.PathLike, generator: Generator | None = None) -> FittedGenerator:
    """Read a generator written by `FittedGenerator.save`. No code in the file is ever run.

    Parameters
    ----------
    path : str or path
        The file.
    generator : callable, optional
        Your own generator function, if it was fitted with one. The file holds only its parameters.

    Returns
    -------
    FittedGenerator

    Examples
    --------
    >>> import pymc_moments as pmm
    >>> pmm.load_generator("generator.npz").sample(100)  # doctest: +SKIP
    """
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].item())
            if (header["format"], header["version"]) != (FORMAT, VERSION):
                raise ValueError(f"it is version {header['version']} of {header['format']}")
            params = _unpack(header["params"], archive)
            form = Form(**header["form"])
            counts = header["n_moments"], header["noise_dim"]
            history = pd.DataFrame(archive["history"], columns=["step", "loss", "accuracy"])
            coding = None
            if "coding.codes" in archive:
                coding = Coding(*(archive[f"coding.{name}"] for name in Coding._fields))
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a generator in version {VERSION} of the saved format: {error}. Give a "
            "file written by FittedGenerator.save, or upgrade pymc_moments if the file is newer."
        ) from error
    source = coding or generator
    if source is None:
        raise ValueError(
            f"{path} holds the parameters of your own generator, but not its code. Pass the "
            "function: load_generator(path, generator=...)."
        )
    if coding and generator:
        raise ValueError(f"{path} holds the default network, so leave out generator.")
    labels = [tuple(label) if isinstance(label, list) else label for label in form.labels]
    form = form._replace(shape=tuple(form.shape), labels=labels)
    history = history.astype({"step": int}).set_index("step")
    return FittedGenerator(params, history, *counts, form, source)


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
