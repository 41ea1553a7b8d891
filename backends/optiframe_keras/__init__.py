"""optiframe for Keras and TensorFlow.

`from optiframe_keras import Optimizer` registers the class with Keras, which a process must do
before it loads a saved model. For Keras 2 and tf_keras, import `LegacyOptimizer`.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from optiframe.backend import load

if TYPE_CHECKING:
    from optiframe_keras.callback import SpecCallback
    from optiframe_keras.legacy import LegacyOptimizer
    from optiframe_keras.optimizer import Optimizer

__all__ = ["LegacyOptimizer", "Optimizer", "SpecCallback"]

_MODULES = {"Optimizer": "optimizer", "LegacyOptimizer": "legacy", "SpecCallback": "callback"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Finding backends imports this package, which must not import a framework.
        if name in _MODULES:
            with load("keras").importing():
                return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if getattr(sys.modules.get("keras"), "__version__", "").startswith("3"):
    importlib.import_module(f"{__name__}.optimizer")  # Keras is loaded anyway, so register now.
