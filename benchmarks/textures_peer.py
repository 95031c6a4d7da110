"""plenoptic's side of `benchmarks.textures`, run by the Python of an environment that has it.

The one argument is a folder that holds ``job.npz``. The answers go to ``answer.npz`` beside it.
"""

import sys
from pathlib import Path
from time import process_time

import numpy as np
import plenoptic as po
import torch

LBFGS = {"max_iter": 10, "max_eval": 10, "history_size": 100, "line_search_fn": "strong_wolfe"}
PIXEL_RANGE = [4, 5]


def as_tensor(image):
    return torch.tensor(image, dtype=torch.float32)[None, None]


def relative_error(model, target, image):
    """Compare all the statistics but the pixel minimum and maximum."""
    with torch.no_grad():
        wanted, found = (np.delete(model(x).numpy(), PIXEL_RANGE) for x in (target, image))
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def gradient_seconds(model, target, loss):
    wanted, image = model(target), torch.rand_like(target, requires_grad=True)
    times = []
    for _ in range(10):
        start = process_time()
        loss(model(image), wanted).backward()
        times.append(process_time() - start)
    return np.median(times)


def synthesize(model, target, loss, seed, goal, budget):
    """Run until the error reaches the goal or the time the budget. Judging is not timed."""
    po.set_seed(seed)
    metamer = po.Metamer(target, model, loss_function=loss)
    noise = target.mean() + 0.1 * (torch.rand_like(target) - 0.5)
    metamer.setup(noise, optimizer=torch.optim.LBFGS, optimizer_kwargs=LBFGS)
    seconds, error = 0, np.inf
    while error > goal and seconds < budget:
        start = process_time()
        metamer.synthesize(max_iter=2)
        seconds += process_time() - start
        error = relative_error(model, target, metamer.metamer)
    return seconds, error, metamer.metamer.detach().numpy()[0, 0]


def main(folder):
    torch.set_num_threads(1)
    job = np.load(folder / "job.npz")
    target = as_tensor(job["target"])
    model = po.models.PortillaSimoncelli(target.shape[-2:], spatial_corr_width=7).eval()
    # Without its extra weight on the high-pass variance, the loss is the very error judged here.
    plain = {"var_highpass_residual": torch.ones(1)}
    loss = po.loss.portilla_simoncelli_loss_factory(model, target, plain)
    gradient = gradient_seconds(model, target, loss)
    runs = [
        synthesize(model, target, loss, seed, job["goal"], job["budget"])
        for seed in range(len(job["ours"]))
    ]
    seconds, errors, images = zip(*runs, strict=True)
    np.savez(
        folder / "answer.npz",
        gradient=gradient,
        seconds=seconds,
        errors=errors,
        image=images[0],
        our_errors=[relative_error(model, target, as_tensor(image)) for image in job["ours"]],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
