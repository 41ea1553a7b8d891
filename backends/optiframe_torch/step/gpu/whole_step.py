"""A step that is nothing but kernels: the gradients' squares, the scalars, the sums, the update."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.plan.plan import Plan
from optiframe.step.recorded import Bound, Place, RecordedStep
from optiframe_torch import capture
from optiframe_torch.step.device.settings import IS_WRITTEN, VALUE
from optiframe_torch.step.device.state import DeviceState
from optiframe_torch.step.gpu import jit, scalar_source
from optiframe_torch.step.gpu.launch import DeviceLaunch

_OWN_ARGUMENTS = ("square_sum", "active", "has_gradient")


@dataclasses.dataclass
class _Table:
    """The scalar kernel's addresses, valid while the state's tensors stay where `state` says."""

    state: list[int]
    addresses: Tensor
    constants: Tensor


class WholeStep:
    """Runs a step as kernels alone. The launch must hold every trained parameter."""

    def __init__(self, plan: Plan, step: RecordedStep, launch: DeviceLaunch) -> None:
        self._plan, self._launch = plan, launch
        counts = {name for name, x in plan.first_counters().items() if isinstance(x, int)}
        lanes: dict[scalar_source.Task, list[tuple[Bound, int]]] = {}
        for cohort, bound in step.of_cohorts.items():
            lanes.setdefault(_task(bound, counts), []).extend(
                (bound, i) for i in plan.cohorts[cohort]
            )
        self._tasks = [*lanes.items(), (_task(step.of_run, counts), [(step.of_run, -1)])]
        self.source = scalar_source.source(tuple(task for task, _ in self._tasks))
        self._moved = [x.name for x in step.of_run.outputs if x.table == "counter"]
        self._results = {
            x: torch.zeros_like(launch.everyone)
            for x in step.of_run.outputs
            if x.table != "counter"
        }
        self.skipped = self._results[Place("skipped")]
        self.coming = {x.name: cell for x, cell in self._results.items() if x.table == "next"}
        """Where the rule's schedules stand for the next update."""
        self.table: _Table | None = None

    def run(self, state: DeviceState, tensors: list[Tensor], active: Tensor) -> None:
        launch = self._launch
        held = state.tallies.array, state.settings.table, *state.counters.values()
        if (places := [*map(Tensor.data_ptr, held)]) != (self.table and self.table.state):
            capture.refuse("a step whose state has been replaced")
            self.table = _Table(places, *self._addresses(state))
        assert self.table is not None
        state.forget(self._moved)
        if self._plan.needs_norm or self._plan.spec.accumulate > 1:
            launch.add_up_gradients(active)
        tables = self.table.addresses, launch.pointers.on_device(), launch.partial, active
        jit.launch(self.source, (len(active),), *tables)
        launch.update(tensors)

    def _addresses(self, state: DeviceState) -> tuple[Tensor, Tensor]:
        bounds = (bound for _, lanes in self._tasks for bound, _ in lanes)
        numbers = dict.fromkeys(x for bound in bounds for x in bound.inputs if type(x) is float)
        constants = state.xp.convert(np.array([*numbers, 0.0]), self.skipped)
        homes = {x: _address(constants, position) for position, x in enumerate(numbers)}

        def address(x: Place | float, index: int) -> int:
            return self._address(state, x, index) if isinstance(x, Place) else homes[x]

        header, parts = [self._launch.partial.shape[-1]], list[int]()
        for _, lanes in self._tasks:
            header += [len(lanes), 1 + 2 * len(self._tasks) + len(parts)]
            rows = ([address(x, i) for x in (*b.inputs, *b.outputs)] for b, i in lanes)
            parts += [word for column in zip(*rows, strict=True) for word in column]
        return state.xp.constant(np.array(header + parts), torch.int64, constants), constants

    def _address(self, state: DeviceState, place: Place, index: int) -> int:
        table, name, group = place
        if table == "tally":
            tallies = state.tallies
            return _address(tallies.array, tallies.positions[name], tallies.places[index])
        if table == "scalar":
            return _address(self._launch.scalars, self._launch.rows[index], name)
        if table in ("setting", "is_written"):
            row = VALUE if table == "setting" else IS_WRITTEN
            return _address(state.settings.table, group, row, state.settings.columns[name])
        if table in _OWN_ARGUMENTS:
            return self._launch.rows.get(index, 0) * self._launch.pointers.width
        return _address(state.counters[name] if table == "counter" else self._results[place])


def _task(bound: Bound, counts: set[str]) -> scalar_source.Task:
    def how(x: Place | float) -> str:
        if not isinstance(x, Place):
            return "constant"
        if x.table in _OWN_ARGUMENTS:
            return x.table
        return "int64" if x.table == "counter" and x.name in counts else "float64"

    return scalar_source.Task(
        bound.routine, (*map(how, bound.inputs),), (*map(how, bound.outputs),)
    )


def _address(x: Tensor, *position: Any) -> int:
    strides: Sequence[int] = x.stride()
    return int(
        x.data_ptr() + x.itemsize * sum(n * s for n, s in zip(position, strides, strict=False))
    )
