"""Hard, soft and adjusted ABC on the g-and-k distribution, each with 20,000 simulations.

The distribution is defined by its quantile function, so it is easy to simulate and has no density
in closed form. Run ``python examples/g_and_k.py``.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_moments as pmm

TRUTH = {"location": 3.0, "scale": 1.0, "skewness": 2.0, "kurtosis": 0.5}
SIZE = 1000
METHODS = {
    "hard, rejection": ("uniform", {"method": "rejection"}),
    "soft, weighted": ("gaussian", {"method": "importance"}),
    "hard, SMC": ("uniform", {"method": "smc"}),
    "SMC, adjusted": ("uniform", {"method": "smc", "adjust": "linear"}),
}


@pmm.batched
def g_and_k(rng, location, scale, skewness, kurtosis):
    z = rng.standard_normal((SIZE, len(location)))
    shape = (1 + 0.8 * np.tanh(skewness * z / 2)) * (1 + z**2) ** kurtosis * z
    return (location + scale * shape).T


def build_model(kernel="uniform"):
    data = g_and_k(np.random.default_rng(0), *np.array([[*TRUTH.values()]]).T)[0]
    with pm.Model() as model:
        params = [pm.Uniform(name, 0, 10) for name in TRUTH]
        pmm.ABC(
            "y", g_and_k, *params, summary=pmm.summaries.octiles(), kernel=kernel, observed=data
        )
    return model


def main(output=Path("output"), random_seed=1):
    figure, axes = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
    fits = {}
    for label, (kernel, options) in METHODS.items():
        with build_model(kernel):
            fits[label] = pmm.sample_abc(n_simulations=20_000, random_seed=random_seed, **options)
        print(f"\n{label}: weighted ESS {fits[label].attrs['weighted_ess']:.0f}")
        print(az.summary(fits[label], kind="stats", round_to=2))
        for axis, name in zip(axes, TRUTH, strict=True):
            grid, density, _ = az.kde(fits[label].posterior[name].to_numpy().ravel())
            axis.plot(grid, density, label=label)
    for axis, (name, truth) in zip(axes, TRUTH.items(), strict=True):
        axis.axvline(truth, color="black", linestyle=":", label="truth")
        axis.set(xlabel=name, yticks=[], xlim=(0.6 * truth - 0.3, 1.4 * truth + 0.5), ylim=0)
        axis.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "g_and_k.png")
    print(f"The plot is in {output}/.")
    return fits


if __name__ == "__main__":
    main()
