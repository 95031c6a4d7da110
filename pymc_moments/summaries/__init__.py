"""Ready-made statistics: batched, named, and joined with ``+`` into one labelled vector.

Examples
--------
>>> import pymc_moments as pmm
>>> summary = pmm.summaries.moments(2) + pmm.summaries.autocorrelations(1)
>>> summary.of([0, 4, 0, 4]).to_dict()
{'mean': 2.0, 'sd': 2.0, 'acf[1]': -0.75}
"""

from pymc_moments.summaries.base import Summary, combine
from pymc_moments.summaries.marginal import (
    mean,
    mean_minus_median,
    moments,
    octiles,
    quantiles,
    sorted_data,
    zeros,
)
from pymc_moments.summaries.samples import energy_distance, mmd_features, wasserstein_distance
from pymc_moments.summaries.series import (
    autocorrelations,
    autocovariances,
    autoregression,
    cross_correlations,
    ordered_differences,
    spectral_bands,
    turning_points,
)
from pymc_moments.summaries.wood import blowfly, ricker

__all__ = [
    "Summary",
    "autocorrelations",
    "autocovariances",
    "autoregression",
    "blowfly",
    "combine",
    "cross_correlations",
    "energy_distance",
    "mean",
    "mean_minus_median",
    "mmd_features",
    "moments",
    "octiles",
    "ordered_differences",
    "quantiles",
    "ricker",
    "sorted_data",
    "spectral_bands",
    "turning_points",
    "wasserstein_distance",
    "zeros",
]
