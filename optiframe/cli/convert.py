"""Translate an optimizer's config to another library or to a spec, and report any differences."""

import argparse
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from optiframe.errors import OptiframeWarning, SpecError
from optiframe.spec import Spec, files

_OWN = "optiframe"
_TARGETS = (
    *(_OWN, "torch", "keras", "keras2", "tfa", "optax"),
    *("tensorforce", "tensorforce0.6", "d3rlpy"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="the config to read: a JSON, YAML or TOML file, a saved Keras model, a model card, "
        "or the name of a preset",
    )
    parser.add_argument(
        "--from",
        dest="source",
        choices=(*_TARGETS, "transformers"),
        help="the library that the file is written for, where optiframe means a spec "
        "(default: inferred from the file)",
    )
    parser.add_argument(
        "--to",
        dest="target",
        choices=_TARGETS,
        default=_OWN,
        help="the library to write a config for (default: %(default)s, which writes a spec)",
    )
    parser.add_argument(
        "--select",
        metavar="KEY",
        help="the optimizer to read from a file that has several, as its path or as words of its "
        "path (default: the file's only optimizer)",
    )
    parser.add_argument(
        "--lr",
        type=float,
        help="the learning rate, for a file that leaves it to its program "
        "(default: the rate in the file)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        help="the length of the schedule, for a file that leaves it to its program, in updates or "
        "in epochs as the scheduler is stepped (default: the length in the file)",
    )
    parser.add_argument(
        "--interval",
        choices=("step", "epoch"),
        help="whether the file's torch scheduler is stepped after each update or after each epoch "
        "(default: inferred from the file)",
    )
    parser.add_argument(
        "--partial",
        action="store_true",
        help="read the file even if keys that change the updates must be left out, and list those "
        "keys (default: refuse such a file)",
    )
    parser.add_argument(
        "-o",
        "--output",
        help="write the config to this JSON, YAML or TOML file (default: print it as JSON)",
    )
    parser.add_argument(
        "--nearest",
        action="store_true",
        help="write the closest config if the target library has no exact one "
        "(default: write nothing, and exit with status 1)",
    )


def run(args: argparse.Namespace) -> int:
    from optiframe.dialects import outgoing, registry

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptiframeWarning)
        spec, source = _read(args)
    for note in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"note: {note}", file=sys.stderr)
    if args.target == _OWN:
        return _emit(spec.to_dict(), args.output)
    dialect = registry.DIALECTS[args.target]
    if source != _OWN:
        # Libraries differ on a non-finite gradient. That gets a note, and is no reason to refuse.
        habits = ["raise" if "tensorforce" in x else "ignore" for x in (source, args.target)]
        if habits[0] != habits[1]:
            print("note: only Tensorforce stops at a non-finite gradient.", file=sys.stderr)
        spec = outgoing.changed(spec, on_nonfinite=habits[1])
    try:
        config, lacks, notes = outgoing.translate(spec, dialect)
    except SpecError as error:
        print(error, file=sys.stderr)
        return 1
    if lacks:
        print(outgoing.lacking(dialect.title, lacks), file=sys.stderr)
    for note in (*notes, *dialect.caveats(spec)):
        print(f"note: {note}.", file=sys.stderr)
    if lacks and not args.nearest:
        print(
            f"Pass --nearest for the closest config, or --to {_OWN} for a spec that runs "
            "exactly on torch, Keras and JAX.",
            file=sys.stderr,
        )
        return 1
    return _emit(config, args.output)


def _read(args: argparse.Namespace) -> tuple[Spec, str]:
    """The file's spec, and the library that it is written for."""
    from optiframe.dialects.incoming import read_any
    from optiframe.dialects.questions import Answers

    answers = Answers(args.source, args.select, args.lr, args.steps, args.interval, args.partial)
    spec, dialect, is_inferred = read_any(args.file, answers)
    if is_inferred:
        print(f"note: read in the dialect {dialect}.", file=sys.stderr)
    return spec, dialect or _OWN


def _emit(config: Mapping[str, Any], output: str | None) -> int:
    if output:
        files.write(config, output)
    else:
        print(files.dumps(config, ".json"), end="")
    return 0
