"""Offline reinforcement learning with a Decision Transformer, on any backend."""

from optiframe.transformer.batch import Batch
from optiframe.transformer.config import Config
from optiframe.transformer.episodes import Episodes
from optiframe.transformer.model import DecisionTransformer
from optiframe.transformer.rollout import SoftmaxSampler, StatefulWrapper

__all__ = [
    "Batch",
    "Config",
    "DecisionTransformer",
    "Episodes",
    "SoftmaxSampler",
    "StatefulWrapper",
]
