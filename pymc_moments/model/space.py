"""A model's free variables as one flat vector of real numbers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import SimplexTransform
from pymc.util import get_untransformed_name, is_transformed_name
from pytensor.graph import Variable

from pymc_moments.simulation.layout import element_names


class Space:
    """The layout of value variables in a vector.

    Continuous variables are on PyMC's unconstrained scale. An integer is the nearest whole number
    to its coordinate, so that one continuous proposal serves every kind of variable.

    Attributes
    ----------
    variables : list of Variable
        PyMC's value variables.
    discrete : ndarray of bool
        Which coordinates stand for integers.
    """

    def __init__(self, variables: Sequence[Variable], point: Mapping[str, np.ndarray]) -> None:
        self.variables = list(variables)
        self.shapes = [np.shape(point[var.name]) for var in variables]
        sizes = [prod(shape) for shape in self.shapes]
        self.slices = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self.size = sum(sizes)
        self._whole = [not var.dtype.startswith("float") for var in variables]
        self.discrete = np.repeat(np.array(self._whole, dtype=bool), sizes)

    @property
    def names(self) -> list[str]:
        """A label for each coordinate."""
        stems = (var.name for var in self.variables)
        stems = (get_untransformed_name(s) if is_transformed_name(s) else s for s in stems)
        return [
            name for pair in zip(stems, self.shapes, strict=True) for name in element_names(*pair)
        ]

    def flatten(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        """Copy the values of a PyMC point into a vector."""
        vector = np.empty(self.size)
        for var, part in zip(self.variables, self.slices, strict=True):
            vector[part] = np.ravel(point[var.name])
        return vector

    def unflatten(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """Split vectors, with any leading axes, into the values of a PyMC point."""
        values = vectors
        if any(self._whole):
            values = np.where(self.discrete, np.floor(vectors + 0.5), vectors)
        return {
            var.name: values[..., part].reshape(vectors.shape[:-1] + shape).astype(var.dtype)
            for var, part, shape in zip(self.variables, self.slices, self.shapes, strict=True)
        }

    def join(self, parts: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Join batches of `forward` values into rows, spreading integers over their intervals."""
        rows = np.empty((len(parts[0]), self.size))
        for part, columns in zip(parts, self.slices, strict=True):
            rows[:, columns] = part.reshape(len(rows), columns.stop - columns.start)
        rows[:, self.discrete] += rng.uniform(-0.5, 0.5, (len(rows), self.discrete.sum()))
        return rows

    def forward(self, model: pm.Model) -> list[Variable]:
        """Return each variable's coordinates as a function of the model's random variables."""
        parts = []
        for rv in (model.values_to_rvs[var] for var in self.variables):
            transform = model.rvs_to_transforms[rv]
            value = rv
            if isinstance(transform, SimplexTransform):  # a sparse Dirichlet draws exact zeros
                value = pt.switch(pt.eq(rv, 0), np.finfo(rv.dtype).eps ** 2, rv)
            parts.append(transform.forward(value, *rv.owner.inputs) if transform else rv)
        return parts

    def symbolic(self, vectors: Variable) -> dict[Variable, Variable]:
        """Do what `unflatten` does, in a graph."""
        values = {}
        lead = tuple(vectors.shape)[:-1]
        for var, part, shape in zip(self.variables, self.slices, self.shapes, strict=True):
            value = vectors[..., part].reshape(lead + shape) if shape else vectors[..., part.start]
            values[var] = (
                value if var.dtype.startswith("float") else pt.floor(value + 0.5)
            ).astype(var.dtype)
        return values
