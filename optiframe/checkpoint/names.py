"""Which saved parameter is which parameter here, when two models name theirs differently.

Layers are paired by their parameters' roles and canonical shapes. Among layers that are alike in
these, their part in attention decides, then their names, then the numbers in their names. The order
in which torch or Keras declared them is a guess, which is refused until it is confirmed. So are the
numbers that flax and Haiku give by themselves, unless the order of use is known to agree.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from optiframe.backend import registry
from optiframe.errors import CheckpointError, listed, suggestion
from optiframe.params import wrappers
from optiframe.params.infer import words

NameMap = Mapping[str, str | tuple[str, Sequence[int]]]
"""A saved parameter's or layer's name -> its name here; for a parameter, with axes if need be."""
Names = NameMap | Literal["in_order"]

_WRAPPERS = {*wrappers.INSIDE, wrappers.PARALLEL, "params"}
_WEIGHTS = {
    *("weight", "kernel", "depthwise_kernel", "w"),
    *("gamma", "scale", "embedding", "embeddings"),
}
_BIASES = {"bias", "beta", "offset", "b"}
_OF_HAIKU = {"w", "offset", "embeddings"}
_COLLECTION = "params/"
_SLICE = "#"
"""The word that stands in a `Layer.path` before a slice's number. A name spells it as `[0]`."""
_HINT = "Say which is which with names={saved name: name here}, for parameters or whole layers."


class Confirmed(dict[str, str | tuple[str, Sequence[int]]]):
    """A name map that also accepts every guess about the parameters that it leaves out."""


class Checked(Confirmed):
    """The pairing that `check_parity` ran, with the `flatten` that it ran under."""

    flatten: Mapping[str, Any] | None = None
    """None if the forward pass failed, so that a load still asks for a `flatten`."""


class GuessError(CheckpointError):
    """The parameters fit, but only by a guess."""


def read_names(names: Names | None) -> NameMap:
    if isinstance(names, Mapping):
        return names
    if names is None:
        return {}
    if isinstance(names, str) and names == "in_order":
        return Confirmed()
    got = repr(names) if isinstance(names, str) else f"a {type(names).__name__}"
    raise TypeError(f'names: got {got}, expected {{saved name: name here}} or "in_order"')


def spelled(name: str, known: Collection[str]) -> str:
    """The name with or without linen's `params/`, as in `known`. Users pass either tree."""
    inner = name.removeprefix(_COLLECTION)
    if all(x.startswith(_COLLECTION) for x in known):
        return _COLLECTION + inner
    return name if any(x.startswith(_COLLECTION) for x in known) else inner


def respelled(names: NameMap, saved: Collection[str], ours: Collection[str]) -> Confirmed:
    found = Confirmed()
    for source, target in names.items():
        if isinstance(target, str):
            found[spelled(source, saved)] = spelled(target, ours)
        else:
            found[spelled(source, saved)] = spelled(target[0], ours), target[1]
    return found


def line(given: NameMap, more: NameMap) -> str:
    """The `names=` argument that an error tells the user to paste into the call."""
    return f"names={ ({**given, **more})!r}"


class Param(NamedTuple):
    role: str
    shape: tuple[int, ...]
    """The shape in the canonical layout."""
    bare: bool
    stacked: int = 0


class Side(NamedTuple):
    """The parameters of one of the two models, in its own order."""

    params: Mapping[str, Param]
    backend: str
    used: Sequence[str] = ()
    """The parameters in the order in which flax or Haiku first used them, if that is known."""

    def without(self, names: Iterable[str]) -> "Side":
        taken = set(names)
        return self._replace(params={n: p for n, p in self.params.items() if n not in taken})


class Layer(NamedTuple):
    name: str
    path: tuple[str | int, ...]
    """Words and numbers in turn: `blocks.0.fc1` and `blocks_0/fc_1` are (blocks, 0, fc, 1)."""
    params: dict[tuple[str, tuple[int, ...]], str]
    """Parameter names by kind and shape."""
    meaning: str | None = None
    """Which of attention's projections the layer is, if any."""
    above: str | int = ""
    """The last word or number that has been taken off the start of `path`."""


