"""What the sampler benchmarks share: timing, the accuracy check, the table and the command line."""

import argparse
import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import arviz as az
import numpy as np
import pymc as pm
from threadpoolctl import threadpool_limits

import pymc_moments as pmm
from benchmarks.models import Case
from benchmarks.references import reference
from pymc_moments.simulation.marks import is_batched

SEEDS = (1, 2, 3)
SIMULATIONS = Counter()


@dataclass(frozen=True)
class Draws:
    """A (draws, parameters) array, with its effective size and any weights."""

    values: np.ndarray
    ess: float
    weights: np.ndarray | None = None

    @classmethod
    def of_chains(cls, chains):
        """Read a (chain, draw, parameter) array. The ESS is the smallest bulk ESS."""
        ess = min(float(az.ess(chains[..., index])) for index in range(chains.shape[-1]))
        return cls(np.concatenate(chains), ess)

    @classmethod
    def of_population(cls, values, weights):
        return cls(values, weights.sum() ** 2 / (weights @ weights), weights)


@dataclass(frozen=True)
class Row:
    """One method on one case.

    ``run(case, seed, small)`` returns `Draws`, where `small` asks for the warm-up call. `targets`
    maps the start of a peer's name to the speed-up wanted over the best row of that name.
    """

    name: str
    case: Case
    run: Callable[..., Draws]
    targets: tuple[tuple[str, float], ...] = ()

    @property
    def label(self):
        return f"{self.case.name}/{self.name}"


def columns(group, case):
    return np.stack([group[name].to_numpy() for name in case.bounds], axis=-1)


def sample_chains(case, seed, **options):
    """Sample the model in context, in this process so that its CPU time is counted."""
    idata = pm.sample(chains=2, cores=1, random_seed=seed, quiet=True, **options)
    return Draws.of_chains(columns(idata.posterior, case))


def elfi_model(case, scale=1.0):
    """Build ELFI's graph. Its simulator gets the same fast generator as ours."""
    import elfi

    def simulate(*params, batch_size, random_state):
        rng = np.random.Generator(np.random.SFC64(random_state.randint(2**32)))
        return case.simulator(rng, *params)

    model = elfi.ElfiModel()
    priors = [
        elfi.Prior("uniform", lower, upper - lower, model=model, name=name)
        for name, (lower, upper) in case.bounds.items()
    ]
    data = elfi.Simulator(simulate, *priors, observed=case.observed[None], name="data")
    elfi.Summary(lambda batch: case.summary(batch) / scale, data, name="statistics")
    return model


def counting(case):
    """Wrap a Python simulator so that every package's simulations are counted alike."""
    simulator = case.simulator
    if hasattr(simulator, "py_func"):
        return case
    batched = is_batched(simulator)

    def counted(rng, *params):
        SIMULATIONS["run"] += len(params[0]) if batched else 1
        return simulator(rng, *params)

    return case.using(pmm.batched(counted) if batched else counted, case.summary)


def timed(function, *args, **kwargs):
    """Return the CPU seconds of a call, and its result."""
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def errors(draws, case):
    """Return the largest errors of the means and of the sds, both in reference sds."""
    true_mean, covariance = reference(case)
    true_sd = np.sqrt(np.diag(covariance))
    mean = np.average(draws.values, axis=0, weights=draws.weights)
    sd = np.sqrt(np.average((draws.values - mean) ** 2, axis=0, weights=draws.weights))
    return np.abs((mean - true_mean) / true_sd).max(), np.abs(sd / true_sd - 1).max()


def measure(row, seeds):
    """Return the cold start, and the median over seeds of each figure."""
    case = counting(row.case)
    with warnings.catch_warnings(action="ignore"):  # so short a run has not converged
        cold, _ = timed(row.run, case, 0, small=True)
    figures = []
    for seed in seeds:
        SIMULATIONS.clear()
        seconds, draws = timed(row.run, case, seed, small=False)
        cost = SIMULATIONS["run"] / draws.ess
        figures.append((draws.ess / seconds, draws.ess, seconds, cost, *errors(draws, case)))
    return cold, *np.median(figures, axis=0)


def print_table(rows, seeds):
    """Run the rows in order. Peers come first, so that our rows can be compared with them."""
    print(
        "| model | method | ESS/s | speed-up (target) | ESS | CPU s | cold start, s "
        "| simulations per ESS | error of mean, in sd | error of sd |"
    )
    print("|---" * 10 + "|")
    rates = {}
    for row in rows:
        cold, rate, ess, seconds, cost, mean_error, sd_error = measure(row, seeds)
        rates[row.label] = rate
        speed_ups = []
        for peer, target in row.targets:
            rivals = [r for name, r in rates.items() if name.startswith(f"{row.case.name}/{peer}")]
            if rivals:
                speed_ups.append(f"{rate / max(rivals):.1f}× {peer} ({target}×)")
        print(
            f"| {row.case.name} | {row.name} | {rate:,.0f} | {', '.join(speed_ups)} | {ess:,.0f} "
            f"| {seconds:.1f} | {cold:.1f} | {f'{cost:,.0f}' if cost else ''} "
            f"| {mean_error:.2f} | {sd_error:.0%} |",
            flush=True,
        )


def run_from_command_line(description, rows, extras=None):
    """Print the table of the chosen rows, then call each chosen extra with the seeds."""
    extras = extras or {}
    labels = [row.label for row in rows] + list(extras)
    parser = argparse.ArgumentParser(description=description, epilog=f"Rows: {'; '.join(labels)}.")
    parser.add_argument("rows", nargs="*", help="run only the rows that contain one of these")
    parser.add_argument("--quick", action="store_true", help="one seed instead of three")
    options = parser.parse_args()
    chosen = set() if options.rows else set(labels)
    for word in options.rows:
        if not (matches := {label for label in labels if word.lower() in label.lower()}):
            parser.error(f"No row contains {word!r}. The rows are: {'; '.join(labels)}.")
        chosen |= matches
    seeds = SEEDS[:1] if options.quick else SEEDS
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        if picked := [row for row in rows if row.label in chosen]:
            print_table(picked, seeds)
        for label, extra in extras.items():
            if label in chosen:
                print()
                extra(seeds)
