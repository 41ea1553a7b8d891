"""LAMB."""

from typing import ClassVar

from optiframe.base.fields import NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules.adam import MomentRule
from optiframe.rules.arithmetic import bias_correction, trust_ratio
from optiframe.rules.base import Scalars, Slots, register_rule


@register_rule("lamb")
class Lamb(MomentRule, frozen=True):
    """u = (m/c1)/D + weight_decay p;  p -= lr u |p|/|u|, with m, c1 and D as in `MomentRule`.

    Norms are per tensor, and their ratio is 1 if either is 0. Keras 3 decays outside u, which is
    the weight decay mode `decoupled`.
    You et al. 2020, "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".
    """

    decay_mode: ClassVar = "in_trust_ratio"
    own_decay: ClassVar = "in_trust_ratio"

    eps: NonNegative = 1e-6

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        of_moment = 1 / bias_correction(xp, self.betas[0], t)
        return self.moment_scalars(xp, t) | {"lr": lr, "of_moment": of_moment}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        m, denominator, slots = self.moments(xp, g, s, k)
        u = k["of_moment"] * m / denominator + k["weight_decay"] * p
        return -k["lr"] * trust_ratio(xp, xp.norm(p), xp.norm(u)) * u, slots
