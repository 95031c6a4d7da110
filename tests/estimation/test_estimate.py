import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymc_moments as pmm
from pymc_moments.estimation.inference import LocalFit
from pymc_moments.numerics.gmm.weights import DenseWeights
from tests.estimation.problems import linear_iv

y, X, Z = linear_iv(0)
X = pd.DataFrame(X, columns=["level", "slope"])
Z = pd.DataFrame(Z, columns=list("abcde"))


@pytest.fixture(scope="module")
def fit():
    return pmm.linear_gmm(y, X, Z)


def test_intervals(fit):
    expected = stats.norm.interval(0.8, fit.params, fit.std_errors)
    np.testing.assert_allclose(fit.conf_int(0.8).T, expected)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.conf_int(95)


def test_each_form_of_wald_test(fit):
    z = (fit.params["slope"] - 2) / fit.std_errors["slope"]
    for test in [
        fit.wald_test({"slope": 2}),
        fit.wald_test([0, 1], 2),
        fit.wald_test(pd.Series({"slope": 1}), 2),
        fit.wald_test(lambda p: p["slope"] - 2),
    ]:
        assert (test.statistic, test.df) == (pytest.approx(z**2), 1)
        assert test.pvalue == pytest.approx(2 * stats.norm.sf(abs(z)))
    gap = fit.params - [1, 2]
    joint = fit.wald_test({"slope": 2, "level": 1})
    assert joint.statistic == pytest.approx(gap @ np.linalg.solve(fit.cov, gap))
    level, slope = fit.params
    gradient = np.array([1 / slope, -level / slope**2])
    ratio = fit.wald_test(lambda p: p["level"] / p["slope"], 0.4)
    assert ratio.statistic == pytest.approx(
        (level / slope - 0.4) ** 2 / (gradient @ fit.cov @ gradient)
    )


def test_bad_restrictions(fit):
    with pytest.raises(ValueError, match="Choose from: level, slope"):
        fit.wald_test({"slop": 0})
    with pytest.raises(ValueError, match="not independent"):
        fit.wald_test([[1, 1], [2, 2]])
    with pytest.raises(ValueError, match="one column for each"):
        fit.wald_test([1, 1, 1])


def test_difference_in_j_is_a_refit_under_the_same_covariance():
    fit = pmm.linear_gmm(y, X, Z, method="iterated")
    rows = Z.mul(y - X @ fit.params, axis=0)[["a", "b", "d"]]
    W = np.linalg.inv(rows.cov(ddof=0))
    nested = pmm.linear_gmm(y, X, Z[["a", "b", "d"]], method="one_step", weights=W)
    gap = nested.moments["gap"]
    test = fit.difference_test(["c", "e"])
    assert test.statistic == pytest.approx(fit.j_test.statistic - len(y) * gap @ W @ gap, rel=1e-5)
    assert test == fit.difference_test([2, -1])
    assert test.df == 2


def test_difference_in_j_needs_a_valid_j_and_spare_moments():
    assert "efficient" in pmm.linear_gmm(y, X, Z, method="one_step").difference_test("e").reason
    fit = pmm.gmm(lambda p: Z[["b", "c", "d"]] - p[[0, 1, 1]], [0, 0])
    with pytest.raises(ValueError, match="cannot be tested"):
        fit.difference_test(0)


def test_sensitivity_predicts_the_effect_of_a_shifted_moment():
    def fit(shift):
        rows = lambda b: Z.mul(y - X @ b, axis=0) + shift  # noqa: E731
        return pmm.gmm(rows, [0, 0], method="one_step", weights=[1, 2, 3, 4, 5])

    base, shift = fit(0), np.array([0, 0.1, 0, -0.2, 0])
    raw = base.sensitivity(standardize=False)
    np.testing.assert_allclose(fit(shift).params - base.params, raw @ shift, rtol=1e-4)
    expected = (raw * base.moments["std_error"]).div(base.std_errors, axis=0)
    pd.testing.assert_frame_equal(base.sensitivity(), expected)


def test_the_moment_table(fit):
    table = fit.moments
    np.testing.assert_allclose(table["observed"], Z.T @ y / len(y))
    np.testing.assert_allclose(table["fitted"], Z.T @ X @ fit.params / len(y))
    # With one spare moment there is one direction of misfit, so every z is the root of J.
    single = pmm.linear_gmm(y, X, Z[["a", "b", "c"]], method="iterated")
    np.testing.assert_allclose(single.moments["z"] ** 2, single.j_test.statistic, rtol=1e-4)
    exact = pmm.linear_gmm(y, X, Z[["a", "c"]])
    assert exact.moments["z"].isna().all()
    assert exact.j_test.df == 0
    assert "exactly identified" in exact.j_test.reason


def test_summary_keeps_labels_as_text():
    fit = pmm.linear_gmm(y, X.rename(columns={"slope": "<script>"}), Z)
    assert "<script>" in fit.summary()
    assert "<script>" not in fit._repr_html_()
    assert "&lt;script&gt;" in fit.summary()._repr_html_()
    assert f"{fit.j_test.statistic:.4g}" in repr(fit)


def test_an_estimate_can_be_sent_to_a_worker_and_holds_no_data(fit):
    sent = pickle.dumps(fit)
    assert len(sent) < Z.to_numpy().nbytes / 2
    assert pickle.loads(sent).summary() == fit.summary()


def test_an_estimate_from_supplied_statistics():
    V = np.diag([1.0, 4.0])
    observed, mean = np.array([1.0, 6.0]), 2.0  # the precision-weighted mean
    weights = DenseWeights.from_covariance(V)
    local = LocalFit.from_moments(observed, np.full(2, mean), np.ones((2, 1)), V, weights)
    fit = pmm.Estimate.from_fit(
        local,
        title="Two readings",
        params=np.array([mean]),
        labels=["mu"],
        moment_names=["a", "b"],
        initvals={"mu": mean},
    )
    assert fit.std_errors["mu"] == pytest.approx(np.sqrt(0.8))
    assert (fit.j_test.statistic, fit.j_test.df) == (pytest.approx(5), 1)
    np.testing.assert_allclose(fit.sensitivity(standardize=False), [[0.8, 0.2]])
