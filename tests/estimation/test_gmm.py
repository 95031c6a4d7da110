import math
import tracemalloc

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pymc_moments as pmm
from pymc_moments.numerics.gmm.covariance import CovarianceRule
from tests.estimation.problems import assert_same_fit, linear_iv, raw_gamma_moments

y, X, Z = linear_iv(0)
counts = np.random.default_rng(0).poisson(np.exp(X @ [0.5, 0.2]))


def residuals(theta):
    return counts - np.exp(X @ theta)


def moments(theta):
    return Z * residuals(theta)[:, None]


def residual_slopes(theta):
    return -np.exp(X @ theta)[:, None] * X


@pytest.mark.parametrize("start", [[1, -0.3], [-3, 0.5], [4, 0]])
@pytest.mark.parametrize("method", ["one_step", "two_step"])
def test_the_start_leaves_no_trace(start, method):
    assert_same_fit(pmm.gmm(moments, start, method=method), pmm.gmm(moments, [0, 0], method=method))


def test_many_parameters_against_scipy():
    rng = np.random.default_rng(1)
    tools = np.c_[np.ones(2000), rng.normal(size=(2000, 11))]
    design = tools[:, :8]
    response = rng.poisson(np.exp(design @ np.linspace(0.8, -0.4, 8)))
    expected = optimize.least_squares(
        lambda b: tools.T @ (response - np.exp(design @ b)), np.zeros(8), ftol=1e-15, xtol=1e-15
    )
    options = {"instruments": tools, "method": "one_step", "weights": "identity"}
    for bounds in (None, (-5, 5)):
        fit = pmm.gmm(
            lambda b: response - np.exp(design @ b), np.zeros(8), bounds=bounds, **options
        )
        np.testing.assert_allclose((fit.params - expected.x) / fit.std_errors, 0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"covariance": "hac", "bandwidth": 3.5},
        {"covariance": "hac", "kernel": "quadratic_spectral", "prewhite": True},
        {"covariance": "cluster", "clusters": np.arange(400) % 37},
    ],
)
def test_cue_minimises_its_objective(options):
    defaults = {
        "center": True,
        "clusters": None,
        "kernel": None,
        "bandwidth": None,
        "prewhite": False,
    }
    rule = CovarianceRule.from_options(**defaults | options)

    def objective(theta):
        rows = moments(theta)
        return rows.mean(axis=0) @ np.linalg.solve(rule(rows).dense(), rows.mean(axis=0))

    fit = pmm.gmm(residuals, [0, 0], instruments=Z, method="cue", **options)
    expected = optimize.minimize(objective, [0.5, 0.2], method="Nelder-Mead", tol=1e-8)
    np.testing.assert_allclose((fit.params - expected.x) / fit.std_errors, 0, atol=1e-4)
    assert fit.j_test.statistic == pytest.approx(expected.fun)


@pytest.mark.parametrize("method", ["two_step", "cue"])
def test_each_form_of_jacobian(method):
    plain = pmm.gmm(residuals, [0, 0], instruments=Z, method=method)
    for jacobian in (residual_slopes, lambda b: Z.T @ residual_slopes(b) / len(Z)):
        assert_same_fit(
            pmm.gmm(residuals, [0, 0], instruments=Z, jacobian=jacobian, method=method), plain
        )
    by_row = pmm.gmm(
        moments,
        [0, 0],
        jacobian=lambda b: Z[:, :, None] * residual_slopes(b)[:, None],
        method=method,
    )
    assert_same_fit(by_row, pmm.gmm(moments, [0, 0], method=method))


@pytest.mark.parametrize(
    "spoil", [lambda G: -G, lambda G: G * 400, lambda G: G * [1, 1.1], lambda G: G.T]
)
def test_a_wrong_jacobian_is_refused(spoil):
    with pytest.raises(ValueError, match=r"jacobian (disagrees|must return)"):
        pmm.gmm(residuals, [0, 0], instruments=Z, jacobian=lambda b: spoil(residual_slopes(b)))


def test_pytensor_moments_have_an_exact_jacobian():
    fit = pmm.gmm(
        lambda p: counts - pt.exp(p["a"] + p["b"] * X[:, 1]), {"a": 0, "b": 0}, instruments=Z
    )
    assert_same_fit(fit, pmm.gmm(residuals, [0, 0], instruments=Z))
    exact = -Z.T @ residual_slopes(fit.params.to_numpy()) / len(Z)
    np.testing.assert_allclose(fit.jacobian, exact, rtol=1e-12)


