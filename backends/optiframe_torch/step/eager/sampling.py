"""Takes the samples that reveal replaced weights with torch's operations, where no kernel does.

The number of operations does not grow with the number of tensors, and none waits for a device.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Array, known
from optiframe.params import ParamInfo
from optiframe.plan.plan import SAMPLE, SAMPLE_SIZE, Plan
from optiframe.state import replacement
from optiframe_torch import sharding
from optiframe_torch.ops import TorchOps
from optiframe_torch.slots import fitted_slots, work_dtype


def coordinates(info: ParamInfo, shape: Sequence[int]) -> np.ndarray:
    """A row of coordinates for each sampled element."""
    positions = replacement.positions(info) % math.prod(shape)
    by_axis = np.array(np.unravel_index(positions, shape) if shape else (), int)
    return by_axis.reshape(-1, SAMPLE_SIZE).T


def offsets(info: ParamInfo, param: Tensor, members: int | None) -> list[int]:
    """The sampled elements' offsets from the start of a member's share of the parameter."""
    lead = int(members is not None)
    return list(
        (coordinates(info, param.shape[lead:]) @ np.array(param.stride()[lead:], int)).tolist()
    )


class Sampler:
    """Samples parameters of one dtype, device and sharding. They must not move meanwhile."""

    def __init__(
        self,
        plan: Plan,
        indices: Sequence[int],
        params: Sequence[Tensor],
        members: int | None,
        is_read: bool,
    ) -> None:
        """`is_read` says that Python may read the flags, since all parameters are on the host."""
        self._plan, self._params, self._members = plan, params, members
        self._is_read, self._like = is_read, params[indices[0]]
        self._xp = TorchOps(self._like.device)
        self._views = {i: _views(plan.infos[i], params[i], members) for i in indices}

    def select(self, present: Sequence[bool]) -> bool:
        """Run on the parameters that have a gradient. False if there is none."""
        self._indices = [index for index in self._views if present[index]]
        self._chosen = [view for index in self._indices for view in self._views[index]]
        return bool(self._indices)

    def _elements(self) -> Tensor:
        """The sampled elements' current values, shaped (parameters, members or 1, elements)."""
        found = torch.stack(self._chosen).to(work_dtype(self._like))
        if layout := sharding.layout(self._like):
            found = sharding.summed(found, layout)
        return found.view(len(self._indices), -1, SAMPLE_SIZE)

    @torch.no_grad()
    def look(self, entries: Sequence[dict[str, Any]]) -> dict[int, Array]:
        """By parameter, whether it was replaced. On the host, nothing if none was."""
        self._held = []
        for i in self._indices:
            own = fitted_slots(self._plan, i, self._params[i], entries[i], self._members)
            entries[i][SAMPLE] = own[SAMPLE]
            self._held.append(own[SAMPLE].view(self._members or 1, -1))
        self._found, self._applies = self._elements(), dict[int, Array]()
        self._samples = self._found.new_empty(len(self._held), *self._held[0].shape)
        torch._foreach_copy_(self._samples.unbind(), self._held)
        rounding = replacement.precision(self._like.dtype)
        flags = replacement.is_replaced(self._xp, self._samples, self._found, rounding)
        if self._is_read and not flags.any():
            return {}
        return dict(zip(self._indices, flags.unbind(), strict=True))

    def set_applies(self, indices: Sequence[int], applies: Array) -> None:
        """`applies` is for all of these parameters, or has a row for each."""
        if isinstance(applies, np.ndarray):
            applies = torch.tensor(applies)
        is_shared = known(applies) or applies.ndim < 2
        self._applies |= zip(
            indices, [applies] * len(indices) if is_shared else applies, strict=True
        )

    @torch.no_grad()
    def take(self) -> None:
        """Store the new samples. Call this after the update."""
        xp, like, old = self._xp, self._found, self._samples
        new = torch.full_like(old, replacement.precision(self._like.dtype))
        new[..., replacement.BEFORE], new[..., replacement.LEFT] = self._found, self._elements()
        new[..., replacement.EARLIER] = old[..., replacement.LEFT]
        flags = [self._applies.get(index, True) for index in self._indices]
        if not all(flag is True for flag in flags):
            constants = {x: xp.constant(x, torch.bool, like) for x in (False, True)}
            tensors = (constants[x] if known(x) else x.to(like.device) for x in flags)
            cells = [cell for x in tensors for cell in x.reshape(-1).expand(old.shape[1])]
            new = torch.where(torch.stack(cells).view(*old.shape[:2], 1), new, old)
        torch._foreach_copy_(self._held, new.unbind())


def _views(info: ParamInfo, param: Tensor, members: int | None) -> list[Tensor]:
    """Each sampled element, member by member. One that is in another rank's shard is 0 here."""
    local, numbers = sharding.local(param.detach()), sharding.numbers_in_shard(param)
    within = coordinates(info, param.shape[int(members is not None) :]).tolist()
    every = within if members is None else [[j, *at] for j in range(members) for at in within]
    zero, views = local.new_zeros(()), []
    for at in every:
        pairs = list(zip(at, numbers, strict=True))
        is_here = all(x in along for x, along in pairs)
        views.append(local[tuple(along.index(x) for x, along in pairs)] if is_here else zero)
    return views
