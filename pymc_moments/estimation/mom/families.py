"""The distributions that `mom` fits, in PyMC's parameters, with their moment solutions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import euler_gamma, inf, pi, sqrt
from scipy import special, stats

from pymc_moments.estimation.mom.laws import Law, raised

REAL, POSITIVE, UNIT = (-inf, inf), (0.0, inf), (0.0, 1.0)


class Sample:
    """The data's mean `m`, variance `v` and further moments, with the number of trials `n`."""

    def __init__(self, y: np.ndarray, n: float) -> None:
        self.y, self.n = y, np.float64(n)
        self.m, self.v = y.mean(), y.var()
        self.sd = sqrt(self.v)

    @cached_property
    def skew(self) -> float:
        """The skewness."""
        return raised((self.y - self.m) / self.sd, 3).mean()

    @cached_property
    def kurtosis(self) -> float:
        """The excess kurtosis."""
        return raised((self.y - self.m) / self.sd, 4).mean() - 3

    def factorial(self, order: int) -> float:
        """Return the mean of y (y − 1) ... (y − order + 1)."""
        return np.mean(math.prod(self.y - k for k in range(order)))


@dataclass(frozen=True)
class Family:
    """What `mom` needs to know about one distribution."""

    space: dict[str, tuple[float, float]]  # the parameters and their open ranges
    law: Callable[..., Law]
    solve: Callable[[Sample], tuple]  # matches `orders`, in the order of `space`
    support: tuple[float, float] = REAL  # of the data, whatever the parameters
    is_exact: bool = True  # or `solve` only gives a start
    fallback: Callable[[Sample], tuple] | None = None  # a start for when `solve` leaves the space
    orders: tuple[int, ...] = (1, 2, 3)  # the first of these are matched, one for each parameter
    mean: str | None = None  # the parameter that is the mean
    has_trials: bool = False  # a further parameter, n, must be fixed
    advice: str = ""  # what to try when the moments fail


def _log_normal(s: Sample) -> tuple:
    variance = np.log1p(s.v / s.m**2)
    return np.log(s.m) - variance / 2, sqrt(variance)


def _beta(s: Sample) -> tuple:
    total = s.m * (1 - s.m) / s.v - 1
    return s.m * total, (1 - s.m) * total


def _weibull(s: Sample) -> tuple:
    alpha = (s.sd / s.m) ** -1.086
    return alpha, s.m / special.gamma(1 + 1 / alpha)


def _student_t(s: Sample) -> tuple:
    nu = 4 + 6 / s.kurtosis if s.kurtosis > 0 else np.nan
    return nu, s.m, s.sd * sqrt(1 - 2 / nu)


def _pareto(s: Sample) -> tuple:
    alpha = 1 + sqrt(1 + s.m**2 / s.v)
    return alpha, s.m * (1 - 1 / alpha)


def _skew_normal(s: Sample) -> tuple:
    shift = np.cbrt(2 * s.skew / (4 - pi))  # of the mean from mu, in standard deviations
    delta = shift * sqrt(pi / 2 / (1 + shift**2))
    return s.m - shift * s.sd, s.sd * sqrt(1 + shift**2), delta / sqrt(1 - delta**2)


def _ex_gaussian(s: Sample) -> tuple:
    nu = s.sd * np.cbrt(s.skew / 2)
    return s.m - nu, sqrt(s.v - nu**2), nu


def _ex_gaussian_law(mu: float, sigma: float, nu: float) -> Law:
    stand_in = Law(stats.logistic, loc=mu + nu, scale=np.hypot(sigma, nu))
    return Law(stats.exponnorm, nu / sigma, loc=mu, scale=sigma, stand_in=stand_in)


def _wald_law(mu: float, lam: float) -> Law:
    variance = np.log1p(mu / lam)
    stand_in = Law(stats.lognorm, sqrt(variance), scale=mu * np.exp(-variance / 2))
    return Law(stats.invgauss, mu / lam, scale=lam, stand_in=stand_in)


def _skew_normal_law(mu: float, sigma: float, alpha: float) -> Law:
    stand_in = Law(stats.norm, loc=mu, scale=sigma)
    return Law(stats.skewnorm, alpha, loc=mu, scale=sigma, stand_in=stand_in)


def _beta_binomial(s: Sample) -> tuple:
    p = s.m / s.n
    total = (s.n - 1) / (s.v / (s.m * (1 - p)) - 1) - 1
    return p * total, (1 - p) * total


