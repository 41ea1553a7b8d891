"""The step with L1 and L2 penalties that Adagrad and Yogi share."""

from optiframe.base.ops import Array, Ops
from optiframe.rules.base import Scalars


def penalties(l1: Array, l2: Array) -> Scalars:
    """What `proximal_step` reads. A rule with neither penalty does not take it."""
    if l1 is l2 is None:
        return {}
    return {"l1": 0.0 if l1 is None else l1, "l2": 0.0 if l2 is None else l2}


def proximal_step(xp: Ops, p: Array, direction: Array, rate: Array, k: Scalars) -> Array:
    """The change to sign(q) max(|q| - rate l1, 0) / (1 + rate l2), with q = p - rate direction.

    It is not that value less p, which would lose the digits of a small step.
    Duchi and Singer 2009, "Efficient Learning using Forward-Backward Splitting".
    """
    q = p - rate * direction
    change = -rate * (direction + k["l1"] * xp.sign(q) + k["l2"] * p) / (1 + rate * k["l2"])
    return xp.where(xp.abs(q) <= rate * k["l1"], -p, change)
