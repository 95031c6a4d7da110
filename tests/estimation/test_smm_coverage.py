"""Over repeated data sets, 95% intervals from `smm` cover 95% of the time and J rejects 5%."""

import numpy as np
import pytest

import pymc_moments as pmm
from benchmarks.models import RICKER
from examples import influenza
from tests.estimation.problems import assert_rate, covers


@pmm.batched
def shifted(rng, mu):
    return mu[:, None] + rng.standard_normal((len(mu), 3)) * [1, 2, 3]


@pmm.batched
def count_moments(rng, rate):
    counts = rng.poisson(rate[:, None], (len(rate), 30))
    return np.c_[counts.mean(axis=1), counts.var(axis=1), (counts == 0).mean(axis=1)]


def two_simulations(rng):
    observed = shifted(rng, np.ones(1))[0]
    options = {"start": {"mu": 0}, "n_sim": 2, "n_starts": 1, "progressbar": False}
    return pmm.smm(simulator=shifted, observed=observed, random_seed=rng, **options), [1]


def counts(rng):
    observed = count_moments(rng, np.full(1, 1.5))[0]
    return fit_quickly(rng, count_moments, observed, {"rate": 5}), [1.5]


def fit_quickly(rng, simulator, observed, start, **options):
    options |= {"bounds": (0, None), "n_starts": 1, "random_seed": rng, "progressbar": False}
    return pmm.smm(simulator=simulator, observed=observed, start=start, **options)


def synthetic_counts(rng):
    observed = count_moments(rng, np.full(1, 1.5))[0]
    return fit_quickly(rng, count_moments, observed, {"rate": 5}, objective="synthetic"), [1.5]


def synthetic_spread(rng):
    """Only the noise of these statistics depends on the second parameter."""
    simulate = pmm.batched(lambda rng, mu, sd: rng.normal(mu, sd, (20, len(mu))).T)
    observed, start = rng.normal(10, 2, 20), {"mu": 5, "sd": 1}
    return fit_quickly(rng, simulate, observed, start, objective="synthetic"), [10, 2]


def kl_resampled(rng):
    simulate = pmm.batched(lambda rng, rate: rng.poisson(rate[:, None], (len(rate), 50)))
    summary = pmm.batched(lambda y: np.c_[y.mean(axis=1), y.var(axis=1), (y == 0).mean(axis=1)])
    observed = rng.poisson(1.5, 50)
    return fit_quickly(rng, simulate, observed, {"rate": 5}, summary=summary, objective="kl"), [1.5]


def kl_replicates(rng):
    simulate = pmm.batched(lambda rng, mu, k: rng.negative_binomial(k, k / (k + mu)))
    y, start = rng.negative_binomial(3, 3 / 8, 100), {"mu": 3, "k": 1}
    return fit_quickly(rng, simulate, y[0], start, replicates=y, objective="kl"), [5, 3]


def outbreak(rng):
    runs = influenza.outbreak(rng, np.full(20, 1.9), np.full(20, 0.48))
    fit = pmm.smm(
        simulator=influenza.outbreak,
        observed=runs[runs.max(axis=1) > 50][0],
        start={"beta": 3, "gamma": 0.3},
        bounds={"beta": (0.5, 5), "gamma": (0.1, 1)},
        progressbar=False,
        random_seed=rng,
    )
    return fit, [1.9, 0.48]


def ricker(rng):
    observed = RICKER.simulator(rng, *np.array(RICKER.truth)[:, None])[0]
    fit = pmm.smm(
        simulator=RICKER.simulator,
        observed=observed,
        summary=pmm.summaries.ricker(observed),
        start={"log_r": 4, "sigma": 0.4, "phi": 12},
        bounds=RICKER.bounds,
        progressbar=False,
        random_seed=rng,
    )
    return fit, RICKER.truth


@pytest.mark.filterwarnings("ignore::pymc_moments.MomentsWarning")
@pytest.mark.parametrize(
    ("experiment", "repeats"),
    [
        (two_simulations, 200),
        (counts, 100),
        pytest.param(counts, 1000, marks=pytest.mark.slow),
        pytest.param(outbreak, 200, marks=pytest.mark.slow),
        pytest.param(ricker, 200, marks=pytest.mark.slow),
        pytest.param(synthetic_counts, 400, marks=pytest.mark.slow),
        pytest.param(synthetic_spread, 400, marks=pytest.mark.slow),
        pytest.param(kl_resampled, 300, marks=pytest.mark.slow),
        pytest.param(kl_replicates, 300, marks=pytest.mark.slow),
    ],
)
def test_intervals_cover_and_j_rejects_as_stated(experiment, repeats):
    results = [experiment(rng) for rng in np.random.default_rng(0).spawn(repeats)]
    assert np.mean([fit.converged for fit, _ in results]) > 0.98
    # A fit on a bound says that its intervals do not hold.
    valid = [fit.converged and "on a bound" not in "".join(fit.notes) for fit, _ in results]
    assert sum(valid) > 0.85 * repeats
    covered = np.array([covers(fit, truth) for fit, truth in results])
    rejected = [fit.j_test.pvalue < 0.05 for fit, _ in results if not fit.j_test.reason]
    print(
        f"{experiment.__name__}: {sum(valid)} of {repeats} fits cover {covered[valid].mean(axis=0)}"
        f" (all: {covered.mean(axis=0)}); J rejects {sum(rejected)} of {len(rejected)}"
    )
    assert_rate(covered[valid], 0.95)
    if "moments" in results[0][0].title:
        assert len(rejected) == sum(valid)
        assert_rate(rejected, 0.05)
