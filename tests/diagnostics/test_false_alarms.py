"""How often the checks fire on sound fits, over data sets from the prior."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_moments as pmm

pytestmark = pytest.mark.slow


def assert_rare(alarms, rate=0.01):
    print(f"{sum(alarms)} alarms in {len(alarms)}")
    assert sum(alarms) <= stats.binom.ppf(0.9999, len(alarms), rate)


@pytest.mark.parametrize("k", [3, 50])
def test_misfit(k):
    @pmm.batched
    def simulate(rng, rate):
        return rng.poisson(rate[:, None], (len(rate), k))

    rng, alarms = np.random.default_rng(k), []
    for counts in simulate(rng, rng.gamma(2, 1, 100)):
        exact = rng.gamma(2 + counts.sum(), 1 / (1 + k), (1, 1000))
        with pm.Model():
            pmm.ABC("y", simulate, pm.Gamma("rate", 2, 1), observed=counts)
            check = pmm.checks.misfit(az.from_dict({"posterior": {"rate": exact}}), random_seed=rng)
        alarms.append(not check.passed)
    assert_rare(alarms)


@pytest.mark.parametrize(("k", "repeats"), [(3, 1), (50, 1), (50, 5)])
def test_epsilon_with_skewed_posteriors_and_repeated_draws(k, repeats):
    rng, alarms = np.random.default_rng(k), []
    for _ in range(60):
        statistics = np.repeat(rng.standard_normal((1, 1000 // repeats, k)), repeats, axis=1)
        theta = np.repeat(rng.gamma([2, 5, 50], 1, (1, 1000 // repeats, 3)), repeats, axis=1)
        recorded = {"abc_summary": statistics, "abc_distance": np.linalg.norm(statistics, axis=2)}
        idata = az.from_dict({"posterior": {"theta": theta}, "sample_stats": recorded})
        alarms.append(not pmm.checks.epsilon(idata, random_seed=rng).passed)
    assert_rare(alarms)


def test_calibration():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(40):
        mu = rng.standard_normal(10_000)
        table = pmm.ReferenceTable({"mu": mu}, {"x": rng.normal(mu, 0.5)})
        alarms.append(not pmm.checks.calibration(table, random_seed=rng).passed)
    assert_rare(alarms)
