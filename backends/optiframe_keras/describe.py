"""Names, roles and layouts of Keras and TensorFlow variables."""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from optiframe.params import ParamInfo
from optiframe.params.infer import layers
from optiframe.params.infer.trees import describe_tree
from optiframe.params.info import LAYER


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


def excludes_by_whole_names() -> bool:
    """Whether Keras 3 searches `var_names` in TensorFlow's "layer/bias:0", and not in "bias"."""
    keras = sys.modules["keras"]
    version = tuple(map(int, keras.__version__.split(".")[:2]))
    return version < (3, 16) and keras.backend.backend() == "tensorflow"


def _layers(layer: Any) -> Iterator[Any]:
    # Keras has no public way to list the layers inside a layer that is not a model.
    flatten = getattr(layer, "_flatten_layers", None)
    return iter(flatten() if flatten else ())


def layer_type(layer: Any) -> str:
    """The class's name, then a colon and the equation if the layer has one. Configs save this."""
    equation = getattr(layer, "equation", None)
    return type(layer).__name__ + (f":{equation}" if isinstance(equation, str) else "")


def layer_types(model: Any) -> list[str]:
    """For each trainable variable, the type of the innermost layer that holds it."""
    owners: dict[int, str] = {}
    for layer in sorted(_layers(model), key=lambda layer: -len(layer.weights)):
        for variable in layer.weights:
            owners[id(variable)] = layer_type(layer)
    return [owners.get(id(variable), "") for variable in model.trainable_variables]


def describe(
    variables: Sequence[Any], types: Sequence[str] | None = None, names: Sequence[str] = ()
) -> list[ParamInfo]:
    if types is not None and len(types) != len(variables):
        raise ValueError(
            f"the optimizer was made for a model with {len(types)} trainable variables, "
            f"but it is built with {len(variables)}. "
            "After freezing layers, make a new optimizer, or load with compile=False."
        )
    names = names or list(map(_name, variables, itertools.count()))
    shapes = [x.shape for x in variables]
    kinds = [given.partition(":") for given in types or [""] * len(names)]
    seen: collections.Counter[str] = collections.Counter()
    paths, unique = [], []  # Layers that share a name are numbered as they appear.
    for position, name in enumerate(names):
        paths.append(f"{seen[name]}/{name}" if seen[name] else name)
        unique.append(f"{name}/{position}" if seen[name] else name)
        seen[name] += 1
    classes = {path: kind for path, (kind, _, _) in zip(paths, kinds, strict=True) if kind}
    found = describe_tree(dict(zip(paths, map(tuple, shapes), strict=True)), classes)
    by_path = dict(zip(paths, found, strict=True))
    for path, (_, _, equation) in zip(paths, kinds, strict=True):
        layer, _, leaf = path.rpartition("/")
        if equation and leaf == "kernel":
            kernel = by_path[path] = layers.einsum_kernel(path, by_path[path].shape, equation)
            if bias := by_path.get(f"{layer}/bias"):
                by_path[bias.name] = layers.einsum_bias(bias.name, bias.shape, kernel)
    return [
        dataclasses.replace(info, name=new, holder=LAYER + kind, held_as=name)
        for info, new, name, (kind, _, _) in zip(
            by_path.values(), unique, names, kinds, strict=True
        )
    ]


def _name(variable: Any, position: int) -> str:
    name = raw_name(variable)
    is_unnamed = name.lower().rstrip("_0123456789") == "variable"  # Keras's and TF's default.
    return str(position) if is_unnamed else name


def statistics(model: Any) -> dict[str, Any]:
    """The running statistics of the model's norm layers."""
    found: dict[str, Any] = {}
    for variable in getattr(model, "non_trainable_variables", ()):
        layer, _, leaf = (name := raw_name(variable)).rpartition("/")
        if leaf in ("moving_mean", "moving_variance"):
            if name in found:  # Layers may share a name.
                name = f"{layer}/{sum(x.endswith(leaf) for x in found)}/{leaf}"
            found[name] = variable
    return found
