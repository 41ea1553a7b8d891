"""Typed reading of spec values, with errors that give the path, the value and what is allowed."""

import functools
import math
import numbers
import operator
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from optiframe.base.traced import ArrayZero, Traced, of_array
from optiframe.errors import SpecError, suggestion

Positive = Annotated[float, Meta(gt=0)]
"""The type of a setting that is a finite number above 0, such as an epsilon."""
NonNegative = Annotated[float, Meta(ge=0)]
"""The type of a setting that is a finite number of at least 0, such as a penalty's weight."""
Beta = Annotated[float, Meta(ge=0, lt=1)]
"""The type of a setting that is at least 0 and below 1, such as the decay of a momentum."""
Fraction = Annotated[float, Meta(ge=0, le=1)]
"""The type of a setting that is a number from 0 to 1, both included."""
Count = Annotated[int, Meta(ge=0, le=2**53)]
"""The type of a setting that is a whole number from 0 to 2**53, such as a number of steps."""
PositiveCount = Annotated[int, Meta(ge=1, le=2**53)]
Period = Annotated[int, Meta(ge=1, lt=2**31)]
"""The type of a setting that is a whole number from 1 to 2**31 - 1, such as an interval."""

MAX_DEPTH = 32
MAX_VALUES = 50_000
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_ITEM = rf"\s*(?:{_NUMBER.pattern}|None)\s*"
_TUPLE = re.compile(rf"\(({_ITEM},)+({_ITEM}|\s*)\)")
"""Python's spelling of several numbers, which YAML leaves as a string."""
_TUPLE_SO_FAR = re.compile(rf"\(({_ITEM},)+({_ITEM})?\)?")
SPLIT_TUPLE = " Inside braces YAML splits (a, b) at the comma, so write a list in square brackets."
_LARGEST = int(sys.float_info.max)

T = TypeVar("T", bound="Options")


