"""Roles and layouts as they were when state of formats 1 and 2 was saved. Never change these."""

import re
from collections.abc import Container, Sequence

from optiframe.params.info import ParamInfo

_ATTENTION_INPUTS = ("query", "key", "value")
_ATTENTION_OUTPUTS = ("out", "attention_output")


def by_name(name: str, shape: Sequence[int], layer_type: str = "") -> ParamInfo:
    """`layer_type` is the owning layer's class name, for which the layer's own name stands in."""
    *parents, leaf = name.split("/")
    parent = parents[-1].lower() if parents else ""
    kind = (layer_type or parent).lower()
    rank = len(shape)
    if leaf in ("gamma", "beta", "scale", "offset") or (leaf == "bias" and "norm" in kind):
        return ParamInfo.of_layer(name, shape, "norm")
    if leaf in ("embedding", "embeddings"):
        return ParamInfo.of_layer(name, shape, "embedding")
    if leaf == "bias":
        heads = rank == 2 and parent in _ATTENTION_INPUTS
        return ParamInfo.of_layer(name, shape, "bias", [[0, 1]] if heads else None)
    if not leaf.endswith("kernel") or rank < 2:
        return ParamInfo.of_bare(name, shape, named=not name.isdigit())
    window = [[axis] for axis in range(rank - 2)]
    if rank == 3 and parent in _ATTENTION_INPUTS:
        layout = [[1, 2], [0]]
    elif rank == 3 and parent in _ATTENTION_OUTPUTS and "conv" not in kind:
        layout = [[2], [0, 1]]
    elif "depthwise" in kind or leaf == "depthwise_kernel":
        layout = [[-2, -1], [], *window]
    elif re.search(r"conv\dd_?transpose", kind):  # Keras; flax's ConvTranspose is stored as Conv.
        layout = [[-2], [-1], *window]
    else:
        layout = [[-1], [-2], *window]
    return ParamInfo.of_layer(name, shape, "kernel", layout)


def type_in_tree(name: str, names: Container[str]) -> str:
    """The `layer_type` of a leaf of a JAX tree."""
    parent, _, leaf = name.rpartition("/")
    if leaf == "bias" and f"{parent}/scale".lstrip("/") in names:
        return "norm"
    return "conv" if leaf == "kernel" and "conv" in parent.rpartition("/")[2].lower() else ""
