"""Roles and layouts as they were when state of formats 1 and 2 was saved. Never change these."""

from collections.abc import Sequence

from torch import nn

from optiframe.params import ParamInfo

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_COMPOUND = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


def describe(name: str, leaf: str, layer: nn.Module, shape: Sequence[int]) -> ParamInfo:
    kinds = [cls.__name__ for cls in type(layer).__mro__]
    if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)):
        return ParamInfo.of_layer(name, shape, "embedding")
    # By name, since libraries define norm layers of their own.
    is_norm = any("Norm" in kind for kind in kinds) and not isinstance(layer, _LAYERS + _COMPOUND)
    if is_norm and leaf in ("weight", "bias", "scale", "gamma", "beta"):
        return ParamInfo.of_layer(name, shape, "norm")
    inputs_first = isinstance(layer, _TRANSPOSED) or kinds[0] == "Conv1D"  # Of transformers' GPT-2.
    if not (inputs_first or isinstance(layer, _LAYERS + _COMPOUND)):
        return ParamInfo.of_bare(name, shape)
    if "bias" in leaf:
        return ParamInfo.of_layer(name, shape, "bias")
    if len(shape) < 2:
        return ParamInfo.of_bare(name, shape)
    layout = [[1], [0], *([axis] for axis in range(2, len(shape)))] if inputs_first else None
    return ParamInfo.of_layer(name, shape, "kernel", layout)
