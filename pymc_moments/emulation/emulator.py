"""The entry points of emulation."""

from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_moments.common import RandomSeed, check_count, check_fits, progress_bar, warn
from pymc_moments.emulation import storage
from pymc_moments.emulation.checks import check_emulator, warn_of_faults
from pymc_moments.emulation.learning import FOLDS, MOST_OUTPUTS
from pymc_moments.emulation.rounds import Posterior, Simulations, run_rounds
from pymc_moments.emulation.sources import Sources, emulated_model
from pymc_moments.model import graph
from pymc_moments.model.problem import Problem
from pymc_moments.numerics.tempering import Tempered
from pymc_moments.population.results import posterior_tree
from pymc_moments.simulation.store import StorePath

# The share of a budget that checks the emulator, and the bounds on that many simulations.
CHECK_SHARE = 0.05
CHECK_SIZES = (40, 1000)
# Draws that correlate more than this with where they stood before the last moves are suspect.
MOST_MEMORY = 0.3
# About how many arrays the size of the simulations, or of the draws, are held at once.
WORKING_COPIES = 12


class Emulator:
    """The density of a model's simulated statistics, learned as a function of its parameters.

    Make one with `fit` or `load`. It never changes: `extend` returns a new one.

    Attributes
    ----------
    check : DataFrame
        The comparison with fresh simulations from the posterior, one row a statistic.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0)
    ...     emulator = pmm.Emulator.fit(600, random_seed=1, progressbar=False)
    >>> round(float(emulator.sample(random_seed=1).posterior["mu"].std()), 1)
    0.2
    """

    def __init__(self, simulations: Simulations, posterior: Posterior, check: pd.DataFrame) -> None:
        self._simulations, self._posterior, self.check = simulations, posterior, check

    @classmethod
    def fit(
        cls,
        n_simulations: int = 10_000,
        *,
        executor: Any = None,
        store: StorePath | None = None,
        model: pm.Model | None = None,
        random_seed: RandomSeed = None,
        progressbar: bool = True,
    ) -> "Emulator":
        """Simulate in rounds that follow the posterior, and learn from them all.

        For `ABC` the statistics are modelled as a Gaussian mixture that depends on the parameters,
        so the target is the posterior given the statistics, with no kernel or epsilon. A
        `SyntheticLikelihood` stays one Gaussian, unless its estimator is ``"semiparametric"``. The
        fit is good near the posterior and rough elsewhere. A last batch of simulations checks it,
        and a `MomentsWarning` reports any fault.

        Parameters
        ----------
        n_simulations : int
            A hard cap, which covers the check and is shared equally among the likelihoods.
        executor : "processes", int, Executor or dask.distributed.Client, optional
            Where simulations run, as for `sample_abc`. By default, in this process.
        store : path, optional
            Where simulations are kept, so that the same call with the same seed can resume.
        model : pm.Model, optional
            By default, the model in context. It is left unchanged.
        random_seed : int or Generator, optional
        progressbar : bool
        """
        sources = _read(model, executor, store)
        return _fit(sources, n_simulations, None, 0, random_seed, progressbar)[0]

    @classmethod
    def load(cls, path: str | PathLike[str], *, model: pm.Model | None = None) -> "Emulator":
        """Read a saved emulator, for the model and data that it was fitted to.

        It repeats the warnings of its check. A change in the simulator's code goes unnoticed.
        """
        emulator = cls(*storage.load(path, _read(model)))
        warn_of_faults(emulator.check)
        return emulator

    def save(self, path: str | PathLike[str]) -> None:
        """Write the networks and all simulations to a netCDF file."""
        storage.save(path, self._simulations, self._current(), self.check)

    def extend(
        self,
        n_simulations: int,
        *,
        executor: Any = None,
        store: StorePath | None = None,
        random_seed: RandomSeed = None,
        progressbar: bool = True,
    ) -> "Emulator":
        """Run `n_simulations` more, and return an emulator that has learned from old and new."""
        old = self._current()
        sources = _read(old.sources.problem.model, executor, store)
        earlier = self._simulations, Posterior(sources, old.densities, old.cover)
        return _fit(sources, n_simulations, earlier, 0, random_seed, progressbar)[0]

    def sample(self, draws: int = 1000, *, random_seed: RandomSeed = None) -> xr.DataTree:
        """Draw from the emulated posterior, without simulating. See `sample_emulated`."""
        posterior = self._current()
        draws = _check_draws("draws", draws, posterior.sources)
        return self._result(posterior.draw(draws, np.random.default_rng(random_seed)), draws)

    def initvals(self, chains: int = 4, *, random_seed: RandomSeed = None) -> list[dict[str, Any]]:
        """Return a posterior draw for each chain of ``pm.sample`` to start from."""
        posterior = self._current()
        chains = _check_draws("chains", chains, posterior.sources)
        drawn = posterior.draw(chains, np.random.default_rng(random_seed))
        values = posterior.sources.problem.values(drawn.points[:chains], deterministics=False)
        return [{name: value[chain] for name, value in values.items()} for chain in range(chains)]

    def to_model(self) -> pm.Model:
        """Copy the model, with smooth likelihoods in place of its simulators. See `emulate`."""
        posterior = self._current()
        model = emulated_model(posterior.sources, posterior.densities)
        model.emulator = self
        return model

    @property
    def n_simulations(self) -> int:
        """Simulations run for this emulator, in all."""
        return sum(map(len, self._simulations.statistics))

    @property
    def n_failed(self) -> int:
        """How many of them failed."""
        return int(sum(np.isnan(rows[:, 0]).sum() for rows in self._simulations.statistics))

    @property
    def components(self) -> dict[str, int]:
        """For each likelihood, the number of Gaussians that held-out simulations chose."""
        parts = zip(self.check.index.unique("likelihood"), self._posterior.densities, strict=True)
        return {name: density.components for name, density in parts}

    def __repr__(self) -> str:
        return (
            f"Emulator(n_simulations={self.n_simulations}, n_failed={self.n_failed}, "
            f"components={self.components})"
        )

    def _current(self) -> Posterior:
        if self._posterior.sources.problem.data_changed():
            raise ValueError(
                "pm.set_data has changed the model since this emulator was fitted. Set the data "
                "back, or fit a new one."
            )
        return self._posterior

    def _result(self, drawn: Tempered, draws: int) -> xr.DataTree:
        if drawn.memory > MOST_MEMORY:
            warn(
                "The sampler mixed poorly on the emulated posterior, so the draws may miss part of "
                "it. Use NUTS instead: pm.sample(model=pmm.emulate(...))."
            )
        problem, points = self._posterior.sources.problem, drawn.points[:draws]
        tree = posterior_tree(problem, points)
        lp = self._posterior.log_density(points)
        tree["sample_stats"] = xr.Dataset(
            {"lp": (("chain", "draw"), lp[None])}, coords={"chain": [0], "draw": np.arange(draws)}
        )
        tree["emulator_check"] = storage.check_dataset(self.check)
        for node in (tree, tree["sample_stats"]):
            node.attrs.update(n_simulations=self.n_simulations, n_failed_simulations=self.n_failed)
        return tree


