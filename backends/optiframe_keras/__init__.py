"""optiframe for Keras and TensorFlow.

`from optiframe_keras import Optimizer` registers the class with Keras, which a process must do
before it loads a saved model. For Keras 2 and tf_keras, import `LegacyOptimizer`.
"""

import sys
from typing import Any

from optiframe import backends

__all__ = ["LegacyOptimizer", "Optimizer"]

_MODULES = {"Optimizer": "optimizer", "LegacyOptimizer": "legacy"}


def __getattr__(name: str) -> Any:
    # Finding backends imports this package, which must not import a framework.
    if name in _MODULES:
        return getattr(backends.load("keras").part(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if getattr(sys.modules.get("keras"), "__version__", "").startswith("3"):
    import optiframe_keras.optimizer  # noqa: F401  Keras is loaded anyway, so register at once.
