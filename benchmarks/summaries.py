"""Time each ready-made statistic beside the obvious vectorised NumPy, and check that they agree.

Run ``python -m benchmarks.summaries``. The tests use these NumPy versions as references.
"""

import itertools
import time
import timeit

import numpy as np
from scipy.spatial.distance import cdist, pdist
from threadpoolctl import threadpool_limits

from pymc_moments import summaries

BATCH_SIZES = (100, 5000)


def centered(y):
    return y - y.mean(axis=1, keepdims=True)


def lagged_sums(a, b, lags):
    n = a.shape[1]
    pairs = [(a[:, : n - k], b[:, k:]) if k >= 0 else (a[:, -k:], b[:, :k]) for k in lags]
    return np.column_stack([np.einsum("ij,ij->i", *pair) for pair in pairs])


def moments(y):
    sd = y.std(axis=1)
    z = centered(y) / sd[:, None]
    square = z * z
    return np.column_stack([y.mean(1), sd, (square * z).mean(1), (square * square).mean(1)])


def octiles(y):
    e1, e2, e3, e4, e5, e6, e7 = np.quantile(y, np.arange(1, 8) / 8, axis=1)
    iqr = e6 - e2
    return np.column_stack([e4, iqr, (e6 + e2 - 2 * e4) / iqr, (e7 - e5 + e3 - e1) / iqr])


def autocovariances(y, longest):
    c, lags = centered(y), np.arange(longest + 1)
    return lagged_sums(c, c, lags) / (y.shape[1] - lags)


def autocorrelations(y):
    c = centered(y)
    sums = lagged_sums(c, c, range(6))
    return sums[:, 1:] / sums[:, :1]


def cross_correlations(y):
    a, b = centered(y[..., 0]), centered(y[..., 1])
    return lagged_sums(a, b, range(-2, 3)) / np.sqrt((a * a).sum(1) * (b * b).sum(1))[:, None]


def autoregression(y, lags, powers):
    c, longest = centered(y), max(lags)
    table = {1: c}
    for power in range(2, max(powers) + 1):
        table[power] = table[power - 1] * c
    x = np.stack([table[p][:, longest - k : -k] for k, p in zip(lags, powers, strict=True)], axis=1)
    return np.linalg.solve(x @ x.transpose(0, 2, 1), x @ c[:, longest:, None])[..., 0]


def ordered_differences(observed):
    z = np.sort(centered(np.diff(observed)[None])[0])
    weights = np.linalg.pinv(np.column_stack([z, z**2, z**3])).T
    return lambda y: np.sort(centered(np.diff(y)), axis=1) @ weights


def turning_points(y):
    return np.abs(np.diff(np.sign(np.diff(y)))).sum(axis=1) / 2


