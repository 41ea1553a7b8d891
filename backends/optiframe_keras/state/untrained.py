"""The variables of a Keras model or a `tf.Module` that its optimizer does not have."""

import collections
import dataclasses
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

from optiframe.backend.driver import Frozen, Untrained
from optiframe_keras.describe import describe, layer_type, raw_name, statistics


def variables(model: Any, trained: Sequence[Any], trained_statistics: Container[str]) -> Untrained:
    """The model's untrained state, holding the variables instead of their values."""
    of_norms, owners = statistics(model), owning_layers(model)
    known = set(map(id, (*trained, *of_norms.values())))
    weights = [
        x for x in getattr(model, "weights", None) or model.variables if hasattr(x, "assign")
    ]
    rest = [x for x in weights if id(x) not in known]
    frozen = [x for x in rest if id(x) in owners or x.trainable]
    taken, unnamed = set(map(raw_name, trained)), collections.Counter[str]()

    def unique(name: str) -> str:
        """Layers may share a name, and Keras numbers unnamed weights through the whole process."""
        layer, slash, leaf = name.rpartition("/")
        if re.fullmatch(r"[vV]ariable(_\d+)?", leaf):
            name = f"{layer}{slash}variable_{unnamed[layer]}"
            unnamed[layer] += 1
        while name in taken:
            name += "'"
        taken.add(name)
        return name

    infos = describe(frozen, [owners.get(id(x), "") for x in frozen]) if frozen else []
    infos = [dataclasses.replace(info, name=unique(info.name)) for info in infos]
    known |= set(map(id, frozen))
    params = list(filter({*map(id, (*trained, *frozen))}.__contains__, map(id, weights)))
    seeds = [x for x in model.variables if "seed_generator" in x.name]
    return Untrained(
        [Frozen(info, x, params.index(id(x))) for info, x in zip(infos, frozen, strict=True)],
        {name: x for name, x in of_norms.items() if name not in trained_statistics},
        {unique(raw_name(x)): x for x in rest if id(x) not in known},
        {unique(raw_name(x)): x for x in seeds},
    )


def _layers(model: Any) -> Iterable[Any]:
    return model._flatten_layers() if hasattr(model, "_flatten_layers") else ()


def finalize(model: Any) -> None:
    """Refresh layers after a load. `Normalization` uses constants made from its weights."""
    for layer in _layers(model):
        if hasattr(layer, "finalize_state") and layer.weights:
            layer.finalize_state()


def owning_layers(model: Any) -> dict[int, str]:
    """For each weight that would train if its layer were not frozen, the type of that layer."""
    # Keras has no public way to tell a frozen kernel from a moving mean.
    return {
        id(variable): layer_type(layer)
        for layer in _layers(model)
        for attribute in ("_trainable_variables", "_trainable_weights")
        for variable in getattr(layer, attribute, ())
    }
