"""The settings of the stages around a rule, and how each is read."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from optiframe.errors import SpecError
from optiframe.fields import (
    Count,
    Fraction,
    NonNegative,
    Options,
    Period,
    Positive,
    choose,
    invalid,
    join,
    read,
    read_options,
    refuse_unknown,
)
from optiframe.rules import RULES, Rule
from optiframe.schedules import Value, nominal, read_value


class ClipNorm(Options, frozen=True, kw_only=True):
    """g *= min(1, value / (norm + eps)), by the 2-norm of all gradients or of each tensor."""

    value: Value
    per_tensor: bool = False
    eps: NonNegative = 0.0


class WeightDecay(Options, frozen=True, kw_only=True):
    """decoupled: p *= 1 - lr value.  unscaled: p *= 1 - value.  l2: g += value p."""

    value: Value
    mode: Literal["decoupled", "unscaled", "l2", "in_trust_ratio"]
    exclude: tuple[str, ...] = ()


class Lookahead(Options, frozen=True, kw_only=True):
    """After every period-th update: slow += step_size (p - slow), then p = slow."""

    period: Period = 6
    step_size: Annotated[float, Meta(gt=0, le=1)] = 0.5
    reset_state: bool = False


class MovingAverage(Options, frozen=True, kw_only=True):
    """After every update: average = decay average + (1 - decay) p."""

    decay: Value = 0.99
    init: Literal["params", "first", "zero"] = "params"
    start_step: Count = 0
    dynamic_decay: bool = False
    debias: bool = False
    equal_weight: bool = False
    overwrite_every: Period | None = None

    @property
    def starts_at_zero(self) -> bool:
        return self.init == "zero" and not self.debias  # A debiased average forgets its start.

    def check(self) -> None:
        shaped = self.dynamic_decay or self.start_step or not isinstance(self.decay, float)
        if self.debias and (self.init != "zero" or shaped or self.decay == 1):
            raise ValueError(
                "debias needs init: zero and a constant decay below 1, "
                "without start_step or dynamic_decay"
            )
        if self.equal_weight and (self.decay != 0.99 or self.dynamic_decay or self.init == "zero"):
            raise ValueError("equal_weight excludes decay, dynamic_decay and init: zero")


class Group(Options, frozen=True, kw_only=True):
    """Overrides for the parameters that `match` selects. A null override changes nothing."""

    match: tuple[str, ...]
    lr_scale: NonNegative | None = None
    weight_decay: WeightDecay | None = None
    frozen: bool | None = None
    rule: Rule | None = None


def is_off(data: Any) -> bool:
    return data is None or data is False


def read_limit(data: Any, path: str) -> Value:
    if not isinstance(data, bool) and data in (0, "0"):
        raise invalid(
            path,
            data,
            "a number above 0",
            " Libraries disagree on whether 0 zeroes the gradient; use null for no clipping.",
        )
    return read_value(data, Positive, path, levels=NonNegative)


def read_clip_norm(data: Any, path: str = "clip_norm") -> ClipNorm | None:
    if is_off(data):
        return None
    block = _as_block(data)
    refuse_unknown(block, ClipNorm.__struct_fields__, path, path)
    where = path if block is not data else join(path, "value")
    return read_options(ClipNorm, block, path, value=read_limit(block.get("value"), where))


def read_weight_decay(
    data: Any, rule: Rule, path: str, mode: str | None = None, inherit: WeightDecay | None = None
) -> WeightDecay | None:
    """`mode` is fixed by the key's name; `inherit` supplies what a group leaves out."""
    block = dict(_as_block(0.0 if is_off(data) else data))
    refuse_unknown(block, WeightDecay.__struct_fields__, path, path)
    default = inherit.value if inherit else rule.default_decay or None
    where = join(path, "value") if isinstance(data, Mapping) and "schedule" not in data else path
    value = read_value(block.get("value", default), NonNegative, where)
    if mode and block.setdefault("mode", mode) != mode:
        raise invalid(join(path, "mode"), block["mode"], repr(mode), " Use weight_decay instead.")
    if block.setdefault("mode", inherit.mode if inherit else rule.decay_mode) is None:
        if value == 0 and len(block) == 2:
            return None
        shown = f"{nominal(value):g}"
        raise SpecError(
            f"{path}: {shown} is ambiguous on {rule.name}: torch adds it to the gradient and Keras "
            f"decouples it. Write {{value: {shown}, mode: l2}} or {{value: {shown}, mode: "
            f"decoupled}} (the latter is also decoupled_weight_decay: {shown}), or mode: unscaled "
            "for the decay of TensorFlow Addons."
        )
    excluded = block.get("exclude", inherit.exclude if inherit else ())
    exclude = read_selectors(excluded, join(path, "exclude"))
    decay = read_options(WeightDecay, block, path, value=value, exclude=exclude)
    check_decay_mode(decay, rule, path)
    return decay


