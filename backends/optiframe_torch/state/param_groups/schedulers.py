"""Keeps torch's schedulers on their curves when a run resumes under a new rate."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from optiframe.base.fields import plain
from optiframe_torch.state.param_groups.options import Group


def starts(groups: Sequence[Group]) -> dict[int, float]:
    """The rate that a scheduler started from, for each group that has one."""
    rates = {number: plain(group.get("initial_lr")) for number, group in enumerate(groups)}
    return {number: rate for number, rate in rates.items() if isinstance(rate, (int, float))}


def rebase(old_starts: Mapping[int, float], groups: Sequence[Group]) -> None:
    """Give the groups' schedulers the new starting rates. A second call changes nothing more.

    A scheduler's state loads after ours and brings back the old rate, and an optimizer does not
    know its schedulers. So this runs before the next step or save, and searches for them.
    """
    for scheduler in (x for x in gc.get_objects() if issubclass(type(x), LRScheduler)):
        held = vars(scheduler)
        if getattr(held.get("optimizer"), "param_groups", ()) is groups and held.get("base_lrs"):
            for number, old in old_starts.items():
                if _is_close(held["base_lrs"][number], old):
                    _rebase(held, number, groups[number], old)


def _rebase(held: dict[str, Any], number: int, group: Group, old: float) -> None:
    new = plain(group["initial_lr"])
    held["base_lrs"][number] = group["initial_lr"]
    if tops := held.get("max_lrs"):  # CyclicLR would climb back to its old top.
        tops[number] = tops[number] * (new / old)
    # The load scaled the whole saved rate, but a cosine scales only what is above its floor.
    floor, last = held.get("eta_min"), plain(held["_last_lr"][number])
    if floor and floor != old and _is_close(group["lr"], last * new / old):
        rate = floor + (last - floor) * (new - floor) / (old - floor)
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _is_close(rate: Any, other: float) -> bool:
    """A rate that is a tensor has only float32's digits."""
    return bool(np.allclose(plain(rate), other, rtol=1e-6, atol=0))
