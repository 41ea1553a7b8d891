"""Weight decay."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from optiframe.base.fields import NonNegative, invalid, join, read, read_options, refuse_unknown
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.base.traced import Traced, holds
from optiframe.errors import SpecError
from optiframe.params import read_selectors
from optiframe.params.selectors import Selecting
from optiframe.rules import Rule, Scalars
from optiframe.rules.arithmetic import CAUTIOUS_DECAY, unless_growing
from optiframe.schedules import Value, nominal, read_value
from optiframe.stages.base import ParamUpdate, Stage, Step, as_block, is_off
from optiframe.stages.mask import TreeMask


class WeightDecay(Stage, Selecting, frozen=True, kw_only=True):
    """decoupled: p *= 1 - lr value.  unscaled: p *= 1 - value.  l2: g += value p.

    Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".

    `cautious` spares the elements that the rule's change moves away from 0, and the rule then sees
    the weights before their decay. Where the change is 0 the weight decays, as in the paper.
    HeavyBall, whose arithmetic this is otherwise, goes by the sign bit of that 0.
    Chen et al. 2025, "Cautious Weight Decay".
    """

    key: ClassVar = "weight_decay"
    shorthands: ClassVar = ("decoupled_weight_decay",)
    value_ranges: ClassVar = {"value": NonNegative}

    value: Value
    mode: Literal["decoupled", "unscaled", "l2", "in_trust_ratio", "in_momentum"]
    exclude: tuple[str, ...] = ()
    optional: bool = False
    cautious: bool | None = None
    """None is off. False remains only in a group that opts out of the spec's cautious decay."""

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "WeightDecay | None":
        shorthand = data.get("decoupled_weight_decay")
        if is_off(shorthand):
            return read_weight_decay(data.get(cls.key, rule.default_decay), rule, cls.key)
        if data.get(cls.key) is not None:
            raise SpecError(
                "decoupled_weight_decay: it is shorthand for weight_decay with mode: decoupled, "
                "so give only one of the two."
            )
        return read_weight_decay(shorthand, rule, "decoupled_weight_decay", mode="decoupled")

    def to_data(self) -> dict[str, Any]:
        data = super().to_data() | {"exclude": [*self.exclude]}  # It may be a `TreeMask`.
        if self.cautious is None:  # A resume compares this with data from before the key existed.
            del data["cautious"]
        return data

    def suits(self, rule: Rule) -> bool:
        """Whether the rule allows this mode. Some modes have a meaning only inside one rule."""
        has_mode = self.mode in ("decoupled", "unscaled", "l2", rule.own_decay)
        return has_mode and not self.against_caution(rule)

    def against_caution(self, rule: Rule) -> str | None:
        """If the decay is cautious, the reason why that cannot work with this rule."""
        if not self.cautious:
            return None
        if self.mode not in ("decoupled", "unscaled"):
            return f"{self.mode} decay is part of the step that it would be compared with"
        if rule.keeps_average:
            return f"{rule.name}'s own average would not follow the decay"
        if type(rule).after_replacement is not Rule.after_replacement:
            return f"{rule.name} derives the weights from sums of its own"
        if self.mode == rule.own_decay and not rule.masks_own_decay:
            return f"{rule.name} applies the decay itself"
        return None

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        """The decay's scalars. A rule may read `shrink`, and `weight_decay` if it decays itself."""
        value: Array = self.value
        if self.mode == rule.own_decay:
            return {"weight_decay": value} | ({CAUTIOUS_DECAY: 1.0} if self.cautious else {})
        k = {"weight_decay": 0.0} if rule.own_decay else {}
        if self.mode == "l2":
            k["weight_decay.l2"] = value
        else:
            name = "weight_decay.cautious_shrink" if self.cautious else "shrink"
            k[name] = -value if self.mode == "unscaled" or self is NO_DECAY else -value * lr
        return k

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        if not known_zero(k.get("weight_decay.l2", 0)):
            u.g = self._added(xp, u.g, u.p, k["weight_decay.l2"])
        if u.rule.reads_param and not known_zero(k.get("shrink", 0)):
            u.p = self._added(xp, u.p, u.p, k["shrink"])

    def adjust_change(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        if not known_zero(k.get("shrink", 0)):
            u.change = self._added(xp, u.change, xp.widen(u.stored), k["shrink"])
        if self.cautious and not known_zero(shrink := k.get("weight_decay.cautious_shrink", 0)):
            p = xp.widen(u.stored)
            u.change = self._added(xp, u.change, unless_growing(xp, p, u.change, p), shrink)

    def _added(self, xp: Ops, x: Array, p: Array, scale: Array) -> Array:
        """x + scale p. An infinite weight, as in a mask of logits, is left as it is."""
        return xp.add_scaled(x, xp.finite_or_zero(p), scale)


NO_DECAY = WeightDecay(value=0.0, mode="decoupled")
"""The decay of parameters that have none, so that they share a kernel with decayed ones."""


def read_weight_decay(
    data: Any, rule: Rule, path: str, mode: str | None = None, inherit: WeightDecay | None = None
) -> WeightDecay | None:
    """Read a decay. `mode` is one that the key implies; `inherit` gives what a group omits."""
    block = dict(as_block(0.0 if is_off(data) else data))
    refuse_unknown(block, WeightDecay.__struct_fields__, path, path)
    default = inherit.value if inherit else rule.default_decay or None
    where = join(path, "value") if isinstance(data, Mapping) and "schedule" not in data else path
    value = read_value(block.get("value", default), NonNegative, where)
    if mode and block.setdefault("mode", mode) != mode:
        raise invalid(join(path, "mode"), block["mode"], repr(mode), " Use weight_decay instead.")
    if block.setdefault("mode", inherit.mode if inherit else rule.decay_mode) is None:
        if value == 0 and block.keys() <= {"value", "mode"}:
            return None
        shown = "..." if holds(value, Traced) else f"{nominal(value):g}"
        raise SpecError(
            f"{path}: {shown} is ambiguous on {rule.name}: torch adds it to the gradient and Keras "
            f"decouples it. Write {{value: {shown}, mode: l2}} or {{value: {shown}, mode: "
            f"decoupled}} (the latter is also decoupled_weight_decay: {shown}), or mode: unscaled "
            "for the decay of TensorFlow Addons."
        )
    if inherit and "exclude" not in block:
        block.setdefault("optional", inherit.optional)
    exclude = block.get("exclude", inherit.exclude if inherit else ())
    if not isinstance(exclude, TreeMask):
        exclude = read_selectors(exclude, join(path, "exclude"))
    inherited = inherit.cautious if inherit else None
    said = read(block.get("cautious"), bool | None, join(path, "cautious"))
    cautious = inherited if said is None or said == bool(inherited) else said
    decay = read_options(WeightDecay, block, path, value=value, exclude=exclude, cautious=cautious)
    check_decay_mode(decay, rule, path)
    return decay


def check_decay_mode(decay: WeightDecay | None, rule: Rule, path: str) -> None:
    if decay and (reason := decay.against_caution(rule)):
        raise invalid(join(path, "cautious"), True, f"false, since {reason}")
    if decay and not decay.suits(rule):
        part = "trust ratio" if decay.mode == "in_trust_ratio" else "decay in its momentum"
        allowed = f"decoupled, unscaled or l2, since {rule.name} has no {part}"
        raise invalid(join(path, "mode"), decay.mode, allowed)
    if decay and decay.mode == "unscaled" and rule.keeps_average:
        allowed = f"decoupled or l2, since unscaled decay would bypass {rule.name}'s own average"
        raise invalid(join(path, "mode"), decay.mode, allowed)
