"""Summaries learned by regressing parameters on candidate statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_moments.common import RandomSeed, check_choice, check_fits, warn
from pymc_moments.numerics.network import BATCH_SIZE, Network, squared_error, train
from pymc_moments.numerics.regression import fit_linear
from pymc_moments.numerics.scaling import Scaling, standardised
from pymc_moments.population.table import ReferenceTable
from pymc_moments.selection.derived import Derived
from pymc_moments.selection.information import unexplained_by
from pymc_moments.selection.training import Training, training_set

METHODS = ("network", "linear")
MOST_STATISTICS = 2000
HIDDEN = (96, 48)
MOST_PASSES = 60
HELD_OUT_SHARE = 0.15
# A parameter's square earns a statistic if it is predicted this much better than by the mean alone.
LEAST_EXTRA_SHARE = 0.15


@dataclass(frozen=True)
class Regression:
    """A linear map of scaled statistics, with or without a network for what it leaves."""

    scaling: Scaling
    intercept: np.ndarray
    slopes: np.ndarray
    network: Network | None = None
    gains: Any = 1.0
    outputs: Any = slice(None)

    def __call__(self, statistics: np.ndarray) -> np.ndarray:
        """Map (batch, candidates) to (batch, outputs). A failed simulation stays failed."""
        finite = np.isfinite(statistics).all(axis=1, keepdims=True)
        inputs = self.scaling(np.where(finite, statistics, 0.0))
        values = self.intercept + inputs @ self.slopes
        if self.network is not None:
            values += self.gains * self.network(inputs.astype(np.float32))
        return np.where(finite, values[:, self.outputs], np.nan)


class LearnedSummary(Derived):
    """A summary with about one statistic for each parameter.

    Attributes
    ----------
    explained : pandas.Series
        For each statistic, the share of its target's variance that it explains in held-out rows.
    """

    def __init__(self, training: Training, regression: Regression, explained: pd.Series) -> None:
        super().__init__(training.summary, training.layout, regression, list(explained.index))
        self.explained = explained


def learn_summary(
    table: ReferenceTable | None = None,
    *,
    method: str = "network",
    var_names: Sequence[str] | str | None = None,
    n_simulations: int = 50_000,
    near: Any = None,
    executor: Any = None,
    model: pm.Model | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> LearnedSummary:
    """Compress candidate statistics, or raw data, into estimates of the parameters.

    Each new statistic estimates a standardised parameter's posterior mean (Fearnhead and Prangle,
    2012). Where that mean misses much, as with two mirrored modes, another estimates its square.

    Parameters
    ----------
    table, var_names, n_simulations, near, executor, model, random_seed, progressbar
        As for `select_statistics`, but with up to 2,000 candidates.
    method : {"network", "linear"}
        Ridge regression, with or without a small network for what it leaves unexplained.

    Returns
    -------
    Summary
        Pass it as ``summary=``. It pickles if the candidates' summary does. Its ``explained`` holds
        each statistic's held-out R².

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import pymc_moments as pmm
    >>> def simulate(rng, mu):
    ...     return rng.normal(mu, 1, 25)
    >>> with pm.Model():
    ...     y = pmm.ABC("y", simulate, pm.Normal("mu", 0, 3), observed=np.ones(25))
    ...     summary = pmm.learn_summary(method="linear", n_simulations=2000, progressbar=False)
    >>> summary.explained.round(1).to_dict()
    {'learned.mu': 1.0}
    """
    check_choice("method", method, METHODS)
    rng = np.random.default_rng(random_seed)
    training = training_set(
        table, model, var_names, n_simulations, near, rng, _check_size, executor, progressbar
    )
    statistics, parameters = training.statistics.to_numpy(), training.parameters.to_numpy()
    means = standardised(Scaling.of(parameters)(parameters))
    squares = standardised(means**2)
    held_out = rng.permutation(len(means)) < max(HELD_OUT_SHARE * len(means), 150)
    regression = _fit(statistics, np.c_[means, squares], held_out, method == "network", rng)

    names = list(training.parameters)
    labels = [f"learned.{name}{power}" for power in ("", "^2") for name in names]
    explained, useful = _judge(np.c_[means, squares][held_out], regression(statistics[held_out]))
    remedy = "Try other statistics or more simulations"
    remedy += ", or method='network'." if method == "linear" else "."
    if not useful.any():
        raise ValueError(f"The regression learned nothing about {names}. {remedy}")
    if missed := training.parameters.columns[~useful.reshape(2, -1).any(axis=0)].tolist():
        warn(f"The regression learned nothing about {missed}, which get no statistic. {remedy}")
    regression = replace(regression, outputs=np.flatnonzero(useful))
    return LearnedSummary(training, regression, pd.Series(explained, labels)[useful])


def _check_size(n_rows: int, n_statistics: int) -> None:
    if n_statistics > MOST_STATISTICS:
        raise ValueError(
            f"A summary is learned from at most {MOST_STATISTICS:,} statistics, got "
            f"{n_statistics:,}. Give the likelihood a shorter summary to start from."
        )
    check_fits(5 * n_rows * n_statistics, "Learning", "Use fewer simulations.")


def _fit(
    statistics: np.ndarray,
    targets: np.ndarray,
    held_out: np.ndarray,
    with_network: bool,
    rng: np.random.Generator,
) -> Regression:
    scaling, n_rows = Scaling.of(statistics[:20_000]), int((~held_out).sum())
    inputs = scaling(statistics)
    line = fit_linear(inputs[~held_out], targets[~held_out], np.full(n_rows, 1 / n_rows))
    if not with_network:
        return Regression(scaling, line.intercept, line.slopes)
    residuals = targets - line.intercept - inputs @ line.slopes
    # Each mean's residual counts alike, however much the line explained. Squares count for less.
    gains = np.maximum(residuals.std(axis=0), 1e-6) * np.repeat([1, 2], targets.shape[1] // 2)
    start = Network.initial((inputs.shape[1], *HIDDEN, targets.shape[1]), rng)
    steps = int(np.clip(MOST_PASSES * n_rows / BATCH_SIZE, 2000, 40_000))
    loss = squared_error(residuals / gains)
    network, _ = train(start, inputs, loss, held_out, rng, max_steps=steps)
    return Regression(scaling, line.intercept, line.slopes, network, gains)


def _judge(targets: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's R², and whether it is worth a statistic. Means come before squares."""
    errors, p = (targets - predicted) ** 2, targets.shape[1] // 2
    rivals = targets - targets.mean(axis=0)
    explained = 1 - errors.mean(axis=0) / np.maximum(rivals.var(axis=0), 1e-12)
    for index in range(p):
        rivals[:, p + index] = unexplained_by(predicted[:, index], targets[:, p + index])
    gain = rivals**2 - errors
    least = np.repeat([0.0, LEAST_EXTRA_SHARE], p) * (rivals**2).mean(axis=0)
    useful = gain.mean(axis=0) > np.maximum(least, 3 * gain.std(axis=0) / np.sqrt(len(gain)))
    return explained, useful
