import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats
from scipy.spatial.distance import cdist

from benchmarks.summaries import cases
from pymc_moments import summaries as s

CASES = cases(12)
every_statistic = pytest.mark.parametrize("name", CASES)


def test_every_public_statistic_is_covered():
    assert set(s.__all__) - set(CASES) == {"Summary", "combine"}


@every_statistic
def test_matches_plain_numpy(name):
    summary, plain, data = CASES[name]
    expected = plain(data).reshape(len(data), len(summary.names))
    tolerance = 1e-5 if name == "mmd_features" else 1e-8  # single precision inside
    assert_allclose((summary(data) - expected) / abs(expected).max(axis=0), 0, atol=tolerance)


@every_statistic
def test_rows_do_not_depend_on_the_batch_its_layout_or_pickling(name):
    summary, _, data = CASES[name]
    before, whole = data.copy(), summary(data)
    assert_array_equal(data, before)
    assert_array_equal(summary.of(data[5]), whole[5])
    assert_array_equal(summary(np.asfortranarray(data)), whole)
    assert_array_equal(pickle.loads(pickle.dumps(summary))(data.tolist()), whole)
    assert_array_equal(summary(np.concatenate([data] * 120))[-12:], whole)
    assert summary(data[:0]).shape == (0, whole.shape[1])


@every_statistic
def test_bad_rows_give_nan_and_spare_the_others(name):
    summary, _, data = CASES[name]
    spoiled = data.astype(float)
    spoiled[0, 0] = spoiled[1, 7] = spoiled[2, -1] = np.nan
    spoiled[3], spoiled[4, 3], spoiled[5] = 0.1, np.inf, spoiled[5] * 1e300
    values = summary(spoiled)
    assert np.isnan(values[:3]).all()
    assert_array_equal(values[6:], summary(data)[6:])


@every_statistic
def test_ragged_batches(name):
    summary, _, data = CASES[name]
    rows = [data[0], data[1, :30], np.array([]), data[3], data[4, :1], data[5, :2]]
    values = summary(rows)
    assert np.isnan(values[2]).all()
    for row, value in zip(rows, values, strict=True):
        assert_array_equal(summary.of(row), value)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, "Int64", object])
def test_number_types_do_not_matter(dtype):
    counts = np.random.default_rng(0).integers(0, 255, 60)
    summary = s.ricker(pd.DataFrame(counts)) + s.moments(2).after(np.diff)
    assert_array_equal(summary.of(pd.Series(counts).astype(dtype)), summary.of(counts * 1.0))


def test_compiled_loops_pickle_by_name_so_that_workers_reuse_the_cache():
    assert b"numba" not in pickle.dumps(CASES["blowfly"][0])


def test_missing_cells_in_pandas_and_masked_arrays():
    assert s.mean().of(pd.DataFrame({"y": [1, None]}, dtype="Int64")).isna().all()
    assert s.mean().of(np.ma.array([1, 2], mask=[0, 1])).isna().all()


@pytest.mark.parametrize(
    ("folder", "table", "key"),
    [("ricker", "ricker", None), ("blowfly", "bf1", "bf1"), ("blowfly", "simulated", "simulated")],
)
def test_woods_sets_match_synlik(shared_data, folder, table, key):
    reference = json.loads((shared_data / folder / "statistics.json").read_text())
    reference = reference[key] if key else reference
    observed = pd.read_csv(shared_data / folder / f"{table}.csv").iloc[:, -1]
    own, probe = getattr(s, folder)(observed)([observed, reference["probe_series"]])
    assert_allclose(probe, reference["probe_statistics"], rtol=1e-9)
    assert_allclose(own, reference["observed_statistics"], rtol=1e-9, atol=1e-15)


def test_ricker_beyond_its_table_of_powers_and_after_extinction():
    summary, plain, counts = CASES["ricker"]
    for data in (counts * 100, counts + 0.5):
        assert_allclose(summary(data), plain(data), rtol=1e-7)
    assert summary.of(np.zeros(50)).tolist() == [0] * 6 + [50] + [0] * 6


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(unit):
    rng = np.random.default_rng(1)
    observed, y = rng.gamma(2, size=(2, 80))
    degrees = [0, -1, -2, 0, -1, -2, 0, -1, 1, 1, *[2] * 12, 0]
    scaled = s.blowfly(observed * unit).of(y * unit) / unit ** np.array(degrees)
    assert_allclose(scaled, s.blowfly(observed).of(y), rtol=1e-8)
    a, b = rng.normal(size=(2, 40, 2))
    for build in (s.energy_distance, s.mmd_features):
        assert_allclose(build(a * [unit, 1]).of(b * [unit, 1]), build(a).of(b), atol=1e-6)


def test_a_large_offset_costs_no_more_than_its_rounding():
    y = np.random.default_rng(2).normal(size=200)
    summary = s.moments() + s.autocovariances(2) + s.autoregression(2) + s.spectral_bands()
    assert_allclose(summary.of(y + 1e9)[1:], summary.of(y)[1:], atol=1e-5)


