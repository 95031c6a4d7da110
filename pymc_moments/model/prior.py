"""Drawing many values from a model's prior at once."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size, rv_size_is_none
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.graph import Variable, ancestors, graph_replace, vectorize_graph
from pytensor.tensor.random.op import RandomVariable

from pymc_moments.model.edges import Edges
from pymc_moments.model.graph import UNCOMPILED, without_c
from pymc_moments.model.space import Space


class PriorSampler:
    """Forward draws of the variables in a space, as one row of coordinates a draw.

    Forward draws know nothing of potentials or of ordinary likelihoods. Those that break a
    transform's constraint, such as an ordering, have NaN coordinates.
    """

    def __init__(self, model: pm.Model, space: Space) -> None:
        self._space, self._edges = space, Edges(model, space)
        parts = space.forward(model)
        size = pt.lscalar("size")
        batches = _batched_variables(model, parts, size)
        self._loops = batches is None
        if batches is None:
            data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
            output = graph_replace(parts, data, strict=False)
            self._function = compile_random([], output, random_seed=0)
        else:
            output = vectorize_graph(parts, batches)
            with without_c():
                self._function = compile_random(
                    [size], output, random_seed=0, mode=UNCOMPILED, accept_inplace=True
                )
        self._rngs = find_rng_nodes(output)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return a (size, coordinates) array. Raises NotImplementedError for a flat prior."""
        reseed_rngs(self._rngs, int(rng.integers(2**62)))
        with np.errstate(all="ignore"), without_c():
            if self._loops:
                draws = [self._function() for _ in range(size)]
                parts = [np.array(part) for part in zip(*draws, strict=True)]
            else:
                parts = self._function(size)
        return self._edges.restore(self._space.join(parts, rng), rng)


def _batched_variables(
    model: pm.Model, parts: list[Variable], size: Variable
) -> dict[Variable, Variable] | None:
    """Give every variable behind `parts` a batch axis, or return None where that is not safe."""
    needed = set(ancestors(parts))
    if needed.intersection(model.observed_RVs):
        return None
    batches: dict[Variable, Variable] = {}
    for rv in (rv for rv in model.free_RVs if rv in needed):
        op, parents = rv.owner.op, set(ancestors(rv.owner.inputs)).intersection(model.free_RVs)
        if not parents:
            try:
                batches[rv] = change_dist_size(rv, (size,), expand=True)
            except NotImplementedError:
                return None
        elif isinstance(op, RandomVariable) and parents <= batches.keys():
            _, old_size, *params = rv.owner.inputs
            params = vectorize_graph(params, {parent: batches[parent] for parent in parents})
            if any(var.owner for var in set(ancestors([old_size])) & parents):
                return None
            new_size = None if rv_size_is_none(old_size) else (size, *old_size)
            batches[rv] = op.make_node(pt.random.shared_rng(seed=None), new_size, *params).outputs[
                1
            ]
            if batches[rv].ndim != rv.ndim + 1:
                return None
        else:
            return None
    return batches
