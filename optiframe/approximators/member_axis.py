"""The leading axis of members, which the arrays have under `own_inputs=True`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.approximators.inputs import Inputs
from optiframe.approximators.tasks import Forward
from optiframe.networks.runner import Batch, Keywords, Runner
from optiframe.params import member_indices


def check_own_inputs(
    own_inputs: bool | None, members: int | None, per_member: bool | None = None
) -> None:
    for name, value in (("own_inputs", own_inputs), ("per_member", per_member)):
        if value and members is None:
            raise ValueError(f"{name} is for an Ensemble, but this is a single network")
    if own_inputs and per_member is not None and not per_member:
        raise ValueError(
            "own_inputs=True gives each member its own targets too: leave out per_member=False, "
            "and repeat the targets for each member"
        )


def follows_idx(named: Mapping[str, Any], members: int, listed: Sequence[int]) -> bool:
    """Whether the axis has an entry for each listed member, rather than for each of the ensemble.

    It raises if the arrays have neither.
    """
    first = next(iter(named.values()))
    follows = bool(listed) and tuple(first.shape[:1]) == (len(listed),)
    size = len(listed) if follows else members
    for name, x in named.items():
        if tuple(x.shape[:1]) == (size,):
            continue
        entries = f"{size} entries"
        if listed and x is first and len(listed) != members:
            entries += f", or {len(listed)} for the members in idx"
        raise ValueError(
            f"with own_inputs=True, every array starts with the members' axis of {entries}, but "
            f"{name} has the shape {tuple(x.shape)}. Repeat an array that the members share."
        )
    if follows and size == members:
        if list(listed) != list(range(members)):
            raise ValueError(
                f"own_inputs: the {members} entries may be in the order of the members or in that "
                f"of idx={list(listed)}. Put them in the order of the members, and leave out idx."
            )
        return False
    return follows


def entries(inputs: Inputs, idx: Any, members: int | None) -> list[tuple[int, int | None]]:
    """Each member that `idx` names, with its place on the axis, or None if inputs are shared."""
    check_own_inputs(inputs.own, members)
    named = list(range(members or 1)) if idx is None else member_indices(idx, members)
    if not inputs.own:
        return [(member, None) for member in named]
    if follows_idx(inputs.named, members or 1, named if np.ndim(idx) else []):
        return [(member, place) for place, member in enumerate(named)]
    return [(member, member) for member in named]


def entry_of(arrays: Sequence[Any], entry: int | None) -> tuple[Any, ...]:
    """One member's arrays. Its `entry` is None if the members share them."""
    return tuple(x if entry is None else x[entry] for x in arrays)


def refuse_to_pool(
    inputs: Inputs,
    labels: Mapping[str, Any],
    members: int | None,
    runner: Runner | None,
    options: Keywords,
) -> None:
    """Refuse rows that may be the members' own inputs, for a model whose shapes are not known."""
    if not _may_be_own(inputs, labels, members):
        return
    if runner is not None:
        rows = tuple(x[0][:2] for x in inputs.cast(runner.dtype))
        forward = Forward(runner.parts.call, inputs.paths, options)
        try:
            runner.probe(forward, Batch(rows, (), (), np.int32(0)))
        except Exception:  # The network cannot take them as a member's rows.
            return
    name, first = next(iter(inputs.named.items()))
    raise ValueError(
        f"{name} has the shape {tuple(first.shape)}, and its first axis may be the ensemble's "
        f"{members} members or as many rows. For members, pass own_inputs=True. For rows, give "
        "the ensemble an input_shape, or pass own_inputs=False."
    )


def _may_be_own(inputs: Inputs, labels: Mapping[str, Any], members: int | None) -> bool:
    """Whether the inputs, the targets and the mask all read as (members, rows, ...)."""
    if members is None or members == 1 or all(len(x) < 3 for x in inputs.shapes.values()):
        return False
    if "mask" in labels and labels["mask"].ndim < 3:
        return False
    others = [x.shape for name, x in labels.items() if name != "weights"]
    leads = {shape[:2] for shape in (*inputs.shapes.values(), *others)}
    return len(leads) == 1 and leads.pop()[0] == members
