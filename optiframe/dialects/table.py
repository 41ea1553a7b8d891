"""What a dialect is: a table of a library's optimizers, which is used to read and to write.

The hooks of every table share two names. `given` holds the library's keywords, with their defaults
filled in. `native` is the spec's data that is being built.
"""

import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from optiframe.base.fields import (
    choose,
    invalid,
    join,
    read,
    refuse_unknown,
    rename,
    spelt_by,
    to_data,
)
from optiframe.base.traced import ArrayZero, Traced
from optiframe.dialects import curves
from optiframe.dialects.questions import needs_rate
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.rules import RULES, is_original
from optiframe.schedules import KINDS, Schedule, Value, nominal
from optiframe.spec import Spec, chain_keys
from optiframe.stages.decay import WeightDecay

Data = dict[str, Any]
REQUIRED: Any = object()
NAME_KEYS = ("name", "type", "optimizer")


class Key(NamedTuple):
    """A keyword, its default in the library, and the spec's option that it sets.

    A target such as "betas[0]" is one item of a list. Without a target, a hook reads the keyword.
    """

    default: Any
    target: str | None = None
    optional: bool = False
    """Null is allowed, although the default is a number."""


class Only(NamedTuple):
    """A keyword that a spec can follow only at its default value."""

    default: Any
    reason: str


HINT = Key(None)
"""A keyword that chooses a code path or a label, and does not change the arithmetic."""


def alike(**defaults: Any) -> dict[str, Key | Only]:
    """Keywords with these defaults, each of which sets the spec's option of the same name."""
    return {name: Key(default, name) for name, default in defaults.items()}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One of a library's optimizers."""

    rule: str
    lr: Any
    keys: Mapping[str, Key | Only]
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The rule's options for which the library has no keyword."""
    decay: str | None = None
    """The mode of the keyword whose target is `weight_decay`."""
    adjust: tuple[Callable[[Data, Data], None], ...] = ()
    """Hooks for what the table cannot say. Each reads `given` and edits `native`."""
    propose: Callable[[Spec], Data] | None = None
    """The inverse of `adjust`: given a spec, it returns the keywords that those hooks read."""
    has_rate_key: bool = True
    """False if the optimizer takes no rate, or takes it by one of `keys`."""

    def plus(
        self, keys: Mapping[str, Key | Only], *adjust: Callable[[Data, Data], None]
    ) -> "Entry":
        return dataclasses.replace(self, keys={**keys, **self.keys}, adjust=self.adjust + adjust)