@pytest.mark.parametrize("covariance", ["robust", "homoskedastic"])
def test_a_system_of_equations(covariance):
    other = X @ [-1.0, 0.5] + np.random.default_rng(5).normal(size=len(y)) + 0.5 * (y - X @ [1, 2])

    def errors(theta):
        return pd.DataFrame({"demand": y - X @ theta[:2], "supply": other - X @ theta[2:]})

    fit = pmm.gmm(errors, np.zeros(4), instruments=Z, covariance=covariance)
    assert fit.moments.index[5] == "supply:z[0]"
    first = np.concatenate([pmm.linear_gmm(v, X, Z, method="one_step").params for v in (y, other)])
    u = errors(first).to_numpy()
    S = np.kron(u.T @ u, Z.T @ Z)
    if covariance == "robust":
        S = np.cov(np.c_[Z * u[:, :1], Z * u[:, 1:]].T)
    G, W = np.kron(np.eye(2), Z.T @ X), np.linalg.inv(S)
    expected = np.linalg.solve(G.T @ W @ G, G.T @ W @ np.r_[Z.T @ y, Z.T @ other])
    np.testing.assert_allclose(fit.params, expected, rtol=1e-6)
    slopes = -np.kron(np.eye(2), X[:, None, :])
    exact = pmm.gmm(
        errors, np.zeros(4), instruments=Z, covariance=covariance, jacobian=lambda _: slopes
    )
    assert_same_fit(exact, fit)


@pytest.mark.parametrize("method", ["two_step", "iterated", "cue"])
def test_bounds(method):
    def guarded(p):
        assert 0 <= p["slope"] <= 0.15
        return residuals([p["level"], p["slope"]])

    options = {"instruments": Z, "method": method}
    loose = pmm.gmm(residuals, [0, 0], bounds=[(None, 5), (0, None)], **options)
    assert_same_fit(loose, pmm.gmm(residuals, [0, 0], **options))
    with pytest.warns(pmm.MomentsWarning, match="slope is on a bound"):
        fit = pmm.gmm(guarded, {"level": 0, "slope": 0.1}, bounds={"slope": (0, 0.15)}, **options)
    held = pmm.gmm(lambda level: residuals([level, 0.15]), 0.0, **options)
    assert fit.converged
    assert "bound" in fit.j_test.reason
    np.testing.assert_allclose(fit.params, [held.params.iloc[0], 0.15], atol=1e-5)


def test_linear_bounds():
    with pytest.warns(pmm.MomentsWarning, match=r"beta\[1\] is on a bound"):
        fit = pmm.linear_gmm(y, X, Z, bounds={"beta[1]": (2.5, None)})
    held = pmm.linear_gmm(y - 2.5 * X[:, 1], X[:, 0], Z)
    np.testing.assert_allclose(fit.params, [held.params.iloc[0], 2.5], atol=1e-5)


def test_the_search_steps_back_from_undefined_moments():
    data = np.random.default_rng(6).lognormal(-8, 1, 300)
    fit = pmm.gmm(lambda p: (np.log(data) - np.log(p["median"]))[:, None], {"median": 50})
    assert fit.params["median"] == pytest.approx(stats.gmean(data))
    fit = pmm.gmm(lambda p: (1 / data - math.exp(p[0]))[:, None], [-3.0])
    assert fit.params.iloc[0] == pytest.approx(np.log(np.mean(1 / data)))


def test_equations_without_a_root():
    with pytest.warns(pmm.MomentsWarning) as caught:
        fit = pmm.gmm(lambda p: (counts + p[0] ** 2)[:, None], [1.0])
    assert "set all moments to zero" in str(caught[0].message)
    assert not fit.converged


def test_a_perfect_fit_that_is_exactly_identified():
    fit = pmm.gmm(lambda b: X @ [1.0, 2.0] - X @ b, [0, 0], instruments=X)
    assert fit.converged
    np.testing.assert_allclose(fit.params, [1, 2])


