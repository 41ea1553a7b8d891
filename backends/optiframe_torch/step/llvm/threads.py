"""Runs a kernel on torch's own OpenMP threads.

They are already awake after the backward pass; a pool of ours would fight them for the cores.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

from optiframe.base import interrupts
from optiframe_torch import forks


@functools.cache
def _parallel() -> Any:
    """`GOMP_parallel` of the runtime that torch links, which LLVM's and Intel's also export."""
    # Windows looks only in the named library, and not in those that it links.
    for library in (torch._C.__file__, *Path(torch.__file__).parent.glob("lib/lib*omp*.dll")):
        with contextlib.suppress(OSError, AttributeError):
            function = ctypes.CDLL(str(library)).GOMP_parallel
            function.restype = None
            return function
    return None


def runner(kernel: int, job: Any, is_large: bool) -> Callable[[], None]:
    """A function that runs the code at `kernel` on the array `job`, in all threads if it pays."""
    address, code = ctypes.c_void_p(job.ctypes.data), ctypes.c_void_p(kernel)
    alone = functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel), address)
    together = _parallel() or _in_python_threads

    def run() -> None:
        # Use all threads, since OpenMP restarts them whenever their number changes.
        if not forks.is_child and (threads := torch.get_num_threads()) > 1:
            together(code, address, threads, 0)
        else:
            alone()

    return run if is_large else alone


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "optiframe")


def _in_python_threads(code: Any, address: Any, threads: int, _: int) -> None:
    """Stands in for `GOMP_parallel` where torch's runtime has none. The kernel releases the GIL."""
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.value)
    with interrupts.deferred():
        others = [_pool(threads - 1).submit(function, address) for _ in range(threads - 1)]
        function(address)
        wait(others)
