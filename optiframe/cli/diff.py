"""Run two optimizers on the same gradients, and report whether and why their updates differ."""

import argparse
import contextlib
import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import msgspec

from optiframe.errors import suggestion

_SIDE = "a spec, a preset, a config file, or FILE.py:NAME for an optimizer in your code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help=f"the original optimizer: {_SIDE}")
    parser.add_argument(
        "b", help=f"the ported optimizer, which the suggested fixes change: {_SIDE}"
    )
    parser.add_argument(
        "--model",
        metavar="FILE.py:NAME",
        action="append",
        help="the model whose parameter names and shapes to use, or a function that makes it. "
        "Give the flag twice for one model on each side (default: a torch optimizer's own "
        "parameters, or else a small built-in network)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=50,
        help="the number of first steps that run at the model's full size, before the comparison "
        "goes on with a small model (default: %(default)s)",
    )
    parser.add_argument(
        "--horizon",
        type=int,
        help="the number of steps that the comparison must cover (default: the whole run)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-5,
        help="the largest gap between the weights that counts as agreement, as a share of the "
        "distance that they move (default: %(default)g)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON (default: print it as text)"
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="draw the gaps and their causes in this image file (default: no plot)",
    )


def run(args: argparse.Namespace) -> int:
    with _running_user_code():
        verdict = _verdict(args)
    if not args.json:
        print(*verdict.report.verdict_lines(), sep="\n", flush=True)
    elif not verdict.report.passed:
        print(verdict.report.place, file=sys.stderr, flush=True)
    with _running_user_code():
        report = verdict.explained()
    if args.json:
        print(msgspec.json.encode(report.to_dict()).decode())
    else:
        for line in report.cause_lines():
            print(line)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.passed else 1


@contextlib.contextmanager
def _running_user_code() -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # The user's code may print.
            yield
    except (ValueError, ImportError, OSError):
        raise
    except SystemExit as error:  # Its status would pass for a verdict.
        raise ValueError(
            "your code exits before there is a verdict. Put what it runs as a script under "
            'if __name__ == "__main__".'
        ) from error
    except Exception as error:  # Status 1 would say that the sides differ.
        traceback.print_exc()
        raise ValueError(error) from error


def _verdict(args: argparse.Namespace) -> Any:
    from optiframe.compare.verdict import Verdict

    code = _Code()
    a, b = (code.named(x) if _names_code(x) else x for x in (args.a, args.b))
    models = [code.named(x) for x in args.model or ()]
    if len(models) > 2:
        raise ValueError("--model: give one for both sides, or one for each")
    models = [x() if inspect.isfunction(x) or inspect.isclass(x) else x for x in models]
    params = tuple(models) if len(models) == 2 else next(iter(models), None)
    return Verdict(a, b, params, args.steps, args.tolerance, None, False, args.horizon)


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
