"""A dense layer that is given by an equation, such as "abc,cde->abde"."""

import dataclasses
import math

from optiframe.params.infer import words as named
from optiframe.params.infer.custom import flat
from optiframe.params.info import STACKED, ParamInfo, Shape, each_alone


def describe_kernel(name: str, shape: Shape, equation: str) -> ParamInfo:
    """The kernel's layout. Axes that the input and output share are stacked, as are experts."""
    given, kernel, result = equation.replace("...", "").replace("->", ",").split(",")
    outputs = [axis for axis, letter in enumerate(kernel) if letter not in given]
    inputs = [axis for axis, letter in enumerate(kernel) if letter not in result]
    stack, doubts = [axis for axis in range(len(shape)) if axis not in outputs + inputs], []
    layer = named.parts(name)[-2:][0]
    is_named = any(named.words(part) & named.COPIES for part in named.parts(name))
    if not stack and len(shape) > 2 and not (named.in_attention(layer) and not is_named):
        # In "bd,edf->bef" every expert sees the input. Heads are stored after the inputs.
        if 0 in outputs and len(outputs) > 1 and inputs and outputs[-1] > inputs[0]:
            stack, doubts = [outputs.pop(0)], [] if is_named else [STACKED]
        elif is_named and 0 in inputs and len(inputs) > 1:  # "bef,efd->bd" adds the experts up.
            stack = [inputs.pop(0)]
    layout = [*each_alone(stack), outputs, inputs]
    return ParamInfo.of_layer(name, shape, "kernel", layout, len(stack), doubts)


def describe_bias(name: str, shape: Shape, kernel: ParamInfo) -> ParamInfo:
    stack, outputs = kernel.stack_shape, kernel.slice_shape[0]
    whole = flat(name, shape, "bias")
    if not stack or whole.canonical_shape != (math.prod(stack) * outputs,) or shape[0] != stack[0]:
        return whole
    canonical = (*stack, outputs)
    return dataclasses.replace(
        whole, canonical_shape=canonical, stacked=len(stack), doubts=kernel.doubts
    )
