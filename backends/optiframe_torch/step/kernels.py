"""Which code generators this process has. Each is imported when it is first needed."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import torch

failures: dict[torch.device, str] = {}
"""The devices on which a kernel did not compile, or did not agree with torch."""


@functools.cache
def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"optiframe_torch.{name}")
    except (ImportError, OSError):
        return None


def cpu_module() -> Any:
    return _optional("step.cpu.launch")


def cpu_sampling() -> Any:
    return cpu_module() and _optional("step.cpu.sampling")


def gpu_module(name: str) -> Any:
    return _optional(f"step.gpu.{name}")


def gpu_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run there. Triton's interpreter takes CPU tensors."""
    if device.type != ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        return f"on {device.type}"
    return failures.get(device) if gpu_module("launch") else "Triton is not installed"
