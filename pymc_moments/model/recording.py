"""What a store must know of a model, to recognise it again and to serve as a reference table."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pymc_moments.common import RandomSeed
from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.simulation.blocks import without_copies
from pymc_moments.simulation.store import Arrays, Request, Store

if TYPE_CHECKING:
    from pymc_moments.model.problem import Problem

# The exact terms are compared at this many fixed points.
PROBES = 32


class Origin(NamedTuple):
    """How a batch of points was drawn, which gives their importance weights.

    Attributes
    ----------
    n_drawn : float
        The number of draws, with those that were dropped as outside the support.
    log_prior : ndarray
        The exact terms. Without a proposal, only those that the draws do not follow already.
    proposal : StudentMixture, optional
        What they were drawn from; by default the prior.
    """

    n_drawn: float
    log_prior: np.ndarray
    proposal: StudentMixture | None = None

    def part(self, start: int, count: int) -> "Origin":
        """Return the origin of some of the points."""
        n_drawn = self.n_drawn * count / max(len(self.log_prior), 1)
        return Origin(n_drawn, self.log_prior[start : start + count], self.proposal)

    def to_arrays(self) -> Arrays:
        """Flatten into named arrays."""
        arrays = {"n_drawn": np.array(self.n_drawn, float), "log_prior": self.log_prior}
        names = [] if self.proposal is None else [field.name for field in fields(StudentMixture)]
        return arrays | {f"proposal.{name}": getattr(self.proposal, name) for name in names}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Origin | None":
        """Do the reverse of `to_arrays`. A request that has no origin gives None."""
        if "n_drawn" not in arrays:
            return None
        parts = with_prefix(arrays, "proposal.")
        proposal = StudentMixture(**parts) if parts else None
        return cls(float(arrays["n_drawn"]), arrays["log_prior"], proposal)


def with_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Pick the arrays whose names start with a prefix, and drop it."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def open_store(store: Store, problem: "Problem", random_seed: RandomSeed) -> np.random.Generator:
    """Tie a store to a problem and a seed, and return the run's generator."""
    functions: dict[str, Any] = {}
    for likelihood in problem.likelihoods:
        # `catch` is left out: adding to it changes no finished simulation, and lets a run go on.
        user = likelihood.simulation.functions
        parts = {"simulator": user.simulator, "summary": user.summary, "size": user.size}
        parts |= vars(likelihood.settings)
        functions |= {f"{likelihood.name}.{name}": part for name, part in parts.items()}
    observed = {
        lik.name: dict(zip(lik.simulation.names, _rounded(lik.simulation.observed), strict=True))
        for lik in problem.likelihoods
    }
    model = describe_priors(problem) | {"observed statistics": observed}
    return store.open(model, functions, random_seed)


def describe_priors(problem: "Problem") -> dict[str, Any]:
    """Name a problem's variables, and sample its exact terms at points that never change."""
    space = problem.space
    start = space.flatten(problem.initial_point)
    waves = np.sin(np.outer(np.arange(PROBES), np.sqrt(np.arange(space.size) + 2)))
    points = start + waves * np.geomspace(1e-3, 1e2, PROBES)[:, None] * np.maximum(abs(start), 1)
    with np.errstate(all="ignore"):
        density = problem.log_density(points)
    return {
        "variables": {v.name: list(n) for v, n in zip(space.variables, space.shapes, strict=True)},
        "priors or potentials": " ".join(_rounded(np.concatenate([start, density]))),
    }


def stored_request(
    problem: "Problem",
    likelihood: Likelihood,
    points: np.ndarray,
    params: list[np.ndarray],
    key: int,
    repeats: int,
    origin: Origin | None,
) -> Request:
    """Find or write down a request, and load those of its results that exist."""
    checked = {
        "key": np.array(f"{key:032x}"),
        "likelihood": np.array(likelihood.name),
        "shape": np.array([len(points), repeats, len(likelihood.simulation.names)]),
        "points": points,
    } | {f"argument.{index}": without_copies(param) for index, param in enumerate(params)}

    def describe() -> Arrays:
        values = problem.values(points, deterministics=False)
        named = {f"variable.{name}": value for name, value in values.items()}
        return named | ({} if origin is None else origin.to_arrays())

    assert problem.store is not None
    request = problem.store.request(checked, describe)
    request.load()
    return request


def _rounded(values: np.ndarray) -> list[str]:
    """Drop the last digits, in which processors differ."""
    return [f"{value:.12g}" for value in values.tolist()]
