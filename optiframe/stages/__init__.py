"""The stages around a rule. Each is one file, with its settings, slots, scalars and arithmetic."""

from optiframe.stages.accumulate import Accumulate
from optiframe.stages.adaptive_clip import AdaptiveClip
from optiframe.stages.average import MovingAverage
from optiframe.stages.base import ParamUpdate, Stage
from optiframe.stages.cautious import Cautious
from optiframe.stages.centralize import Centralize
from optiframe.stages.clip import ClipNorm, ClipValue
from optiframe.stages.clip_update import ClipUpdate
from optiframe.stages.decay import WeightDecay
from optiframe.stages.lookahead import Lookahead
from optiframe.stages.maximize import Maximize
from optiframe.stages.noise import GradientNoise
from optiframe.stages.registry import STAGES, append, register_stage

__all__ = ["STAGES", "ParamUpdate", "Stage", "register_stage"]

append(
    Accumulate,
    Maximize,
    ClipNorm,
    ClipValue,
    AdaptiveClip,
    Centralize,
    GradientNoise,
    Cautious,
    WeightDecay,
    ClipUpdate,
    Lookahead,
    MovingAverage,
)
