"""Keeping Ctrl-C, and other signals that Python handles, from leaving a change half made."""

import _signal as signal  # `signal` wraps each result in an enum, at ten times the cost of a call.
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGHUP")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
"""The signals whose handlers may stop a run or save it. Windows has only the first two."""


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run the handlers of signals after the block, for work that cannot be done twice.

    A signal that comes a second time is handled at once, so a block that hangs can be left.
    """
    arrived: dict[int, Any] = {}
    handlers: dict[int, Any] = {}
    is_open = True

    def note(number: int, frame: Any) -> None:
        if is_open and number not in arrived:
            arrived[number] = frame
        else:
            arrived.pop(number, None)
            handlers[number](number, frame)

    if threading.current_thread() is threading.main_thread():  # Only it runs handlers.
        handlers = {x: handler for x in _SIGNALS if callable(handler := signal.getsignal(x))}
    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        try:
            for number in reversed(handlers):  # SIGINT comes last, so it cannot cut this short.
                signal.signal(number, handlers[number])
        finally:
            is_open = False
        for number, frame in arrived.items():
            handlers[number](number, frame)


def completed(action: Callable[[], Any]) -> None:
    """Run `action` to its end, again if it is interrupted. Raise the interrupt afterwards."""
    try:
        with deferred():
            action()
            action = _nothing
    except (KeyboardInterrupt, SystemExit):
        action()
        raise


def _nothing() -> None:
    pass
