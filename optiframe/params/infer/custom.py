"""A parameter that a custom module holds itself, on any framework.

Its name, its neighbours and the module's attributes tell the role. `cls_token` and `pos_embed` are
embeddings. `weight`, `w1`, `down_proj` and `lora_A` are kernels, whose third axis is a stack under
a name such as `experts` or with a stacked bias. `b1`, `dt_bias` and `relative_position_bias_table`
are biases. The scale and offset of a class named like a norm, weight norm's gain and DoRA's
magnitude are norms. `A_log`, `log_std`, a layer scale and anything unknown are `other`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from optiframe.params.infer import words as named
from optiframe.params.infer.words import words
from optiframe.params.info import OUTPUTS, STACKED, ParamInfo, Shape, each_alone

_TABLES = named.EMBEDDING | {
    *("pos", "position", "positions", "positional", "pe", "ape", "rel", "token", "tokens", "cls"),
    *("latent", "latents", "probe", "codebook", "prompt", "prompts", "table", "register"),
}
_PROJECTIONS = {"proj", "projection", "wi", "wo", "wq", "wk", "wv", "lora", "hada", "lokr"}
_LINEAR = {"linear", "dense", "router", "gate", "proj", "projection", "head", "fc", "mlp"}
_GAINS = {"gain", "magnitude"}
_OF_NORM = named.WEIGHT | named.BIAS | {"scale", "gamma", "beta", "offset", "shift", "g", "alpha"}
_OTHERS = {
    *("scale", "scaling", "gamma", "alpha", "beta", "lambda", "lambdas", "temperature", "temp"),
    *("log", "logit", "logstd", "std", "sigma", "sinks", "slope", "decay", "mix", "ia"),
}
"""Names of what is neither a bias nor a kernel."""

_OUTPUT_SIZES = ("out_features", "output_size", "out_dim", "output_dim", "out_channels", "d_out")
_INPUT_SIZES = ("in_features", "input_size", "in_dim", "input_dim", "in_channels", "d_in")
_WIDTHS = ("hidden_size", "hidden_dim", "d_model", "dim", "embed_dim")


class Holder(NamedTuple):
    """What can be seen of the module."""

    title: str
    """Its own name, and that of its class."""
    shapes: Mapping[str, Shape]
    """Of all the parameters that it holds itself."""
    attributes: Mapping[str, Any]
    outputs_first: bool | None
    """How its framework's own layers store a kernel; None if it is not known whose it is."""
    stacked: bool = False
    """`shapes` are those of slices, so the stack that its name tells of may be gone already."""


def flat(name: str, shape: Shape, role: str, stacked: int = 0) -> ParamInfo:
    """A vector, though it may be stored in heads, or with axes to broadcast over."""
    layout = [*each_alone(range(stacked)), range(stacked, len(shape))]
    return ParamInfo.of_layer(name, shape, role, layout if len(shape) > stacked else None, stacked)


def is_vector(shape: Shape) -> bool:
    return sum(size != 1 for size in shape) < 2


def describe_held(name: str, leaf: str, holder: Holder) -> ParamInfo:
    shape, own, around = holder.shapes[leaf], words(leaf), words(holder.title)
    copies = _copies(leaf, holder)
    if not shape:
        return _unknown(name, shape, "other")
    is_norm = named.is_norm(holder.title) and own & _OF_NORM
    if is_norm and all(map(is_vector, holder.shapes.values())):
        return flat(name, shape, "norm")
    if own & named.BIAS and not own & _PROJECTIONS - {"proj"}:
        stacked = int(len(shape) > 1 and (copies or _is_in_stack(leaf, holder)))
        if is_vector(shape[stacked:]):
            return flat(name, shape, "bias", stacked)
        return _unknown(name, shape, "bias")
    if own & _OTHERS or own == {"d"}:  # The latter of state space models.
        return _unknown(name, shape, "other")
    is_weight = own - {"e"} <= named.WEIGHT and "patch" not in around and not around & _LINEAR
    if not own & _PROJECTIONS and (
        own & _TABLES or (is_weight and len(shape) == 2 and around & named.EMBEDDING)
    ):
        is_mixed = own & named.WEIGHT and not own & (named.EMBEDDING | {"pos"}) and own & _TABLES
        return dataclasses.replace(_table(name, shape), doubts=("kernel",) * bool(is_mixed))
    if is_vector(shape) and not (len(shape) > 1 and own & named.WEIGHT):
        if own & _GAINS or (own == {"g"} and len(holder.shapes) != 1):
            return flat(name, shape, "norm")
        is_scale = own & (named.WEIGHT | _PROJECTIONS) or len(shape) > 1
        return _unknown(name, shape, "other", *["bias"] * (not is_scale))
    if is_norm and copies:
        return flat(name, shape, "norm", 1)
    if own & (named.WEIGHT | _PROJECTIONS) or (copies and len(shape) > 2):
        return _kernel(name, leaf, holder, copies)
    return _unknown(name, shape, "other", "kernel", *[STACKED] * (len(shape) == 3))


