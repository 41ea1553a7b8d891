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


def update(
    cohort: Cohort,
    info: ParamInfo,
    arrays: Sequence[Slots],
    scalars: ParamScalars,
    members: int | None,
) -> None:
    def updated(xp: TorchOps, cohort: Cohort, info: ParamInfo, p: Tensor, *rest: Any) -> Slots:
        u = elementwise.update(xp, cohort, info, p, *rest)
        return changed(rest[1] | {PARAM: p}, u.new | {PARAM: u.param(xp)})

    results = run(updated, cohort, info, arrays, scalars, members)
    # The stacks of several parameters are copies, so only a single one can be aliased.
    for name, stack in set_apart(results, arrays[0]).items():
        places = [each[name] for each in arrays]
        pairs = zip(places, stack.split(members or 1), strict=True)
        values = [sharding.placed_like(x.reshape(place.shape), place) for place, x in pairs]
        if places[1:] and not any(x.is_neg() or sharding.is_sharded(x) for x in places):
            torch._foreach_copy_(places, values)
        else:
            for place, value in zip(places, values, strict=True):
                place.copy_(value)


def changed(old: Slots, new: Slots) -> Slots:
    return {name: x for name, x in new.items() if x is not old[name]}


def set_apart(values: Slots, old: Slots) -> Slots:
    """The values, with a copy of each that lies in an array which they will overwrite."""
    overwritten = {_memory(old[name]) for name in values}
    return {name: x.clone() if _memory(x) in overwritten else x for name, x in values.items()}


def _memory(x: Tensor) -> int:
    return sharding.local(x).untyped_storage().data_ptr()


def run(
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
