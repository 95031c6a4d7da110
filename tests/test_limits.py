"""A request that cannot fit is refused with its limit, before anything is simulated for it."""

import numpy as np
import pymc as pm
import pytest

import pymc_moments as pmm
from tests import toys

HUGE = 10**10


def never_simulated(n_statistics, **options):
    def refuse(rng, mu):
        raise AssertionError("simulated")

    with pm.Model() as model:
        pmm.ABC("y", refuse, pm.Normal("mu"), observed=np.zeros(n_statistics), **options)
    return model


@pytest.mark.parametrize(
    ("call", "n_statistics", "options"),
    [
        (pmm.sample_abc, 1, {"draws": HUGE}),
        (pmm.sample_abc, 1, {"method": "rejection", "keep": 0.5, "n_simulations": HUGE}),
        (pmm.sample_abc, 3000, {"adjust": "linear"}),
        (pmm.select_statistics, 501, {}),
        (pmm.select_statistics, 400, {"n_simulations": 10**6}),
        (pmm.learn_summary, 2001, {}),
        (pmm.learn_summary, 400, {"n_simulations": 10**6}),
    ],
)
def test_fits(call, n_statistics, options):
    with pytest.raises(ValueError, match=r"the limit is|at most"):
        call(model=never_simulated(n_statistics), **options)


def test_a_covariance_of_too_many_statistics():
    with pytest.raises(ValueError, match="at most 1,000"):
        never_simulated(1001, distance="mahalanobis")


def test_tables_and_checks():
    model = toys.toy()
    table = pmm.reference_table(5000, model=model, random_seed=1, progressbar=False)
    with pytest.raises(ValueError, match="the limit is"):
        table.sample(HUGE)
    for check in (pmm.diagnose, pmm.checks.normality):
        with pytest.raises(ValueError, match="the limit is"):
            check(table.sample(random_seed=1), model=model, n_simulations=HUGE)


@pytest.mark.parametrize(
    "name", ["sorted_data", "moments", "autocovariances", "cross_correlations", "spectral_bands"]
)
def test_summaries(name):
    with pytest.raises(ValueError, match="past the limit"):
        getattr(pmm.summaries, name)(HUGE)
