"""Pins the roles and layouts that the first release gave to parameters.

That release knew no stacks, and took any unknown matrix for a kernel. State of formats 1 and 2
depends on those descriptions, so a load pins them wherever today's would give other numbers. A
pinned run saves a flag, and the next load pins the same descriptions again. Never change them.
"""

import dataclasses
from collections.abc import Container, Sequence

from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo, flat_order
from optiframe.params.infer import bare
from optiframe.params.info import BY_RANK, PYTREE
from optiframe.plan import checks, treatment
from optiframe.spec import Spec
from optiframe.state.storage import Pin, Storage

_LAST_FORMAT = 2
_KNOWN_MODULES = {
    *("nn.Linear", "nn.Bilinear", "nn.RNNBase", "nn.RNNCellBase", "nn.MultiheadAttention"),
    *(f"nn.{kind}{n}d" for kind in ("Conv", "ConvTranspose") for n in (1, 2, 3)),
}


def need_pins(version: int, is_flagged: object = False) -> bool:
    """Whether saved state rests on the first release's descriptions."""
    return version <= _LAST_FORMAT or bool(is_flagged)


def pinned(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """The first release's description of each parameter."""
    names = {info.held_as for info in infos}
    return [info if info.is_pinned else pin(first_release(info, names), info) for info in infos]


def pin(description: ParamInfo, today: ParamInfo) -> ParamInfo:
    named = dataclasses.replace(description, name=today.name, named=today.named)
    return dataclasses.replace(
        named, wrapped_name=today.wrapped_name, doubts=(), is_pinned=True, unpinned=today
    )


def unpinned(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    if any(info.is_pinned and not info.unpinned for info in infos):
        raise CheckpointError(
            "this optimizer comes from a pickle that has only the earlier roles of its parameters, "
            "and the state rests on today's. Load it into a new optimizer."
        )
    return [info.unpinned or info for info in infos]


def for_state(spec: Spec, infos: Sequence[ParamInfo], needs_pins: bool) -> list[ParamInfo]:
    """The descriptions to go on with. They are pinned only if that changes the numbers."""
    if not needs_pins:
        return unpinned(infos)
    if any(info.is_pinned for info in infos) or treatment.changed_by_pins(spec, pinned(infos)):
        return pinned(infos)
    return list(infos)


def take(storage: Storage, needs_pins: bool) -> None:
    """Give a storage the descriptions that a saved state rests on, before that state is written."""
    plan = storage.plan
    if (infos := for_state(plan.spec, plan.described, needs_pins)) != plan.described:
        checks.warn_of_pins(plan.spec, infos)
        storage.redescribe(infos, pin_for(infos))


def pin_for(infos: Sequence[ParamInfo]) -> Pin | None:
    """A parameter that joins a pinned run is pinned too, since the next load would pin it."""
    return pinned if any(info.is_pinned for info in infos) else None


def first_release(info: ParamInfo, names: Container[str] = ()) -> ParamInfo:
    """The first release's description of a parameter. `names` has the others' `held_as`."""
    if not info.holder:
        return bare.by_rank(info) if BY_RANK in info.doubts else info
    role = _in_module(info) if flat_order.is_in_module(info) else _in_tree(info, names)
    if role is None:
        return ParamInfo.of_bare(info.name, info.shape)
    layout = flat_order.kernel_layout(info) if role == "kernel" else None
    has_heads = flat_order.place_in_tree(info)[0] in flat_order.ATTENTION_INPUTS
    if role == "bias" and has_heads and len(info.shape) == 2:
        layout = [[0, 1]]
    return ParamInfo.of_layer(info.name, info.shape, role, layout)


def _in_module(info: ParamInfo) -> str | None:
    classes, leaf = info.holder.split(), info.held_as
    is_known = not _KNOWN_MODULES.isdisjoint(classes)
    if "nn.Embedding" in classes or "nn.EmbeddingBag" in classes:
        return "embedding"
    is_norm = "Norm" in info.holder and not is_known
    if is_norm and leaf in ("weight", "bias", "scale", "gamma", "beta"):
        return "norm"
    if not (is_known or classes[0] == "Conv1D"):
        return None
    if "bias" in leaf:
        return "bias"
    return "kernel" if len(info.shape) > 1 else None


def _in_tree(info: ParamInfo, names: Container[str]) -> str | None:
    _, leaf, kind = flat_order.place_in_tree(info)
    if leaf in ("gamma", "beta", "scale", "offset"):
        return "norm"
    if leaf in ("embedding", "embeddings"):
        return "embedding"
    if leaf == "bias":
        has_scale = info.holder == PYTREE and f"{info.held_as.removesuffix(leaf)}scale" in names
        return "norm" if has_scale or "norm" in kind else "bias"
    return "kernel" if leaf.endswith("kernel") and len(info.shape) > 1 else None
