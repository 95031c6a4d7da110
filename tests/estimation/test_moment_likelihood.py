import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_moments as pmm
from examples import euler, mroz
from pymc_moments.model.moment_distance import UpdatedDistance
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from tests.estimation.problems import linear_iv

y, X, Z = linear_iv(0)
POINT = np.array([0.9, 2.1])


def rows(beta, response=y):
    return Z * (response - X @ beta)[:, None]


def build(instruments=Z, response=lambda: y, **options):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 100, shape=2)
        pmm.MomentLikelihood("iv", (response() - X @ beta)[:, None] * instruments, **options)
    return model


def log_likelihood(model, beta=POINT):
    return model.compile_logp(model.potentials, mode="FAST_COMPILE")({"beta": beta})


def expected(here, there, rule=CovarianceRule()):  # noqa: B008
    mean = here.mean(axis=0)
    return -mean @ np.linalg.solve(rule(there).dense(), mean) / 2


def rule_of(options):
    return CovarianceRule(**{key.replace("covariance", "kind"): x for key, x in options.items()})


RULES = [
    {},
    {"center": False},
    {"covariance": "cluster", "clusters": np.arange(400) % 37},
    {"covariance": "hac", "bandwidth": 4.5},
    {"covariance": "hac", "bandwidth": 3, "kernel": "quadratic_spectral", "prewhite": True},
]


@pytest.mark.parametrize("options", RULES)
def test_fixed_and_updated_weights(options):
    rule = rule_of(options)
    estimate = pmm.gmm(rows, [0, 0], **options).params.to_numpy()
    for choice, there in [
        ({}, estimate),
        ({"at": {"beta": [1, 2]}}, [1, 2]),
        ({"weights": "cue"}, POINT),
    ]:
        value = log_likelihood(build(**options, **choice))
        assert value == pytest.approx(expected(rows(POINT), rows(there), rule), rel=1e-6)


def expected_gradient(rule, response=y):
    def value(beta):
        return expected(*[rows(beta, response)] * 2, rule)

    return np.array([value(POINT + d) - value(POINT - d) for d in 1e-6 * np.eye(2)]) / 2e-6


@pytest.mark.parametrize("options", RULES)
def test_the_gradient_of_updated_weights(options):
    model = build(weights="cue", **options)
    gradient = model.compile_dlogp(mode="FAST_COMPILE")({"beta": POINT}) + POINT / 100**2
    np.testing.assert_allclose(gradient, expected_gradient(rule_of(options)), rtol=1e-5)


@pytest.mark.parametrize("options", RULES)
@pytest.mark.parametrize("is_fixed", [np.array(False), np.array(True)])
def test_the_graph_for_jax_agrees_with_numpy(options, is_fixed):
    moments = pt.dmatrix()
    node = UpdatedDistance(rule_of(options), len(y), np.tri(5))(moments, is_fixed).owner
    outputs = node.outputs + node.op.written_out(moments, is_fixed)
    values = pytensor.function([moments], outputs, mode="FAST_COMPILE")(rows(POINT))
    np.testing.assert_allclose(values[0], values[2])
    np.testing.assert_allclose(values[1], values[3], atol=1e-10)


