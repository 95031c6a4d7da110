"""Learning the density of one simulator's statistics as a function of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.special import ndtri, softmax

from pymc_moments.emulation.coding import ArgumentCoding, StatisticCoding
from pymc_moments.emulation.fence import NO_FENCE, Fence
from pymc_moments.numerics.conditional_mixture import NUMPY, Mixture, Values, log_sum_exp
from pymc_moments.numerics.network import Network, run_together, train

HIDDEN = (64, 64, 64)
COMPONENT_COUNTS = (1, 2, 4, 8, 16)
# Bounds on the cost of a training step: entries of U in a component, and outputs in all.
MOST_ENTRIES = 1300
MOST_OUTPUTS = 1400
# Each network is judged on a different one of this many parts of the simulations.
FOLDS = 8
ENSEMBLE_SIZE = 4
# Sharp features need the first, and smooth functions of many parameters gain by the second.
WEIGHT_DECAYS = (0.1, 1.0)
# What another size must gain on held-out simulations, in nats each.
SIZE_GAIN = 0.01
# Simulations outside the focus together count for at most this share of those inside it.
FAR_WEIGHT = 0.2
# In judging a final fit they count this much less again. At full weight they drown the focus. With
# none, a barely trained network can win, whose likelihood stays high far from the posterior.
FAR_SAY = 0.1
# No network's log density counts for more than this above the middle of the ensemble's.
MOST_DISSENT = 2.0
# The outputs for this many rows stay in the processor's cache.
CHUNK_ROWS = 500


class Member(NamedTuple):
    """One network of an ensemble, with the form of the mixture that it describes."""

    mixture: Mixture
    network: Network


# A member, after its loss on held-out simulations.
type Scored = tuple[float, Member]


@dataclass(frozen=True)
class LearnedDensity:
    """The mean of several mixture density networks, which is itself a Gaussian mixture.

    The first member has the size that did best on held-out simulations. In a final fit, all do.
    """

    arguments: ArgumentCoding
    statistics: StatisticCoding
    members: tuple[Member, ...]
    fence: Fence = NO_FENCE

    @property
    def components(self) -> int:
        """The number of Gaussians that held-out simulations chose."""
        return self.members[0].mixture.components

    def log_density(self, arguments: np.ndarray, coded: Values) -> np.ndarray:
        """Return a log-likelihood for each row of arguments, given ``statistics.at_zero(...)``."""
        if len(arguments) > CHUNK_ROWS:
            starts = range(0, len(arguments), CHUNK_ROWS)
            chunks = (slice(start, start + CHUNK_ROWS) for start in starts)
            return np.concatenate([self.log_density(arguments[s], coded.rows(s)) for s in chunks])
        inputs = self.arguments(arguments)
        residuals, inputs = self.statistics.residuals(coded, inputs), inputs.astype(np.float32)
        each = [m.log_density(network(inputs), residuals) for m, network in self.members]
        return _pooled(np.stack(each, axis=-1), len(each), NUMPY) - self.fence.penalty(inputs)

    def log_density_graph(self, arguments: Any, coded: Values) -> Any:
        """Do the same in PyTensor for one row. All members take one pass, which compiles faster."""
        (mixture,) = {member.mixture for member in self.members}
        inputs = self.arguments(arguments, pt)
        outputs = run_together([member.network for member in self.members], inputs, pt)[:, 0]
        each = mixture.log_density(outputs, self.statistics.residuals(coded, inputs), pt)
        return _pooled(each, len(self.members), pt) - self.fence.penalty(inputs[0], pt)

    def normal_scores(
        self, arguments: np.ndarray, statistics: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return residuals that are independent standard normals if the density is right."""
        inputs = self.arguments(arguments)
        residuals = self.statistics.residuals(self.statistics.at_zero(statistics), inputs)
        uniforms = rng.random(residuals.values.shape)
        each = [m.chain_cdf(network(inputs), residuals, uniforms) for m, network in self.members]
        cdfs, log_weights = zip(*each, strict=True)
        return ndtri(np.clip((softmax(log_weights, axis=0) * cdfs).sum(axis=0), 1e-15, 1 - 1e-15))