def split_leaf(name: str) -> tuple[str, str]:
    leaf = words.parts(name)[-1]
    return name[: max(len(name) - len(leaf) - 1, 0)], leaf


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without axes of length 1, such as the first of a log-std of shape (1, 2)."""
    return tuple(length for length in shape if length != 1)


@dataclasses.dataclass
class _Guesses:
    """The guesses that a pairing rests on. Each field maps saved layers to layers here."""

    by_order: dict[str, str] = dataclasses.field(default_factory=dict)
    against_use: dict[str, str] = dataclasses.field(default_factory=dict)
    """The pairs by order of use, where automatic numbers would give other pairs."""
    by_number: dict[str, str] = dataclasses.field(default_factory=dict)
    """The pairs by automatic numbers, where the order of use is not known."""


def match(saved: Side, ours: Side, names: Names | None = None) -> dict[str, str]:
    """For each saved parameter its name here, or a `CheckpointError`."""
    given, guesses = read_names(names), _Guesses()
    pairs = _matched(saved, ours, given, guesses)
    if not isinstance(given, Confirmed):
        _refuse(guesses, given)
    return pairs


def _refuse(guesses: _Guesses, given: NameMap) -> None:
    def arrows(layers: Mapping[str, str]) -> str:
        return listed(f"{a} -> {b}" for a, b in layers.items())

    argument = line(given, guesses.by_number | guesses.by_order | guesses.against_use)
    numbering = (
        "flax and Haiku number layers as they are made, so in Dense(relu(Dense(x))) the outer one "
        "comes first."
    )
    if guesses.against_use:
        raise GuessError(
            f"layers of equal shapes were used in another order than their numbers say. {numbering}"
            f' To pair them by their use, pass {argument}. names="in_order" pairs them by their '
            "numbers."
        )
    remedy = f'Confirm or correct that with {argument}, or accept it with names="in_order".'
    if guesses.by_order:
        raise GuessError(
            "these layers have equal shapes, and only their order pairs them: "
            f"{arrows(guesses.by_order)}. {remedy}"
        )
    if guesses.by_number:
        raise GuessError(
            "these layers have equal shapes, and only their numbers pair them: "
            f"{arrows(guesses.by_number)}. {numbering} {remedy}"
        )


def _matched(saved: Side, ours: Side, names: NameMap, guesses: _Guesses) -> dict[str, str]:
    pairs = _given(saved, ours, names, guesses)
    saved, ours = saved.without(pairs), ours.without(pairs.values())
    if saved.params.keys() == ours.params.keys():
        return pairs | {name: name for name in saved.params}
    theirs, here = ({_plain(name): name for name in side.params} for side in (saved, ours))
    if theirs.keys() == here.keys() and len(theirs) == len(saved.params) == len(ours.params):
        return pairs | {name: here[plain] for plain, name in theirs.items()}
    their_kinds, our_kinds = layers_by_kind(saved), layers_by_kind(ours)
    if any(len(their_kinds[kind]) != len(our_kinds[kind]) for kind in {*their_kinds, *our_kinds}):
        raise _unequal(saved, ours, their_kinds, our_kinds)
    pairing = _Pairing(saved.backend, ours.backend)
    layers = [pair for k in their_kinds for pair in pairing.pair(their_kinds[k], our_kinds[k])]
    if saved.backend == ours.backend and _partly_renamed(layers):
        raise _different_names(saved, ours)
    guesses.by_order |= _as_names(pairing.by_order)
    _check_numbers(layers, (saved, ours), guesses)
    return pairs | {name: b.params[kind] for a, b in layers for kind, name in a.params.items()}


def _given(saved: Side, ours: Side, names: NameMap, guesses: _Guesses) -> dict[str, str]:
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
        inside = _under(saved, source).without(pairs), _under(ours, target).without(pairs.values())
        pairs |= _matched(*inside, {}, guesses)
    for name, count in collections.Counter(pairs.values()).items():
        if count > 1:
            raise CheckpointError(f"names: {count} saved parameters are mapped to {name!r}")
    return pairs


def is_under(name: str, layer: str) -> bool:
    return name.replace(".", "/").startswith(f"{layer.replace('.', '/')}/")


def _under(side: Side, layer: str) -> Side:
    return side.without(x for x in side.params if not is_under(x, layer))


def _plain(name: str) -> str:
    return "/".join(part for part in words.parts(name) if part not in _WRAPPERS)


def layers_by_kind(side: Side) -> dict[frozenset, list[Layer]]:
    layers: dict[str, Layer] = {}
    for name, param in side.params.items():
        owner, leaf = split_leaf(name)
        layer = layers.setdefault(_plain(owner), Layer(owner, _path(owner), {}))
        # Only known weights and biases may be renamed; any other array must keep its own name.
        kind, shape = leaf, squeezed(param.shape) if param.role == "other" else param.shape
        if not param.bare and leaf in _WEIGHTS | _BIASES:
            kind = f"the {'bias' if leaf in _BIASES else param.role}"
        elif param.bare:
            shape = squeezed(param.shape)
        layer.params[leaf if (kind, shape) in layer.params else kind, shape] = name
    kinds, meanings = collections.defaultdict(list), _meanings(layers)
    for layer in layers.values():
        kinds[frozenset(layer.params)].append(layer._replace(meaning=meanings.get(layer.name)))
    return kinds


def _meanings(layers: Mapping[str, Layer]) -> dict[str, str]:
    """The layers that are attention's projections. They count only if all of q, k and v exist."""
    siblings: dict[str, dict[str, str | None]] = collections.defaultdict(dict)
    for name, layer in layers.items():
        if any(kind == "the kernel" for kind, _ in layer.params):
            above, own = split_leaf(re.sub(r"(/\[\d+\])+$", "", name))
            siblings[above][layer.name] = words.in_attention(own)
    found: dict[str, str] = {}
    for inside in (x for x in siblings.values() if set(x.values()) >= set(words.QKV)):
        found |= {name: meaning for name, meaning in inside.items() if meaning}
        if len(rest := inside.keys() - found.keys()) == 1 and words.OUTPUT not in inside.values():
            found[rest.pop()] = words.OUTPUT
    return found


