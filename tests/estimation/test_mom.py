import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm
from pymc_moments.estimation.mom.families import FAMILIES
from tests.estimation.problems import assert_same_fit

TRUTHS = {
    "Normal": {"mu": -3, "sigma": 2},
    "Laplace": {"mu": 1, "b": 3},
    "Logistic": {"mu": 1, "s": 0.5},
    "Gumbel": {"mu": 2, "beta": 3},
    "Moyal": {"mu": 2, "sigma": 0.5},
    "Uniform": {"lower": -1, "upper": 4},
    "StudentT": {"nu": 14, "mu": 1, "sigma": 2},
    "SkewNormal": {"mu": 1, "sigma": 2, "alpha": -3},
    "ExGaussian": {"mu": 1, "sigma": 2, "nu": 3},
    "Cauchy": {"alpha": 0.5, "beta": 2},
    "HalfCauchy": {"beta": 3},
    "HalfNormal": {"sigma": 3},
    "Exponential": {"lam": 4},
    "ChiSquared": {"nu": 3.5},
    "LogNormal": {"mu": 1, "sigma": 0.4},
    "Gamma": {"alpha": 3, "beta": 0.5},
    "InverseGamma": {"alpha": 12, "beta": 5},
    "Weibull": {"alpha": 1.7, "beta": 5},
    "Wald": {"mu": 2, "lam": 9},
    "Pareto": {"alpha": 11, "m": 2},
    "Beta": {"alpha": 0.7, "beta": 3},
    "Bernoulli": {"p": 0.3},
    "Binomial": {"n": 9, "p": 0.3},
    "BetaBinomial": {"n": 9, "alpha": 2, "beta": 5},
    "Geometric": {"p": 0.2},
    "Poisson": {"mu": 4},
    "NegativeBinomial": {"mu": 6, "alpha": 2},
    "ZeroInflatedPoisson": {"psi": 0.7, "mu": 4},
    "ZeroInflatedBinomial": {"n": 9, "psi": 0.7, "p": 0.4},
    "ZeroInflatedNegativeBinomial": {"psi": 0.6, "mu": 7, "alpha": 5},
}
BOUNDED = {"Cauchy": [np.arctan, lambda y: 1 / (1 + y**2)], "HalfCauchy": ["log"]}


def draw(name, size=20_000):
    """Draw from PyMC itself, so that its parametrisation is what is tested."""
    variable = getattr(pm, name).dist(**TRUTHS[name], size=size)
    return pm.draw(variable, random_seed=0, mode="FAST_COMPILE")


def assert_recovers(fit, truth):
    assert fit.converged
    z = (fit.params - pd.Series(truth)[fit.params.index]) / fit.std_errors
    assert (z.abs() < 4).all(), z


@pytest.mark.filterwarnings("ignore:The solution leaves.*the fitted (Uniform|Pareto) covers")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_recovers_its_parameters(name):
    truth, y, distribution = TRUTHS[name], draw(name), getattr(pm, name)
    trials = {"n": truth["n"]} if "n" in truth else {}
    fit = pmm.mom(distribution, y, fixed=trials, moments=BOUNDED.get(name))
    assert_recovers(fit, truth)
    assert list(fit.initvals) == [parameter for parameter in truth if parameter != "n"]
    assert (fit.moments["gap"].abs() < 1e-6 * fit.moments["std_error"]).all()
    by_model = pmm.mom(distribution, y, fixed=trials, moments=BOUNDED.get(name), covariance="model")
    by_sample = pmm.mom(
        distribution, y, fixed=trials, moments=BOUNDED.get(name), covariance="robust"
    )
    assert by_model.details["covariance"] == "model"
    # The sample's eighth moment is the noisiest that enters.
    np.testing.assert_allclose(by_model.std_errors, by_sample.std_errors, rtol=0.3)
    if len(fit.params) > 1 and name not in BOUNDED:
        for parameter in fit.params.index:
            held = pmm.mom(distribution, y, fixed=trials | {parameter: truth[parameter]})
            assert_recovers(held, truth)