def sample_emulated(
    draws: int = 1000,
    *,
    n_simulations: int = 10_000,
    executor: Any = None,
    store: StorePath | None = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Sample a model's posterior under a synthetic likelihood learned across parameter values.

    This is `Emulator.fit`, which says what is learned, followed by `Emulator.sample`.

    Parameters
    ----------
    draws : int
        The number of draws, which are nearly independent and cost no simulations.
    n_simulations, executor, store, model, random_seed, progressbar
        As in `Emulator.fit`.

    Returns
    -------
    DataTree
        ``posterior`` holds one chain, and ``emulator_check`` the table of `Emulator.check`.
        ``attrs`` has ``n_simulations`` and ``n_failed_simulations``.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     rate = pm.Gamma("rate", 2, 0.5)
    ...     y = pmm.ABC("y", lambda rng, rate: rng.poisson(10 * rate), rate, observed=40)
    ...     idata = pmm.sample_emulated(n_simulations=600, random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["rate"].mean()))
    4
    """
    sources = _read(model, executor, store)
    draws = _check_draws("draws", draws, sources)
    emulator, drawn = _fit(sources, n_simulations, None, draws, random_seed, progressbar)
    return emulator._result(drawn, draws)


def emulate(
    n_simulations: int = 10_000,
    *,
    executor: Any = None,
    store: StorePath | None = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> pm.Model:
    """Copy a model, replacing each simulator likelihood with a smooth one learned from it.

    This is `Emulator.fit`, which says what is learned, followed by `Emulator.to_model`.

    Parameters
    ----------
    n_simulations, executor, store, model, random_seed, progressbar
        As in `Emulator.fit`.

    Returns
    -------
    pm.Model
        Each likelihood is a potential of the same name, known up to a constant. The attribute
        ``emulator`` holds the `Emulator`, to save or extend.

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0)
    ...     smooth = pmm.emulate(600, random_seed=1, progressbar=False)
    >>> smooth.potentials
    [y]
    """
    return Emulator.fit(
        n_simulations,
        executor=executor,
        store=store,
        model=model,
        random_seed=random_seed,
        progressbar=progressbar,
    ).to_model()


def _read(model: pm.Model | None, executor: Any = None, store: Any = None) -> Sources:
    model = pm.modelcontext(model)
    graph.require_simulator_likelihoods(model)
    return Sources(Problem(model, executor=executor, store=store))


def _fit(
    sources: Sources,
    n_simulations: int,
    earlier: tuple[Simulations, Posterior] | None,
    draws: int,
    random_seed: RandomSeed,
    progressbar: bool,
) -> tuple[Emulator, Tempered]:
    """Spend a budget on rounds and a check. Return the emulator, and the draws that checked it."""
    problem = sources.problem
    n_points, n_pairs = _split_budget(sources, n_simulations)
    with problem.running(random_seed) as rng, progress_bar(progressbar) as bar:
        if earlier is not None:  # the seed of the first fit must not bring back the same noise
            rng = np.random.default_rng([int(rng.integers(2**63)), len(earlier[0].points)])
        task = bar.add_task("Emulating", total=n_points + 2 * n_pairs, status="")

        def report(done: int, status: str) -> None:
            bar.update(task, completed=done, status=status)

        latest = None
        try:
            for latest in run_rounds(sources, n_points, earlier, rng, report):
                trained, posterior = latest
            report(n_points, "checking")
            drawn = posterior.draw(draws, rng)
            fresh = Simulations.run(problem, np.repeat(drawn.points[-n_pairs:], 2, axis=0), rng)
        except KeyboardInterrupt:
            if latest is None:
                raise
            return _unchecked(*latest, draws, rng)
        check = check_emulator(posterior, trained, fresh, rng)
        report(n_points + 2 * n_pairs, f"{problem.n_simulations:,} simulations")
    warn_of_faults(check)
    return Emulator(trained.then(fresh), posterior, check), drawn


def _unchecked(
    trained: Simulations, posterior: Posterior, draws: int, rng: np.random.Generator
) -> tuple[Emulator, Tempered]:
    """Return the fit that Ctrl-C has left, and say so."""
    problem = posterior.sources.problem
    warn(
        f"The run was interrupted. The emulator is the rough, unchecked fit to its first "
        f"{len(trained.points):,} points, and Emulator.extend adds more. {problem.how_to_resume}"
    )
    # A round's networks may differ in size, and `to_model` needs them alike.
    densities = [replace(each, members=each.members[:1]) for each in posterior.densities]
    posterior = Posterior(posterior.sources, densities, posterior.cover)
    no_fresh = Simulations.run(problem, trained.points[:0], rng)
    check = check_emulator(posterior, trained, no_fresh, rng)
    return Emulator(trained, posterior, check), posterior.draw(draws, rng)


def _check_draws(name: str, draws: int, sources: Sources) -> int:
    draws = check_count(name, draws)
    numbers = draws * WORKING_COPIES * (sources.problem.space.size + 1)
    check_fits(numbers, f"Sampling with {name}={draws:,}", "Ask for fewer.")
    return draws


def _split_budget(sources: Sources, n_simulations: int) -> tuple[int, int]:
    """Return the points to learn from, and the pairs of simulations to check with."""
    likelihoods = sources.problem.likelihoods
    n_points = check_count("n_simulations", n_simulations) // len(likelihoods)
    fewest = CHECK_SIZES[0] + 3 * max(sources.fewest_successes)
    if n_points < fewest:
        raise ValueError(
            f"n_simulations={n_simulations} is too few to learn and check an emulator of this "
            f"model. Use at least {fewest * len(likelihoods)}, and preferably many times that."
        )
    columns = sources.problem.space.size + sum(len(each.simulation.names) for each in likelihoods)
    # The held-out rows pass through a network together.
    numbers = n_points * (WORKING_COPIES * columns + MOST_OUTPUTS / FOLDS)
    check_fits(numbers, f"An emulator of {n_simulations:,} simulations", "Lower n_simulations.")
    n_pairs = int(np.clip(CHECK_SHARE * n_points, *CHECK_SIZES)) // 2
    return n_points - 2 * n_pairs, n_pairs