def _path(name: str) -> tuple[str | int, ...]:
    name = re.sub(r"(?<=[^\d\]])/(?=\d+(/|$))", "_", _plain(name).lower())
    path: list[str | int] = []
    for part in re.sub(r"\[(\d+)\]", rf"{_SLICE}\1", name).split("/"):
        word = part.rstrip("0123456789")
        path += [word.rstrip("_"), int(part[len(word) :] or 0)]
    return tuple(path)


_Pairs = list[tuple[Layer, Layer]]


class _Pairing:
    """Pairs layers that are alike in roles and shapes."""

    def __init__(self, their_backend: str, our_backend: str) -> None:
        self._backends = (their_backend, our_backend)
        self.by_order: _Pairs = []

    def pair(self, theirs: list[Layer], ours: list[Layer]) -> _Pairs:
        if len(theirs) == 1:
            return [(theirs[0], ours[0])]
        theirs, ours = _without_common_start(theirs), _without_common_start(ours)
        for key in (lambda x: x.meaning, lambda x: x.meaning if x.meaning in words.QKV else None):
            if pairs := self._by(key, theirs, ours):
                return pairs
        is_doubtful = _may_be_crossed(theirs, ours) or _may_be_crossed(ours, theirs)
        pairs = (
            self._by(lambda layer: layer.path[:1], theirs, ours)
            or self._by_blocks(theirs, ours)
            or self._in_order(theirs, ours)
        )
        if is_doubtful:
            self.by_order += pairs
        return pairs

    def _by(self, key: Callable[[Layer], Any], theirs: list[Layer], ours: list[Layer]) -> _Pairs:
        """Pair within each group of equal `key`, if both sides have the same groups."""
        a, b = _parted(theirs, key), _parted(ours, key)
        if len(a) > 1 and a.keys() == b.keys() and all(len(a[x]) == len(b[x]) for x in a):
            return [pair for part in a for pair in self.pair(a[part], b[part])]
        return []

    def _by_blocks(self, theirs: list[Layer], ours: list[Layer]) -> _Pairs:
        """Pair a stack with its unrolled blocks, which are named and numbered differently."""
        if not any(_SLICE in layer.path or layer.above == _SLICE for layer in theirs + ours):
            return []
        a, b = (_parted(side, lambda layer: (*layer.path, "")[0]) for side in (theirs, ours))
        if not all(type(key) is int for key in (*a, *b)):
            inside = {id(x) for side in (theirs, ours) for x in _in_blocks(side)}
            return self._by(lambda layer: id(layer) in inside, theirs, ours)
        if len(a) == len(theirs) or len(b) == len(ours):  # One side numbers its layers through.
            return []
        blocks = [[each[key] for key in sorted(each)] for each in (a, b)]
        if [*map(len, blocks[0])] != [*map(len, blocks[1])]:
            raise _ambiguous(theirs, ours)
        return [pair for x, y in zip(*blocks, strict=True) for pair in self.pair(x, y)]

    def _in_order(self, theirs: list[Layer], ours: list[Layer]) -> _Pairs:
        first, second = map(self._ordered, (theirs, ours), self._backends)
        if not (first and second):
            raise _ambiguous(theirs, ours)
        pairs = list(zip(first, second, strict=True))
        if not (_numbered(theirs) and _numbered(ours)):
            starts = {layer.path[:1] for layer in ours}
            if any(x.path[:1] in starts and x.path[:1] != y.path[:1] for x, y in pairs):
                raise _ambiguous(theirs, ours)  # The names contradict the order.
            self.by_order += pairs
        return pairs

    def _ordered(self, layers: list[Layer], backend: str) -> list[Layer] | None:
        declared = keeps_order(backend)
        if not _numbered(layers):
            return layers if declared else None
        counted = sorted(layers, key=lambda layer: layer.path)
        disagree = declared and counted != layers and len(set(self._backends)) > 1
        return None if disagree else counted


