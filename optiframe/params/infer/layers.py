"""The layers of Keras, flax and Haiku, whose kernels are stored as (*window, inputs, outputs)."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from optiframe.params.infer import words as named
from optiframe.params.infer.custom import flat, is_vector
from optiframe.params.info import OUTPUTS, STACKED, Layout, ParamInfo, Shape, each_alone

_SCALES = ("gamma", "scale")
_OFFSETS = ("beta", "offset")
_TABLES = ("embedding", "embeddings")
_MATRIX_LAYER = re.compile(r"((Scan|Vmap|Checkpoint)*Dense_\d+|Dense)")


@dataclasses.dataclass
class NamedLayer:
    """The arrays that share a parent in a tree, by their own names."""

    path: tuple[str, ...]
    shapes: Mapping[str, Shape]
    kind: str
    """The layer's class name if it is known, or else its own name, which defaults to the
    class's."""
    is_haiku: bool = False
    beside: Sequence["NamedLayer"] = ()
    """All layers with the same parent."""

    def role(self, leaf: str) -> str | None:
        """The role of an array, or None if none of the frameworks' own layers has such a name."""
        is_norm = named.is_norm(self.kind) or self.shapes.keys() & _SCALES
        if leaf in _SCALES + _OFFSETS or (leaf == "bias" and is_norm and not self.kernel):
            return "norm"
        if leaf in _TABLES:
            return "embedding"
        if leaf == "bias" or (self.is_haiku and leaf == "b"):
            return "bias"
        return "kernel" if self._is_kernel(leaf) else None

    def _is_kernel(self, leaf: str) -> bool:
        by_name = leaf.endswith("kernel") or leaf in ("lora_a", "lora_b")
        by_name |= self.is_haiku and leaf in ("w", "w_i", "w_h")
        return by_name and len(self.shapes[leaf]) > 1

    @property
    def kernel(self) -> Shape | None:
        """The kernel's shape. A separable convolution has two, of which the last has the bias."""
        kernels = [leaf for leaf in self.shapes if self._is_kernel(leaf)]
        return self.shapes[max(kernels)] if kernels else None

    @property
    def bias(self) -> Shape | None:
        return next((x for leaf, x in self.shapes.items() if self.role(leaf) == "bias"), None)

    @property
    def meaning(self) -> str | None:
        return named.in_attention(self.path[-1]) if self.path else None

    @property
    def weight(self) -> Shape:
        """The shape that says most about the layer: its kernel's, or the one of highest rank."""
        known = (shape for leaf, shape in self.shapes.items() if self.role(leaf))
        return self.kernel or max(known, key=len)

    def depths(self) -> list[int]:
        """The possible numbers of stacked leading axes, by the shapes and the layer's kind."""
        rank, roles = len(self.weight), set(map(self.role, self.shapes))
        if self.kernel is None:
            if "embedding" in roles and rank > 1:
                return [rank - 2] if self.weight[0] > 1 else list(range(rank - 1))
            # Keras has no stacks of norms, and Haiku gives a scale axes to broadcast over.
            is_plain = "scale" in self.shapes and rank and 1 not in self.weight[:-1]
            return [rank - 1] if is_plain else list(range(rank + 1))
        is_conv = named.is_convolution(self.kind)
        if _MATRIX_LAYER.fullmatch(self.kind) or (self.is_haiku and "linear" in self.kind):
            return [rank - 2]
        if is_conv and (window := re.search(r"(\d)_?[dD]", self.kind)):
            return [max(rank - 2 - int(window[1]), 0)]
        every = list(range(max(rank - 1 - is_conv, 1)))
        return [n for n in every if self._fits_bias(n) and self._fits_attention(n)] or every

    def _fits_bias(self, depth: int) -> bool:
        kernel, bias = self.weight, self.bias
        if bias is None or not depth < len(bias) < len(kernel):
            return bias is None
        outputs = len(bias) - depth
        return bias[:depth] == kernel[:depth] and bias[depth:] == kernel[-outputs:]

    def tells_of_second_axis(self) -> bool:
        """Whether only a stack along axis 1, as MaxText has it, explains its bias or its scale."""
        if self.kernel is None:
            return len(self.shapes.get("scale", ())) == 2
        kernel, bias = self.kernel, self.bias or ()
        is_usual = any(map(self._fits_bias, range(len(kernel))))
        return not is_usual and len(bias) > 1 and bias[1] == kernel[1]

    def _fits_attention(self, depth: int) -> bool:
        """The output projection takes in the heads that the query projection gives out."""
        pair = {x.meaning: x.kernel for x in self.beside if x.kernel}
        query, output = pair.get(named.QUERY), pair.get(named.OUTPUT)
        if not (self.meaning and query and output and len(query) == len(output)):
            return True
        return query[:depth] == output[:depth] and query[depth + 1 :] == output[depth:-1]

    def describe(self, name: str, leaf: str, shared: int) -> ParamInfo:
        """Describe one of the layer's arrays. Its first `shared` axes are known to be stacked."""
        shape, role, depths = self.shapes[leaf], self.role(leaf), self.depths()
        depths = [n for n in depths if n >= shared] or [shared]
        depth = min(depths[0], len(shape))
        is_open = len(depths) > 1 and self.kernel and not self._is_plain(self.weight[depth:])
        if role == "kernel":
            layout, doubts = self._kernel_layout(leaf, shape[depth:], depth)
            info = ParamInfo.of_layer(name, shape[depth:], role, layout, doubts=doubts)
        elif role == "embedding" or not (is_vector(shape[depth:]) or self.kernel):
            info = ParamInfo.of_layer(name, shape[depth:], role or "")
        else:
            info = flat(name, shape[depth:], role or "")
        if role == "norm" and depth:  # The layer may instead normalize over several axes.
            is_open = all(x is self or x.weight[:depth] != shape[:depth] for x in self.beside)
        every = (*info.doubts, STACKED) if is_open else info.doubts
        return dataclasses.replace(info, doubts=every).in_stack(shape[:depth])

    def _is_plain(self, kernel: Shape) -> bool:
        """Whether the layer's name or a square window explains this shape without a stack."""
        is_square = _has_square_window(kernel)
        if named.is_convolution(self.kind):
            return is_square or len(kernel) == 3 or kernel[0] == 1 or 1 in kernel[:-2]
        return is_square or (len(kernel) == 3 and self.meaning is not None)

    def _kernel_layout(self, leaf: str, shape: Shape, depth: int) -> tuple[Layout, list[str]]:
        rank, kind = len(shape), self.kind.lower()
        window = each_alone(range(rank - 2))
        if "depthwise" in kind or leaf == "depthwise_kernel":
            return [[-2, -1], [], *window], []
        if re.search(r"conv\d_?d_?transpose", kind):  # flax's ConvTranspose is stored as Conv.
            return [[-2], [-1], *window], []
        usual = [[-1], [-2], *window]
        if rank == 2 or named.is_convolution(self.kind):
            return usual, []
        bias = self.bias and self.bias[depth:]
        outputs = len(bias) if bias and self._fits_bias(depth) else None
        others = [x for x in self.beside if x.kernel and x is not self]
        heads = [x.weight[depth + 1 :] for x in others if x._gives_heads(depth)]
        if shape[:-1] in heads and outputs in (None, 1) and self.meaning not in named.QKV:
            return [[-1], range(rank - 1)], []
        if outputs in (None, 1) and _has_square_window(shape) and "general" not in kind:
            return usual, []
        is_sure = bool(bias)
        if outputs is None and self.meaning in (*named.QKV, named.FUSED):
            outputs, is_sure = rank - 1, rank == 3 or self.meaning == named.FUSED
        elif outputs in (None, 1) and self.meaning == named.OUTPUT:
            if not heads and any(named.is_convolution(x.kind) for x in others):
                return usual, [OUTPUTS]
            is_sure = bool(heads)
        elif outputs in (None, 1) and "general" not in kind:
            return usual, [OUTPUTS]
        cut = rank - (outputs or 1)
        return [range(cut, rank), range(cut)], [] if is_sure else [OUTPUTS]

    def _gives_heads(self, depth: int) -> bool:
        if self.bias:
            return len(self.bias) - depth > 1
        is_projection = self.meaning in (*named.QKV, named.FUSED)
        return is_projection and not _has_square_window(self.weight[depth:])


def _has_square_window(kernel: Shape) -> bool:
    return len(kernel) > 3 and len(set(kernel[:-2])) == 1


def einsum_kernel(name: str, shape: Shape, equation: str) -> ParamInfo:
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


def einsum_bias(name: str, shape: Shape, kernel: ParamInfo) -> ParamInfo:
    stack, outputs = kernel.stack_shape, kernel.slice_shape[0]
    whole = flat(name, shape, "bias")
    if not stack or whole.canonical_shape != (math.prod(stack) * outputs,) or shape[0] != stack[0]:
        return whole
    canonical = (*stack, outputs)
    return dataclasses.replace(
        whole, canonical_shape=canonical, stacked=len(stack), doubts=kernel.doubts
    )
