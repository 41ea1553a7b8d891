"""Changes the role or layout in a parameter's description, as a spec's `parameters` ask."""

import dataclasses
from collections.abc import Sequence

from optiframe.params.info import BY_RANK, OUTPUTS, ROLES, STACKED, ParamInfo, each_alone


def with_role(info: ParamInfo, role: str) -> ParamInfo:
    if role == "kernel" and len(info.slice_shape) < 2:
        raise ValueError(f"{info.name} has shape {info.shape}, but a kernel is at least a matrix")
    doubts = [doubt for doubt in info.doubts if doubt not in (*ROLES, BY_RANK)]
    is_new = role == "kernel" and info.role != "kernel" and BY_RANK not in info.doubts
    if is_new and info.bare:
        doubts.append(OUTPUTS)
    return dataclasses.replace(info, role=role, doubts=tuple(doubts))


def with_stack(info: ParamInfo, stack: Sequence[int]) -> ParamInfo:
    """Describe the parameter as a stack of independent tensors along these stored axes."""
    stack = _checked(info, stack)
    doubts = tuple(doubt for doubt in info.doubts if doubt != STACKED)
    if stack == list(info.axes[: info.stacked]) and info.has_whole_stack:
        return dataclasses.replace(info, doubts=doubts)
    rest = [axis for axis in range(len(info.shape)) if axis not in stack]
    layout, role = each_alone(rest), info.role
    if BY_RANK in doubts:
        by_rank = ParamInfo.of_bare(info.name, [info.shape[axis] for axis in rest])
        role, doubts = by_rank.role, tuple(x for x in by_rank.doubts if x != STACKED)
    elif role == "kernel" and len(rest) < 2:
        role = "other"
    elif role == "kernel" and info.axes[info.stacked] != min(info.axes[info.stacked :]):
        found = [axis for axis in outputs_of(info) if axis in rest[1:]] or rest[-1:]
        *window, inputs = (axis for axis in rest if axis not in found)
        layout = [found, [inputs], *each_alone(window)]
    if len(rest) == 2:  # A matrix has no heads and no window to be unsure of.
        doubts = tuple(x for x in doubts if x != OUTPUTS or info.bare)
    return _laid_out(info, role, stack, layout, doubts, info.bare)


def with_outputs(
    info: ParamInfo, outputs: Sequence[int], window: Sequence[int] | None
) -> ParamInfo:
    """Describe the parameter as a kernel with these axes. The remaining axes are its inputs."""
    stack = list(info.axes[: info.stacked]) if info.has_whole_stack else []
    every = _checked(info, [*stack, *outputs, *(window or ())])
    outputs, windows = every[len(stack) :][: len(outputs)], every[len(stack) + len(outputs) :]
    if not (inputs := [axis for axis in range(len(info.shape)) if axis not in every]):
        raise ValueError(f"no axis of {info.name} is left for its inputs")
    doubts = tuple(doubt for doubt in info.doubts if doubt == STACKED)
    is_known = info.role == "kernel" and not info.bare and OUTPUTS not in info.doubts
    if is_known and window is None and outputs == outputs_of(info):
        return dataclasses.replace(info, doubts=doubts)
    return _laid_out(info, "kernel", stack, [outputs, inputs, *each_alone(windows)], doubts, False)


def as_stored(info: ParamInfo) -> ParamInfo:
    """Describe the parameter as a stock optimizer sees it: one tensor with its stored axes."""
    doubts = tuple(doubt for doubt in info.doubts if doubt not in (STACKED, OUTPUTS))
    if not info.stacked and len(info.canonical_shape) == len(info.shape):
        return dataclasses.replace(info, doubts=doubts)
    return _laid_out(info, info.role, [], each_alone(range(len(info.shape))), doubts, True)


def outputs_of(info: ParamInfo) -> list[int]:
    """The stored axes that hold a kernel's outputs."""
    return list(info.layout[info.stacked] or info.axes[info.stacked :][:1])


def _checked(info: ParamInfo, axes: Sequence[int]) -> list[int]:
    rank = len(info.shape)
    if any(not -rank <= axis < rank for axis in axes):
        raise ValueError(f"{info.name} has shape {info.shape}, and so no axis {max(axes, key=abs)}")
    counted = [axis % rank for axis in axes]
    if len(set(counted)) < len(counted):
        raise ValueError(
            f"an axis of {info.name} is given two meanings; they count as it is stored"
        )
    return counted


def _laid_out(
    info: ParamInfo,
    role: str,
    stack: Sequence[int],
    layout: Sequence[Sequence[int]],
    doubts: Sequence[str],
    bare: bool,
) -> ParamInfo:
    whole = [*each_alone(stack), *layout]
    new = ParamInfo.of_layer(info.name, info.shape, role, whole, len(stack), doubts)
    kept = {name: getattr(info, name) for name in ("named", "is_statistic", "wrapped_name")}
    return dataclasses.replace(new, bare=bare, **kept)
