"""Runs the schedules of many parameters at once, with one kernel launch for each level.

It is the same for the CPU and a GPU. A *target* is the module that compiles and runs a level there.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.compiler.levels import AFTERWARDS, Item, Levels
from optiframe_torch import ops, sharding
from optiframe_torch.step.tables import Tables


class Launch:
    def __init__(
        self,
        target: Any,
        tables: Tables,
        items: Sequence[Item],
        totals: Sequence[str] = (),
        shared: Sequence[Tensor] = (),
        group: float = math.inf,
    ) -> None:
        planned = Levels(items, target.tile, tables.members, totals, len(shared), group)
        self.cells = tables.zeros(planned.cells or 1, len(totals) or 1, tables.members)
        """The totals in parts, shaped (parts, totals, members)."""
        self.parts: Any = self.cells.numpy().reshape(-1).data if tables.is_on_host else None
        self._arguments = arguments = [tables.zeros(planned.workspace + 1), self.cells, *shared]
        self.steps: list[tuple[tuple[int, int], Any, Sequence[int]]] = []
        """What to run, in order, each with its level and the temporaries that it takes."""
        self.writes: list[Any] = []
        """The runners from the first that may change a tensor on."""
        for key, level in sorted(planned.levels.items()):
            chunks, words = (np.array(x, np.int64) for x in (level.chunks, level.words))
            stand_ins = arguments[:1] * len(level.own)
            runner = target.Runner(tables, [*level.kinds], chunks, words, arguments + stand_ins)
            self.steps.append((key, runner.run, [*level.own]))
            if key[0] >= planned.first_write:
                self.writes.append(runner)
        for (number, layout, argument), cells in planned.across_ranks.items():
            where = ops.TorchOps(tables.device).constant(cells, torch.int64, self.cells)
            run = functools.partial(_sum_over_ranks, arguments[argument].view(-1), where, layout)
            self.steps.append(((number, AFTERWARDS), run, []))
        self.steps.sort(key=lambda step: step[0])
        self.runs = [run for _, run, _ in self.steps]

    def run(self) -> None:
        for run in self.runs:
            run()


def _sum_over_ranks(cells: Tensor, where: Tensor, layout: Any) -> None:
    cells.index_copy_(0, where, sharding.summed(cells.index_select(0, where), layout))
