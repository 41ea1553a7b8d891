"""Keeps torch's schedulers on their curves when a run resumes under a new rate."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optiframe.base.fields import plain
from optiframe_torch.state.param_groups.options import Group


def starts(groups: Sequence[Group]) -> dict[int, float]:
    """The rate that a scheduler started from, for each group that has one."""
    rates = {number: plain(group.get("initial_lr")) for number, group in enumerate(groups)}
    return {number: rate for number, rate in rates.items() if isinstance(rate, (int, float))}


def rebase(old_starts: Mapping[int, float], optimizer: Any) -> None:
    """Give schedulers the new starting rate, before the first step after a load. Their state loads
    after ours and brings back the old rate, and an optimizer does not know its schedulers."""
    groups = optimizer.param_groups
    for scheduler in (x for x in gc.get_objects() if issubclass(type(x), LRScheduler)):
        held = vars(scheduler)
        if getattr(held.get("optimizer"), "param_groups", ()) is not groups:
            continue
        for number, old in old_starts.items():
            if held.get("base_lrs") and plain(held["base_lrs"][number]) == old:
                new = held["base_lrs"][number] = groups[number]["initial_lr"]
                if tops := held.get("max_lrs"):  # CyclicLR would climb back to its old top.
                    held["max_lrs"] = [*tops]
                    held["max_lrs"][number] = tops[number] * (new / old)