def keeps_order(backend: str) -> bool:
    return any(b.name == backend and b.keeps_order for b in registry.every())


def _as_names(pairs: _Pairs) -> dict[str, str]:
    """The pairs as entries of `names`. The nameless root layer is listed by its parameters."""
    found = {}
    for a, b in pairs:
        if a.name and b.name:
            found[a.name] = b.name
        else:
            found |= {name: b.params[kind] for kind, name in a.params.items()}
    return found


def _check_numbers(pairs: _Pairs, sides: tuple[Side, Side], guesses: _Guesses) -> None:
    """Note the pairs that rest on the numbers which flax or Haiku gave to one side's layers."""
    for at, side in enumerate(sides):
        if keeps_order(side.backend):
            continue
        families = collections.defaultdict(list)
        for pair in pairs:
            families[_without_automatic_numbers(pair[at]), frozenset(pair[at].params)].append(pair)
        use = {split_leaf(name)[0]: position for position, name in enumerate(side.used)}
        for family in families.values():
            family.sort(key=lambda pair: _path(pair[at].name))
            own, others = ([pair[x] for pair in family] for x in (at, 1 - at))
            if len(family) < 2 or all(_end_alike(a.name, b.name) for a, b in family):
                continue
            if not all(layer.name in use for layer in own):
                guesses.by_number |= _as_names(family)
            elif (used := sorted(own, key=lambda layer: use[layer.name])) != own:
                both = (others, used) if at else (used, others)
                guesses.against_use |= _as_names(list(zip(*both, strict=True)))


def _end_alike(first: str, second: str) -> bool:
    """Whether the names are equal but for a prefix, or from their first number on."""
    a, b = (re.sub(r"^([^/\d]*/)*", "/", _plain(name)) for name in (first, second))
    return a.endswith(b) or b.endswith(a)


def _without_automatic_numbers(layer: Layer) -> str:
    """The name without the numbers that flax (`Dense_0`) and Haiku (`linear_1`) add."""
    is_haikus = any(split_leaf(name)[1] in _OF_HAIKU for name in layer.params.values())
    numbered = r"([^/]*)_\d+(?=/|$)" if is_haikus else r"(?<![^/])(_?[A-Z]\w*)_\d+(?=/|$)"
    return re.sub(numbered, r"\1", layer.name)


def _in_blocks(layers: list[Layer]) -> list[Layer]:
    """The layers whose names recur in a block with another number."""
    blocks = collections.defaultdict(set)
    for layer in layers:
        end = len(layer.path) if layer.path[-2:-1] == (_SLICE,) else -2
        blocks[_words(layer)].add(layer.path[:end])
    return [layer for layer in layers if len(blocks[_words(layer)]) > 1]


