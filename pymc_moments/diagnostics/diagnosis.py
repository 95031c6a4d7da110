"""One call that runs every check that suits a fit."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pymc as pm

from pymc_moments.common import RandomSeed, check_count
from pymc_moments.diagnostics import checks
from pymc_moments.diagnostics.check import Check, NotApplicable, NotPossible, hanging
from pymc_moments.diagnostics.fit import Fit
from pymc_moments.diagnostics.predictive import FEWEST_SIMULATIONS
from pymc_moments.diagnostics.synthetic import assuming_normality
from pymc_moments.estimation.estimate import Estimate
from pymc_moments.simulation.workers import sharing_workers


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """The checks of one fit. Print it to read them, and index it by name to get one.

    Attributes
    ----------
    checks : dict of Check
        In the order in which to fix them, since an early fault can cause the later ones.
    skipped : dict of str
        Why each check that suits the fit could not run.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> report = pmm.diagnose(pmm.mom(pm.Gamma, np.random.default_rng(0).gamma(2, 1, 500)))
    >>> report.passed, report["moments"].data.sizes["moment"]
    (True, 2)
    """

    checks: dict[str, Check]
    skipped: dict[str, str]

    @property
    def failed(self) -> list[str]:
        """The names of the checks that found a problem."""
        return [name for name, check in self.checks.items() if not check.passed]

    @property
    def passed(self) -> bool:
        """Whether every check that suits the fit ran, and found no problem."""
        return not self.failed and not self.skipped

    def __getitem__(self, name: str) -> Check:
        if name not in self.checks:
            raise KeyError(self.skipped.get(name, f"{name!r} is not among {list(self.checks)}."))
        return self.checks[name]

    def __repr__(self) -> str:
        head = f"{len(self.failed)} of {len(self.checks)} checks found a problem"
        head = head if self.failed else "No check found a problem"
        head += f", and {len(self.skipped)} could not run." if self.skipped else "."
        if len(self.failed) > 1:
            head += " Start with the first, which may cause the rest."
        ordered = sorted(self.checks.values(), key=lambda check: check.passed)
        skipped = (hanging(f"skipped  {name}: {why}") for name, why in self.skipped.items())
        return "\n".join([head, "", *map(repr, ordered), *skipped])


@sharing_workers
def diagnose(
    fit: Any,
    *,
    n_simulations: int = 2000,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
) -> Diagnosis:
    """Say what is wrong with a fit, and what to change.

    This runs those of `pymc_moments.checks` that suit the fit, bar calibration.

    Parameters
    ----------
    fit : DataTree or Estimate
        The result of any sampler or estimator.
    n_simulations : int
        Simulations from the prior and from the posterior, and again for normality.
    executor : optional
        As for `sample_abc`.
    model : pm.Model, optional
        The model that was fitted; by default the one in context. Without any, the checks that
        need it are listed as skipped.
    random_seed : int or Generator, optional

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 3)
    ...     y = pmm.ABC("y", lambda rng, mu: rng.normal(mu, 0.2), mu, observed=1.0, epsilon=1)
    ...     idata = pmm.sample_abc(random_seed=1, progressbar=False)
    ...     pmm.diagnose(idata, random_seed=1).failed
    ['epsilon']
    """
    count = check_count("n_simulations", n_simulations, FEWEST_SIMULATIONS)
    if isinstance(fit, Estimate):
        return Diagnosis({"moments": checks.moments(fit)}, {})
    read = Fit(fit, model, random_seed, executor)
    planned: dict[str, Callable[[Any], Check]] = {
        "misfit": functools.partial(checks.misfit, n_simulations=count),
        "noise": checks.noise,
        "annealing": checks.annealing,
        "sampling": checks.sampling,
        "epsilon": checks.epsilon,
        "normality": functools.partial(_normality_if_assumed, n_simulations=count),
        "identification": checks.identification,
    }
    done, skipped = {}, {}
    for name, check in planned.items():
        try:
            done[name] = check(read)
        except NotPossible as reason:
            skipped[name] = str(reason)
        except NotApplicable:
            continue
    return Diagnosis(done, skipped)


def _normality_if_assumed(read: Any, n_simulations: int) -> Check:
    if not (read.suffixes("synthetic_n_sim") and assuming_normality(read)):
        raise NotApplicable("The fit does not take its statistics to be normal.")
    return checks.normality(read, n_simulations=n_simulations)
