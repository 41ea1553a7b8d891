"""Presses Ctrl-C at a chosen line of optiframe's code, so that a test can try each in turn."""

import signal
import sys

import optiframe
import support

_SOURCE = (str(support.ROOT / "optiframe"), str(support.ROOT / "backends"))
assert optiframe.__file__.startswith(_SOURCE)


def at_line(number, action):
    """Runs `action` with a SIGINT before the `number`-th line. Returns how many lines it ran."""
    seen = 0

    def on_line(frame, event, _):
        nonlocal seen
        seen += event == "line"
        if event == "line" and seen == number:
            signal.raise_signal(signal.SIGINT)
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(_SOURCE) else None

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    try:
        sys.settrace(on_call)
        action()
    except KeyboardInterrupt:
        return seen
    finally:
        sys.settrace(tracer)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert not 0 < number <= seen, f"the interrupt at line {number} was lost"
    return seen


def lines_of(action):
    return at_line(0, action)
