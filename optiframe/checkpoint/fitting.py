"""Bringing saved parameters to the names and axes that they have here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.chain import Plan
from optiframe.checkpoint.names import Names, Param, Side, match
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo

Entry = Mapping[str, Any]


def entries_for(
    plan: Plan, backend: str, saved: Mapping[str, Any], names: Names | None
) -> list[Entry]:
    """The saved entry of each of the plan's parameters."""
    entries = saved["params"]
    theirs = {n: Param(e["role"], tuple(e["shape"]), e["axes"] is None) for n, e in entries.items()}
    ours = {info.name: Param(info.role, info.canonical_shape, info.bare) for info in plan.infos}
    pairs = match(Side(theirs, saved["backend"]), Side(ours, backend), names)
    sources = {here: there for there, here in pairs.items()}
    fitted = []
    for index, info in enumerate(plan.infos):
        source = sources[info.name]
        entry, target = entries[source], (names or {}).get(source, "")
        if isinstance(target, str):
            _check_layout(source, entry, info, saved["backend"] == backend)
        else:
            entry = _transposed(source, entry, target[1], plan, index)
        fitted.append(entry)
    return fitted


def _check_layout(source: str, entry: Entry, info: ParamInfo, same_backend: bool) -> None:
    """Shapes cannot show that a square matrix is the wrong way round, so refuse any doubt."""
    straight = list(range(len(info.shape)))
    if same_backend and source == info.name:
        if (entry["axes"] or straight) != list(info.axes):
            raise CheckpointError(
                f"{source} was saved with another layout than it has here, so one of the two "
                "optimizers does not know its layer. Give both the model."
            )
    elif (entry["axes"] is None) != info.bare and "kernel" in (entry["role"], info.role):
        shape = tuple(entry["shape"])
        if len(shape) > 1 and (shape[0] == shape[1] or shape != info.canonical_shape):
            raise CheckpointError(
                f"{source} was saved with shape {shape} and {info.name} has shape "
                f"{info.canonical_shape}, but only one of them belongs to a known layer, whose "
                "kernel counts as (outputs, inputs, *window). Give the axes that turn the first "
                "into the second, as for numpy.transpose: "
                f"names={{{source!r}: ({info.name!r}, axes)}}"
            )


def _transposed(source: str, entry: Entry, axes: Sequence[int], plan: Plan, index: int) -> Entry:
    rank, declared = len(entry["shape"]), plan.slots(index)
    if sorted(axes) != list(range(rank)):
        raise CheckpointError(f"names: {axes} is not an order of the {rank} axes of {source}")
    if list(axes) == sorted(axes):
        return entry
    if factored := [name for name, slot in declared.items() if slot.shape]:
        raise CheckpointError(f"names: the slots {factored} of {source} cannot be transposed")

    def turned(x: np.ndarray) -> np.ndarray:
        lead = np.ndim(x) - rank  # An ensemble's member axis.
        return np.transpose(x, [*range(lead), *(lead + axis for axis in axes)]) if lead >= 0 else x

    slots = {name: turned(x) for name, x in entry["slots"].items()}
    value = {"value": turned(entry["value"])} if "value" in entry else {}
    return {**entry, "shape": [entry["shape"][axis] for axis in axes], "slots": slots, **value}
