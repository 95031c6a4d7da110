import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pymc_moments as pmm

jax = pytest.importorskip("jax")
jnp = jax.numpy
NORMAL_DATA = np.random.default_rng(0).normal(5, 2, size=2000)


def fit(data, **options):
    return pmm.fit_generator(data, **{"random_seed": 1, "progressbar": False, **options})


@jax.jit
def normal(params, noise):
    return params["mu"] + jnp.exp(params["log_sigma"]) * noise[:, 0]


def fit_normal(data, mu=0.0, log_sigma=0.0):
    return fit(data, generator=normal, start={"mu": mu, "log_sigma": log_sigma})


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(2)
    size = rng.normal(size=1000)
    return pd.DataFrame(
        {
            "mass": 1e-9 * np.exp(2 * size),
            "price": 1e9 * (10 + 0.8 * size + 0.6 * rng.normal(size=1000)),
            "eggs": pd.array(rng.poisson(2, 1000), dtype="Int64"),
            "adult": size > 0.5,
            "year": 1999,
        }
    )


@pytest.fixture(scope="module")
def table_fit(table):
    return fit(table, n_steps=800)


def test_a_table_in_any_units_is_learned(table, table_fit):
    new = table_fit.sample(1000, random_seed=3)
    assert new.dtypes.astype(str).tolist() == ["float64", "float64", "int64", "bool", "int64"]
    assert (new["year"] == 1999).all()
    for name in table:  # no further apart than two real samples, at the 0.1% level
        gap = stats.ks_2samp(new[name].astype(float), table[name].astype(float), method="asymp")
        assert gap.statistic < 1.95 * np.sqrt(2 / 1000)
    varying = [frame.drop(columns="year").corr("spearman") for frame in (new, table)]
    assert_allclose(*varying, atol=4 / np.sqrt(1000))
    assert table_fit.n_moments >= sum(leaf.size for leaf in jax.tree.leaves(table_fit.params))


def test_the_classifier_waits_for_the_untrained_moments_and_then_never_stops(table_fit):
    loss, accuracy = table_fit.history.to_numpy().T
    n_waiting = np.isnan(accuracy).sum()
    assert 0 < n_waiting <= len(loss) // 3
    assert np.isfinite(accuracy[n_waiting:]).all()
    assert loss[: n_waiting - 1].min() >= loss[0] / 10
    assert accuracy[n_waiting:].max() > 0.5 + 3 * 0.5 / np.sqrt(5 * 256)  # better than guessing


def test_the_seed_decides_everything_and_units_nothing(table):
    first, again, other = (fit(table, n_steps=20, random_seed=seed) for seed in (1, 1, 2))
    rescaled = fit(table.assign(mass=table["mass"] * 2**60), n_steps=20)
    assert first.sample(9, random_seed=0).equals(again.sample(9, random_seed=0))
    assert not first.sample(9, random_seed=0).equals(other.sample(9, random_seed=0))
    assert not first.sample(9, random_seed=0).equals(first.sample(9, random_seed=1))
    assert_allclose(
        rescaled.sample(9, random_seed=0)["mass"] / 2**60,
        first.sample(9, random_seed=0)["mass"],
        rtol=1e-6,
    )


def test_a_second_fit_compiles_nothing_whatever_the_number_of_rows(table, caplog):
    fit(table, n_steps=20)
    with jax.log_compiles():
        fit(table[:700], n_steps=20)
        jax.jit(lambda x: x + 1)(0)  # shows that compiling is seen
    assert caplog.text.count("Compiling") == 1


def test_double_precision_works(table):
    with jax.enable_x64(True):
        assert np.isfinite(fit(table, n_steps=20).sample(9, random_seed=0)["mass"]).all()


def test_a_sample_that_cannot_fit_in_memory_is_refused(table_fit):
    with pytest.raises(ValueError, match=r"limit.*in parts"):
        table_fit.sample(10**9)


def test_a_long_sample_starts_as_a_short_one_does(table_fit):
    long, short = (table_fit.sample(n, random_seed=0) for n in (20_000, 9))
    assert len(long.drop_duplicates()) > 19_900
    pd.testing.assert_frame_equal(long[:9], short)


def test_saving_keeps_samples_and_history(table_fit, tmp_path):
    table_fit.save(path := tmp_path / "no_suffix")
    loaded = pmm.FittedGenerator.load(path)
    pd.testing.assert_frame_equal(
        loaded.sample(50, random_seed=4), table_fit.sample(50, random_seed=4)
    )
    pd.testing.assert_frame_equal(loaded.history, table_fit.history)
    with pytest.raises(ValueError, match="leave out generator"):
        pmm.FittedGenerator.load(path, generator=normal)


def test_other_files_are_refused(table_fit, tmp_path):
    table_fit.save(path := tmp_path / "fit.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    newer = json.dumps(json.loads(arrays["header"].item()) | {"version": 2})
    for change, cause in [({"header": newer}, "is version 2"), ({"history": [None]}, "pickle")]:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match=cause):
            pmm.FittedGenerator.load(path)
    path.write_text("a,b")
    with pytest.raises(ValueError, match="not a generator"):
        pmm.FittedGenerator.load(path)


@pytest.mark.parametrize(("unit", "mu", "sigma"), [(1, 0, 1), (1e-9, 20, 0.01), (1e9, 0, 100)])
def test_a_simulator_agrees_with_maximum_likelihood(unit, mu, sigma):
    params = fit_normal(NORMAL_DATA * unit, mu * unit, np.log(sigma * unit)).params
    # The gap to an efficient estimate has the other's excess variance, here at most one more.
    assert abs(params["mu"] / unit - NORMAL_DATA.mean()) < 3 * 2 / np.sqrt(2000)
    assert abs(params["log_sigma"] - np.log(NORMAL_DATA.std() * unit)) < 3 / np.sqrt(4000)


