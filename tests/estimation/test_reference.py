"""Fits computed independently in R (gmm 1.7, sandwich 3.0.2), and by linearmodels."""

import json

import numpy as np
import pandas as pd
import pytest
from linearmodels.datasets import mroz
from linearmodels.iv import IVGMM, IVLIML

import pymc_moments as pmm
from examples.euler import euler_data, euler_errors
from tests.estimation.problems import greene_gamma_moments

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


def every_route(case, data, options):
    """Fit one reference by each interface that can express it."""
    if case["model"] == "gamma":
        yield pmm.gmm(greene_gamma_moments(data["y"].to_numpy()), case["start"], **options)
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


@pytest.fixture(scope="module")
def wages():
    data = mroz.load().dropna().assign(const=1.0)
    exogenous = ["const", "exper", "expersq"]
    return data["lwage"], data[[*exogenous, "educ"]], data[[*exogenous, "motheduc", "fatheduc"]]


@pytest.mark.parametrize(
    ("method", "educ", "error", "j"),
    [
        ("two_step", 0.0610526061690915, 0.0331699711133921, 0.443460774526557),
        ("iterated", 0.0610823162242542, 0.0331694675608619, 0.443277199208386),
        ("cue", 0.0607083887663182, 0.0331755495141341, 0.4431450804637),
    ],
)
def test_mroz_against_r(wages, method, educ, error, j):
    fit = pmm.linear_gmm(*wages, method=method, center=False)
    assert fit.params["educ"] == pytest.approx(educ, abs=1e-4 * error)
    assert fit.std_errors["educ"] == pytest.approx(error, rel=1e-4)
    assert fit.j_test.statistic == pytest.approx(j, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "params", "errors", "j"),
    [
        (
            {"method": "cue", "bandwidth": 5, "center": False},
            [1.00328944195634, 0.931238268132397],
            [0.0020453260825716, 0.315437320585404],
            6.99188199252102,
        ),
        (
            {"kernel": "quadratic_spectral", "bandwidth": "andrews", "prewhite": True},
            [1.00197978766419, 0.744818377278106],
            [0.00178773639189599, 0.280707012433295],
            9.40416301452464,
        ),
    ],
)
def test_euler_against_r(options, params, errors, j):
    growth, rate, Z = euler_data()
    fit = pmm.gmm(
        lambda theta: euler_errors(*theta, growth, rate),
        [1, 1],
        instruments=Z,
        covariance="hac",
        **options,
    )
    assert_matches(fit, params, errors, j)


@pytest.mark.parametrize("kernel", ["bartlett", "parzen"])
def test_kernels_against_linearmodels(wages, kernel):
    y, X, Z = wages
    options = {"kernel": kernel, "bandwidth": 6, "center": True}
    peer = IVGMM(y, X.iloc[:, :3], X["educ"], Z.iloc[:, 3:], weight_type="kernel", **options)
    expected = peer.fit(cov_type="kernel", **options)
    fit = pmm.linear_gmm(y, X, Z, covariance="hac", kernel=kernel, bandwidth=7)
    assert_matches(
        fit, expected.params.to_numpy(), expected.std_errors.to_numpy(), expected.j_stat.stat
    )


def test_homoskedastic_cue_is_liml(wages):
    y, X, Z = wages
    peer = IVLIML(y, X.iloc[:, :3], X["educ"], Z.iloc[:, 3:]).fit()
    fit = pmm.linear_gmm(y, X, Z, method="cue", covariance="homoskedastic")
    np.testing.assert_allclose((fit.params - peer.params) / fit.std_errors, 0, atol=1e-4)
    first_stage = peer.first_stage.diagnostics.loc["educ", "partial.rsquared"]
    expected = (len(y) - 5) / 2 * first_stage / (1 - first_stage)
    assert fit.details["first-stage F"] == pytest.approx(expected)
