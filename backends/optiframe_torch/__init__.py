"""optiframe for torch."""

import importlib
from typing import TYPE_CHECKING, Any

from optiframe.backend import load

if TYPE_CHECKING:
    from optiframe_torch.optimizer import Optimizer

__all__ = ["Optimizer"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Finding backends imports this package, which must not import torch.
        if name == "Optimizer":
            load("torch")
            return importlib.import_module("optiframe_torch.optimizer").Optimizer
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
