"""Keeps a step whole across a fork, as when A3C starts its workers."""

import os
import threading
import weakref
from typing import Any

is_child = False
"""Whether this process was forked. GNU OpenMP would then wait forever for the parent's threads."""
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
    global is_child
    is_child |= child
    while _taken:
        _taken.pop().release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(child=False),
        after_in_child=lambda: _after_fork(child=True),
    )
