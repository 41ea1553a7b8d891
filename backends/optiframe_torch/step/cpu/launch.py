"""The tables that point a compiled kernel at a list of tensors."""

import operator
import struct
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base import interrupts
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM
from optiframe.compiler.program import Program, Recording
from optiframe.plan.plan import REMAINDER
from optiframe.step.scalars import ParamScalars
from optiframe_torch.step.cpu import codegen, threads
from optiframe_torch.step.guards import guard, increment_version

CHUNK_ELEMENTS = (2**15, 2**18)
"""Long chunks stream best, but there must be enough of them to share among threads."""
PARALLEL_ELEMENTS = 50_000
_SKIP = -1
_GRADIENT_SQUARES = Program(((ARRAY, 1), ("mul", 0, 0)), (), (1,))
_ADDRESS, _DTYPE = Tensor.data_ptr, operator.attrgetter("dtype")
_DTYPE_NAMES = {getattr(torch, name): name for name in codegen.DTYPES}
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPE_NAMES)}


class Launch:
    """The tensors of one dtype that share a program. It runs on those that `select` chose.

    The caller guarantees that each parameter, its gradient and its slots are dense and laid out
    alike, and that slots of one name have one dtype. Gradients may have any. A bind must succeed
    before every use. Between steps it keeps no slot alive.
    """

    def __init__(
        self,
        recording: Recording,
        indices: Sequence[int],
        params: Sequence[Tensor],
        members: int | None,
    ) -> None:
        self._recording, self._members = recording, members
        self._rows = {index: row for row, index in enumerate(indices)}
        self._every = [params[i] for i in indices]
        self._homes = list(map(_ADDRESS, self._every))
        self._pointers = np.zeros((len(recording.arrays), len(indices)), np.uint64)

        count, self._sizes = members or 1, np.array([p.numel() for p in self._every])
        length = int(np.clip(2 ** (int(self._sizes.sum()) // 64).bit_length(), *CHUNK_ELEMENTS))
        chunks: list[tuple[int, ...]] = []
        for tensor, size in enumerate((self._sizes // count).tolist()):
            for member in range(count):
                part, stop = tensor * count + member, (member + 1) * size
                for start in range(member * size, stop, length):
                    chunks.append((tensor, part, start, min(start + length, stop)))
        self._all_chunks = np.array(chunks, np.int64)

        program = recording.program
        self._constants = np.array(recording.constants, np.float64)
        self._scalars = np.zeros((len(indices), count, 1 + len(recording.scalars)))
        self._shared = [name for name in recording.scalars if name != "tensor_norm"]
        # NumPy's indexing would be a tenth of a small model's step, so scalars are packed as bytes.
        self._row = struct.Struct(f"{1 + len(self._shared)}d")
        self._scalar_bytes = self._scalars.data.cast("B")
        self._has_norms = len(self._shared) < len(recording.scalars)
        self._flags = recording.flags[::-1]
        self._sums = np.zeros((len(program.sums), len(indices), count))
        self._chunks = np.empty_like(self._all_chunks)
        self._partial_cells = np.zeros(max(len(self._sums), 1) * len(chunks))
        self._gradient_dtypes = np.zeros(len(indices), np.int8)
        self._dtypes: tuple[Any, ...] = ()
        self._make_job()

    def _make_job(self) -> None:
        tables: dict[str, np.ndarray] = {"chunks": self._chunks, "partial": self._partial_cells}
        tables |= {CONSTANT: self._constants, SCALAR: self._scalars, SUM: self._sums}
        tables["gradient_dtypes"] = self._gradient_dtypes
        tensors, count, width = self._scalars.shape
        words = {"next": 0, "count": 0, "tensors": tensors, "width": width}
        words |= {"parts": tensors * count, "pointers": self._pointers.ctypes.data}
        words |= {name: table.ctypes.data for name, table in tables.items()}
        self._job = np.array([words[word] for word in codegen.JOB], np.uint64)
        self._words = self._job.data

    def _compile_for(self, tensors: list[Tensor]) -> None:
        """Compile the kernels for these tensors' dtypes: one for each dtype of gradient."""
        count = len(self._indices)
        param, _, *slots = map(_DTYPE, tensors[::count])
        each = [*map(_DTYPE, tensors[count : 2 * count])]
        grads = {*each}
        if len(grads) > 1:
            self._gradient_dtypes[self._chosen] = [*map(_DTYPE_NUMBERS.__getitem__, each)]
        else:
            self._gradient_dtypes.fill(_DTYPE_NUMBERS[each[0]])
        if (dtypes := (param, grads, slots)) == self._dtypes:
            return
        variants = [tuple(_DTYPE_NAMES[x] for x in (param, grad, *slots)) for grad in grads]
        program, parallel = self._recording.program, self._sizes.sum() >= PARALLEL_ELEMENTS
        if REMAINDER in (arrays := self._recording.arrays) and program.stores:
            program = codegen.with_remainder_from_bits(program, arrays.index(REMAINDER))

        def runner(
            program: Program, summing: bool, arrays: int | None = None
        ) -> Callable[..., None]:
            kernels = [
                codegen.kernel(program, x[:arrays], summing, codegen.host()) for x in variants
            ]
            return threads.runner(kernels, self._job, parallel)

        self._sum_squares = runner(_GRADIENT_SQUARES, summing=True, arrays=2)
        self._add_up = [runner(program, summing=True)] if program.sums else []
        if program.stores:
            self._update = runner(program, summing=False)
        self._dtypes, self._has_variants = dtypes, len(variants) > 1

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        flags = [*map(present.__getitem__, self._rows)]
        mask = np.frombuffer(bytes(flags), bool)
        self._chosen, self._indices = np.flatnonzero(mask), [*compress(self._rows, flags)]
        self._params, names = [*compress(self._every, flags)], self._recording.arrays[2:]
        self._slot_owners = self._indices * len(names)
        self._slot_names = [*chain.from_iterable([name] * len(self._indices) for name in names)]
        self._addresses = [*compress(self._homes, flags)]
        start = len(self._indices) * (2 + names.index("average")) if "average" in names else 0
        self._averages = slice(start, start and start + len(self._indices))

        chunks = self._all_chunks.compress(mask[self._all_chunks[:, 0]], 0)
        self._chunks[: len(chunks)] = chunks
        self._job[codegen.JOB.index("count")] = len(chunks)
        self._parts, sums = chunks[:, 1], max(len(self._sums), 1)
        self._partial = self._partial_cells[: sums * len(chunks)].reshape(sums, len(chunks))
        self._squares = self._partial[0].data
        self._first_chunks: np.ndarray | None = None
        return bool(self._indices)

    def _tensors(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> list[Tensor]:
        """The tensors in the pointers' order. This runs on every step, so it has no Python loop."""
        slots = map(dict.get, map(entries.__getitem__, self._slot_owners), self._slot_names)
        return [*self._params, *map(grads.__getitem__, self._indices), *slots]

    def bind(self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]]) -> Any:
        """Point at this step's tensors, and return them for the caller to keep alive.

        Return None if a tensor changed its layout, or if a parameter moved, since it may now
        overlap another.
        """
        tensors = self._tensors(grads, entries)
        return self._pointed_at(tensors) if self._unchanged(*tensors) else None

    def bind_checked(
        self, grads: Sequence[Tensor], entries: Sequence[dict[str, Any]], is_steady: bool
    ) -> Any:
        """Bind tensors that the caller has checked. `is_steady` prepares the guard of `bind`."""
        tensors = self._tensors(grads, entries)
        self._compile_for(tensors)
        if is_steady:
            self._unchanged = guard(tensors)
        return self._pointed_at(tensors)

    def _pointed_at(self, tensors: list[Tensor]) -> list[Tensor] | None:
        if (addresses := [*map(_ADDRESS, tensors)]) != self._addresses:
            count = len(self._indices)
            if addresses[:count] != self._addresses[:count] or not all(addresses):
                return None
            self._addresses = addresses
            if count == len(self._rows):
                self._pointers.reshape(-1)[:] = addresses
            else:
                self._pointers[:, self._chosen] = np.array(addresses, np.uint64).reshape(-1, count)
        return tensors

    def square_sum(self) -> Any:
        """The gradients' sum of squares: a float, or one for each member."""
        self._sum_squares()
        if self._has_norms:
            self._scalars[self._chosen, :, -1] = np.sqrt(self._per_tensor(0))
        if self._members is None:
            return sum(self._squares)
        return self._per_tensor(0).sum(0)

    def rows_of(self, indices: Sequence[int]) -> list[int]:
        """The rows of those parameters in `indices` that this launch holds."""
        return [self._rows[index] for index in indices if index in self._rows]

    def set_scalars(self, rows: range | list[int], scalars: ParamScalars) -> None:
        mode, flags = 0, scalars.flags
        for name in self._flags:
            mode = 2 * mode + flags[name]
        values = map(scalars.k.__getitem__, self._shared)
        if not (self._members or self._has_norms) and flags["applies"] is True:
            row, size = self._row.pack(mode, *values), self._row.size
            if type(rows) is range:
                self._scalar_bytes[rows.start * size : rows.stop * size] = row * len(rows)
                return
            for position in rows:
                self._scalar_bytes[position * size : (position + 1) * size] = row
            return
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        if self._members is None:
            mode = mode if flags["applies"] else _SKIP
            self._scalars[chosen, 0, : 1 + len(self._shared)] = (mode, *values)
            return
        for column, value in enumerate((np.where(flags["applies"], mode, _SKIP), *values)):
            self._scalars[chosen, :, column] = value

    def get_ready(self) -> None:
        """Do the part of the update that changes no tensor. The scalars must be set."""
        for add_up in self._add_up:
            add_up()
            self._sums[:, self._chosen] = [self._per_tensor(row) for row in range(len(self._sums))]
        self._words[0] = 0

    def update(self, tensors: list[Tensor]) -> None:
        """Update the bound tensors. A second call does nothing until the next `get_ready`."""
        if not self._has_variants:
            self._update(False)
        elif not self._words[0]:
            with interrupts.deferred():
                self._update()
        # Autograd must see the writes, also to the averages, on which a target network may run.
        increment_version(self._params + tensors[self._averages])

    def totals(self) -> list[float]:
        """The program's sums, over all tensors of one model."""
        self._add_up[0]()
        return list(self._partial.sum(1).tolist())

    def _per_tensor(self, row: int) -> np.ndarray:
        if self._first_chunks is None:
            self._first_chunks = np.flatnonzero(np.diff(self._parts, prepend=-1))
        sums = np.add.reduceat(self._partial[row], self._first_chunks)
        return sums.reshape(len(self._indices), -1)
