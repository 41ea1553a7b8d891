"""Spec files and presets. Reading is bounded in size and never runs code."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from optiframe.base.atomic import replacing
from optiframe.base.fields import MAX_DEPTH, plain, squash, too_large
from optiframe.errors import SpecError, listed, suggestion
from optiframe.rules import RULES

MAX_BYTES = 1_000_000
ZIP, HDF5 = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
"""The first bytes of a saved Keras model, in its two formats."""
_ENDINGS = (".json", ".yaml", ".yml", ".toml")
_NO_BREAK = "\N{NO-BREAK SPACE}"
"""Text pasted from a web page often has no-break spaces, which look like ordinary ones."""
_TOML_TEXT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'
    r"|'{3}.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^\\"\n])*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
"""TOML's four kinds of string, and its comments. A dot inside them does not separate keys."""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MAX_DEPTH + 1}}}")
_PACKAGE = Path(__file__).parent.parent
# A wheel has the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def presets() -> list[str]:
    """List the presets, which are the ready specs that come with optiframe.

    A preset's name works wherever a spec does, and as the value of a spec's key `extends`.
    [Presets](../spec.md#presets) describes each one.

    Returns:
        The presets' names, in alphabetical order.

    Examples:
        >>> import optiframe
        >>> optiframe.presets()
        ['decision_transformer', 'dqn', 'dreamer', 'gpt2', 'ppo', 'ranger', 'sac']
        >>> optiframe.Spec("dqn").name
        'rmsprop'
    """
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def is_name(source: str | os.PathLike[str]) -> bool:
    """Whether `source` names a preset or a rule. Such a name wins over a file of that name."""
    return isinstance(source, str) and squash(source) in map(squash, [*presets(), *RULES])


def resolve(source: str | os.PathLike[str]) -> Any:
    """The data behind a preset's name, a rule's name or a path."""
    if isinstance(source, str):
        for name in presets():
            if squash(name) == squash(source):
                return read(PRESETS / f"{name}.yaml")
        if squash(source) in map(squash, RULES):
            return {"name": source}
        if re.fullmatch(r"[\w-]+", source) and not os.path.isfile(source):
            raise SpecError(
                f"{source!r} is not a file, a rule or a preset ({', '.join(presets())})."
                + suggestion(source, [*presets(), *RULES])
            )
    return read(source)


def read(path: str | os.PathLike[str]) -> Any:
    """Parse a JSON, YAML or TOML file into plain data. Other endings are read as YAML."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if raw.startswith((ZIP, HDF5)):
            raise SpecError("this is no spec; from_native reads a saved Keras model's optimizer")
        check_size(raw)
        return checked(parse(raw, Path(path).suffix.lower()), raw)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise SpecError(f"{path}: {error}") from None


def check_size(raw: bytes) -> None:
    if len(raw) > MAX_BYTES:
        raise SpecError("the file is larger than 1 MB, which no spec needs")


def write(data: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    text = dumps(data, Path(path).suffix.lower())
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def dumps(data: Mapping[str, Any], ending: str) -> str:
    if ending not in _ENDINGS:
        raise SpecError(f"a spec file must end in one of {', '.join(_ENDINGS)}, got {ending!r}")
    if ending == ".json":
        return json.dumps(data, indent=2) + "\n"
    if ending == ".toml":
        return msgspec.toml.encode(_without_nulls(data)).decode()
    from optiframe.spec import strict_yaml

    return strict_yaml.dumps(data)


def parse(raw: bytes, ending: str) -> Any:
    """Give a file's bytes to the parser for its ending. Pass the result on to `checked`."""
    try:
        data = _parse(raw, ending) if raw.strip() else None
    except UnicodeDecodeError as error:
        raise SpecError(f"{error}; save the file as UTF-8") from None
    except RecursionError:
        raise SpecError(f"the spec is nested deeper than {MAX_DEPTH} levels") from None
    except json.JSONDecodeError as error:
        raise unreadable(f"not valid JSON: {error}", raw) from None
    except (ValueError, msgspec.DecodeError) as error:
        raise unreadable(str(error), raw) from None
    if data is None:
        raise SpecError("the file is empty")
    return data


def _parse(raw: bytes, ending: str) -> Any:
    if ending == ".toml":
        text = raw.decode("utf-8-sig")
        # The parser needs memory that grows with the square of a dotted key's length.
        if _DEEP_KEY.search(_TOML_TEXT.sub("_", text)):
            raise SpecError(f"the spec is nested deeper than {MAX_DEPTH} levels")
        return msgspec.toml.decode(text)
    if ending == ".json":
        return json.loads(raw, object_pairs_hook=_unique, parse_int=_whole)
    from optiframe.spec import strict_yaml  # PyYAML is slow to import.

    return strict_yaml.loads(raw)


def checked(data: Any, raw: bytes) -> Any:
    """The plain form of `data`, which was parsed from `raw`. No key or value has a no-break space.

    YAML takes that space for a letter, so a line that is indented with it leaves its block without
    an error. One that is written as an escape, as in `"\\u00a0"`, is meant and is allowed.
    """
    data = plain(data)
    spaced = next((text for text in _strings(data) if _NO_BREAK in text), None)
    if spaced and _no_break_lines(raw):
        raise unreadable(f"{spaced[:80]!r} has a no-break space", raw)
    return data


def unreadable(problem: str, raw: bytes) -> SpecError:
    """The error for a file that cannot be parsed. It points out the file's no-break spaces."""
    if lines := _no_break_lines(raw):
        problem = (
            f"{problem.rstrip('.')}. A no-break space (U+00A0) does not count as a space; replace "
            f"each with an ordinary one, on line {listed(map(str, lines))}"
        )
    return SpecError(problem)


def _no_break_lines(raw: bytes) -> list[int]:
    lines = raw.decode(json.detect_encoding(raw), "replace").split("\n")
    return [number for number, line in enumerate(lines, 1) if _NO_BREAK in line]


def _strings(data: Any) -> Iterator[str]:
    """Every key and value of plain data that is a string."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, (dict, list, tuple)):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _strings(item)


def _whole(digits: str) -> int:
    if len(digits) > 1000:  # Python may refuse to convert so many digits.
        raise too_large("")
    return int(digits)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise SpecError(f"duplicate key {key!r}")
        data[key] = value
    return data


def _without_nulls(data: Any) -> Any:
    """TOML has no null. Each setting that can be null defaults to it, so it can be left out."""
    if isinstance(data, Mapping):
        # A group's rule would inherit a missing option from the spec's, so its null is spelt out.
        if isinstance(rule := data.get("rule"), Mapping):
            data = {**data, "rule": {key: "None" if x is None else x for key, x in rule.items()}}
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    return [_without_nulls(item) for item in data] if isinstance(data, list) else data
