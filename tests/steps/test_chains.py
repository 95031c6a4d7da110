"""Annealing, starting points, seeds, refusals and warnings."""

import multiprocessing

import numpy as np
import pymc as pm
import pytest

import pymc_moments as pmm
from tests import toys
from tests.toys import noisy, sample, toy


@pytest.mark.parametrize("tune", [10, 200])
def test_epsilon_anneals_and_is_then_one_for_all_chains(tune):
    idata = sample(
        toy(), 50, tune=tune, chains=3, discard_tuned_samples=False, initvals={"mu": -4.0}
    )
    path, final = idata.warmup_sample_stats["abc_epsilon"], idata.sample_stats["abc_epsilon"]
    assert (path.diff("draw") <= 0).all()
    assert (path[:, 0] > 10 * path[:, -1]).all()
    assert len(np.unique(final)) == 1
    assert (idata.sample_stats["abc_distance"] <= final).all()
    assert (idata.warmup_posterior["mu"][:, 0] == -4).all()


def test_recorded_statistics_belong_to_the_draw():
    idata = sample(toy(noisy(1e-6), None, observed=1.0, epsilon=0.5), 100)
    summary = idata.sample_stats["abc_summary"].squeeze()
    np.testing.assert_allclose(summary, idata.posterior["mu"], atol=1e-5)
    np.testing.assert_allclose(idata.sample_stats["abc_distance"], abs(summary - 1))


def test_users_schedule():
    with toy(epsilon=0.1) as model:
        step = pmm.ABCMetropolis(schedule=[5, 2, 0.5])
        with pytest.raises(ValueError, match="falling sequence"):
            pmm.ABCMetropolis(schedule=[1, 2])
    idata = sample(model, 10, step=step, discard_tuned_samples=False)
    assert np.unique(idata.warmup_sample_stats["abc_epsilon"]).tolist() == [0.1, 0.5, 2, 5]


def test_without_tuning_the_first_draw_is_already_at_the_final_epsilon():
    idata = sample(toy(kernel="gaussian", epsilon=0.05), tune=0, initvals={"mu": -8.0})
    assert (idata.sample_stats["abc_epsilon"] == 0.05).all()
    toys.assert_moments(idata.posterior["mu"], *toys.toy_posterior(0.05))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_start_outside_the_support():
    with pm.Model() as model:
        pmm.ABC("y", noisy(1), pm.HalfNormal("sigma"), observed=1.0, epsilon=0.5)
    with pytest.raises(ValueError, match=r"sigma.*initvals"):
        sample(model, initvals={"sigma": -1.0})


def test_seed_decides_the_draws_and_the_cost():
    model = toy(epsilon=0.1)
    with model:
        step = pmm.ABCMetropolis()
    first, again, other = (
        sample(model, 30, step=step, random_seed=seed) for seed in (1, np.random.default_rng(1), 2)
    )
    assert first.posterior["mu"].equals(again.posterior["mu"])
    assert first.sample_stats["total_simulations"].equals(again.sample_stats["total_simulations"])
    assert first.posterior["mu"].equals(sample(model, 30).posterior["mu"])
    assert not np.isin(other.posterior["mu"], first.posterior["mu"]).any()
    assert not np.isin(first.posterior["mu"][0], first.posterior["mu"][1]).any()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.filterwarnings(
    "ignore:.*multi-threaded:DeprecationWarning", "ignore:os.fork:RuntimeWarning"
)
def test_closures_give_the_same_draws_in_worker_processes(method):
    sd = 1.0
    with toy(lambda rng, mu: rng.normal(mu, sd, 25), lambda x: x.mean(), epsilon=0.3) as model:
        pm.Bernoulli("coin", 0.5)
    before = set(multiprocessing.active_children())
    parallel = sample(model, 30, tune=30, cores=2, mp_ctx=method)
    assert parallel.posterior["mu"].equals(sample(model, 30, tune=30).posterior["mu"])
    assert set(multiprocessing.active_children()) <= before


def test_step_follows_set_data():
    with pm.Model() as model:
        data = pm.Data("data", toys.DATA)
        pmm.ABC(
            "y", toys.simulate_batch, pm.Normal("mu", 0, 3), summary=toys.mean_batch, observed=data
        )
        step = pmm.ABCMetropolis()
        pm.set_data({"data": toys.DATA - 4})
    idata = sample(model, step=step)
    toys.assert_moments(idata.posterior["mu"], *toys.normal_posterior(toys.DATA.mean() - 4, 0.04))


