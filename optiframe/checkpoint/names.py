"""Which saved parameter is which parameter here, when two models name theirs differently.

Layers are paired by their parameters' roles and canonical shapes. Among layers that are alike in
these, their names decide, then the numbers in their names, and last, with a warning, the order in
which torch or Keras declared them. What is still open then is an error.
"""

import collections
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from optiframe.backend import registry
from optiframe.errors import CheckpointError, OptiframeWarning, suggestion

Names = Mapping[str, str | tuple[str, Sequence[int]]]
"""A saved parameter's or layer's name -> its name here; for a parameter, with axes if need be."""

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "params"}
_WEIGHTS = {"weight", "kernel", "depthwise_kernel", "gamma", "scale", "embedding", "embeddings"}
_BIASES = {"bias", "beta", "offset"}
_HINT = "Say which is which with names={saved name: name here}, for parameters or whole layers."


class Param(NamedTuple):
    role: str
    shape: tuple[int, ...]
    """In the canonical layout."""
    bare: bool


class Side(NamedTuple):
    """The parameters of one of the two models, in its own order."""

    params: Mapping[str, Param]
    backend: str

    def without(self, names: Iterable[str]) -> "Side":
        taken = set(names)
        return Side({n: p for n, p in self.params.items() if n not in taken}, self.backend)