def spectral_bands(y):
    n = y.shape[1]
    power, f = np.abs(np.fft.rfft(y)) ** 2 / n, np.arange(n // 2 + 1) / n
    bands = itertools.pairwise([0, 1 / 16, 1 / 8, 1 / 4, 1 / 2])
    return np.log(np.column_stack([power[:, (f > a) & (f <= b)].mean(1) for a, b in bands]))


def energy_distance(observed):
    within = cdist(observed, observed).mean()
    return lambda y: np.sqrt(
        [2 * cdist(x, observed).mean() - 2 * pdist(x).sum() / len(x) ** 2 - within for x in y]
    )


def mmd_features(observed):
    center = np.median(observed, axis=0)
    spread = np.subtract(*np.quantile(observed, [0.75, 0.25], axis=0)) / 1.349
    frequencies = np.random.default_rng(0).standard_normal((32, observed.shape[1])).T
    frequencies /= np.median(pdist(observed / spread))

    def features(y):
        phases = ((y - center) / spread) @ frequencies
        return np.hstack([np.cos(phases).mean(1), np.sin(phases).mean(1)]) / np.sqrt(32)

    return features


def ricker(observed):
    ordered = ordered_differences(observed)
    return lambda y: np.column_stack(
        [
            ordered(y),
            autoregression(y**0.3, [1, 1], [1, 2]),
            y.mean(axis=1),
            (y == 0).sum(axis=1),
            autocovariances(y, 5),
        ]
    )


def blowfly(observed):
    ordered = ordered_differences(observed)
    return lambda y: np.column_stack(
        [
            ordered(y),
            autoregression(y, [6, 6, 6, 1, 1], [1, 2, 3, 1, 2]),
            y.mean(axis=1),
            y.mean(axis=1) - np.median(y, axis=1),
            autocovariances(y, 11),
            turning_points(y),
        ]
    )


def cases(batch_size):
    """Return, by name: our summary, the NumPy version, and a batch of data."""
    rng = np.random.default_rng(0)

    def draw(sample, *shape):
        return sample(size=shape), sample(size=(batch_size, *shape))

    observed, y = draw(rng.lognormal, 100)
    points, clouds = draw(rng.normal, 100, 2)
    count, counts = draw(lambda size: rng.negative_binomial(0.3, 0.01, size), 50)
    flies, cages = draw(lambda size: rng.gamma(2, 1000, size), 275)
    levels, ordered = [0.1, 0.25, 0.5, 0.75, 0.9], np.sort(observed)
    s = summaries
    return {
        "mean": (s.mean(), lambda y: y.mean(axis=1), y),
        "moments": (s.moments(), moments, y),
        "zeros": (s.zeros(), lambda y: (y == 0).sum(axis=1), counts),
        "quantiles": (s.quantiles(), lambda y: np.quantile(y, levels, axis=1).T, y),
        "octiles": (s.octiles(), octiles, y),
        "mean_minus_median": (s.mean_minus_median(), lambda y: y.mean(1) - np.median(y, 1), y),
        "sorted_data": (s.sorted_data(100), np.sort, y),
        "autocovariances": (s.autocovariances(5), lambda y: autocovariances(y, 5), y),
        "autocorrelations": (s.autocorrelations(5), autocorrelations, y),
        "cross_correlations": (s.cross_correlations(2), cross_correlations, clouds),
        "autoregression": (s.autoregression(3), lambda y: autoregression(y, [1, 2, 3], [1] * 3), y),
        "ordered_differences": (s.ordered_differences(observed), ordered_differences(observed), y),
        "turning_points": (s.turning_points(), turning_points, y),
        "spectral_bands": (s.spectral_bands(), spectral_bands, y),
        "wasserstein_distance": (
            s.wasserstein_distance(observed),
            lambda y: np.abs(np.sort(y) - ordered).mean(axis=1),
            y,
        ),
        "energy_distance": (
            s.energy_distance(points, standardize=False),
            energy_distance(points),
            clouds,
        ),
        "mmd_features": (s.mmd_features(points), mmd_features(points), clouds),
        "ricker": (s.ricker(count), ricker(count), counts),
        "blowfly": (s.blowfly(flies), blowfly(flies), cages),
    }


def best_times(functions, data, seconds=0.02, repeats=5):
    """Time the functions in turns, and return each one's least CPU time for a call."""
    timers = [timeit.Timer(lambda f=f: f(data), timer=time.process_time) for f in functions]
    calls = [max(1, int(seconds / timer.timeit(1))) for timer in timers]
    rounds = [[t.timeit(n) / n for t, n in zip(timers, calls, strict=True)] for _ in range(repeats)]
    return np.min(rounds, axis=0)


def main():
    print("| statistic | data set | batch | ours, µs a set | NumPy | speed-up (target ≥ 1) |")
    print("|---|---|---|---|---|---|")
    by_size = {size: cases(size) for size in BATCH_SIZES}
    for name, size in itertools.product(by_size[BATCH_SIZES[0]], BATCH_SIZES):
        ours, plain, data = by_size[size][name]
        expected = plain(data).reshape(size, -1)
        np.testing.assert_allclose((ours(data) - expected) / abs(expected).max(0), 0, atol=1e-4)
        fast, slow = best_times([ours, plain], data) / size * 1e6
        shape = "×".join(map(str, data.shape[1:]))
        print(f"| {name} | {shape} | {size} | {fast:.3f} | {slow:.3f} | {slow / fast:.2f} |")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
