"""A scheduler for hosts that ask one for the rate, while the spec does the scheduling."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from optiframe.hosted import innermost
from optiframe.state import life
from optiframe_torch.optimizer import Optimizer


class SpecScheduler(LRScheduler):
    """A torch scheduler that reports the spec's learning rate and changes nothing.

    Some training libraries ask a scheduler for the rate that they log. Give them this one when the
    spec does the scheduling. `get_last_lr()` returns a list with each param group's rate for the
    next update, as of the last call of `step`.

    Args:
        optimizer: The result of `to_torch`, which may be inside a library's wrapper.

    Raises:
        TypeError: `optimizer` is not optiframe's torch optimizer, and does not wrap one.

    Examples:
        >>> import optiframe, optiframe_torch, torch
        >>> lr = {"schedule": "constant", "peak": 0.1, "warmup_steps": 2}
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = optiframe.to_torch({"name": "sgd", "lr": lr}, model)
        >>> scheduler = optiframe_torch.SpecScheduler(optimizer)
        >>> model(torch.ones(2)).sum().backward()
        >>> optimizer.step()
        >>> scheduler.step()
        >>> scheduler.get_last_lr()
        [0.05]
    """

    def __init__(self, optimizer: Any) -> None:
        if not isinstance(innermost(optimizer), Optimizer):
            raise TypeError(f"expected the result of to_torch, got a {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, -1  # torch's constructor edits the groups.
        self.step()

    def step(self, epoch: int | None = None) -> None:
        """Read the rates of the optimizer's next update, for `get_last_lr()` to report.

        The spec's schedule moves with the optimizer's updates, whether or not you call this.

        Args:
            epoch: Ignored. It is accepted because torch's schedulers take it.
        """
        self.last_epoch += 1
        self._last_lr = self.get_lr()

    def get_lr(self) -> list[float]:
        optimizer = innermost(self.optimizer)
        return [life.next_rate(optimizer.storage, n) for n in range(len(optimizer.param_groups))]
