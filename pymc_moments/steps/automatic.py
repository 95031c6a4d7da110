"""The entry in PyMC's list of step methods, which makes plain ``pm.sample()`` right.

It is light enough to load with the package, while the samplers load on first use.
"""

from typing import Any

from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence
from pytensor.graph import Variable


class AutomaticStep(BlockedStep):
    """Claims every variable that feeds a simulator, and builds a `SimulatorMetropolis` for them."""

    name = "simulator_metropolis"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Build the real step method."""
        from pymc_moments.steps.methods import SimulatorMetropolis

        return SimulatorMetropolis(*args, **kwargs)

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        """Read the mark of `graph.mark_parents`, since the model itself is not at hand."""
        feeds_simulator = getattr(var.tag, "feeds_simulator", False)
        return Competence.IDEAL if feeds_simulator else Competence.INCOMPATIBLE


def register() -> None:
    """Go first, because ties go to the earliest entry.

    There is one class only: PyMC builds an instance of each, and two would hold conflicting
    likelihood estimates.
    """
    STEP_METHODS.insert(0, AutomaticStep)
