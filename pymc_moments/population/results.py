"""Turning points and weighted particles into ArviZ's ``DataTree``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from arviz_base import dict_to_dataset
from arviz_stats.base import array_stats
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from pymc_moments.common import warn
from pymc_moments.model.likelihoods import Discrepancy
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.weights import effective_size, log_sum, normalise, resample
from pymc_moments.population.adjustment import adjusted_particles
from pymc_moments.population.narrowing import below_tie
from pymc_moments.population.particles import Particles

FEWEST_EFFECTIVE = 100
HIGHEST_PARETO_K = 0.7


def labelled(
    problem: Problem, values: Mapping[str, np.ndarray], sample_dims: Sequence[str]
) -> xr.Dataset:
    """Give arrays the model's dimensions and coordinates, after their leading `sample_dims`."""
    coords, dims = coords_and_dims_for_inferencedata(problem.model)
    return dict_to_dataset(
        dict(values),
        coords=coords,
        dims=dims,
        sample_dims=list(sample_dims),
        check_conventions=False,
    )


def posterior_tree(problem: Problem, points: np.ndarray, chains: int = 1) -> xr.DataTree:
    """Return equally weighted points as a posterior, with Deterministics and the model's data."""
    values = {
        name: v.reshape(chains, -1, *v.shape[1:]) for name, v in problem.values(points).items()
    }
    groups = {
        "posterior": labelled(problem, values, ["chain", "draw"]),
        "observed_data": labelled(problem, find_observations(problem.model), []),
        "constant_data": labelled(problem, find_constants(problem.model), []),
    }
    return xr.DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})


def pareto_k(log_weights: np.ndarray) -> float:
    """Return the shape of the weights' upper tail; NaN where they have none to fit."""
    largest = np.sort(log_weights)[-int(3 * np.sqrt(len(log_weights))) :]
    if len(log_weights) < 30 or len(np.unique(largest.round(9))) < len(largest) / 2:
        return np.nan
    with np.errstate(all="ignore"):
        return float(array_stats.psislw(-log_weights, r_eff=1.0)[1])


@dataclass(frozen=True)
class Population:
    """The outcome of an ABC run: particles, and the likelihoods that weigh them."""

    problem: Problem
    likelihoods: Sequence[Discrepancy]
    widths: Sequence[float]
    particles: Particles
    n_drawn: float

    @property
    def log_weights(self) -> np.ndarray:
        """The importance weights, whose sum estimates the evidence."""
        return self.particles.log_weights(self.likelihoods, self.widths)

    @property
    def names(self) -> list[str]:
        """The statistics of all the likelihoods."""
        return [name for likelihood in self.likelihoods for name in likelihood.names]

    def log_evidence(self) -> tuple[float, float]:
        """Return the log evidence and its Monte Carlo standard error."""
        log_weights = self.log_weights
        size = effective_size(log_weights)
        error = np.sqrt(max(1 / size - 1 / self.n_drawn, 0)) if size else np.inf
        return log_sum(log_weights) + self.problem.log_constant, float(error)

    def subset(self, rows: np.ndarray) -> "Population":
        """Keep some of the particles."""
        return replace(self, particles=self.particles[rows])

    def below_ties(self) -> "Population":
        """Lower each automatic epsilon that a tie holds up, where enough particles are closer."""
        parts = zip(self.likelihoods, self.particles.scores, self.widths, strict=True)
        widths = [
            below_tie(lik, distances, width) if lik.width is None else width
            for lik, distances, width in parts
        ]
        return replace(self, widths=widths)

    def to_datatree(
        self, draws: int, adjust: str | None, rng: np.random.Generator, attrs: Mapping[str, Any]
    ) -> xr.DataTree:
        """Adjust, diagnose and resample the particles."""
        evidence, error = self.log_evidence()
        alive = np.flatnonzero(self.log_weights > -np.inf)
        population = self.subset(rng.permutation(alive))
        log_weights, points = population.log_weights, population.particles.points
        matches, gaps = population.matches(rng)
        if adjust is not None:
            points, log_weights = adjusted_particles(
                self.problem, points, log_weights, gaps, self.names, adjust, rng
            )
        size, shape = effective_size(log_weights), pareto_k(log_weights[log_weights > -np.inf])
        _warn_of_weights(size, shape, draws, normalise(log_weights).max())

        # Copies of a particle stay side by side, so that ArviZ sees them as the repeats they are.
        rows = resample(log_weights, draws, rng)
        tree = posterior_tree(self.problem, points[rows])
        stats = matches.isel(particle=rows).rename(particle="draw").assign(particle=("draw", rows))
        stats = stats.rename({name: f"abc_{name}" for name in stats.data_vars})
        stats = stats.assign_coords(draw=np.arange(draws))
        per_draw = {name: var.broadcast_like(stats["draw"]) for name, var in stats.items()}
        tree["sample_stats"] = (
            stats.assign(per_draw).expand_dims(chain=[0]).transpose("chain", "draw", ...)
        )
        particles = labelled(
            self.problem, self.problem.values(points, deterministics=False), ["particle"]
        )
        matches = matches.rename(
            {name: f"abc_{name}" for name in matches.data_vars if name in particles}
        )
        tree["particles"] = particles.merge(matches).assign(
            log_weight=("particle", log_weights - log_sum(log_weights))
        )
        figures = {
            "weighted_ess": size,
            "pareto_k": shape,
            "log_evidence": evidence,
            "log_evidence_se": error,
        }
        for node in (tree, tree["sample_stats"], tree["particles"]):
            node.attrs.update({**attrs, **figures, "adjust": adjust or "none"})
        return tree

    def matches(self, rng: np.random.Generator) -> tuple[xr.Dataset, np.ndarray]:
        """Return each particle's distance and statistics, and their gaps to the observed ones."""
        found, gaps = xr.Dataset(), []
        parts = zip(
            self.likelihoods,
            self.particles.outcomes,
            self.particles.scores,
            self.widths,
            strict=True,
        )
        for likelihood, outcomes, distances, width in parts:
            # Among several simulations, one chosen by its kernel value stands for the particle.
            chances = likelihood.log_value(distances[..., None], width)
            chosen = (
                np.arange(len(distances)),
                (chances + rng.gumbel(size=chances.shape)).argmax(axis=1),
            )
            suffix = f"_{likelihood.name}" if len(self.likelihoods) > 1 else ""
            dim = f"statistic{suffix}"
            found.coords[dim] = list(likelihood.names)
            found[f"distance{suffix}"] = ("particle", distances[chosen])
            found[f"summary{suffix}"] = (("particle", dim), outcomes[chosen])
            found[f"epsilon{suffix}"] = width
            found[f"scale{suffix}"] = (dim, likelihood.scale)
            found[f"observed{suffix}"] = (dim, likelihood.observed)
            gaps.append(outcomes[chosen] - likelihood.observed)
        return found, np.hstack(gaps)


def _warn_of_weights(size: float, shape: float, draws: int, largest: float) -> None:
    remedy = "Run more simulations, raise epsilon, or use method='smc'."
    if size < min(FEWEST_EFFECTIVE, draws / 2):
        warn(f"The weighted ESS is only {size:.3g}, so the draws repeat a few particles. {remedy}")
    elif shape > HIGHEST_PARETO_K and largest > 0.02:
        warn(
            f"The weights have Pareto k = {shape:.2f}, and one particle holds {largest:.0%} of "
            f"them, so the weighted ESS of {size:.0f} may be too hopeful. {remedy}"
        )
