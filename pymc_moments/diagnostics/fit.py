"""A finished fit and its model, read once for all the checks."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_moments.common import RandomSeed
from pymc_moments.diagnostics.check import NotApplicable, NotPossible
from pymc_moments.model import graph
from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.model.problem import Problem
from pymc_moments.population.importance import draw_prior
from pymc_moments.simulation.streams import new_key

N_PRIOR_DRAWS = 4000


class Fit:
    """A sampler's result, with the model if there is one."""

    def __init__(
        self, tree: Any, model: pm.Model | None, random_seed: RandomSeed, executor: Any
    ) -> None:
        if not isinstance(tree, xr.DataTree) or "posterior" not in tree.children:
            raise TypeError(
                f"This needs a sampler's result, with a posterior group, got {type(tree).__name__}."
                " For a point estimate, use pmm.checks.moments or pmm.diagnose."
            )
        self.tree, self.rng, self._executor = tree, np.random.default_rng(random_seed), executor
        self.posterior = tree["posterior"].to_dataset().transpose("chain", "draw", ...)
        self.stats = self.group("sample_stats")
        self.model = model or pm.Model.get_context(error_if_none=False)
        if self.model is not None:
            self._check_model(self.model)

    @classmethod
    def of(
        cls, fit: Any, model: pm.Model | None, random_seed: RandomSeed = 0, executor: Any = None
    ) -> Self:
        """Read a result, unless that has been done."""
        return fit if isinstance(fit, cls) else cls(fit, model, random_seed, executor)

    def group(self, name: str) -> xr.Dataset:
        """Return a group of the result, which is empty if it is absent."""
        return self.tree[name].to_dataset() if name in self.tree.children else xr.Dataset()

    def suffixes(self, stem: str) -> list[str]:
        """Return what follows `stem` in the recorded statistics: one ending for each likelihood."""
        names = map(str, self.stats)
        return [name.removeprefix(stem) for name in names if name.startswith(stem)]

    def likelihood(self, suffix: str) -> Likelihood:
        """Return the likelihood whose recorded statistics have this ending."""
        return next(lik for lik in self.likelihoods if suffix in ("", f"_{lik.name}"))

    @cached_property
    def problem(self) -> Problem:
        """The whole model as arrays."""
        if self.model is None:
            raise NotPossible("This needs the model. Pass model=, or call it inside `with model:`.")
        return Problem(self.model, executor=self._executor)

    @property
    def likelihoods(self) -> list[Likelihood]:
        """The model's simulator likelihoods."""
        if not self.problem.likelihoods:
            raise NotApplicable("This needs a model with pmm.ABC or pmm.SyntheticLikelihood.")
        return self.problem.likelihoods

    def labels(self, likelihoods: Iterable[Likelihood]) -> list[str]:
        """Name the statistics, after their likelihood if the model has several."""
        several = len(self.likelihoods) > 1
        return [f"{lik.name}: " * several + n for lik in likelihoods for n in lik.simulation.names]

    def matched(self, suffix: str) -> np.ndarray | None:
        """Return the observed values of one likelihood's recorded statistics, if they are known."""
        if (name := f"abc_observed{suffix}") in self.stats:
            return self.stats[name].values[0, 0]
        return None if self.model is None else self.likelihood(suffix).simulation.observed

    def observed(self, likelihood: Likelihood) -> np.ndarray:
        """Return all of a likelihood's observed statistics. A table may have matched others."""
        observed = pd.Series(likelihood.simulation.observed, likelihood.simulation.names)
        if self.tree.attrs.get("method") != "table":
            return observed.to_numpy()
        matched = self.stats["abc_observed"][0, 0].to_series().reindex(observed.index)
        if matched.notna().all():
            return matched.to_numpy()
        if matched.isna().all() or "observed_data" not in self.tree.children:
            raise NotPossible(
                "The table was matched to other statistics than the model's observed ones, and "
                f"{list(matched.index[matched.isna()])} are unknown. Match all, or give the table "
                "a model with the same data."
            )
        return observed.to_numpy()

    @cached_property
    def parameters(self) -> list[str]:
        """The variables to judge: those that feed a simulator, or else all."""
        if self.model is None:
            return list(map(str, self.posterior))
        return graph.simulator_inputs(self.model) or [rv.name for rv in self.model.free_RVs]

    def table(self, draws: xr.Dataset) -> pd.DataFrame:
        """Give each element of the parameters a column, labelled as ArviZ would."""
        columns: dict[str, np.ndarray] = {}
        for name in self.parameters:
            values = draws[name].to_numpy().astype(float)
            places = product(*(draws[dim].values for dim in draws[name].dims[2:]))
            labels = [f"{name}[{', '.join(map(str, at))}]" if at else name for at in places]
            columns.update(zip(labels, values.reshape(-1, len(labels)).T, strict=True))
        return pd.DataFrame(columns)

    @cached_property
    def draws(self) -> pd.DataFrame:
        """The posterior draws of `parameters`, one chain after another."""
        return self.table(self.posterior)

    @cached_property
    def points(self) -> np.ndarray:
        """The posterior draws in the problem's space."""
        arrays = {str(name): var.to_numpy() for name, var in self.posterior.items()}
        values = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
        points = self.problem.points(values, self.rng)
        points = points[np.isfinite(points).all(axis=1)]
        if len(points) == 0:
            raise ValueError("No draw lies inside this model's priors. Pass the fitted model.")
        return points

    @cached_property
    def prior_points(self) -> np.ndarray | None:
        """Forward draws that the model's constraints allow, or None if it gives too few."""
        problem = self.problem
        try:
            points, log_weights = draw_prior(problem, N_PRIOR_DRAWS, self.rng)
        except ValueError:  # a flat prior
            return None
        points = points[log_weights > -np.inf]
        return points if len(points) >= 200 else None

    def typical_points(self, count: int) -> np.ndarray:
        """Return the draws that are nearest to the median. A mean may lie between two modes."""
        ranks = pd.DataFrame(self.points).rank(pct=True).to_numpy()
        order = np.argsort(((ranks - 0.5) ** 2).sum(axis=1), kind="stable")
        return self.points[order[np.linspace(0, len(order) // 4, count).astype(int)]]

    def simulate(self, likelihood: Likelihood, points: np.ndarray, repeats: int = 1) -> np.ndarray:
        """Return a (points, repeats, statistics) array."""
        return self.problem.statistics(likelihood, points, new_key(self.rng), repeats)

    def _check_model(self, model: pm.Model) -> None:
        if missing := [rv.name for rv in model.free_RVs if rv.name not in self.posterior]:
            raise ValueError(
                f"The posterior lacks the model's variables {missing}. Pass the model that was "
                "fitted, and keep all of its variables."
            )
        recorded = self.group("observed_data")
        for rv in graph.simulator_likelihoods(model):
            (now,) = graph.evaluate([model.rvs_to_values[rv]])
            if rv.name in recorded and not np.array_equal(
                now.ravel(), recorded[rv.name].values.ravel(), equal_nan=True
            ):
                raise ValueError(
                    f"The model's data for {rv.name!r} are not those of the fit. Pass the model "
                    "that was fitted, with the same data."
                )
