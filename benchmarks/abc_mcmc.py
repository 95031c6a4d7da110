"""ABC against ELFI, pyABC and pm.Simulator, in effective samples per CPU second.

Run ``uv run --with "elfi>=0.8.8" --with pyabc python -m benchmarks.abc_mcmc``. Our side has its
defaults, and pays for compiling the model, the pilot run and tuning. The peers are tuned by hand.
The cold start is the time of a first, small call.
"""

import warnings
from dataclasses import replace
from functools import partial

import numba
import numpy as np
import pymc as pm

import pymc_moments as pmm
from benchmarks.contest import (
    Draws,
    Row,
    columns,
    elfi_model,
    run_from_command_line,
    sample_chains,
    timed,
)
from benchmarks.models import G_AND_K, MA2, MA2_NUMBA, MA2_PLAIN

DRAWS = 10_000
# The peers' falling thresholds, as multiples of the final one.
LADDERS = {"ma2": (8, 3, 1), "g-and-k": (40, 16, 7, 3.5, 1.8, 1)}


def thresholds(case, small=False):
    return [case.epsilon * multiple for multiple in LADDERS[case.name][: 2 if small else None]]


def loosened(case, small):
    return replace(case, epsilon=thresholds(case)[0]) if small else case


def abc_metropolis(case, seed, small, draws=DRAWS):
    with loosened(case, small).model():
        return sample_chains(case, seed, draws=10 if small else draws * 3 // 4)


def sample_abc(case, seed, small):
    with loosened(case, small).model():
        idata = pmm.sample_abc(100 if small else DRAWS, random_seed=seed, progressbar=False)
    log_weights = idata.particles["log_weight"].to_numpy().ravel()
    values = columns(idata.particles, case).reshape(len(log_weights), -1)
    return Draws.of_population(values, np.exp(log_weights - log_weights.max()))


def elfi_smc(case, seed, small, early=300, final=12_000, batch_size=10_000):
    """Anneal a small population, then continue to a large one at the last threshold.

    ELFI's weights cost the product of two populations' sizes, so this beats one size throughout.
    """
    import elfi

    distance = elfi.Distance("euclidean", elfi_model(case)["statistics"], name="distance")
    smc = elfi.SMC(distance, batch_size=batch_size, seed=seed)
    result = smc.sample(early, thresholds=thresholds(case, small), bar=False)
    if final and not small:
        result = smc.sample(final, thresholds=[case.epsilon], bar=False)
    values = np.column_stack([result.samples[name] for name in case.bounds])
    return Draws.of_population(values, result.weights)


def pyabc_smc(case, seed, small, population=150):
    import pyabc

    rng = np.random.default_rng(seed)
    np.random.seed(seed)  # noqa: NPY002  pyABC draws from the global generator

    def model(params):
        return {"s": case.summary(case.simulator(rng, *(params[name] for name in case.bounds)))}

    priors = {name: pyabc.RV("uniform", a, b - a) for name, (a, b) in case.bounds.items()}
    ladder = thresholds(case, small)
    smc = pyabc.ABCSMC(
        model,
        pyabc.Distribution(**priors),
        lambda simulated, observed: np.linalg.norm(simulated["s"] - observed["s"]),
        population_size=10 if small else population,
        eps=pyabc.ListEpsilon(ladder),
        sampler=pyabc.SingleCoreSampler(),
    )
    smc.new("sqlite://", {"s": case.summary(case.observed)})
    frame, weights = smc.run(max_nr_populations=len(ladder)).get_distribution()
    return Draws.of_population(frame[list(case.bounds)].to_numpy(), weights)


def pm_simulator(case, seed, small, draws=500):
    """Sample under the Gaussian kernel of equal variance, as pm.Simulator has no hard one."""
    sd = loosened(case, small).epsilon / np.sqrt(len(case.summary(case.observed)) + 2)

    def simulate(rng, *params_and_size):
        return case.simulator(rng, *params_and_size[:-1])

    with pm.Model(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")
        options = {"sum_stat": case.summary, "epsilon": sd, "observed": case.observed}
        pm.Simulator("y", simulate, *case.priors(), **options)
        idata = pm.sample_smc(
            50 if small else draws, chains=2, cores=1, random_seed=seed, progressbar=False
        )
    return Draws.of_chains(columns(idata.posterior, case))


def shift(rng, a, b):
    return np.array([a + rng.standard_normal(), b + rng.standard_normal()])


@pmm.batched
def batched_shift(rng, a, b):
    return np.column_stack([a, b]) + rng.standard_normal((len(a), 2))


def plain_loop(simulator, rng, count):
    for _ in range(count):
        simulator(rng, 0.0, 0.0)


def batched_loop(simulator, rng, count):
    zeros = np.zeros(4000)
    for _ in range(count // len(zeros)):
        simulator(rng, zeros, zeros)


def cost_per_simulation(simulator, loop, draws, seed):
    """Return the microseconds per simulation of whole chains, and of the simulator alone."""
    with pm.Model():
        params = [pm.Uniform(name, -10, 10) for name in "ab"]
        pmm.ABC("y", simulator, *params, observed=np.zeros(2), epsilon=0.2)
        options = {"chains": 1, "quiet": True, "compute_convergence_checks": False}
        sample = partial(pm.sample, step=pmm.ABCMetropolis(), random_seed=seed, **options)
        # The difference of two runs leaves out what does not grow with the simulations.
        _, (short, first), (long, second) = (timed(sample, n) for n in (10, 10, draws))
    counts = [int(idata.sample_stats["total_simulations"].max()) for idata in (first, second)]
    count = counts[1] - counts[0]
    rng = np.random.Generator(np.random.SFC64(seed))
    loop(simulator, rng, 1)
    alone, _ = timed(loop, simulator, rng, count)
    return 1e6 * (long - short) / count, 1e6 * alone / count


def own_cost(seeds):
    """Print what sampling adds to a nearly free simulator, at a hit rate near 1%."""
    print("| simulator | µs a simulation in `pm.sample` | simulator alone | our own | target |")
    print("|---|---|---|---|---|")
    for kind, simulator, loop, draws, target in [
        ("plain", shift, plain_loop, 1000, 4),
        ("batched", batched_shift, batched_loop, 5000, 0.3),
        ("numba", numba.njit(shift), numba.njit(plain_loop), 5000, 0.3),
    ]:
        costs = np.array([cost_per_simulation(simulator, loop, draws, seed) for seed in seeds])
        (total, alone), own = np.median(costs, axis=0), np.median(costs[:, 0] - costs[:, 1])
        print(f"| {kind} | {total:.2f} | {alone:.2f} | {own:.2f} | under {target} |", flush=True)


ROWS = [
    *(
        row
        for case in (MA2, G_AND_K)
        for row in (
            Row("ELFI SMC, one size", case, partial(elfi_smc, early=1000, final=None)),
            Row("ELFI SMC, small then large", case, elfi_smc),
            Row("ABCMetropolis, batched", case, abc_metropolis, (("ELFI", 2),)),
            Row("sample_abc, batched", case, sample_abc, (("ELFI", 4),)),
        )
    ),
    Row("ABCMetropolis, numba", MA2_NUMBA, abc_metropolis),
    Row("pyABC, plain", MA2_PLAIN, pyabc_smc),
    Row("pm.Simulator, plain", MA2_PLAIN, pm_simulator),
    Row(
        "ABCMetropolis, plain",
        MA2_PLAIN,
        partial(abc_metropolis, draws=2000),
        (("pyABC", 10), ("pm.Simulator", 10)),
    ),
]

if __name__ == "__main__":
    run_from_command_line(__doc__, ROWS, {"own cost": own_cost})
