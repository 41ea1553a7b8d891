"""The Keras backend's entry point. Importing it imports neither Keras nor TensorFlow."""

import importlib
import sys
from types import ModuleType
from typing import Any

from optiframe import backends, trees

FRAMEWORKS = ("keras",)
EXTRA = "tensorflow"


def part(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"optiframe_keras.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "tensorflow":
            raise backends.not_installed("tensorflow", EXTRA) from error
        raise


def loaded_classes(*paths: str) -> tuple[type, ...]:
    """Those of the named classes whose package is already imported."""
    found = []
    for path in paths:
        package, *names = path.split(".")
        value: Any = sys.modules.get(package)
        for name in names:
            value = getattr(value, name, None)
        found.append(value)
    return tuple(filter(None, found))


def handles(params: Any) -> bool:
    classes = loaded_classes(
        "keras.layers.Layer", "keras.Variable", "tensorflow.Module", "tensorflow.Variable"
    )
    return any(isinstance(leaf, classes) for leaf in trees.flatten(params).values())
