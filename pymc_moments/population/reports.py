"""Telling users when an epsilon that we chose is stuck, or has left the posterior too wide."""

from collections.abc import Sequence

import numpy as np

from pymc_moments.common import is_auto, logger, warn
from pymc_moments.numerics.regression import lies_beyond, widening
from pymc_moments.numerics.weights import effective_size, resample
from pymc_moments.population.adjustment import MOST_REGRESSORS
from pymc_moments.population.narrowing import dominant_tie
from pymc_moments.population.results import Population

REPORTED_WIDENING = 1.2
MOST_PARTICLES = 3000


def report_epsilon(
    population: Population, names: Sequence[str], adjusted: bool, compared: str | None = None
) -> None:
    """Say what an automatic epsilon has cost the parameters, or the model that is `compared`."""
    _report_ties(population)
    if not adjusted:
        _report_widening(population, names, compared)


def _report_ties(population: Population) -> None:
    """Warn if an automatic epsilon is stuck on a plateau of tied distances."""
    likelihoods = population.likelihoods
    parts = zip(likelihoods, population.particles.scores, population.widths, strict=True)
    for likelihood, distances, width in parts:
        if is_auto(likelihood.settings.epsilon) and dominant_tie(likelihood, distances, width):
            warn(
                f"Most accepted simulations of {likelihood.name!r} miss the data by one and the "
                "same distance, and closer ones are too rare, so the draws may be little more than "
                "the prior. Narrow the priors, or check that the model can produce the statistics."
            )


def _report_widening(population: Population, names: Sequence[str], compared: str | None) -> None:
    """Log a warning if the parameters still follow their statistics."""
    likelihoods, log_weights = population.likelihoods, population.log_weights
    if (
        not any(is_auto(lik.settings.epsilon) for lik in likelihoods)
        or effective_size(log_weights) < 50
    ):
        return
    if len(population.names) > MOST_REGRESSORS:
        logger.warning(
            "With %d statistics, the automatic epsilon probably leaves the posterior far too "
            "wide. Give a summary with fewer.",
            len(population.names),
        )
        return
    rng = np.random.default_rng(0)
    rows, counts = np.unique(resample(log_weights, MOST_PARTICLES, rng), return_counts=True)
    points = population.particles.points[rows]
    _, gaps = population.subset(rows).matches(rng)
    if (unmatched := lies_beyond(gaps, counts / counts.sum(), 3)).any():
        logger.warning(
            "Even the closest simulations fall to one side of the observed statistics %s. Either "
            "the model%s cannot match them, or only in a narrow region that the search missed.",
            np.array(population.names)[unmatched].tolist(),
            "" if compared is None else f" {compared!r}",
        )
        return
    ratios = widening(points, gaps, np.log(counts), rng)
    if ratios.max() > REPORTED_WIDENING:
        logger.warning(
            "The automatic epsilon leaves the posterior of %s at least %.0f%% wider than epsilon 0 "
            "would, because closer matches are too rare. %s",
            names[int(ratios.argmax())],
            100 * (ratios.max() - 1),
            "Use fewer statistics, pmm.SyntheticLikelihood, or pmm.sample_abc(adjust='linear')."
            if compared is None
            else f"That blurs the probability of {compared!r}, so use fewer statistics.",
        )
