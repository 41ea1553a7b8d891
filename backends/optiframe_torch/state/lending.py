"""Putting the average into the parameters for `averaged()`, and the training weights back.

The average is written into each parameter's own memory, where CUDA graphs, FSDP and older views
look. The parameter then moves to a copy of it. So a view that is taken inside the block, as by
`model.state_dict()`, still holds the average afterwards.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe_torch import sharding


@dataclasses.dataclass
class Kept:
    param: Tensor
    weights: Tensor | None
    """A copy of the training weights. It is None for a frozen parameter, or another rank's."""
    home: Tensor | None
    """A view of the parameter's own memory, if it is to move."""

    @classmethod
    def of(cls, param: Tensor, is_ours: bool, changes: bool) -> "Kept":
        is_plain = type(param) in (Tensor, torch.nn.Parameter) and param.layout == torch.strided
        home = param.detach() if changes and is_plain and param.data_ptr() else None
        return cls(param, param.detach().clone() if is_ours and changes else None, home)

    @property
    def is_shared(self) -> bool:
        """Whether other processes may be training the parameter. Its memory is then left alone."""
        return self.home is not None and self.home.is_cpu and self.home.is_shared()

    @property
    def is_home(self) -> bool:
        return self.home is not None and self.home.data_ptr() == self.param.data_ptr()


def move_out(every: Sequence[Kept]) -> None:
    """Move parameters to copies. Those that share a block, as a GPU RNN's do, share its copy."""
    copies: dict[int, Any] = {}
    for kept in every:
        if (home := kept.home) is not None:
            block = home.untyped_storage()
            if block.data_ptr() not in copies:
                copies[block.data_ptr()] = block.clone()
            place = copies[block.data_ptr()], home.storage_offset(), home.shape, home.stride()
            kept.param.data = home.new_empty(0).set_(*place)


def move_back(every: Sequence[Kept]) -> None:
    """A parameter that the host has given another dtype or device meanwhile stays there."""
    for kept in every:
        param, home = kept.param, kept.home
        if home is not None and (param.dtype, param.device) == (home.dtype, home.device):
            param.data = home
            torch.autograd.graph.increment_version(param)  # A graph may have saved the average.


def copy_shards(module: Any, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A hook for `state_dict`. A DTensor cannot move, so the state dict gets a copy of it."""
    for key, value in saved.items():
        if key.startswith(prefix) and sharding.is_sharded(value):
            saved[key] = value.clone()