def _may_be_crossed(stacks: list[Layer], others: list[Layer]) -> bool:
    """Whether one side may count layers and then experts, and the other experts and then layers."""
    firsts = [{layer.path[:1] for layer in side} for side in (stacks, others)]
    slices = {x.path[-1] for x in stacks if len(x.path) == 3 and x.path[1] == _SLICE}
    is_alike = len(firsts[0]) == len(firsts[1]) == len(slices) > 1
    return is_alike and stacks[0].above != others[0].above


def _without_common_start(layers: list[Layer]) -> list[Layer]:
    columns = list(zip(*(layer.path for layer in layers), strict=False))
    common = next((i for i, parts in enumerate(columns) if len(set(parts)) > 1), len(columns))
    above = layers[0].path[common - 1] if common else layers[0].above
    return [layer._replace(path=layer.path[common:], above=above) for layer in layers]


def _parted(layers: list[Layer], key: Callable[[Layer], Any]) -> dict[Any, list[Layer]]:
    parts: dict[Any, list[Layer]] = {}
    for layer in layers:
        parts.setdefault(key(layer), []).append(layer)
    return parts


def _words(layer: Layer) -> tuple[str | int, ...]:
    return tuple(x if isinstance(x, str) else 0 for x in layer.path)


def _numbered(layers: list[Layer]) -> bool:
    """Whether the names differ in their numbers, and only in them."""
    paths = {layer.path for layer in layers}
    return len(set(map(_words, layers))) == 1 and len(paths) == len(layers)


def _partly_renamed(pairs: list[tuple[Layer, Layer]]) -> bool:
    """Whether only some names changed, which means an edited model and not another naming."""

    def last_word(layer: Layer) -> str | int:
        return _path(layer.name)[-2]

    stayed = any(a.name == b.name for a, b in pairs)
    uncut = (pair for pair in pairs if not any(x.meaning or "[" in x.name for x in pair))
    return stayed and any(last_word(a) != last_word(b) for a, b in uncut)


def _unknown(what: str, name: str, side: Side) -> CheckpointError:
    known = listed(side.params)
    return CheckpointError(
        f"names: {what} {name!r}; it has {known}.{suggestion(name, side.params)}"
    )


def _ambiguous(theirs: list[Layer], ours: list[Layer]) -> CheckpointError:
    return CheckpointError(
        f"the saved layers {listed(x.name for x in theirs)} have equal shapes, and nothing tells "
        f"which of {listed(x.name for x in ours)} each one is. {_HINT}"
    )


def mismatch(missing: list[str], extra: list[str], show: Callable[[list[str]], str]) -> str:
    """A clause that says which names the saved state lacks, and which it has too many."""
    sides = ("the saved state lacks", missing), ("this optimizer has no", extra)
    return " and ".join(f"{phrase} {show(names)}" for phrase, names in sides if names)


def _differ(missing: list[str], extra: list[str]) -> CheckpointError:
    hint = f" {_HINT}" if missing and extra else ""
    return CheckpointError(f"the parameters differ: {mismatch(missing, extra, listed)}.{hint}")


def _different_names(saved: Side, ours: Side) -> CheckpointError:
    return _differ(list(ours.without(saved.params).params), list(saved.without(ours.params).params))


def _unequal(
    saved: Side,
    ours: Side,
    their_kinds: Mapping[frozenset, list[Layer]],
    our_kinds: Mapping[frozenset, list[Layer]],
) -> CheckpointError:
    common = saved.params.keys() & ours.params.keys()
    if common and all(saved.params[name].shape == ours.params[name].shape for name in common):
        return _different_names(saved, ours)

    def surplus(side: Side, kinds: Mapping[frozenset, list[Layer]], other: Mapping) -> list[str]:
        return [
            f"{name} of shape {side.params[name].shape}"
            for kind, layers in kinds.items()
            for layer in layers[len(other.get(kind, ())) :]
            for name in layer.params.values()
        ]

    return _differ(surplus(ours, our_kinds, their_kinds), surplus(saved, their_kinds, our_kinds))