def test_second_derivatives_of_updated_weights():
    beta = pt.dvector()
    moments = (y - X @ beta)[:, None] * Z
    distance = UpdatedDistance(CovarianceRule(), len(y), np.eye(5))(moments, np.array(False))
    gradient = pytensor.grad(distance, beta)
    outputs = [gradient, pytensor.grad(gradient[0], beta)]
    function, step = pytensor.function([beta], outputs, mode="FAST_COMPILE"), np.array([1e-6, 0])
    change = function(POINT + step)[0] - function(POINT - step)[0]
    np.testing.assert_allclose(function(POINT)[1], change / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_a_covariance_without_an_inverse_gives_an_infinite_distance(value):
    moments = pt.constant(np.c_[y, np.full(len(y), value)])
    distance = UpdatedDistance(CovarianceRule(), len(y), np.eye(2))(moments, np.array(False))
    assert distance.eval(mode="FAST_COMPILE") == np.inf


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_hac_weights_on_changing_data_in_compiled_backends(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    options = {"covariance": "hac", "bandwidth": 4.5}
    rule, model = rule_of(options), build(response=lambda: pm.Data("y", y), **options)
    logp = model.logp(model.potentials)
    function = model.compile_fn([logp, pytensor.grad(logp, model.value_vars[0])], mode=mode)
    assert function({"beta": POINT})[0] == pytest.approx(log_likelihood(build(**options)))
    pm.set_data({"y": 3 * y}, model=model)
    value, gradient = function({"beta": POINT})
    assert value == pytest.approx(expected(*[rows(POINT, 3 * y)] * 2, rule))
    np.testing.assert_allclose(gradient, expected_gradient(rule, 3 * y), rtol=1e-5)


def test_a_weight_matrix():
    W, mean = np.eye(5) + 0.5, rows(POINT).mean(axis=0)
    assert log_likelihood(build(weights=W)) == pytest.approx(-len(y) / 2 * mean @ W @ mean)


@pytest.mark.parametrize("weights", ["fixed", "cue"])
def test_units_and_redundant_moments(weights):
    plain = log_likelihood(build(weights=weights))
    scaled = build(Z * [1, 1e9, 1e-9, 1, 1], weights=weights)
    assert log_likelihood(scaled) == pytest.approx(plain)
    with pytest.warns(pmm.MomentsWarning, match="Redundant.*column 5"):
        doubled = build(np.c_[Z, 2 * Z[:, 1]], weights=weights)
    assert log_likelihood(doubled) == pytest.approx(plain)


@pytest.mark.parametrize("at", [None, {"beta": [1, 2]}])
def test_new_data_never_meet_old_weights(at):
    model = build(response=lambda: pm.Data("y", y), at=at)
    assert log_likelihood(model) == pytest.approx(log_likelihood(build(at=at)))
    pm.set_data({"y": 3 * y}, model=model)
    assert log_likelihood(model) == pytest.approx(expected(*[rows(POINT, 3 * y)] * 2))


def test_new_rows_and_new_values_of_an_observed_variable_are_noticed():
    fixed = log_likelihood(build())
    with pm.Model() as model:
        beta, table = pm.Normal("beta", 0, 100, shape=2), pm.Data("table", np.c_[X, Z])
        response = pm.Normal("response", observed=pm.Data("y", y))
        pmm.MomentLikelihood("iv", (response - table[:, :2] @ beta)[:, None] * table[:, 2:])
        assert log_likelihood(model) == pytest.approx(fixed)
        pm.set_data({"y": 3 * y})
        assert log_likelihood(model) == pytest.approx(expected(*[rows(POINT, 3 * y)] * 2))
        pm.set_data({"y": y[:300], "table": table.get_value()[:300]})
        assert log_likelihood(model) == pytest.approx(expected(*[rows(POINT)[:300]] * 2))


def test_more_parameters_than_moments():
    assert log_likelihood(build(Z[:, 1:2])) == pytest.approx(expected(*[rows(POINT)[:, 1:2]] * 2))


def test_nuts_matches_gmm_from_a_start_far_away():
    data = np.random.default_rng(0).normal(20, 3, 2000)

    def conditions(mu, sigma):
        return [data - mu, (data - mu) ** 2 - sigma**2, (data - mu) ** 3]

    fit = pmm.gmm(
        lambda p: np.column_stack(conditions(**p)),
        {"mu": 0, "sigma": 1},
        bounds={"sigma": (0, None)},
    )
    with pm.Model():
        gaps = conditions(pm.Normal("mu", 0, 100), pm.HalfNormal("sigma", 30))
        pmm.MomentLikelihood("fit", pt.stack(gaps, axis=1))
        idata = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False, nuts_sampler="pymc")
    assert_posterior_matches(idata, fit)


def assert_posterior_matches(idata, fit, slack=0.0):
    table = az.summary(idata, round_to="none").loc[fit.params.index]
    allowed = slack * fit.std_errors
    assert ((table["mean"] - fit.params).abs() < 4 * table["mcse_mean"] + allowed).all()
    assert ((table["sd"] - fit.std_errors).abs() < 4 * table["mcse_sd"] + allowed).all()


@pytest.mark.slow
@pytest.mark.parametrize("example", [mroz, euler])
def test_examples(example, tmp_path):
    fit, idata = example.main(tmp_path, chains=2, cores=1, progressbar=False)
    # The priors and the re-estimated weights move the posterior a little.
    assert_posterior_matches(idata, fit, slack=0.3)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda g: g.mean(axis=0), {}, "Do not average"),
        (lambda g: g.mean(axis=0, keepdims=True), {}, "too few"),
        (lambda g: g.T, {}, "transposed"),
        (lambda g: Z, {}, "does not depend"),
        (lambda g: g + pm.Normal.dist(), {}, "must not be random"),
        (lambda g: g * np.where(y > 9, np.nan, 1)[:, None], {}, "not finite"),
        (
            lambda g: pt.concatenate([g, g[:1, :1] * np.ones((400, 1))], 1),
            {},
            "column 5 does not vary",
        ),
        (lambda g: g, {"at": {"b": 1}}, r"lacks \['beta'\]"),
        (lambda g: g, {"at": {"beta": 1}}, "shapes"),
        (lambda g: g, {"at": {"beta": [1, 2]}, "weights": "cue"}, "no effect"),
        (lambda g: g, {"weights": "identity"}, "Choose from"),
        (lambda g: g, {"weights": np.eye(4)}, r"\(5, 5\)"),
        (lambda g: g, {"bandwidth": 3}, "no effect"),
    ],
)
def test_refusals(make, options, message):
    with pm.Model():
        gaps = (y - X @ pm.Normal("beta", shape=2))[:, None] * Z
        with pytest.raises(ValueError, match=message):
            pmm.MomentLikelihood("iv", make(gaps), **options)