def learn_density(
    arguments: np.ndarray,
    statistics: np.ndarray,
    observed: np.ndarray,
    focus: np.ndarray,
    *,
    n_prior: int,
    components: int | None,
    thorough: bool,
    rng: np.random.Generator,
) -> LearnedDensity:
    """Fit an ensemble by maximum likelihood, choosing its size on held-out simulations.

    Parameters
    ----------
    arguments, statistics : ndarray
        One row a simulation. The first `n_prior` come from the prior, and failures are NaN.
    observed : ndarray
    focus : ndarray of bool
        The rows near the posterior. Choosing them by their arguments leaves the fit unbiased.
    n_prior : int
    components : int or None
        The size at which the search starts. None asks for one Gaussian on the statistics' own
        scale, whose best fit has their mean and covariance whatever their shape.
    thorough : bool
        Whether this is the final fit. One that only guides a round tries just two sizes.
    rng : Generator
    """
    succeeded = ~np.isnan(statistics[:, 0])
    argument_coding = ArgumentCoding.fit(arguments, focus, n_prior)
    inputs = argument_coding(arguments)
    coding = StatisticCoding.fit(
        statistics[succeeded], observed, inputs[succeeded], focus[succeeded], components is None
    )
    residuals = coding.residuals(coding.at_zero(statistics), inputs)
    weights = np.where(focus, 1.0, min(1.0, FAR_WEIGHT * focus.sum() / max((~focus).sum(), 1)))
    # Dealing the rows out in this order gives every fold its share of the focus and the failures.
    folds = np.argsort(np.lexsort((rng.random(len(focus)), succeeded, focus))) % FOLDS

    def fit(mixture: Mixture, fold: int, decay: float = WEIGHT_DECAYS[0]) -> Scored:
        outputs = mixture.initial_outputs(np.average(~succeeded, weights=weights), rng)
        network, loss = train(
            Network.initial((inputs.shape[1], *HIDDEN, mixture.n_outputs), rng, outputs),
            inputs,
            mixture.loss(residuals),
            folds == fold,
            rng,
            weights=np.where((folds == fold) & ~focus & thorough, FAR_SAY, 1.0) * weights,
            paces=mixture.paces,
            weight_decay=decay,
            max_steps=_max_steps(mixture, len(inputs), thorough),
        )
        return loss, Member(mixture, network)

    ladder = _ladder(len(coding.kept))[: 1 if components is None else None]
    tried = _try_sizes(lambda mixture: fit(mixture, 0), ladder, components or 1, thorough)
    members = [member for _, member in tried]
    if thorough:
        loss, winner = tried[0]
        smoother_loss, smoother = fit(winner.mixture, 0, WEIGHT_DECAYS[1])
        decay = WEIGHT_DECAYS[smoother_loss < loss]
        members = [smoother if smoother_loss < loss else winner]
        members += [fit(winner.mixture, fold, decay)[1] for fold in range(1, ENSEMBLE_SIZE)]
    density = LearnedDensity(argument_coding, coding, tuple(members))

    data = coding.at_zero(observed[None])
    ratings = density.log_density(arguments[succeeded], data)
    gaps = coding.at_zero(statistics[succeeded]).values - data.values
    fence = Fence.around(inputs[succeeded], ratings, gaps, focus[succeeded], thorough)
    return replace(density, fence=fence)


def _try_sizes(
    fit: Callable[[Mixture], Scored], ladder: list[Mixture], components: int, thorough: bool
) -> list[Scored]:
    """Step up or down the ladder from `components` while that pays. Return the best fit first."""
    best = int(np.argmin([abs(mixture.components - components) for mixture in ladder]))
    tried = {best: fit(ladder[best])}
    for step in (1, -1):
        while (thorough or len(tried) < 2) and 0 <= best + step < len(ladder):
            if (rival := best + step) in tried:
                break
            tried[rival] = fit(ladder[rival])
            if tried[rival][0] + step * SIZE_GAIN > tried[best][0]:
                break
            best = rival
    return [tried.pop(best), *tried.values()]


def _pooled(logs: Any, count: int, xp: Any) -> Any:
    """Average densities over the last axis, capped so that one stray tail cannot attract draws."""
    if count > 2:
        middle = (logs.sum(axis=-1) - logs.max(axis=-1) - logs.min(axis=-1)) / (count - 2)
    else:
        middle = logs.mean(axis=-1)
    return log_sum_exp(xp.minimum(logs, middle[..., None] + MOST_DISSENT), xp) - np.log(count)


def _ladder(dimension: int) -> list[Mixture]:
    """List the mixtures that are affordable, from the smallest up."""
    full = dimension * (dimension - 1) // 2 <= MOST_ENTRIES
    single = Mixture(1, dimension, dimension - 1 if full else MOST_ENTRIES // dimension)
    larger = [replace(single, components=count) for count in COMPONENT_COUNTS[1:]]
    return [single, *(mixture for mixture in larger if mixture.n_outputs <= MOST_OUTPUTS)]


def _max_steps(mixture: Mixture, n_rows: int, thorough: bool) -> int:
    """Bound the work of one fit by counts alone, so that timing never decides a result."""
    cost = 1 + mixture.n_outputs / 500 + mixture.components * mixture.dimension / 150
    return int((0.7 * n_rows + 1000) / cost / (1 if thorough else 3))
