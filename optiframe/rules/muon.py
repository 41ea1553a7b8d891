"""Muon."""

import math
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from optiframe.base.fields import Beta, NonNegative, Positive
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules.adam import AdamW
from optiframe.rules.arithmetic import bias_correction
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, either_way_round, register_rule
from optiframe.rules.nadam import NAdam

Triple = tuple[float, float, float]

POLAR_EXPRESS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
"""The quintics that take singular values from [0.001, 1] to 1 soonest, with a safety factor of 1.01
in all but the last."""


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

    `ns_coefficients` is one triple (a, b, c), a list with a triple for each of the `ns_steps`, or
    `polar_express` (Amsel et al. 2025, "The Polar Express"). That takes the first `ns_steps` of the
    eight triples in timm and pytorch_optimizer, and then repeats the last. Like those libraries, it
    does not divide X by a further 1.01, as the authors' code does.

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
    ns_coefficients: tuple[float | Triple, ...] | Literal["polar_express"] = (
        3.4445,
        -4.775,
        2.0315,
    )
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

    @property
    def has_one_triple(self) -> bool:
        """Whether all iterations share their coefficients. Only then can those move."""
        return not any(isinstance(item, (tuple, str)) for item in self.ns_coefficients)

    def triples(self) -> tuple[Any, ...]:
        """The coefficients of each iteration."""
        if isinstance(self.ns_coefficients, str):
            return (POLAR_EXPRESS + POLAR_EXPRESS[-1:] * self.ns_steps)[: self.ns_steps]
        given = self.ns_coefficients
        return (given,) * self.ns_steps if self.has_one_triple else given

    def check(self) -> None:
        triples = self.triples()
        if not all(isinstance(triple, tuple) and len(triple) == 3 for triple in triples):
            raise ValueError(
                "ns_coefficients must be [a, b, c], a list of such triples, or polar_express"
            )
        if len(triples) != self.ns_steps:
            raise ValueError(
                f"ns_coefficients needs a triple for each of the {self.ns_steps} ns_steps, and has "
                f"{len(triples)}. To run just those, write ns_steps: {len(triples)}"
            )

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
        matrix = self.matrix_layout(layout)
        return matrix if self.adjust_lr == "original" else either_way_round(matrix)

    def matrix_layout(self, layout: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        """The stored axes of the outputs, and those of the rest."""
        outputs, *rest = layout if self.bare_outputs != "last" else layout[::-1]
        return outputs, tuple(sorted(axis for group in rest for axis in group))

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        """The number of outputs, and of each one's inputs."""
        outputs, *rest = tuple(shape)[:: 1 if self.bare_outputs != "last" else -1]
        return outputs, math.prod(rest)

    def scale(self, shape: Sequence[int]) -> float:
        outputs, inputs = self.sides(shape)
        return {
            "match_rms_adamw": 0.2 * math.sqrt(max(outputs, inputs)),
            "original": math.sqrt(max(1, outputs / inputs)),
            "none": 1.0,
        }[self.adjust_lr]

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"momentum_buffer": SIGNED}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        mu, rest = self.momentum, xp.complement(self.momentum)
        of_moment, of_gradient = (mu, rest) if self.nesterov else (1.0, 0.0)
        if self.bias_correction:
            of_moment = of_moment / bias_correction(xp, mu, t + int(self.nesterov))
            of_gradient = of_gradient / bias_correction(xp, mu, t)
        total = of_moment + of_gradient  # u is normalized, so its scale matters only beside eps.
        k = {"lr": lr, "of_gradient": of_gradient / total, "eps": self.eps / total}
        if self.has_one_triple:
            k |= dict(zip("abc", self.ns_coefficients, strict=True))
        return k | {"1-momentum": rest}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        change, m = self.orthogonalized(xp, g, s, k, -self.scale(g.shape) * k["lr"])
        return xp.reshape(change, g.shape), {"momentum_buffer": m}

    def orthogonalized(
        self, xp: Ops, g: Array, s: Slots, k: Scalars, scale: Array = 1.0
    ) -> tuple[Array, Array]:
        """`scale` X, with the outputs along the axis that `bare_outputs` names, and the new m."""
        m = xp.lerp(s["momentum_buffer"], g, k["1-momentum"])
        u = xp.lerp(m, g, k["of_gradient"]) if self.nesterov else m
        sides = self.sides(g.shape)
        x = xp.reshape(u, sides if self.bare_outputs != "last" else sides[::-1])
        norm, eps = xp.norm(x), k["eps"]
        x = x / (xp.maximum(norm, eps) if self.eps_mode == "clamp" else norm + eps)
        triples = self.triples()
        if self.has_one_triple:
            triples = ((k["a"], k["b"], k["c"]),) * self.ns_steps
        in_bfloat16 = self.ns_precision == "bfloat16"
        x = xp.orthogonalize(x, triples, normalize=False, scale=scale, in_bfloat16=in_bfloat16)
        return x, m
