"""A model's parameters as coordinates in a box, in which a bound is a finite distance away."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered
from pymc.logprob.transforms import (
    IntervalTransform,
    LogOddsTransform,
    LogTransform,
    SimplexTransform,
)
from pytensor.graph import Variable, vectorize_graph
from scipy import special

from pymc_moments.model import graph
from pymc_moments.model.problem import Problem


class Chart:
    """Some of a problem's coordinates, with PyMC's transforms undone.

    On the unconstrained scale an optimum on a bound is infinitely far away, and the slopes vanish
    on the way there. Here a positive value or a gap between ordered values is itself, a value in
    an interval is its share of the interval, and a simplex is broken off a stick. Other transforms
    keep PyMC's scale.

    Attributes
    ----------
    coordinates : ndarray
        The positions in the problem's space that the chart covers.
    lower, upper : ndarray
        The box.
    """

    def __init__(self, problem: Problem, variables: Sequence[Variable]) -> None:
        self.problem = problem
        model, space = problem.model, problem.space
        positive, unit, used = np.zeros((3, space.size), bool)
        simplexes = []
        for var, part, shape in zip(space.variables, space.slices, space.shapes, strict=True):
            if var not in variables:
                continue
            used[part], rv = True, model.values_to_rvs[var]
            transform = model.rvs_to_transforms[rv]
            if isinstance(transform, LogTransform):
                positive[part] = True
            elif isinstance(transform, LogOddsTransform):
                unit[part] = True
            elif isinstance(transform, IntervalTransform):
                n_ends = np.broadcast_to(self._count_ends(transform, rv), shape).ravel()
                positive[part], unit[part] = n_ends == 1, n_ends == 2
            elif isinstance(transform, Ordered):
                is_gap = (np.arange(shape[-1]) > 0) | transform.positive
                positive[part] = np.broadcast_to(is_gap, shape).ravel()
            elif isinstance(transform, SimplexTransform):
                simplexes += list((np.cumsum(used)[part] - 1).reshape(-1, shape[-1]))
        self.coordinates = np.flatnonzero(used)
        self._positive, self._unit, self._simplexes = positive[used], unit[used], simplexes
        self.lower = np.where(self._positive | self._unit, 0.0, -np.inf)
        self.upper = np.where(self._unit, 1.0, np.inf)
        for simplex in simplexes:
            self.lower[simplex], self.upper[simplex] = 0, 1

    def _count_ends(self, transform: Any, rv: Variable) -> np.ndarray:
        model = self.problem.model
        ends = [pt.as_tensor(end) for end in transform.get_a_and_b(rv.owner.inputs)[:2]]
        start = {var: self.problem.initial_point[var.name] for var in model.value_vars}
        low, high = graph.evaluate(model.replace_rvs_by_values(ends), start)
        return np.isfinite(low).astype(int) + np.isfinite(high)

    def from_space(self, rows: np.ndarray) -> np.ndarray:
        """Return the chart's coordinates of rows in the problem's space."""
        points = rows[:, self.coordinates].copy()
        with np.errstate(all="ignore"):
            points[:, self._positive] = np.exp(points[:, self._positive])
            points[:, self._unit] = special.expit(points[:, self._unit])
            for simplex in self._simplexes:
                logs = points[:, simplex]
                shares = special.softmax(np.column_stack([logs, -logs.sum(axis=1)]), axis=1)
                points[:, simplex] = (shares / shares[:, ::-1].cumsum(axis=1)[:, ::-1])[:, :-1]
        return points

    def to_space(self, points: np.ndarray, background: np.ndarray) -> np.ndarray:
        """Return rows in the problem's space, whose other coordinates come from `background`."""
        free = points.copy()
        free[:, self._positive] = np.log(free[:, self._positive])
        free[:, self._unit] = special.logit(free[:, self._unit])
        for simplex in self._simplexes:
            logs = np.pad(np.log(points[:, simplex]), [(0, 0), (0, 1)])
            logs[:, 1:] += np.log1p(-points[:, simplex]).cumsum(axis=1)
            free[:, simplex] = (logs - logs.mean(axis=1, keepdims=True))[:, :-1]
        rows = np.broadcast_to(background, (len(points), background.shape[-1])).copy()
        rows[:, self.coordinates] = free
        return rows

    def values(self, rows: np.ndarray) -> Mapping[str, np.ndarray]:
        """Return every free variable on its natural scale, for rows in the problem's space."""
        names = [rv.name for rv in self.problem.model.free_RVs]
        return dict(zip(names, self._values(rows), strict=True))

    @cached_property
    def _values(self) -> Any:
        model, rows = self.problem.model, pt.dmatrix("points")
        values = model.replace_rvs_by_values(model.free_RVs)
        outputs = vectorize_graph(values, self.problem.space.symbolic(rows))
        return pytensor.function([rows], outputs, mode=graph.UNCOMPILED)
