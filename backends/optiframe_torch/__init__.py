"""optiframe for torch."""

from typing import TYPE_CHECKING, Any

from optiframe import backends

if TYPE_CHECKING:
    from optiframe_torch.optimizer import Optimizer

__all__ = ["Optimizer"]


def __getattr__(name: str) -> Any:
    # Finding backends imports this package, which must not import torch.
    if name == "Optimizer":
        return backends.load("torch").part("optimizer").Optimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
