"""A consumption Euler equation: GMM with HAC errors, then a posterior started from the estimate.

A consumer with discount factor beta and risk aversion gamma saves until
E[beta * growth**-gamma * rate - 1] = 0, given anything known a quarter earlier.

Data: US quarterly series for 1959-2009 from FRED, compiled by Skipper Seabold for statsmodels.
Run ``python examples/euler.py``.
"""

from pathlib import Path

import arviz as az
import pandas as pd
import pymc as pm
from statsmodels.datasets import macrodata

import pymc_moments as pmm


def euler_data():
    """Return gross consumption growth, the gross real interest rate, and their lags."""
    data = macrodata.load_pandas().data
    consumption = data["realcons"] / data["pop"]
    growth = consumption / consumption.shift()
    rate = (1 + data["tbilrate"].shift() / 400) * data["cpi"].shift() / data["cpi"]
    lags = pd.DataFrame({"const": 1.0, "growth_lag": growth.shift(), "rate_lag": rate.shift()})
    known = lags.notna().all(axis=1)
    return growth[known].to_numpy(), rate[known].to_numpy(), lags[known]


def euler_errors(beta, gamma, growth, rate):
    """Return the Euler equation's errors, for numbers and for PyMC variables alike."""
    return beta * growth**-gamma * rate - 1


def main(output=Path("output"), **sample_options):
    growth, rate, instruments = euler_data()
    estimate = pmm.gmm(
        lambda p: euler_errors(p["beta"], p["gamma"], growth, rate),
        {"beta": 1.0, "gamma": 1.0},
        instruments=instruments,
        covariance="hac",
    )
    print(estimate.summary(), end="\n\n")
    print("Is utility logarithmic (gamma = 1)?", estimate.wald_test({"gamma": 1}))
    if estimate.j_test.pvalue < 0.05:
        print("J rejects the model: no consumer of this kind satisfies all three moments.")
        print("The estimate and the posterior below describe the nearest one.\n")

    with pm.Model():
        beta = pm.Normal("beta", 1, 0.05)
        gamma = pm.Normal("gamma", 2, 3)
        errors = euler_errors(beta, gamma, growth, rate)
        moments = errors[:, None] * instruments.to_numpy()
        pmm.MomentLikelihood("euler", moments, covariance="hac", at=estimate.initvals)
        # The default jitter of 1 would throw away a start that is known to 0.002.
        options = {"init": "adapt_diag", "random_seed": 1} | sample_options
        idata = pm.sample(initvals=estimate.initvals, **options)

    print(az.summary(idata, round_to=4))
    output.mkdir(exist_ok=True)
    idata.to_netcdf(output / "euler.nc")
    return estimate, idata


if __name__ == "__main__":
    main()
