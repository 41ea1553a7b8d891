"""Which code generators this process has. Each is imported when it is first needed."""

import contextlib
import contextvars
import functools
import importlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

failures: dict[torch.device, str] = {}
"""The devices on which a kernel did not compile, or did not agree with torch."""
_off = contextvars.ContextVar[Any]("the device whose kernels are off", default=None)


@functools.cache
def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"optiframe_torch.{name}")
    except (ImportError, OSError):
        return None


def cpu_module() -> Any:
    return _optional("step.llvm.target")


def gpu_module(name: str) -> Any:
    return _optional(f"step.triton.{name}")


def gpu_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run there. Triton's interpreter takes CPU tensors."""
    if device.type != ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        return f"on {device.type}"
    if device == _off.get():
        return "its kernels are being tried out"
    return failures.get(device) if gpu_module("target") else "Triton is not installed"


@contextlib.contextmanager
def turned_off(device: torch.device) -> Iterator[None]:
    """Make this thread's steps on a device fall back."""
    token = _off.set(device)
    try:
        yield
    finally:
        _off.reset(token)
