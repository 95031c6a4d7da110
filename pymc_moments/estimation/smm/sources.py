"""What `smm` fits: a PyMC model, or a bare simulator with a start and bounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph import Variable, ancestors

from pymc_moments.common import check_fits, list_names
from pymc_moments.estimation.inputs import ParameterLayout
from pymc_moments.model import graph
from pymc_moments.model.chart import Chart
from pymc_moments.model.definition import Definition, as_array
from pymc_moments.model.ordinary import OrdinarySimulator, inputs_of
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.smm.region import Region, rounded
from pymc_moments.population.groups import PriorCover, whole_group
from pymc_moments.simulation.functions import Catch, UserFunctions
from pymc_moments.simulation.layout import element_names
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.simulation import Simulation
from pymc_moments.simulation.streams import Streams

MOST_PARAMETERS = 200
# Values of the variables that feed no data, tried before a point counts as outside the support.
BACKGROUNDS = 8


def count_candidates(size: int) -> int:
    """Return how many single simulations open the search, and refuse too many parameters."""
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"{size} parameters feed the data, and smm handles at most {MOST_PARAMETERS}. Draw "
            "latent variables inside a simulator, so that only the parameters behind them remain."
        )
    return min(400 + 100 * size, 2000)


@dataclass(frozen=True)
class Source:
    """One observed data set and the simulation of its statistics.

    `is_chosen` tells whether the user chose the statistics, and so should hear of redundant ones.
    """

    name: str
    simulation: Simulation
    data: Any
    is_chosen: bool = True

    @classmethod
    def of(cls, name: str, functions: UserFunctions, data: Any, executor: Any) -> "Source":
        """Summarise the data."""
        array = as_array(data)
        size = 1 if array is None else array.size
        return cls(name, Simulation(functions, *functions.observe(data), size, executor), data)

    def summarise(self, data: Any) -> np.ndarray:
        """Return the statistics of a replicate of the data."""
        functions, array = self.simulation.functions, as_array(data)
        data = data if array is None or functions.keeps_pandas else array
        return functions.observe(data)[1]


class BareSimulator:
    """A simulator whose arguments are the entries of `start`."""

    def __init__(
        self,
        simulator: Callable[..., Any],
        observed: Any,
        summary: Any,
        start: Any,
        bounds: Any,
        catch: Catch,
        executor: Any,
        rng: np.random.Generator,
    ) -> None:
        if observed is None or start is None:
            raise ValueError(
                "With simulator=, smm also needs observed=data and start={name: value, ...}, with "
                "one entry for each of the simulator's parameters."
            )
        self._layout = layout = ParameterLayout(start)
        self.labels, self.start = layout.labels, layout.start[None]
        lower, upper = layout.limits(bounds)
        if (outside := (layout.start <= lower) | (layout.start >= upper)).any():
            raise ValueError(
                f"The start of {list_names(self.labels, outside)} must lie strictly inside its "
                "bounds. Move the start, or widen the bounds."
            )
        array = as_array(observed)
        names = [str(name) for name in layout.shapes]
        data_shape = () if array is None else array.shape
        functions = UserFunctions.checked(simulator, summary, names, catch, data_shape)
        if isinstance(observed, pd.Series | pd.DataFrame) and not is_batched(summary):
            example = functions.simulate_one(
                list(layout.split(layout.start).values()), Streams(0, 0, 1)
            )
            functions.keeps_pandas = isinstance(example, pd.Series | pd.DataFrame)
        data = observed if array is None or functions.keeps_pandas else array[()]
        self.sources = [Source.of("data", functions, data, executor)]

        shape = count_candidates(len(lower)), len(lower)
        is_boxed = np.isfinite(upper - lower)
        # Without bounds, keep each sign: the simulator may well need it.
        points = layout.start * np.exp(rng.standard_normal(shape))
        points[:, layout.start == 0] = rng.standard_normal(shape)[:, layout.start == 0]
        points[:, is_boxed] = rng.uniform(
            lower[is_boxed], upper[is_boxed], (shape[0], is_boxed.sum())
        )
        points = np.where((points > lower) & (points < upper), points, layout.start)
        self.region = Region(
            lower,
            upper,
            np.zeros(len(lower), bool),
            points,
            is_scaled=False,
            supports=lambda rows: np.ones(len(rows), bool),
        )

    def simulate(self, points: np.ndarray, key: int, repeats: int) -> np.ndarray:
        """Return (runs, statistics)."""
        layout = self._layout
        params = [points[:, layout.slices[n]].reshape(-1, *s) for n, s in layout.shapes.items()]
        runs = self.sources[0].simulation.run(params, len(points), key, repeats)
        return runs.reshape(len(points) * repeats, -1)

    def natural(self, points: np.ndarray) -> np.ndarray:
        """Return the reported parameters, as (rows, labels)."""
        return points

    def initvals(self, point: np.ndarray) -> dict[str, Any]:
        """Return the parameters by name."""
        return self._layout.split(point.copy())


class SimulatedModel:
    """The observed variables of a PyMC model, and the free variables that feed them."""

    def __init__(
        self, model: pm.Model, summary: Any, start: Any, executor: Any, rng: np.random.Generator
    ) -> None:
        ours = graph.simulator_likelihoods(model)
        inputs = {
            rv: graph.parameters_of(rv) if rv in ours else inputs_of(rv)
            for rv in model.observed_RVs
        }
        feeders = {
            rv: set(ancestors(given, blockers=model.basic_RVs)).intersection(model.free_RVs)
            for rv, given in inputs.items()
        }
        observed = [rv for rv in inputs if feeders[rv]]
        if not observed:
            raise ValueError(
                "smm needs an observed variable that depends on a free one, and the model has "
                "none. For moment conditions, use pmm.gmm."
            )
        self._estimated = [rv for rv in model.free_RVs if any(rv in feeders[y] for y in observed)]
        self.problem = problem = Problem(model, executor=executor)
        self._values = model.replace_rvs_by_values(self._estimated)
        self.chart = chart = Chart(problem, graph.value_variables_in(model, self._values))
        self.region = self._find_region(count_candidates(len(chart.coordinates)), rng)
        self.start = self._starting_point(start, rng)
        example = chart.values(self._backgrounds[:1])
        self.labels: list[Any] = [
            label
            for rv in self._estimated
            for label in _labels(model, rv, example[rv.name].shape[1:])
        ]
        summaries = _by_name(summary, [rv.name for rv in observed])
        self.sources = [
            self._simulator_source(rv, summaries[rv.name], executor)
            if rv in ours
            else self._ordinary_source(rv, summaries[rv.name], executor)
            for rv in observed
        ]

    def _find_region(self, count: int, rng: np.random.Generator) -> Region:
        problem, chart = self.problem, self.chart
        cover = PriorCover.of(problem, rng)
        rows = cover.points[:count]
        if (problem.log_density(rows) > -np.inf).mean() < 0.2:
            rows = whole_group(problem, rng).broad.draw(4 * count, rng)
        rows = rows[problem.log_density(rows) > -np.inf]
        default = problem.space.flatten(problem.initial_point)
        if not cover.proper:
            # Scattered logarithms reach values that no simulator expects.
            bounded = chart.coordinates[np.isfinite(chart.lower)]
            rows = rows[(np.abs(rows - default)[:, bounded] < 15).all(axis=1)]
        self._backgrounds = rows if len(chart.coordinates) < problem.space.size else rows[:1]
        discrete = problem.space.discrete[chart.coordinates]
        points = rounded(chart.from_space(rows), discrete)
        points = points[((points > chart.lower) & (points < chart.upper)).all(axis=1)][:count]
        if len(points) < 2:
            raise ValueError(
                "Almost no draw from the priors has a finite log density. Check the potentials and "
                "observed values with model.debug(), or narrow the priors."
            )
        lower, upper = chart.lower.copy(), chart.upper.copy()
        for index in np.flatnonzero(np.isinf(lower)).tolist():
            lower[index], upper[index] = (
                self._wall(points, index, side, discrete[index]) for side in (-1, 1)
            )
        return Region(lower, upper, discrete, points, cover.proper, self._supports)

    def _wall(self, points: np.ndarray, index: int, side: int, is_integer: bool) -> float:
        """Find by bisection where the support ends in a coordinate that has no transform."""
        outermost = points[np.argsort(-side * points[:, index])[:8]]

        def is_allowed(value: float) -> bool:
            outermost[:, index] = value
            return bool(self._supports(outermost).any())

        inside = outermost[0, index]
        outside = inside + side * 10 * (np.ptp(points[:, index]) + is_integer)
        if is_allowed(outside):
            return side * np.inf
        for _ in range(40):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_allowed(middle) else (inside, middle)
        return float(np.floor(inside + 0.5) if is_integer else outside)

    def _supports(self, points: np.ndarray) -> np.ndarray:
        allowed = np.zeros(len(points), bool)
        for background in self._backgrounds[:BACKGROUNDS]:
            rows = self.chart.to_space(points[~allowed], background)
            allowed[~allowed] = self.problem.log_density(rows) > -np.inf
            if allowed.all():
                break
        return allowed

    def _starting_point(self, start: Any, rng: np.random.Generator) -> np.ndarray:
        """Return the user's start as a row, or no rows."""
        if start is None:
            return self.region.candidates[:0]
        values = dict(self.chart.values(self._backgrounds[:1]))
        if not isinstance(start, Mapping | pd.Series) or not set(start.keys()) <= set(values):
            raise ValueError(f"start must be a dict with keys from {list(values)}, got {start!r}.")
        for name, value in start.items():
            values[name] = np.broadcast_to(value, values[name].shape)
        point = self.chart.from_space(self.problem.points(values, rng))
        point = rounded(point, self.region.discrete)
        if not self.region.allows(point)[0]:
            raise ValueError(f"start={start!r} must lie strictly inside the priors' support.")
        return point

    def _simulator_source(self, rv: Variable, summary: Any, executor: Any) -> Source:
        definition: Definition = rv.owner.op.definition
        (simulation,) = (lik.simulation for lik in self.problem.likelihoods if lik.name == rv.name)
        value = self.problem.model.rvs_to_values[rv]
        data = definition.example
        if definition.record == "data":
            data = definition.as_given(graph.evaluate([value])[0])
        elif value.owner:
            data = definition.as_given(graph.evaluate(value.owner.inputs)[0])
        if summary is None:
            return Source(rv.name, simulation, data)
        return Source.of(rv.name, replace(simulation.functions, summary=summary), data, executor)

    def _ordinary_source(self, rv: Variable, summary: Any, executor: Any) -> Source:
        simulator, region = OrdinarySimulator(self.problem, rv), self.region
        is_chosen = summary is not None
        if not is_chosen:
            size = len(region.lower)
            what = f"The default statistics of {rv.name!r}"
            check_fits((4 * size + 10) * simulator.data.size, what, "Pass a summary of your own.")
            # Near the middle of the priors, a link function leaves the regressors recognisable.
            near = region.centre + 0.1 * (region.candidates[: 4 * size + 10] - region.centre).clip(
                -2 * region.spread, 2 * region.spread
            )
            near = np.where(region.discrete, region.candidates[: len(near)], near)
            rows = self.chart.to_space(near, self._backgrounds[0])
            summary = simulator.default_summary(rows, size)
        functions = UserFunctions(simulator, summary, ("the unconstrained parameters",))
        source = Source.of(rv.name, functions, simulator.data[()], executor)
        return replace(source, is_chosen=is_chosen)

    def simulate(self, points: np.ndarray, key: int, repeats: int) -> np.ndarray:
        """Return (runs, statistics), with every observed variable's statistics side by side."""
        rows = self.chart.to_space(points, self._backgrounds[0])
        names = [likelihood.name for likelihood in self.problem.likelihoods]
        arguments = dict(zip(names, self.problem.parameters(rows), strict=True))
        parts = [
            source.simulation.run(
                arguments.get(source.name, [rows]), len(rows), key ^ index, repeats
            )
            for index, source in enumerate(self.sources)
        ]
        runs = np.concatenate(parts, axis=2).reshape(len(rows) * repeats, -1)
        runs[np.isnan(runs).any(axis=1)] = np.nan
        return runs

    def natural(self, points: np.ndarray) -> np.ndarray:
        """Return the reported parameters, as (rows, labels). Integers are not rounded."""
        rows = self.chart.to_space(points, self._backgrounds[0])
        values, space = self.chart.values(rows), self.problem.space
        parts = dict(zip(space.variables, space.slices, strict=True))
        columns = [
            values[rv.name].reshape(len(rows), -1)
            if rv.dtype.startswith("float")
            else rows[:, parts[self.problem.model.rvs_to_values[rv]]]
            for rv in self._estimated
        ]
        return np.concatenate(columns, axis=1)

    def initvals(self, point: np.ndarray) -> dict[str, Any]:
        """Return the estimates, and then values for the other variables that suit them."""
        default = self.problem.space.flatten(self.problem.initial_point)
        backgrounds = np.vstack([default, self._backgrounds])
        rows = self.chart.to_space(np.tile(point, (len(backgrounds), 1)), backgrounds)
        values = self.chart.values(rows[[self.problem.log_density(rows).argmax()]])
        names = dict.fromkeys([*(rv.name for rv in self._estimated), *values])
        return {name: values[name][0] for name in names}


type Fitted = BareSimulator | SimulatedModel


def _by_name(summary: Any, names: list[str]) -> dict[str, Any]:
    """Give each observed variable its summary, or None for its default."""
    given = summary if isinstance(summary, Mapping) else dict.fromkeys(names, summary)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"summary names {unknown}, but the observed variables are {names}.")
    if not all(function is None or callable(function) for function in given.values()):
        raise TypeError(
            "summary must be a function summary(data), or a dict of them by observed variable, "
            f"got {summary!r}."
        )
    return {name: given.get(name) for name in names}


def _labels(model: pm.Model, rv: Variable, shape: tuple[int, ...]) -> list[str]:
    """Label each scalar of a variable as ArviZ does, by its coordinates where it has any."""
    dims = model.named_vars_to_dims.get(rv.name) or ()
    if not dims:
        return element_names(rv.name, shape)
    axes = [model.coords.get(dim) or range(n) for dim, n in zip(dims, shape, strict=True)]
    return [
        f"{rv.name}[{', '.join(str(axis[i]) for axis, i in zip(axes, index, strict=True))}]"
        for index in np.ndindex(shape)
    ]
