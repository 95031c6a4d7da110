"""The shape of the package: what an import loads, and which way imports run."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import pymc_moments as pmm

ROOT = Path(__file__).parents[1]
# Each layer imports only from those after it.
LAYERS = [
    "diagnostics",
    "selection",
    "emulation",
    "steps",
    "estimation",
    "population",
    "generative",
    "model",
    "numerics",
    "summaries",
    "simulation",
    "drawing",
    "internals",
    "common",
]


def imports():
    for path in (ROOT / "pymc_moments").rglob("*.py"):
        layer = path.relative_to(ROOT / "pymc_moments").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and layer != "__init__":
                for alias in node.names:
                    yield layer, f"{node.module}.{alias.name}".split(".")


def test_imports_run_one_way():
    upward = [
        (layer, parts)
        for layer, parts in imports()
        if parts[0] == "pymc_moments" and LAYERS.index(parts[1]) < LAYERS.index(layer)
    ]
    assert upward == []


def test_import_loads_nothing_heavy():
    script = (
        "import sys, pymc; before = set(sys.modules); import pymc_moments; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(loaded.stdout.split()) <= {"pymc_moments", "lazy_loader"}


@pytest.mark.parametrize("name", sorted(set(pmm.__all__) - {"summaries", "checks"}))
def test_every_public_name_has_an_example_and_is_in_the_reference(name):
    assert ">>>" in inspect.getdoc(getattr(pmm, name))
    assert f".{name}\n" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
