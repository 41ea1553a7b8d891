"""Finding the optimizers in a whole config, and choosing one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optiframe.dialects import classes, registry
from optiframe.dialects.leftovers import Judge
from optiframe.dialects.libraries import d3rlpy, tensorforce_agents, transformers
from optiframe.dialects.questions import OpenQuestion
from optiframe.dialects.table import NAME_KEYS, Data, name_in
from optiframe.dialects.tree import Place, children, sections, shown
from optiframe.dialects.vocabulary import is_off, words
from optiframe.errors import SpecError, listed


class Found(NamedTuple):
    """An optimizer's block in a config."""

    place: Place
    config: Data
    dialect: str | None
    """The block's dialect, or None if the config does not say."""
    parts: tuple[Place, ...] = ()
    """The places that `config` was gathered from, if it is not simply the block at `place`."""
    judge: Judge | None = None
    """Says which of the file's other keys change the updates, by the rules of its format."""
    is_trainers: bool = False
    """Whether the block is transformers' TrainingArguments."""

    @property
    def used(self) -> tuple[Place, ...]:
        return self.parts if self.parts or self.is_trainers else (self.place,)


def optimizers_in(root: Mapping[str, Any], dialect: str | None) -> list[Found]:
    """Every optimizer in the file. `dialect` is the one that the caller asked for, if any."""
    every = list(_search(root, (), dialect))
    if dialect != "transformers":
        return every
    every = [x for x in every if x.dialect or classes.path_of(x.config)]
    return every or [_trainers(block, place) for place, block in likeliest_arguments(root)]


def likeliest_arguments(root: Mapping[str, Any]) -> list[tuple[Place, Mapping[str, Any]]]:
    """The section that is most like TrainingArguments, and those beside it that have a rate too."""
    counted = [(place, x) for place, x in sections(root) if transformers.count_keys(x)]
    if not counted:
        return []
    best, block = max(
        counted, key=lambda x: ("learning_rate" in x[1], transformers.count_keys(x[1]))
    )
    stages = [
        (place, x)
        for place, x in counted
        if len(place) == len(best) and "learning_rate" in x and transformers.count_keys(x) > 1
    ]
    return stages or [(best, block)]


def chosen(every: list[Found], select: str | None) -> Found:
    """The optimizer that `select` names, or the only one."""
    names = [shown(found.place) for found in every]
    if select is None and len(every) == 1:
        return every[0]
    if select is None:
        raise OpenQuestion(f"there are several optimizers ({listed(names)}).", "select", names)
    part = re.compile(rf"(^|[._]){re.escape(str(select))}($|[._])")
    matches = [name for name in names if name == select] or [*filter(part.search, names)]
    if len(matches) == 1:
        return every[names.index(matches[0])]
    if not any(names):
        raise SpecError(f"select: got {select!r}, expected none: the file is one optimizer.")
    cause = f"select: got {select!r}, expected the name of just one of {listed(names)}."
    raise OpenQuestion(cause, "select", names)


def _may_hold_an_optimizer(place: Place) -> bool:
    """Whether the place is the top of the file, or has a key such as `optimizer` or `opt`."""
    keys = [words(key) for key in place[-2:] if isinstance(key, str)]
    own = bool(keys) and re.search(r"optim|(^|_)opt($|_)", keys[-1]) and "sched" not in keys[-1]
    return not place or bool(own) or keys[:1] == ["optimizers"]


def _search(node: Any, place: Place, dialect: str | None) -> Iterator[Found]:
    if not isinstance(node, Mapping):
        for key, child in children(node):
            yield from _search(child, (*place, key), dialect)
        return
    if recognized := list(_recognize(node, place, dialect)):
        yield from recognized
        return
    inside = [x for key, child in children(node) for x in _search(child, (*place, key), dialect)]
    yield from inside
    if not inside and _may_hold_an_optimizer(place):
        path = classes.path_of(node)
        is_short = path and classes.is_known(node) and "." not in path
        if (path and (place or _may_hold_an_optimizer((path,)))) or (
            not path and _has_a_name(node)
        ):
            yield Found(place, dict(node), "torch" if is_short else None)


def _has_a_name(node: Mapping[str, Any]) -> bool:
    """Whether the block names an optimizer. `name` must be a known one, as runs have names too."""
    if any(isinstance(node.get(key), str) for key in NAME_KEYS[1:]):
        return True
    return bool(name_in(node) and registry.candidates({"name": name_in(node)}))


def _recognize(node: Mapping[str, Any], place: Place, dialect: str | None) -> Iterator[Found]:
    if path := classes.path_of(node):
        if (named := classes.dialect_of(node)) == "transformers" and path.endswith("Arguments"):
            yield _trainers(node, place)
        elif named:
            yield Found(place, dict(node), named)
    elif d3rlpy.factories_in(node):
        yield from _of_algorithm(node, place)
    elif tensorforce_agents.is_agent(node, str(dialect).startswith("tensorforce")):
        yield from _of_agent(node, place, dialect)
    elif not place and dialect and _is_written_in(node, dialect):
        is_named = dialect == "transformers"  # The name is that of AdamWeightDecay.
        yield Found(place, dict(node), dialect if is_named else registry.owner(node))
    elif (sure := registry.owner(node)) == "transformers":
        if transformers.is_marked(node):
            yield _trainers(node, place)
        elif "name" not in node or _may_hold_an_optimizer(place):
            yield Found(place, dict(node), sure)
    elif sure and _may_hold_an_optimizer(place):
        yield Found(place, dict(node), sure)


def _trainers(block: Mapping[str, Any], place: Place) -> Found:
    home = place
    if classes.path_of(block) and not classes.dialect_of(block):
        raise classes.unknown(block, shown(place))
    if classes.path_of(block) and isinstance(block.get("init_args"), Mapping):
        home, block = (*place, "init_args"), block["init_args"]
    own = transformers.own_keys(block)
    parts = tuple((*home, key) for key in own)
    return Found(home, own, "transformers", parts, transformers.judge(own, home), True)


def _of_algorithm(node: Mapping[str, Any], place: Place) -> Iterator[Found]:
    factories, added = d3rlpy.factories_in(node), d3rlpy.chain_in(node)
    taken = {k: x for k, x in added.items() if d3rlpy.takes(k) and len(factories) == 1}
    parts = [(*place, *x) for x in (*d3rlpy.used_places(node), *((key,) for key in taken))]

    def counts(where: Place, value: Any) -> bool | None:
        """A key that d3rlpy does not save was added on purpose, so it counts unless it is off."""
        return not is_off(value) if where[:-1] == place and where[-1] in added else None

    for key, factory in factories.items():
        yield Found((*place, key), factory | taken, "d3rlpy", tuple(parts), counts)


def _of_agent(node: Mapping[str, Any], place: Place, dialect: str | None) -> Iterator[Found]:
    version = tensorforce_agents.dialect_of(node)
    read_as = str(dialect) if str(dialect).startswith("tensorforce") else version
    parts = tuple((*place, key) for key in tensorforce_agents.used_keys(node, read_as))
    for key, config in tensorforce_agents.optimizers(node, read_as).items():
        yield Found((*place, key), config, version, parts, tensorforce_agents.judge(place))


def _is_written_in(root: Mapping[str, Any], dialect: str) -> bool:
    """Whether the top of the file is itself the optimizer, which may hold another inside it."""
    if dialect.startswith("tensorforce"):
        return "type" in root or "optimizer" in root
    return "name" in root and dialect in registry.candidates({"name": root["name"]})
