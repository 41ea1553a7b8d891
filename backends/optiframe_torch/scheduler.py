"""A scheduler for hosts that ask one for the rate, while the spec does the scheduling."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optiframe.hosted import innermost
from optiframe.state import life
from optiframe_torch.optimizer import Optimizer


class SpecScheduler(LRScheduler):
    """A scheduler that only reports: `get_last_lr` gives each group's rate under the spec."""

    def __init__(self, optimizer: Any) -> None:
        if not isinstance(innermost(optimizer), Optimizer):
            raise TypeError(f"expected the result of to_torch, got a {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, -1  # torch's constructor edits the groups.
        self.step()

    def step(self, epoch: int | None = None) -> None:
        """Note the rate of the coming update, which is what torch's schedulers report."""
        self.last_epoch += 1
        self._last_lr = self.get_lr()

    def get_lr(self) -> list[float]:
        optimizer = innermost(self.optimizer)
        return [life.next_rate(optimizer.storage, n) for n in range(len(optimizer.param_groups))]
