"""Regressors around a torch module, a Keras model or a flax module.

`model` is the interface and `training` the one fit loop, over the adapter in `optiframe.networks`.
"""

from optiframe.approximators.ensemble import Ensemble
from optiframe.approximators.model import Approximator
from optiframe.approximators.mushroom import MushroomApproximator
from optiframe.approximators.training import History

__all__ = ["Approximator", "Ensemble", "History", "MushroomApproximator"]
