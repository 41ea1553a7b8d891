"""Marks a schedule's current value in `param_groups`. An unmarked value there was written.

An optimizer saves a marked value as None, which also reads as "follow the schedule".
"""

from typing import Any

import torch
from torch import Tensor

from optiframe.base.ops import Array, known


class _Number(float):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return float, (float(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Tensor(Tensor):
    """A schedule's value for an ensemble, or on a device, where reading a number would stall."""

    __torch_function__: Any = torch.nn.Parameter.__torch_function__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return shown(self.clone())


def shown(value: Array) -> Any:
    return _Number(value) if known(value) else torch.as_tensor(value).as_subclass(_Tensor)


def is_shown(value: Any) -> bool:
    return value is None or isinstance(value, (_Number, _Tensor))


def hidden(value: Any) -> Any:
    """A group's value as it is saved."""
    return tuple(map(hidden, value)) if type(value) is tuple else None if is_shown(value) else value
