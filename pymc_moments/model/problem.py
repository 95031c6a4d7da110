"""The one place that reads a PyMC model into functions of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable, ancestors, vectorize_graph
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.type import TensorType

from pymc_moments.common import RandomSeed, check_fits
from pymc_moments.model import graph
from pymc_moments.model.batch_function import BatchFunction
from pymc_moments.model.density import guarded_sum
from pymc_moments.model.edges import Edges
from pymc_moments.model.likelihoods import Likelihood
from pymc_moments.model.prior import PriorSampler
from pymc_moments.model.recording import Origin, open_store, stored_request
from pymc_moments.model.space import Space
from pymc_moments.simulation.functions import SimulationError
from pymc_moments.simulation.store import Store, StorePath
from pymc_moments.simulation.streams import new_key
from pymc_moments.simulation.workers import workers_of

# The most numbers that one call may hold for its parameters, data or statistics.
CHUNK_ELEMENTS = 2**22


class Problem:
    """Some of a model's variables, with their exact log density and their simulator likelihoods.

    Parameters
    ----------
    model : pm.Model
    variables : sequence of Variable, optional
        The value variables to be sampled; by default all. The likelihoods are those that depend
        on any of them.
    executor : optional
        Where simulations run.
    store : path, optional
        Where simulations are kept, so that a run can resume. `running` opens it.
    keeps_fixed : bool
        Whether simulators with no free parameter count too, as they do in the evidence.

    Attributes
    ----------
    space : Space
        The sampled variables. A "point" is a row in this space.
    context : Space
        Other variables that share a term of the log density with them.
    edges : Edges
        Where points are brought back to, before a simulator sees them.
    likelihoods : list of Likelihood
    shared : set of str
        Variables of the space that another step method updates too.
    initial_point : dict
        PyMC's default starting values.
    """

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Variable] | None = None,
        executor: Any = None,
        store: StorePath | None = None,
        keeps_fixed: bool = False,
    ) -> None:
        self.model = model
        self.workers = workers_of(executor)
        self.store = None if store is None else Store(store)
        own = [var for var in model.value_vars if variables is None or var in variables]
        if not own:
            raise ValueError("The model has no free variable to fit. Give the parameters priors.")
        simulated = graph.simulator_likelihoods(model)
        self._variables = [rv for rv in simulated if keeps_fixed or _is_sampled(model, rv, own)]
        self.likelihoods = [graph.bind(model, rv, self.workers) for rv in self._variables]
        self.tokens = [rv.owner.op.definition.token for rv in self._variables]
        self.n_model_likelihoods = len(simulated)
        with graph.without_c():
            self.initial_point = model.initial_point(random_seed=0)
        self.space = Space(own, self.initial_point)
        self.shared: set[str] = set()
        self.edges = Edges(model, self.space)

        exact = [rv for rv in model.basic_RVs if rv not in simulated] + model.potentials
        terms = dict(zip(exact, model.logp(exact, sum=False), strict=True))
        self._terms = {rv: t for rv, t in terms.items() if not set(own).isdisjoint(ancestors([t]))}
        self._other_terms = [term for rv, term in terms.items() if rv not in self._terms]
        involved = graph.value_variables_in(model, self._terms.values())
        self.context = Space([var for var in involved if var not in own], self.initial_point)
        self._read_parameters()

        values = [model.rvs_to_values[rv] for rv in self._variables]
        roots = set(ancestors([*self._terms.values(), *self._parameter_graphs, *values]))
        arrays = [var for var in roots if isinstance(var.type, TensorType)]
        self._data = {var: var.get_value() for var in arrays if isinstance(var, SharedVariable)}
        constants = [var.data for var in arrays if isinstance(var, Constant)]
        self._row_size = self.space.size + max(map(np.size, [0, *constants, *self._data.values()]))

    @contextmanager
    def running(self, random_seed: RandomSeed) -> Iterator[np.random.Generator]:
        """Open the store and give the run its generator. Afterwards, leave no workers behind."""
        store = self.store
        if store is None:
            rng = np.random.default_rng(random_seed)
        else:
            rng = open_store(store, self, random_seed)
        try:
            yield rng
        except (KeyboardInterrupt, SimulationError) as error:
            if store is not None:
                error.add_note(self.how_to_resume)
            raise
        finally:
            if self.workers is not None:
                self.workers.release()
            if store is not None:
                store.close()

    @property
    def how_to_resume(self) -> str:
        """What to tell the user of a run that has stopped."""
        if self.store is None:
            return "With store=, a run can be resumed."
        return f"Finished simulations are kept in {self.store.path}; repeat the call to resume."

    @property
    def shares_data_with_context(self) -> bool:
        """Whether a potential or an ordinary likelihood ties the space to other variables."""
        terms = [term for rv, term in self._terms.items() if rv not in self.model.free_RVs]
        return not set(self.context.variables).isdisjoint(ancestors(terms))

    @cached_property
    def linear(self) -> np.ndarray:
        """Which coordinates lie on a line, and are neither angles nor labels."""
        linear = np.ones(self.space.size, bool)
        for var, part in zip(self.space.variables, self.space.slices, strict=True):
            rv = self.model.values_to_rvs[var]
            angle = isinstance(self.model.rvs_to_transforms[rv], CircularTransform)
            linear[part] = not (angle or isinstance(rv.owner.op, CategoricalRV))
        return linear

    def restart(self) -> None:
        """Round as though nothing had run yet, so that a chain is the same in any process."""
        self._log_density.restart()
        self._varying_parameters.restart()

    def data_changed(self) -> bool:
        """Tell whether ``pm.set_data`` has changed anything since this was built."""
        return not all(
            np.array_equal(var.get_value(borrow=True), value, equal_nan=True)
            for var, value in self._data.items()
        )

    @property
    def n_simulations(self) -> int:
        """Simulations run so far."""
        return sum(likelihood.simulation.n_simulations for likelihood in self.likelihoods)

    @property
    def n_failed(self) -> int:
        """Simulations that have failed so far."""
        return sum(likelihood.simulation.n_failed for likelihood in self.likelihoods)

    @cached_property
    def prior(self) -> PriorSampler:
        """Forward draws of the sampled variables, followed by the context."""
        return PriorSampler(
            self.model, Space(self.space.variables + self.context.variables, self.initial_point)
        )

    def log_density(self, points: np.ndarray, context: np.ndarray | None = None) -> np.ndarray:
        """Sum the priors, Jacobians, potentials and ordinary likelihoods for each row.

        It is minus infinity outside the support. Only rows where it is finite may be simulated.
        """
        context = np.empty(0) if context is None else context
        chunks = _chunks(points, self._row_size)
        return np.concatenate([self._log_density(chunk, context)[0] for chunk in chunks])

    def log_beyond_prior(self, points: np.ndarray) -> np.ndarray:
        """Sum the terms that forward draws know nothing of: potentials and ordinary likelihoods."""
        if self._log_beyond_prior is None:
            return np.zeros(len(points))
        chunks = _chunks(points, self._row_size)
        return np.concatenate([self._log_beyond_prior(chunk, np.empty(0))[0] for chunk in chunks])

    @property
    def log_constant(self) -> float:
        """Sum the terms without a free variable, for the evidence. All must be in the space."""
        terms = graph.evaluate(self._other_terms) if self._other_terms else []
        return float(sum(term.sum() for term in terms))

    def values(self, points: np.ndarray, deterministics: bool = True) -> dict[str, np.ndarray]:
        """Return the model's variables on their natural scale. All must be in the space."""
        model = self.model
        variables = model.free_RVs + (model.deterministics if deterministics else [])
        rows = pt.dmatrix("points")
        outputs = vectorize_graph(model.replace_rvs_by_values(variables), self.space.symbolic(rows))
        values = graph.evaluate(outputs, {rows: self.edges.clip(points)})
        # A Deterministic of the data alone has no batch axis yet.
        return {
            var.name: value
            if value.ndim > var.ndim
            else np.repeat(value[None], len(points), axis=0)
            for var, value in zip(variables, values, strict=True)
        }

    def points(self, values: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
        """Do the reverse of `values`. Rows outside a transform's range are not finite."""
        rvs = [self.model.values_to_rvs[var] for var in self.space.variables]
        if missing := [rv.name for rv in rvs if rv.name not in values]:
            raise ValueError(f"Values are given for {list(values)}, but {missing} need them too.")
        batches = {rv: pt.tensor(dtype=rv.dtype, shape=(None,) * (rv.ndim + 1)) for rv in rvs}
        given = {
            batch: values[rv.name] if rv.dtype.startswith("float") else np.round(values[rv.name])
            for rv, batch in batches.items()
        }
        outputs = vectorize_graph(self.space.forward(self.model), batches)
        with np.errstate(all="ignore"):
            return self.space.join(graph.evaluate(outputs, given), rng)

    def parameters(self, points: np.ndarray) -> list[list[np.ndarray]]:
        """Return each likelihood's simulator arguments, with one row for each point."""
        varying = iter(self._varying_parameters(np.ascontiguousarray(self.edges.clip(points))))
        return [
            [
                next(varying)
                if fixed is None
                else np.broadcast_to(fixed, (len(points), *fixed.shape))
                for fixed in params
            ]
            for params in self._fixed_parameters
        ]

    def statistics(
        self,
        likelihood: Likelihood,
        points: np.ndarray,
        key: int,
        repeats: int = 1,
        origin: Origin | None = None,
    ) -> np.ndarray:
        """Return a (points, repeats, statistics) array. The same key gives the same noise."""
        check_fits(
            2 * len(points) * repeats * len(likelihood.simulation.names),
            f"{len(points) * repeats:,} simulations",
            "Use fewer simulations or statistics.",
        )
        return np.concatenate(list(self._simulate(likelihood, points, key, repeats, origin)))

    def outcomes(
        self,
        likelihood: Likelihood,
        points: np.ndarray,
        rng: np.random.Generator,
        origin: Origin | None = None,
    ) -> np.ndarray:
        """Simulate afresh, and return what the likelihood keeps for each point."""
        chunks = self._simulate(likelihood, points, new_key(rng), likelihood.n_sim, origin)
        return np.concatenate([likelihood.outcomes(chunk) for chunk in chunks])

    def _simulate(
        self,
        likelihood: Likelihood,
        points: np.ndarray,
        key: int,
        repeats: int,
        origin: Origin | None,
    ) -> Iterator[np.ndarray]:
        index, simulation = self.likelihoods.index(likelihood), likelihood.simulation
        row_size = self._row_size + 4 * repeats * len(simulation.names)
        start = 0
        for offset, chunk in enumerate(_chunks(points, row_size)):
            params, stored = self.parameters(chunk)[index], None
            if self.store is not None and len(chunk):
                part = origin and origin.part(start, len(chunk))
                stored = stored_request(
                    self, likelihood, chunk, params, key ^ offset, repeats, part
                )
            yield simulation.run(params, len(chunk), key ^ offset, repeats, stored)
            start += len(chunk)

    def _read_parameters(self) -> None:
        self._parameter_graphs: list[Variable] = []
        self._fixed_parameters: list[list[np.ndarray | None]] = []
        varying = []
        for rv in self._variables:
            params = self.model.replace_rvs_by_values(graph.parameters_of(rv))
            moves = [bool(graph.value_variables_in(self.model, [param])) for param in params]
            self._parameter_graphs += params
            varying += [param for param, moving in zip(params, moves, strict=True) if moving]
            self._fixed_parameters.append(
                [
                    None if moving else graph.evaluate([p])[0]
                    for p, moving in zip(params, moves, strict=True)
                ]
            )
        points = pt.dmatrix("points")
        outputs = vectorize_graph(varying, self.space.symbolic(points)) if varying else []
        self._varying_parameters = BatchFunction([points], outputs)

    @cached_property
    def _log_density(self) -> BatchFunction:
        return self._sum_of(list(self._terms))

    @cached_property
    def _log_beyond_prior(self) -> BatchFunction | None:
        others = [rv for rv in self._terms if rv not in self.model.free_RVs]
        return self._sum_of(others) if others else None

    def _sum_of(self, summed: Sequence[Variable]) -> BatchFunction:
        total = guarded_sum(self.model, self._terms, summed, self.space, self.initial_point)
        points, context = pt.dmatrix("points"), pt.dvector("context")
        values = self.space.symbolic(points) | self.context.symbolic(context)
        return BatchFunction([points, context], [vectorize_graph(total, values)])


def _is_sampled(model: pm.Model, likelihood: Variable, own: Sequence[Variable]) -> bool:
    """Tell whether `own` holds a likelihood's parents, and refuse it if it holds only some."""
    parents = graph.parents_of(model, [likelihood])
    missing = [model.values_to_rvs[var].name for var in parents if var not in own]
    if 0 < len(missing) < len(parents):
        raise ValueError(
            f"{missing} feed the simulator of {likelihood.name!r}, but belong to another step "
            "method, which would give a wrong posterior. Give all of a simulator's parameters to "
            "one pmm.ABCMetropolis() or pmm.SyntheticMetropolis(), or leave out step=."
        )
    return bool(parents) and not missing


def _chunks(points: np.ndarray, row_size: int) -> Iterator[np.ndarray]:
    rows = max(1, CHUNK_ELEMENTS // row_size)
    for start in range(0, max(len(points), 1), rows):
        yield np.ascontiguousarray(points[start : start + rows])
