"""Fits computed independently in R (gmm 1.7, sandwich 3.0.2), and by linearmodels."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import digamma

import pymc_moments as pmm

FITS = {"mroz": 11, "cigarettes": 5, "euler": 9, "gamma_income": 5}


def translate(options, data, n_moments):
    given = {
        "method": options["method"],
        "covariance": options["moment_cov"],
        "center": options["center"],
        "weights": np.eye(n_moments) if options["first_step"] == "identity" else None,
    }
    if "cluster" in options:
        given["clusters"] = data[options["cluster"]]
    return given | {
        key: options[key] for key in ("kernel", "bandwidth", "prewhite") if key in options
    }


def gamma_moments(y):
    def moments(theta):
        shape, rate = theta
        return np.c_[
            y - shape / rate,
            y**2 - shape * (shape + 1) / rate**2,
            np.log(y) - digamma(shape) + np.log(rate),
            1 / y - rate / (shape - 1),
        ]

    return moments


def every_route(case, data, options):
    """Fit one reference by each interface that can express it."""
    if case["model"] == "gamma":
        yield pmm.gmm(gamma_moments(data["y"].to_numpy()), case["start"], **options)
        return
    Z = data[case["instruments"]].to_numpy()
    if case["model"] == "linear":
        y, X = data[case["response"]].to_numpy(), data[case["parameters"]].to_numpy()
        start = np.zeros(X.shape[1])
        yield pmm.linear_gmm(y, X, Z, **options)

        def residuals(theta):
            return y - X @ theta
    else:
        growth, rate, start = data["cg"].to_numpy(), data["R"].to_numpy(), case["start"]

        def residuals(theta):
            return theta[0] * growth ** -theta[1] * rate - 1

    yield pmm.gmm(residuals, start, instruments=Z, **options)
    if options["covariance"] != "homoskedastic":
        if options["weights"] is None:
            options = options | {"weights": np.linalg.inv(Z.T @ Z)}
        yield pmm.gmm(lambda theta: Z * residuals(theta)[:, None], start, **options)


def assert_matches(fit, params, errors, j=None):
    assert fit.converged
    assert np.abs((fit.params.to_numpy() - params) / errors).max() < 1e-4
    np.testing.assert_allclose(fit.std_errors, errors, rtol=1e-4)
    if j is None:
        assert np.isnan(fit.j_test.statistic)
    else:
        assert fit.j_test.statistic == pytest.approx(j, rel=1e-4)


@pytest.mark.parametrize(("name", "index"), [(n, i) for n in FITS for i in range(FITS[n])])
def test_reference_fit(shared_data, name, index):
    case = json.loads((shared_data / "gmm" / f"{name}.json").read_text())
    assert len(case["fits"]) == FITS[name]
    data = pd.read_csv(shared_data / "gmm" / case["data"]).assign(const=1.0)
    expected = case["fits"][index]
    for fit in every_route(case, data, translate(expected["options"], data, case["n_moments"])):
        assert_matches(fit, expected["params"], expected["se_sandwich"], expected.get("J"))
        if "J" in expected:
            assert fit.j_test.df == expected["df"]
            assert fit.j_test.pvalue == pytest.approx(expected["p"], rel=1e-3)
        if "bandwidth_final" in expected:
            assert fit.details["bandwidth"] == pytest.approx(expected["bandwidth_final"], rel=1e-5)
