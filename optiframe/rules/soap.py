"""SOAP."""

import math
from collections.abc import Hashable
from typing import ClassVar

import msgspec
import numpy as np

from optiframe.base.fields import Beta, Count, NonNegative, Period
from optiframe.base.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.rules.arithmetic import CAUTIOUS_DECAY, beta_scalars, bias_correction, unless_growing
from optiframe.rules.base import (
    POSITIVE,
    SIGNED,
    Rule,
    Scalars,
    Slot,
    Slots,
    either_way_round,
    register_rule,
)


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

    It still divides rounding errors by eps in directions without a gradient, so backends agree
    better with a larger eps. A null `shampoo_beta` is b2. On Apple's MPS, the decompositions run on
    the CPU.
    """

    default_lr: ClassVar = 3e-3
    default_decay: ClassVar = 1e-2
    decay_mode: ClassVar = "decoupled"
    own_decay: ClassVar = "decoupled"
    masks_own_decay: ClassVar = True
    canonical: ClassVar = True

    betas: tuple[Beta, Beta] = (0.95, 0.95)
    eps: NonNegative = 1e-8
    shampoo_beta: Beta | None = None
    precondition_frequency: Period = 10
    max_precondition_dim: Count = 10_000
    damping: NonNegative = 1e-3

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        return [i for i, n in enumerate(shape) if len(shape) > 1 and n <= self.max_precondition_dim]

    def for_param(self, info: ParamInfo) -> Rule:
        if self._axes(info.canonical_shape):
            return self
        return _Unrotated(**msgspec.structs.asdict(self))

    def layout_key(self, layout: tuple[tuple[int, ...], ...]) -> Hashable:
        return either_way_round(layout)

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        squares = {i: Slot(shape=(shape[i], shape[i]), kind="exact") for i in self._axes(shape)}
        matrices = {f"{name}{i}": slot for i, slot in squares.items() for name in ("gram", "basis")}
        return {"exp_avg": SIGNED, "exp_avg_sq": POSITIVE, **matrices}

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        live, n = xp.where(t > 1, 1.0, 0.0), xp.maximum(t - 1, 1.0)
        c1, c2 = (bias_correction(xp, beta, n) for beta in self.betas)
        beta = self.betas[1] if self.shampoo_beta is None else self.shampoo_beta
        k = beta_scalars(xp, self.betas) | {"shampoo": beta, "1-shampoo": xp.complement(beta)}
        k |= {"eps": self.eps, "damping": self.damping}
        return k | {"live": live, "lr": live * lr, "size": -lr * xp.sqrt(c2) / c1}

    def periodic_scalars(self, xp: Ops, done: Array) -> Scalars:
        due = xp.both(done > 0, done % self.precondition_frequency < 1)
        return {"refresh": xp.where(due, 1.0, 0.0)}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        bases = {int(name[5:]): s[name] for name in sorted(s) if name.startswith("basis")}
        rotated = _rotate(xp, g, bases)
        m = xp.lerp(s["exp_avg"], rotated, k["1-b1"] * k["live"])
        v = xp.lerp(s["exp_avg_sq"], rotated * rotated, k["1-b2"] * k["live"])
        root = xp.sqrt(v) + (k["eps"] + (1 - k["live"]))  # At first, m = v = 0 and eps may be 0.
        step = _rotate(xp, m / root, bases, back=True)
        slots: Slots = {}
        beta, rest = k["shampoo"], k["1-shampoo"]
        for i, basis in bases.items():
            others = [axis for axis in range(len(g.shape)) if axis != i]
            rows = xp.transpose(g, [i, *others]) if i else g
            rows = xp.reshape(rows, (g.shape[i], math.prod(g.shape[axis] for axis in others)))
            gram = xp.add_product_to_slot(beta, s[f"gram{i}"], rest, rows, xp.transpose(rows))
            basis, m, v = self._refreshed(xp, gram, basis, m, v, i, k)
            slots |= {f"gram{i}": gram, f"basis{i}": basis}
        decay = k["lr"] * k["weight_decay"]  # The authors decay after the step.
        if CAUTIOUS_DECAY in k:
            change = k["size"] * step
            change = xp.add_scaled(change, unless_growing(xp, p, change, p + change), -decay)
        else:
            change = xp.add_scaled(k["size"] * (1 - decay) * step, p, -decay)
        return change, slots | {"exp_avg": m, "exp_avg_sq": v}

    def _refreshed(
        self, xp: Ops, gram: Array, basis: Array, m: Array, v: Array, axis: int, k: Scalars
    ) -> Array:
        """The new basis, m rotated into it, and v with its entries in the new order."""
        size, due = gram.shape[0], k["refresh"] > 0

        def damped() -> Array:
            ramp = xp.constant(np.linspace(2, 1, size), gram.dtype, gram)
            mean = xp.sum(xp.diagonal(gram)) / size
            # A skipped update is computed too, and decompositions refuse NaN.
            usable = xp.both(mean > 0, xp.isfinite(mean))
            scaled = xp.where(usable, gram / xp.where(usable, mean, 1.0), 0.0)
            return scaled + xp.diagonal_matrix(xp.where(usable, k["damping"] * ramp, ramp))

        def first() -> tuple[Array, ...]:
            values, vectors = xp.eigh(damped())
            return xp.take(vectors, xp.argsort(-values), 1), m, v

        def iterated() -> tuple[Array, ...]:
            product = damped() @ basis
            order = xp.argsort(-xp.sum(basis * product, 0)[0])
            new = xp.orthonormal(xp.take(product, order, 1))
            if math.prod(m.shape) < size * size:  # Turning m twice is cheaper than Q' Q_new.
                turned = _rotate(xp, _rotate(xp, m, {axis: basis}, back=True), {axis: new})
            else:
                turned = _rotate(xp, m, {axis: xp.transpose(basis) @ new})
            return new, turned, xp.take(v, order, axis)

        unset = xp.norm(basis[0]) <= 0
        return xp.cond(unset, first, lambda: xp.cond(due, iterated, lambda: (basis, m, v)))


class _Unrotated(Soap, frozen=True):
    """SOAP for a parameter without preconditioners, where the rule is element-wise."""

    canonical: ClassVar = False

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        return []


def _rotate(xp: Ops, x: Array, bases: dict[int, Array], back: bool = False) -> Array:
    """Multiply each axis by its basis, or to go `back`, by the transpose."""
    if not bases:
        return x
    shape = tuple(x.shape)
    if len(shape) == 2:
        if 0 in bases:
            x = (bases[0] if back else xp.transpose(bases[0])) @ x
        return x @ (xp.transpose(bases[1]) if back else bases[1]) if 1 in bases else x
    for axis, size in enumerate(shape):  # Each axis in turn moves from the front to the end.
        x = xp.transpose(xp.reshape(x, (size, math.prod(shape) // size)))
        if axis in bases:
            x = x @ (xp.transpose(bases[axis]) if back else bases[axis])
    return xp.reshape(x, shape)
