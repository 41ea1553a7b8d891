"""Adafactor."""

from collections.abc import Hashable
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from optiframe.base.fields import Count, NonNegative, Positive
from optiframe.base.ops import Array, Ops, known_zero
from optiframe.params import ParamInfo
from optiframe.rules.base import (
    POSITIVE,
    Rule,
    Scalars,
    Slot,
    Slots,
    either_way_round,
    register_rule,
)


@register_rule("adafactor")
class Adafactor(Rule, frozen=True):
    """Adam's second moment, kept for a matrix as its row and column means R and C.

    R, C move to the means of g^2 with weight t^beta2_decay;  v = R C / mean(R);  u = g/sqrt(v)
    p -= min(lr, 1/sqrt(t)) max(eps[1], rms(p)) u / max(1, rms(u)/d)

    eps[0] is a floor on sqrt(v) and mean(R) (`eps_mode: clamp`; torch) or is added to g^2 (`add`;
    Keras, optax). A convolution is factored over its `last` two axes in torch, over its `channels`
    in Keras and over its `largest` two in optax. In the weight, t is max(t - decay_offset, 1).
    Shazeer and Stern 2018, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".
    """

    default_lr: ClassVar = 1e-2
    decay_mode: ClassVar = "decoupled"
    canonical: ClassVar = True

    beta2_decay: Annotated[float, Meta(le=0)] = -0.8
    eps: tuple[Positive, NonNegative] = (2.0**-23, 1e-3)
    eps_mode: Literal["clamp", "add"] = "clamp"
    d: Positive = 1.0
    relative_step: bool = True
    param_scale: Literal["before_decay", "after_decay", "none"] = "before_decay"
    factored_axes: Literal["last", "channels", "largest", "none"] = "last"
    min_factored_size: Count = 0
    decay_offset: float = 0.0

    def for_param(self, info: ParamInfo) -> Rule:
        rule = self
        if info.bare and self.factored_axes == "channels":
            rule = msgspec.structs.replace(self, factored_axes="last")
        return rule if rule._axes(info.canonical_shape) else _Whole(**msgspec.structs.asdict(self))

    def _axes(self, shape: tuple[int, ...]) -> dict[str, int]:
        """For each factor, the axis that it averages over. Empty if v is kept whole."""
        order = list(range(len(shape)))
        if self.factored_axes == "channels":
            order = order[:2]
        elif self.factored_axes == "largest":
            order.sort(key=lambda axis: (shape[axis], -axis))
        axes = sorted(order[-2:])
        small = len(axes) < 2 or min(shape[axis] for axis in axes) < self.min_factored_size
        if small or self.factored_axes == "none":
            return {}
        return {"row_var": axes[1], "col_var": axes[0]}

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return either_way_round(layout)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        axes = self._axes(shape).items()
        factors = {name: Slot(shape=(*shape[:at], 1, *shape[at + 1 :])) for name, at in axes}
        return factors or {"variance": POSITIVE}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        size = xp.minimum(lr, 1 / xp.sqrt(t)) if self.relative_step else lr
        age = t if known_zero(self.decay_offset) else xp.maximum(t - self.decay_offset, 1.0)
        k = {"size": -size, "weight": xp.power(age, self.beta2_decay), "d": self.d}
        return k | {"eps": self.eps[0], "least_rms": self.eps[1]}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        clamp, eps = self.eps_mode == "clamp", k["eps"]
        axes, square = self._axes(tuple(g.shape)) if self.canonical else {}, g * g
        means = {name: xp.mean(square, axis) for name, axis in axes.items()}
        slots = {
            name: xp.lerp(s[name], mean if clamp else mean + eps, k["weight"])
            for name, mean in (means or {"variance": square}).items()
        }
        if axes:
            mean = xp.mean(slots["row_var"], axes["col_var"])
            # Roots first: they are cheaper on the factors, and tiny factors would underflow.
            rows = xp.sqrt(slots["row_var"] / (xp.maximum(mean, eps) if clamp else mean))
            root = rows * xp.sqrt(slots["col_var"])
        else:
            root = xp.sqrt(slots["variance"])
        u = g / (xp.maximum(root, eps) if clamp else root)
        size = k["size"] / xp.maximum(xp.rms(u) / k["d"], 1.0)
        if self.param_scale != "none":
            kept = 1 + k.get("shrink", 0.0) if self.param_scale == "before_decay" else 1.0
            rms = xp.rms(p) / xp.maximum(xp.abs(kept), 1e-30)
            size = size * xp.maximum(rms, k["least_rms"])
        return size * u, slots


class _Whole(Adafactor, frozen=True):
    """Adafactor for a parameter that is not factored, where the rule is element-wise."""

    canonical: ClassVar = False

    def _axes(self, shape: tuple[int, ...]) -> dict[str, int]:
        return {}