class _Layer(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    """Words and numbers in turn: `blocks.0.fc1` and `blocks_0/fc_1` are (blocks, 0, fc, 1)."""
    params: dict[tuple[str, tuple[int, ...]], str]
    """Parameter names by kind and shape."""


def match(saved: Side, ours: Side, names: Names | None = None) -> dict[str, str]:
    """For each saved parameter its name here, or a `CheckpointError`."""
    pairs = _given(saved, ours, names or {})
    saved, ours = saved.without(pairs), ours.without(pairs.values())
    if saved.params.keys() == ours.params.keys():
        return pairs | {name: name for name in saved.params}
    their_kinds, our_kinds = _layers_by_kind(saved), _layers_by_kind(ours)
    if any(len(their_kinds[kind]) != len(our_kinds[kind]) for kind in {*their_kinds, *our_kinds}):
        raise _unequal(saved, ours, their_kinds, our_kinds)
    pairing = _Pairing(saved.backend, ours.backend)
    layers = [pair for k in their_kinds for pair in pairing.pair(their_kinds[k], our_kinds[k])]
    if saved.backend == ours.backend and _partly_renamed(layers):
        raise _different_names(saved, ours)
    if pairing.by_order:
        warnings.warn(
            "layers of equal shape were paired in the order of their declaration: "
            f"{', '.join(pairing.by_order)}. {_HINT}",
            OptiframeWarning,
            stacklevel=2,
        )
    return pairs | {name: b.params[kind] for a, b in layers for kind, name in a.params.items()}


def _given(saved: Side, ours: Side, names: Names) -> dict[str, str]:
    """The user's mapping, checked, with layers spelled out as their parameters."""
    pairs: dict[str, str] = {}
    of_params = {source: target for source, target in names.items() if source in saved.params}
    for source, target in of_params.items():
        name = target if isinstance(target, str) else target[0]
        if name not in ours.params:
            raise _unknown("this optimizer has no parameter", name, ours)
        pairs[source] = name
    # The innermost layers first, so that an entry for a block covers what is left of it.
    for source in sorted(names.keys() - of_params.keys(), key=len, reverse=True):
        target = names[source]
        if not _under(saved, source).params:
            raise _unknown("the saved state has no parameter or layer", source, saved)
        if not isinstance(target, str):
            raise CheckpointError(f"names: axes go with one parameter, but {source!r} is a layer")
        if not _under(ours, target).params:
            raise _unknown("this optimizer has no layer", target, ours)
        pairs |= match(
            _under(saved, source).without(pairs), _under(ours, target).without(pairs.values())
        )
    for name, count in collections.Counter(pairs.values()).items():
        if count > 1:
            raise CheckpointError(f"names: {count} saved parameters are mapped to {name!r}")
    return pairs


def _under(side: Side, layer: str) -> Side:
    inside = (f"{layer}.", f"{layer}/")
    return side.without(name for name in side.params if not name.startswith(inside))


def _layers_by_kind(side: Side) -> dict[frozenset, list[_Layer]]:
    layers: dict[str, _Layer] = {}
    for name, param in side.params.items():
        leaf = re.split(r"[./]", name)[-1]
        owner = name[: -len(leaf) - 1]
        layer = layers.setdefault(owner, _Layer(owner, _path(owner), {}))
        # The layout of anything else is not known to agree, so its own name has to.
        kind = leaf
        if not param.bare and leaf in _WEIGHTS | _BIASES:
            kind = f"the {'bias' if leaf in _BIASES else param.role}"
        layer.params[leaf if (kind, param.shape) in layer.params else kind, param.shape] = name
    kinds = collections.defaultdict(list)
    for layer in layers.values():
        kinds[frozenset(layer.params)].append(layer)
    return kinds


def _path(name: str) -> tuple[str | int, ...]:
    name = "/".join(part for part in re.split(r"[./]", name) if part not in _WRAPPERS)
    path: list[str | int] = []
    for part in re.sub(r"(?<=\D)/(?=\d+(/|$))", "_", name.lower()).split("/"):
        word = part.rstrip("0123456789")
        path += [word.rstrip("_"), int(part[len(word) :] or 0)]
    return tuple(path)


class _Pairing:
    """Pairs layers that are alike in roles and shapes."""

    def __init__(self, their_backend: str, our_backend: str) -> None:
        self._backends = (their_backend, our_backend)
        self.by_order: list[str] = []

    def pair(self, theirs: list[_Layer], ours: list[_Layer]) -> list[tuple[_Layer, _Layer]]:
        if len(theirs) == 1:
            return [(theirs[0], ours[0])]
        theirs, ours = _without_common_start(theirs), _without_common_start(ours)
        a, b = _by_first_part(theirs), _by_first_part(ours)
        if len(a) > 1 and a.keys() == b.keys() and all(len(a[p]) == len(b[p]) for p in a):
            return [pair for part in a for pair in self.pair(a[part], b[part])]
        first, second = map(self._ordered, (theirs, ours), self._backends)
        if not (first and second):
            raise _ambiguous(theirs, ours)
        pairs = list(zip(first, second, strict=True))
        if not (_numbered(theirs) and _numbered(ours)):
            if any(x.path[:1] in b and x.path[:1] != y.path[:1] for x, y in pairs):
                raise _ambiguous(theirs, ours)  # The names contradict the order.
            self.by_order += [f"{x.name} -> {y.name}" for x, y in pairs]
        return pairs

    def _ordered(self, layers: list[_Layer], backend: str) -> list[_Layer] | None:
        declared = any(b.name == backend and b.keeps_order for b in registry.every())
        if not _numbered(layers):
            return layers if declared else None
        counted = sorted(layers, key=lambda layer: layer.path)
        disagree = declared and counted != layers and len(set(self._backends)) > 1
        return None if disagree else counted


def _without_common_start(layers: list[_Layer]) -> list[_Layer]:
    columns = list(zip(*(layer.path for layer in layers), strict=False))
    common = next((i for i, parts in enumerate(columns) if len(set(parts)) > 1), len(columns))
    return [layer._replace(path=layer.path[common:]) for layer in layers]


def _by_first_part(layers: list[_Layer]) -> dict[tuple, list[_Layer]]:
    parts: dict[tuple, list[_Layer]] = {}
    for layer in layers:
        parts.setdefault(layer.path[:1], []).append(layer)
    return parts


def _numbered(layers: list[_Layer]) -> bool:
    """Whether the names differ in their numbers, and only in them."""
    words = {tuple(x if isinstance(x, str) else 0 for x in layer.path) for layer in layers}
    return len(words) == 1 and len({layer.path for layer in layers}) == len(layers)


def _partly_renamed(pairs: list[tuple[_Layer, _Layer]]) -> bool:
    """Some names stayed and others changed: that is an edited model, not another naming."""

    def last_word(layer: _Layer) -> str | int:
        return _path(layer.name)[-2]

    stayed = any(a.name == b.name for a, b in pairs)
    return stayed and any(last_word(a) != last_word(b) for a, b in pairs)


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _unknown(what: str, name: str, side: Side) -> CheckpointError:
    known = _listed(side.params)
    return CheckpointError(
        f"names: {what} {name!r}; it has {known}.{suggestion(name, side.params)}"
    )


def _ambiguous(theirs: list[_Layer], ours: list[_Layer]) -> CheckpointError:
    return CheckpointError(
        f"the saved layers {_listed(x.name for x in theirs)} have equal shapes, and nothing tells "
        f"which of {_listed(x.name for x in ours)} each one is. {_HINT}"
    )


def _differ(missing: list[str], extra: list[str]) -> CheckpointError:
    problems = [f"the saved state lacks {_listed(missing)}"] * bool(missing)
    problems += [f"this optimizer has no {_listed(extra)}"] * bool(extra)
    hint = f" {_HINT}" if missing and extra else ""
    return CheckpointError(f"the parameters differ: {' and '.join(problems)}.{hint}")


def _different_names(saved: Side, ours: Side) -> CheckpointError:
    return _differ(list(ours.without(saved.params).params), list(saved.without(ours.params).params))


def _unequal(
    saved: Side,
    ours: Side,
    their_kinds: Mapping[frozenset, list[_Layer]],
    our_kinds: Mapping[frozenset, list[_Layer]],
) -> CheckpointError:
    common = saved.params.keys() & ours.params.keys()
    if common and all(saved.params[name].shape == ours.params[name].shape for name in common):
        return _different_names(saved, ours)

    def surplus(kinds: Mapping[frozenset, list[_Layer]], other: Mapping) -> list[str]:
        return [
            f"{name} of shape {shape}"
            for kind, layers in kinds.items()
            for layer in layers[len(other.get(kind, ())) :]
            for (_, shape), name in layer.params.items()
        ]

    return _differ(surplus(our_kinds, their_kinds), surplus(their_kinds, our_kinds))
