"""The tables that point a compiled kernel at a list of tensors."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain.scalars import ParamScalars
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM
from optiframe.compiler.program import Program, Recording
from optiframe_torch.step import codegen, threads
from optiframe_torch.step.guards import guard

CHUNK_ELEMENTS = (2**15, 2**18)
"""Long chunks stream best, but there must be enough of them to share among threads."""
PARALLEL_ELEMENTS = 50_000
_SKIP = -1
_GRADIENT_SQUARES = Program(((ARRAY, 1), ("mul", 0, 0)), (), (1,))
_ADDRESS = Tensor.data_ptr
_increment_version = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


class Launch:
    """One cohort's tensors of one dtype.

    The caller guarantees that each parameter, its gradient and its slots are dense and laid out
    alike. `bind` must succeed before every use: it checks that this still holds. Between
    steps it keeps no slot alive.
    """

    def __init__(
        self,
        recording: Recording,
        indices: Sequence[int],
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        entries: Sequence[dict[str, Any]],
        members: int | None,
    ) -> None:
        self.recording, self.indices, self._members = recording, list(indices), members
        self._positions = {index: position for position, index in enumerate(indices)}
        self._params, names = [params[i] for i in indices], recording.arrays[2:]
        self._slot_owners = [*indices] * len(names)
        self._slot_names = [name for name in names for _ in indices]
        tensors = self._tensors(grads, entries)
        self._unchanged, self._addresses = guard(tensors), list(map(_ADDRESS, tensors))
        self._pointers = np.array(self._addresses, np.uint64)

        count, total = members or 1, sum(p.numel() for p in self._params)
        length = int(np.clip(2 ** (total // 64).bit_length(), *CHUNK_ELEMENTS))
        chunks: list[tuple[int, ...]] = []
        first_chunks: list[int] = []
        for tensor, param in enumerate(self._params):
            size = param.numel() // count
            for member in range(count):
                part, stop = len(first_chunks), (member + 1) * size
                first_chunks.append(len(chunks))
                for start in range(member * size, stop, length):
                    chunks.append((tensor, part, start, min(start + length, stop)))
        self._chunks, self._first_chunks = np.array(chunks, np.int64), np.array(first_chunks)

        program, parts = recording.program, len(first_chunks)
        self._partial = np.zeros((max(len(program.sums), 1), len(chunks)))
        self._constants = np.array(recording.constants, np.float64)
        self._scalars = np.zeros((len(indices), count, 1 + len(recording.scalars)))
        self._shared = [name for name in recording.scalars if name != "tensor_norm"]
        # NumPy's indexing would be a tenth of a small model's step, so the usual one writes bytes.
        self._row = struct.Struct(f"{1 + len(self._shared)}d")
        self._scalar_bytes = self._scalars.data.cast("B")
        self._has_norms = len(self._shared) < len(recording.scalars)
        self._flags, self._squares = recording.flags[::-1], self._partial[0].data
        self._sums = np.zeros((len(program.sums), len(indices), count))
        tables = {"chunks": self._chunks, "partial": self._partial, "pointers": self._pointers}
        tables |= {CONSTANT: self._constants, SCALAR: self._scalars, SUM: self._sums}
        words = {"next": 0, "count": len(chunks), "tensors": len(indices), "parts": parts}
        words["width"] = self._scalars.shape[-1]
        words |= {name: table.ctypes.data for name, table in tables.items()}
        self._job = np.array([words[word] for word in codegen.JOB], np.uint64)
        element = "float" if self._params[0].dtype == torch.float32 else "double"
        runner = functools.partial(
            threads.runner, job=self._job, parallel=total >= PARALLEL_ELEMENTS
        )
        self._sum_squares = runner(codegen.kernel(_GRADIENT_SQUARES, element, True))
        self._add_up = runner(codegen.kernel(program, element, True)) if program.sums else None
        self._update = runner(codegen.kernel(program, element, False))

    def _tensors(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> list[Tensor]:
        """In the order of the pointers. This runs on every step, so it has no Python loop."""
        slots = map(dict.get, map(entries.__getitem__, self._slot_owners), self._slot_names)
        return [*self._params, *map(grads.__getitem__, self.indices), *slots]

    def bind(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> Any:
        """Point at this step's tensors, and return them, to be held on to while it runs.

        None if any changed its layout, or if a parameter moved, since it may now overlap another.
        """
        tensors = self._tensors(grads, entries)
        if not self._unchanged(*tensors):
            return None
        if (addresses := [*map(_ADDRESS, tensors)]) != self._addresses:
            count = len(self.indices)
            if addresses[:count] != self._addresses[:count] or not all(addresses):
                return None
            self._pointers[:] = self._addresses = addresses
        return tensors

    def retune(self, recording: Recording | None) -> bool:
        """Take new hyperparameters. False if they change the program."""
        if recording is None or recording != self.recording:
            return False
        self._constants[:] = recording.constants
        return True

    def square_sum(self) -> Any:
        """The gradients' sum of squares: a float, or one for each member."""
        self._sum_squares()
        if self._has_norms:
            self._scalars[..., -1] = np.sqrt(self._per_tensor(0))
        if self._members is None:
            return sum(self._squares)
        return self._per_tensor(0).sum(0)

    def set_scalars(self, indices: Sequence[int] | None, scalars: ParamScalars) -> None:
        """For those of `indices` that are here, or for all."""
        mode, flags = 0, scalars.flags
        for name in self._flags:
            mode = 2 * mode + flags[name]
        values = map(scalars.k.__getitem__, self._shared)
        rows = self._positions
        chosen = None if indices is None else [rows[i] for i in indices if i in rows]
        if not (self._members or self._has_norms) and flags["applies"] is True:
            row = self._row.pack(mode, *values)
            if chosen is None:
                self._scalar_bytes[:] = row * len(rows)
            for position in chosen or ():
                self._scalar_bytes[position * len(row) : (position + 1) * len(row)] = row
            return
        for column, value in enumerate((np.where(flags["applies"], mode, _SKIP), *values)):
            self._scalars[slice(None) if chosen is None else chosen, :, column] = value

    def update(self) -> None:
        if self._add_up:
            self._add_up()
            self._sums[:] = [self._per_tensor(row) for row in range(len(self._sums))]
        self._update()
        _increment_version(self._params)

    def _per_tensor(self, row: int) -> np.ndarray:
        sums = np.add.reduceat(self._partial[row], self._first_chunks)
        return sums.reshape(len(self.indices), -1)
