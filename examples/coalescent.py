"""Has a population grown? Genomes simulated by msprime, on a Dask cluster, with a store.

Growth leaves an excess of rare variants. With recombination, the likelihood of a sample's allele
frequencies is out of reach, but msprime (Baumdicker and others, 2022, Genetics 220) simulates them.

The data are simulated too, so that the answer can be checked. Needs ``pip install msprime`` and the
extra ``dask``. Run ``python examples/coalescent.py``. Stop it at any time and run it again: it goes
on from the simulations in ``output/coalescent_store``.
"""

from pathlib import Path

import arviz as az
import msprime
import numpy as np
import pymc as pm
from distributed import Client, LocalCluster

import pymc_moments as pmm

INDIVIDUALS = 20
BASES = 300_000
MUTATION_RATE, RECOMBINATION_RATE = 1.25e-8, 1e-8  # for each base and generation
GENERATIONS_SINCE_CHANGE = 2000
TRUTH = {"present_size": 20_000, "ancestral_size": 4000}


def genomes(rng, present_size, ancestral_size):
    """Simulate a sample from a population whose size changed once."""
    history = msprime.Demography.isolated_model([present_size])
    history.add_population_parameters_change(GENERATIONS_SINCE_CHANGE, initial_size=ancestral_size)
    # msprime has a generator of its own, so its seeds must come from ours.
    ancestry_seed, mutation_seed = rng.integers(1, 2**32, size=2)
    ancestry = msprime.sim_ancestry(
        INDIVIDUALS,
        demography=history,
        sequence_length=BASES,
        recombination_rate=RECOMBINATION_RATE,
        random_seed=ancestry_seed,
    )
    return msprime.sim_mutations(ancestry, MUTATION_RATE, random_seed=mutation_seed)


def variant_counts(trees):
    """Count variants by their frequency. This runs on the workers, so no genomes travel."""
    spectrum = trees.allele_frequency_spectrum(span_normalise=False)  # by the minor allele's copies
    classes = {"one": [1], "two": [2], "rare": slice(3, 7), "common": slice(7, None)}
    return {name: np.log1p(spectrum[copies].sum()) for name, copies in classes.items()}


def build_model(sample):
    with pm.Model() as model:
        present = pm.LogNormal("present_size", np.log(8000), 0.8)
        ancestral = pm.LogNormal("ancestral_size", np.log(5000), 0.5)
        pm.Deterministic("growth", present / ancestral)
        # A tree sequence is no array, so the model records the statistics in its place.
        pmm.ABC(
            "variants",
            genomes,
            present,
            ancestral,
            summary=variant_counts,
            observed=sample,
            record="summary",
        )
    return model


def main(output=Path("output"), n_simulations=5000, random_seed=1):
    sample = genomes(np.random.default_rng(0), **TRUTH)
    # For a real cluster, replace this with Client("tcp://scheduler:8786").
    cluster = LocalCluster(
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client, build_model(sample):
        idata = pmm.sample_abc(
            n_simulations=n_simulations,
            adjust="linear",
            executor=client,
            store=output / "coalescent_store",
            random_seed=random_seed,
        )
    print(f"{sample.num_sites} variants, simulated with {TRUTH}.")
    print(az.summary(idata, kind="stats", round_to=1).to_string())
    print(
        f"The population has grown with probability {(idata.posterior['growth'] > 1).mean():.2f}."
    )
    return idata


if __name__ == "__main__":
    main()
