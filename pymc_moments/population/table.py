"""Reference tables: simulate once, then run ABC many times."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.distributions.transforms import Interval

from pymc_moments.common import (
    RandomSeed,
    check_count,
)
from pymc_moments.model.likelihoods import MOST_SCALE_ROWS, ABCSettings, Discrepancy
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.weights import effective_size
from pymc_moments.population.adjustment import check_adjust
from pymc_moments.population.narrowing import check_keep, count_to_keep, narrow
from pymc_moments.population.particles import Particles, check_particles_fit
from pymc_moments.population.reports import report_epsilon
from pymc_moments.population.results import Population
from pymc_moments.population.stored import read_table
from pymc_moments.simulation.layout import element_names
from pymc_moments.simulation.store import StorePath

FORMAT = "pymc_moments reference table 1"


class ReferenceTable:
    """Draws from a prior, each with the statistics of one simulation.

    Make one with `reference_table`, or from your own simulations.

    Parameters
    ----------
    parameters : DataFrame or dict of arrays
        One row for each simulation.
    statistics : DataFrame or array of shape (simulations, statistics)
        Rows that are not finite count as failed simulations.
    observed : array_like, Series or dict, optional
        The observed statistics, if `sample` is to have default ones.
    log_weight : array_like, optional
        log(prior / proposal) for each row, if the parameters were not drawn from the prior.
    model : pm.Model, optional
        Gives results their Deterministics and dimensions, and adjustment its bounds. Without it,
        the bounds are each parameter's range in the table.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> rng = np.random.default_rng(0)
    >>> mu = rng.normal(0, 3, 100_000)
    >>> table = pmm.ReferenceTable({"mu": mu}, {"mean": rng.normal(mu, 0.2)})
    >>> idata = table.sample(observed={"mean": 1.0}, keep=0.01, random_seed=1)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    1.0
    """

    def __init__(
        self,
        parameters: Any,
        statistics: Any,
        *,
        observed: Any = None,
        log_weight: Any = None,
        model: pm.Model | None = None,
    ) -> None:
        if not hasattr(parameters, "items"):
            raise TypeError(
                f"parameters must be a DataFrame or a dict of arrays, got {type(parameters)}."
            )
        self.parameters = {str(name): np.asarray(values) for name, values in parameters.items()}
        frame = pd.DataFrame(statistics)
        if isinstance(frame.columns, pd.RangeIndex):
            frame.columns = element_names("statistic", (frame.shape[1],))
        self.statistics = frame.rename(columns=str).astype(float)
        self.log_weight = (
            np.zeros(len(frame)) if log_weight is None else np.asarray(log_weight, float)
        )
        for name, values in (self.parameters | {"log_weight": self.log_weight}).items():
            if (
                values.shape[:1] != (len(frame),)
                or values.dtype.kind not in "biuf"
                or pd.isna(values).any()
            ):
                raise ValueError(
                    f"{name!r} has shape {values.shape} and type {values.dtype}. It needs a "
                    f"number, with no gaps, for each of the {len(frame)} rows of statistics."
                )
        if (
            isinstance(parameters, pd.DataFrame)
            and isinstance(statistics, pd.DataFrame)
            and not parameters.index.equals(statistics.index)
        ):
            raise ValueError(
                "parameters and statistics have different indexes. Give both the same rows, in "
                "the same order."
            )
        self.observed = (
            None if observed is None else self._labelled(observed, list(self.statistics))
        )
        self.problem = Problem(model or _range_model(self.parameters))

    def __len__(self) -> int:
        return len(self.statistics)

    def __repr__(self) -> str:
        rows, columns = self.statistics.shape
        return f"ReferenceTable({rows:,} rows of {list(self.parameters)} and {columns} statistics)"

    def sample(
        self,
        draws: int = 1000,
        *,
        observed: Any = None,
        statistics: Sequence[str] | None = None,
        epsilon: float | str = "auto",
        keep: float | None = None,
        kernel: str = "uniform",
        distance: str | Callable[..., Any] = "euclidean",
        scale: Any = None,
        adjust: str | None = None,
        random_seed: RandomSeed = None,
    ) -> xr.DataTree:
        """Run ABC on the table, with no new simulation.

        Parameters
        ----------
        draws, keep, adjust, random_seed
            As for `sample_abc`.
        observed : array_like, Series or dict, optional
            Observed statistics to use in place of the table's own.
        statistics : sequence of str, optional
            The statistics to match; by default all.
        epsilon, kernel, distance, scale
            As for `ABC`. An automatic epsilon keeps up to `draws` of the nearest simulations.

        Returns
        -------
        DataTree
            As from `sample_abc`.
        """
        draws = check_count("draws", draws)
        check_keep(keep)
        chosen = self.statistics if statistics is None else statistics
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        if not names or not set(names) <= set(self.statistics):
            raise ValueError(f"statistics={names} must be among {list(self.statistics)}.")
        check_adjust(adjust, len(names))
        check_particles_fit(draws, self.problem.space.size + len(names))
        if observed is None and self.observed is None:
            raise ValueError("The table has no observed statistics. Pass them as observed=.")
        target = self._labelled(self.observed if observed is None else observed, names)
        settings = ABCSettings(kernel, epsilon, distance, scale, 1)
        measure = Discrepancy("table", tuple(names), target.to_numpy(), settings)
        if keep is not None and measure.width is not None:
            raise ValueError(f"Give epsilon or keep, not both: got {epsilon} and {keep}.")
        rng = np.random.default_rng(random_seed)
        particles = self._particles(measure, names, rng)
        widths = [np.inf if measure.width is None else measure.width]
        if measure.width is None:
            hits = count_to_keep(keep, draws, len(self), len(names), adjust is not None)
            widths = narrow([measure], particles.scores, widths, particles.hits([measure]), hits)
        population = Population(self.problem, [measure], widths, particles, len(self))
        if keep is None:
            population = population.below_ties()
        if effective_size(population.log_weights) == 0:
            raise RuntimeError(
                f"No simulation lies within epsilon {epsilon}; the best distance is "
                f"{particles.scores[0].min():.3g}. Raise epsilon, or use keep=0.01."
            )
        if keep is None:
            report_epsilon(population, self.problem.space.names, adjust is not None)
        attrs = {"method": "table", "n_simulations": len(self)}
        tree = population.to_datatree(draws, adjust, rng, attrs)
        return (
            tree
            if self._is_models_own(target)
            else tree.drop_nodes("observed_data", errors="ignore")
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as a netCDF file."""
        parameters = {
            name: (
                ("simulation", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 1))),
                values,
            )
            for name, values in self.parameters.items()
        }
        simulated = xr.Dataset(
            {
                "statistics": (("simulation", "statistic"), self.statistics.to_numpy()),
                "log_weight": ("simulation", self.log_weight),
            },
            coords={"statistic": list(self.statistics)},
        )
        if self.observed is not None:
            simulated["observed"] = ("statistic", self.observed.to_numpy())
        groups = {
            "/": xr.Dataset(attrs={"format": FORMAT}),
            "parameters": xr.Dataset(parameters),
            "simulated": simulated,
        }
        xr.DataTree.from_dict(groups).to_netcdf(path, engine="h5netcdf")

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, model: pm.Model | None = None
    ) -> "ReferenceTable":
        """Read a table that `save` wrote. The file holds no model, so pass that again."""
        tree = xr.load_datatree(path, engine="h5netcdf")
        if tree.attrs.get("format") != FORMAT:
            raise ValueError(f"{path} has the format {tree.attrs.get('format')!r}, not {FORMAT!r}.")
        simulated = tree["simulated"].to_dataset()
        return cls(
            {name: values.to_numpy() for name, values in tree["parameters"].data_vars.items()},
            simulated["statistics"].to_pandas(),
            observed=simulated["observed"].to_numpy() if "observed" in simulated else None,
            log_weight=simulated["log_weight"],
            model=model,
        )

    @classmethod
    def from_store(cls, path: StorePath, *, model: pm.Model | None = None) -> "ReferenceTable":
        """Read the store of any run, finished or not, with each row's importance weight.

        Rows from SMC cluster around its posterior, so they serve best for data like its own.
        """
        return cls(**read_table(path, model))

    def _labelled(self, observed: Any, names: list[str]) -> pd.Series:
        """Return the observed values of `names`, given by label, for `names` or for all columns."""
        if isinstance(observed, pd.DataFrame) and len(observed) == 1:
            observed = observed.iloc[0]
        labels = list(observed.keys()) if isinstance(observed, Mapping | pd.Series) else [None]
        if all(isinstance(label, str) for label in labels):
            values = pd.Series(
                {
                    label: number
                    for key, value in observed.items()
                    for label, number in zip(
                        element_names(key, np.shape(value)), np.ravel(value), strict=True
                    )
                },
                dtype=float,
            )
        else:
            flat = np.ravel(np.asarray(observed, dtype=float))
            if len(flat) not in (len(names), self.statistics.shape[1]):
                raise ValueError(f"observed has {len(flat)} values; give one for each of {names}.")
            values = pd.Series(flat, names if len(flat) == len(names) else self.statistics.columns)
        values = values.reindex(names)
        if missing := list(values.index[~np.isfinite(values)]):
            raise ValueError(f"observed lacks finite values for the statistics {missing}.")
        return values

    def _is_models_own(self, target: pd.Series) -> bool:
        """Tell whether the model's data have these statistics, and so belong in a result."""
        simulations = [likelihood.simulation for likelihood in self.problem.likelihoods]
        own = {n: v for s in simulations for n, v in zip(s.names, s.observed, strict=True)}
        # A store rounds them.
        return np.allclose(
            [own.get(name, value) for name, value in target.items()], target, 1e-9, 0
        )

    def _particles(
        self, measure: Discrepancy, names: list[str], rng: np.random.Generator
    ) -> Particles:
        outcomes = self.statistics[names].to_numpy(copy=True)[:, None]
        outcomes[~np.isfinite(outcomes).all(axis=(1, 2))] = np.nan
        points = self.problem.points(self.parameters, rng)
        if not np.isfinite(points).all():
            raise ValueError("Some parameters in the table lie outside the model's priors.")
        if measure.learns_scale:
            rows = slice(None, None, max(len(self) // MOST_SCALE_ROWS, 1))
            measure.learn_scale(outcomes[rows], points[rows])
        supply = np.full(len(self), np.log(len(self)))
        return Particles(points, self.log_weight, supply, [outcomes], [measure.scores(outcomes)])


def _range_model(parameters: Mapping[str, np.ndarray]) -> pm.Model:
    """Build a model that knows only the parameters' shapes and ranges."""
    with pm.Model(model=None) as model:
        for name, values in parameters.items():
            low, high, shape = values.min(axis=0) * 1.0, values.max(axis=0) * 1.0, values.shape[1:]
            if (values == np.round(values)).all() and np.abs(values).max() < 2**53:
                pm.DiscreteUniform(name, low, high, shape=shape)
                continue
            margin = np.where(high > low, high - low, 1.0) / len(values)
            lower = np.where(low > 0, np.maximum(low - margin, 0), low - margin)
            bounds = Interval(bounds_fn=lambda *_, ends=(lower, high + margin): ends)
            pm.Flat(name, shape=shape, transform=bounds, initval=(low + high) / 2)
    return model