def test_a_huge_location():
    data = np.random.default_rng(7).normal(size=500)

    def fit(shift):
        def conditions(p):
            gap = data + shift - p[0]
            return np.c_[gap, gap**2 - p[1] ** 2, gap**3]

        return pmm.gmm(conditions, [shift, 2])

    np.testing.assert_allclose(fit(1e7).params - [1e7, 0], fit(0).params, atol=1e-4)
    np.testing.assert_allclose(fit(1e7).std_errors, fit(0).std_errors, rtol=1e-3)


@pytest.mark.parametrize("n_rows", [2000, 200_000])
def test_moments_that_jump(n_rows):
    data = np.random.default_rng(8).normal(5, 2, n_rows)
    median_error = 2 * np.sqrt(np.pi / 2 / n_rows)
    fit = pmm.gmm(lambda q: (data[:, None] < q) - 0.5, [0.0])
    assert fit.params.iloc[0] == pytest.approx(np.median(data), abs=0.2 * median_error)
    # The density comes from about n^(2/3) rows.
    assert fit.std_errors.iloc[0] == pytest.approx(median_error, rel=3.3 * n_rows ** (-1 / 3))
    # A smooth moment must not hide the other's dependence on the parameter.
    mixed = pmm.gmm(lambda q: np.c_[data - q, (data < q) - 0.5], [0.0])
    assert mixed.std_errors.iloc[0] == pytest.approx(2 / np.sqrt(n_rows), rel=0.1)
    assert "jump" in mixed.summary()


def test_data_as_people_hold_it():
    whole = np.round(4 * Z).astype(int)
    plain = pmm.linear_gmm(counts.astype(float), X, whole.astype(float))
    frame = pd.DataFrame(whole).astype("Int64")
    assert_same_fit(pmm.linear_gmm(counts.tolist(), X.astype("float32"), frame), plain)
    labelled = pmm.gmm(
        lambda p: pd.Series(counts - p["a"] - p["b"] * X[:, 1]),
        pd.Series({"a": 0, "b": 0}),
        instruments=frame,
    )
    assert_same_fit(labelled, plain)
    assert list(labelled.initvals) == ["a", "b"]
    single = pmm.gmm(lambda b: residuals(b).astype("float32"), [0, 0], instruments=Z)
    assert_same_fit(single, pmm.gmm(residuals, [0, 0], instruments=Z), tolerance=1e-2)


def test_a_function_that_reuses_its_buffer_and_spoils_its_argument():
    buffer = np.empty(Z.shape)

    def careless(theta):
        buffer[:] = moments(theta)
        theta[:] = np.nan
        return buffer

    for method in ("two_step", "cue"):
        assert_same_fit(
            pmm.gmm(careless, [0, 0], method=method), pmm.gmm(moments, [0, 0], method=method)
        )


def test_weights_are_matched_by_label():
    tools = pd.DataFrame(Z, columns=list("abcde"))
    matrix = pd.DataFrame(np.diag([1.0, 2, 3, 4, 5]) + 0.5, tools.columns, tools.columns)
    shuffled = pmm.linear_gmm(y, X, tools, weights=matrix.iloc[::-1, ::-1], method="one_step")
    assert_same_fit(shuffled, pmm.linear_gmm(y, X, Z, weights=matrix.to_numpy(), method="one_step"))


def test_the_order_of_rows_and_moments_does_not_matter():
    data = np.random.default_rng(1).gamma(3, 2, 500)
    turned = pmm.gmm(lambda p: raw_gamma_moments(data[::-1])(p)[:, ::-1], [1, 1], center=False)
    assert_same_fit(turned, pmm.gmm(raw_gamma_moments(data), [1, 1], center=False))


def test_weak_instruments_are_reported():
    noise = np.c_[np.ones(len(y)), np.random.default_rng(9).normal(size=(len(y), 3))]
    with pytest.warns(pmm.MomentsWarning, match="instruments are weak"):
        pmm.linear_gmm(y, X, noise)


def test_a_dummy_for_one_row_is_named():
    dummy = np.arange(len(y)) == 7
    with pytest.raises(ValueError, match=r"z\[5\] does not vary"):
        pmm.linear_gmm(y, np.c_[X, dummy], np.c_[Z, dummy])