def test_a_simulator_is_as_precise_as_many_rows_allow():
    data = np.random.default_rng(6).normal(5, 2, size=200_000)
    params = fit_normal(data).params
    # The data and the noise each add up to about one variance to the gap, and the weights another.
    assert abs(params["mu"] - data.mean()) < 4 * np.sqrt(3) * 2 / np.sqrt(len(data))
    assert abs(params["log_sigma"] - np.log(data.std())) < 4 * np.sqrt(3 / (2 * len(data)))


def test_a_wrong_simulator_is_reported_and_its_parameters_can_be_saved(tmp_path):
    with pytest.warns(pmm.MomentsWarning, match="misses the data's moments"):
        result = fit_normal(pd.Series(NORMAL_DATA + 20 * (np.arange(2000) % 2), name="y"))
    result.save(path := tmp_path / "fit.npz")
    loaded = pmm.FittedGenerator.load(path, generator=normal)
    assert loaded.params == result.params
    pd.testing.assert_series_equal(loaded.sample(5, random_seed=0), result.sample(5, random_seed=0))
    assert loaded.sample(5).name == "y"
    with pytest.raises(ValueError, match="Pass the function"):
        pmm.FittedGenerator.load(path)


def test_images_with_an_untrained_network_of_ones_own():
    rng = np.random.default_rng(5)
    images = rng.binomial(255, [[0.2, 0.8], [0.5, 0]], size=(200, 2, 2)).astype(np.uint8)

    def network(weights, x):
        assert x.shape[1:] == (2, 2)
        return (x * x * weights).sum(axis=(1, 2))

    with pytest.warns(pmm.MomentsWarning, match="8 moments, too few"):
        result = fit(
            images, moments="random", network=network, network_start=np.ones((2, 2)), n_steps=600
        )
    new = result.sample(2000, random_seed=0)
    assert new.dtype == np.uint8
    assert_array_equal(new[:, 1, 1], 0)
    assert_allclose(new.mean(axis=0), images.mean(axis=0), atol=4 * 8 / np.sqrt(200))
    assert result.history["accuracy"].isna().all()


def test_divergence_names_the_parameters():
    def rooted(params, noise):
        return jnp.sqrt(params["a"]) + noise[:, 0]

    with pytest.raises(FloatingPointError, match="'a'"):
        fit(NORMAL_DATA - 9, generator=rooted, start={"a": 0.01}, moments="random")


def own(generator, **start):
    return {"generator": generator, "start": start}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones((20, 8, 8)), {}, "nothing to learn"),
        ([1, 2, 3], {}, "at least 10"),
        (np.ones((10, 65, 65)), {}, "Shrink"),
        ([np.nan] + [1] * 20, {}, "NaN"),
        (pd.DataFrame({"a": [1, None]}, dtype="Int64"), {}, r"\['a'\] have missing"),
        (pd.DataFrame({"a": [1], "site": ["x"]}), {}, r"\['site'\] do not hold numbers"),
        (NORMAL_DATA, {"moments": "fixed"}, "Choose from"),
        (NORMAL_DATA, {"n_steps": 0}, "n_steps must be"),
        (NORMAL_DATA, {"learning_rate": -1}, "learning_rate must be"),
        (np.broadcast_to(0.0, (10**8, 10)), {}, "limit.*subset of the rows"),
        (NORMAL_DATA, {"generator": normal}, "go together"),
        (NORMAL_DATA, own(normal, mu=np.nan), "finite numbers"),
        (NORMAL_DATA + 1e9, own(normal, mu=1e9, log_sigma=0), "single precision"),
        (NORMAL_DATA, own(lambda p, z: p["a"], a=1), "one observation for each row"),
        (NORMAL_DATA, own(lambda p, z: np.exp(z * p["a"]), a=1), "jax.numpy"),
        (NORMAL_DATA, own(lambda p, z: z / p["a"], a=0), "infinite values at start"),
        (NORMAL_DATA, own(lambda p, z: p["a"] + (z > p["b"]), a=1, b=1), r"for params\['b'\]\."),
        (NORMAL_DATA, {"network": lambda w, x: np.sin(x), "network_start": 1.0}, "jax.numpy"),
        (NORMAL_DATA, {"network": lambda w, x: w, "network_start": 1.0}, "must return 7 scores"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(data, **options)


@pytest.mark.slow
def test_estimates_converge_and_learning_lowers_their_variance():
    from benchmarks.learned_moments import simulator_errors

    def squares(moments, n_rows):
        return np.square([simulator_errors(moments, n_rows, seed) for seed in range(24)]).mean(0)

    learned = squares("learned", 4000)
    assert np.all(learned < squares("learned", 250) / 4)
    assert np.mean(np.log(learned / squares("random", 4000))) < 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 13])  # each loses a cluster if the classifier never waits
def test_no_cluster_is_left_behind(seed):
    from benchmarks import learned_moments as bench

    training, _ = bench.ring(np.random.default_rng(seed))
    x, y = bench.fit_moments(training, "learned", seed)(8000, random_seed=0).T
    cluster = np.round(np.arctan2(y, x) / (np.pi / 4)).astype(int) % 8
    assert np.bincount(cluster, minlength=8).min() > 1000 * 2 / 3


@pytest.mark.slow
def test_learned_moments_beat_random_ones_on_the_digits():
    from benchmarks import learned_moments as bench

    training, held_out = bench.digits(np.random.default_rng(0))
    learned, random = (bench.fit_moments(training, kind, 0) for kind in ("learned", "random"))
    assert bench.accuracy(learned, held_out) < bench.accuracy(random, held_out) - 0.03
    assert bench.novelty(learned, training, held_out) > 0.8
