"""The two simulator likelihoods, as observed variables of a PyMC model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numba.extending import is_jitted
from pymc.printing import str_for_dist
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import Variable

from pymc_moments.common import check_choice
from pymc_moments.model.definition import Definition, as_array
from pymc_moments.model.graph import UNCOMPILED, evaluate, mark_parents
from pymc_moments.model.likelihoods import ABCSettings
from pymc_moments.model.ops import ABCRV, SimulatorLikelihoodRV, Summarise, SyntheticLikelihoodRV
from pymc_moments.model.synthetic import SyntheticSettings
from pymc_moments.simulation.functions import Catch, UserFunctions
from pymc_moments.simulation.marks import is_batched
from pymc_moments.simulation.streams import Streams

type Dims = str | Sequence[str] | None


class _ObservedOnly:
    @classmethod
    def dist(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: the likelihood has no logp that another distribution could build on."""
        raise TypeError(
            f"pmm.{cls.__name__} has no .dist(), because it has no logp for pm.Mixture or other "
            "distributions to use. Observe it directly, and put any mixing inside the simulator."
        )


class ABC(_ObservedOnly):
    """An observed variable whose likelihood is approximate Bayesian computation.

    The likelihood is E[K(d / epsilon)], where d is the distance between the statistics of a
    simulation and those of the data. A failed simulation is a miss.

    Parameters
    ----------
    name : str
        The variable's name.
    simulator : callable
        ``simulator(rng, *params)`` returns one data set. It may be plain, marked with
        `batched` or compiled by numba, and may take ``pm.Simulator``'s trailing ``size``.
    *params : tensor_like
        The simulator's parameters: model variables, expressions or constants.
    observed : array_like, pandas object or pm.Data
        The data. Missing cells reach the summary as NaN.
    summary : callable, optional
        ``summary(data)`` returns a scalar, an array or a dict of named values. By default the data
        are their own statistics.
    kernel : {"uniform", "gaussian", "epanechnikov", "laplace"}
        ``"uniform"`` is hard ABC, and the others are soft.
    epsilon : float or "auto"
        The kernel's width. A number is in the statistics' own units, unless `scale` is given.
        With ``"auto"``, a pilot run scales the statistics and lowers epsilon until only 3% to 0.7%
        of simulations hit.
    distance : {"euclidean", "manhattan", "mahalanobis"} or callable
        A function is called as ``distance(simulated, observed)`` on two vectors of statistics,
        which are scaled only if `scale` is given. It may be `batched`.
    scale : float, array_like, dict or "auto", optional
        What to divide each statistic by. The Mahalanobis distance also takes a covariance matrix.
    n_sim : int
        Simulations for each parameter value. It changes the cost, but not the posterior.
    catch : exception type or tuple of them
        Exceptions that count as a failed simulation. Any other stops the run.
    record : {"data", "summary"}
        Whether predictive draws and ``observed_data`` hold the data or their statistics.
    dims : str or sequence of str, optional
        The dimensions of what is recorded.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu):
    ...     return rng.normal(mu, 1, 25)
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", simulate, mu, summary=np.mean, observed=np.linspace(0, 2, 25))
    >>> y.str_repr()
    'y ~ ABC(mu)'
    """

    def __new__(
        cls,
        name: str,
        simulator: Callable[..., Any],
        *params: Any,
        observed: Any,
        summary: Callable[..., Any] | None = None,
        kernel: str = "uniform",
        epsilon: float | str = "auto",
        distance: str | Callable[..., Any] = "euclidean",
        scale: Any = None,
        n_sim: int = 1,
        catch: Catch = (),
        record: str = "data",
        dims: Dims = None,
    ) -> Any:
        """Add the variable to the model in context, and return it."""
        settings = ABCSettings(kernel, epsilon, distance, scale, n_sim)
        return _add(name, simulator, params, observed, summary, settings, catch, record, dims)


