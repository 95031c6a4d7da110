"""Reference posteriors of the benchmark models, by importance sampling in NumPy and SciPy alone.

Run ``python -m benchmarks.references`` after changing a model, to write references.json again.
"""

import json
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.models import G_AND_K, MA2, MA2_SERIES, RICKER

PATH = Path(__file__).with_suffix(".json")


def reference(case):
    """Return the stored mean and covariance of a case's posterior."""
    stored = json.loads(PATH.read_text())[case.name]
    return np.array(stored["mean"]), np.array(stored["covariance"])


def gaps(case, rng, points):
    """Simulate at each point, and return the statistics less the observed ones."""
    return case.summary(case.simulator(rng, *points.T)) - case.summary(case.observed[None])


def hits(case, rng, points):
    distances = [
        np.linalg.norm(gaps(case, rng, block), axis=1) for block in np.array_split(points, 500)
    ]
    return np.concatenate(distances) <= case.epsilon


def synthetic_likelihood(case, rng, points, n_sim=1000):
    def density(point):
        simulated = gaps(case, rng, np.tile(point, (n_sim, 1)))
        scale = simulated.std(axis=0)
        simulated /= scale
        normal = stats.multivariate_normal(simulated.mean(axis=0), np.cov(simulated.T))
        return normal.pdf(np.zeros(len(scale))) / scale.prod()

    return np.array([density(point) for point in points])


def exact_moving_average_likelihood(case, rng, points):
    n = len(case.observed)
    lags = np.abs(np.subtract.outer(range(n), range(n))).clip(max=3)
    covariances = (np.array([1 + a**2 + b**2, a + a * b, b, 0])[lags] for a, b in points)
    return np.array([stats.multivariate_normal.pdf(case.observed, cov=c) for c in covariances])


def importance_sample(case, likelihood, size, rng):
    """Adapt a wide, heavy-tailed proposal in three small rounds, then weigh `size` points."""
    lower, upper = np.array(list(case.bounds.values())).T
    mean, covariance = np.array(case.truth), np.diag(((upper - lower) / 30) ** 2)
    for count in [size // 10] * 3 + [size]:
        proposal = stats.multivariate_t(mean, 1.5 * covariance, df=3, seed=rng)
        points = proposal.rvs(count)
        points = points[((lower < points) & (points < upper)).all(axis=1)]
        weights = likelihood(case, rng, points) / proposal.pdf(points)
        weights /= weights.sum()
        mean, covariance = weights @ points, np.cov(points.T, aweights=weights)
    ess = round(1 / (weights @ weights))
    return {"mean": mean.tolist(), "covariance": covariance.tolist(), "ess": ess}


def main():
    rng = np.random.default_rng(0)
    plans = [
        (MA2, hits, 3_000_000),
        (G_AND_K, hits, 3_000_000),
        (RICKER, synthetic_likelihood, 4000),
        (MA2_SERIES, exact_moving_average_likelihood, 20_000),
    ]
    posteriors = {plan[0].name: importance_sample(*plan, rng) for plan in plans}
    PATH.write_text(json.dumps(posteriors, indent=1) + "\n")


if __name__ == "__main__":
    main()
