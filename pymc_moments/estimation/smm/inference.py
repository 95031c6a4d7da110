"""Standard errors and the J test of a fit by simulation."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pymc_moments.estimation.inference import ChiSquaredTest, LocalFit
from pymc_moments.numerics.distances import euclidean
from pymc_moments.numerics.gmm.weights import DenseWeights
from pymc_moments.numerics.smm.features import Targets
from pymc_moments.numerics.smm.intervals import error_factors
from pymc_moments.numerics.smm.region import Natural, Region
from pymc_moments.numerics.smm.search import Search, Solution

# A p-value is extrapolated once fewer than this many simulated statistics exceed the observed.
TAIL_COUNT = 20


@dataclass(frozen=True, repr=False)
class SimulatedTest(ChiSquaredTest):
    """A J test whose p-value comes from simulations.

    J is chi-squared only if the statistics are normal, which those of one short series seldom are.
    """

    tail: float = math.nan

    @property
    def pvalue(self) -> float:
        """The share of data sets from the fitted model that give so large a statistic."""
        return self.tail

    def __repr__(self) -> str:
        return f"J({self.df}) = {self.statistic:.4g}, p = {self.pvalue:.3g} by simulation"


def upper_tail(value: float, draws: np.ndarray) -> float:
    """Return the share of draws above a value, with an exponential tail fitted to the largest."""
    ordered = np.sort(draws)
    edge = ordered[-TAIL_COUNT - 1]
    if value <= edge:
        return float(np.mean(draws >= value))
    excess = max(ordered[-TAIL_COUNT:].mean() - edge, 2.0)  # a chi-squared tail has 2
    return float(TAIL_COUNT / len(draws) * np.exp((edge - value) / excess))


def j_test(solution: Solution, gap: np.ndarray, n_sim: int, df: int) -> SimulatedTest:
    """Compare the misfit that no parameter can remove with that of simulated data sets."""
    features, slopes = solution.features, solution.slopes
    fitted = slopes.directions[:, slopes.resolved]
    white = np.vstack([features.weights.whiten(gap), features.whiten(features.sample)])
    misfits = ((white - white @ fitted @ fitted.T) ** 2).sum(axis=1)
    # Each run helped to estimate the weights, as the data did not, so it is taken out of them.
    n, own = len(features.sample), misfits[1:]
    held_out = (n - 2) * n**2 * own / ((n - 1) * np.maximum((n - 1) ** 2 - n * own, n))
    statistic = float(misfits[0] / (1 + 1 / n_sim))
    return SimulatedTest(statistic, df, tail=upper_tail(statistic, held_out / (1 + 1 / n)))


def linearise(solution: Solution, natural: Natural, runs: np.ndarray, targets: Targets) -> LocalFit:
    """Work out the errors along the search's axes, and carry them to the reported parameters.

    `runs` are the simulations whose mean was fitted.
    """
    features, slopes = solution.features, solution.slopes
    resolved, n = slopes.resolved, len(features.sample)
    observed, fitted = targets.mean, runs.mean(axis=0)
    # The variance of observed less fitted, in units of one data set's.
    noise = 1 / targets.n_data_sets + 1 / len(runs)
    covariance = noise * features.covariance
    weights = DenseWeights(features.weights.root / np.sqrt(noise))
    local = LocalFit.from_moments(
        observed, fitted, slopes.of_statistics * resolved, covariance, weights
    )
    # The step that the search would take for each simulated data set gives the sandwich.
    steps = slopes.directions[:, resolved] / slopes.strengths[resolved]
    of_parameters = slopes.response_of(natural)
    moves = of_parameters[:, resolved]
    draws = features.project(features.sample, steps) @ moves.T
    # Estimated weights look more efficient than they are.
    spare = max(weights.rank - int(resolved.sum()), 0)
    optimism = (n - 1) * (n - 2) / ((n - 1 - spare) * (n - 2 - spare))
    cov = noise * optimism * np.atleast_2d(np.cov(draws, rowvar=False))
    sensitivity = features.unit * moves @ features.weights.pull_back(steps[: weights.rank]).T

    scale = euclidean(moves)
    unidentified = euclidean(of_parameters[:, ~resolved]) > 0.5 * scale
    scale[scale == 0] = 1
    jacobian = slopes.of_statistics[:, resolved] @ np.linalg.pinv(moves / scale[:, None]) / scale
    cov[unidentified] = cov[:, unidentified] = sensitivity[unidentified] = np.nan
    standard = np.linalg.svd(moves / scale[:, None] / slopes.strengths[resolved], compute_uv=False)
    return replace(
        local,
        jacobian=jacobian,
        rank=int(resolved.sum()),
        unidentified=unidentified,
        condition_number=float(standard[0] / standard[-1]) if resolved.all() else math.inf,
        sensitivity=sensitivity,
        cov=cov,
    )


def checked_fit(search: Search, solution: Solution, natural: Natural) -> tuple[LocalFit, int]:
    """Linearise, and check the errors at their intervals' ends. Also count the runs in the mean."""
    runs = search.usable_runs(solution.point, solution.features)
    runs = runs if len(runs) else solution.features.sample
    local = linearise(solution, natural, runs, search.targets)
    errors = local.std_errors / np.sqrt(1 + search.targets.n_data_sets / len(runs))
    factors = error_factors(search, solution, natural, errors)
    return replace(local, cov=local.cov * np.outer(factors, factors)), len(runs)


def at_bound(region: Region, solution: Solution, natural: Natural) -> np.ndarray:
    """Mark the reported parameters that cannot move a fiftieth of their error in some direction."""
    point, here = solution.point, natural(solution.point[None])[0]
    changes, blocked = [], []
    for move in np.diag(np.where(region.discrete, 0.0, euclidean(solution.axes) / 50)):
        sides = np.array([point + move, point - move])
        allowed = region.allows(sides)
        changes.append(np.abs(natural(sides[allowed][:1]) - here).sum(axis=0))
        blocked.append(not allowed.all())
    return (np.array(changes)[blocked] > 0.5 * np.max(changes, axis=0)).any(axis=0)
