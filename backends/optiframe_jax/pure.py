"""The module names under which earlier releases' pickles look for classes."""

import sys

from optiframe_jax.state import layout
from optiframe_jax.state.packing import OptiframeState

__all__ = ["OptiframeState"]
sys.modules["optiframe_jax.param_states"] = layout