def test_undefined_statistics_are_nan():
    summary = s.moments() + s.octiles() + s.autocorrelations(1) + s.spectral_bands(1)
    assert summary.of(np.full(30, 0.1)).dropna().to_dict() == {
        "mean": 0.1,
        "sd": 0,
        "median": 0.1,
        "iqr": 0,
    }
    assert s.autoregression(2).of([0, 1] * 10).isna().all()
    assert s.spectral_bands([0, 0.01]).of(np.arange(20)).isna().all()


def test_against_scipy():
    rng = np.random.default_rng(3)
    a, b = rng.gamma(2, size=45), rng.gamma(3, size=70)
    assert_allclose(s.moments(6).of(a)[2:], stats.moment(a, [3, 4, 5, 6]) / a.std() ** np.r_[3:7])
    assert_allclose(s.wasserstein_distance(a).of(b), stats.wasserstein_distance(a, b))
    assert_allclose(s.energy_distance(a, standardize=False).of(b), stats.energy_distance(a, b))
    assert_allclose(s.sorted_data(5).of(a), np.quantile(a, np.linspace(0, 1, 5)))
    power = signal.periodogram(b, return_onesided=False)[1]
    bands = s.spectral_bands([0.1, 0.3, 0.5], log=False)
    assert_allclose(bands.of(b), [power[8:22].mean(), power[22:36].mean()])


@pytest.mark.parametrize("size", [*range(1, 20), 63, 64, 65, 275, 480, 481])
def test_sorting_at_every_length(size):
    data = np.random.default_rng(size).normal(size=(37, size)).round(2)
    data[3, 0], data[4, -1] = np.inf, -np.inf
    expected = np.sort(data)
    data[-1, size // 2] = expected[-1] = np.nan
    assert_array_equal(s.sorted_data(size)(data), expected)


def test_sorted_data_give_the_wasserstein_distance():
    a, b = np.random.default_rng(4).normal(size=(2, 25))
    gap = s.sorted_data(25).of(a) - s.sorted_data(25).of(b)
    assert_allclose(s.wasserstein_distance(a, p=2).of(b), np.linalg.norm(gap) / 5)


def test_cross_correlation_peaks_at_the_lead():
    x = np.random.default_rng(5).normal(size=103)
    values = s.cross_correlations(4, [0, 1, 2]).of(np.column_stack([x[3:], x[:-3], x[:-3] ** 2]))
    assert values.idxmax() == "ccf_0_1[3]"


def test_energy_distance_ignores_order_and_sees_dependence():
    rng = np.random.default_rng(6)
    a, b = rng.multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], size=(2, 400))
    shuffled, alike, flipped = s.energy_distance(a)([rng.permutation(a), b, b * [1, -1]])[:, 0]
    assert shuffled == 0
    assert flipped > 2 * alike > 0


def test_fourier_features_approximate_the_exact_mmd():
    rng = np.random.default_rng(7)
    a, b = rng.normal(size=(60, 2)), rng.normal(1, 2, size=(50, 2))
    spread = stats.iqr(a, axis=0) / 1.349

    def kernel(x, y):
        return np.exp(-cdist(x / spread, y / spread, "sqeuclidean") / (2 * 1.5**2)).mean()

    features = s.mmd_features(a, 4000, bandwidth=1.5)([a, b])
    terms = 2000 * ((features[0] - features[1]) ** 2).reshape(2, -1).sum(axis=0)
    exact = kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)
    assert abs(terms.mean() - exact) < 4 * stats.sem(terms)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: s.moments(0), "order must be"),
        (lambda: s.quantiles([5, 95]), "from 0 to 1"),
        (lambda: s.autocovariances([-1]), "at least 0"),
        (lambda: s.autocorrelations([]), "sequence of whole numbers"),
        (lambda: s.autoregression([1, 1]), "more than once"),
        (lambda: s.autoregression(2, [1]), "a lag and a power"),
        (lambda: s.cross_correlations(1, [0, 0]), "different positions"),
        (lambda: s.cross_correlations().of([1, 2, 3]), "at least 2"),
        (lambda: s.spectral_bands([0, 10, 50]), "sampling rate"),
        (lambda: s.ricker([1, np.nan, 3]), "1 missing"),
        (lambda: s.ricker(np.ones((9, 2))), r"shape \(9, 2\)"),
        (lambda: s.ricker(np.arange(20) / 10), "too few distinct"),
        (lambda: s.wasserstein_distance([1, 2], p=0.5), "at least 1"),
        (lambda: s.energy_distance([[1, 2], [1, 3]]), r"Columns \[0\]"),
        (lambda: s.energy_distance(np.eye(3)).of(np.eye(2)), "has 3 columns"),
        (lambda: s.mmd_features([1, 2], 5), "even"),
        (lambda: s.mmd_features([1, 2], bandwidth=0), "positive"),
        (lambda: s.moments()(np.arange(5)), r"summary\.of"),
        (lambda: s.moments().of(np.eye(3)), "per_column"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
