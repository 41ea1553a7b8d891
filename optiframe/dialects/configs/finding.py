"""Finding the optimizers in a whole config, and choosing one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optiframe.base.fields import invalid
from optiframe.dialects import classes, registry
from optiframe.dialects.configs.formats import READ
from optiframe.dialects.configs.tree import Place, children, shown
from optiframe.dialects.libraries import d3rlpy, tensorforce_agents, transformers_arguments
from optiframe.dialects.table import NAME_KEYS, Data, name_in
from optiframe.dialects.vocabulary import words
from optiframe.errors import SpecError


class Found(NamedTuple):
    place: Place
    config: Data
    dialect: str | None
    """None if the config does not say."""
    is_whole: bool = False
    """It already has all that the file says about this optimizer."""
    notes: tuple[str, ...] = ()


def find(
    root: Mapping[str, Any], dialect: str | None, select: str | None
) -> tuple[Found, list[Found]]:
    """The optimizer that is meant, and the file's others."""
    every = list(_search(root, (), dialect))
    if not every and dialect is None:
        hint = transformers_arguments.hint(root) or " For a library's keywords, pass its dialect."
        raise SpecError(f"no optimizer was found.{hint} {READ}")
    every = every or [Found((), dict(root), None)]
    names = [shown(found.place) for found in every]
    if select is None and len(every) > 1:
        raise SpecError(
            f"there are several optimizers ({', '.join(names)}). "
            "Choose one with from_native(..., select=) or convert --select."
        )
    chosen = every[0] if select is None else every[_position(select, names)]
    return chosen, [found for found in every if found is not chosen]


def _position(select: str, names: list[str]) -> int:
    part = re.compile(rf"(^|[._]){re.escape(str(select))}($|[._])")
    matches = [name for name in names if name == select] or [*filter(part.search, names)]
    if len(matches) != 1:
        allowed = f"one of {', '.join(names)}" if any(names) else "none: the file is one optimizer"
        raise invalid("select", select, allowed)
    return names.index(matches[0])


def _is_an_optimizers(place: Place) -> bool:
    """Whether the place is the top, or is named as optimizers are."""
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
    if not inside and _is_an_optimizers(place):
        path = classes.path_of(node)
        is_short = path and classes.is_known(node) and "." not in path
        if (path and (place or _is_an_optimizers((path,)))) or (not path and _has_a_name(node)):
            yield Found(place, dict(node), "torch" if is_short else None)


def _has_a_name(node: Mapping[str, Any]) -> bool:
    """A `name` may also be an experiment's."""
    if any(isinstance(node.get(key), str) for key in NAME_KEYS[1:]):
        return True
    return bool(name_in(node) and registry.candidates({"name": name_in(node)}))


def _recognize(node: Mapping[str, Any], place: Place, dialect: str | None) -> Iterator[Found]:
    if classes.path_of(node):
        if named := classes.dialect_of(node):
            yield Found(place, dict(node), named)
    elif factories := d3rlpy.factories_in(node):
        beside = d3rlpy.chain_in(node) if len(factories) == 1 else {}
        for key, factory in factories.items():
            yield Found((*place, key), factory | beside, "d3rlpy", is_whole=True)
    elif tensorforce_agents.is_agent(node, str(dialect).startswith("tensorforce")):
        version, notes = tensorforce_agents.dialect_of(node), tensorforce_agents.notes(node)
        chosen = str(dialect) if str(dialect).startswith("tensorforce") else version
        for key, config in tensorforce_agents.optimizers(node, chosen).items():
            yield Found((*place, key), config, version, True, notes)
    elif not place and dialect and _is_written_in(node, dialect):
        yield Found(place, dict(node), registry.owner(node), is_whole=True)
    elif sure := registry.owner(node):
        is_trainers = sure == "transformers" and "name" not in node
        if is_trainers or _is_an_optimizers(place):
            yield Found(place, dict(node), sure, is_whole=not place)


def _is_written_in(root: Mapping[str, Any], dialect: str) -> bool:
    """Whether the top of the file is itself the optimizer, which may hold another inside it."""
    if dialect.startswith("tensorforce"):
        return "type" in root or "optimizer" in root
    return "name" in root and dialect in registry.candidates({"name": root["name"]})
