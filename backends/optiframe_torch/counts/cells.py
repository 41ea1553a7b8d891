"""The tensors by which `optimizer.state` shows the counts that are on a device."""

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor


class Cell(Tensor):
    """A view of a table of counts. A write through an ordinary `.data` would leave no trace."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__
    data: Any = property(Tensor.detach, Tensor.data.__set__)
    was_sent = False
    """Whether another process shares this memory."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class CounterCopies:
    """Copies of the run's counters, made when someone uses one, so that a step adds no launch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._table = torch.zeros(0, dtype=dtype, device=device)
        self._blocks: Sequence[Tensor] = ()
        self._seen_version = 0
        self.address: int | None = None
        """The table's address, or None once other processes share the table and write it too."""

    def follow(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        """Copy these blocks of counters into new memory, and return a cell for each row."""
        self._table.data = torch.cat(blocks).to(self._table.dtype)  # This keeps its `_version`.
        self._blocks, self._seen_version = blocks, self._table._version
        self.address = self._table.data_ptr()
        cells = [self._table[row].as_subclass(CounterCell) for row in range(len(self._table))]
        for cell in cells:
            cell.copies = self
        return cells

    @property
    def edited(self) -> bool:
        return bool(self._table._version != self._seen_version)

    def refresh(self, overwrites_edits: bool = False) -> None:
        if self._table.data_ptr() == self.address and (overwrites_edits or not self.edited):
            torch.cat(self._blocks, out=self._table)
            self._seen_version = self._table._version


class CounterCell(Cell):
    copies: CounterCopies

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.data_ptr:  # Each step calls `data_ptr`, which needs no refresh.
            for argument in (*args, *(kwargs or {}).values()):
                for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                    if isinstance(item, CounterCell):
                        item.copies.refresh()
        return Cell.__torch_function__(func, types, args, kwargs or {})


def _sent(cell: Cell) -> tuple[Any, ...]:
    """Let multiprocessing share a count as it shares any tensor. An ordinary pickle copies it."""
    plain, cell.was_sent = cell.detach(), True
    if isinstance(cell, CounterCell):
        cell.copies.address = None
    torch.autograd.graph.increment_version(plain)  # This makes its optimizer look at the count.
    return _received, reduce_tensor(plain)


def _received(rebuild: Any, arguments: tuple[Any, ...]) -> Cell:
    cell: Cell = rebuild(*arguments).as_subclass(Cell)
    cell.was_sent = True
    return cell


ForkingPickler.register(Cell, _sent)
ForkingPickler.register(CounterCell, _sent)
