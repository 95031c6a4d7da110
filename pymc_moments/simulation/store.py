"""A folder that keeps simulations as they finish, so that a run can resume by replay.

A sampler's requests follow from its seed and the results so far. So a resumed run simply starts
again, and the store answers each request as far as it can. The manual describes the files.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pymc_moments.common import RandomSeed
from pymc_moments.simulation.blocks import Result
from pymc_moments.simulation.fingerprint import fingerprint

type StorePath = str | os.PathLike[str]
type Arrays = dict[str, np.ndarray]

FORMAT = "pymc_moments store"
VERSION = 1
HEADER = "store.json"
FINGERPRINT = "fingerprint.json"
UNFINISHED = ".writing"
# Another processor may round parameters differently, which leaves their simulations as good.
ROUNDING = 1e-9


class DamagedFile(ValueError):
    """A file of a store cannot be read."""


class Store:
    """The folder of one run."""

    def __init__(self, path: StorePath) -> None:
        if not isinstance(path, str | os.PathLike) or path == "":
            raise TypeError(f"store must be the path of a folder, got {path!r}.")
        # A simulator may change the working directory.
        self.path = Path(path).expanduser().absolute()
        self._n_requests = 0
        self._functions: Mapping[str, Any] = {}
        self._digests: dict[str, str] = {}

    def open(
        self, model: dict[str, Any], functions: Mapping[str, Any], random_seed: RandomSeed
    ) -> np.random.Generator:
        """Start the store, or check that it is for this very run. Return the run's generator."""
        rng = np.random.default_rng(random_seed)
        state = json.dumps(rng.bit_generator.state, default=np.ndarray.tolist).encode()
        seed = None if random_seed is None else hashlib.sha256(state).hexdigest()[:32]
        if self._is_new() or self._cleared_of_a_false_start():
            entropy = os.urandom(16).hex() if seed is None else None
            run = {"seed": seed, "entropy": entropy, "model": model}
            self._write_json(HEADER, {"format": FORMAT, "version": VERSION} | run)
        header = self.header()
        self.check_model(model)
        if header["seed"] != seed:
            raise self.refusal(
                "random_seed=None"
                if header["seed"] is None
                else "another random_seed (a Generator must be in the state that it had then)"
            )
        self._check_functions(functions)
        for leftover in self.path.glob(f"*{UNFINISHED}"):
            leftover.unlink(missing_ok=True)
        return np.random.default_rng(int(header["entropy"], 16)) if seed is None else rng

    def close(self) -> None:
        """End a run. Everything is on disk already, so a failure here must not hide another."""
        with suppress(OSError):
            self.forget_changing_values()

    def header(self) -> dict[str, Any]:
        """Read the header, and refuse a folder of another format or version."""
        if not (self.path / HEADER).is_file():
            raise ValueError(f"{self.path} is not a store: it has no {HEADER}.")
        remedy = "Restore it from a copy; numpy.load still reads the simulations beside it."
        header = self._read_json(HEADER, remedy)
        if (found := (header.get("format"), header.get("version"))) != (FORMAT, VERSION):
            raise ValueError(
                f"The store {self.path} has the format and version {found}, but this release reads "
                f"{(FORMAT, VERSION)}. Use the release that wrote it, or give a new path."
            )
        if not {"seed", "entropy", "model"} <= header.keys():
            raise _damaged(self.path / HEADER, "entries are missing", remedy)
        return header

    def check_model(self, model: dict[str, Any]) -> None:
        """Refuse a model that differs from the store's in any entry of `model`."""
        stored = self.header()["model"]
        if changed := [name for name, value in model.items() if stored.get(name) != value]:
            raise self.refusal(f"another model: the {' and '.join(changed)} differ")

    def refusal(self, other: str, remedy: str = "") -> ValueError:
        """Explain that the store belongs to another run."""
        return ValueError(
            f"The store {self.path} was made for {other}. To resume, repeat the call that made it. "
            f"To start afresh, give a new path.{remedy}"
        )

    def request(self, checked: Arrays, describe: Callable[[], Arrays]) -> "Request":
        """Look up the run's next request, or write it down if it is new.

        Parameters
        ----------
        checked : dict of ndarray
            What must agree with the stored request, including ``key`` and ``shape``.
        describe : callable
            Returns what else to write down.
        """
        number, self._n_requests = self._n_requests, self._n_requests + 1
        if (file := self._request_file(number)).exists():
            stored = read_arrays(file)
            if not all(_agree(stored.get(entry), value) for entry, value in checked.items()):
                raise self.refusal(
                    f"another run: its batch {number} has other parameters. The priors, the "
                    "call's arguments or the versions of the libraries must have changed"
                )
        else:
            self.write_arrays(file.name, checked | describe())
        return Request(self, number, checked)

    def numbers(self) -> list[int]:
        """List the requests that are written down."""
        return sorted(int(file.name.partition("-")[0]) for file in self.path.glob("*-request.npz"))

    def read_request(self, number: int) -> Arrays:
        """Read what was written down of a request."""
        return read_arrays(self._request_file(number))

    def forget_changing_values(self) -> None:
        """Stop checking values that simulating itself changes, such as counters and caches."""
        now = fingerprint(self._functions)
        steady = {name: digest for name, digest in self._digests.items() if now.get(name) == digest}
        if changing := self._digests.keys() - steady.keys():
            self._digests = steady
            stored = self._read_json(FINGERPRINT, "Delete it.")
            self._write_json(FINGERPRINT, {k: v for k, v in stored.items() if k not in changing})

    def write_arrays(self, name: str, arrays: Arrays) -> None:
        """Write a NumPy archive, whole or not at all."""
        # The key goes last, where it proves that the archive's list of contents is whole.
        ordered: dict[str, Any] = dict(sorted(arrays.items(), key=lambda item: item[0] == "key"))
        self._write(name, lambda file: np.savez(file, **ordered))

    def _request_file(self, number: int) -> Path:
        return self.path / f"{number:06d}-request.npz"

    def _is_new(self) -> bool:
        if self.path.is_dir():
            return all(file.name.endswith(UNFINISHED) for file in self.path.iterdir())
        return not self.path.exists()

    def _cleared_of_a_false_start(self) -> bool:
        """Empty a store that never got a result, as after a slip in the simulator's first line."""
        self.header()
        if any(self.path.glob("*-results*.npz")):
            return False
        for file in [*self.path.glob("*-request.npz"), self.path / FINGERPRINT]:
            file.unlink(missing_ok=True)
        return True

    def _check_functions(self, functions: Mapping[str, Any]) -> None:
        digests = fingerprint(functions)
        if not (self.path / FINGERPRINT).exists():
            self._write_json(FINGERPRINT, digests)
        stored = self._read_json(FINGERPRINT, "Delete it if the simulator is unchanged.")
        # A part that is new or gone shows in the digest of whatever refers to it.
        if changed := [
            name for name, digest in digests.items() if stored.get(name, digest) != digest
        ]:
            raise self.refusal(
                f"another simulator, summary or likelihood: {', '.join(changed[:5])} changed",
                f" If the change alters no finished simulation, delete {FINGERPRINT} in the store.",
            )
        self._functions, self._digests = functions, digests

    def _read_json(self, name: str, remedy: str) -> dict[str, Any]:
        try:
            return {**json.loads((self.path / name).read_bytes())}
        except (ValueError, TypeError) as error:
            raise _damaged(self.path / name, repr(error), remedy) from error

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, lambda file: file.write(json.dumps(content, indent=1).encode()))

    def _write(self, name: str, fill: Callable[[Any], Any]) -> None:
        draft = self.path / f"{name}.{os.getpid()}{UNFINISHED}"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The store {self.path} cannot be written to: {error.strerror or error}. What it "
                "already holds is safe. Make room or move the folder, and repeat the call.",
            ) from error
        finally:
            if draft.exists():
                draft.unlink()


