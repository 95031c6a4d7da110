"""What counts as another simulator, and what does not."""

import importlib
import os
import subprocess
import sys

import pytest

from pymc_moments.simulation import fingerprint as module
from pymc_moments.simulation.fingerprint import fingerprint

SOURCE = '''
import dataclasses, functools, logging, pathlib, threading
import numba, numpy as np, pandas as pd, scipy.stats

RATE = 0.5
CONTACTS = np.eye(40)
TABLE = pd.DataFrame({"age": [1, 2], "name": ["a", "b"]})
NOISE = scipy.stats.norm(0, 2)
LOG, LOCK = logging.getLogger("model"), threading.Lock()

@numba.njit
def compiled(x):
    return x * 7

@functools.cache
def cached():
    return 11

@dataclasses.dataclass
class Settings:
    days: int = 13
    def span(self):
        return self.days + 17

def scale(x, by):
    return x * by

def build(size, options):
    settings, scaled = Settings(), functools.partial(scale, by=19)
    def simulate(rng, mu, floor=23):
        """Words."""
        LOG.debug(LOCK)  # a comment
        if options["kind"] in {"first", "second", "third"}:
            return simulate(rng, [RATE * i for i in range(29)])
        total = compiled(size) + cached() + settings.span() + scaled(mu)
        return np.sum(total, CONTACTS, TABLE, NOISE)
    return simulate

simulator = build(31, {"kind": "plain", "groups": {"young", "old", "other"}})
'''


def digests(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint({"simulator": namespace["simulator"]})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "3") for number in (7, 11, 13, 17, 19, 23, 29, 31)),
        ("RATE = 0.5", "RATE = 0.5000001"),
        ("np.eye(40)", "np.eye(40); CONTACTS[20, 21] = 1"),
        ('"b"', '"c"'),
        ("norm(0, 2)", "norm(0, 3)"),
        ("stats.norm", "stats.laplace"),
        ("np.sum", "np.prod"),
        ("x * by", "x / by"),
        ('"plain"', '"first"'),
        ('"third"', '"fourth"'),
        ('"old"', '"older"'),
    ],
)
def test_code_constants_and_closure_values_count(old, new):
    before, after = digests(SOURCE), digests(SOURCE.replace(old, new))
    assert any(after.get(name, digest) != digest for name, digest in before.items())


def test_comments_docstrings_and_line_numbers_do_not_count():
    edited = "\n\n" + SOURCE.replace("Words.", "Better words.").replace("a comment", "another")
    assert digests(edited) == digests(SOURCE)


def test_another_process_agrees():
    # Running the one file spares the child the import of PyMC.
    function = f"runpy.run_path({module.__file__!r})['fingerprint']"
    script = f"{SOURCE}\nimport runpy\nprint({function}(dict(simulator=simulator)))"
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == str(digests(SOURCE))


@pytest.mark.parametrize(
    "source",
    [
        "import own_helpers\nsimulator = lambda: own_helpers.step()",
        "def simulator():\n    import own_helpers\n    return own_helpers.step()",
    ],
)
def test_the_users_own_modules_count(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for rate in ("1", "1", "1.5"):
        (tmp_path / "own_helpers.py").write_text(f"RATE = {rate}\ndef step():\n    return RATE")
        importlib.invalidate_caches()
        found.append(digests(source))
        sys.modules.pop("own_helpers", None)
    assert found[0] == found[1] != found[2]