def _inflated_binomial(s: Sample) -> tuple:
    p = s.factorial(2) / (s.m * (s.n - 1))
    return s.m / (s.n * p), p


def _inflated_negative_binomial(s: Sample) -> tuple:
    second, third = s.factorial(2) / s.m, s.factorial(3) / s.factorial(2)
    mu = 2 * second - third
    return s.m / mu, mu, mu / (third - second)


def _negative_binomial_law(mu: float, alpha: float, psi: float = 1.0) -> Law:
    return Law(stats.nbinom, alpha, alpha / (alpha + mu), psi=psi)


def _location_scale(kind: object, scale: str, mean: float, sd: float) -> Family:
    """Make the family of mu + scale × x, where x has this mean and standard deviation."""
    return Family(
        {"mu": REAL, scale: POSITIVE},
        lambda mu, **rest: Law(kind, loc=mu, scale=rest[scale]),
        lambda s: (s.m - mean * s.sd / sd, s.sd / sd),
        mean=None if mean else "mu",
    )


BOUNDED_MOMENTS = "Pass bounded functions as moments, such as np.arctan."
ALPHA_BETA = {"alpha": POSITIVE, "beta": POSITIVE}

FAMILIES = {
    "Normal": _location_scale(stats.norm, "sigma", 0, 1),
    "Laplace": _location_scale(stats.laplace, "b", 0, sqrt(2)),
    "Logistic": _location_scale(stats.logistic, "s", 0, pi / sqrt(3)),
    "Gumbel": _location_scale(stats.gumbel_r, "beta", euler_gamma, pi / sqrt(6)),
    "Moyal": _location_scale(stats.moyal, "sigma", euler_gamma + np.log(2), pi / sqrt(2)),
    "Uniform": Family(
        {"lower": REAL, "upper": REAL},
        lambda lower, upper: Law(stats.uniform, loc=lower, scale=upper - lower),
        lambda s: (s.m - sqrt(3) * s.sd, s.m + sqrt(3) * s.sd),
    ),
    "StudentT": Family(
        {"nu": POSITIVE, "mu": REAL, "sigma": POSITIVE},
        lambda nu, mu, sigma: Law(stats.t, nu, loc=mu, scale=sigma),
        _student_t,
        fallback=lambda s: (10, s.m, s.sd),
        orders=(1, 2, 4),
        mean="mu",
        advice="Matching the kurtosis needs tails heavier than the normal's, and nu above 8 for "
        "standard errors. Fix nu, or pass bounded functions as moments.",
    ),
    "SkewNormal": Family(
        {"mu": REAL, "sigma": POSITIVE, "alpha": REAL},
        _skew_normal_law,
        _skew_normal,
        fallback=lambda s: (s.m - np.sign(s.skew) * s.sd, 1.4 * s.sd, 3 * np.sign(s.skew)),
        advice="Its skewness cannot exceed 0.995 in size.",
    ),
    "ExGaussian": Family(
        {"mu": REAL, "sigma": POSITIVE, "nu": POSITIVE},
        _ex_gaussian_law,
        _ex_gaussian,
        fallback=lambda s: (s.m - 0.6 * s.sd, 0.8 * s.sd, 0.6 * s.sd),
        advice="Its skewness lies between 0 and 2.",
    ),
    "Cauchy": Family(
        {"alpha": REAL, "beta": POSITIVE},
        lambda alpha, beta: Law(stats.cauchy, loc=alpha, scale=beta),
        lambda s: (np.median(s.y), stats.iqr(s.y) / 2),
        is_exact=False,
        advice=BOUNDED_MOMENTS,
    ),
    "HalfCauchy": Family(
        {"beta": POSITIVE},
        lambda beta: Law(stats.halfcauchy, scale=beta),
        lambda s: (np.median(s.y),),
        POSITIVE,
        is_exact=False,
        advice='Try moments=["log"].',
    ),
    "HalfNormal": Family(
        {"sigma": POSITIVE},
        lambda sigma: Law(stats.halfnorm, scale=sigma),
        lambda s: (s.m * sqrt(pi / 2),),
        POSITIVE,
    ),
    "Exponential": Family(
        {"lam": POSITIVE},
        lambda lam: Law(stats.expon, scale=1 / lam),
        lambda s: (1 / s.m,),
        POSITIVE,
    ),
    "ChiSquared": Family(
        {"nu": POSITIVE}, lambda nu: Law(stats.chi2, nu), lambda s: (s.m,), POSITIVE
    ),
    "LogNormal": Family(
        {"mu": REAL, "sigma": POSITIVE},
        lambda mu, sigma: Law(stats.lognorm, sigma, scale=np.exp(mu)),
        _log_normal,
        POSITIVE,
        advice="Fit pm.Normal to the logarithms instead.",
    ),
    "Gamma": Family(
        ALPHA_BETA,
        lambda alpha, beta: Law(stats.gamma, alpha, scale=1 / beta),
        lambda s: (s.m**2 / s.v, s.m / s.v),
        POSITIVE,
        advice='Try moments=[1, "log"], which always exist and give maximum likelihood.',
    ),
    "InverseGamma": Family(
        ALPHA_BETA,
        lambda alpha, beta: Law(stats.invgamma, alpha, scale=beta),
        lambda s: (2 + s.m**2 / s.v, s.m * (1 + s.m**2 / s.v)),
        POSITIVE,
        advice="The variance needs alpha above 2, and its standard error alpha above 4. "
        'Try moments=["log", -1], which always exist and give maximum likelihood.',
    ),
    "Weibull": Family(
        ALPHA_BETA,
        lambda alpha, beta: Law(stats.weibull_min, alpha, scale=beta),
        _weibull,
        POSITIVE,
        is_exact=False,
    ),
    "Wald": Family(
        {"mu": POSITIVE, "lam": POSITIVE},
        _wald_law,
        lambda s: (s.m, s.m**3 / s.v),
        POSITIVE,
        mean="mu",
    ),
    "Pareto": Family(
        {"alpha": POSITIVE, "m": POSITIVE},
        lambda alpha, m: Law(stats.pareto, alpha, scale=m),
        _pareto,
        POSITIVE,
        advice='Fix m and pass moments=["log"], which always exists.',
    ),
    "Beta": Family(
        ALPHA_BETA,
        lambda alpha, beta: Law(stats.beta, alpha, beta),
        _beta,
        UNIT,
        fallback=lambda s: (1, 1),
    ),
    "Bernoulli": Family({"p": UNIT}, lambda p: Law(stats.bernoulli, p), lambda s: (s.m,), UNIT),
    "Binomial": Family(
        {"p": UNIT},
        lambda p, n: Law(stats.binom, n, p),
        lambda s: (s.m / s.n,),
        POSITIVE,
        has_trials=True,
    ),
    "BetaBinomial": Family(
        ALPHA_BETA,
        lambda alpha, beta, n: Law(stats.betabinom, n, alpha, beta),
        _beta_binomial,
        POSITIVE,
        fallback=lambda s: (1, 1),
        has_trials=True,
        advice="It needs more variance than a binomial has. Try pm.Binomial.",
    ),
    "Geometric": Family({"p": UNIT}, lambda p: Law(stats.geom, p), lambda s: (1 / s.m,), (1, inf)),
    "Poisson": Family(
        {"mu": POSITIVE}, lambda mu: Law(stats.poisson, mu), lambda s: (s.m,), POSITIVE
    ),
    "NegativeBinomial": Family(
        {"mu": POSITIVE, "alpha": POSITIVE},
        _negative_binomial_law,
        lambda s: (s.m, s.m**2 / (s.v - s.m)),
        POSITIVE,
        fallback=lambda s: (s.m, 1),
        mean="mu",
        advice="It needs a variance above the mean. Try pm.Poisson.",
    ),
    "ZeroInflatedPoisson": Family(
        {"psi": UNIT, "mu": POSITIVE},
        lambda psi, mu: Law(stats.poisson, mu, psi=psi),
        lambda s: (s.m**2 / s.factorial(2), s.factorial(2) / s.m),
        POSITIVE,
        fallback=lambda s: (0.9, s.m),
        advice="It needs a variance above the mean. Try pm.Poisson.",
    ),
    "ZeroInflatedBinomial": Family(
        {"psi": UNIT, "p": UNIT},
        lambda psi, p, n: Law(stats.binom, n, p, psi=psi),
        _inflated_binomial,
        POSITIVE,
        fallback=lambda s: (0.9, s.m / s.n),
        has_trials=True,
        advice="It needs more variance than a binomial has. Try pm.Binomial.",
    ),
    "ZeroInflatedNegativeBinomial": Family(
        {"psi": UNIT, "mu": POSITIVE, "alpha": POSITIVE},
        _negative_binomial_law,
        _inflated_negative_binomial,
        POSITIVE,
        fallback=lambda s: (0.9, s.m, 1),
        advice="Try pm.NegativeBinomial or pm.ZeroInflatedPoisson.",
    ),
}
