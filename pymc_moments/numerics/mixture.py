"""Mixtures of Student-t distributions, fitted to weighted particles for use as proposals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from pymc_moments.numerics.weights import (
    effective_size,
    log_sums,
    normalise,
    resample,
    weighted_variance,
)

COMPONENT_COUNTS = (2, 3, 5, 8, 12)
MOST_FIT_PARTICLES = 1500
MOST_EM_STEPS = 30


@dataclass(frozen=True)
class StudentMixture:
    """A mixture of multivariate Student-t distributions.

    Attributes
    ----------
    weights : ndarray of shape (components,)
    means : ndarray of shape (components, d)
    factors : ndarray of shape (components, d, d)
        Lower Cholesky factors of the scale matrices.
    dofs : ndarray of shape (components,)
    """

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    dofs: np.ndarray

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws, of shape (size, d)."""
        # NumPy's draw jumps at a chance of one half, so last digits must not reach it.
        weights = self.weights.astype(np.float32).astype(float)
        counts = rng.multinomial(size, weights / weights.sum())
        points = rng.standard_normal((size, self.means.shape[1]))
        parts = np.split(points, np.cumsum(counts)[:-1])
        for part, mean, factor, dof in zip(parts, self.means, self.factors, self.dofs, strict=True):
            if len(part):
                stretch = np.sqrt(dof / rng.chisquare(dof, len(part)))
                part[:] = ((factor @ part.T) * stretch + mean[:, None]).T
        return points.take(rng.permutation(size), axis=0)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the normalised log density of each row."""
        rows = max(1, 2**17 // self.means.size)
        if len(points) > rows:
            starts = range(0, len(points), rows)
            return np.concatenate([self.log_density(points[i : i + rows]) for i in starts])
        return log_sums(self.log_components(points))

    def log_components(self, points: np.ndarray) -> np.ndarray:
        """Return each component's log share of the density, as (components, rows)."""
        dofs, d = self.dofs[:, None], self.means.shape[1]
        radii = _squared_radii(points, self.means, self._inverse_factors)
        return self._log_constants[:, None] - (dofs + d) / 2 * np.log1p(radii / dofs)

    def widened(self, factor: float, dof: float | None = None) -> "StudentMixture":
        """Multiply every component's scale by `factor`, and optionally change its tails."""
        dofs = self.dofs if dof is None else np.full_like(self.dofs, dof)
        return replace(self, factors=self.factors * factor, dofs=dofs)

    @property
    def mean(self) -> np.ndarray:
        """The mean of each coordinate."""
        return self.weights @ self.means

    @property
    def variance(self) -> np.ndarray:
        """The variance of each coordinate, were the components normal."""
        between = (self.means - self.mean) ** 2
        return self.weights @ (between + (self.factors**2).sum(axis=2))

    @cached_property
    def _inverse_factors(self) -> np.ndarray:
        return _invert(self.factors)

    @cached_property
    def _log_constants(self) -> np.ndarray:
        d = self.means.shape[1]
        student = gammaln((self.dofs + d) / 2) - gammaln(self.dofs / 2)
        volume = d / 2 * np.log(np.pi * self.dofs) + _log_determinants(self.factors)
        return np.log(self.weights) + student - volume


def blend(mixtures: Sequence[StudentMixture], shares: Sequence[float]) -> StudentMixture:
    """Join mixtures into one, in proportion to `shares`."""
    weights = np.concatenate([m.weights * s for m, s in zip(mixtures, shares, strict=True)])
    return StudentMixture(
        weights / weights.sum(),
        np.concatenate([mixture.means for mixture in mixtures]),
        np.concatenate([mixture.factors for mixture in mixtures]),
        np.concatenate([mixture.dofs for mixture in mixtures]),
    )