def check_decay_mode(decay: WeightDecay | None, rule: Rule, path: str) -> None:
    if decay and decay.mode == "in_trust_ratio" and rule.own_decay != decay.mode:
        allowed = f"decoupled, unscaled or l2, since {rule.name} has no trust ratio"
        raise invalid(join(path, "mode"), decay.mode, allowed)
    if decay and decay.mode == "unscaled" and rule.keeps_average:
        allowed = f"decoupled or l2, since unscaled decay would bypass {rule.name}'s own average"
        raise invalid(join(path, "mode"), decay.mode, allowed)


def read_lookahead(data: Any, path: str = "lookahead") -> Lookahead | None:
    block = _switch(data, path)
    return None if block is None else read_options(Lookahead, block, path)


def read_moving_average(data: Any, path: str = "moving_average") -> MovingAverage | None:
    block = _switch(data, path)
    if block is None:
        return None
    decay = read_value(block.get("decay", 0.99), Fraction, join(path, "decay"))
    return read_options(MovingAverage, block, path, decay=decay)


def read_rule(data: Mapping[str, Any], path: str, other_keys: tuple[str, ...] = ()) -> Rule:
    """Read `name` and the rule's own keys, leaving `other_keys` to the caller."""
    if "name" not in data:
        raise SpecError(f"{join(path, 'name')}: missing; expected one of {', '.join(RULES)}.")
    cls = RULES[choose(data["name"], RULES, join(path, "name"))]
    refuse_unknown(data, ("name", *cls.__struct_fields__, *other_keys), path, cls.name)
    own = {key: data[key] for key in cls.__struct_fields__ if key in data}
    return read_options(cls, own, path, cls.name)


def read_groups(data: Any, rule: Rule, decay: WeightDecay | None) -> tuple[Group, ...]:
    if is_off(data):
        return ()
    if not isinstance(data, list):
        raise invalid("groups", data, "a list of dicts, each with 'match' and its overrides")
    return tuple(_read_group(item, rule, decay, f"groups[{i}]") for i, item in enumerate(data))


def _read_group(data: Any, main: Rule, inherit: WeightDecay | None, path: str) -> Group:
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict with 'match' and its overrides")
    refuse_unknown(data, Group.__struct_fields__, path, "a group")
    if not data.get("match"):
        raise invalid(join(path, "match"), data.get("match"), "roles or name patterns")
    rule = data.get("rule")
    if rule is not None:
        rule = read_rule(rule if isinstance(rule, Mapping) else {"name": rule}, join(path, "rule"))
    match = read_selectors(data["match"], join(path, "match"))
    decay = None
    where = join(path, "weight_decay")
    if data.get("weight_decay") is not None:
        if inherit:  # What the group itself names or selects is not taken from the spec.
            mode = rule.decay_mode if rule and rule.decay_mode else inherit.mode
            exclude = tuple(selector for selector in inherit.exclude if selector not in match)
            inherit = msgspec.structs.replace(inherit, mode=mode, exclude=exclude)
        decay = read_weight_decay(data["weight_decay"], rule or main, where, inherit=inherit)
        decay = decay or WeightDecay(value=0.0, mode="decoupled")
    elif rule and inherit:
        check_decay_mode(inherit, rule, where)
    return read_options(Group, data, path, match=match, weight_decay=decay, rule=rule)


def read_selectors(data: Any, path: str) -> tuple[str, ...]:
    selectors: tuple[str, ...] = read(
        [data] if isinstance(data, str) else data, tuple[str, ...], path
    )
    for selector in selectors:
        if selector.startswith("re:"):
            try:
                re.compile(selector[3:])
            except re.error as error:
                raise invalid(path, selector, f"a regular expression ({error})") from None
        elif "," in selector or not selector.strip():
            raise invalid(path, selector, "one role or name pattern", " List several in [ ].")
    return selectors


def _as_block(data: Any) -> Mapping[str, Any]:
    """A bare number or schedule stands for {value: ...}."""
    return data if isinstance(data, Mapping) and "schedule" not in data else {"value": data}


def _switch(data: Any, path: str) -> Mapping[str, Any] | None:
    if isinstance(data, Mapping):
        return data
    try:
        return {} if data is not None and read(data, bool, path) else None
    except SpecError:
        raise invalid(path, data, "true, false or a dict") from None
