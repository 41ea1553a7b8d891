"""The first release's pickles look for these classes in this module."""

from optiframe.spec.groups import Group
from optiframe.stages.average import MovingAverage
from optiframe.stages.clip import ClipNorm
from optiframe.stages.decay import WeightDecay
from optiframe.stages.lookahead import Lookahead

__all__ = ["ClipNorm", "Group", "Lookahead", "MovingAverage", "WeightDecay"]