class SyntheticLikelihood(_ObservedOnly):
    """An observed variable whose likelihood is a density fitted to simulated statistics.

    The likelihood is N(observed statistics; mean, covariance), with both estimated from `n_sim`
    simulations (Wood, 2010), times the share of simulations that succeeded.

    Parameters
    ----------
    name, simulator, *params, observed, summary, catch, record, dims
        As for `ABC`.
    n_sim : int or "auto"
        Simulations for each estimate. With ``"auto"``, a pilot run picks the number that gives
        the log-likelihood a standard deviation near 1, and at least 50.
    estimator : {"gaussian", "unbiased", "shrinkage", "semiparametric", "robust", "inflated"}
        The form of the density. ``"unbiased"`` makes the posterior independent of `n_sim` for
        normal statistics. ``"shrinkage"`` needs far fewer simulations for many statistics.
        ``"semiparametric"`` follows skewed ones, and ``"robust"`` resists outlying simulations.
        ``"inflated"`` names the statistics that the model cannot match, and discounts them.
    penalty : float or "auto"
        For ``"shrinkage"``, the share of each correlation to remove after whitening. With
        ``"auto"``, a pilot run picks the largest that should widen the posterior by under 5%.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu):
    ...     return rng.normal(mu, 1, 25)
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.SyntheticLikelihood("y", simulate, mu, summary=np.mean, observed=np.ones(25))
    >>> y.str_repr()
    'y ~ SyntheticLikelihood(mu)'
    """

    def __new__(
        cls,
        name: str,
        simulator: Callable[..., Any],
        *params: Any,
        observed: Any,
        summary: Callable[..., Any] | None = None,
        n_sim: int | str = "auto",
        estimator: str = "gaussian",
        catch: Catch = (),
        record: str = "data",
        dims: Dims = None,
        penalty: float | str = "auto",
    ) -> Any:
        """Add the variable to the model in context, and return it."""
        settings = SyntheticSettings(n_sim, estimator, penalty)
        return _add(name, simulator, params, observed, summary, settings, catch, record, dims)


def _add(
    name: str,
    simulator: Callable[..., Any],
    params: Sequence[Any],
    observed: Any,
    summary: Callable[..., Any] | None,
    settings: ABCSettings | SyntheticSettings,
    catch: Catch,
    record: str,
    dims: Dims,
) -> Variable:
    model = pm.modelcontext(None)
    if not isinstance(name, str):
        raise TypeError(f"The first argument must be the variable's name, got {name!r}.")
    check_choice("record", record, ("data", "summary"))
    if observed is None or (isinstance(observed, Variable) and rvs_in_graph(observed)):
        raise ValueError(f"observed must be data, got {observed!r}. {name!r} cannot be latent.")
    tensors = [_as_parameter(param) for param in params]
    symbolic = isinstance(observed, Variable)
    raw = evaluate([observed])[0] if symbolic else observed
    array = as_array(raw)
    if array is None and (record == "data" or summary is None):
        raise ValueError(
            f"The observed data of {name!r} are not an array of numbers: {raw!r:.200}. Convert "
            "them, or give a summary and record='summary'."
        )
    data_shape = () if array is None else array.shape
    functions = UserFunctions.checked(
        simulator, summary, parameter_names(tensors), catch, data_shape
    )
    if isinstance(raw, pd.Series | pd.DataFrame):
        functions.keeps_pandas = array is None or _simulates_pandas(functions, tensors)
    if summary is None and isinstance(raw, pd.Series) and raw.index.inferred_type == "string":
        functions.labels = tuple(raw.index) if raw.index.is_unique else None
    example = raw if array is None or functions.keeps_pandas else array[()]
    definition = Definition(functions, settings, record, example)

    dims = (dims,) if isinstance(dims, str) else dims and tuple(dims)
    shape = observed.shape if symbolic else data_shape
    if record == "data":
        current = np.asarray(array, dtype=float)
        value = observed if symbolic else pt.constant(current, name=name)
    else:
        current = definition.statistics
        value = Summarise(definition)(observed) if symbolic else pt.constant(current, name=name)
    # Binding now shows bad data or options at the line that gave them.
    definition.bind(name, current, data_shape)
    if dims is not None:
        _check_dims(model, name, dims, current.shape)
        if record == "data":
            shape = [model.dim_lengths.get(dim, shape[axis]) for axis, dim in enumerate(dims)]
    if record == "summary":
        dims = dims or (f"{model.name_for(name)}_statistic",)
        if dims[0] not in model.dim_lengths:
            model.add_coord(dims[0], definition.layout.names)

    rv = build_variable(definition, shape, tensors)
    rv = model.register_rv(rv, name, observed=value, dims=dims)
    rv.str_repr = functools.partial(
        str_for_dist, rv, named_vars=set(model.root.named_vars.values())
    )
    rv._repr_latex_ = functools.partial(rv.str_repr, formatting="latex")
    mark_parents(model.root)
    return rv


