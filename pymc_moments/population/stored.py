"""Reading a store's simulations as weighted rows, whatever sampler ran them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import warn
from pymc_moments.model.problem import Problem
from pymc_moments.model.recording import Origin, describe_priors, with_prefix
from pymc_moments.simulation.store import Arrays, DamagedFile, Request, Store, StorePath


class Batch(NamedTuple):
    """The usable rows of one stored request."""

    points: np.ndarray
    variables: Arrays
    statistics: np.ndarray
    origin: Origin


def read_table(path: StorePath, model: pm.Model | None) -> dict[str, Any]:
    """Return the arguments of a `ReferenceTable` for a store."""
    store = Store(path)
    likelihoods = store.header()["model"]["observed statistics"]
    if len(likelihoods) != 1:
        raise ValueError(
            f"A table needs one simulator likelihood, but the store {store.path} has "
            f"{list(likelihoods)}. Read its files with numpy.load."
        )
    if model is not None:
        store.check_model(describe_priors(Problem(model)))
    (observed,) = likelihoods.values()
    batches = _read_batches(store)
    statistics = np.concatenate([batch.statistics for batch in batches])
    return {
        "parameters": {
            name: np.concatenate([batch.variables[name] for batch in batches])
            for name in batches[0].variables
        },
        "statistics": pd.DataFrame(statistics, columns=list(observed)),
        "observed": [float(value) for value in observed.values()],
        "log_weight": _log_weights(batches),
        "model": model,
    }


def _read_batches(store: Store) -> list[Batch]:
    batches, n_unweighted = [], 0
    damage: list[DamagedFile] = []
    for number in store.numbers():
        try:
            arrays = store.read_request(number)
        except DamagedFile as error:
            damage.append(error)
            continue
        request = Request(store, number, arrays)
        request.load(damage.append)
        rows, repeats, _ = arrays["shape"]
        # Repeats at one point are not independent rows, so only the first is taken.
        done, statistics = request.done[::repeats], request.statistics[::repeats]
        # Beyond the first gap, quick simulations are too common, which would bias the posterior.
        count = rows if done.all() else int(done.argmin())
        if (origin := Origin.from_arrays(arrays)) is None:
            n_unweighted += int(request.done.sum())
        elif count:
            variables = {name: v[:count] for name, v in with_prefix(arrays, "variable.").items()}
            points = arrays["points"][:count]
            batches.append(Batch(points, variables, statistics[:count], origin.part(0, count)))
    if not batches:
        cause = f" {damage[0]}" if damage else ""
        raise ValueError(f"The store {store.path} holds no simulation for a table.{cause}")
    if damage:
        warn(f"The table leaves out {len(damage)} damaged file(s). {damage[0]}")
    if n_unweighted:
        warn(
            f"The table leaves out {n_unweighted:,} simulations that followed an emulator's "
            "posterior. Their density is unknown, so they would bias the result."
        )
    return batches


def _log_weights(batches: list[Batch]) -> np.ndarray:
    """Return log(prior / proposal), where the proposal is the mixture of all batches' own."""
    origins = [batch.origin for batch in batches]
    log_prior = np.concatenate([origin.log_prior for origin in origins])
    points = np.concatenate([batch.points for batch in batches])
    # A run draws from the prior throughout, or never.
    log_supply = np.full(len(points), -np.inf)
    for origin in origins:
        log_density = 0.0 if origin.proposal is None else origin.proposal.log_density(points)
        log_supply = np.logaddexp(log_supply, np.log(origin.n_drawn) + log_density)
    return log_prior - log_supply + np.log(len(points))
