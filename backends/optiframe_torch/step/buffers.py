"""Moving the averages of a module's buffers with a step, in few operations and without waiting."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base import interrupts
from optiframe.plan.plan import Plan
from optiframe.state import buffer_step, buffers
from optiframe.state.buffer_step import Moment, Move
from optiframe.state.buffer_storage import Named
from optiframe_torch import capture, ops
from optiframe_torch.counts.entries import Entries

FIRST_STEP = "the first step since the averages of the buffers were started"
_JOINED_ELEMENTS = 2**16
"""Buffers up to this size are joined, since they cost more in launches than in memory traffic."""


def following(storage: Any, held: Entries) -> contextlib.ExitStack:
    """Call this before a step, and close the result after it, which moves the averages."""
    if storage.buffers.tentative:
        capture.refuse(FIRST_STEP)
    (averages, live), leaders = buffers.start(storage), buffers.leaders(storage)
    if capture.is_capturing() and any(ops.on_host([x]) for x in live.values()):
        capture.refuse("averaging a buffer that is on the CPU", "Move it to the GPU.")
    plan = storage.plan
    before = _moment(plan, held, leaders)

    def finish() -> None:
        after, written = _moment(plan, held, leaders), storage.groups.written
        if held.device:
            if held.device.settings.written is not written:  # The step was refused.
                return
            written = held.device.settings.for_operations(plan, capture.is_capturing())
        move = buffer_step.move_between(held.xp, plan, before, after, written[0])
        if not move.is_still:
            _apply(storage, move, averages, live)

    ending = contextlib.ExitStack()
    ending.enter_context(interrupts.deferred())
    ending.callback(finish)
    return ending


def _moment(plan: Plan, held: Entries, leaders: Sequence[int]) -> Moment:
    table, counters = held.tallies, dict(held.counters)
    if held.device:  # Its counters change in place.
        counters |= {name: counters[name].clone() for name in ("step", "step_high")}

    def tally(name: str, index: int) -> Any:
        return table.array[table.positions[name], table.places[index]]

    return Moment.of(held.xp, plan, counters, tally, leaders)


@torch.no_grad()
def _apply(storage: Any, move: Move, averages: Named, live: Named) -> None:
    xp, lead = storage.xp, storage.lead
    batches: dict[Any, list[tuple[int, Tensor, Tensor]]] = {}
    for position, (name, x) in enumerate(live.items()):
        key = (x.dtype, x.device) if x.numel() <= _JOINED_ELEMENTS else position
        if x.numel():
            batches.setdefault(key, []).append((position, averages[name], x))
    for batch in batches.values():
        positions, olds, news = zip(*batch, strict=True)
        old, new = (_joined([_as_rows(x, lead) for x in each]) for each in (olds, news))
        sizes = [x.numel() // (storage.members or 1) for x in news]
        own = Move(*(x.to(old.device) if torch.is_tensor(x) else x for x in move[:3]))
        if move.is_per_buffer:
            due, weight = (_per_element(x, positions, sizes, old) for x in own[:2])
            own = Move(due, weight, own.overwrites)
        average, buffer = buffer_step.moved(xp, own, old, new)
        _split_into(olds, average, sizes)
        if move.may_overwrite:
            _split_into(news, buffer, sizes)
    storage.buffers.note(averages)


def _as_rows(x: Tensor, lead: tuple[int, ...]) -> Tensor:
    return x if x.ndim == len(lead) + 1 else x.reshape(*lead, -1)


def _joined(rows: list[Tensor]) -> Tensor:
    return torch.cat(rows, -1) if len(rows) > 1 else rows[0]


def _per_element(values: Any, positions: Sequence[int], sizes: list[int], like: Tensor) -> Any:
    if not torch.is_tensor(values) and (values == values[0]).all():
        return values[0]
    values = torch.as_tensor(values).to(like.device)[..., None]
    pairs = zip(positions, sizes, strict=True)
    return _joined([values[at].expand(*like.shape[:-1], size) for at, size in pairs])


def _split_into(targets: Sequence[Tensor], joined: Tensor, sizes: list[int]) -> None:
    pairs = zip(joined.split(sizes, -1), targets, strict=True)
    torch._foreach_copy_(
        targets, [part if part.ndim == x.ndim else part.reshape(x.shape) for part, x in pairs]
    )
