"""How specs select parameters."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from optiframe.base.fields import Options, invalid, read
from optiframe.errors import suggestion
from optiframe.params import wrappers
from optiframe.params.info import ROLES, ParamInfo

_RANK = re.compile(r"rank:([<>]?)([0-9]{1,2})")


class Selecting(Options, frozen=True):
    """Settings with patterns. One that matches no parameter is an error, unless `optional`."""

    def to_data(self) -> dict[str, Any]:
        """The settings without `optional`, which changes no number. `Spec.to_dict` adds it."""
        return {key: value for key, value in super().to_data().items() if key != "optional"}


def read_selectors(data: Any, path: str) -> tuple[str, ...]:
    selectors: tuple[str, ...] = read(
        [data] if isinstance(data, str) else data, tuple[str, ...], path
    )
    for selector in selectors:
        if selector.startswith("re:"):
            try:
                re.compile(selector[3:])
            except re.error as error:
                raise invalid(path, selector, f"a regular expression ({error})") from None
            except OverflowError:
                allowed = "a regular expression whose repeat counts are below 2**32 - 1"
                raise invalid(path, selector, f"{allowed} ({2**32 - 1})") from None
            except RecursionError:
                raise invalid(path, selector, "a less deeply nested regular expression") from None
        elif selector.startswith("rank:") and not _RANK.fullmatch(selector):
            raise invalid(path, selector, "a number of axes, as in rank:2, rank:<2 or rank:>2")
        elif "," in selector or not selector.strip():
            raise invalid(path, selector, "one role or name pattern", " List several in [ ].")
    return selectors


def is_pattern(selector: str) -> bool:
    """Whether a selector goes by names. Any model may lack a role or a rank."""
    return selector not in ROLES and not _RANK.fullmatch(selector)


def selects(selector: str, info: ParamInfo) -> bool:
    """Match a role, a rank, a `re:` regular expression, or a glob on whole parts of the name."""
    if selector in ROLES:
        return info.role == selector
    if found := _RANK.fullmatch(selector):
        rank, limit = len(info.one_slice().shape), int(found[2])
        return {"": rank == limit, "<": rank < limit, ">": rank > limit}[found[1]]
    return matches(selector, name_for(selector, info))


def name_for(pattern: str, info: ParamInfo) -> str:
    """The name to match a pattern with: without wrappers, unless the pattern mentions one."""
    return info.wrapped_name if info.wrapped_name and wrappers.is_spelled_in(pattern) else info.name


def matches(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return re.search(pattern[3:], name) is not None
    name, pattern = name.replace("/", "."), pattern.replace("/", ".")
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def nearest(pattern: str, names: Iterable[str]) -> str:
    """A sentence with the role or the part of a name that is nearest to a misspelt word, or ""."""
    known = {part.lower(): part for name in names for part in re.split("[./]", name)}
    if pattern.startswith("re:"):
        typed = re.findall(r"\w+", re.sub(r"\\.", " ", pattern[3:]))
    else:
        typed = re.split("[./]", pattern)
        known = {role: role for role in ROLES} | known
    for word in typed:
        is_found = any(fnmatch.fnmatchcase(part, word) for part in known.values())
        if not is_found and (sentence := suggestion(word, known)):
            return next(
                sentence.replace(repr(x), repr(known[x])) for x in known if repr(x) in sentence
            )
    return ""
