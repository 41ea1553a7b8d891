"""The torch backend's entry point. Importing it does not import torch."""

import importlib
import sys
from types import ModuleType
from typing import Any

from optiframe import trees

FRAMEWORKS = ("torch",)
EXTRA = "torch"


def part(name: str) -> ModuleType:
    return importlib.import_module(f"optiframe_torch.{name}")


def handles(params: Any) -> bool:
    torch = sys.modules.get("torch")
    leaves = trees.flatten(params).values()
    return torch is not None and any(isinstance(x, (torch.nn.Module, torch.Tensor)) for x in leaves)
