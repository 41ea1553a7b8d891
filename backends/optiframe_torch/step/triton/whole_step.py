"""A step that is nothing but kernels: the gradients' squares, the scalars, and then the passes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.plan.plan import Plan
from optiframe.step.recorded import Bound, Place, RecordedStep
from optiframe.step.recording import SQUARES
from optiframe_torch import capture
from optiframe_torch.counts.device import DeviceState
from optiframe_torch.counts.device_settings import IS_WRITTEN, VALUE
from optiframe_torch.step.compiled import Compiled
from optiframe_torch.step.tables import HAS_GRADIENT
from optiframe_torch.step.triton import jit, scalar_source

_OWN_ARGUMENTS = ("total", "active", "has_gradient")


@dataclasses.dataclass
class _Table:
    """The scalar kernel's addresses, valid while the state's tensors stay where `state` says."""

    state: list[int]
    addresses: Tensor
    constants: Tensor


class WholeStep:
    """Runs a step as kernels alone. They must have every trained parameter, and no calls."""

    def __init__(self, plan: Plan, step: RecordedStep, compiled: Compiled) -> None:
        self._plan, self._compiled, self._tables = plan, compiled, compiled.tables
        self._rounds = [names for names in compiled.launches if names]
        every: list[Any] = [((SQUARES.name,), compiled.squares)] if plan.needs_norm else []
        every += [(names, compiled.launches[names]) for names in self._rounds]
        self._totals = {n: x.cells[:, at] for names, x in every for at, n in enumerate(names)}
        self._no, self._yes = (self._tables.zeros(self._tables.members) + x for x in (0, 1))
        self._add: Any = plan.spec.accumulate > 1 and compiled.add
        self._clear: Any = plan.spec.accumulate > 1 and compiled.clear
        counts = {name for name, x in plan.first_counters().items() if isinstance(x, int)}
        lanes: dict[scalar_source.Task, list[tuple[Bound, int]]] = {}
        for cohort, bound in step.of_cohorts.items():
            lanes.setdefault(_task(bound, counts, [*self._totals]), []).extend(
                (bound, i) for i in plan.cohorts[cohort]
            )
        self._tasks = [
            *lanes.items(),
            (_task(step.of_run, counts, [*self._totals]), [(step.of_run, -1)]),
        ]
        self.source = scalar_source.source(
            tuple(task for task, _ in self._tasks), len(self._totals)
        )
        self._moved = [x.name for x in step.of_run.outputs if x.table == "counter"]
        self._results = {
            x: torch.zeros_like(self._no) for x in step.of_run.outputs if x.table != "counter"
        }
        self.skipped = self._results[Place("skipped")]
        self.coming = {x.name: cell for x, cell in self._results.items() if x.table == "next"}
        """Where the rule's schedules stand for the next update."""
        self.table: _Table | None = None

    def run(self, state: DeviceState, active: Any) -> None:
        compiled = self._compiled
        held = state.tallies.array, state.settings.table, *state.counters.values()
        if (places := [*map(Tensor.data_ptr, held)]) != (self.table and self.table.state):
            capture.refuse("a step whose state has been replaced")
            self.table = _Table(places, *self._addresses(state))
        assert self.table is not None
        state.forget(self._moved)
        if active is not True:
            compiled.active.copy_(active)
        if self._add:
            self._add.run()
        if self._plan.needs_norm:
            compiled.squares.run()
        tables = self.table.addresses, self._tables.pointers.on_device(), compiled.active
        for names in self._rounds:
            jit.launch(self.source, (len(self._no),), *tables, self._no)
            compiled.totals(names)
        jit.launch(self.source, (len(self._no),), *tables, self._yes)
        for launch in (compiled.look, compiled.launches[()], compiled.take, self._clear):
            if launch:
                launch.run()
        if active is not True:
            compiled.active.fill_(1)

    def _addresses(self, state: DeviceState) -> tuple[Tensor, Tensor]:
        bounds = (bound for _, lanes in self._tasks for bound, _ in lanes)
        numbers = dict.fromkeys(x for bound in bounds for x in bound.inputs if type(x) is float)
        constants = state.xp.convert(np.array([*numbers, 0.0]), self.skipped)
        homes = {x: _address(constants, position) for position, x in enumerate(numbers)}

        def address(x: Place | float, index: int) -> int:
            return self._address(state, x, index) if isinstance(x, Place) else homes[x]

        header = [
            x
            for cells in self._totals.values()
            for x in (cells.data_ptr(), len(cells), cells.stride(0))
        ]
        start, parts = len(header) + 2 * len(self._tasks), list[int]()
        for _, lanes in self._tasks:
            header += [len(lanes), start + len(parts)]
            rows = ([address(x, i) for x in (*b.inputs, *b.outputs)] for b, i in lanes)
            parts += [word for column in zip(*rows, strict=True) for word in column]
        return state.xp.constant(np.array(header + parts), torch.int64, constants), constants

    def _address(self, state: DeviceState, place: Place, index: int) -> int:
        table, name, group = place
        if table == "tally":
            tallies = state.tallies
            return _address(tallies.array, tallies.positions[name], tallies.places[index])
        if table == "scalar":
            return _address(self._tables.scalars, self._tables.rows[index], name)
        if table in ("setting", "is_written"):
            row = VALUE if table == "setting" else IS_WRITTEN
            return _address(state.settings.table, group, row, state.settings.columns[name])
        if table in _OWN_ARGUMENTS:
            return self._tables.places.get((index, HAS_GRADIENT), 0)
        return _address(state.counters[name] if table == "counter" else self._results[place])


def _task(bound: Bound, counts: set[str], totals: list[str]) -> scalar_source.Task:
    def how(x: Place | float) -> Any:
        if not isinstance(x, Place):
            return "constant"
        if x.table in _OWN_ARGUMENTS:
            return totals.index(x.name) if x.table == "total" else x.table
        return "int64" if x.table == "counter" and x.name in counts else "float64"

    outputs = ("scalar" if x.table == "scalar" else how(x) for x in bound.outputs)
    return scalar_source.Task(bound.routine, (*map(how, bound.inputs),), (*outputs,))


def _address(x: Tensor, *position: Any) -> int:
    strides: Sequence[int] = x.stride()
    return int(
        x.data_ptr() + x.itemsize * sum(n * s for n, s in zip(position, strides, strict=False))
    )
