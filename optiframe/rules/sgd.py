"""Stochastic gradient descent, and the momentum that RMSprop shares."""

from typing import ClassVar

from optiframe.base.fields import Fraction, NonNegative
from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.rules.base import SIGNED, Rule, Scalars, Slot, Slots, register_rule


class MomentumRule(Rule, frozen=True):
    """Heavy-ball momentum on a direction u, in the two forms that libraries use.

    B = momentum B + u;     p -= lr B      (torch)
    B = momentum B + lr u;  p -= B         (`lr_in_momentum`; Keras)

    With `nesterov`, the step is the next B computed from the same u.
    """

    slot_switches: ClassVar = ("momentum",)

    momentum: NonNegative = 0.0
    nesterov: bool = False
    lr_in_momentum: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {} if known_zero(self.momentum) else {"momentum_buffer": SIGNED}

    def descend(self, u: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        lr, momentum = k["lr"], k["momentum"]
        if "momentum_buffer" not in s:
            return -lr * u, {}
        if self.lr_in_momentum:
            u = lr * u
        buffer = momentum * s["momentum_buffer"] + u
        step = momentum * buffer + u if self.nesterov else buffer
        return -step if self.lr_in_momentum else -lr * step, {"momentum_buffer": buffer}

    def check(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")


@register_rule("sgd")
class SGD(MomentumRule, frozen=True):
    """Momentum on u = (1 - dampening) g, where the first update is not dampened.

    As in torch, `dampening` has no effect while the momentum is 0.

    Polyak 1964; Sutskever et al. 2013, "On the importance of initialization and momentum in deep
    learning".
    """

    dampening: Fraction = 0.0

    def scalars(self, xp: Ops, t: Array, lr: Array, carried: Scalars) -> Scalars:
        gain = xp.where(xp.both(t > 1, self.momentum > 0), 1 - self.dampening, 1.0)
        return {"lr": lr, "momentum": self.momentum, "gain": gain}

    def update(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        undamped = not s or (known(k["gain"]) and k["gain"] == 1)
        return self.descend(g if undamped else k["gain"] * g, s, k)

    def check(self) -> None:
        super().check()
        if self.dampening and self.nesterov:
            raise ValueError("dampening excludes nesterov")


@register_rule("sgdw")
class SGDW(SGD, frozen=True):
    """sgd after decoupled decay, p *= 1 - lr weight_decay.

    Loshchilov and Hutter 2019, "Decoupled Weight Decay Regularization".
    """

    decay_mode: ClassVar = "decoupled"
    default_decay: ClassVar = 1e-2