def test_inverse_gamma_by_the_delta_method():
    y = draw("InverseGamma", 2000)
    m1, m2 = y.mean(), np.mean(y**2)
    variance = m2 - m1**2
    slopes = np.array([[2 * m1 * m2, -(m1**2)], [m2 * (m2 + m1**2), -(m1**3)]]) / variance**2
    fit = pmm.mom(pm.InverseGamma, y, covariance="robust")
    np.testing.assert_allclose(fit.params, [(2 * m2 - m1**2) / variance, m1 * m2 / variance])
    expected = slopes @ np.cov(y, y**2, bias=True) @ slopes.T / len(y)
    np.testing.assert_allclose(fit.cov, expected, rtol=1e-4)
    assert_same_fit(pmm.mom(pm.InverseGamma, y, moments=[1, 2], covariance="robust"), fit)
    alpha, beta = fit.params
    m3 = m2 * beta / (alpha - 3)
    m4 = m3 * beta / (alpha - 4)
    implied = np.array([[variance, m3 - m1 * m2], [m3 - m1 * m2, m4 - m2**2]])
    expected = slopes @ implied @ slopes.T / len(y)
    np.testing.assert_allclose(pmm.mom(pm.InverseGamma, y).cov, expected, rtol=1e-4)


def test_errors_follow_data_that_vary_more_than_the_model():
    y = draw("NegativeBinomial", 300)
    fit = pmm.mom(pm.Poisson, y)
    assert fit.details["covariance"] == "robust"
    assert fit.std_errors["mu"] == pytest.approx(np.sqrt(y.var() / 300))
    trusting = pmm.mom(pm.Poisson, y, covariance="model")
    assert trusting.std_errors["mu"] == pytest.approx(np.sqrt(y.mean() / 300))


@pytest.mark.parametrize("alpha", [0.7, 1.5, 3])
def test_moments_that_do_not_exist_and_the_remedy(alpha):
    y = 2 / np.random.default_rng(0).gamma(alpha, size=5000)
    with pytest.warns(pmm.MomentsWarning, match="may not exist.*alpha above 4"):
        fit = pmm.mom(pm.InverseGamma, y)
    assert fit.params["alpha"] > 2
    assert fit.std_errors.isna().all()
    assert "may not exist" in fit.summary()
    shape, _, scale = stats.gamma.fit(1 / y, floc=0)
    sufficient = pmm.mom(pm.InverseGamma, y, moments=["log", -1])
    np.testing.assert_allclose(sufficient.params, [shape, 1 / scale], rtol=1e-6)


def test_a_fixed_mean_gives_the_spread_about_it():
    y = draw("Normal", 50)
    fit = pmm.mom(pm.Normal, y, fixed={"mu": -2})
    assert fit.params["sigma"] == pytest.approx(np.sqrt(np.mean((y + 2) ** 2)))


def test_chosen_moments():
    y = draw("ZeroInflatedPoisson")
    moments = {"mean": 1, "zeros": lambda y: y == 0, "root": 0.5}
    fit = pmm.mom(pm.ZeroInflatedPoisson, y, moments=moments)
    assert_recovers(fit, TRUTHS["ZeroInflatedPoisson"])
    assert list(fit.moments.index) == list(moments)
    assert fit.j_test.pvalue > 0.001
    assert pmm.mom(pm.Poisson, y, moments=2).j_test.pvalue < 1e-10
    y = draw("Exponential", 500)
    fit = pmm.mom(pm.Exponential, y, moments=[lambda y: y > 0.3])
    share = np.mean(y > 0.3)
    assert fit.params["lam"] == pytest.approx(-np.log(share) / 0.3)
    assert fit.std_errors["lam"] == pytest.approx(
        np.sqrt((1 - share) / share / 500) / 0.3, rel=1e-3
    )


@pytest.mark.parametrize("units", [1e-9, 1e9])
@pytest.mark.parametrize("moments", [None, 3, [1, "log", 2]])
def test_units(units, moments):
    y = draw("Weibull", 500)
    scaled = pmm.mom(pm.Weibull, y * units, moments=moments)
    assert_same_fit(scaled, pmm.mom(pm.Weibull, y, moments=moments), np.array([1, units]))