def _unknown(name: str, shape: Shape, role: str, *doubts: str) -> ParamInfo:
    return dataclasses.replace(ParamInfo.of_layer(name, shape, role, doubts=doubts), bare=True)


def _table(name: str, shape: Shape) -> ParamInfo:
    """Without the leading axes that only broadcast it over a batch."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape) - 1)
    layout = [range(first + 1), *each_alone(range(first + 1, len(shape)))]
    return ParamInfo.of_layer(name, shape, "embedding", layout)


def _copies(leaf: str, holder: Holder) -> bool:
    """Whether a name or a count says that the first axis holds experts or an ensemble."""
    if holder.stacked and max(map(len, holder.shapes.values())) < 3:
        return False
    counts = (value for key, value in holder.attributes.items() if words(key) & named.COPIES)
    is_named = (words(holder.title) | words(leaf)) & named.COPIES - {"moe"}
    return bool(is_named) or any(holder.shapes[leaf][:1] == (count,) for count in counts)


def _partner(leaf: str, holder: Holder, kind: frozenset[str]) -> Shape | None:
    """The shape of a kernel's bias, or of a bias's kernel: `w1` has `b1`, `up` has `up_bias`."""
    for other, shape in holder.shapes.items():
        is_kind = bool(words(other) & named.BIAS) == (kind is named.BIAS)
        if other != leaf and is_kind and named.stem(other) == named.stem(leaf):
            return shape
    return None


def _is_in_stack(bias: str, holder: Holder) -> bool:
    kernel = _partner(bias, holder, named.WEIGHT) or ()
    return len(kernel) == 3 and _fits_stack(kernel, holder.shapes[bias])


def _fits_stack(kernel: Shape, bias: Shape) -> bool:
    return len(bias) > 1 and bias[0] == kernel[0] and is_vector(bias[1:])


def _kernel(name: str, leaf: str, holder: Holder, copies: bool) -> ParamInfo:
    shape, bias = holder.shapes[leaf], _partner(leaf, holder, named.BIAS)
    around, rank = words(holder.title), len(shape)
    is_convolution = named.is_convolution(f"{holder.title} {leaf}")
    if rank > 2 and not copies and (is_convolution or "kernel_size" in holder.attributes):
        if holder.outputs_first is None:
            return _unknown(name, shape, "kernel", OUTPUTS)
        last = [[-1], [-2], *each_alone(range(rank - 2))]
        if holder.outputs_first and rank == 5 and shape[0] == 1:  # For a batch, as in StyleGAN.
            return ParamInfo.of_layer(
                name, shape, "kernel", [[0, 1], [2], [3], [4]], doubts=[OUTPUTS]
            )
        return ParamInfo.of_layer(name, shape, "kernel", None if holder.outputs_first else last)
    if rank > 3 or (rank == 3 and bias and is_vector(bias) and not copies):
        return _unknown(name, shape, "kernel", OUTPUTS, STACKED)
    doubts = [STACKED] * (rank == 3 and not (copies or (bias and _fits_stack(shape, bias))))
    first = _has_outputs_first(shape[-2:], leaf, holder, bias)
    if first is None and rank == 2 and words(leaf) <= named.WEIGHT and not around & _LINEAR:
        doubts += ["embedding"] * (leaf == "weight" and not bias)
    if first is None and leaf in ("weight", "kernel") and (rank == 2 or holder.outputs_first):
        is_sure = rank == 2 and around & _LINEAR  # Stacks are often kept for x @ weight.
        first, doubts = holder.outputs_first, doubts + [OUTPUTS] * (not is_sure)
    stack = each_alone(range(rank - 2))
    layout = [*stack, [-1], [-2]] if first is False else None
    doubts += [OUTPUTS] * (first is None and OUTPUTS not in doubts)
    info = ParamInfo.of_layer(name, shape, "kernel", layout, len(stack), doubts)
    return dataclasses.replace(info, bare=first is None)


def _has_outputs_first(matrix: Shape, leaf: str, holder: Holder, bias: Shape | None) -> bool | None:
    own, attributes = words(leaf), holder.attributes

    def size(keys: tuple[str, ...]) -> Any:
        return next((attributes[key] for key in keys if key in attributes), None)

    if type(transposed := attributes.get("is_transposed")) is bool:  # transformers' experts.
        return not transposed
    if own & {"lora", "hada", "lokr"}:
        return holder.outputs_first
    outputs, inputs = bias[-1] if bias else size(_OUTPUT_SIZES), size(_INPUT_SIZES)
    if own & {"down", "out", "wo"}:  # A feed-forward layer goes up from the model's width and back.
        outputs = outputs or size(_WIDTHS)
    elif own & {"up", "gate", "in", "wi"} or words(holder.title) & {"router"}:
        inputs = inputs or size(_WIDTHS)
    if matrix[0] != matrix[1] and (outputs in matrix or inputs in matrix):
        return outputs == matrix[0] if outputs in matrix else inputs == matrix[1]
    return None