def test_low_rank_weights_need_no_full_matrix():
    n_rows, n_moments = 200, 5000
    rng = np.random.default_rng(10)
    loadings = rng.normal(size=(2, n_moments)) + 1
    data = 3 + rng.normal(size=(n_rows, 2)) @ loadings + rng.normal(size=(n_rows, n_moments))
    tracemalloc.start()
    fit = pmm.gmm(lambda mu: data - mu, 0.0, rank=2)
    fit.summary(), fit.moments, fit.sensitivity()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_moments**2 / 2
    totals = loadings.sum(axis=1)
    precision = n_moments - totals @ np.linalg.solve(np.eye(2) + loadings @ loadings.T, totals)
    assert fit.std_errors.iloc[0] == pytest.approx((n_rows * precision) ** -0.5, rel=0.25)
    assert abs(fit.params.iloc[0] - 3) < 3.3 * fit.std_errors.iloc[0]
    assert "low-rank" in fit.j_test.reason
    with pytest.raises(ValueError, match="pass rank="):
        pmm.gmm(lambda mu: data - mu, 0.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.where(np.arange(400) == 3, np.nan, y)}, "y has missing.*first in row 3"),
        ({"y": np.ma.masked_less(y, -5)}, "y has missing"),
        ({"Z": pd.DataFrame(Z).assign(k=pd.array([1] * 399 + [None]))}, "row 399; columns: k"),
        ({"X": pd.DataFrame({"state": ["a"] * 400})}, "X must be an array of numbers"),
        ({"y": y[:-1]}, "y has 399, X has 400"),
        ({"y": pd.Series(y)[::-1], "X": pd.DataFrame(X)}, "different pandas indexes"),
        ({"y": X}, "one column"),
        ({"method": "twostep"}, "Choose from"),
        ({"covariance": "hac", "bandwidth": 0}, "positive number"),
        ({"covariance": "cluster", "clusters": [1, 2]}, "clusters has 2"),
        ({"covariance": "cluster", "clusters": np.arange(400) % 4}, "4 clusters are too few"),
        ({"covariance": "cluster", "clusters": [None, *range(399)]}, "clusters is missing"),
        ({"weights": np.eye(4)}, r"\(5, 5\) matrix"),
        ({"weights": 2 - np.eye(5)}, "positive semi-definite"),
        ({"weights": np.tri(5)}, "symmetric"),
        ({"bounds": {"gamma": (0, 1)}}, "bounds names 'gamma'"),
        ({"bounds": [(1, 0), (0, 1)]}, "lower bound must be below"),
        ({"rank": 5}, "rank must be below 5"),
        ({"max_iter": 0}, "max_iter must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        pmm.linear_gmm(**{"y": y, "X": X, "Z": Z} | change)


@pytest.mark.parametrize("is_split", [True, False])
def test_nearly_collinear_parameters(is_split):
    rng = np.random.default_rng(11)
    year = rng.integers(1990, 2020, 1000)
    trend = np.c_[np.ones(1000), year, year**2]
    tools = np.c_[trend, rng.normal(size=1000)]
    response = 0.01 * (year - 2000) ** 2 + rng.normal(size=1000)
    if is_split:
        fit = pmm.gmm(lambda b: response - trend @ b, np.zeros(3), instruments=tools)
    else:
        fit = pmm.gmm(lambda b: tools * (response - trend @ b)[:, None], np.zeros(3))
    assert_same_fit(
        fit, pmm.linear_gmm(response, trend, tools), tolerance=1e-3 if is_split else 2e-2
    )


@pytest.mark.filterwarnings("ignore::pymc_moments.MomentsWarning")
def test_a_start_on_a_plateau_gives_the_answer_or_says_that_it_failed():
    x = np.abs(X[:, 1])
    outcome = np.random.default_rng(12).logistic(size=400) < x - 2
    tools = np.c_[np.ones(400), x, x**2]

    def fit(start):
        return pmm.gmm(
            lambda b: outcome - stats.logistic.cdf(b[0] + b[1] * x), start, instruments=tools
        )

    fits = [fit([level, slope]) for level in (-20, 5, 20, 50) for slope in (0, 5, 50)]
    claimed = [fit for fit in fits if fit.converged and fit.identification.identified]
    assert claimed
    for far in claimed:
        assert_same_fit(far, fit([0, 0]))