class SettingError(SpecError):
    """The setting at `path` is wrong. A dialect puts its library's keyword in place of the path."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """A frozen block of typed settings."""

    def check(self) -> None:
        """Refuse settings that contradict each other. By default, nothing is refused.

        optiframe calls this method when it reads a spec, and when you write a setting through
        `hyperparams`. Each setting's own type and range have been checked by then.

        Raises:
            ValueError: Raise this with the reason. The user gets it as a `SpecError`.
        """

    def to_data(self) -> dict[str, Any]:
        return {name: to_data(getattr(self, name)) for name in self.__struct_fields__}


def to_data(value: Any) -> Any:
    """Plain JSON data for a setting."""
    if isinstance(value, Options):
        return value.to_data()
    if isinstance(value, Traced):
        raise SpecError("a traced setting has no value yet, so this spec cannot be written out.")
    if isinstance(value, ArrayZero):
        return 0.0
    return [to_data(item) for item in value] if isinstance(value, tuple) else value


def plain(data: Any) -> Any:
    """Copy any Mapping or sequence into dicts, lists and Python numbers, within size limits."""
    budget = MAX_VALUES

    def copy(value: Any, depth: int, path: str) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise SpecError(f"the spec expands to more than {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise SpecError(f"the spec is nested deeper than {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            items = with_tuples_joined(value).items()
            return {key: copy(item, depth + 1, join(path, key)) for key, item in items}
        if isinstance(value, str) and len(value) < 1000 and _TUPLE.fullmatch(value):
            return [_number(item) for item in value[1:-1].split(",") if item.strip()]
        if isinstance(value, int) and abs(value) > _LARGEST:
            raise too_large(path)
        if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
            return [copy(item, depth + 1, path) for item in value]
        if hasattr(value, "aval"):
            return copy(of_array(value), depth, path)
        if hasattr(value, "tolist") and not callable(value):
            return copy(value.tolist(), depth, path)
        return value

    return copy(data, 0, "")


def with_tuples_joined(data: Mapping[Any, Any]) -> dict[Any, Any]:
    """YAML reads `{betas: (0.9, 0.95)}` as the value "(0.9" and a key "0.95)" without a value."""
    pairs: list[tuple[Any, Any]] = []
    for key in data:
        value = data[key]
        if value is None and pairs and isinstance(start := pairs[-1][1], str):
            text = f"{start},{key}"
            if len(text) < 1000 and _TUPLE_SO_FAR.fullmatch(text):
                key, value = pairs.pop()[0], text
        pairs.append((key, value))
    return dict(pairs)


def too_large(path: str) -> SettingError:
    return SettingError(path or "value", f"too large; no number may exceed {_LARGEST:.1e} in size.")


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def invalid(path: str, value: Any, allowed: str, hint: str = "") -> SettingError:
    if isinstance(value, int) and abs(value) > _LARGEST:  # Python may refuse to print it.
        return too_large(path)
    shown = repr(value)
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return SettingError(path or "spec", f"got {shown}, expected {allowed}.{hint}")


def squash(name: str) -> str:
    """The form in which names are compared: `AdamW`, `adam_w` and `adamw` are one name."""
    return re.sub(r"[-_\s]", "", name).lower()


def spelt_by(value: Any, choices: Iterable[str]) -> str | None:
    """The one of `choices` that `value` spells, if there is one."""
    name = squash(value) if isinstance(value, str) else None
    return next((choice for choice in choices if squash(choice) == name), None)


def choose(value: Any, choices: Iterable[str], path: str) -> str:
    """The one of `choices` that `value` spells, or an error that lists them."""
    choices = list(choices)
    if (choice := spelt_by(value, choices)) is not None:
        return choice
    raise invalid(path, value, "one of " + ", ".join(choices), suggestion(value, choices))


def rename(data: Mapping[str, Any], aliases: Mapping[str, str], path: str) -> dict[str, Any]:
    """Replace alternative spellings of keys; a key given under two spellings is an error."""
    result: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for key, value in data.items():
        name = aliases.get(key, key)
        if name in result:
            raise SettingError(join(path, name), f"given twice, as {spelled[name]!r} and {key!r}.")
        result[name], spelled[name] = value, key
    return result


def refuse_unknown(data: Mapping[str, Any], allowed: Iterable[str], path: str, owner: str) -> None:
    allowed = list(allowed)
    for key, value in data.items():
        if key not in allowed:
            expected = f"no such key: {owner} takes {', '.join(allowed)}"
            is_split = value is None and str(key).endswith(")")
            hint = SPLIT_TUPLE if is_split else suggestion(key, allowed)
            raise invalid(join(path, key), value, expected, hint)


def read(value: Any, kind: Any, path: str) -> Any:
    """Convert `value` to the annotated type `kind`."""
    return _read(value, type_of(kind), path)


def type_of(kind: Any) -> inspect.Type:
    """msgspec's description of an annotation, without its metadata."""
    info = kind if isinstance(kind, inspect.Type) else _type_info(kind)
    return info.type if isinstance(info, inspect.Metadata) else info


def member_for(value: Any, kind: inspect.Type) -> inspect.Type:
    """The member of a union that `value` is meant as. One member may be a list, and one None."""
    members = map(type_of, getattr(kind, "types", [kind]))
    kinds = [x for x in members if not isinstance(x, inspect.NoneType)]
    is_list, lists = isinstance(value, (list, tuple)), (inspect.TupleType, inspect.VarTupleType)
    return next((x for x in kinds if isinstance(x, lists) == is_list), kinds[0])


