"""A rate that comes from a callable, which Keras's optimizers call before each step."""

from collections.abc import Callable
from typing import Any

from optiframe.dialects.libraries.keras import PolledRate
from optiframe.dialects.outgoing import changed
from optiframe.dialects.table import takes_nothing
from optiframe.errors import SpecError
from optiframe.schedules import Schedule
from optiframe.spec import Spec

Source = Callable[..., Any]
"""A callable without arguments, or one of Keras's schedules."""


def taken_out(spec: Spec) -> tuple[Spec, Source | None]:
    """The spec with the present value of its callable as the rate, and that callable."""
    if not isinstance(spec.lr, PolledRate):
        return spec, None
    source: Source = spec.lr.function
    return changed(spec, lr=float(source())), source


def check(spec: Spec, source: Source) -> None:
    if isinstance(spec.lr, Schedule):
        raise TypeError("the spec schedules the rate already; learning_rate takes a number")
    if spec.accumulate > 1 and not takes_nothing(source):
        raise SpecError(
            "learning_rate: with accumulate, Keras would give a schedule the calls, and a spec "
            "counts updates. Put the schedule in the spec's lr."
        )


def value(source: Source, updates: Any) -> Any:
    return source() if takes_nothing(source) else source(updates)
