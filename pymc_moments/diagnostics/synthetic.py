"""Whether a synthetic likelihood is quiet enough, and its statistics normal enough."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special, stats

from pymc_moments.common import MomentsWarning, RandomSeed, check_count
from pymc_moments.diagnostics import plots
from pymc_moments.diagnostics.check import Check, NotApplicable, NotPossible, worst_names
from pymc_moments.diagnostics.fit import Fit
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.numerics.distances import decorrelation
from pymc_moments.numerics.scaling import uniform_scores
from pymc_moments.numerics.synthetic import noise_variances
from pymc_moments.population.noise import TARGET_NOISE, simulations_for
from pymc_moments.simulation.workers import sharing_workers

MULTIPLES = (0.25, 0.5, 1, 2, 4)
# Each point gets this many times n_sim simulations, which are split into estimates of each size.
N_POINTS, N_ESTIMATES = 4, 24
MOST_NOISE = 2.0
# The Kolmogorov distance from normal is 0.16 for an exponential, and 0.04 for the variance of 25.
MOST_DISTANCE = 0.1
# At most this share of simulations may lie outside the normal's 99.9% contour.
MOST_OUTLYING = 0.05
FEWEST_SIMULATIONS = 500
LEVELS = special.ndtr(np.linspace(-2.8, 2.8, 41))


@sharing_workers
def noise(
    fit: xr.DataTree,
    *,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
) -> Check:
    """Measure the noise of a synthetic log-likelihood against `n_sim`, at central draws.

    It costs 96 times `n_sim` simulations, and fails if the standard deviation is above 2.

    Parameters
    ----------
    fit, executor, model, random_seed
        As for `misfit`.

    Returns
    -------
    Check
        Its data hold ``n_sim`` and ``sd`` for each ``multiple`` of the fit's own `n_sim`.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.SyntheticLikelihood("y", lambda rng, mu: rng.normal(mu), mu, observed=0.0)
    ...     idata = pm.sample(random_seed=1)  # doctest: +SKIP
    ...     pmm.checks.noise(idata).plot()  # doctest: +SKIP
    """
    read = Fit.of(fit, model, random_seed, executor)
    if not (suffixes := read.suffixes("synthetic_n_sim")):
        raise NotApplicable("This needs pm.sample's fit of a pmm.SyntheticLikelihood.")
    sizes, sds, names, findings, problems = [], [], [], [], []
    for suffix in suffixes:
        likelihood = read.likelihood(suffix)
        if not isinstance(likelihood, SyntheticEstimator):
            raise ValueError(f"{likelihood.name!r} is not synthetic. Pass the fitted model.")
        n_sim = likelihood.n_sim = int(read.stats[f"synthetic_n_sim{suffix}"].max())
        pool = read.simulate(likelihood, read.typical_points(N_POINTS), N_ESTIMATES * n_sim)
        with warnings.catch_warnings(action="ignore", category=MomentsWarning):  # the fit gave them
            likelihood.survey(pool, pool[:, 0])
            likelihood.learn(pool, 1)
        sizes.append([max(int(multiple * n_sim), 1) for multiple in MULTIPLES])
        sds.append([_noise(likelihood, pool, size) for size in sizes[-1]])
        names.append(likelihood.name)
        sd = sds[-1][MULTIPLES.index(1)]
        findings.append(f"the log-likelihood of {names[-1]} has sd {sd:.2g} at n_sim={n_sim}")
        if sd > MOST_NOISE:
            # The largest size is nearest to the 1 / n_sim law, and so the best to start from.
            likelihood.n_sim = sizes[-1][-1]
            wanted = simulations_for(likelihood, min(sds[-1][-1] / TARGET_NOISE, 100))
            problems.append(
                f"Too few simulations: such noise makes chains stick. Give {names[-1]!r} n_sim="
                f"{max(wanted, 2 * n_sim)}, or use fewer statistics."
            )
    dims = ("likelihood", "multiple")
    data = xr.Dataset(
        {"n_sim": (dims, sizes), "sd": (dims, sds)},
        {"likelihood": names, "multiple": list(MULTIPLES)},
        {"target": TARGET_NOISE, "limit": MOST_NOISE},
    )
    return Check("noise", data, "; ".join(findings), tuple(problems), plots.noise)


def _noise(likelihood: SyntheticEstimator, pool: np.ndarray, n_sim: int) -> float:
    if n_sim < likelihood.fewest:
        return np.nan
    count = pool.shape[1] // n_sim
    groups = pool[:, : count * n_sim].reshape(-1, n_sim, pool.shape[2])
    values = likelihood.outcomes(groups).reshape(-1, count)
    return float(np.sqrt(np.median(noise_variances(values))))


@sharing_workers
def normality(
    fit: xr.DataTree,
    *,
    n_simulations: int = 2000,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
) -> Check:
    """Check that the statistics are near enough to normal for a synthetic likelihood.

    No statistic is exactly normal, so this judges size and not significance. It fails if a
    distribution function is off by 0.1, or 5% of simulations lie outside the 99.9% contour.

    Parameters
    ----------
    fit, executor, model, random_seed
        As for `misfit`.
    n_simulations : int
        Simulations at one central draw.

    Returns
    -------
    Check
        Its data hold each statistic's ``distance`` from normal, ``skewness``, ``kurtosis`` (the
        excess) and standardised ``quantiles``, and those of the squared Mahalanobis ``radius``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu")
    ...     y = pmm.ABC("y", lambda rng, mu: rng.lognormal(mu), mu, observed=1.0)
    ...     idata = pmm.reference_table(5000, progressbar=False).sample(random_seed=1)
    ...     pmm.checks.normality(idata, random_seed=1).passed
    False
    """
    read = Fit.of(fit, model, random_seed, executor)
    count = check_count("n_simulations", n_simulations, FEWEST_SIMULATIONS)
    chosen = assuming_normality(read) or read.likelihoods
    simulated = np.hstack([read.simulate(lik, read.typical_points(1), count)[0] for lik in chosen])
    simulated = simulated[np.isfinite(simulated).all(axis=1)]
    if len(simulated) < FEWEST_SIMULATIONS or not np.ptp(simulated, axis=0).any():
        raise NotPossible(
            f"This needs {FEWEST_SIMULATIONS} simulations that succeed and vary, got "
            f"{len(simulated)} that succeeded. Raise n_simulations."
        )
    varies = np.ptp(simulated, axis=0) > 0
    data = _shape(simulated[:, varies])
    data = data.assign_coords(statistic=np.array(read.labels(chosen))[varies])
    names, distances, problems = data["statistic"].values, data["distance"].values, []
    remedy = (
        "Transform them (a log often serves), use steadier ones such as quantiles, or use "
        "estimator='semiparametric'."
    )
    if data["flagged"].any():
        listed = worst_names(names, distances, data["flagged"])
        problems.append(f"These statistics are far from normal: {listed}. {remedy}")
    elif data["outlying"] > MOST_OUTLYING:
        problems.append(
            f"Together the statistics are far from normal: {float(data['outlying']):.0%} of "
            f"simulations lie outside the 99.9% contour. {remedy}"
        )
    finding = f"{names[distances.argmax()]} is furthest from normal, at {distances.max():.2f}"
    return Check("normality", data, finding, tuple(problems), plots.normality)


def assuming_normality(read: Fit) -> list[Any]:
    """Return the likelihoods that take their statistics to be normal."""
    synthetic = [lik for lik in read.likelihoods if isinstance(lik, SyntheticEstimator)]
    return [lik for lik in synthetic if lik.settings.estimator != "semiparametric"]


def _shape(simulated: np.ndarray) -> xr.Dataset:
    z = (simulated - simulated.mean(axis=0)) / simulated.std(axis=0)
    # Mid-ranks keep the steps of a count from being taken for a wrong shape.
    distances = np.abs(uniform_scores(z) - special.ndtr(z)).max(axis=0)
    whitened = z @ decorrelation(z.T @ z / len(z))
    radii, (n, k) = (whitened**2).sum(axis=1), whitened.shape
    # Among the rows that gave the covariance, squared radii follow a beta law.
    law = stats.beta(k / 2, max(n - k - 1, 1) / 2, scale=n - 1)
    return xr.Dataset(
        {
            "distance": ("statistic", distances),
            "skewness": ("statistic", (z**3).mean(axis=0)),
            "kurtosis": ("statistic", (z**4).mean(axis=0) - 3),
            "flagged": ("statistic", distances > MOST_DISTANCE),
            "quantiles": (("level", "statistic"), np.quantile(z, LEVELS, axis=0)),
            "radius": ("level", np.quantile(radii, LEVELS)),
            "normal_radius": ("level", law.ppf(LEVELS)),
            "outlying": np.mean(radii > law.ppf(0.999)),
        },
        {"level": LEVELS},
    )
