"""The frozen, fully explicit description of an optimizer."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Union

from optiframe.errors import SpecError
from optiframe.fields import NonNegative, Period, invalid, plain, read, rename, to_data
from optiframe.rules.base import CHAIN_KEYS, Rule
from optiframe.schedules import Schedule, Value, read_value
from optiframe.spec import files, stages

FORMAT = 1
SpecLike = Union["Spec", Mapping[str, Any], str, os.PathLike[str]]

_ALIASES = {"learning_rate": "lr"}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """An optimizer, checked and with every default filled in.

    `Spec(source)` takes a mapping, the path of a JSON, YAML or TOML file, the name of a preset or
    of a rule, or another spec. It raises `SpecError` for anything that it cannot honour.
    """

    rule: Rule
    lr: Value
    clip_norm: stages.ClipNorm | None
    clip_value: Value | None
    weight_decay: stages.WeightDecay | None
    lookahead: stages.Lookahead | None
    moving_average: stages.MovingAverage | None
    groups: tuple[stages.Group, ...]
    accumulate: int
    on_nonfinite: str
    maximize: bool

    def __init__(self, source: SpecLike) -> None:
        if isinstance(source, Spec):
            self.__dict__.update(source.__dict__)
        elif isinstance(source, (str, os.PathLike)):
            data = files.resolve(source)
            try:
                self.__dict__.update(_read_fields(data))
            except SpecError as error:
                raise SpecError(f"{os.fspath(source)}: {error}") from None
        else:
            self.__dict__.update(_read_fields(source))
        self._check_stages()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Spec":
        """Read a JSON, YAML or TOML file, or a preset."""
        return cls(path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` as JSON, YAML or TOML, by the path's ending."""
        files.write(self.to_dict(), path)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data with every default spelled out; `Spec` reads it back unchanged."""
        chain = {f.name: to_data(getattr(self, f.name)) for f in dataclasses.fields(self)}
        return {"format": FORMAT, **chain.pop("rule"), **chain}

    @property
    def name(self) -> str:
        return self.rule.name

    def schedules(self) -> Iterator[tuple[str, Schedule]]:
        """Each scheduled setting, with its path."""
        values = {
            "lr": self.lr,
            "clip_norm": self.clip_norm and self.clip_norm.value,
            "clip_value": self.clip_value,
            "weight_decay": self.weight_decay and self.weight_decay.value,
            "moving_average.decay": self.moving_average and self.moving_average.decay,
        }
        for i, group in enumerate(self.groups):
            values[f"groups[{i}].weight_decay"] = group.weight_decay and group.weight_decay.value
        return ((path, value) for path, value in values.items() if isinstance(value, Schedule))

    def __repr__(self) -> str:
        try:
            return f"Spec({self.to_dict()})"
        except SpecError:
            return f"<Spec {self.name} with a Python callable>"

    def _check_stages(self) -> None:
        for rule in filter(None, (self.rule, *(group.rule for group in self.groups))):
            for stage in rule.requires:
                if getattr(self, stage) is None:
                    raise SpecError(f"{stage}: is off, but it is part of {rule.name}.")
            for stage, reason in rule.refuses.items():
                if getattr(self, stage) is not None:
                    raise SpecError(f"{stage}: cannot be combined with {rule.name}: {reason}.")


def _read_fields(source: Any) -> dict[str, Any]:
    if not isinstance(source, Mapping):
        raise invalid("", source, "a dict such as {'name': 'adam'}, a path or a preset name")
    data = plain(source)
    data.pop("$schema", None)
    version = read(data.pop("format", FORMAT), Period, "format")
    if version > FORMAT:
        raise invalid("format", version, f"at most {FORMAT}", " Upgrade optiframe to read it.")
    dialect = data.pop("dialect", None)
    if dialect is not None:
        return _read_dialect(dialect, data)
    try:
        return _read_native(data)
    except SpecError as error:
        from optiframe.dialects import registry

        if (likely := registry.guess(data)) is None:
            raise
        title = registry.DIALECTS[likely].title
        raise SpecError(f"{error} If it is written for {title}, add dialect: {likely}.") from None


def _read_dialect(name: Any, data: dict[str, Any]) -> dict[str, Any]:
    from optiframe.dialects import registry  # Most specs never need the tables.

    dialect = registry.load(name)
    native = dialect.read(data)
    try:
        return _read_native(native)
    except SpecError as error:
        raise SpecError(dialect.in_own_words(str(error), data)) from None


def _read_native(data: Mapping[str, Any]) -> dict[str, Any]:
    data = rename(data, _ALIASES, "")
    rule = stages.read_rule(data, "", CHAIN_KEYS)
    data = dict.fromkeys(rule.requires, True) | data
    decay = _read_decay(data, rule)
    clip_value = data.get("clip_value")
    on_nonfinite = data.get("on_nonfinite", "skip")
    return {
        "rule": rule,
        "lr": read_value(data.get("lr", rule.default_lr), NonNegative, "lr"),
        "clip_norm": stages.read_clip_norm(data.get("clip_norm")),
        "clip_value": None
        if stages.is_off(clip_value)
        else stages.read_limit(clip_value, "clip_value"),
        "weight_decay": decay,
        "lookahead": stages.read_lookahead(data.get("lookahead")),
        "moving_average": stages.read_moving_average(data.get("moving_average")),
        "groups": stages.read_groups(data.get("groups"), rule, decay),
        "accumulate": read(data.get("accumulate", 1), Period, "accumulate"),
        "on_nonfinite": read(on_nonfinite, Literal["skip", "raise", "ignore"], "on_nonfinite"),
        "maximize": read(data.get("maximize", False), bool, "maximize"),
    }


def _read_decay(data: Mapping[str, Any], rule: Rule) -> stages.WeightDecay | None:
    shorthand = data.get("decoupled_weight_decay")
    if stages.is_off(shorthand):
        return stages.read_weight_decay(
            data.get("weight_decay", rule.default_decay), rule, "weight_decay"
        )
    if data.get("weight_decay") is not None:
        raise SpecError(
            "decoupled_weight_decay: it is shorthand for weight_decay with mode: decoupled, "
            "so give only one of the two."
        )
    return stages.read_weight_decay(shorthand, rule, "decoupled_weight_decay", mode="decoupled")