def fit_mixture(
    points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator
) -> StudentMixture:
    """Fit a normal mixture by EM, choose its size, and give it Student-t tails.

    The points must differ in every coordinate.
    """
    size = effective_size(log_weights)
    if len(points) > MOST_FIT_PARTICLES:
        chosen, counts = np.unique(
            resample(log_weights, MOST_FIT_PARTICLES, rng), return_counts=True
        )
        points, log_weights = points[chosen], np.log(counts)
        size = min(size, effective_size(log_weights))
    weights = normalise(log_weights)
    d = points.shape[1]
    centre = weights @ points
    sd = np.sqrt(weighted_variance(points, weights))
    standard = (points - centre) / sd

    # Each parameter must earn half as much again as Akaike's criterion asks.
    penalty = 1.5 * (1 + d + d * (d + 1) / 2) / size
    best = _expectation_maximisation(standard, weights, np.ones((1, len(points))), size)
    best_score, misses = best[0] - penalty, 0
    for count in COMPONENT_COUNTS:
        if misses == 2 or size < 3 * count * (d + 2):
            break
        fit = _expectation_maximisation(
            standard, weights, _seeds(standard, weights, count, rng), size
        )
        score = fit[0] - penalty * len(fit[1])
        misses = 0 if score > best_score else misses + 1
        if score > best_score:
            best, best_score = fit, score
    _, shares, means, factors = best
    # In many dimensions, heavy tails would put most draws at the wrong radius.
    dofs = np.full(len(shares), 4.0 + 2 * d)
    return StudentMixture(shares, centre + means * sd, factors * sd[:, None], dofs)


def _seeds(
    points: np.ndarray, weights: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Assign points to centres that are drawn far apart, as k-means++ does."""
    gaps = np.empty((count, len(points)))
    chances = weights
    for index in range(count):
        if not chances.any():  # every distinct point is already a centre
            return (gaps[:index] == gaps[:index].min(axis=0)).astype(float)
        centre = points[rng.choice(len(points), p=chances / chances.sum())]
        gaps[index] = ((points - centre) ** 2).sum(axis=1)
        chances = weights * gaps[: index + 1].min(axis=0)
    return (gaps == gaps.min(axis=0)).astype(float)


def _expectation_maximisation(
    points: np.ndarray, weights: np.ndarray, membership: np.ndarray, size: float
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean log density, and the shares, means and Cholesky factors that give it."""
    score = -np.inf
    for _ in range(MOST_EM_STEPS):
        mass = membership * weights
        mass = mass[mass.sum(axis=1) > 0.5 / size]
        shares = mass.sum(axis=1)
        means = mass @ points / shares[:, None]
        gaps = points.T - means[:, :, None]
        scatter = (gaps * mass[:, None]) @ gaps.transpose(0, 2, 1)
        factors = np.linalg.cholesky(_steadied(scatter, mass, size))
        shares /= shares.sum()
        heights = np.log(shares) - _log_determinants(factors)
        joint = heights[:, None] - _squared_radii(points, means, _invert(factors)) / 2
        density = log_sums(joint)
        previous, score = score, weights @ density
        if len(shares) == 1 or score - previous < 1e-3:
            break
        membership = np.exp(joint - density)
    return score, shares, means, factors


def _steadied(scatter: np.ndarray, mass: np.ndarray, size: float) -> np.ndarray:
    """Return covariances that borrow from the pooled shape, which keeps every one invertible."""
    d, shares = scatter.shape[1], mass.sum(axis=1)
    pooled = scatter.sum(axis=0)
    pooled += np.diag(np.diag(pooled) * (1.0 if size < 3 * d else 1e-10) + 1e-24)
    # A component that many points show to be narrow, like a prior's spike, must not be swamped.
    own = np.diagonal(scatter, axis1=1, axis2=2) / shares[:, None]
    is_sure = shares**2 / np.einsum("kn,kn->k", mass, mass) >= 3 * d + 15
    units = np.where(is_sure[:, None], np.clip(3 * np.sqrt(own / np.diag(pooled)), 1e-12, 1), 1.0)
    borrowed = 2 / size
    loan = borrowed * pooled * units[:, :, None] * units[:, None]
    return (scatter + loan) / (shares + borrowed)[:, None, None]


def _invert(factors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(factors, axis=2)  # coordinates may differ hugely in their units
    return np.linalg.inv(factors / lengths[:, :, None]) / lengths[:, None, :]


def _squared_radii(points: np.ndarray, means: np.ndarray, inverses: np.ndarray) -> np.ndarray:
    whitened = inverses @ (np.ascontiguousarray(points.T) - means[:, :, None])
    return np.einsum("kdn,kdn->kn", whitened, whitened)


def _log_determinants(factors: np.ndarray) -> np.ndarray:
    return np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
