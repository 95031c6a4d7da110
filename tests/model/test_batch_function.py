"""Priors evaluated by NumPy must agree with PyMC's own logp, and compile nothing."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_moments as pmm
from pymc_moments.model import batch_function, graph
from pymc_moments.model.batch_function import BatchFunction
from pymc_moments.model.problem import Problem
from tests import toys

DESIGN = np.random.default_rng(0).normal(size=(6, 3))
ORDERED = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 0, 1]}
PRIORS = {
    "bounded": lambda: [pm.Uniform("a", 0, 2), pm.Beta("b", 2, 3), pm.Kumaraswamy("c", 2, 3)],
    "positive": lambda: [pm.Gamma("a", 2, 2), pm.HalfCauchy("b", 1), pm.Weibull("c", 2, 1)],
    "truncated": lambda: [
        pm.TruncatedNormal("a", pm.Normal("mu"), lower=0, upper=3),
        pm.Truncated("b", pm.Gamma.dist(2, 1), upper=3),
    ],
    "simplex": lambda: [pm.Dirichlet("a", [1, 2, 3])],
    "hierarchy": lambda: [
        pm.StudentT("a", 4, mu=pm.Normal("m"), sigma=pm.HalfNormal("s"), shape=3)
    ],
    "ordered": lambda: [pm.Normal("a", shape=3, **ORDERED)],
    "counts": lambda: [pm.Binomial("k", pm.Poisson("n", 4), pm.Beta("p", 1, 1))],
    "label": lambda: [pm.Normal("a", shape=3)[pm.Categorical("k", [0.2, 0.3, 0.5])]],
    "labels": lambda: [pm.Categorical("k", pm.Dirichlet("w", [1, 2, 3]), shape=4)],
    "cells": lambda: [
        (table := pm.Normal("a", shape=(3, 2)))[k := pm.DiscreteUniform("k", 0, 2, shape=(2, 4))],
        table[k, pm.Bernoulli("j", 0.5, shape=4)],
    ],
    "regression": lambda: [pm.Data("x", DESIGN) @ pm.MvNormal("b", 0, np.eye(3) + 1)],
    "product": lambda: [pm.Normal("a", shape=(2, 3)) @ pm.Normal("b", shape=(3, 2))],
    "walk": lambda: [pm.GaussianRandomWalk("a", init_dist=pm.Normal.dist(), steps=3)],
    "mixture": lambda: [pm.NormalMixture("a", [0.3, 0.7], [-1, 1], 1)],
}


@pytest.mark.parametrize("name", PRIORS)
def test_densities_and_arguments_agree_with_pymc(name, monkeypatch):
    with pm.Model() as model:
        params = PRIORS[name]()
        pmm.ABC("y", lambda rng, *params: rng.normal(), *params, observed=0.0)
    if name != "walk":  # older versions of PyTensor batch its steps with a loop
        monkeypatch.setattr(BatchFunction, "_compiled", None)
    problem = Problem(model)
    points = problem.prior.draw(20, np.random.default_rng(1))
    points = points[np.isfinite(points).all(axis=1)]
    density, (arguments,) = problem.log_density(points), problem.parameters(points)

    assert problem.log_density(points[:0]).shape == (0,)
    assert problem.parameters(points[:0])[0][0].shape == (0, *arguments[0].shape[1:])

    outputs = [model.logp(model.free_RVs), *model.replace_rvs_by_values(params)]
    with graph.without_c():
        reference = pytensor.function(model.value_vars, outputs, mode="FAST_COMPILE")
        expected = [reference(**problem.space.unflatten(point)) for point in points]
    assert len(expected) > 0
    for found, wanted in zip([density, *arguments], zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9)
        assert found.dtype == wanted[0].dtype


@pytest.mark.parametrize("operation", [pt.sigmoid, pt.softplus, pt.log1mexp, pt.reciprocal])
def test_our_own_formulas_keep_their_precision_in_the_tails(operation):
    x = pt.dvector()
    values = np.concatenate([sign * np.geomspace(1e-12, 700, 50) for sign in (-1, 1)])
    values = values[values < 0] if operation is pt.log1mexp else values
    expected = graph.evaluate([operation(x)], {x: values})
    np.testing.assert_allclose(BatchFunction([x], [operation(x)])(values), expected, rtol=1e-12)


def test_small_integers_are_computed_in_the_type_that_the_graph_states():
    k = pt.bvector()
    (found,) = BatchFunction([k], [pt.log(k)])(np.array([3, 100], np.int8))
    np.testing.assert_allclose(found, np.log([3, 100]), rtol=1e-6)


def test_what_numpy_would_refuse():
    k = pt.lvector()
    outputs = [pt.switch(k > 0, 2**k, 1), pt.sigmoid(k > 0)]
    found = [BatchFunction([k], [output])(np.array([-1, 3]))[0] for output in outputs]
    np.testing.assert_allclose(found, [[1, 8], [0.5, 1 / (1 + np.exp(-1))]], rtol=1e-3)


def test_a_lazy_branch_is_left_to_the_compiler():
    x, flag = pt.dvector(), pytensor.shared(1)
    assert BatchFunction([x], [pytensor.ifelse(flag > 0, x, -x)])(np.ones(1))[0].tolist() == [1]


def test_shared_data_stay_live_in_a_copy_and_after_compiling(monkeypatch):
    monkeypatch.setattr(batch_function, "STEPS_TO_COMPILE", 8)
    x, shift = pt.dvector(), pytensor.shared(0.0)
    function, shift = cloudpickle.loads(cloudpickle.dumps((BatchFunction([x], [x + shift]), shift)))
    for value in range(6):
        shift.set_value(value)
        assert function(np.ones(2))[0].tolist() == [1 + value] * 2
    assert "_compiled" in vars(function)


def test_chains_that_compile_midway_are_the_same_on_any_number_of_cores(monkeypatch):
    monkeypatch.setattr(batch_function, "STEPS_TO_COMPILE", 300)
    with pm.Model() as model:
        pmm.ABC("y", toys.noisy(0.3), pm.Beta("p", 2, 2), observed=0.5, epsilon=0.1)
    one, two = (toys.sample(model, 100, cores=cores) for cores in (1, 2))
    np.testing.assert_array_equal(*(fit.sample_stats["abc_distance"] for fit in (one, two)))