class Dialect:
    """A library's tables. A subclass adds the shape of its configs and its stages."""

    name: ClassVar[str]
    title: ClassVar[str]
    entries: ClassVar[Mapping[str, Entry]]
    schedules: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    """Functions with the library's keywords and defaults, which return a spec's data."""
    refused: ClassVar[Mapping[str, str]] = {}
    """Names that the library has and a spec cannot follow, each with the reason."""
    rate_key: ClassVar[str] = "learning_rate"
    count: ClassVar[str] = "shared"
    """The spec's `count`: whether the library counts updates for each parameter or for all."""
    absent_gradients: ClassVar[bool] = True
    """Whether a parameter may lack a gradient in an update. If not, `count` changes nothing."""
    has_name_key: ClassVar[bool] = True
    """False if the library's configs give `type` or `optimizer` a meaning of their own."""

    # Recognizing.
    def entry_for(self, config: Mapping[str, Any]) -> Entry | None:
        name = spelt_by(name_in(config), self.entries)
        return self.entries[name] if name else None

    def fits(self, config: Mapping[str, Any]) -> bool:
        """Whether the library has this optimizer, and every keyword as it is spelt here."""
        keywords = {key: x for key, x in config.items() if key not in NAME_KEYS}
        entry = self.entry_for(config)
        beside = set(chain_keys()) - {"lr", "weight_decay"}
        return entry is not None and keywords.keys() <= {self.rate_key, *entry.keys, *beside}

    def owns(self, config: Mapping[str, Any]) -> bool:
        """Whether the config is nested or labelled as only this library does it."""
        return False

    def lend(self, config: Data) -> tuple[str, Data] | None:
        """Another dialect and a config in it, if `config` only says how to call that library."""
        return None

    # Reading.
    def read(self, config: Mapping[str, Any]) -> Data:
        """The data of the spec that `config` stands for."""
        data = self.flatten(dict(config))
        data = rename(data, dict.fromkeys(("lr", "learning_rate"), self.rate_key), "")
        name = self.find(data.pop("name", None), self.entries, "name")
        entry, owner = self.entries[name], f"{self.title}'s {name}"
        beside = [key for key in chain_keys() if key not in entry.keys and key != "lr"]
        rate_keys = [self.rate_key] if entry.has_rate_key else []
        refuse_unknown(data, [*rate_keys, *entry.keys, *beside], "", owner)
        chain = self.read_chain({key: data.pop(key) for key in beside if key in data})
        if chain.get("decoupled_weight_decay") is not None:
            data.setdefault("weight_decay", None)

        rate = data.get(self.rate_key, entry.lr)
        if rate is REQUIRED:
            raise needs_rate(f"{self.rate_key}: missing; {owner} has no default.")
        native = {"name": entry.rule, "lr": self.read_value(rate, self.rate_key), **entry.fixed}
        given = {key: _keyword(data, key, row, owner) for key, row in entry.keys.items()}
        for key, row in entry.keys.items():
            if isinstance(row, Key) and row.target == "weight_decay":
                native["weight_decay"] = self.read_decay(given[key], entry.decay, key)
            elif isinstance(row, Key) and row.target and given[key] is not None:
                option, index = _split(row.target)
                native[option] = (
                    given[key] if index is None else [*native.get(option, ()), given[key]]
                )
        for hook in entry.adjust:
            hook(given, native)
        if not (native["name"] in RULES and is_original(RULES[native["name"]])):
            raise SpecError(
                f"name: this program has registered its own {native['name']}, so a spec cannot "
                f"name the rule of {owner}. Register yours under another name."
            )
        for key, value in chain.items():
            if key == "groups":
                value = value if not native.get(key) else [*native[key], *(value or ())]
            elif key == "precision" and value and isinstance(value, Mapping):
                value = {"weights": "nearest", **value}
            elif native.get(key) is not None and key != "on_nonfinite":
                raise SpecError(f"{key}: given twice, also by a keyword of {owner}.")
            native[key] = value
        return {"count": self.count, "precision": {"weights": "nearest"}} | native

    def flatten(self, config: Data) -> Data:
        """The config with `name` and the keywords side by side, however the library nests them."""
        return config

    def read_chain(self, chain: Data) -> Data:
        """Translate the spec's own keys, such as `clip_norm`, that stand beside the library's."""
        return chain

    def find(self, name: Any, choices: Mapping[str, Any], path: str) -> str:
        if name is None:
            raise SpecError(f"{path}: missing; {self.title} has {', '.join(choices)}.")
        if known := spelt_by(name, self.refused):
            reason = self.refused[known]
            raise SpecError(f"{path}: {self.title}'s {known} cannot be a spec: {reason}.")
        return choose(name, choices, path)

    def read_value(self, value: Any, path: str) -> Any:
        """The spec's data for a number, a spec's own schedule, or a schedule of the library."""
        if callable(value) and takes_nothing(value):
            raise SpecError(f"{path}: a callable must take the number of updates done.")
        if not isinstance(value, Mapping) or is_own_schedule(value):
            return value
        name, keywords = self.schedule_call(dict(value), path)
        function = self.schedules[self.find(name, self.schedules, join(path, "name"))]
        return curves.call(function, keywords, path, f"{self.title}'s {name}", dialect=self)

    def schedule_call(self, data: Data, path: str) -> tuple[Any, Data]:
        """The name and keywords of one of the library's schedules."""
        return data.pop("name" if "name" in data else "schedule", None), data

    def read_decay(self, value: Any, mode: str | None, path: str) -> Data | None:
        if isinstance(value, Mapping) and value.keys() <= {*WeightDecay.__struct_fields__}:
            block = {"mode": mode, **value}
            return block | {"value": self.read_value(block.get("value"), join(path, "value"))}
        if value is None or (value == 0 and value is not False and not moves(value)):
            return None
        return {"value": self.read_value(value, path), "mode": mode}

    def keyword_for(self, path: str, config: Mapping[str, Any]) -> str:
        """The library's keyword that sets the spec's option at `path`, or else `path` itself."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `read` has already issued these warnings.
            data = self.flatten(dict(config))
        keys = self.entries[self.find(data.get("name"), self.entries, "name")].keys
        words = {row.target: key for key, row in keys.items() if isinstance(row, Key)}
        words["lr"] = "learning_rate" if "learning_rate" in data else "lr"
        return words.get(path.removesuffix(".value"), path)

    # Writing. A proposal may leave out what the library lacks: it is read back and compared.
    def propose(self, spec: Spec, name: str) -> Data:
        """The library's config that comes nearest to `spec` with the optimizer `name`."""
        entry = self.entries[name]
        keywords = {self.rate_key: self.write_value(spec.lr)} if entry.has_rate_key else {}
        for key, row in entry.keys.items():
            if not isinstance(row, Key) or not row.target:
                continue
            option, index = _split(row.target)
            if option == "weight_decay":
                value = self.write_decay(curves.decay_as(spec, entry.decay))
            elif option == "ns_coefficients" and not getattr(spec.rule, "has_one_triple", True):
                continue  # A library that takes several triples proposes them itself.
            else:
                value = to_data(getattr(spec.rule, option, getattr(spec, option, row.default)))
                value = value if index is None else value[index]
            if value or row.default or (value is not None and option == "eps"):
                keywords[key] = value
        if entry.propose:
            keywords |= entry.propose(spec)
        return self.assemble(spec, name, keywords)

    def assemble(self, spec: Spec, name: str, keywords: Data) -> Data:
        """Add the stages, and give the config the library's shape."""
        raise NotImplementedError

    def write_value(self, value: Value) -> Any:
        """The library's schedule that equals `value`, or else the nominal value as a number."""
        if isinstance(value, Schedule):
            for candidate in self.spell(value):
                if curves.reads_as(functools.partial(self.read_value, candidate, ""), value):
                    return candidate
        return nominal(value)

    def write_decay(self, value: Value) -> Any:
        return nominal(value)

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        """Schedules of the library that may equal this one."""
        yield from ()

    def caveats(self, spec: Spec) -> Iterator[str]:
        """Defects of the library that the config for this spec runs into."""
        yield from ()


