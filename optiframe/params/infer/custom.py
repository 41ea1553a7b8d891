"""The role and layout of a parameter that a custom module holds itself, on any framework.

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
"""Words in the names of parameters that are neither biases nor kernels."""

_OUTPUT_SIZES = ("out_features", "output_size", "out_dim", "output_dim", "out_channels", "d_out")
_INPUT_SIZES = ("in_features", "input_size", "in_dim", "input_dim", "in_channels", "d_in")
_WIDTHS = ("hidden_size", "hidden_dim", "d_model", "dim", "embed_dim")


class Holder(NamedTuple):
    """What is known about the module that holds a parameter."""

    title: str
    """The module's name and its class's name."""
    shapes: Mapping[str, Shape]
    """The shapes of the parameters that the module holds itself, by their names."""
    attributes: Mapping[str, Any]
    outputs_first: bool | None
    """Whether the framework's layers store a kernel's outputs first; None if it is unknown."""
    stacked: bool = False
    """Whether `shapes` are those of slices, so a stack that `title` names may be gone already."""


def flat(name: str, shape: Shape, role: str, stacked: int = 0) -> ParamInfo:
    """Describe a vector, even if it is stored in heads or has axes to broadcast over."""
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
    if own & _OTHERS or own == {"d"}:  # State space models have a parameter `D`.
        return _unknown(name, shape, "other")
    is_weight = own - {"e"} <= named.WEIGHT and "patch" not in around and not around & _LINEAR
    if not own & _PROJECTIONS and (
        own & _TABLES or (is_weight and len(shape) == 2 and around & named.EMBEDDING)
    ):
        is_mixed = own & named.WEIGHT and not own & (named.EMBEDDING | {"pos"}) and own & _TABLES
        return dataclasses.replace(_table(name, shape), doubts=("kernel",) if is_mixed else ())
    if is_vector(shape) and not (len(shape) > 1 and own & named.WEIGHT):
        if own & _GAINS or (own == {"g"} and len(holder.shapes) != 1):
            return flat(name, shape, "norm")
        is_scale = own & (named.WEIGHT | _PROJECTIONS) or len(shape) > 1
        return (
            _unknown(name, shape, "other") if is_scale else _unknown(name, shape, "other", "bias")
        )
    if is_norm and copies:
        return flat(name, shape, "norm", 1)
    if own & (named.WEIGHT | _PROJECTIONS) or (copies and len(shape) > 2):
        return _kernel(name, leaf, holder, copies)
    doubts = ("kernel", STACKED) if len(shape) == 3 else ("kernel",)
    return _unknown(name, shape, "other", *doubts)


def _unknown(name: str, shape: Shape, role: str, *doubts: str) -> ParamInfo:
    return dataclasses.replace(ParamInfo.of_layer(name, shape, role, doubts=doubts), bare=True)


def _table(name: str, shape: Shape) -> ParamInfo:
    """Describe an embedding, ignoring leading axes that only broadcast it over a batch."""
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
        if holder.outputs_first and rank == 5 and shape[0] == 1:  # StyleGAN's batch axis.
            return ParamInfo.of_layer(
                name, shape, "kernel", [[0, 1], [2], [3], [4]], doubts=[OUTPUTS]
            )
        return ParamInfo.of_layer(name, shape, "kernel", None if holder.outputs_first else last)
    if rank > 3 or (rank == 3 and bias and is_vector(bias) and not copies):
        return _unknown(name, shape, "kernel", OUTPUTS, STACKED)
    is_known_stack = copies or (bias and _fits_stack(shape, bias))
    doubts = [STACKED] if rank == 3 and not is_known_stack else []
    first = _has_outputs_first(shape[-2:], leaf, holder, bias)
    is_linear = rank == 2 and bool(around & _LINEAR)  # A stack is often stored for x @ weight.
    if first is None and rank == 2 and leaf == "weight" and not (is_linear or bias):
        doubts.append("embedding")
    is_guessed = first is None
    if first is None and leaf in ("weight", "kernel") and (rank == 2 or holder.outputs_first):
        first = holder.outputs_first
        is_guessed = first is None or not is_linear
    if is_guessed:
        doubts.append(OUTPUTS)
    stack = each_alone(range(rank - 2))
    layout = [*stack, [-1], [-2]] if first is False else None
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
