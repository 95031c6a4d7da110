"""The method of learned moments: `fit_generator`."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.common import RandomSeed, check_choice, check_count, check_positive, warn
from pymc_moments.generative.learned import custom, networks
from pymc_moments.generative.learned.coding import Limits, Squash, encode
from pymc_moments.generative.learned.fitted import FittedGenerator, Generator
from pymc_moments.generative.learned.moments import Network
from pymc_moments.generative.learned.params import Params, are_few, as_floats, count_parameters
from pymc_moments.generative.learned.rows import read_rows
from pymc_moments.generative.learned.training import (
    GENERATOR_BATCH,
    Draw,
    Settings,
    steps_to_average_over,
    train,
)
from pymc_moments.generative.tracing import fresh

# The default steps and learning rate.
FOR_MANY_PARAMETERS = 5000, 4e-3
FOR_FEW_PARAMETERS = 1000, 3e-2


def fit_generator(
    data: Any,
    *,
    moments: str = "learned",
    generator: Generator | None = None,
    start: Params | None = None,
    noise_dim: int | None = None,
    network: Network | None = None,
    network_start: Params | None = None,
    n_steps: int | None = None,
    learning_rate: float | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
) -> FittedGenerator:
    """Fit a generator by the method of learned moments (Ravuri and others, 2018).

    The moments of an observation x are Φ(x) = [∇f(x), x, the hidden activations of f], where f is
    a scalar network and the gradient is with respect to its parameters. The generator g minimises
    a weighted ‖mean Φ(data) − mean Φ(g(noise))‖². Now and then f is retrained to tell the data
    from generated rows, so that its moments come to describe where they still differ.

    Parameters
    ----------
    data : array_like, Series or DataFrame
        Independent observations along axis 0: numbers, a table in any units, or small images.
    moments : {"learned", "random"}
        ``"random"`` leaves the moment network untrained.
    generator : callable, optional
        Your own network or differentiable simulator, in JAX. ``generator(params, noise)`` maps
        (rows, noise_dim) standard normal draws to as many observations, in the data's units. The
        default is a small perceptron that keeps to each column's range and grid.
    start : dict or other nest of arrays
        The starting parameters of `generator`.
    noise_dim : int, optional
        The number of normal draws for each observation. The default is the size of an observation
        for your own generator, and 8 to 16 otherwise.
    network : callable, optional
        Your own moment network, in JAX, with smooth activations. ``network(params, x)`` maps a
        batch of standardised observations to a score for each, or to a tuple of the scores and
        any hidden activations. It must treat each row apart from the others.
    network_start : nest of arrays
        The starting parameters of `network`.
    n_steps : int, optional
        Generator steps, rounded up to a multiple of 20. The default is 5,000. With at most 30
        parameters it is 1,000, or about one for every 25 observations if that is more.
    learning_rate : float, optional
        The generator's peak rate in Adam. The default is 0.004. With at most 30 parameters it is
        0.03, and measured by how far a step moves the standardised output.
    random_seed : int, Generator or SeedSequence, optional
        Seed of the starting weights, the noise and the order of the rows.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    FittedGenerator
        It has ``sample(n, random_seed=)``, ``params``, ``history`` and ``save(path)``.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc_moments as pmm
    >>> data = np.random.default_rng(0).normal(5, 1, size=1000)
    >>> fit = pmm.fit_generator(
    ...     data,
    ...     generator=lambda params, noise: params["mu"] + noise[:, 0],
    ...     start={"mu": 3.0},
    ...     n_steps=400,
    ...     random_seed=1,
    ...     progressbar=False,
    ... )
    >>> round(fit.params["mu"])
    5
    """
    check_choice("moments", moments, ["learned", "random"])
    custom.check_pair("generator", generator, "start", start)
    custom.check_pair("network", network, "network_start", network_start)
    rows, form = read_rows(data)
    settings = _settings(rows, start, moments, noise_dim, n_steps, learning_rate)
    rng = np.random.default_rng(random_seed)

    draw: Draw
    context: Limits | Squash
    if generator is None:
        coding, coded = encode(rows)
        draw, context = networks.DefaultDraw(form.shape), coding.limits
        params = networks.start_perceptron(rng, settings.noise_dim, rows[0].size)
    else:
        draw, context = custom.CustomDraw(fresh(generator), form.shape), Squash.of(rows)
        coded, params = context.apply(rows), custom.read_params("start", start)
        noise = rng.standard_normal((GENERATOR_BATCH, settings.noise_dim))
        custom.check_generator(draw, *as_floats((params, noise, context)))
    coded = coded.reshape(rows.shape)
    network, network_params, n_moments = _moment_network(
        network, network_start, coded, count_parameters(params), rng
    )

    params, history = train(
        coded, draw, context, params, network, network_params, settings, rng, progressbar
    )
    if are_few(params):
        _warn_of_misfit(history, len(rows))
    source = coding if generator is None else generator
    return FittedGenerator(params, history, n_moments, settings.noise_dim, form, source)


def _settings(
    rows: np.ndarray,
    start: Params | None,
    moments: str,
    noise_dim: int | None,
    n_steps: int | None,
    learning_rate: float | None,
) -> Settings:
    """Fill in the defaults that suit the generator, and check the rest."""
    has_few = start is not None and are_few(start)
    usual_steps, usual_rate = FOR_FEW_PARAMETERS if has_few else FOR_MANY_PARAMETERS
    if has_few:  # or the estimate would stop improving as the data grow
        usual_steps = max(usual_steps, steps_to_average_over(len(rows)))
    usual_noise = networks.default_noise_dim(rows[0].size) if start is None else rows[0].size
    rate = usual_rate if learning_rate is None else learning_rate
    return Settings(
        is_learned=moments == "learned",
        n_steps=check_count("n_steps", usual_steps if n_steps is None else n_steps),
        noise_dim=check_count("noise_dim", usual_noise if noise_dim is None else noise_dim),
        learning_rate=check_positive("learning_rate", rate),
    )


def _moment_network(
    network: Network | None,
    start: Params | None,
    coded: np.ndarray,
    n_parameters: int,
    rng: np.random.Generator,
) -> tuple[Network, Params, int]:
    """Return the user's network or the default, with its parameters and its number of moments."""
    if network is None:
        network, params = networks.waves, as_floats(networks.start_waves(rng, coded, n_parameters))
    else:
        network, params = fresh(network), custom.read_params("network_start", start)
    n_moments = custom.count_moments(network, params, as_floats(coded[:7]))
    if n_moments < n_parameters:
        warn(
            f"The network gives {n_moments} moments, too few to identify the generator's "
            f"{n_parameters} parameters. Use a larger network or a smaller generator."
        )
    return network, params, n_moments


def _warn_of_misfit(history: pd.DataFrame, n_rows: int) -> None:
    # Sampling error alone leaves a loss near 1 / n_rows.
    loss = history["loss"].iloc[len(history) // 2 :].mean()
    if loss > 0.005 + 10 / n_rows:
        warn(
            f"The fitted generator misses the data's moments by {loss**0.5:.2g} standard "
            f"deviations, where sampling error explains about {n_rows**-0.5:.2g}. Start nearer the "
            "data or raise n_steps. If the gap stays, the generator cannot produce such data."
        )
