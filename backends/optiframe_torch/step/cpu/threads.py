"""Runs a kernel on torch's own OpenMP threads.

They are already awake after the backward pass; a pool of ours would fight them for the cores.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_forked = False
_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_registering = threading.Lock()
_taken: list[Any] = []


def step_lock() -> Any:
    """A lock that a fork waits for, so that the child finds it free and the state whole."""
    lock = threading.RLock()
    with _registering:
        _locks.add(lock)
    return lock


def _before_fork() -> None:
    _registering.acquire()
    _taken[:] = list(_locks)
    for lock in _taken:
        lock.acquire()


def _after_fork(child: bool) -> None:
    global _forked
    _forked |= child  # GNU OpenMP waits forever for the parent's threads in a forked child.
    while _taken:
        _taken.pop().release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )


@functools.cache
def _parallel() -> Any:
    """`GOMP_parallel` of the runtime that torch links, which LLVM's and Intel's also export."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.restype = None
    return function


def runner(kernels: Sequence[int], job: Any, parallel: bool) -> Callable[..., None]:
    """A function that runs each kernel on `job`, an array whose first word counts claimed chunks.

    With `rewinds=False` a lone kernel goes on from that count, so running it twice does no harm.
    """
    words, address = job.data, ctypes.c_void_p(job.ctypes.data)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    entries = [(function(kernel), ctypes.c_void_p(kernel)) for kernel in kernels]
    together = _parallel() if parallel else None

    def run(rewinds: bool = True) -> None:
        for alone, code in entries:
            if rewinds:
                words[0] = 0
            # Use all threads, since OpenMP restarts them whenever their number changes.
            if together and not _forked and (threads := torch.get_num_threads()) > 1:
                together(code, address, threads, 0)
            else:
                alone(address)

    return run