def build_variable(definition: Definition, data_shape: Any, params: Sequence[Variable]) -> Variable:
    """Build the unregistered variable of a definition."""
    is_abc = isinstance(definition.settings, ABCSettings)
    kind: type[SimulatorLikelihoodRV] = ABCRV if is_abc else SyntheticLikelihoodRV
    lengths = [pt.cast(length, "int64") for length in data_shape]
    shape = pt.stack(lengths) if lengths else pt.constant(np.zeros(0, np.int64))
    return kind.build(definition, shape, params)


def parameter_names(params: Sequence[Variable]) -> list[str]:
    """Label parameters by their names, or by the named variables that they are built from."""

    def sources(var: Variable) -> list[str]:
        if var.name or var.owner is None:
            return [var.name] if var.name else []
        return list(dict.fromkeys(name for source in var.owner.inputs for name in sources(source)))

    return [
        param.name
        or (f"f({', '.join(names)})" if (names := sources(param)) else f"param{index + 1}")
        for index, param in enumerate(params)
    ]


def _as_parameter(param: Any) -> Variable:
    if isinstance(param, Variable):
        return pt.as_tensor_variable(param)
    # PyTensor would store 100 as an int8, which overflows in the simulator's arithmetic.
    if (array := as_array(param)) is not None:
        return pt.constant(array, dtype=array.dtype)
    if isinstance(param, list | tuple) and any(isinstance(part, Variable) for part in param):
        return pt.stack(param)
    raise TypeError(
        f"A simulator's parameters must be numbers, arrays or model variables, got {param!r:.200}. "
        "Bind other arguments with functools.partial."
    )


def _simulates_pandas(functions: UserFunctions, params: Sequence[Variable]) -> bool:
    """Run one simulation to see whether the summary will be given pandas objects."""
    both = (functions.simulator, functions.summary)
    if functions.summary is None or any(is_batched(f) or is_jitted(f) for f in both):
        return False
    for seed in range(10):
        try:
            values = pm.draw(list(params), random_seed=seed, mode=UNCOMPILED)
            data = functions.simulate_one(values, Streams(seed, 0, 1))
        except Exception:  # sampling will report it properly
            continue
        return isinstance(data, pd.Series | pd.DataFrame)
    return False


def _check_dims(model: pm.Model, name: str, dims: Sequence[str], shape: tuple[int, ...]) -> None:
    known = [
        model.dim_lengths.get(dim, pt.constant(n)) for dim, n in zip(dims, shape, strict=False)
    ]
    lengths = tuple(int(length) for length in evaluate(known))
    if len(dims) != len(shape) or lengths != shape:
        raise ValueError(
            f"{name!r} records values of shape {shape}, which dims={dims} with lengths {lengths} "
            "do not fit. Give one dimension of the right length for each axis."
        )
