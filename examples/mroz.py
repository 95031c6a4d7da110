"""The return to education: instrumental variables by GMM, then a posterior started from it.

Ability raises both schooling and wages, so least squares may overstate what a year of school
adds. Parents' and husband's education move schooling, and perhaps nothing else about wages.

Data: 428 working married women in 1975 (Mroz, 1987, Econometrica 55), as shipped by linearmodels.
Run ``python examples/mroz.py``.
"""

from pathlib import Path

import arviz as az
import pymc as pm
from linearmodels.datasets import mroz

import pymc_moments as pmm


def main(output=Path("output"), **sample_options):
    data = mroz.load().dropna(subset="lwage").assign(const=1.0)
    exogenous = ["const", "exper", "expersq"]
    y, X = data["lwage"], data[[*exogenous, "educ"]]
    Z = data[[*exogenous, "motheduc", "fatheduc"]]

    estimate = pmm.linear_gmm(y, X, Z)
    print(estimate.summary(), end="\n\n")
    print("Least squares gives", round(pmm.linear_gmm(y, X, X).params["educ"], 4), "a year.")
    print("Does experience matter?", estimate.wald_test({"exper": 0, "expersq": 0}))
    wider = pmm.linear_gmm(y, X, Z.join(data[["huseduc", "educ"]]))
    print("Is education exogenous, given the husband's too?", wider.difference_test("educ"))
    print("\nWhich moments drive the return to education:")
    print(estimate.sensitivity().loc["educ"].round(2).to_string(), end="\n\n")

    with pm.Model():
        scales = {"const": 5, "exper": 0.2, "expersq": 0.01, "educ": 0.2}
        fitted = sum(pm.Normal(name, 0, scales[name]) * X[name].to_numpy() for name in X)
        moments = (y.to_numpy() - fitted)[:, None] * Z.to_numpy()
        pmm.MomentLikelihood("wages", moments, at=estimate.initvals)
        # Without the default jitter, the chains start at the estimate itself.
        options = {"init": "adapt_diag", "random_seed": 1} | sample_options
        idata = pm.sample(initvals=estimate.initvals, **options)

    print(az.summary(idata, round_to=4))
    output.mkdir(exist_ok=True)
    idata.to_netcdf(output / "mroz.nc")
    return estimate, idata


if __name__ == "__main__":
    main()
