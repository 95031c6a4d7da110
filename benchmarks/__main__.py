"""Run the named benchmarks, or all of them, one process at a time and on one thread.

ELFI holds matplotlib back, so the peers stay out of the project's environment:

    uv run --with "elfi>=0.8.8" --with pyabc python -m benchmarks

For a benchmark's own options, run it directly, as in ``python -m benchmarks.synthetic --quick``.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
NOT_BENCHMARKS = {"__main__", "references"}
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}


def main():
    available = [
        path.stem
        for path in sorted(FOLDER.glob("*.py"))
        if path.stem not in NOT_BENCHMARKS and '"__main__"' in path.read_text(encoding="utf-8")
    ]
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(available)}")
    names = parser.parse_args().names or available
    if unknown := [name for name in names if name not in available]:
        parser.error(f"No benchmark is named {unknown[0]!r}. Choose from {', '.join(available)}.")

    failed = []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, cwd=FOLDER.parent, env=os.environ | ONE_THREAD).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
