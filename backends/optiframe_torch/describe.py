"""Names, roles and layouts of torch parameters."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn

from optiframe.params import ParamInfo, wrappers
from optiframe.params.infer import words
from optiframe.params.infer.custom import Holder, describe_held, flat
from optiframe.params.info import Shape, each_alone

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_MATRICES = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_CONTAINERS = (nn.ParameterDict, nn.ParameterList)
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PARAMETRIZED = re.compile(r"(.*?)\.?parametrizations\.(\w+)\.original(\d*)")


def describe_module(model: nn.Module) -> dict[Tensor, ParamInfo]:
    """Every parameter once, under its first name. A tied embedding stays an embedding."""
    wrapped = dict(model.named_modules())
    plain = plain_paths(wrapped)
    modules = {plain[path]: layer for path, layer in wrapped.items()}  # The innermost comes last.
    found: dict[Tensor, ParamInfo] = {}
    for path, layer in wrapped.items():
        for leaf, param in layer.named_parameters(recurse=False):
            info = _unwrapped(modules, plain[path], leaf, tuple(param.shape))
            info = dataclasses.replace(info, name=f"{path}.{leaf}".lstrip("."))
            info = info.held_by(_classes(type(layer)), leaf)
            first = found.setdefault(param, info)
            if info.role == "embedding":
                holding = info if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) else first
                info = dataclasses.replace(info, name=first.name)
                found[param] = info.held_by(holding.holder, holding.held_as)
    named = named_parameters(model).items()
    return {param: wrappers.renamed(found[param], name) for name, param in named}


def _classes(cls: type) -> str:
    """A module's class and its bases, with `nn.` before the names of torch's own."""
    names = ((base.__name__, getattr(nn, base.__name__, None) is base) for base in cls.__mro__[:-1])
    return " ".join(f"nn.{name}" if is_torchs else name for name, is_torchs in names)


def plain_paths(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each module's path, the one that it would have without wrappers."""
    plain = {"": ""}
    for path in filter(None, modules):
        above, _, own = path.rpartition(".")
        is_parallel = own == wrappers.PARALLEL and isinstance(modules.get(above), _PARALLEL)
        outer = plain.get(above, above)
        plain[path] = (
            outer if is_parallel or own in wrappers.INSIDE else f"{outer}.{own}".lstrip(".")
        )
    return plain


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, under its first name in the plain model."""
    return _named(model, lambda layer: layer.named_parameters(recurse=False))


def named_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Each buffer once, under its first name in the plain model."""
    return _named(model, lambda layer: layer.named_buffers(recurse=False))


def _named(
    model: nn.Module, held_by: Callable[[nn.Module], Iterator[tuple[str, Tensor]]]
) -> dict[str, Tensor]:
    modules = dict(model.named_modules())
    plain = plain_paths(modules)
    names: dict[Tensor, str] = {}
    for path, layer in modules.items():
        for leaf, tensor in held_by(layer):
            names.setdefault(tensor, f"{plain[path]}.{leaf}".lstrip("."))
    return {name: tensor for tensor, name in names.items()}


def statistics(model: nn.Module) -> dict[str, Tensor]:
    """The running statistics of the model's norm layers."""
    kept = ("running_mean", "running_var", "num_batches_tracked")
    return {name: x for name, x in named_buffers(model).items() if name.rpartition(".")[2] in kept}


def _unwrapped(modules: Mapping[str, nn.Module], path: str, leaf: str, shape: Shape) -> ParamInfo:
    """Describe a parameter, looking through parametrizations and containers to its layer."""
    layer, (above, _, own) = modules[path], path.rpartition(".")
    if found := _PARAMETRIZED.fullmatch(f"{path}.{leaf}"):
        if found[3] == "0" and "WeightNorm" in type(layer[0]).__name__:
            return flat(leaf, shape, "norm")
        if found[3] and "WeightNorm" not in type(layer[0]).__name__:  # Factors of some other kind.
            return describe_held(leaf, leaf, Holder("", {leaf: shape}, {}, True))
        path, leaf = found[1], found[2]
    elif leaf.endswith("_g") and hasattr(layer, f"{leaf[:-2]}_v"):  # The older weight norm.
        return flat(leaf, shape, "norm")
    elif leaf.endswith("_orig") or (leaf.endswith("_v") and hasattr(layer, f"{leaf[:-2]}_g")):
        leaf = leaf.rpartition("_")[0]
    elif isinstance(layer, _CONTAINERS) and path:  # As PEFT keeps `lora_A` for each adapter.
        leaf = own if leaf.isdigit() else f"{own}_{leaf}"
        return describe_held(leaf, leaf, Holder("", {leaf: shape}, {}, True))
    elif "magnitude" in words.words(above.rpartition(".")[2]):  # DoRA's magnitudes are gains.
        return flat(leaf, shape, "norm")
    elif hasattr(layer, "batch_size") and hasattr(layer, "to_module"):
        return _of_tensordict(modules.get(above) if path else None, own, layer, leaf, shape)
    return _in_layer(path, modules[path], leaf, shape)


