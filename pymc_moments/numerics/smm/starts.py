"""A search from several starts: cheap descents from each, and careful ones from the best."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_moments.numerics.distances import euclidean, robust_scale
from pymc_moments.numerics.smm.region import Region
from pymc_moments.numerics.smm.search import Search, Solution

# The share of a round of single simulations that the next round is drawn around.
ELITE = 0.15
# Another solution is a rival if it is this many standard errors away, and this near in deviance.
RIVAL_DISTANCE, RIVAL_DEVIANCE = 4.0, 4.0


def choose_starts(
    region: Region,
    simulate: Callable[[np.ndarray], np.ndarray],
    observed: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return promising starts that lie far apart, and the spread of the points they came from.

    `simulate` gives one run for each row. Each round keeps the points whose runs came nearest to
    the data, and scatters the next around them.
    """
    points = region.candidates
    runs, size = simulate(points), len(points)
    if np.isnan(runs).all():
        raise ValueError(
            f"All {size} simulations failed, at values from all over the priors or around the "
            "start. Check that the simulator and the summary return finite numbers."
        )
    for remaining in (2, 1, 0):
        succeeded = ~np.isnan(runs[:, 0])
        points, runs = points[succeeded], runs[succeeded]
        responsive = ~_on_plateau(runs, observed)
        points, runs = points[responsive], runs[responsive]
        with np.errstate(over="ignore"):
            distances = euclidean((runs - observed) / robust_scale(runs, observed))
        nearest = np.argsort(distances)[: max(int(ELITE * size), 1)]
        points, runs = points[nearest], runs[nearest]
        spread = np.maximum(
            points.std(axis=0), 1e-3 * region.spread * (np.ptp(points, axis=0) == 0)
        )
        if remaining:
            parent, first, second = points[rng.integers(len(points), size=(3, size // 2))]
            jitter = 0.1 * spread * rng.standard_normal(parent.shape)
            new = parent + rng.random((len(parent), 1)) * (first - second) + jitter
            if len(new := new[region.allows(new)]):
                points, runs = np.vstack([points, new]), np.vstack([runs, simulate(new)])
    scaled = points[: max(len(points) // 2, count)] / spread
    chosen, clearance = [0], euclidean(scaled - scaled[0])
    while len(chosen) < count and clearance.any():
        chosen.append(int(clearance.argmax()))
        clearance = np.minimum(clearance, euclidean(scaled - scaled[chosen[-1]]))
    return points[chosen], spread


def _on_plateau(runs: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Mark the runs that miss the data alike, if most but not all do. No slope leads from there."""
    usual = np.median(runs, axis=0)
    alike = (runs == usual).all(axis=1)
    return alike & (0.5 < alike.mean() < 1) & (usual != observed).any()


def best_descent(
    scout: Search, search: Search, starts: np.ndarray, spread: np.ndarray
) -> tuple[Solution, list[Solution]]:
    """Scout from every start, and search on from the best. Return a solution and its rivals."""

    def deviance(solution: Solution) -> float:
        return solution.features.deviance

    def report(solution: Solution) -> None:
        path.append(solution)
        scout.report(solution)

    found: list[Solution] = []
    for point in starts:
        path: list[Solution] = []
        solution = replace(scout, report=report).descend(point, np.diag(spread / 3), found)
        if solution and search.targets.with_products:
            # The scout matches the means alone, and may spoil the covariance to do so.
            solution = replace(min(path, key=deviance), converged=solution.converged)
        found += [solution] if solution else []
    found.sort(key=deviance)
    polished: list[Solution] = []
    for solution in found:
        # The cheap deviances are noisy, so near misses get a careful look too.
        is_near_miss = deviance(solution) < deviance(found[0]) + 3 * RIVAL_DEVIANCE
        is_new = all(solution.distance(other.point) > RIVAL_DISTANCE for other in polished)
        if not polished or (is_near_miss and is_new and solution.is_isolated):
            better = search.polish(solution, polished)
            polished += [better] if better else []
    if not polished:
        raise ValueError(
            "Too many simulations failed near every start to estimate the covariance of the "
            "statistics. Make the simulator fail less often, or pass a better start=."
        )
    best, *others = sorted(polished, key=deviance)
    rivals = [
        other
        for other in others
        if other.is_isolated
        and best.is_isolated
        and deviance(other) < deviance(best) + RIVAL_DEVIANCE / search.targets.n_data_sets
        and best.distance(other.point) > RIVAL_DISTANCE
    ]
    return search.fix_integers(best), rivals
