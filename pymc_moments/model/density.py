"""A model's exact terms as one graph, which is safe to evaluate anywhere on the real line."""

from collections.abc import Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.transforms import CircularTransform
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph import Variable, graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph

from pymc_moments.model.edges import edges_of
from pymc_moments.model.space import Space


def guarded_sum(
    model: pm.Model,
    terms: dict[Variable, Variable],
    summed: Sequence[Variable],
    space: Space,
    initial_point: Mapping[str, np.ndarray],
) -> Variable:
    """Add up the terms of `summed`. The result is minus infinity where no simulator should run."""
    # A failed check must rule out its own row only, so it becomes a switch before batching.
    to_switch = in2out(local_check_parameter_to_ninf_switch)
    sums = [term.sum() for term in terms.values()]
    sums = rewrite_graph(sums, include=(), custom_rewrite=to_switch)
    terms = dict(zip(terms, sums, strict=True))
    inside = pt.constant(np.True_, dtype="bool")
    for var in space.variables:
        rv = model.values_to_rvs[var]
        transform = model.rvs_to_transforms[rv]
        if isinstance(transform, CircularTransform):
            # Its line holds endless copies of the circle, and one is enough.
            inside &= pt.all(pt.abs(var) <= np.pi)
        elif transform:
            # Far out, a bounded value rounds onto its bound, where simulators break.
            # Adding a variable zero stops PyTensor from cancelling the round trip.
            value = rv + pytensor.shared(np.zeros((), rv.dtype))
            (back,) = model.replace_rvs_by_values([transform.forward(value, *rv.owner.inputs)])
            lower, upper = edges_of(model, var)
            inside &= pt.all((pt.abs(back) < np.inf) | (var < lower) | (var > upper))
        elif not var.dtype.startswith("float"):
            # An integer outside its support must not reach terms that index with it.
            prior, start = terms.pop(rv), initial_point[var.name]
            safe = pt.switch(prior > -np.inf, var, start).astype(var.dtype)
            rest = graph_replace(list(terms.values()), {var: safe}, strict=False)
            terms = dict(zip(terms, rest, strict=True)) | {rv: prior}
    total = pt.add(0.0, *(terms[rv] for rv in summed)).astype("float64")
    return pt.switch(inside & (total < np.inf), total, -np.inf)
