"""The step methods that ``pm.sample`` runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.util import get_value_vars_from_user_vars
from pytensor.graph import Variable

from pymc_moments.internals import StepWithProgress
from pymc_moments.model import graph
from pymc_moments.model.likelihoods import ABCLikelihood
from pymc_moments.model.ops import HOLDERS
from pymc_moments.model.problem import Problem
from pymc_moments.model.synthetic import SyntheticEstimator
from pymc_moments.population.pilot import run_pilots
from pymc_moments.simulation.relay import SharedWorkers
from pymc_moments.steps.chain import Chain, declare_statistics
from pymc_moments.steps.scope import pilot_in_scope


class SimulatorMetropolis(StepWithProgress):
    """The pseudo-marginal core of both step methods, and what plain ``pm.sample()`` assigns.

    It takes the arguments of `ABCMetropolis`, and serves simulator likelihoods of either kind.
    """

    name = "simulator_metropolis"
    default_tune_steps = 200
    _kind: ClassVar[type | None] = None
    _other_step: ClassVar[str] = ""

    def __init__(
        self,
        vars: Sequence[Variable] | None = None,
        *,
        executor: Any = None,
        schedule: Sequence[float] | None = None,
        pilot_simulations: int | None = None,
        pilot_seed: int = 0,
        model: pm.Model | None = None,
        initial_point: Any = None,
        compile_kwargs: Any = None,
        blocked: bool = True,
    ) -> None:
        self.model = pm.modelcontext(model)
        if vars is None:
            self.vars = graph.claimed_by(
                self.model, graph.require_simulator_likelihoods(self.model)
            )
        else:
            self.vars = get_value_vars_from_user_vars(vars, self.model)
        self.workers = None if executor is None else SharedWorkers(executor)
        self.schedule = None if schedule is None else _checked_schedule(schedule)
        self.pilot_simulations, self.pilot_seed = pilot_simulations, pilot_seed
        self._prepare()
        self.stats_dtypes_shapes = declare_statistics(self.problem)
        # PyMC's default backend holds a vector statistic only as an object.
        self.stats_dtypes = [
            {
                name: object if shape else dtype
                for name, (dtype, shape) in self.stats_dtypes_shapes.items()
            }
        ]
        self.rng = np.random.default_rng()
        self.tune = True
        self._chain: Chain | None = None

    def _prepare(self) -> None:
        """Read the model and run the pilot, which gives the same result in any process."""
        problem = Problem(self.model, self.vars, self.workers)
        if self._kind and not any(isinstance(lik, self._kind) for lik in problem.likelihoods):
            raise ValueError(
                f"{type(self).__name__} found no likelihood of its kind that depends on "
                f"{[var.name for var in self.vars]}. Use {self._other_step}, or leave out step=."
            )
        pilot = partial(run_pilots, seed=self.pilot_seed, budget=self.pilot_simulations)
        try:
            settled = pilot_in_scope(problem, self.workers, pilot)
        except BaseException:
            self._release_workers()
            raise
        self.problem, self.pilots, self.n_pilot_simulations = settled

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        """Start a new chain, and redo the pilot run if the data have changed."""
        super().setup_chain(rng, tune, draws)
        if self.problem.data_changed():
            self._prepare()
        self.tune = tune > 0
        self._chain = Chain(
            self.problem,
            self.pilots,
            self.n_pilot_simulations,
            self.schedule,
            self.rng,
            tune,
            draws,
        )
        HOLDERS.update(dict.fromkeys(self.problem.tokens, self._chain))

    def step(
        self, point: dict[str, np.ndarray]
    ) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Run one draw's worth of moves."""
        if self._chain is None:
            self.setup_chain(self.rng, self.default_tune_steps * self.tune, 1000)
        assert self._chain is not None
        try:
            values, statistics = self._chain.step(point, self.tune)
        except BaseException:
            self._release_workers()
            raise
        if self._chain.finished:
            self._release_workers()
        return {**point, **values}, [statistics]

    def _release_workers(self) -> None:
        if self.workers is not None:
            self.workers.release()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_chain": None}

    def progress_fields(self) -> dict[str, tuple[str, str]]:
        """Show epsilon, the acceptance rate and the simulations so far."""
        fields = {
            "simulator_acceptance": ("Acceptance", ".2g"),
            "total_simulations": ("Simulations", ","),
        }
        epsilon = next(
            (name for name in self.stats_dtypes_shapes if name.startswith("abc_epsilon")), None
        )
        return ({epsilon: ("Epsilon", ".3g")} if epsilon else {}) | fields


class ABCMetropolis(SimulatorMetropolis):
    """ABC-MCMC, with an epsilon that anneals during tuning and is then fixed for all chains.

    A pilot run settles epsilon and the scales, and fits a proposal. Each draw then runs as many
    Metropolis iterations as it takes to be nearly independent of the last.

    Parameters
    ----------
    vars : list of variables, optional
        By default, all that feed a simulator. A simulator's parameters cannot be split up.
    executor : "processes", int, Executor or dask.distributed.Client, optional
        Where simulations run, as for `sample_abc`. All chains share it, whatever ``cores`` is.
    schedule : sequence of float, optional
        Falling values of epsilon, spread over the first fifth of tuning. The likelihood's own
        epsilon follows them. By default, epsilon falls from the prior's typical distance as fast
        as the chain finds hits.
    pilot_simulations : int, optional
        The most simulations for the pilot run: by default a million, or five million with a
        synthetic likelihood. Likelihoods that share no parameter each get as many.
    pilot_seed : int
        The pilot run's seed. It is separate from ``random_seed``, so that all runs of a model
        have one target.
    model : pm.Model, optional
        By default, the model in context.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0, epsilon=0.1)
    ...     step = pmm.ABCMetropolis(schedule=[3, 1, 0.3])
    ...     idata = pm.sample(step=step, cores=1, random_seed=1, quiet=True)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    1.0
    """

    name = "abc_metropolis"
    _kind = ABCLikelihood
    _other_step = "pmm.SyntheticMetropolis()"


class SyntheticMetropolis(SimulatorMetropolis):
    """Pseudo-marginal Metropolis for synthetic likelihoods.

    A pilot run chooses ``n_sim`` and fits a proposal. The current state keeps its likelihood
    estimate, so the chain's target is the prior times the estimate's expectation.

    Parameters
    ----------
    vars, executor, pilot_simulations, pilot_seed, model
        As for `ABCMetropolis`.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> @pmm.batched
    ... def simulate(rng, mu):
    ...     return rng.normal(mu, 0.2)
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.SyntheticLikelihood("y", simulate, mu, observed=1.0)
    ...     idata = pm.sample(step=pmm.SyntheticMetropolis(), cores=1, random_seed=1, quiet=True)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    1.0
    """

    name = "synthetic_metropolis"
    _kind = SyntheticEstimator
    _other_step = "pmm.ABCMetropolis()"


def _checked_schedule(schedule: Sequence[float]) -> list[float]:
    try:
        values = np.asarray(schedule, dtype=float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if (
        values.ndim != 1
        or len(values) == 0
        or not (values > 0).all()
        or (np.diff(values) > 0).any()
    ):
        raise ValueError(
            f"schedule must be a falling sequence of positive epsilons, such as [3, 1, 0.3], "
            f"got {schedule!r}."
        )
    return values.tolist()