def read_options(cls: type[T], data: Any, path: str, owner: str = "", **ready: Any) -> T:
    """Build `cls` from a dict. `ready` holds the fields that the caller has read itself."""
    owner = owner or path
    if not isinstance(data, Mapping):
        raise invalid(path, data, f"a dict with the keys {', '.join(cls.__struct_fields__)}")
    refuse_unknown(data, cls.__struct_fields__, path, owner)
    values = dict(ready)
    for field in fields_of(cls):
        if field.name in ready:
            continue
        if field.name in data:
            values[field.name] = read(data[field.name], field.type, join(path, field.name))
        elif field.required:
            allowed = describe(_type_info(field.type))
            raise SettingError(join(path, field.name), f"missing; {owner} needs {allowed}.")
    options = cls(**values)
    try:
        options.check()
    except ValueError as error:
        raise SettingError(path or owner, f"{error}.") from None
    return options


fields_of = functools.cache(msgspec.structs.fields)
_type_info = functools.cache(inspect.type_info)


def _read(value: Any, info: inspect.Type, path: str) -> Any:
    hint = ""
    match info:
        case inspect.UnionType():
            other = member_for(value, info)
            is_word = isinstance(value, str) and not isinstance(other, inspect.StrType)
            if info.includes_none and (value is None or (is_word and value == "None")):
                return None
            return _read(value, other, path)
        case inspect.Metadata(type=inner):
            return _read(value, inner, path)
        case inspect.LiteralType(values=values) if isinstance(values[0], str):
            return choose(value, map(str, values), path)
        case inspect.LiteralType(values=values) if type(value) is int and value in values:
            return value
        case inspect.FloatType() | inspect.IntType():
            number = _number(value)
            if number is not None and _within(number, info):
                if isinstance(info, inspect.FloatType):
                    return float(number)
                if number == int(number):
                    return int(number)
            if isinstance(value, str) and "," in value:
                hint = " Write numbers with a decimal point and no comma."
            elif number is not None and info.le == 2**53 < number:
                hint = f" The largest count is 2**53, or {2**53}."
            elif number is None and isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
                raise too_large(path)
        case inspect.BoolType():
            if isinstance(value, bool):
                return value
            if isinstance(value, str) and value.strip().lower() in ("true", "false"):
                return value.strip().lower() == "true"
        case inspect.StrType() if isinstance(value, str):
            return value
        case inspect.VarTupleType(item_type=item) if isinstance(value, (list, tuple)):
            return tuple(_read(x, item, f"{path}[{i}]") for i, x in enumerate(value))
        case inspect.TupleType(item_types=items):
            if isinstance(value, (list, tuple)) and len(value) == len(items):
                return tuple(_read(x, items[i], f"{path}[{i}]") for i, x in enumerate(value))
            hint = " Write a list in square brackets." if isinstance(value, str) else ""
    if isinstance(value, Traced):
        hint = " It cannot be traced: in inject_hyperparams, name it in static_args."
    raise invalid(path, value, describe(info), hint)


def _number(value: Any) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)  # YAML 1.1 reads 1e-3 as a string.
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    try:
        if not math.isfinite(value):
            return None
    except OverflowError:
        return None
    return value if type(value) is int else float(value)  # A float would round 2**53 + 1 down.


_BOUNDS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}


def _within(number: float, info: inspect.Type) -> bool:
    limits = ((name, getattr(info, name)) for name in _BOUNDS)
    return all(limit is None or getattr(operator, name)(number, limit) for name, limit in limits)


def describe(info: inspect.Type) -> str:
    match info:
        case inspect.FloatType() | inspect.IntType():
            noun = "a finite number" if isinstance(info, inspect.FloatType) else "a whole number"
            limits = ((sign, getattr(info, name)) for name, sign in _BOUNDS.items())
            bounds = [f"{sign} {limit}" for sign, limit in limits if limit not in (None, 2**53)]
            return f"{noun} {' and '.join(bounds)}".strip()
        case inspect.TupleType(item_types=items):
            return f"a list of {len(items)} values, each {describe(items[0])}"
        case inspect.VarTupleType(item_type=item):
            return f"a list of values, each {describe(item)}"
        case inspect.LiteralType(values=values):
            return "one of " + ", ".join(map(str, values))
        case inspect.UnionType(types=types):
            return " or ".join(map(describe, types))
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "a string"
    return "a value"
