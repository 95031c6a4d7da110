"""Synthetic likelihood against ELFI's BSL, in effective samples per CPU second.

Run ``uv run --with "elfi>=0.8.8" --with pyabc python -m benchmarks.synthetic``. Our side has its
defaults, and pays for compiling the model, the pilot run and tuning. ELFI is handed the posterior
mean as its start, the posterior covariance for its proposal, scaled statistics and its best
number of simulations. The cold start is the time of a first, small call.
"""

from functools import partial

import numpy as np

import pymc_moments as pmm
from benchmarks.contest import Draws, Row, elfi_model, run_from_command_line, sample_chains
from benchmarks.models import MA2_SERIES, RICKER
from benchmarks.references import gaps, reference


def synthetic_metropolis(case, seed, small):
    with case.model():
        if not small:
            return sample_chains(case, seed)
        step = pmm.SyntheticMetropolis(pilot_simulations=100_000)
        return sample_chains(case, seed, draws=10, tune=10, step=step)


def elfi_bsl(case, seed, small, n_sim, iterations=2500, step=2.38):
    import elfi

    mean, covariance = reference(case)
    scale = gaps(case, np.random.default_rng(seed), np.tile(mean, (n_sim, 1))).std(axis=0)
    bsl = elfi.BSL(elfi_model(case, scale), n_sim, batch_size=n_sim, seed=seed)
    result = bsl.sample(
        10 if small else iterations,
        sigma_proposals=step**2 / len(mean) * covariance,
        params0=mean,
        param_names=list(case.bounds),
        bar=False,
    )
    return Draws.of_chains(np.column_stack([result.samples[name] for name in case.bounds])[None])


ROWS = [
    Row("ELFI BSL", RICKER, partial(elfi_bsl, n_sim=350)),
    Row("SyntheticMetropolis", RICKER, synthetic_metropolis, (("ELFI", 4),)),
    Row("ELFI BSL", MA2_SERIES, partial(elfi_bsl, n_sim=1200)),
    Row("SyntheticMetropolis", MA2_SERIES, synthetic_metropolis, (("ELFI", 4),)),
]

if __name__ == "__main__":
    run_from_command_line(__doc__, ROWS)
