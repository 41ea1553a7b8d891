"""The order of a parameter's elements in an approximator's flat vector of weights.

People save those vectors, which have no version, so the order must never change. It therefore
depends only on the parameter's holder, name and rank, and not on what `infer` makes of them.
"""

import re

from optiframe.params.info import LAYER, PYTREE, Layout, ParamInfo, each_alone

ATTENTION_INPUTS = ("query", "key", "value")
_ATTENTION_OUTPUTS = ("out", "attention_output")


def in_vector(info: ParamInfo) -> ParamInfo:
    """A description whose canonical layout has the elements in the vector's order."""
    if not info.holder:
        return info
    return ParamInfo.of_layer(info.name, info.shape, info.role, kernel_layout(info))


def kernel_layout(info: ParamInfo) -> Layout | None:
    """A kernel's outputs come first, then its inputs. None stands for the stored order."""
    rank, classes = len(info.shape), info.holder.split()
    if rank < 2:
        return None
    if is_in_module(info):
        # `Conv1D` is the linear layer of transformers' GPT-2.
        inputs_first = classes[0] == "Conv1D" or "nn.ConvTranspose" in info.holder
        if inputs_first and "bias" not in info.held_as:
            return [[1], [0], *each_alone(range(2, rank))]
        return None
    parent, leaf, kind = place_in_tree(info)
    if not leaf.endswith("kernel"):
        return None
    window = each_alone(range(rank - 2))
    if rank == 3 and parent in ATTENTION_INPUTS:
        return [[1, 2], [0]]
    if rank == 3 and parent in _ATTENTION_OUTPUTS and "conv" not in kind:
        return [[2], [0, 1]]
    if "depthwise" in kind or leaf == "depthwise_kernel":
        return [[-2, -1], [], *window]
    if re.search(r"conv\dd_?transpose", kind):  # Only in Keras. flax stores it as a convolution.
        return [[-2], [-1], *window]
    return [[-1], [-2], *window]


def is_in_module(info: ParamInfo) -> bool:
    return "nn.Module" in info.holder.split()


def place_in_tree(info: ParamInfo) -> tuple[str, str, str]:
    """The layer's name, the parameter's own name, and the layer's class or else its name again."""
    *path, leaf = info.held_as.split("/")
    parent = kind = path[-1].lower() if path else ""
    if info.holder.startswith(LAYER):
        kind = info.holder.removeprefix(LAYER).lower() or parent
    elif info.holder == PYTREE and leaf == "kernel" and "conv" in parent:
        kind = "conv"
    return parent, leaf, kind
