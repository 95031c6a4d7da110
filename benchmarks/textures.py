"""Image synthesis beside plenoptic, and the accuracy of sound synthesis.

Run ``python -m benchmarks.textures``, on one core for CPU times that compare. plenoptic needs
PyTorch, so it runs in an environment of its own: uv makes one, or give ``--peer-python``.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from time import process_time
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import skimage.data
import soundfile

import pymc_moments as pmm
from pymc_moments.generative.textures import search

UV_PYTHON = ["uv", "run", "--no-project", "--isolated", "--with", "plenoptic==2.1.1", "python"]
SOUNDS = Path(__file__).parents[2] / "shared" / "data" / "sound"
GOAL = 1e-3
# The number of seeds, and plenoptic's CPU seconds for each.
IMAGES = {"gravel": (3, 45), "brick": (1, 12), "grass": (1, 12)}


def timed(function, *args, seed):
    start = process_time()
    result = function(*args, random_seed=seed, progressbar=False)
    return result, process_time() - start


def gradient_seconds(target):
    """Time the very loss that a synthesis minimises, at its starting noise."""
    with patch.object(search, "descend", wraps=search.descend) as descend:
        pmm.synthesize_image(target, tolerance=100, progressbar=False)
    objective, noise = descend.call_args.args
    start = process_time()
    for _ in range(50):
        objective(noise)
    return (process_time() - start) / 50


def ask_peer(python, **job):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "job.npz"), goal=GOAL, **job)
        script = Path(__file__).with_name("textures_peer.py")
        # -P keeps this folder's modules from shadowing the peer's imports.
        run = subprocess.run([*python, "-P", script, folder], stderr=subprocess.PIPE, text=True)
        if run.returncode:
            raise SystemExit(f"plenoptic failed:\n{run.stderr}")
        return dict(np.load(Path(folder, "answer.npz")))


def likeness(first, second):
    """Return the highest correlation over all circular shifts, which is 1 for a copy."""
    a, b = (np.fft.fft2((x - x.mean()) / x.std()) for x in (first, second))
    return np.fft.ifft2(a * b.conj()).real.max() / a.size


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def compare_images(python):
    header("measure", "pymc_moments", "plenoptic", "ratio", "target")
    panels = {}
    for name, (n_seeds, budget) in IMAGES.items():
        target = getattr(skimage.data, name)()[:256, :256] / 255
        is_first = not panels
        cold = timed(pmm.synthesize_image, target, seed=0)[1] if is_first else None
        runs = [timed(pmm.synthesize_image, target, seed=seed) for seed in range(n_seeds)]
        images = [result.signal for result, _ in runs]
        peer = ask_peer(python, target=target, ours=images, budget=budget)
        ours, theirs = np.median([seconds for _, seconds in runs]), np.median(peer["seconds"])
        more = "" if np.median(peer["errors"]) <= GOAL else "over "
        times = [("seconds", ours, theirs, more, "2×" if is_first else "")]
        if is_first:
            times.append(("seconds with compilation", cold, theirs, more, ""))
            times.append(
                ("loss and gradient", gradient_seconds(target), peer["gradient"], "", "3×")
            )
        for label, a, b, prefix, wanted in times:
            row(f"{name}: {label}", f"{a:.3g} s", f"{b:.3g} s", f"{prefix}{b / a:.1f}×", wanted)
        errors = (f"{np.median(peer[key]):.1e}" for key in ("our_errors", "errors"))
        row(f"{name}: error by plenoptic's statistics", *errors, "", f"{GOAL:g}" * is_first)
        copies = (f"{likeness(target, image):.2f}" for image in (images[0], peer["image"]))
        row(f"{name}: highest correlation with the target", *copies, "", "far below 1")
        panels[name] = {"target": target, "pymc_moments": images[0], "plenoptic": peer["image"]}
    return panels


def same_spectrum(signal):
    phases = np.random.default_rng(0).random(len(signal) // 2 + 1)
    return np.fft.irfft(np.fft.rfft(signal) * np.exp(2j * np.pi * phases), len(signal))


def lowest_snr(signal, target, rate):
    """Measure the worst family afresh, by the public statistics."""
    wanted, found = (pmm.sound_statistics(x, rate) for x in (target, signal))
    ratios = {k: np.linalg.norm(v) / np.linalg.norm(found[k] - v) for k, v in wanted.items()}
    worst = min(ratios, key=ratios.get)
    return f"{20 * np.log10(ratios[worst]):.1f} dB ({worst})"


def compare_sounds():
    header("sound", "seconds", "worst family", "target", "noise of the same spectrum")
    panels = {}
    for name in ("rain", "fire"):
        target, rate = soundfile.read(SOUNDS / f"{name}.ogg")
        result, seconds = timed(pmm.synthesize_sound, target, rate, seed=0)
        noise = same_spectrum(target)
        ours, baseline = (lowest_snr(x, target, rate) for x in (result.signal, noise))
        row(name, f"{seconds:.3g} s", ours, "30 dB", baseline)
        sounds = {"target": target, "synthesis": result.signal, "same spectrum": noise}
        panels[name] = {label: pmm.cochleagram(x, rate) for label, x in sounds.items()}
    return panels


def draw(panels, path, height, **style):
    figure, axes = plt.subplots(len(panels), 3, figsize=(10, height), layout="constrained")
    for line, (name, pictures) in zip(axes, panels.items(), strict=True):
        low, high = np.quantile(pictures["target"], [0.001, 0.999])
        for axis, (label, picture) in zip(line, pictures.items(), strict=True):
            axis.imshow(picture, vmin=low, vmax=high, **style)
            axis.set(title=f"{name}: {label}", xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=85)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="the python of an environment with plenoptic 2.1.1")
    parser.add_argument("--pictures", type=Path, default=Path("output"), help="folder for them")
    args = parser.parse_args()
    images = compare_images([args.peer_python] if args.peer_python else UV_PYTHON)
    draw(images, args.pictures / "textures-images.png", 10.4, cmap="gray")
    if SOUNDS.is_dir():
        style = {"cmap": "magma", "aspect": "auto", "origin": "lower"}
        draw(compare_sounds(), args.pictures / "textures-sounds.png", 4.6, **style)
    else:
        print("\nSound is skipped: the recordings in ../shared/data/sound are absent.")


if __name__ == "__main__":
    main()
