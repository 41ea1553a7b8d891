"""Finds the guesses about a parameter's role or layout that change an optimizer's numbers."""

import contextlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from optiframe.errors import listed
from optiframe.params import ROLES, ParamInfo, selects, stating
from optiframe.params.infer import bare
from optiframe.params.info import OUTPUTS, STACKED
from optiframe.plan.treatment import treatment
from optiframe.spec import Spec

ADVICE = " optiframe.explain(spec, model) shows what each parameter gets."
_LONG_LIST = 12


def _alternatives(info: ParamInfo, doubt: str) -> Iterator[ParamInfo]:
    rank, inner = len(info.shape), sorted(info.axes[info.stacked :])
    with contextlib.suppress(ValueError):  # The shape may rule out a reading.
        if doubt in ROLES:
            yield stating.with_role(info, doubt)
        elif doubt == STACKED:
            for depth in (info.stacked - 1, info.stacked + 1):
                if 0 <= depth < rank:
                    yield stating.with_stack(info, range(depth))
        elif doubt == OUTPUTS and info.role == "kernel":
            for outputs in (inner[:1], inner[-1:], inner[1:]):
                yield stating.with_outputs(info, outputs, ())


def that_matter(spec: Spec, info: ParamInfo, may_decay: bool = True) -> list[str]:
    """The doubts about a parameter whose other readings would give other numbers."""
    if not (pairs := [(x, other) for x in info.doubts for other in _alternatives(info, x)]):
        return []

    def effect(reading: ParamInfo) -> Any:
        found = treatment(spec, reading)
        return found if may_decay or not found else found._replace(decay=None)

    chosen = effect(info)
    return list(dict.fromkeys(doubt for doubt, other in pairs if effect(other) != chosen))


def _statement(info: ParamInfo, doubts: Sequence[str]) -> dict[str, Any]:
    """The entry of the spec's `parameters` that would confirm the guess."""
    said: dict[str, Any] = {}
    if set(doubts) & set(ROLES):
        said["role"] = bare.named_role(info) or info.role
    if STACKED in doubts:
        axes = list(info.axes[: info.stacked])
        said[STACKED] = info.stacked if axes == [*range(info.stacked)] else axes
    if OUTPUTS in doubts:
        said[OUTPUTS] = stating.outputs_of(info)
        if window := [axis for group in info.layout[info.stacked + 2 :] for axis in group]:
            said["window"] = window
    return said


def _patterns(chosen: Sequence[ParamInfo], every: Sequence[ParamInfo]) -> list[str]:
    """Patterns that select just `chosen`. A `*` stands for block numbers where that is exact."""
    alike: dict[str, list[str]] = {}
    for info in chosen:
        pattern = re.sub(r"\d+(?=[./])", "*", info.name)
        alike.setdefault(pattern, []).append(info.name)
    patterns = []
    for pattern, names in alike.items():
        is_exact = len(names) > 1 and sum(selects(pattern, x) for x in every) == len(names)
        patterns += [pattern] if is_exact else [_only(name, every) for name in names]
    return patterns


def _only(name: str, every: Sequence[ParamInfo]) -> str:
    is_plain = name not in ROLES and re.fullmatch(r"[\w./~-]+", name)
    is_alone = is_plain and sum(selects(name, info) for info in every) == 1
    return name if is_alone else f"re:^{re.escape(name)}$"


def advice(
    spec: Spec, infos: Sequence[ParamInfo], every: Sequence[ParamInfo], undecayed: Container[str]
) -> str:
    """The warning about the guesses that matter among `infos`, or "" if none does.

    `infos` are some or all of `every`. `undecayed` names those whose host has turned decay off.
    """
    alike: dict[str, list[ParamInfo]] = {}
    others: dict[str, None] = {}
    for info in infos:
        if doubts := that_matter(spec, info, info.name not in undecayed):
            alike.setdefault(json.dumps(_statement(info, doubts))[1:-1], []).append(info)
            rest = [info.role if x == bare.named_role(info) else x for x in doubts if x in ROLES]
            others |= dict.fromkeys(rest)
    if not alike:
        return ""
    entries = []
    for said, chosen in alike.items():
        patterns, role = _patterns(chosen, every), chosen[0].role
        is_whole_role = not spec.parameters and chosen == [x for x in every if x.role == role]
        match = role if is_whole_role and len(patterns) > _LONG_LIST else patterns
        entries.append(f'{{"match": {json.dumps(match)}, {said}}}')
    names = listed(info.name for chosen in alike.values() for info in chosen)
    roles = f" (the role may be {' or '.join(others)})" if others else ""
    return (
        f"the role or layout of {names} is a guess, and this spec's numbers depend on it{roles}. "
        f'Confirm or correct it in the spec: "parameters": [{", ".join(entries)}].{ADVICE}'
    )
