"""The `optiframe` command. Each module here is a subcommand, with `add_arguments` and `run`."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

import optiframe

_START = "`optiframe list` names the rules and presets. Then try `optiframe diff adam adamw`."


def subcommands() -> dict[str, ModuleType]:
    names = (found.name for found in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 for a failed check and 2 for bad input."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its banner ignores the log level.
    parser = argparse.ArgumentParser(prog="optiframe", description=optiframe.__doc__, epilog=_START)
    parser.add_argument("--version", action="version", version=optiframe.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in subcommands().items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, ImportError, OSError) as error:
        print(f"optiframe: {error}", file=sys.stderr)
        return 2
