"""How fast did influenza spread through a boarding school? A stochastic SIR model, fitted by ABC.

Only the boys in bed were counted, not who infected whom, so the likelihood is a sum over every
hidden course of the outbreak. Simulating one is easy, and that is all ABC needs.

Data: an English boarding school of 763 boys (British Medical Journal, 4 March 1978).
Run ``python examples/influenza.py``.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_moments as pmm

BOYS = 763
IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
DAYS = np.arange(1, len(IN_BED) + 1)
STEPS_A_DAY = 4


@pmm.batched  # beta and gamma are arrays, with one element for each outbreak
def outbreak(rng, beta, gamma):
    """Simulate the number of boys in bed on each day, after one case on day 0."""
    susceptible, infected = np.full(len(beta), BOYS - 1), np.full(len(beta), 1)
    recovery_chance = 1 - np.exp(-gamma / STEPS_A_DAY)
    in_bed = []
    for _ in DAYS:
        for _ in range(STEPS_A_DAY):
            infection_chance = 1 - np.exp(-beta * infected / BOYS / STEPS_A_DAY)
            infections = rng.binomial(susceptible, infection_chance)
            recoveries = rng.binomial(infected, recovery_chance)
            susceptible = susceptible - infections
            infected = infected + infections - recoveries
        in_bed.append(infected)
    return np.column_stack(in_bed)


def build_model(epsilon=80):
    """Accept outbreaks within `epsilon` of the data: 80 is about 21 boys on each of 14 days."""
    with pm.Model(coords={"day": DAYS}) as model:
        beta = pm.Uniform("beta", 0.5, 5)  # infectious contacts a day
        gamma = pm.Uniform("gamma", 0.1, 1)  # recoveries per case and day
        pm.Deterministic("R0", beta / gamma)
        pmm.ABC("in_bed", outbreak, beta, gamma, observed=IN_BED, epsilon=epsilon, dims="day")
    return model


def plot_fit(idata):
    """Draw outbreaks simulated from the posterior over the data, beside the posterior of R0."""
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(9, 3.4), width_ratios=(2, 1), layout="constrained"
    )
    simulated = az.extract(idata, "posterior_predictive", var_names="in_bed").to_numpy()
    died_out = np.mean(simulated.max(axis=0) < 20)
    lines = left.plot(DAYS, simulated[:, :100], color="C0", alpha=0.2, linewidth=1)
    lines[0].set_label(f"simulated ({died_out:.0%} die out)")
    left.plot(DAYS, IN_BED, "o-", color="black", label="observed")
    left.set(xlabel="day", ylabel="boys in bed", title="Posterior predictive outbreaks")
    left.set_ylim(top=440)
    left.legend(frameon=False, ncols=2, loc="upper center")

    grid, density, _ = az.kde(idata.posterior["R0"].to_numpy().ravel())
    right.fill_between(grid, density, color="C0", alpha=0.6)
    right.set(xlabel="$R_0$", yticks=[], ylim=0, title="Posterior")
    left.spines[["top", "right"]].set_visible(False)
    right.spines[["top", "right", "left"]].set_visible(False)
    return figure


def main(output=Path("output"), random_seed=1):
    with build_model():
        start = pmm.smm(random_seed=random_seed)  # a point estimate, to start the chains at
        print(start.summary())
        idata = pm.sample(initvals=start.initvals, random_seed=random_seed)
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, random_seed=random_seed)

    print(az.summary(idata, round_to=3).to_string())
    output.mkdir(parents=True, exist_ok=True)
    traces = az.plot_trace_dist(idata, figure_kwargs={"layout": "constrained"})
    traces.savefig(output / "influenza_posterior.png")
    plot_fit(idata).savefig(output / "influenza_predictive.png")
    print(f"The plots are in {output}/.")
    return idata


if __name__ == "__main__":
    main()
