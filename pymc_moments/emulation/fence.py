"""The region of a network's inputs in which its likelihood is trusted.

Maximum likelihood hardly tells a density of 1e-6 from one of 1e-60, yet under a wide prior the
first attracts every draw. Simulations do tell: where the data are likely, some land near them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_moments.numerics.distances import euclidean, robust_scale
from pymc_moments.numerics.weights import effective_size

# Simulations rated this many nats below the best tenth of the focus have no say.
DEPTH = 10.0
# What is added on each side, as a share of the width that the simulations span. Many of them
# reach far into the tails, so the last fence's share falls with their number, down to the least.
MARGIN, LEAST_MARGIN = 0.6, 0.2
# A round's fence rests on fewer, nearer simulations than the last, so that rounds close in.
ROUND_SHARE = 0.1


@dataclass(frozen=True)
class Fence:
    """The least and the greatest trusted value of each input."""

    low: Any
    high: Any

    @classmethod
    def around(
        cls,
        inputs: np.ndarray,
        ratings: np.ndarray,
        gaps: np.ndarray,
        focus: np.ndarray,
        final: bool,
    ) -> "Fence":
        """Enclose the simulations with high likelihoods and small `gaps` from the data."""
        rated = ratings >= np.nanquantile(ratings[focus], 0.9) - DEPTH
        inputs, ratings, gaps = inputs[rated], ratings[rated], gaps[rated]
        # The effective size is about how many simulations lie within the likelihood's peak.
        count = effective_size(ratings) * (1.0 if final else ROUND_SHARE)
        count = min(max(int(count), 40 + 3 * inputs.shape[1]), len(gaps))
        # Until rounds have closed in, the focus's scales are not those of the peak.
        scale = robust_scale(gaps[np.argsort(-ratings)[:count]], np.zeros(gaps.shape[1]))
        distances = euclidean(gaps / scale)
        nearest = inputs[distances <= np.sort(distances)[count - 1]]
        share = np.clip(4 / np.sqrt(count), LEAST_MARGIN, MARGIN) if final else MARGIN
        widths = np.ptp(nearest, axis=0)
        # A whole number that they all share must not shut out its neighbours.
        margins = np.where(widths > 1e-6, share * widths, 2.0)
        return cls(nearest.min(axis=0) - margins, nearest.max(axis=0) + margins)

    def penalty(self, inputs: Any, xp: Any = np) -> Any:
        """Return what each row's log-likelihood loses: nothing inside, and a square outside."""
        unit = np.minimum((self.high - self.low) / 8, 1)
        return (((inputs - xp.clip(inputs, self.low, self.high)) / unit) ** 2).sum(axis=-1)


NO_FENCE = Fence(-np.inf, np.inf)
