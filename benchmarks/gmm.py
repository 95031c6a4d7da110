"""GMM against statsmodels and linearmodels, and its growth with rows and moments.

Run ``python -m benchmarks.gmm``, or name some of the parts: ``peers``, ``growth``, ``low_rank``.
Times are CPU seconds on one thread.
"""

import sys
import time
import tracemalloc
from functools import partial

import numpy as np
from linearmodels.iv import IVGMM, IVGMMCUE
from scipy.signal import lfilter
from statsmodels.sandbox.regression.gmm import GMM
from threadpoolctl import threadpool_limits

import pymc_moments as pmm

SEEDS = (0, 1, 2)
SMALL, LARGE = (1000, 3, 6), (200_000, 10, 20)  # rows, parameters, moments


def regression(seed, n_rows, n_params, n_moments, persistence=0.0):
    """Simulate regressors, the last one endogenous, and a linear and an exponential response."""
    rng = np.random.default_rng(seed)

    def series(*shape):
        noise = rng.normal(size=(n_rows, *shape)) * np.sqrt(1 - persistence**2)
        return np.ascontiguousarray(lfilter([1], [1, -persistence], noise, axis=0))

    Z = series(n_moments)
    Z[:, 0] = 1
    shock = series()
    X = Z[:, :n_params].copy()
    X[:, -1] = Z[:, n_params - 1 :].sum(axis=1) / np.sqrt(n_moments - n_params + 1) + 0.5 * shock
    index = X @ (0.5 * np.cos(np.arange(n_params)) / np.sqrt(n_params))
    noise = (0.5 * shock + series()) * np.sqrt(0.5 + 0.5 * Z[:, 1] ** 2)
    return X, Z, index + noise, np.exp(index) + noise


def timed(function, repeats=1):
    """Return the least CPU time of some calls, and the result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def contests(seed, size):
    """Yield a peer's fit and ours, by name, on the same problem with the same settings."""
    X, Z, linear, exponential = regression(seed, *size)
    start, two_sls = np.zeros(size[1]), Z.T @ Z / len(Z)

    def residuals(theta):
        return exponential - np.exp(X @ theta)

    def moments(theta):
        return Z * residuals(theta)[:, None]

    class Peer(GMM):
        def momcond(self, params):
            return moments(params)

    def statsmodels():
        model = Peer(exponential, X, Z, k_moms=size[2], k_params=size[1])
        options = {"inv_weights": two_sls, "wargs": {"centered": False}, "optim_args": {"disp": 0}}
        fit = model.fit(start, maxiter=2, **options)
        return fit.params, fit.bse

    def linearmodels(kind, **options):
        n_exogenous = size[1] - 1
        model = kind(
            linear, X[:, :n_exogenous], X[:, n_exogenous:], Z[:, n_exogenous:], center=False
        )
        fit = model.fit(**options)
        return fit.params.to_numpy(), fit.std_errors.to_numpy()

    gmm, linear_gmm = partial(pmm.gmm, center=False), partial(pmm.linear_gmm, center=False)
    yield (
        statsmodels,
        {
            "statsmodels, same moment function": lambda: gmm(
                moments, start, weights=np.linalg.inv(two_sls)
            ),
            "statsmodels, same function, our default weights": lambda: gmm(moments, start),
            "statsmodels, `instruments=`": lambda: gmm(residuals, start, instruments=Z),
        },
    )
    yield partial(linearmodels, IVGMM), {"linearmodels, two-step": lambda: linear_gmm(linear, X, Z)}
    yield (
        partial(linearmodels, IVGMMCUE, display=False),
        {"linearmodels, CUE": lambda: linear_gmm(linear, X, Z, method="cue")},
    )


