"""Pairing the saved averages of buffers with a model's buffers."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from optiframe.checkpoint.untrained import as_reals, place
from optiframe.errors import CheckpointError, OptiframeWarning, listed
from optiframe.state import buffers
from optiframe.state.storage import Storage

KEY = "buffer_averages"


def exported(storage: Storage) -> dict[str, Any]:
    found = {name: as_reals(storage.to_numpy(x)) for name, x in buffers.saved(storage).items()}
    return {KEY: found} if found else {}


def imported(
    storage: Storage, saved: Mapping[str, Any], pairs: Mapping[str, str], in_order: bool
) -> dict[str, np.ndarray]:
    """The saved averages by their names here. `pairs` has each saved parameter's name here."""
    if not (storage.buffers and saved.get(KEY)):
        return {}
    ours, theirs, found = buffers.read(storage), saved[KEY], {}
    is_complex = {name: "complex" in str(x.dtype) for name, x in ours.items()}
    shapes = {name: (*x.shape, *[2] * is_complex[name]) for name, x in ours.items()}
    there = {name: tuple(np.shape(x)) for name, x in theirs.items()}
    for source, name in paired(there, shapes, pairs, in_order).items():
        value = np.asarray(theirs[source])
        if value.shape != shapes[name]:
            raise CheckpointError(
                f"the average of the buffer {name} was saved with shape {value.shape}, but here it "
                f"has {shapes[name]}. Load the model's buffers first, or build the same model."
            )
        found[name] = value[..., 0] + 1j * value[..., 1] if is_complex[name] else value
    return found


def paired(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], pairs: Mapping[str, str], in_order: bool
) -> dict[str, str]:
    """The name here of each saved average that has a place. Both sides are shapes by name.

    An average follows its layer's parameters. Without any, its name decides, or else its kind and
    shape. `in_order` lets the position decide among those that are still alike.
    """
    layers = {place(there)[0]: place(here)[0] for there, here in pairs.items()}
    places, found = {place(name): name for name in ours}, {}
    for source in theirs:
        layer, kind = place(source)
        if layer in layers and (layers[layer], kind) in places:
            found[source] = places.pop((layers[layer], kind))
    rest = [x for x in theirs if place(x)[0] not in layers]
    found |= {x: places.pop(place(x)) for x in rest if place(x) in places}
    rest = [x for x in rest if x not in found]
    for form in {(place(x)[1], theirs[x]) for x in rest}:
        sources = [x for x in rest if (place(x)[1], theirs[x]) == form]
        targets = [x for (_, kind), x in places.items() if (kind, ours[x]) == form]
        if len(sources) == len(targets) and (in_order or len(sources) == 1):
            found |= zip(sources, targets, strict=True)
    # Only torch counts batches.
    if lost := [x for x in theirs if x not in found and place(x)[1] != "count"]:
        warnings.warn(
            f"the saved averages of the buffers {listed(lost)} have no place in this model. Those "
            "of its own buffers that the state lacks start from their present values.",
            OptiframeWarning,
            stacklevel=4,
        )
    return found