def name_in(config: Mapping[str, Any]) -> str | None:
    return next((x for key in NAME_KEYS if isinstance(x := config.get(key), str)), None)


def sparing(patterns: Sequence[str]) -> Data:
    """The keys of a weight decay that excludes a library's patterns, which may match nothing."""
    return {"exclude": patterns, "optional": bool(patterns)}


def compacted(written: Any, key: str, **implied: str) -> Any:
    """A config's `precision`, together with what the library's keyword `key` implies."""
    if not isinstance(written, Mapping | None):
        return written  # The spec refuses it.
    precision = implied | dict(written or {})
    if precision["state"] != implied["state"]:
        raise SpecError(f"precision.state: given twice, also as {implied['state']} by {key}.")
    return precision


def tell(message: str) -> None:
    """Warn of something that a person must know about how a config was read."""
    warnings.warn(message, OptiframeWarning, stacklevel=3)


def is_own_schedule(data: Mapping[str, Any]) -> bool:
    return spelt_by(data.get("schedule"), [*KINDS, "staircase"]) is not None


def moves(value: Any) -> bool:
    """Whether a keyword's value may change during a run: a spec's schedule, or a traced number."""
    return isinstance(value, (Traced, ArrayZero)) or (
        isinstance(value, Mapping) and is_own_schedule(value)
    )


def _keyword(data: Data, key: str, row: Key | Only, owner: str) -> Any:
    value = data.get(key, row.default)
    if value is REQUIRED:
        raise SpecError(f"{key}: missing; {owner} has no default.")
    if isinstance(row, Only):
        if value != row.default:
            raise invalid(key, value, repr(row.default), f" {row.reason}.")
    elif value is None and row.optional:
        return None
    elif row.target and moves(value):
        return value
    elif type(row.default) in (bool, float) and row.target != "weight_decay":
        return read(value, type(row.default), key)
    return value


def _split(target: str) -> tuple[str, int | None]:
    item = re.fullmatch(r"(\w+)\[(\d)\]", target)
    return (item[1], int(item[2])) if item else (target, None)


def takes_nothing(function: Callable[..., Any]) -> bool:
    """Whether the function has no parameters, and so cannot be given the count of updates."""
    try:
        return not inspect.signature(function).parameters
    except ValueError:
        return False


def drop_idle_momentum(given: Data, native: Data) -> None:
    """Without momentum the library skips `nesterov`, where a spec would refuse it."""
    momentum = native.get("momentum", 0.0)
    if not (moves(momentum) or read(momentum, float, "momentum")):
        native.pop("nesterov", None)


def drop_idle_penalties(given: Data, native: Data) -> None:
    """Turn a penalty of 0 into null, with which the rule skips its proximal step."""
    native |= {key: None for key in ("l1", "l2") if native[key] == 0}


def set_once(native: Data, stage: str, value: Any, key: str) -> None:
    if native.get(stage) is not None:
        raise SpecError(f"{key}: a spec has one {stage} stage, and another keyword has set it.")
    native[stage] = value
