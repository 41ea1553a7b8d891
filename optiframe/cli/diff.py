"""Run two optimizers on the same gradients, and tell why they differ."""

import argparse
import contextlib
import inspect
import os
import re
import runpy
import sys
import traceback
from typing import Any

import msgspec

from optiframe.errors import suggestion

_SIDE = "a spec, a preset, a config file, or FILE.py:NAME for an optimizer in your code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help=_SIDE)
    parser.add_argument("b", help="the same; fixes are worded for this side")
    parser.add_argument(
        "--model",
        metavar="FILE.py:NAME",
        action="append",
        help="the model, or a function that makes it; twice for one on each side",
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tolerance", type=float, default=1e-5, help="default: %(default)g")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the gaps and the causes")


def run(args: argparse.Namespace) -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The person's code may print.
            report = _compared(args)
    except (ValueError, ImportError, OSError):
        raise
    except Exception as error:  # Status 1 would say that the sides differ.
        traceback.print_exc()
        raise ValueError(error) from error
    print(msgspec.json.encode(report.to_dict()).decode() if args.json else report)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.passed else 1


def _compared(args: argparse.Namespace) -> Any:
    from optiframe.comparing import compare

    code = _Code()
    a, b = (code.named(x) if _names_code(x) else x for x in (args.a, args.b))
    models = [code.named(x) for x in args.model or ()]
    if len(models) > 2:
        raise ValueError("--model: give one for both sides, or one for each")
    models = [x() if inspect.isfunction(x) or inspect.isclass(x) else x for x in models]
    params = tuple(models) if len(models) == 2 else next(iter(models), None)
    return compare(a, b, params, args.steps, tolerance=args.tolerance)


def _names_code(text: str) -> bool:
    return re.search(r"\.py(:\w*)?$", text) is not None


class _Code:
    """Python files, each run once, so that an optimizer and its model belong together."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, Any]] = {}

    def named(self, text: str) -> Any:
        file, _, name = text.rpartition(":")
        if not (file.endswith(".py") and name):
            raise ValueError(f"{text}: write FILE.py:NAME, with the name of a variable or function")
        path = os.path.abspath(file)
        if path not in self._files:
            sys.path.insert(0, os.path.dirname(path))  # As for a script.
            self._files[path] = runpy.run_path(path)
        if name not in (names := self._files[path]):
            raise ValueError(f"{file} has no {name!r}.{suggestion(name, names)}")
        return names[name]
