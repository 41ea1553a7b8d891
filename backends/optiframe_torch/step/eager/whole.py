"""The chain on whole tensors, with their shards gathered. Those of one shape run as one stack.

Every slot is written in place, and no value is read, so a CUDA graph can capture it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import known
from optiframe.params import ParamInfo
from optiframe.plan.plan import Cohort
from optiframe.rules import Scalars, Slots
from optiframe.step import elementwise
from optiframe.step.recording import GRADIENT, PARAM
from optiframe.step.scalars import ParamScalars
from optiframe_torch import batching, ops, sharding
from optiframe_torch.ops import TorchOps

shares = elementwise.shares


def updated(
    xp: TorchOps, cohort: Cohort, info: ParamInfo, p: Tensor, g: Tensor, s: Slots, *rest: Any
) -> Slots:
    """The new values of the arrays that change."""
    u = elementwise.update(xp, cohort, info, p, g, s, *rest)
    names = {id(x): name for name, x in (s | {PARAM: p}).items()}
    return {names[id(place)]: x for place, x in writes(p, s, u.param(xp), u.new)}


def stacked(
    function: Callable[..., Scalars],
    cohort: Cohort,
    info: ParamInfo,
    arrays: Sequence[Slots],
    scalars: ParamScalars,
    members: int | None,
) -> Slots:
    """`function`'s results for each member of each parameter, stacked in their first axis.

    A scalar is a number, or an array of shape (), (members,) or (parameters, members or 1).
    """
    like, count = arrays[0][PARAM], len(arrays) * (members or 1)
    xp, values = TorchOps(like.device, vmapped=count > 1), {}
    for name in arrays[0]:
        parts = [sharding.whole(each[name]) for each in arrays]
        parts = parts if members else [x[None] for x in parts]
        values["s", name] = torch.cat(parts) if parts[1:] else parts[0]
    for table, given in (("k", scalars.k), ("flags", scalars.flags)):
        for name, x in given.items():
            if not (known(x) or isinstance(x, Tensor)):
                x = torch.from_numpy(np.array(x))
                x = x.to(xp.wide) if x.is_floating_point() else x
            if not known(x):
                x = x.to(like.device).expand(len(arrays), members or 1).reshape(-1)
            values[table, name] = x

    def one(own: dict[Any, Any]) -> Scalars:
        s, k, flags = ({n: x for (t, n), x in own.items() if t == of} for of in ("s", "k", "flags"))
        results = function(xp, cohort, info, s.pop(PARAM), s.pop(GRADIENT), s, k, flags)
        return {name: xp.convert(x, like) if known(x) else x for name, x in results.items()}

    with ops.without_autocast(like.device.type):
        return dict(batching.over_stacks(one, values, count))


def write(places: Sequence[Tensor], stack: Tensor) -> None:
    pairs = zip(places, stack.chunk(len(places)), strict=True)
    values = [sharding.placed_like(x.reshape(place.shape), place) for place, x in pairs]
    if places[1:]:
        torch._foreach_copy_(places, values)
    else:
        places[0].copy_(values[0])


def writes(p: Tensor, s: Slots, param: Tensor | None, new: Slots) -> list[tuple[Tensor, Tensor]]:
    """Pairs of a tensor and the value to write to it.

    A rule may return one of its inputs as another slot. An earlier write would spoil that value, so
    it is copied.
    """
    inputs = set(map(id, (p, *s.values())))
    pairs = [*((s[name], x) for name, x in new.items()), (p, p if param is None else param)]
    return [(place, x.clone() if id(x) in inputs else x) for place, x in pairs if x is not place]