def peers():
    print("| rows, parameters, moments | against | peer | ours | speed-up | target | gap in s.e. |")
    print("|---|---|---|---|---|---|---|")
    for size, repeats, targets in [(SMALL, 10, (2, 2, 2, 2, 2)), (LARGE, 1, (5, 5, 15, 5, 20))]:
        figures = {}
        for seed in SEEDS:
            for peer, ours in contests(seed, size):
                peer_time, (params, errors) = timed(peer, repeats)
                for name, fit in ours.items():
                    our_time, estimate = timed(fit, repeats)
                    difference = np.abs((estimate.params - params) / errors).max()
                    row = peer_time, our_time, peer_time / our_time, difference
                    figures.setdefault(name, []).append(row)
        for (name, rows), target in zip(figures.items(), targets, strict=True):
            peer_time, our_time, ratio, difference = np.median(rows, axis=0)
            print(
                f"| {size[0]:,}, {size[1]}, {size[2]} | {name} | {1000 * peer_time:,.1f} ms "
                f"| {1000 * our_time:,.1f} ms | {ratio:.1f}× | {target}× | {difference:.0e} |"
            )


def growth():
    sizes = (250_000, 500_000, 1_000_000, 2_000_000)
    options = {
        "robust": {},
        "HAC, Bartlett": {"covariance": "hac"},
        "HAC, prewhitened QS": {
            "covariance": "hac",
            "kernel": "quadratic_spectral",
            "prewhite": True,
        },
    }
    figures = {name: [] for name in options}
    for n_rows in sizes:
        X, Z, _, y = regression(0, n_rows, *SMALL[1:], persistence=0.7)

        def residuals(theta, X=X, y=y):
            return y - np.exp(X @ theta)

        for name, given in options.items():
            fit = partial(pmm.gmm, residuals, np.zeros(X.shape[1]), instruments=Z, **given)
            figures[name].append((timed(fit, 2)[0], peak_megabytes(fit)))
    heads = " | ".join(f"{size:,} rows" for size in sizes)
    print(f"| `gmm`, {SMALL[2]} moments | {heads} | exponent of time | of memory | target |")
    print("|---" * (len(sizes) + 4) + "|")
    for name, rows in figures.items():
        cells = " | ".join(f"{seconds:.2f} s, {memory:.0f} MB" for seconds, memory in rows)
        time_slope, memory_slope = np.polyfit(np.log(sizes), np.log(rows), 1)[0]
        print(f"| {name} | {cells} | {time_slope:.2f} | {memory_slope:.2f} | 1 |")


def low_rank():
    n_rows, n_moments, n_factors = 2000, 5000, 5
    rng = np.random.default_rng(0)
    design, truth = rng.normal(size=(n_moments, 3)) + 1, np.array([1.0, -2.0, 0.5])
    shared = rng.normal(size=(n_rows, n_factors)) @ (rng.normal(size=(n_factors, n_moments)) + 1)
    data = design @ truth + shared + rng.normal(size=(n_rows, n_moments))
    print(
        f"| {n_moments:,} moments, {n_rows:,} rows ({data.nbytes / 1e6:.0f} MB) | time "
        "| peak memory | mean standard error | largest error in s.e. |"
    )
    print("|---|---|---|---|---|")
    for rank in (0, n_factors):
        fit = partial(pmm.gmm, lambda theta: data - design @ theta, np.zeros(3), rank=rank)
        seconds, estimate = timed(fit)
        miss = np.abs((estimate.params - truth) / estimate.std_errors).max()
        print(
            f"| `rank={rank}` | {seconds:.1f} s | {peak_megabytes(fit):.0f} MB "
            f"| {estimate.std_errors.mean():.2g} | {miss:.1f} |"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, growth, low_rank)}
    with threadpool_limits(1):
        X, Z, y, _ = regression(0, *SMALL)
        cold, _ = timed(lambda: pmm.gmm(lambda b: y - X @ b, np.zeros(3), instruments=Z))
        print(f"The first fit in a process took {1000 * cold:.1f} ms.\n")
        for name in sys.argv[1:] or parts:
            parts[name]()
            print(flush=True)