def test_a_huge_mean():
    y = draw("Gumbel", 500)
    shifted, plain = pmm.mom(pm.Gumbel, y + 1e9), pmm.mom(pm.Gumbel, y)
    np.testing.assert_allclose(shifted.params - [1e9, 0], plain.params, rtol=1e-5)
    np.testing.assert_allclose(shifted.std_errors, plain.std_errors, rtol=1e-4)


def test_data_as_people_hold_it():
    y = draw("NegativeBinomial", 300)
    plain = pmm.mom(pm.NegativeBinomial, y.astype(float))
    for held in (
        y.tolist(),
        y.astype("uint8"),
        y.astype("float32"),
        pd.DataFrame({"y": y}, dtype="Int64"),
    ):
        assert_same_fit(pmm.mom(pm.NegativeBinomial, held), plain, tolerance=1e-9)


def test_a_fitted_support_that_excludes_data():
    with pytest.warns(pmm.MomentsWarning, match="data run from 0 to 10"):
        pmm.mom(pm.Uniform, [0, 1, 1, 1, 2, 2, 10])


@pytest.mark.parametrize(
    ("distribution", "data", "options", "message"),
    [
        (pm.NegativeBinomial, [3, 4, 4, 5, 4], {}, "leaves the parameter space.*variance above"),
        (pm.NegativeBinomial, [3, 4, 4, 5, 4], {"moments": [1, 2]}, "leaves the parameter space"),
        (pm.NegativeBinomial, [3, 4, 4, 5, 4], {"fixed": {"mu": 4}}, "leaves the parameter space"),
        (pm.ZeroInflatedPoisson, [3, 4, 4, 5, 4], {}, "psi=1.2"),
        (pm.ZeroInflatedPoisson, [3, 4, 4, 5, 4], {"fixed": {"mu": 2}}, "leaves the parameter"),
        (pm.StudentT, np.arange(20), {}, "leaves the parameter space.*kurtosis"),
        (pm.Cauchy, [1, 2, 4, 8], {}, "moments do not exist"),
        (pm.StudentT, [1, 2, 4, 8], {"fixed": {"nu": 2}}, "moments do not exist"),
        (pm.Gamma, [0.001, 0.1, 0.1, 9], {"moments": [1, -1]}, r"no finite expectation for y\^-1"),
        (pm.Gamma, [1, -2, 3], {}, "support"),
        (pm.Gamma, [1, np.nan, 3], {}, "missing"),
        (pm.Gamma, [2, 2, 2], {}, "do not vary"),
        (pm.Gamma, np.ones((3, 2)), {}, "one column"),
        (pm.Gamma, [0, 1, 2], {"moments": [1, "log"]}, r"log\(y\)"),
        (pm.Gamma, [1, 2, 4], {"moments": 10**9}, "the limit is 20"),
        (pm.Gamma, [1, 2, 4], {"moments": [1]}, "Too few moments"),
        (pm.Gamma, [1, 2, 4], {"moments": [1, np.mean]}, "Do not average"),
        (pm.Gamma, [1, 2, 4], {"moments": [1, "sqrt"]}, "non-zero power"),
        (pm.Gamma, [1, 2, 4], {"fixed": {"mu": 1}}, "Cannot fix 'mu'"),
        (pm.Gamma, [1, 2, 4], {"fixed": {"alpha": -1}}, "alpha must be"),
        (pm.Poisson, [1, 2.5], {}, "whole numbers"),
        (pm.Poisson, [1, 2], {"fixed": {"mu": 1}}, "Every parameter"),
        (pm.Binomial, [1, 2], {}, "number of trials"),
        (pm.Binomial, [1, 5], {"fixed": {"n": 4}}, "0 to 4"),
        (pm.Dirichlet, [1, 2], {}, "cannot fit 'Dirichlet'"),
    ],
)
def test_refusals(distribution, data, options, message):
    with pytest.raises(ValueError, match=message):
        pmm.mom(distribution, data, **options)
