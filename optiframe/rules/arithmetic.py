"""Pieces of arithmetic that several rules share."""

import math

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.rules.base import Scalars

CAUTIOUS_DECAY = "weight_decay.cautious"
"""This name is in `k` if the decay that a rule applies itself is to be cautious."""


def bias_correction(xp: Ops, beta: Array, t: Array) -> Array:
    """1 - beta^t, in a form that keeps its digits in float32."""
    if type(beta) is float:
        expm1 = math.expm1 if type(t) is float else xp.expm1
        return -expm1(t * math.log(beta)) if beta else 1.0
    usable = xp.complement(beta) < 1
    return xp.where(usable, -xp.expm1(t * logarithm(xp, beta)), xp.where(t > 1, 1.0, 1 - beta))


def logarithm(xp: Ops, beta: Array) -> Array:
    """log(beta), or for a beta of 0 some finite number below 0."""
    if known(beta):
        return math.log(beta or 0.5)
    rest = xp.complement(beta)
    return xp.log1p(-xp.where(rest < 1, rest, 0.5))


def trust_ratio(xp: Ops, size: Array, length: Array, eps: Array = 0.0) -> Array:
    """size / (length + eps), or 1 if either norm is 0."""
    usable = xp.minimum(size, length) > 0
    length = length if known_zero(eps) else length + eps
    return xp.where(usable, size, 1.0) / xp.where(usable, length, 1.0)


def blend(average: Array, value: Array, k: Scalars, beta: str) -> Array:
    """One step of an exponential moving average. `k` has the factor `beta` and its complement."""
    return k[beta] * average + k[f"1-{beta}"] * value


def beta_scalars(xp: Ops, betas: tuple[Array, Array]) -> Scalars:
    """The scalars that `blend` reads for "b1" and "b2"."""
    b1, b2 = betas
    if type(b1) is type(b2) is float:
        return {"b1": b1, "1-b1": 1 - b1, "b2": b2, "1-b2": 1 - b2}
    return {"b1": b1, "1-b1": xp.complement(b1), "b2": b2, "1-b2": xp.complement(b2)}


def unless_growing(xp: Ops, p: Array, change: Array, value: Array) -> Array:
    """`value`, or 0 where `change` moves p away from 0. The product of the two could underflow."""
    return xp.where(change * xp.sign(p) > 0, 0.0, value)


def penalties(l1: Array, l2: Array) -> Scalars:
    """The scalars that `proximal_step` reads. A rule with neither penalty skips that step."""
    if l1 is l2 is None:
        return {}
    return {"l1": 0.0 if l1 is None else l1, "l2": 0.0 if l2 is None else l2}


def proximal_step(xp: Ops, p: Array, direction: Array, rate: Array, k: Scalars) -> Array:
    """The change from p to sign(q) max(|q| - rate l1, 0) / (1 + rate l2); q = p - rate direction.

    Subtracting p from that value would lose the digits of a small step.
    Duchi and Singer 2009, "Efficient Learning using Forward-Backward Splitting".
    """
    q = p - rate * direction
    change = -rate * (direction + k["l1"] * xp.sign(q) + k["l2"] * p) / (1 + rate * k["l2"])
    return xp.where(xp.abs(q) <= rate * k["l1"], -p, change)
