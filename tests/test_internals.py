"""What we assume of PyMC's private parts. A failure here points at pymc_moments/internals.py."""

import pickle
import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import simulator
from pymc.step_methods.compound import BlockedStep
from pytensor.graph import Apply, Op

from pymc_moments import internals


@pytest.mark.parametrize(
    "hook", ["_progressbar_config", "_make_progressbar_update_functions", "_state_class"]
)
def test_step_methods_still_have_the_hooks_that_we_override(hook):
    assert hasattr(BlockedStep, hook)


def test_variables_still_print_by_print_name():
    assert pm.Normal.dist().owner.op._print_name[0] == "Normal"


def test_a_wrapped_exception_unpickles_as_itself():
    error = pickle.loads(pickle.dumps(internals.with_traceback(KeyError("lost"))))
    assert isinstance(error, KeyError)


def test_simulator_still_holds_its_log_kernel():
    rv = pm.Simulator.dist(lambda rng, size: 0.0, distance="laplace")
    assert internals.log_kernel_of(type(rv.owner.op)) is simulator.laplace


def test_python_operations_run_under_numba_and_are_never_cached():
    class Shift(Op):
        __props__ = ()

        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0] + self.by

    internals.run_in_python(Shift)
    x = pt.dvector()
    for by in (1, 2):
        op = Shift()
        op.by = by
        assert pytensor.function([x], op(x), mode="NUMBA")(np.zeros(1)) == by


def test_no_other_module_imports_a_private_name():
    private = re.compile(r"from (pymc|pytensor)\b\S* import [^\n]*\b_\w")
    package = Path(internals.__file__).parent
    found = [path.name for path in package.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert found == ["internals.py"]
