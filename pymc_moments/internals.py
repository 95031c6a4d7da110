"""Everything that reaches into private parts of PyMC or PyTensor.

When a new version of either breaks the package, look here, and at tests/test_internals.py.
"""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

from pymc.distributions.distribution import _support_point
from pymc.logprob.abstract import _logprob
from pymc.sampling.parallel import ExceptionWithTraceback
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pytensor.graph import Apply, Op
from rich.progress import TextColumn
from rich.table import Column

register_logp = _logprob.register
register_support_point = _support_point.register


def with_traceback(error: BaseException) -> Any:
    """Wrap an exception so that its traceback survives pickling."""
    return ExceptionWithTraceback(error, error.__traceback__)


def run_in_python(op_type: type[Op]) -> None:
    """Let the numba backend call an operation's ``perform``, without a warning.

    This route has no disk cache, which would run an old version of an edited simulator.
    """
    from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

    @numba_funcify.register(op_type)
    def call_python(op: Op, node: Apply, **kwargs: Any) -> Callable[..., Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Numba will use object mode")
            return generate_fallback_impl(op, node, **kwargs)


def log_kernel_of(simulator: type[Op]) -> Callable[..., Any]:
    """Return what ``pm.Simulator`` calls the distance, as the user or PyMC gave it."""
    return simulator._distance


class PrintedAs:
    """Gives a random variable the name under which models print it."""

    label: ClassVar[str]

    @property
    def _print_name(self) -> tuple[str, str]:
        return self.label, rf"\operatorname{{{self.label}}}"


class StepWithProgress(BlockedStep):
    """A step method whose statistics show in PyMC's progress bar."""

    _state_class = StepMethodState

    def progress_fields(self) -> dict[str, tuple[str, str]]:
        """Return the header and the format of each statistic to show."""
        return {}

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[TextColumn], dict[str, Any]]:
        fields = self.progress_fields().values()
        columns = [
            TextColumn(f"{{task.fields[{header}]:{form}}}", table_column=Column(header, ratio=1))
            for header, form in fields
        ]
        return columns, {header: [0] * n_chains for header, _ in fields}

    def _make_progressbar_update_functions(self) -> tuple[Callable[..., dict[str, Any]]]:
        fields = self.progress_fields()
        return (lambda stats: {header: stats[name] for name, (header, _) in fields.items()},)
