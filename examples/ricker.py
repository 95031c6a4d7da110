"""A chaotic population, counted with error: the Ricker model, fitted by synthetic likelihood.

Two runs with the same parameters soon look nothing alike, so matching the series point by point
is hopeless. Statistics of the dynamics are stable, and nearly Gaussian (Wood, 2010, Nature 466).

The data are simulated, so the answer is known. Run ``python examples/ricker.py``.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_moments as pmm

TRUTH = {"log_r": 3.8, "sigma": 0.3, "phi": 10.0}
BURN_IN = 50


@pmm.batched  # each argument after rng is an array, with one element for each population
def ricker(rng, log_r, sigma, phi, generations):
    """Simulate N' = r N exp(-N + sigma * noise), and count Poisson(phi * N) after a burn-in."""
    sizes = np.empty((BURN_IN + generations[0], len(log_r)))
    growth = log_r + sigma * rng.standard_normal(sizes[1:].shape)
    sizes[0] = rng.random(len(log_r))
    for t in range(len(growth)):
        sizes[t + 1] = sizes[t] * np.exp(growth[t] - sizes[t])
    return rng.poisson(phi[:, None] * sizes[BURN_IN:].T)


def simulate_counts(random_seed=0, generations=50):
    batch_of_one = (np.array([value]) for value in (*TRUTH.values(), generations))
    return ricker(np.random.default_rng(random_seed), *batch_of_one)[0]


def build_model(counts=None):
    """Build the model of a series of counts, by default a simulated one."""
    counts = simulate_counts() if counts is None else counts
    with pm.Model(coords={"generation": np.arange(1, len(counts) + 1)}) as model:
        log_r = pm.Uniform("log_r", 3, 5)  # growth rate
        sigma = pm.Uniform("sigma", 0.01, 0.81)  # environmental noise
        phi = pm.Uniform("phi", 4, 20)  # sampling effort
        pmm.SyntheticLikelihood(
            "counts",
            ricker,
            log_r,
            sigma,
            phi,
            len(counts),
            summary=pmm.summaries.ricker(counts),  # Wood's 13 statistics
            observed=counts,
            dims="generation",
        )
    return model


def plot_fit(idata):
    """Draw each posterior against the truth, above the data and one predicted series."""
    figure, axes = plt.subplot_mosaic(
        [list(TRUTH), ["observed"] * 3, ["predicted"] * 3], figsize=(9, 6), layout="constrained"
    )
    for name, value in TRUTH.items():
        axes[name].hist(az.extract(idata, var_names=name), bins=30, alpha=0.6)
        axes[name].axvline(value, color="black", label="truth")
        axes[name].set(xlabel=name, yticks=[])
    axes["phi"].legend(frameon=False)
    observed = idata.observed_data["counts"]
    predicted = idata.posterior_predictive["counts"][0, -1]
    for name, series, color in [("observed", observed, "black"), ("predicted", predicted, "C0")]:
        axes[name].plot(series["generation"], series, ".-", color=color)
        axes[name].set(ylabel=f"{name} count")
    axes["predicted"].sharey(axes["observed"])
    axes["predicted"].set(xlabel="generation", ylim=(0, 1.05 * max(*observed, *predicted)))
    return figure


def main(output=Path("output"), random_seed=1):
    with build_model():
        idata = pm.sample(random_seed=random_seed)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, random_seed=random_seed)

    print(az.summary(idata, round_to=3).assign(truth=TRUTH.values()).to_string())
    output.mkdir(parents=True, exist_ok=True)
    plot_fit(idata).savefig(output / "ricker.png")
    print(f"The plot is in {output}/.")
    return idata


if __name__ == "__main__":
    main()