class Request:
    """The stored results of one request.

    Attributes
    ----------
    statistics : ndarray of shape (simulations, statistics)
    done : ndarray of bool
        The simulations that have finished.
    """

    def __init__(self, store: Store, number: int, request: Arrays) -> None:
        self._store, self._stem, self._key = store, f"{number:06d}-results", request["key"]
        rows, repeats, n_statistics = request["shape"].tolist()
        self.statistics = np.full((rows * repeats, n_statistics), np.nan)
        self.done = np.zeros(rows * repeats, bool)
        self._files = set(store.path.glob(f"{self._stem}*.npz"))
        self._saved_any = False

    def load(self, on_damage: Callable[[DamagedFile], None] | None = None) -> None:
        """Read what has finished. A damaged file raises, unless `on_damage` takes the error."""
        for file in sorted(self._files):
            try:
                part = read_arrays(file)
                if not _agree(part.get("key"), self._key):
                    raise _damaged(file, "it belongs to another run")
            except DamagedFile as error:
                if on_damage is None:
                    raise
                on_damage(error)
            else:
                self.statistics[part["index"]], self.done[part["index"]] = part["statistics"], True

    def save(self, results: list[Result]) -> None:
        """Write results down. The last ones join the request's files into one."""
        if not results:
            return
        index = np.concatenate(
            [result.start + np.arange(len(result.statistics)) for result in results]
        )
        self.statistics[index] = np.concatenate([result.statistics for result in results])
        self.done[index] = True
        if not self._saved_any:
            self._saved_any = True
            self._store.forget_changing_values()
        if is_complete := self.done.all():
            index = np.arange(len(self.done))
        name = f"{self._stem}.npz" if is_complete else f"{self._stem}-{index[0]}.npz"
        arrays = {"key": self._key, "index": index, "statistics": self.statistics[index]}
        self._store.write_arrays(name, arrays)
        while is_complete and self._files:
            if (part := self._files.pop()).name != name:
                part.unlink(missing_ok=True)
        self._files.add(self._store.path / name)


def read_arrays(file: Path) -> Arrays:
    """Read a NumPy archive. Each array is checked against its CRC, and none may be a pickle."""
    content = file.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            arrays = {
                name.removesuffix(".npy"): np.load(
                    io.BytesIO(archive.read(name)), allow_pickle=False
                )
                for name in archive.namelist()
            }
    except Exception as error:  # damage shows as errors of many kinds
        raise _damaged(file, repr(error)) from error
    if "key" not in arrays:
        raise _damaged(file, "arrays are missing")
    return arrays


def _damaged(
    file: Path, cause: str, remedy: str = "Delete it, and the same call will make it again."
) -> DamagedFile:
    return DamagedFile(f"The store's file {file} is damaged ({cause}). {remedy}")


def _agree(stored: np.ndarray | None, current: np.ndarray) -> bool:
    if stored is None or stored.shape != current.shape or stored.dtype.kind != current.dtype.kind:
        return False
    if current.dtype.kind != "f":
        return np.array_equal(stored, current)
    usual = np.nan_to_num(np.median(np.abs(current), axis=0), posinf=0)
    return np.allclose(stored, current, rtol=ROUNDING, atol=ROUNDING * usual, equal_nan=True)
