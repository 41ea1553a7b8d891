"""The tables that point a compiled kernel at a list of tensors."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain import Tick
from optiframe.rules import Scalars
from optiframe_torch.kernel import codegen, threads
from optiframe_torch.kernel.trace import GRADIENT, GRADIENT_SQUARES, Traced

CHUNK_ELEMENTS = (2**15, 2**18)
"""Long chunks stream best, but there must be enough of them to share among threads."""
PARALLEL_ELEMENTS = 50_000
_SKIP = -1
_ADDRESS = Tensor.data_ptr
_KIND = operator.attrgetter("__class__", "is_cpu", "dtype", "nbytes")


class Launch:
    """One cohort's tensors of one dtype.

    The caller guarantees that each parameter, its gradient and its slots are dense and laid out
    alike. `bind` must succeed before every use: it checks that this still holds.
    """

    def __init__(
        self,
        traced: Traced,
        indices: Sequence[int],
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        state: Mapping[Tensor, Any],
        members: int | None,
    ) -> None:
        self.traced, self.indices, self._members = traced, list(indices), members
        self._params = [params[i] for i in indices]
        slots = [[state[p][name] for p in self._params] for name in traced.slots]
        # Aliases keep the memory alive whatever happens to `.data`, so no address is ever stale.
        self._pinned = [[x.detach() for x in column] for column in (self._params, *slots)]
        self._entries = [state[p] for p in self._params for _ in traced.slots]
        self._slot_names = traced.slots * len(indices)
        contiguous = all(p.is_contiguous() for p in self._params)
        self._layout = Tensor.is_contiguous if contiguous else lambda x: (x.shape, x.stride())
        self._signature = self._sign([grads[i] for i in indices])
        addresses = [[x.data_ptr() for x in column] for column in self._pinned]
        self._pointers = np.array([addresses[0], *addresses], np.uint64)
        self._gradient_pointers = self._pointers[GRADIENT]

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
                    chunks.append((tensor, member, part, start, min(start + length, stop)))
        self._chunks, self._first_chunks = np.array(chunks, np.int64), np.array(first_chunks)
        self._parallel = total >= PARALLEL_ELEMENTS

        program = traced.program
        self._sums = np.zeros((max(len(program.sums), 1), len(chunks)))
        self._constants = np.array(traced.constants, np.float64)
        self._scalars = np.zeros((1 + len(traced.scalars), count))
        self._only_member = self._scalars[:, 0]
        self._segments = np.zeros((1 + len(program.sums), len(first_chunks)))
        words = {
            "next": 0,
            "count": len(chunks),
            "chunks": self._chunks.ctypes.data,
            "sums": self._sums.ctypes.data,
            "pointers": self._pointers.ctypes.data,
            "tensors": len(indices),
            "constant": self._constants.ctypes.data,
            "scalar": self._scalars.ctypes.data,
            "members": count,
            "segment": self._segments.ctypes.data,
            "segments": len(first_chunks),
        }
        self._job = np.array([words[word] for word in codegen.JOB], np.uint64)
        self._job_address = self._job.ctypes.data
        element = "float" if self._params[0].dtype == torch.float32 else "double"
        self._squares_kernel = codegen.kernel(GRADIENT_SQUARES, element, True)
        self._sums_kernel = codegen.kernel(program, element, True) if program.sums else None
        self._update_kernel = codegen.kernel(program, element, False)

    def _sign(self, grads: list[Tensor]) -> list[Any]:
        """What must not change, one C loop per property: this runs on every step."""
        tensors = self._params + grads
        return [
            list(map(_ADDRESS, self._params)),
            list(map(_ADDRESS, map(operator.getitem, self._entries, self._slot_names))),
            list(map(self._layout, tensors)),
            list(map(_KIND, grads)),
        ]

    def bind(self, grads: Sequence[Tensor]) -> bool:
        """Point at this step's gradients. False if anything moved or changed its layout."""
        grads = list(map(grads.__getitem__, self.indices))
        try:
            if self._sign(grads) != self._signature:
                return False
            self._gradient_pointers[:] = addresses = list(map(_ADDRESS, grads))
        except (KeyError, RuntimeError, TypeError):  # A slot is gone, or a gradient became sparse.
            return False
        return all(addresses)

    def retune(self, traced: Traced | None) -> bool:
        """Take new hyperparameters. False if they change the program."""
        old = self.traced
        if traced is None or (traced.program, traced.scalars, traced.slots) != (
            old.program,
            old.scalars,
            old.slots,
        ):
            return False
        self.traced, self._constants[:] = traced, traced.constants
        return True

    def square_sum(self) -> Any:
        """The gradients' sum of squares: a float, or one for each member."""
        self._run(self._squares_kernel)
        if self._members is None:
            return float(np.add.reduce(self._sums[0]))
        return self._per_tensor(0).sum(0)

    def update(self, tick: Tick, k: Scalars, clip_per_tensor: bool) -> None:
        sync, overwrite = tick.events
        mode = sync + 2 * overwrite
        if self._members is None:
            self._only_member[:] = [mode, *[k[name] for name in self.traced.scalars]]
        else:
            self._scalars[0] = np.where(tick.applies, mode, _SKIP)
            for row, name in enumerate(self.traced.scalars, 1):
                self._scalars[row] = k[name]
        if clip_per_tensor:
            with np.errstate(all="ignore"):
                self._segments[0] = tick.gradient_scale(self._per_tensor(0)).ravel()
        if self._sums_kernel:
            self._run(self._sums_kernel)
            for row in range(len(self._sums)):
                self._segments[row + 1] = self._per_tensor(row).ravel()
        self._run(self._update_kernel)
        torch.autograd.graph.increment_version(self._params)

    def _per_tensor(self, row: int) -> np.ndarray:
        return np.add.reduceat(self._sums[row], self._first_chunks).reshape(len(self.indices), -1)

    def _run(self, kernel: int) -> None:
        self._job[0] = 0
        threads.run(kernel, self._job_address, self._parallel)
