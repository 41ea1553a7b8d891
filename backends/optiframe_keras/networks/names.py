"""Names for a Keras model's weights that are the same in every process."""

from collections.abc import Iterator
from typing import Any

import keras


def named_weights(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any, Any]]:
    """Each weight once, with its layer, named by the attributes that lead to it.

    Keras's own paths number the layers of the whole process, so they differ from run to run.
    """
    for name, child in _children(layer):
        yield from named_weights(child, f"{path}{name}/", seen)
    names = [variable.name for variable in layer.weights if id(variable) not in seen]
    for index, variable in enumerate([v for v in layer.weights if id(v) not in seen]):
        seen.add(id(variable))
        unnamed = variable.name.startswith("variable") or names.count(variable.name) > 1
        yield f"{path}{index if unnamed else variable.name}", variable, layer


def _children(layer: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(layer, (keras.Sequential, keras.Function)):
        inner = [x for x in layer.layers if not isinstance(x, keras.layers.InputLayer)]
        yield from ((str(index), child) for index, child in enumerate(inner))
        return
    # On torch, a layer is a module, which keeps the layers that it is given in `_modules`.
    attributes = vars(layer) | vars(layer).get("_modules", {})
    # Private lists come last: Keras and TensorFlow hold every layer a second time in theirs.
    for name in sorted(attributes, key=lambda n: (n[0] == "_", not hasattr(attributes[n], "call"))):
        value = attributes[name]
        if isinstance(value, keras.Layer):
            yield name.strip("_").removesuffix("_dense"), value
        elif isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}/{key}", x) for key, x in items if isinstance(x, keras.Layer))
