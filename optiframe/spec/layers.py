"""`layer_decay`: a rate that shrinks with each layer's distance from the output."""

import fnmatch
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

from optiframe.base.fields import Positive, invalid, refuse_unknown
from optiframe.errors import OptiframeWarning, SpecError, listed
from optiframe.params import ROLES, ParamInfo, read_selectors, selects
from optiframe.params.selectors import Selecting, name_for, nearest
from optiframe.schedules.blocks import read_block
from optiframe.stages.base import is_off

# Words in a parameter's name that tell where in the network it is.
_FIRST = {"embed", "embedder", "embedding", "embeddings", "stem", "token"}
_LAST = {"head", "classifier", "pool", "pooler", "final", "out", "output", "logits", "unembed"}
_OF_INPUTS = {
    *("patch", "pos", "position", "positions", "positional", "tok", "tokens", "word", "words"),
    *("cls", "reg", "register", "dist", "type", "segment", "conv", "input", "in", "pre", "obs"),
    *("observation", "absolute", "state", "action", "return", "time", "timestep", "text", "image"),
}
"""A name with a word of `_FIRST` and otherwise only these belongs to the network's input."""
_OF_HEADS = {"decoder", "dec", "class", "bbox", "box", "query", "pred", "predictor"}
"""An embedding with one of these words in its name often feeds a head, or is one."""
_NORM = {"norm", "layernorm", "ln"}
_EARLY = {"pre", "in", "input", "first"}


class LayerDecay(Selecting, frozen=True, kw_only=True):
    """Of n layers, the i-th from 1 has its rate times rate^(n + 1 - i).

    What comes `before` them counts as layer 0, and all else keeps the full rate.
    Clark et al. 2020, "ELECTRA"; Bao et al. 2022, "BEiT".
    """

    rate: Positive
    layers: tuple[str, ...]
    before: tuple[str, ...] | None = None
    optional: bool = False

    def depths(self, infos: Sequence[ParamInfo]) -> list[int]:
        """Each parameter's exponent of `rate`. Layers are ordered by the numbers in their names."""
        places = list(map(self._place, infos))
        order = sorted(set(filter(None, places)), reverse=True)
        around = self._around(infos)
        depths = []
        for place, info in zip(places, infos, strict=True):
            if place:
                depths.append(1 + order.index(place))
            else:
                depths.append(len(order) + 1 if self._is_before(info, around) else 0)
        return depths

    def comes_first(self, info: ParamInfo) -> bool:
        return not self._place(info) and bool(self._is_before(info, ()))

    def check_selectors(self, infos: Sequence[ParamInfo]) -> None:
        names = ", ".join(info.name for info in infos[:6])
        for selector in self.layers:
            layers = filter(None, (_layer(selector, info) for info in infos))
            if len(stacks := sorted({re.sub(r"_?\d+", "", layer) for layer in layers})) > 1:
                raise SpecError(
                    f"layer_decay.layers: {selector!r} matches {stacks}, whose order no number "
                    "tells. List a pattern for each, from first to last."
                )
            if not stacks:
                raise SpecError(
                    f"layer_decay.layers: {selector!r} matches no parameter ({names}, ...)."
                    + nearest(selector, (info.name for info in infos))
                )
            inside = [(x, layer) for x in infos if (layer := _layer(selector, x))]
            is_stack = all(x.stacked and x.has_whole_stack for x, _ in inside)
            if is_stack and len({layer for _, layer in inside}) == 1:
                raise SpecError(
                    f"layer_decay.layers: {selector!r} matches one stack of layers, as under scan, "
                    "but a parameter has one rate for all its slices. Unroll the layers."
                )
        around = self._around(infos)
        outside = (info for info in infos if self.before is None and not self._place(info))
        found = [(info, self._is_before(info, around)) for info in outside]
        if (either := [x.name for x, first in found if first is None]) and not self.optional:
            known = [x.name for x, first in found if first]
            raise SpecError(
                f"layer_decay: {listed(either)} may come before the layers or after them. List all "
                f"that comes before them in layer_decay.before, such as {known[:8]}; "
                "the rest keeps the full rate."
            )
        if unclear := [x.name for x, first in found if not (first or _is_after(x))]:
            warnings.warn(
                f"layer_decay: {unclear} are in no layer, and get the full rate as if they came "
                "last. List what comes first in layer_decay.before, or write before: [].",
                OptiframeWarning,
                stacklevel=2,
            )

    def _around(self, infos: Sequence[ParamInfo]) -> set[str]:
        """The parts of names that lead to the layers, such as `decoder` of `decoder.layers.0`."""
        layers = (_layer(selector, info) for selector in self.layers for info in infos)
        return {part for layer in layers if layer for part in re.split("[./]", layer)}

    def _is_before(self, info: ParamInfo, around: Container[str]) -> bool | None:
        """Whether a parameter comes before the layers. None if its name leaves that open."""
        if self.before is not None:
            return any(selects(selector, info) for selector in self.before)
        is_table, words = info.role == "embedding", _words(info.name)
        if not (is_table or (words & _FIRST and not words & _LAST)):
            return False
        for part in re.split("[./]", info.name):
            if part not in around and _words(part) & _OF_HEADS:
                return None
            if _words(part) & _FIRST:
                is_late = _words(part) & _LAST
                is_clear = (is_table and not is_late) or _words(part) <= _FIRST | _OF_INPUTS | _NORM
                return True if is_clear else None
        return True

    def _place(self, info: ParamInfo) -> tuple[Any, ...] | None:
        for position, selector in enumerate(self.layers):
            if layer := _layer(selector, info):
                pieces = re.split(r"(\d+)", layer)
                return position, *(int(x) if i % 2 else x for i, x in enumerate(pieces))
        return None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", name)}


def _is_after(info: ParamInfo) -> bool:
    return bool(_words(info.name) & (_LAST | _NORM) and not _words(info.name) & _EARLY)


def _layer(selector: str, info: ParamInfo) -> str | None:
    """The name up to where the selector's match ends. A `*` stays within one part of it."""
    name = name_for(selector, info)
    if selector.startswith("re:"):
        found = re.search(selector[3:], name)
        return name[: found.end()] if found else None
    parts, wanted = (re.split("[./]", text) for text in (name, selector))
    for end in range(len(wanted), len(parts) + 1):
        if all(map(fnmatch.fnmatchcase, parts[end - len(wanted) : end], wanted)):
            return ".".join(parts[:end])
    return None


def read_layer_decay(data: Any, path: str = "layer_decay") -> LayerDecay | None:
    if is_off(data):
        return None
    if not isinstance(data, Mapping):
        raise invalid(path, data, "a dict such as {rate: 0.8, layers: 'blocks.*'}")
    refuse_unknown(data, LayerDecay.__struct_fields__, path, path)
    lists = {
        key: read_selectors(data[key], f"{path}.{key}")
        for key in ("layers", "before")
        if data.get(key) is not None
    }
    if not lists.get("layers") or set(lists["layers"]) & set(ROLES):
        raise invalid(f"{path}.layers", data.get("layers"), "name patterns, such as 'blocks.*'")
    return read_block(LayerDecay, data, path, path, **lists)
