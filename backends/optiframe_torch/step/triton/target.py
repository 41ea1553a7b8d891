"""Runs a level of passes on a GPU, in one launch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optiframe.compiler import tasks
from optiframe.compiler.program import Pass, Program
from optiframe_torch.batching import DEVICE_BATCH_ELEMENTS
from optiframe_torch.ops import TorchOps
from optiframe_torch.step.tables import Tables
from optiframe_torch.step.triton import jit, pass_source

BLOCK = 1024
"""Elements that an instance handles at a time."""
CHUNK_BLOCKS = 8
"""Blocks per chunk, enough to repay its start. A small model gets fewer, to fill the device."""
ENOUGH_CHUNKS = 4096
BATCH_ELEMENTS = DEVICE_BATCH_ELEMENTS
GROUP_ELEMENTS = math.inf
"""All parameters share each launch, so that launches do not grow with the model."""


def tile(each: Pass, elements: int) -> tasks.Tile:
    """The size of a pass's chunks, in a launch over this many elements, and of its block."""
    program, blocks = each.program, min(max(elements // (ENOUGH_CHUNKS * BLOCK), 1), CHUNK_BLOCKS)
    is_long = len(each.sizes) == 1 or each.sizes[-1] >= tasks.LONG_ROW
    is_across = program.keeps_inner and program.reduced
    columns = BLOCK if is_long and not is_across else 128 if each.sizes[-1] > 32 else 8
    if program.after_maxima():
        columns = 2 ** (each.sizes[-1] - 1).bit_length()
    return tasks.Tile(blocks * BLOCK, BLOCK // columns, columns)


class Runner:
    def __init__(
        self,
        tables: Tables,
        kinds: Sequence[tuple[Program, int, tasks.Tile]],
        chunks: np.ndarray,
        words: np.ndarray,
        arguments: Sequence[Tensor],
    ) -> None:
        blocks = [(program, x.rows, x.columns) for program, _, x in kinds]
        distinct = tuple(dict.fromkeys(blocks))
        chunks[:, 0] = np.array([*map(distinct.index, blocks)])[chunks[:, 0]]
        self.source = pass_source.source(distinct, len(arguments))
        xp, self._grid = TorchOps(tables.device), (len(chunks), tables.members)
        self._own = [xp.constant(x, torch.int64, tables.scalars) for x in (chunks, words)]
        self._tables, self._arguments = tables, arguments

    def rewind(self) -> None:
        """Do nothing. Only the CPU's level keeps count of the chunks that are done."""

    def run(self, *temporaries: Tensor) -> None:
        """`temporaries` take the places of the last arguments."""
        shared = self._tables.pointers.on_device(), self._tables.scalars
        arguments = self._arguments[: len(self._arguments) - len(temporaries)]
        jit.launch(self.source, self._grid, *self._own, *shared, *arguments, *temporaries)

    finish = run
