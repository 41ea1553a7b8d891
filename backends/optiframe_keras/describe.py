"""Names, roles and layouts of Keras and TensorFlow variables."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from optiframe.params import ParamInfo, describe_by_name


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


def raw_name(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name).partition(":")[0]


def _layers(layer: Any) -> Iterator[Any]:
    # Keras has no public way to list the layers inside a layer that is not a model.
    flatten = getattr(layer, "_flatten_layers", None)
    return iter(flatten() if flatten else ())


def layer_types(model: Any) -> list[str]:
    """For each trainable variable, the class name of the innermost layer that holds it."""
    owners: dict[int, str] = {}
    for layer in sorted(_layers(model), key=lambda layer: -len(layer.weights)):
        for variable in layer.weights:
            owners[id(variable)] = type(layer).__name__
    return [owners.get(id(variable), "") for variable in model.trainable_variables]


def describe(variables: Sequence[Any], types: Sequence[str] | None = None) -> list[ParamInfo]:
    if types is not None and len(types) != len(variables):
        raise ValueError(
            f"the optimizer was made for a model with {len(types)} trainable variables, "
            f"but it is built with {len(variables)}. "
            "After freezing layers, make a new optimizer, or load with compile=False."
        )
    infos: dict[str, ParamInfo] = {}
    for position, variable in enumerate(variables):
        name = raw_name(variable)
        if name.lower().rstrip("_0123456789") == "variable":  # What both call an unnamed one.
            name = str(position)
        info = describe_by_name(name, tuple(variable.shape), types[position] if types else "")
        if name in infos:
            info = dataclasses.replace(info, name=f"{name}/{position}")
        infos[info.name] = info
    return list(infos.values())
