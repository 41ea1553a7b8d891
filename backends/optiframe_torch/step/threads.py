"""Runs a kernel on torch's own OpenMP threads.

They are already awake after the backward pass; a pool of ours would fight them for the cores.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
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
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function


@functools.cache
def _serial(kernel: int) -> Callable[[int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel)


def run(kernel: int, job: int, parallel: bool) -> None:
    # Always the full team: OpenMP ends and restarts threads whenever the team's size changes.
    threads = torch.get_num_threads() if parallel and not _forked else 1
    if threads > 1 and (start := _parallel()):
        start(kernel, job, threads, 0)
    else:
        _serial(kernel)(job)