def test_progress_bar_shows_epsilon_acceptance_and_simulations(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    idata = sample(toy(epsilon=0.125), 20, progressbar=True)
    shown = "".join(capsys.readouterr())
    total = idata.sample_stats["total_simulations"][0, -1].item()
    assert all(text in shown for text in ("Epsilon", "0.125", "Acceptance", f"{total:,}"))


def test_one_input_given_to_a_foreign_step():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pmm.ABC("y", noisy(1), a + b, observed=0.0, epsilon=1)
        with pytest.raises(ValueError, match=r"\['b'\] feed the simulator"):
            sample(model, step=pm.Metropolis([b]))
        with pytest.raises(NotImplementedError, match="has no logp"):
            sample(model, step=[pmm.ABCMetropolis(), pm.Metropolis([b])])
        with pytest.raises(ValueError, match="Another step method changed"):
            sample(model, step=[pmm.ABCMetropolis(), pmm.ABCMetropolis()])


def test_step_of_the_wrong_kind():
    with toy(), pytest.raises(ValueError, match=r"Use pmm\.ABCMetropolis"):
        pmm.SyntheticMetropolis()


def test_unreachable_epsilon_stops_within_the_budget():
    counts = []

    @pmm.batched
    def simulate(rng, mu):
        counts.append(len(mu))
        return toys.simulate_batch(rng, mu)

    with toy(simulate, epsilon=1e-12), pytest.raises(RuntimeError, match=r"best distance was \d"):
        pmm.ABCMetropolis(pilot_simulations=50_000)
    assert sum(counts) <= 50_000


@pytest.mark.parametrize("kind", [pmm.ABC, pmm.SyntheticLikelihood])
def test_simulator_that_always_fails(kind):
    with pytest.raises(RuntimeError, match=r"All .* failed"):
        sample(toy(pmm.batched(lambda rng, mu: toys.simulate_batch(rng, mu) * np.nan), kind=kind))


def test_deterministic_simulator_ends():
    with pytest.warns(pmm.MomentsWarning, match="rng, unused"):
        idata = sample(toy(pmm.batched(lambda rng, mu: 2 * mu), None, observed=3.0), 50)
    np.testing.assert_allclose(idata.posterior["mu"], 1.5)


def test_constant_and_duplicated_statistics_are_named_and_dropped():
    summary = pmm.batched(
        lambda x: {"m": x.mean(axis=1), "twice": x.sum(axis=1), "n": 0 * x[:, 0] + 25}
    )
    with pytest.warns(pmm.MomentsWarning, match=r"\['twice', 'n'\]"):
        idata = sample(toy(summary=summary, kind=pmm.SyntheticLikelihood, n_sim=300))
    toys.assert_moments(idata.posterior["mu"], *toys.toy_posterior())


@pytest.mark.parametrize(
    ("second", "message"),
    [(lambda mu: 0 * mu, "constant at"), (lambda mu: mu**2, "without noise")],
)
def test_statistics_with_no_density_are_named(second, message):
    simulate = pmm.batched(lambda rng, mu: np.c_[rng.normal(mu), second(mu)])
    with pytest.raises(ValueError, match=rf"statistic\[1\].*{message}"):
        sample(toy(simulate, None, pmm.SyntheticLikelihood, observed=[1.0, 1.0]))


def test_too_few_simulations_give_a_stuck_chain_and_a_suggestion(caplog):
    model = toy(summary=None, kind=pmm.SyntheticLikelihood, n_sim=27)
    with pytest.warns(pmm.MomentsWarning, match=r"Try n_sim=\d{3}"):
        sample(model, 300)
    assert "stuck" in caplog.text
    assert "n_sim=" in caplog.text


def test_wide_automatic_epsilon_is_reported(caplog):
    sample(toy(), 10)
    assert "wider than" not in caplog.text
    with pm.Model():
        pmm.ABC("y", noisy(0.2), pm.Normal("theta", shape=12), observed=np.zeros(12))
        pmm.ABCMetropolis()
    assert "wider than epsilon 0" in caplog.text
