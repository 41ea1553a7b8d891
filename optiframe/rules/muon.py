"""Muon."""

import math
from collections.abc import Hashable
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from optiframe.base.fields import Beta, NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules.adam import AdamW
from optiframe.rules.arithmetic import bias_correction
from optiframe.rules.base import Rule, Scalars, Slot, Slots, either_way_round, register_rule
from optiframe.rules.nadam import NAdam


@register_rule("muon")
class Muon(Rule, frozen=True):
    """Momentum, orthogonalized, on kernels; adamw on every other role.

    m = momentum m + (1 - momentum) g;  u = momentum m + (1 - momentum) g if nesterov, else m
    X = u/|u| as a matrix (outputs, the rest); ns_steps times: A = X X', X = a X + (b A + c A^2) X
    p -= lr scale X

    scale is 0.2 sqrt(max(rows, columns)), which lets adamw share the rate (Liu et al. 2025, "Muon
    is Scalable for LLM Training"), or with `adjust_lr: original`, sqrt(max(1, outputs/inputs)).
    `orthogonalize` can go by rank instead of role: all `matrices` (torch, optax), or those that are
    no embedding (`hidden_matrices`; Keras).
    Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks".

    Two defaults differ from torch's so that results do not depend on the framework: the scale is
    equal for a matrix and its transpose, and `ns_precision` is not bfloat16, whose rounding moves
    an update by about 1% and which the NumPy reference lacks. `bare_outputs` says which axis holds
    the outputs when no layer is known.
    """

    decay_mode: ClassVar = "decoupled"
    default_decay: ClassVar = 0.1
    canonical: ClassVar = True
    reads_param: ClassVar = False

    momentum: Beta = 0.95
    nesterov: bool = True
    bias_correction: bool = False
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: Annotated[int, Meta(ge=1, lt=100)] = 5
    ns_precision: Literal["full", "bfloat16"] = "full"
    eps: Positive = 1e-7
    eps_mode: Literal["clamp", "add"] = "clamp"
    adjust_lr: Literal["match_rms_adamw", "original", "none"] = "match_rms_adamw"
    bare_outputs: Literal["first", "last"] = "first"
    adamw_betas: tuple[Beta, Beta] = (0.9, 0.999)
    adamw_eps: NonNegative = 1e-8
    adamw_eps_mode: Literal["outside", "raw"] = "outside"
    adamw_nesterov: bool = False
    orthogonalize: Literal["kernels", "matrices", "hidden_matrices"] = "kernels"

    def for_param(self, info: ParamInfo) -> Rule:
        matrix = len(info.shape) == 2
        hidden = matrix and info.role != "embedding" and "embedding" not in info.name.lower()
        chosen = {"kernels": info.role == "kernel", "matrices": matrix, "hidden_matrices": hidden}
        if not chosen[self.orthogonalize]:
            rest = NAdam(constant_momentum=True) if self.adamw_nesterov else AdamW()
            options = {"eps": self.adamw_eps, "eps_mode": self.adamw_eps_mode}
            return msgspec.structs.replace(rest, betas=self.adamw_betas, **options)
        unoriented = info.bare or info.role != "kernel"
        return self if unoriented else msgspec.structs.replace(self, bare_outputs="first")

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        outputs, *rest = layout if self.bare_outputs == "first" else layout[::-1]
        matrix = outputs, tuple(sorted(axis for group in rest for axis in group))
        return matrix if self.adjust_lr == "original" else either_way_round(matrix)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"momentum_buffer": Slot()}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        mu, rest = self.momentum, xp.complement(self.momentum)
        of_moment, of_gradient = (mu, rest) if self.nesterov else (1.0, 0.0)
        if self.bias_correction:
            of_moment = of_moment / bias_correction(xp, mu, t + int(self.nesterov))
            of_gradient = of_gradient / bias_correction(xp, mu, t)
        total = of_moment + of_gradient  # u is normalized, so its scale matters only beside eps.
        k = {"lr": lr, "of_gradient": of_gradient / total, "eps": self.eps / total}
        return k | {"1-momentum": rest} | dict(zip("abc", self.ns_coefficients, strict=True))

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m = xp.lerp(s["momentum_buffer"], g, k["1-momentum"])
        shape, first = tuple(g.shape), self.bare_outputs == "first"
        outputs = shape[0] if first else shape[-1]
        inputs = math.prod(shape) // outputs
        u = xp.lerp(m, g, k["of_gradient"]) if self.nesterov else m
        x = xp.reshape(u, (outputs, inputs) if first else (inputs, outputs))
        scale = {
            "match_rms_adamw": 0.2 * math.sqrt(max(outputs, inputs)),
            "original": math.sqrt(max(1, outputs / inputs)),
            "none": 1.0,
        }[self.adjust_lr]
        norm, eps = xp.norm(x), k["eps"]
        x = x / (xp.maximum(norm, eps) if self.eps_mode == "clamp" else norm + eps)
        change = xp.orthogonalize(
            x,
            [[k[name] for name in "abc"]] * self.ns_steps,
            normalize=False,
            scale=-scale * k["lr"],
            in_bfloat16=self.ns_precision == "bfloat16",
        )
        return xp.reshape(change, shape), {"momentum_buffer": m}
