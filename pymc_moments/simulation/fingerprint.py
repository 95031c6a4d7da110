"""Digests of what a user's functions compute with: their code, and the values that it reads.

Unlike a pickle, they are the same in every process, and ignore comments, docstrings and file names.
Installed packages count by name and version. Files and programs that a function opens go unseen.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

# Entries of a larger dict share one digest.
MOST_NAMED_ENTRIES = 100
DEEPEST = 60
PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range)
# Their state is never the same twice. SciPy's frozen distributions hold the global one.
GENERATORS = (np.random.RandomState, np.random.Generator)
LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def fingerprint(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest for each of the values, and for each named thing that they refer to.

    Examples
    --------
    >>> def build(sd):
    ...     return lambda rng, mu: rng.normal(mu, sd)
    >>> one, other = fingerprint({"simulator": build(1)}), fingerprint({"simulator": build(2)})
    >>> [name for name in one if one[name] != other[name]]
    ['simulator.sd']
    """
    walk = _Walk()
    for name, value in values.items():
        walk.visit(name, value, 0)
    return {name: digest.hexdigest()[:16] for name, digest in walk.digests.items()}


class _Walk:
    def __init__(self) -> None:
        self.digests: dict[str, Any] = defaultdict(hashlib.sha256)
        # Holding each object stops a temporary one from passing its id on.
        self._seen: dict[int, tuple[str, Any]] = {}

    def visit(self, path: str, value: Any, depth: int) -> None:
        self._add(path, type(value).__qualname__)
        if isinstance(value, PLAIN):
            self._add(path, value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._add(path, (value.dtype, value.shape))
            self.digests[path].update(value.tobytes())
        elif id(value) in self._seen:
            self._add(path, self._seen[id(value)][0])
        elif depth < DEEPEST and not isinstance(value, GENERATORS):
            if not isinstance(value, tuple | frozenset):  # equal ones may or may not be one object
                self._seen[id(value)] = (path, value)
            for suffix, part in _parts(value):
                if suffix:
                    self._add(path, suffix)
                self.visit(path + suffix, part, depth + 1)

    def _add(self, path: str, token: Any) -> None:
        self.digests[path].update(f"{token!r};".encode())


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value consists of, with a suffix for each part that has a name."""
    if isinstance(value, list | tuple):
        yield from (("", item) for item in (len(value), *value))
    elif isinstance(value, set | frozenset):
        yield "", sorted(str(fingerprint({"": item})) for item in list(value))
    elif isinstance(value, dict):
        named = len(value) <= MOST_NAMED_ENTRIES
        for key, item in list(value.items()):
            yield (f"[{key!r}]", item) if named and isinstance(key, PLAIN) else ("", (key, item))
    elif isinstance(value, pd.DataFrame):
        yield "", (value.index, list(value.items()))
    elif isinstance(value, pd.Series | pd.Index):
        yield "", (value.name, value.to_numpy(), getattr(value, "index", None))
    elif isinstance(value, CodeType):
        steps = dis.get_instructions(value)
        yield "", [(step.opname, step.argval) for step in steps if step.opname != "NOP"]
    elif isinstance(value, ModuleType):
        yield "", _release(value.__name__)
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, type):
        yield from _class_parts(value)
    elif isinstance(value, property):
        yield "", value.fget
    elif isinstance(value, functools.cached_property):
        yield "", value.func
    elif isinstance(value, staticmethod | classmethod):
        yield "", value.__func__
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # numba, JAX, caches
        yield "", value.__wrapped__
    else:
        yield from _object_parts(value)


def _function_parts(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, module = function.__code__, function.__globals__.get("__name__")
    read = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            read[name] = cell.cell_contents
    if _is_library(module):
        yield "", (_release(module), code.co_qualname)
    else:
        yield "", code
        steps = list(_instructions(code))
        used = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        read = {
            name: function.__globals__[name] for name in used if name in function.__globals__
        } | read
        attributes = sorted({step.argval for step in steps if step.opcode in dis.hasname})
        for name, value in list(read.items()):
            read |= _module_contents(name, value, attributes)
        imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
        yield "", [_own_source(name) for name in imported]
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    read |= {p.name: p.default for p in parameters if p.default is not p.empty}
    read |= {name: value for name, value in vars(function).items() if not name.startswith("_")}
    yield from ((f".{name}", value) for name, value in read.items())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _module_contents(path: str, module: Any, names: list[str]) -> dict[str, Any]:
    """Return what code that mentions `names` may read from one of the user's own modules."""
    found = {}
    if isinstance(module, ModuleType) and not _is_library(module.__name__):
        for name in (name for name in names if name in vars(module)):
            found[f"{path}.{name}"] = value = vars(module)[name]
            found |= _module_contents(f"{path}.{name}", value, [n for n in names if n != name])
    return found


def _own_source(name: str) -> bytes | None:
    """Return the text of a module of the user's that a function imports only when it runs."""
    with suppress(ImportError, ValueError, OSError):
        top = importlib.util.find_spec(name.partition(".")[0])
        if top and not (top.origin or "").startswith(LIBRARY_FOLDERS):
            spec = importlib.util.find_spec(name)
            return Path(spec.origin).read_bytes() if spec and spec.origin else None
    return None


def _class_parts(kind: type) -> Iterator[tuple[str, Any]]:
    if _is_library(kind.__module__):
        yield "", (_release(kind.__module__), kind.__qualname__)
        return
    yield "", kind.__bases__
    for name, value in list(vars(kind).items()):
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")):
            yield f".{name}", value


def _object_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Describe any other object as pickle would. One that refuses counts by its attributes."""
    yield "", type(value)
    padded: list[Any] = [*_recipe(value), None]
    _, arguments, state, *contents = padded
    yield "", (arguments, [list(items) for items in contents[:2] if items is not None])
    if inspect.ismethod(value):
        yield "", value.__func__
    if isinstance(state, dict):
        yield from ((f".{name}", part) for name, part in list(state.items()))
    else:
        yield "", state


def _recipe(value: Any) -> tuple[Any, ...]:
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        own = not _is_library(type(value).__module__)
        return None, (), getattr(value, "__dict__", None) if own else None
    return (None, recipe) if isinstance(recipe, str) else recipe


def _is_library(module: str | None) -> bool:
    if module is None or module == "__main__":
        return False
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return top in sys.stdlib_module_names or file.startswith(LIBRARY_FOLDERS)


def _release(module: str | None) -> tuple[str | None, str]:
    package = sys.modules.get((module or "").partition(".")[0])
    return module, str(getattr(package, "__version__", ""))
