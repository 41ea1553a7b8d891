"""Spec files and presets. Reading is bounded in size and never runs code."""

import io
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from optiframe.base.atomic import replacing
from optiframe.base.fields import MAX_DEPTH, plain, squash, too_large
from optiframe.errors import SpecError, suggestion
from optiframe.rules import RULES

MAX_BYTES = 1_000_000
ZIP, HDF5 = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"
"""How a saved Keras model begins."""
_ENDINGS = (".json", ".yaml", ".yml", ".toml")
_NO_BREAK = "\N{NO-BREAK SPACE}"
"""Text pasted from a web page is indented with these."""
_TOML_TEXT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'
    r"|'{3}.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^\\"\n])*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)
"""TOML's four kinds of string, and its comments. A dot in these separates nothing."""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*[\w-]+[ \t]*){{{MAX_DEPTH + 1}}}")
_PACKAGE = Path(__file__).parent.parent
# A wheel has the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def presets() -> list[str]:
    """The names of the ready specs."""
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def is_name(source: str | os.PathLike[str]) -> bool:
    """Whether it names a preset or a rule, which come before files."""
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
        if len(raw) > MAX_BYTES:
            raise SpecError("the file is larger than 1 MB, which no spec needs")
        data = parse(raw, Path(path).suffix.lower()) if raw.strip() else None
        if data is None:
            raise SpecError("the file is empty")
        return plain(data)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}: {error}; save the file as UTF-8") from None
    except RecursionError:
        raise SpecError(f"{path}: the spec is nested deeper than {MAX_DEPTH} levels") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise SpecError(f"{path}: {error}") from None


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
    if ending == ".toml":
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
        text = text.replace(_NO_BREAK, " ")
        # The parser needs memory that grows with the square of a dotted key's length.
        if _DEEP_KEY.search(_TOML_TEXT.sub("_", text)):
            raise SpecError(f"the spec is nested deeper than {MAX_DEPTH} levels")
        return msgspec.toml.decode(text)
    if ending == ".json":
        try:
            return json.loads(
                raw.replace(_NO_BREAK.encode(), b" "), object_pairs_hook=_unique, parse_int=_whole
            )
        except json.JSONDecodeError as error:
            raise SpecError(f"not valid JSON: {error}") from None
    from optiframe.spec import strict_yaml  # PyYAML is slow to import.

    return strict_yaml.loads(raw)


def _whole(digits: str) -> int:
    if len(digits) > 1000:  # Python may refuse to read it.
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
        if isinstance(rule := data.get("rule"), Mapping):  # A group's would inherit the spec's.
            data = {**data, "rule": {key: "None" if x is None else x for key, x in rule.items()}}
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    return [_without_nulls(item) for item in data] if isinstance(data, list) else data
