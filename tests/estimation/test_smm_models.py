"""Simulated moments on PyMC models, and the starting values and proposals that they give."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.initial_point import make_initial_point_fn

import pymc_moments as pmm
from examples import influenza
from tests.toys import DATA, noisy, normal_posterior, toy

NOISE = 4 / np.sqrt(500)


def fit_validly(model, **options):
    """Fit, and check that PyMC can start from the result."""
    fit = pmm.smm(model=model, random_seed=1, **options)
    point = make_initial_point_fn(model=model, overrides=fit.initvals, return_transformed=True)(0)
    assert all(np.isfinite(value).all() for value in point.values())
    exact = [rv for rv in model.basic_RVs if not hasattr(rv.owner.op, "definition")]
    logp = model.compile_fn(
        model.logp(exact + model.potentials),
        inputs=model.value_vars,
        mode="FAST_COMPILE",
        on_unused_input="ignore",
    )
    assert np.isfinite(logp(point))
    flat = np.concatenate([np.ravel(value) for value in fit.initvals.values()])
    np.testing.assert_allclose(fit.params, flat[: len(fit.params)], rtol=1e-12)
    return fit


def assert_near(fit, expected, errors=NOISE):
    assert fit.converged
    assert (np.abs(fit.params - expected) < errors * fit.std_errors).all(), fit


@pytest.mark.parametrize("kind", [pmm.ABC, pmm.SyntheticLikelihood])
def test_the_toy(kind):
    fit = fit_validly(toy(kind=kind))
    assert_near(fit, DATA.mean())
    assert fit.std_errors["mu"] == pytest.approx(0.2, rel=0.07)


def test_a_summary_replaces_the_likelihoods_own_on_the_current_data():
    with pm.Model() as model:
        mu, data = pm.Normal("mu", 0, 0.1), pm.Data("data", np.zeros(25))
        simulate = pmm.batched(lambda rng, mu: rng.normal(mu[:, None], 1, (len(mu), 25)))
        pmm.ABC("y", simulate, mu, summary=np.std, observed=data, record="summary")
        pm.set_data({"data": DATA})
    # The estimate is nine of the prior's standard deviations out: priors do not pull.
    assert_near(fit_validly(model, summary=pmm.summaries.mean()), DATA.mean())


def test_the_boarding_school_outbreak():
    fit = fit_validly(influenza.build_model())
    assert fit.converged
    assert 3 < fit.params["beta"] / fit.params["gamma"] < 4.6
    assert (fit.std_errors < 0.15 * fit.params).all()


def test_an_ordinary_regression_needs_no_summary():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(100), 1e4 * rng.normal(size=100)]
    y = X @ [1, 2e-4] + rng.normal(0, 0.5, 100)
    with pm.Model(coords={"term": ["level", "slope"]}) as model:
        b = pm.Flat("b", dims="term")
        pm.Normal("y", b[0] + b[1] * X[:, 1], pm.HalfFlat("sd"), observed=y)
    fit = fit_validly(model)
    coefficients, (squares,), *_ = np.linalg.lstsq(X, y)
    sd = np.sqrt(squares / 98)
    assert list(fit.params.index) == ["b[level]", "b[slope]", "sd"]
    assert_near(fit, [*coefficients, sd], errors=0.7)
    errors = sd * np.sqrt([*np.diag(np.linalg.inv(X.T @ X)), 1 / 200])
    np.testing.assert_allclose(fit.std_errors, errors, rtol=0.15)


def test_simplex_ordered_and_integer_parameters_with_several_likelihoods():
    counts = np.array([60, 20, 120])
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", np.ones(3))
        cuts = pm.Normal(
            "cuts", 0, 3, shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
        )
        size = pm.DiscreteUniform("size", 1, 60)
        draw = pmm.batched(lambda rng, p: rng.multinomial(200, p)[:, :2])
        pmm.ABC("counts", draw, shares, observed=counts[:2])
        pmm.ABC("levels", noisy(0.1), cuts, observed=[-1.0, 2.0])
        pm.Normal("weight", 2.0 * size, 3, observed=34.2)
    fit = fit_validly(model)
    assert_near(fit, [*counts / 200, -1, 2, 17])
    assert fit.initvals["size"].dtype.kind == "i"
    binomial = np.sqrt(counts * (1 - counts / 200)) / 200
    np.testing.assert_allclose(fit.std_errors, [*binomial, 0.1, 0.1, 1.5], rtol=0.15)
    assert fit.moment_names[0] == "counts: statistic[0]"


def test_estimates_on_bounds_are_named_and_still_start_a_sampler():
    with pm.Model() as model:
        inputs = [
            pm.Uniform("top", 0, 1),
            pm.HalfNormal("zero"),
            pm.Uniform("raw", 0, 1, default_transform=None),
            pm.Bernoulli("flag", 0.5),
            pm.Normal("free"),
        ]
        pmm.ABC("y", noisy(0.1), pt.stack(inputs), observed=[1.5, -0.5, 1.5, 1.5, 0.3])
    with pytest.warns(pmm.MomentsWarning, match="estimate of top, zero, raw is on a bound"):
        fit = fit_validly(model)
    assert fit.converged
    np.testing.assert_allclose(fit.params[:4], [1, 0, 1, 1], atol=2e-3)
    assert fit.params["free"] == pytest.approx(0.3, abs=0.05)


def test_the_search_slides_along_a_potential():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, 2, shape=2)
        pm.Potential("triangle", pt.switch(theta.sum() < 1, 0, -np.inf))

        @pmm.batched
        def simulate(rng, theta):
            assert (theta.sum(axis=1) < 1).all()
            return noisy(0.1)(rng, theta)

        pmm.ABC("y", simulate, theta, observed=[1.5, -0.1])
    with pytest.warns(pmm.MomentsWarning, match="on a bound"):
        assert_near(fit_validly(model), [1.3, -0.3], errors=0.4)


def test_counts_that_are_all_zero_put_the_rate_at_its_bound():
    with pm.Model() as model:
        pm.Poisson("y", pm.Exponential("rate"), observed=np.zeros(30, int))
    with pytest.warns(pmm.MomentsWarning):
        assert 0 < fit_validly(model).params["rate"] < 1e-3


def test_variables_that_feed_no_data_get_values_that_suit_the_estimates():
    with pm.Model() as model:
        most = pm.DiscreteUniform("most", 1, 40)
        pm.Normal("spare")
        size = pm.DiscreteUniform("size", 1, most)
        pmm.ABC("y", noisy(0.2), size, observed=26.0)
    fit = fit_validly(model)
    assert fit.params.to_dict() == {"size": 26}
    assert list(fit.initvals) == ["size", "most", "spare"]


def test_the_estimate_starts_pm_sample():
    with toy(epsilon=0.2, kernel="gaussian"):
        initvals = pmm.smm(random_seed=1).initvals
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        idata = pm.sample(200, tune=50, initvals=initvals, random_seed=1, **options)
    mean, sd = normal_posterior(DATA.mean(), 0.08)
    assert idata.posterior["mu"].mean() == pytest.approx(mean, abs=4 * sd / np.sqrt(100))


def test_the_estimate_is_a_proposal_for_importance_sampling():
    with pm.Model():
        pm.Normal("spare", 5, 2)
        theta = pm.Normal("theta", 0, 3, shape=2)
        pmm.ABC("y", noisy(0.1), theta, observed=[1, -2], kernel="gaussian", epsilon=0.1)
        fit = pmm.smm(random_seed=1)
        idata = pmm.sample_abc(method="importance", proposal=fit, random_seed=1, progressbar=False)
    draws, (mean, sd) = idata.posterior, normal_posterior(np.array([1, -2]), 0.02)
    np.testing.assert_allclose(draws["theta"].mean(("chain", "draw")), mean, atol=4 * sd / 22)
    assert draws["spare"].mean() == pytest.approx(5, abs=4 * 2 / 22)
    # The prior would need about 400,000.
    assert idata.attrs["n_simulations"] < 30_000


def test_bad_models_and_options_are_refused():
    with pm.Model():
        mu = pm.HalfNormal("mu")
        with pytest.raises(ValueError, match="needs an observed variable"):
            pmm.smm()
        pm.CustomDist("y", mu, logp=lambda value, mu: -((value - mu) ** 2), observed=DATA)
        with pytest.raises(ValueError, match="cannot draw from the likelihood of 'y'"):
            pmm.smm()
        with pytest.raises(ValueError, match=r"summary names \['z'\]"):
            pmm.smm(summary={"z": np.mean})
        with pytest.raises(ValueError, match="strictly inside the priors' support"):
            pmm.smm(start={"mu": -1})


def mixture(rng):
    means = pm.Normal(
        "means", 0, 5, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
    )
    y = rng.normal(np.where(rng.random(300) < 0.3, -2, 2))
    pm.NormalMixture("y", pm.Dirichlet("weights", [1, 1]), means, 1, observed=y)
    return [-2, 2, 0.3, 0.7]


def logistic(rng):
    x, b = rng.normal(size=200), pm.Normal("b", 0, 10, shape=2)
    pm.Bernoulli("y", logit_p=b[0] + b[1] * x, observed=rng.logistic(0.5 + x) > 0)
    return [0.5, 1]


def heavy_tails(rng):
    nu, mu, sd = pm.Gamma("nu", 2, 0.1), pm.Normal("mu", 0, 5), pm.HalfNormal("sd", 2)
    pm.StudentT("y", nu=nu, mu=mu, sigma=sd, observed=1 + rng.standard_t(2, 1000))
    return [2, 1, 1]


def categories(rng):
    shares = [0.1, 0.2, 0.3, 0.4]
    pm.Categorical("y", pm.Dirichlet("p", np.ones(4)), observed=rng.choice(4, 300, p=shares))
    return shares


def groups(rng):
    index = np.repeat(np.arange(6), 20)
    means = pm.Normal("means", pm.Normal("centre", 0, 5), pm.HalfNormal("spread", 3), shape=6)
    pm.Normal("y", means[index], pm.HalfNormal("sd", 2), observed=rng.normal(index, 1))
    return [*range(6), 1]


@pytest.mark.slow
@pytest.mark.parametrize("build", [mixture, logistic, heavy_tails, categories, groups])
def test_default_statistics_recover_ordinary_models(build):
    with pm.Model() as model:
        truth = build(np.random.default_rng(0))
    assert_near(fit_validly(model), truth, errors=4)