def _of_tensordict(
    owner: nn.Module | None, attribute: str, params: nn.Module, key: str, shape: Shape
) -> ParamInfo:
    """TorchRL takes parameters out of a network and stacks them, and keeps the network beside."""
    count, (path, _, leaf) = len(params.batch_size), key.rpartition(".")
    networks = () if owner is None else _networks_beside(owner, attribute)
    for network in networks:
        layer = dict(network.named_modules()).get(path)
        if getattr(getattr(layer, leaf, None), "shape", None) == shape[count:]:
            return _in_layer(path, layer, leaf, shape[count:]).in_stack(shape[:count])
    return ParamInfo.of_bare(key, shape, stacked=count)


def _networks_beside(owner: nn.Module, attribute: str) -> Iterator[nn.Module]:
    every = vars(owner) | dict(owner.named_children())
    for name in sorted(every, key=lambda name: name != attribute.removesuffix("_params")):
        if isinstance(every[name], nn.Module) and not hasattr(every[name], "to_module"):
            yield every[name]


def _in_layer(path: str, layer: nn.Module, leaf: str, shape: Shape) -> ParamInfo:
    kinds = [cls.__name__ for cls in type(layer).__mro__]
    inputs_first = isinstance(layer, _TRANSPOSED) or "Conv1D" in kinds  # GPT-2's layer.
    rank = 2 if isinstance(layer, (*_MATRICES, nn.Embedding, nn.EmbeddingBag)) else None
    if isinstance(layer, _CONVOLUTIONS):
        rank = 2 + len(layer.kernel_size)
    elif isinstance(layer, nn.Bilinear) or "Conv1D" in kinds:
        rank = 3 if isinstance(layer, nn.Bilinear) else 2
    is_weight, is_bias = (word in leaf.split("_") for word in ("weight", "bias"))
    if rank and is_weight and len(shape) < rank:  # Flattened, as FSDP1 does.
        return ParamInfo.of_bare(leaf, shape)
    if rank and is_weight:
        role = "embedding" if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) else "kernel"
        layout = [[1], [0], *each_alone(range(2, rank))] if inputs_first else None
        info = ParamInfo.of_layer(leaf, shape[-rank:], role, layout).in_stack(shape[:-rank])
    elif rank and is_bias:
        stack = getattr(getattr(layer, "weight", None), "shape", ())[:-rank]
        info = flat(leaf, shape, "bias", len(stack) if shape[: len(stack)] == stack else 0)
    elif isinstance(layer, (nn.LayerNorm, nn.RMSNorm)) and leaf in ("weight", "bias"):
        count = max(len(shape) - len(layer.normalized_shape), 0)
        return ParamInfo.of_layer(leaf, shape, "norm", stacked=count)
    else:
        return describe_held(leaf, leaf, _holder(path, layer, kinds, leaf, shape))
    is_fused = isinstance(layer, nn.MultiheadAttention) and leaf.startswith("in_proj")
    return info.in_parts(3) if is_fused and info.slice_shape[0] == 3 * layer.embed_dim else info


def _holder(path: str, layer: nn.Module, kinds: list[str], leaf: str, shape: Shape) -> Holder:
    shapes = {name: tuple(x.shape) for name, x in layer.named_parameters(recurse=False)}
    title = " ".join([path.rpartition(".")[2], *kinds[:-2]])
    attributes = {name: x for name, x in vars(layer).items() if isinstance(x, (int, tuple))}
    return Holder(title, shapes | {leaf: shape}, attributes, outputs_first=True)
