"""Faults that other moment estimators have."""

import numpy as np
import pandas as pd
import pytest

import pymc_moments as pmm
from tests.estimation.problems import assert_same_fit, linear_iv, raw_gamma_moments

METHODS = ["one_step", "two_step", "iterated", "cue"]
y, X, Z = linear_iv(0)


def residuals(theta):
    return y - X @ theta


def moments(theta):
    return Z * residuals(theta)[:, None]


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("units", [1e3, 1e9, 1e-9])
def test_units_of_the_data(method, units, center):
    data = np.random.default_rng(1).gamma(3, 2, 500)
    options = {"method": method, "center": center}
    scaled = pmm.gmm(raw_gamma_moments(data * units), [1, units], **options)
    assert_same_fit(
        scaled, pmm.gmm(raw_gamma_moments(data), [1, 1], **options), np.array([1, units])
    )


def test_a_start_in_the_wrong_units():
    data = np.random.default_rng(1).gamma(3, 2, 500)
    scaled = pmm.gmm(raw_gamma_moments(data * 1000), [1, 1])
    assert_same_fit(scaled, pmm.gmm(raw_gamma_moments(data), [1, 1]), np.array([1, 1000]))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"covariance": "hac", "prewhite": True}])
def test_units_of_instruments_and_parameters(method, options):
    options = options | {"method": method}
    tools, units = np.array([1, 1e9, 1, 1e-9, 1e9]), np.array([1e-9, 1e9])
    plain = pmm.linear_gmm(y, X, Z, **options)
    assert_same_fit(pmm.linear_gmm(y, X / units, Z * tools, **options), plain, units)
    fit = pmm.gmm(lambda b: residuals(b / units), [0, 0], instruments=Z * tools, **options)
    assert_same_fit(fit, plain, units)
    fit = pmm.gmm(lambda b: moments(b / units) * tools, [0, 0], **options)
    assert_same_fit(fit, pmm.gmm(moments, [0, 0], **options), units)


def test_each_column_is_centred():
    data = np.random.default_rng(2).normal([0, 0.5, -1], size=(200, 3))
    fit = pmm.gmm(lambda mu: data - mu, [0.0])
    precision, means = np.linalg.inv(np.cov(data.T, bias=True)), data.mean(axis=0)
    expected = precision.sum(axis=0) @ means / precision.sum()
    assert fit.params.iloc[0] == pytest.approx(expected)
    assert fit.std_errors.iloc[0] == pytest.approx((200 * precision.sum()) ** -0.5)
    assert fit.j_test.statistic == pytest.approx(
        200 * (means - expected) @ precision @ (means - expected)
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda g: g.mean(axis=0),
        lambda g: g.mean(axis=0, keepdims=True),
        lambda g: np.broadcast_to(g.mean(axis=0), g.shape),
        lambda g: pd.DataFrame(g).mean(),
        lambda g: dict(enumerate(g.mean(axis=0))),
        lambda g: g.T,
    ],
)
def test_means_in_place_of_rows_are_refused(spoil):
    with pytest.raises(ValueError, match="average"):
        pmm.gmm(lambda theta: spoil(moments(theta)), [0, 0])


def test_identity_weights_have_sandwich_errors_and_no_j():
    fit = pmm.gmm(moments, [0, 0], method="one_step", weights="identity")
    G = Z.T @ X / len(y)
    bread = np.linalg.pinv(G)
    theta = bread @ (Z.T @ y / len(y))
    np.testing.assert_allclose(fit.params, theta, rtol=1e-7)
    expected = bread @ np.cov(moments(theta).T, bias=True) @ bread.T / len(y)
    np.testing.assert_allclose(fit.cov, expected, rtol=1e-5)
    assert np.isnan(fit.j_test.statistic)
    assert np.isnan(fit.j_test.pvalue)
    assert "efficient weights" in fit.j_test.reason


@pytest.mark.parametrize("method", METHODS)
def test_repeated_rows_clustered_by_row(method):
    rows = np.random.default_rng(3).permutation(np.repeat(np.arange(len(y)), 5))
    labels = [f"row {row}" for row in rows]
    fit = pmm.linear_gmm(
        y[rows], X[rows], Z[rows], method=method, covariance="cluster", clusters=labels
    )
    assert_same_fit(fit, pmm.linear_gmm(y, X, Z, method=method))


@pytest.mark.parametrize("method", METHODS)
def test_every_option_changes_the_result(method):
    hac = {"covariance": "hac", "bandwidth": 4}
    variants = [
        {},
        {"center": False},
        {"covariance": "homoskedastic"},
        {"covariance": "cluster", "clusters": np.arange(len(y)) // 4},
        {"covariance": "cluster", "clusters": np.arange(len(y)) // 8},
        hac,
        hac | {"bandwidth": 8},
        hac | {"bandwidth": "auto"},
        hac | {"bandwidth": "andrews"},
        hac | {"kernel": "parzen"},
        hac | {"kernel": "quadratic_spectral"},
        hac | {"prewhite": True},
    ]
    # Iterated and continuously updated fits forget their first step, by definition.
    variants += [{"weights": [1, 2, 3, 4, 5]}] * (method in ("one_step", "two_step"))
    variants += [{"rank": 0}, {"rank": 1}] * (method in ("two_step", "iterated"))
    results = []
    for options in variants:
        fit = pmm.gmm(residuals, [0, 0], instruments=Z, method=method, **options)
        assert_same_fit(fit, pmm.linear_gmm(y, X, Z, method=method, **options))
        results.append(np.r_[fit.params, fit.std_errors, fit.moments["z"]])
    for index, result in enumerate(results):
        assert not any(np.allclose(result, other, rtol=1e-6, atol=0) for other in results[:index])


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "parzen"},
        {"bandwidth": 3},
        {"prewhite": True},
        {"clusters": np.arange(400) // 4},
        {"covariance": "cluster"},
        {"covariance": "homoskedastic"},
        {"weights": "2sls"},
        {"rank": 1, "method": "cue"},
        {"rank": 1, "method": "one_step"},
        {"rank": 1, "covariance": "hac", "prewhite": True},
    ],
)
def test_options_without_effect_are_refused(options):
    with pytest.raises(ValueError, match="|".join(options)):
        pmm.gmm(moments, [0, 0], **options)


