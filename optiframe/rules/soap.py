"""SOAP."""

import math
from typing import ClassVar

import msgspec
import numpy as np

from optiframe.base.fields import Beta, Count, NonNegative, Period
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules.base import Rule, Scalars, Slot, Slots, bias_correction, register_rule


@register_rule("soap")
class Soap(Rule, frozen=True):
    """Adam in the eigenbasis Q of Shampoo's preconditioners L, one for each axis of a tensor.

    m = b1 m + (1 - b1) Q'g;  v = b2 v + (1 - b2) (Q'g)^2
    p -= lr Q (m/c1) / ((sqrt(v) + eps)/sqrt(c2))
    L = shampoo_beta L + (1 - shampoo_beta) g g'

    The first update only finds Q; every `precondition_frequency` updates, one power iteration
    refreshes it. Where L has low rank, rounding alone would choose Q, differently on each
    framework. So L gains a fixed diagonal of `damping` times its mean eigenvalue; the paper has 0.
    Vyas et al. 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".
    """

    default_lr: ClassVar = 3e-3
    default_decay: ClassVar = 1e-2
    decay_mode: ClassVar = "decoupled"
    own_decay: ClassVar = "decoupled"
    canonical: ClassVar = True
    decomposes: ClassVar = True

    betas: tuple[Beta, Beta] = (0.95, 0.95)
    eps: NonNegative = 1e-8
    shampoo_beta: Beta | None = None
    precondition_frequency: Period = 10
    max_precondition_dim: Count = 10_000
    damping: NonNegative = 1e-3

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        return [i for i, n in enumerate(shape) if len(shape) > 1 and n <= self.max_precondition_dim]

    def for_param(self, info: ParamInfo) -> Rule:
        return (
            self if self._axes(info.canonical_shape) else _Unrotated(**msgspec.structs.asdict(self))
        )

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        squares = {i: Slot(shape=(shape[i], shape[i])) for i in self._axes(shape)}
        matrices = {f"{name}{i}": slot for i, slot in squares.items() for name in ("gram", "basis")}
        return {"exp_avg": Slot(), "exp_avg_sq": Slot(), **matrices}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        live, n = xp.where(t > 1, 1.0, 0.0), xp.maximum(t - 1, 1.0)
        c1, c2 = (bias_correction(xp, beta, n) for beta in self.betas)
        return {"live": live, "lr": live * lr, "size": -lr * xp.sqrt(c2) / c1}

    def periodic_scalars(self, xp: Ops, done: Array) -> Scalars:
        due = xp.both(done > 0, done % self.precondition_frequency < 1)
        return {"refresh": xp.where(due, 1.0, 0.0)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        bases = {int(name[5:]): s[name] for name in sorted(s) if name.startswith("basis")}
        b1, b2 = self.betas
        rotated = _rotate(xp, g, bases)
        m = xp.lerp(s["exp_avg"], rotated, (1 - b1) * k["live"])
        v = xp.lerp(s["exp_avg_sq"], rotated * rotated, (1 - b2) * k["live"])
        root = xp.sqrt(v) + (self.eps + (1 - k["live"]))  # At first, m = v = 0 and eps may be 0.
        step = _rotate(xp, m / root, {i: xp.transpose(basis) for i, basis in bases.items()})
        slots: Slots = {}
        beta = b2 if self.shampoo_beta is None else self.shampoo_beta
        for i, basis in bases.items():
            others = [axis for axis in range(len(g.shape)) if axis != i]
            rows = xp.reshape(xp.transpose(g, [i, *others]), (g.shape[i], -1))
            gram = xp.add_product(beta, s[f"gram{i}"], 1 - beta, rows, xp.transpose(rows))
            basis, m, v = self._refreshed(xp, gram, basis, m, v, i, k["refresh"] > 0)
            slots |= {f"gram{i}": gram, f"basis{i}": basis}
        decay = k["lr"] * k["weight_decay"]  # The authors decay after the step.
        change = xp.add_scaled(k["size"] * (1 - decay) * step, p, -decay)
        return change, slots | {"exp_avg": m, "exp_avg_sq": v}

    def _refreshed(
        self, xp: Ops, gram: Array, basis: Array, m: Array, v: Array, axis: int, due: Array
    ) -> Array:
        """The new basis, with m turned into it and v's entries put in its order."""
        size = gram.shape[0]

        def damped() -> Array:
            ramp = xp.constant(np.diag(np.linspace(2, 1, size)), gram.dtype, gram)
            mean = xp.sum(xp.where(ramp > 0, gram, 0.0)) / size
            # A skipped update is computed too, and decompositions refuse NaN.
            usable = xp.both(mean > 0, xp.isfinite(mean))
            return xp.where(usable, gram / mean + self.damping * ramp, ramp)

        def first() -> tuple[Array, ...]:
            values, vectors = xp.eigh(damped())
            return xp.take(vectors, xp.argsort(-values), 1), m, v

        def iterated() -> tuple[Array, ...]:
            product = damped() @ basis
            order = xp.argsort(-xp.sum(basis * product, 0)[0])
            new = xp.orthonormal(xp.take(product, order, 1))
            return new, _rotate(xp, m, {axis: xp.transpose(basis) @ new}), xp.take(v, order, axis)

        unset = xp.norm(basis[0]) <= 0
        return xp.cond(unset, first, lambda: xp.cond(due, iterated, lambda: (basis, m, v)))


class _Unrotated(Soap, frozen=True):
    """For a parameter without preconditioners, where the rule is element-wise."""

    canonical: ClassVar = False
    decomposes: ClassVar = False

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        return []


def _rotate(xp: Ops, x: Array, bases: dict[int, Array]) -> Array:
    """Multiply each axis by its basis. Each axis in turn moves from the front to the back."""
    if not bases:
        return x
    shape = tuple(x.shape)
    for axis, size in enumerate(shape):
        x = xp.transpose(xp.reshape(x, (size, math.prod(shape) // size)))
        x = x @ bases[axis] if axis in bases else x
    return xp.reshape(x, shape)
