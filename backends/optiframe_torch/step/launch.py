"""The tables that point a compiled kernel at a list of tensors."""

import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain.scalars import ParamScalars
from optiframe.compiler.graph import ARRAY, CONSTANT, SCALAR, SUM
from optiframe.compiler.program import Program, Recording
from optiframe_torch.step import codegen, threads

CHUNK_ELEMENTS = (2**15, 2**18)
"""Long chunks stream best, but there must be enough of them to share among threads."""
PARALLEL_ELEMENTS = 50_000
_SKIP = -1
_GRADIENT = 1
_GRADIENT_SQUARES = Program(((ARRAY, _GRADIENT), ("mul", 0, 0)), (), (1,))
_ADDRESS = Tensor.data_ptr
_KIND = operator.attrgetter("__class__", "is_cpu", "dtype", "nbytes")
_ALIVE = weakref.ref.__call__


class Launch:
    """One cohort's tensors of one dtype.

    The caller guarantees that each parameter, its gradient and its slots are dense and laid out
    alike. `bind` must succeed before every use: it checks that this still holds. Between
    steps it refers to the slots only weakly, so that dropping them frees their memory.
    """

    def __init__(
        self,
        recording: Recording,
        indices: Sequence[int],
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        entries: Sequence[Mapping[str, Any]],
        members: int | None,
    ) -> None:
        self.recording, self.indices, self._members = recording, list(indices), members
        self._positions = {index: position for position, index in enumerate(indices)}
        self._params, names = [params[i] for i in indices], recording.arrays[2:]
        columns = [self._params, self._params, *([entries[i][n] for i in indices] for n in names)]
        self._pointers = np.array([list(map(_ADDRESS, column)) for column in columns], np.uint64)
        self._gradient_pointers = self._pointers[_GRADIENT]
        # While its storage lives, an address cannot have passed to another tensor.
        self._storages = [weakref.ref(x.untyped_storage()) for xs in columns[1:] for x in xs]
        self._slot_owners = [i for i in indices for _ in names]
        self._slot_names = names * len(indices)
        contiguous = all(p.is_contiguous() for p in self._params)
        self._layout = Tensor.is_contiguous if contiguous else lambda x: (x.shape, x.stride())
        self._signature = self._sign([grads[i] for i in indices], entries)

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
        self._parallel = total >= PARALLEL_ELEMENTS

        program, parts = recording.program, len(first_chunks)
        self._partial = np.zeros((max(len(program.sums), 1), len(chunks)))
        self._constants = np.array(recording.constants, np.float64)
        self._scalars = np.zeros((1 + len(recording.scalars), len(indices), count))
        self._shared = [name for name in recording.scalars if name != "tensor_norm"]
        self._by_tensor = self._scalars[: 1 + len(self._shared), :, 0].T
        self._sums = np.zeros((len(program.sums), len(indices), count))
        tables = {"chunks": self._chunks, "partial": self._partial, "pointers": self._pointers}
        tables |= {CONSTANT: self._constants, SCALAR: self._scalars, SUM: self._sums}
        words = {"next": 0, "count": len(chunks), "tensors": len(indices), "parts": parts}
        words |= {name: table.ctypes.data for name, table in tables.items()}
        self._job = np.array([words[word] for word in codegen.JOB], np.uint64)
        self._job_address = self._job.ctypes.data
        element = "float" if self._params[0].dtype == torch.float32 else "double"
        self._squares_kernel = codegen.kernel(_GRADIENT_SQUARES, element, True)
        self._sums_kernel = codegen.kernel(program, element, True) if program.sums else None
        self._update_kernel = codegen.kernel(program, element, False)

    def _sign(self, grads: list[Tensor], entries: Sequence[Mapping[str, Any]]) -> list[Any]:
        """What must not change, one C loop per property: this runs on every step."""
        tensors, owners = self._params + grads, map(entries.__getitem__, self._slot_owners)
        slots = list(map(operator.getitem, owners, self._slot_names))
        return [
            list(map(_ADDRESS, self._params + slots)),
            list(map(id, slots)),  # A view of a slot has its address, but maybe not its layout.
            list(map(self._layout, tensors)),
            list(map(_KIND, grads)),
            any(map(Tensor.is_neg, tensors)),
        ]

    def bind(self, grads: Sequence[Tensor], entries: Sequence[Mapping[str, Any]]) -> Any:
        """Point at this step's gradients, and return what must be held on to while it runs.

        None if anything moved or changed its layout.
        """
        grads, storages = (
            list(map(grads.__getitem__, self.indices)),
            list(map(_ALIVE, self._storages)),
        )
        try:
            if None in storages or self._sign(grads, entries) != self._signature:
                return None
            self._gradient_pointers[:] = addresses = list(map(_ADDRESS, grads))
        except (KeyError, RuntimeError, TypeError):  # A slot is gone, or a gradient became sparse.
            return None
        return storages if all(addresses) else None

    def retune(self, recording: Recording | None) -> bool:
        """Take new hyperparameters. False if they change the program."""
        if recording is None or recording != self.recording:
            return False
        self._constants[:] = recording.constants
        return True

    def square_sum(self) -> Any:
        """The gradients' sum of squares: a float, or one for each member."""
        self._run(self._squares_kernel)
        if len(self._shared) < len(self.recording.scalars):
            self._scalars[-1] = np.sqrt(self._per_tensor(0))
        if self._members is None:
            return float(np.add.reduce(self._partial[0]))
        return self._per_tensor(0).sum(0)

    def set_scalars(self, indices: Sequence[int] | None, scalars: ParamScalars) -> None:
        """For those of `indices` that are here, or for all."""
        chosen: Any = ...
        if indices is not None:
            chosen = [self._positions[i] for i in indices if i in self._positions]
        mode, flags = 0, scalars.flags
        for name in reversed(self.recording.flags):
            mode = 2 * mode + flags[name]
        values = map(scalars.k.__getitem__, self._shared)
        if self._members is None:
            self._by_tensor[chosen] = (mode, *values)
        else:
            for row, value in enumerate((np.where(flags["applies"], mode, _SKIP), *values)):
                self._scalars[row, chosen] = value

    def update(self) -> None:
        if self._sums_kernel:
            self._run(self._sums_kernel)
            self._sums[:] = [self._per_tensor(row) for row in range(len(self._sums))]
        self._run(self._update_kernel)
        torch.autograd.graph.increment_version(self._params)

    def _per_tensor(self, row: int) -> np.ndarray:
        sums = np.add.reduceat(self._partial[row], self._first_chunks)
        return sums.reshape(len(self.indices), -1)

    def _run(self, kernel: int) -> None:
        self._job[0] = 0
        threads.run(kernel, self._job_address, self._parallel)