@pytest.mark.parametrize("method", METHODS)
def test_a_duplicated_moment_is_named_and_not_counted(method):
    tools = pd.DataFrame(Z, columns=list("abcde")).assign(again=3 * Z[:, 1] - Z[:, 2])
    with pytest.warns(pmm.MomentsWarning, match="Redundant.*again"):
        fit = pmm.linear_gmm(y, X, tools, method=method)
    assert_same_fit(fit, pmm.linear_gmm(y, X, Z, method=method))
    with pytest.warns(pmm.MomentsWarning, match="Redundant.*again"):
        fit = pmm.gmm(lambda b: tools.mul(residuals(b), axis=0), [0, 0], method=method)
    assert_same_fit(fit, pmm.gmm(moments, [0, 0], method=method))
    assert fit.identification.redundant == ("again",)
    assert fit.j_test.df == 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("slope", "lost"),
    [
        (lambda p: p["b"] + p["c"], ("b", "c")),
        (lambda p: p["b"] * np.exp(p["c"]), ("b", "c")),
        (lambda p: p["b"], ("c",)),
    ],
)
def test_an_unidentified_parameter_is_named(method, slope, lost):
    start = {"a": 0, "b": 1, "c": 0.5}
    with pytest.warns(pmm.MomentsWarning, match=f"do not identify {', '.join(lost)}:"):
        fit = pmm.gmm(lambda p: residuals([p["a"], slope(p)]), start, instruments=Z, method=method)
    plain = pmm.linear_gmm(y, X, Z, method=method)
    assert fit.identification.unidentified == lost
    assert fit.std_errors[list(lost)].isna().all()
    assert fit.std_errors["a"] == pytest.approx(plain.std_errors.iloc[0], rel=1e-4)
    assert fit.j_test.df == 3
    np.testing.assert_allclose(fit.j_test.statistic, plain.j_test.statistic, rtol=1e-4)


def test_collinear_regressors_are_named():
    regressors = pd.DataFrame({"one": 1.0, "x": X[:, 1], "twice": 2 * X[:, 1]})
    with pytest.warns(pmm.MomentsWarning, match="do not identify x, twice"):
        assert pmm.linear_gmm(y, regressors, Z).j_test.df == 3


def test_too_few_moments():
    with pytest.raises(ValueError, match="1 cannot identify 2"):
        pmm.linear_gmm(y, X, Z[:, :1])


@pytest.mark.parametrize("bounds", [None, (0, 100)])
@pytest.mark.parametrize("method", METHODS)
def test_an_iteration_limit_of_one(method, bounds):
    data = np.random.default_rng(1).gamma(3, 2, 500)
    with pytest.warns(pmm.MomentsWarning, match="did not converge.*max_iter=1"):
        fit = pmm.gmm(raw_gamma_moments(data), [1, 1], method=method, max_iter=1, bounds=bounds)
    assert fit.converged is False
    assert np.isnan(fit.j_test.pvalue)


def test_a_start_outside_the_bounds():
    with pytest.raises(ValueError, match=r"theta\[1\] is outside its bounds"):
        pmm.gmm(moments, [0, 0], bounds=[(None, None), (1, 3)])


def test_every_element_is_labelled():
    data = np.random.default_rng(4).normal(np.arange(7), size=(50, 7))
    start = {"a": 0, "b": np.zeros(2), "c": np.zeros((2, 2))}
    fit = pmm.gmm(lambda p: data - np.r_[p["a"], p["b"], p["c"].ravel()], start)
    labels = ["a", "b[0]", "b[1]", "c[0, 0]", "c[0, 1]", "c[1, 0]", "c[1, 1]"]
    assert list(fit.params.index) == labels
    assert all(label in fit.summary() for label in labels)
    np.testing.assert_allclose(fit.initvals["c"], data.mean(axis=0)[3:].reshape(2, 2))
    assert np.shape(fit.initvals["a"]) == ()


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.filterwarnings("ignore:The instruments are weak")
def test_difference_in_j_is_never_negative(method):
    naive = []
    for seed in range(40):
        data = linear_iv(seed, n_rows=60)
        fit = pmm.linear_gmm(*data, method=method)
        test = fit.difference_test("z[4]")
        assert 0 < test.statistic <= fit.j_test.statistic
        assert test.df == 1
        if method == "two_step":
            nested = pmm.linear_gmm(*data[:2], data[2][:, :4])
            naive.append(fit.j_test.statistic - nested.j_test.statistic)
    assert method != "two_step" or min(naive) < 0
