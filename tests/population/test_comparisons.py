"""Comparisons of models that differ in more than their simulators' priors."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm
from tests.toys import SIGMAS, noisy

QUIET = {"draws": 300, "random_seed": 1, "progressbar": False}


def assert_log_odds(models, exact):
    table = pmm.compare_abc(models, **QUIET).loc[list(models)]
    found = table["log_evidence"].iloc[0] - table["log_evidence"].iloc[1]
    assert abs(found - exact) < SIGMAS * np.hypot(*table["log_evidence_se"])


def test_ordinary_data_count_where_they_have_no_free_parameter():
    models = {}
    for name in ("even", "skewed"):
        with pm.Model() as models[name]:
            pmm.ABC("y", noisy(0.3), pm.Normal("mu"), observed=0.5, epsilon=0.1)
            pm.Binomial("males", 100, 0.5 if name == "even" else pm.Uniform("p"), observed=75)
    assert_log_odds(models, stats.binom.logpmf(75, 100, 0.5) + np.log(101))


def test_a_point_null():
    models, heads = {}, pmm.batched(lambda rng, p: rng.binomial(20, p))
    for name in ("fair", "bent"):
        with pm.Model() as models[name]:
            pmm.ABC("y", heads, 0.5 if name == "fair" else pm.Uniform("p"), observed=13)
    assert_log_odds(models, stats.binom.logpmf(13, 20, 0.5) + np.log(21))
    assert not models["fair"].free_RVs


def test_a_second_simulator_is_not_ignored_for_having_no_parameter():
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.3), pm.Normal("mu"), observed=0.5)
        pmm.ABC("z", noisy(0.3), 0.0, observed=0.5)
    with pytest.raises(ValueError, match="several ABC likelihoods"):
        pmm.compare_abc({"both": model}, **QUIET)


@pytest.mark.parametrize("sharpness", [100, 10_000])
def test_precision_in_one_statistic_does_not_excuse_missing_another(sharpness):
    pair = pmm.batched(lambda rng, a, sd: np.c_[rng.normal(a, 0.1), rng.normal(0, sd)])
    models = {}
    for name, top, sd in [("fits", 3, 1.0), ("sharp", 0.4, 1 / sharpness)]:
        with pm.Model() as models[name]:
            pmm.ABC("y", pair, pm.Uniform("a", -1, top), sd, observed=[1.0, 0.0])
    # It misses by 6 sd, which leaves it odds of under 1 in 30,000.
    with pytest.warns(pmm.MomentsWarning, match=r"No simulation of \['sharp'\]"):
        assert pmm.compare_abc(models, **QUIET).loc["fits", "probability"] == 1


def test_the_first_model_does_not_decide_which_statistics_count():
    pair = pmm.batched(lambda rng, a, rate: np.c_[rng.normal(a, 0.1), rng.poisson(rate)])
    models = {}
    for name, rate in {"isolated": 0.0, "migrating": 8.0}.items():
        with pm.Model() as models[name]:
            pmm.ABC("y", pair, pm.Normal("a"), rate, observed=[1.0, 8], distance="mahalanobis")
    with pytest.warns(pmm.MomentsWarning, match=r"No simulation of \['isolated'\]"):
        assert pmm.compare_abc(models, **QUIET).loc["isolated", "probability"] == 0


def test_a_winner_that_cannot_match_the_data_is_named(caplog):
    with pm.Model() as model:
        pmm.ABC("y", noisy(0.1), pm.Uniform("a"), observed=5.0)
    pmm.compare_abc({"low": model}, **QUIET)
    assert "the model 'low' cannot match" in caplog.text
