"""Compiles passes for this processor, and runs a level of them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from torch import Tensor

from optiframe.compiler import tasks
from optiframe.compiler.program import Pass, Program
from optiframe_torch.step.llvm import codegen, threads
from optiframe_torch.step.tables import Tables

CHUNK_ELEMENTS = (2**15, 2**18)
"""Long chunks stream best, but there must be enough of them to share among threads."""
PARALLEL_ELEMENTS = 50_000
BATCH_ELEMENTS = 2**18
"""No stack of a batch is larger, unless it has one matrix. Beyond it, stacking costs too much."""
GROUP_ELEMENTS = 2**20
"""So many elements make all their passes before the next begin, while they are in the cache."""
_COLUMNS = 4096
_lock = threading.Lock()
_engines: list[Any] = []  # Each owns the memory of one kernel.


@functools.cache
def host() -> codegen.Processor:
    with _lock:
        return codegen.Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def kernel(program: Program | None, loops: int, processor: codegen.Processor) -> int:
    """The address of a pass's code, or with no program, of the code that runs a job."""
    source = codegen.source(program, loops, processor) if program else codegen.RUN
    with _lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        module = llvm.parse_assembly(source)
        module.verify()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=processor.name, features=processor.features, opt=2, jit=True
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


def tile(each: Pass, elements: int) -> tasks.Tile:
    """The size of a pass's chunks, in a launch over this many elements."""
    least, most = CHUNK_ELEMENTS
    return tasks.Tile(min(max(2 ** (elements // 64).bit_length(), least), most), 1, _COLUMNS)


class Runner:
    """Runs its chunks once after each `rewind`, so that a second call does no harm."""

    def __init__(
        self,
        tables: Tables,
        kinds: Sequence[tuple[Program, int, tasks.Tile]],
        chunks: np.ndarray,
        words: np.ndarray,
        arguments: Sequence[Tensor],
    ) -> None:
        by_length = sorted(kinds, key=lambda kind: kind[1])
        loops = {program: 1 + (n >= 4) + (n >= tasks.LONG_ROW) for program, n, _ in by_length}
        addresses = np.array([kernel(program, loops[program], host()) for program, *_ in kinds])
        chunks[:, 0] = addresses[chunks[:, 0]]
        self._held = chunks, words, tables, arguments  # The job has only their addresses.
        places = chunks.ctypes.data, words.ctypes.data, tables.pointers.host.ctypes.data
        job = [0, len(chunks) * tables.members, tables.members, *places, tables.scalars.data_ptr()]
        self._job = np.array([*job, *map(Tensor.data_ptr, arguments)], np.int64)
        self._words = self._job.data
        elements = np.prod(chunks[:, 4::2] - chunks[:, 3::2], 1).sum() * tables.members
        code = kernel(None, 0, host())
        self.finish = threads.runner(code, self._job, elements >= PARALLEL_ELEMENTS)

    def rewind(self) -> None:
        self._words[0] = 0

    def run(self, *temporaries: Tensor) -> None:
        """`temporaries` take the places of the last arguments."""
        self._words[0] = 0
        if temporaries:
            self._job[-len(temporaries) :] = [*map(Tensor.data_ptr, temporaries)]
        self.finish()
