"""Quicker linear layers for an ensemble's members."""

import functools

import torch
from torch import Tensor, nn

from optiframe_torch import batching


def add_shortcuts(template: nn.Module) -> list[nn.Module]:
    """Change the linear layers of the module that stands in for all members, and list them."""
    torch.vmap(torch.neg)(torch.zeros(1))  # The first call registers some of vmap's rules.
    layers = [x for x in template.modules() if type(x) is nn.Linear and "forward" not in vars(x)]
    for layer in layers if batching.DIRECT else ():
        layer.forward = functools.partial(_stacked_linear, layer)
    return layers if batching.DIRECT else []


def _stacked_linear(layer: nn.Linear, input: Tensor) -> Tensor:
    """One batched product, turned so that the kernel's gradient needs no transposing copy.

    The result is not contiguous, which `view` may refuse.
    """
    weight, bias = layer.weight, layer.bias
    if bias is not None and input.ndim == 2:
        output = batching.on_stacks(_turned_product, weight, bias, input)
        if output is not None:
            return output
    return nn.functional.linear(input, weight, bias)


def _turned_product(weight: Tensor, bias: Tensor, input: Tensor) -> Tensor:
    return bias.unsqueeze(2).baddbmm(weight, input.mT).mT
