"""Translate an optimizer's config from one library to another, and say where they differ."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

from optiframe.base.fields import invalid
from optiframe.errors import SpecError
from optiframe.spec import Spec, files

_OWN = "optiframe"
_LIBRARIES = (_OWN, "torch", "keras", "keras2", "tfa", "optax", "tensorforce", "d3rlpy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a JSON, YAML or TOML file, or a preset")
    parser.add_argument(
        "--from",
        dest="source",
        choices=_LIBRARIES,
        help="the library that the file is written for (default: its `dialect` key, or a spec)",
    )
    parser.add_argument("--to", dest="target", choices=_LIBRARIES, default=_OWN)
    parser.add_argument("-o", "--output", help="write to this file instead of printing JSON")
    parser.add_argument(
        "--nearest", action="store_true", help="write the nearest config if none is exact"
    )


def run(args: argparse.Namespace) -> int:
    from optiframe.dialects import outgoing, registry

    spec, source = _read(args.file, args.source)
    if args.target == _OWN:
        return _emit(spec.to_dict(), args.output)
    dialect = registry.DIALECTS[args.target]
    if source != _OWN:
        # A foreign config has its library's habit, which is worth a note and no more.
        habits = ["raise" if name == "tensorforce" else "ignore" for name in (source, args.target)]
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


def _read(file: str, source: str | None) -> tuple[Spec, str]:
    """The file's spec, and the library that it is written for."""
    data = files.resolve(file)
    if not isinstance(data, Mapping):
        raise invalid(file, data, "a dict of an optimizer's settings")
    if source is not None:
        if data.get("dialect", source) != source:
            raise SpecError(f"{file}: its dialect is {data['dialect']!r}, but --from is {source!r}")
        data = data if source == _OWN else {**data, "dialect": source}
    try:
        return Spec(data), data.get("dialect") or _OWN
    except SpecError as error:
        raise SpecError(f"{file}: {error}") from None


def _emit(config: Mapping[str, Any], output: str | None) -> int:
    if output:
        files.write(config, output)
    else:
        print(files.dumps(config, ".json"), end="")
    return 0
