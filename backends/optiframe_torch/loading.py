"""Checks a torch state dict, and shields it from what `Optimizer.load_state_dict` would do to it.

torch matches state by position, casts slots to the parameter's dtype, and shares their memory
with the dict.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optiframe.errors import CheckpointError, SpecError
from optiframe.params import ParamInfo
from optiframe.spec import Spec
from optiframe_torch.groups import Group, GroupReader
from optiframe_torch.slots import slot_shape, tensor_slots, work_dtype

FORMAT = 1
STAMP = "optiframe"


@dataclasses.dataclass
class Shielded:
    """torch passes on objects of unknown type untouched."""

    entry: dict[str, Any]


def stamp(spec: Spec) -> str:
    """Goes into each saved group, since some hosts keep only `state` and `param_groups`."""
    return f"{FORMAT}/{spec.name}"


def prepare(
    saved: Mapping[str, Any],
    spec: Spec,
    groups: Sequence[Group],
    infos: list[ParamInfo],
    members: int | None,
) -> dict[str, Any]:
    """`saved`, checked and put in the order of `groups`."""
    saved_groups = [dict(group) for group in saved["param_groups"]]
    sizes = [[len(group["params"]) for group in each] for each in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"the saved groups hold {sizes[0]} parameters, but these hold {sizes[1]}"
        )
    for theirs, ours in zip(saved_groups, groups, strict=True):
        _check_stamp(theirs.pop(STAMP, None), spec)
        _reorder(theirs, ours)
    try:
        plan = GroupReader(spec, infos).plan(saved_groups)
    except (KeyError, SpecError) as error:
        raise CheckpointError(f"the saved param groups are damaged: {error}") from error

    keys = [key for group in saved_groups for key in group["params"]]
    params = [param for group in groups for param in group["params"]]
    counters, state = plan.first_counters(), {}
    for index, (key, param) in enumerate(zip(keys, params, strict=True)):
        entry = {
            n: x.detach().clone() if isinstance(x, Tensor) else x
            for n, x in saved["state"].get(key, {}).items()
        }
        declared, name = tensor_slots(plan, index), infos[index].name
        held = [n for n in entry if n not in counters and n != "seen" and "@" not in n]
        if held and set(held) != set(declared):
            raise CheckpointError(
                f"{name} was saved with the slots {held}, but this spec keeps {list(declared)}"
            )
        for slot in held:
            shape = slot_shape(declared[slot], param, members)
            if not isinstance(entry[slot], Tensor) or entry[slot].shape != shape:
                found = tuple(getattr(entry[slot], "shape", ()))
                raise CheckpointError(
                    f"the {slot} of {name} was saved with shape {found}, but here it has {shape}"
                )
            entry[slot] = entry[slot].to(param.device, work_dtype(param))
        if entry:
            state[key] = Shielded(entry)
    if state and not any("step" in shielded.entry for shielded in state.values()):
        raise CheckpointError("the saved state has slots but no step counter")
    return {"state": state, "param_groups": saved_groups}


def _check_stamp(found: str | None, spec: Spec) -> None:
    if found is None:
        raise CheckpointError("this state dict was not saved by an optiframe optimizer")
    version, _, name = str(found).partition("/")
    if not version.isdigit() or int(version) > FORMAT:
        raise CheckpointError(f"the state dict has format {version}; upgrade optiframe to read it")
    if name != spec.name:
        raise CheckpointError(f"the state dict was saved with the rule {name}, not {spec.name}")


def _reorder(saved: Group, group: Group) -> None:
    """Match by name where both sides have the same names. Renamed models keep their order."""
    theirs, ours = saved.pop("param_names", None), group.get("param_names")
    if theirs is None or ours is None:
        return
    if sorted(theirs) == sorted(ours) and len(set(ours)) == len(ours):
        by_name = dict(zip(theirs, saved["params"], strict=True))
        saved["params"] = [by_name[name] for name in ours]
    elif not all(
        a.split(".")[-1] == b.split(".")[-1] and (a == b or a not in ours)
        for a, b in zip(theirs, ours, strict=True)
    ):
        raise CheckpointError(
            f"the saved parameters {sorted(set(theirs) - set(ours))} "
            f"do not match {sorted(set(ours) - set(theirs))}"
        )
