"""Where positive numbers and probabilities would round onto their bounds.

Priors such as Beta(0.01, 0.01) or Gamma(0.001, 0.001) hold much of their mass beyond these edges.
It keeps its density, but simulators get the value at the edge, because many break on a bound.
"""

import numpy as np
import pymc as pm
from pymc.logprob.transforms import LogOddsTransform, LogTransform
from pytensor.graph import Variable

from pymc_moments.model.space import Space


def edges_of(model: pm.Model, var: Variable) -> tuple[float, float]:
    """Return the edges of a value variable on its own scale; infinite where it has none."""
    transform = model.rvs_to_transforms[model.values_to_rvs[var]]
    if not isinstance(transform, LogTransform | LogOddsTransform):
        return -np.inf, np.inf
    precision = np.finfo(var.dtype)
    upper = -np.log(precision.eps) if isinstance(transform, LogOddsTransform) else np.inf
    return float(np.log(precision.tiny)), float(upper)


class Edges:
    """The edges of every coordinate of a space."""

    def __init__(self, model: pm.Model, space: Space) -> None:
        self._lower, self._upper = np.empty((2, space.size))
        for var, part in zip(space.variables, space.slices, strict=True):
            self._lower[part], self._upper[part] = edges_of(model, var)
        self._nearest = min(-self._lower.max(), self._upper.min())

    def clip(self, points: np.ndarray) -> np.ndarray:
        """Bring points back to the edges."""
        is_clear = np.abs(points).max(initial=0) < self._nearest  # far quicker than clipping
        return points if is_clear else points.clip(self._lower, self._upper)

    def restore(self, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Scatter forward draws that rounded onto a bound, so that proposals will cover them."""
        if (rounded := np.isinf(draws)).any():
            beyond = 1 + rng.standard_exponential(rounded.sum())
            draws[rounded] = self.clip(draws)[rounded] * beyond
        return draws
