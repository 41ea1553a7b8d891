"""Gradient noise."""

from collections.abc import Mapping
from typing import Any, ClassVar

from optiframe.base.fields import Count, NonNegative
from optiframe.base.ops import Array, Ops
from optiframe.rules import Rule, Scalars, Slot
from optiframe.schedules import noise
from optiframe.stages.base import ParamUpdate, Stage, Step, read_stage

PLACE = "noise_place"
"""The slot that tells the elements apart. The plan fills it with `params.places`."""
_KEYS = [f"gradient_noise.key{at}" for at in range(noise.ROUNDS)]


class GradientNoise(Stage, frozen=True, kw_only=True):
    """g += z sqrt(eta / t^gamma), where z is standard normal: a hash of seed, t and the element.

    Neelakantan et al. 2015, "Adding Gradient Noise Improves Learning for Very Deep Networks".

    The noise is the same on each framework and for each member of an ensemble, and repeats after
    2^24 elements. A layer that is added later may get noise that another has had.
    """

    key: ClassVar = "gradient_noise"
    takes_rows: ClassVar = False

    eta: NonNegative = 0.01
    gamma: NonNegative = 0.55
    seed: Count = 0

    @classmethod
    def read(cls, data: Mapping[str, Any], rule: Rule) -> "GradientNoise | None":
        return read_stage(cls, data)

    def slots(self) -> dict[str, Slot]:
        return {PLACE: Slot()}

    def param_scalars(self, step: Step, rule: Rule, lr: Array, done: Array) -> Scalars:
        xp = step.xp
        spread = xp.sqrt(self.eta / xp.power(xp.real(done) + 1, self.gamma))
        keys = zip(_KEYS, noise.keys(xp, done, self.seed), strict=True)
        return {"gradient_noise.spread": spread, **dict(keys)}

    def before_rule(self, xp: Ops, u: ParamUpdate, k: Scalars) -> None:
        z = noise.normals(xp, u.old[PLACE], [k[name] for name in _KEYS])
        u.g = u.g + k["gradient_noise.spread"] * z
