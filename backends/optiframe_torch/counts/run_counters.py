"""The run's counters as `optimizer.state` shows them: a tensor for each, in one of the entries.

A step works on a copy of its own, which it then shows. So the run outlasts a host that zeroes or
deletes the entry, as one that resets a layer does.
"""

import functools
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.plan.plan import IN_A_ROW, Counters
from optiframe.state import progress

RUN = "run_counters"
"""The key of a dict of all counters, as a load hands them over."""
PREFIX = f"{RUN}."
"""Starts each counter's key. torch.distributed.checkpoint names that dict's items the same way."""
RUN_STEP = f"{PREFIX}step"


def shown_names(counters: Counters) -> list[str]:
    """The counters in `state`. torch.distributed.checkpoint refuses a file that lacks any key."""
    return [name for name in counters if name != IN_A_ROW]


def is_counter(key: Any) -> bool:
    return isinstance(key, str) and (key == RUN or key.startswith(PREFIX))


def counters_in(entry: Mapping[str, Any]) -> Counters:
    """An entry's counters as Python numbers, whether it has one key for each or a dict of all."""
    found = {key.removeprefix(PREFIX): x for key, x in entry.items() if is_counter(key)}
    found |= found.pop(RUN, {})
    return {n: progress.to_python(x) for n, x in found.items() if not getattr(x, "is_meta", False)}


def are_wiped(counters: Counters) -> bool:
    """Whether a host has zeroed the whole entry. Then even the last rate is 0."""
    return not any(np.any(value) for value in counters.values())


def holder(params: Sequence[Tensor]) -> int:
    """The parameter that holds the counters. Distributed checkpoints restore only trained ones."""
    return next((index for index, param in enumerate(params) if param.requires_grad), 0)


class ShownCounters:
    """The counters' tensors on the CPU. Writing and comparing them as bytes keeps a step quick."""

    def __init__(self, counters: Counters, lead: tuple[int, ...]) -> None:
        names = shown_names(counters)
        self.memory = bytearray(8 * len(names) * int(np.prod(lead)))
        self._view = memoryview(self.memory)
        self.written = bytes(self.memory)
        """What `memory` holds unless a host has edited it."""
        rows = np.frombuffer(self.memory).reshape(len(names), *lead)
        self.tensors = {name: torch.from_numpy(rows[at, ...]) for at, name in enumerate(names)}
        self._values = operator.itemgetter(*names)
        self._packed: Any = struct.Struct(f"{len(names)}d").pack
        if lead:
            self._packed = functools.partial(_packed_members, lead)
        self.show(counters)

    def show(self, counters: Counters) -> None:
        self.written = self._view[:] = self._packed(*self._values(counters))

    @property
    def edited(self) -> bool:
        return self.memory != self.written


def _packed_members(lead: tuple[int, ...], *values: Any) -> bytes:
    rows = np.empty((len(values), *lead))
    for position, value in enumerate(values):
        rows[position] = value
    return rows.tobytes()
