"""Turns generated source into a Triton kernel, and launches it."""

import functools
import hashlib
import linecache
from typing import Any

import torch
import triton
from torch import Tensor

from optiframe_torch.step.triton import functions

OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
"""Without fused multiply-adds, each element rounds as it does on the CPU."""


@functools.cache
def kernel(source: str) -> Any:
    name = f"<optiframe kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source back through `inspect`.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = dict(vars(functions))
    exec(compile(source, name, "exec"), scope)  # The source holds no text of a spec.
    return triton.jit(scope["kernel"])


def launch(source: str, grid: tuple[int, ...], *tables: Tensor) -> None:
    """Launch a kernel on the current stream of the tables' device."""
    device = tables[0].device
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel(source)[grid](*tables, **OPTIONS)
