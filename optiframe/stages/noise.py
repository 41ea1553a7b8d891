"""Gradient noise."""

from typing import ClassVar

from optiframe.base.fields import Count, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slot, Slots
from optiframe.schedules import noise
from optiframe.stages.base import Stage, Step

PLACE = "noise_place"
"""The slot that tells the elements apart."""
_KEYS = [f"key{at}" for at in range(noise.ROUNDS)]


class GradientNoise(Stage, frozen=True, kw_only=True):
    """g += z sqrt(eta / t^gamma), where z is standard normal: a hash of seed, t and the element.

    Neelakantan et al. 2015, "Adding Gradient Noise Improves Learning for Very Deep Networks".

    The noise is the same on each framework and for each member of an ensemble, and repeats after
    2^24 elements. A layer that is added later may get noise that another has had.
    """

    key: ClassVar = "gradient_noise"
    slot_prefix: ClassVar = ""

    eta: NonNegative = 0.01
    gamma: NonNegative = 0.55
    seed: Count = 0

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {PLACE: Slot("places")}

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        """The hash needs the count as an integer, and one that lookahead does not restart."""
        xp = step.xp
        spread = xp.sqrt(self.eta / xp.power(xp.real(done) + 1, self.gamma))
        keys = zip(_KEYS, noise.keys(xp, done, self.seed), strict=True)
        return {f"{self.key}.{name}": x for name, x in [("spread", spread), *keys]}

    def gradient(self, xp: Ops, p: Array, g: Array, s: Slots, k: Scalars) -> tuple[Array, Slots]:
        z = noise.normals(xp, s[PLACE], [k[name] for name in _KEYS])
        return g + k["spread"] * z, s
