"""The errors and warnings that a spec can get only once its parameters are known."""

import contextlib
import json
import re
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from optiframe.errors import OptiframeWarning, SpecError, listed, suggestion
from optiframe.params import ROLES, ParamInfo, selects, stating
from optiframe.params.infer import bare
from optiframe.params.infer.words import parts
from optiframe.params.info import BY_RANK, OUTPUTS, STACKED
from optiframe.params.selectors import matches, nearest
from optiframe.plan.treatment import changed_by_pins, guessing_outputs, treatment
from optiframe.spec import Spec, optional
from optiframe.spec.parameters import Statement
from optiframe.stages.decay import WeightDecay
from optiframe.stages.units import UnitStage

_LISTS_POSITIONS = re.compile(r"re:\^\([\d|]+\)\$")
"""The pattern by which a mask or a list of variables selects parameters that have no names."""
_MAY_BE_IDLE = " If it may match nothing, write optional: true in {}."


def check(
    spec: Spec,
    described: Sequence[ParamInfo],
    infos: Sequence[ParamInfo],
    undecayed: Container[str],
) -> None:
    """Check the selectors and guesses. `infos` are `described` with the spec's statements applied,
    and `undecayed` names the parameters whose host has turned their decay off."""
    entries = list(optional.entries(vars(spec)))
    for path, entry in entries:
        if isinstance(entry, Statement):
            _check_statement(path, entry, described)
            continue
        for pattern in optional.patterns_of(entry):
            _check_pattern(spec, path, pattern, entry.optional, infos)
    if spec.layer_decay:
        spec.layer_decay.check_selectors(infos)
    if advice := _advice(spec, infos, infos, undecayed):
        for path, entry in entries:
            if not (entry.optional or isinstance(entry, Statement)):
                _check_roles(spec, path, optional.selectors_of(entry), infos, undecayed, advice)
        _warn(advice)
    exclusions = [entry.exclude for _, entry in entries if isinstance(entry, WeightDecay)]
    if any("bias" in items and "norm" not in items for items in exclusions):
        _warn_of_decayed_offsets(spec, described, infos)
    for stage in spec.stages():
        if isinstance(stage, UnitStage):
            _warn_of_bare_units(stage, infos)


def check_added(
    spec: Spec, infos: Sequence[ParamInfo], start: int, undecayed: Container[str]
) -> None:
    """Warn of guesses about the parameters from `start` on, which joined the run later."""
    if advice := _advice(spec, infos[start:], infos, undecayed):
        _warn(advice)


def warn_of_pins(spec: Spec, infos: Sequence[ParamInfo]) -> None:
    if names := changed_by_pins(spec, infos):
        _warn(
            f"this state was saved when {listed(names)} had other roles or layouts than today, "
            "and the run goes on under those. A new optimizer would follow "
            "optiframe.explain(spec, model)."
        )


def for_stand_ins(spec: Spec, names: Sequence[str]) -> Spec:
    """Make every pattern optional for `check_parity`'s built-in network, and warn of idle ones."""
    required = (entry for _, entry in optional.entries(vars(spec)) if not entry.optional)
    patterns = dict.fromkeys(x for entry in required for x in optional.patterns_of(entry))
    if idle := [x for x in patterns if not any(matches(x, n) for n in names)]:
        _warn(
            f"{listed(map(repr, idle))} matches no parameter of the built-in network, so that part "
            "of the spec is not checked. To check it, pass your own as networks."
        )
    return optional.everywhere(spec)


def _check_pattern(
    spec: Spec, path: str, pattern: str, is_optional: bool, infos: Sequence[ParamInfo]
) -> None:
    if not (any(info.named for info in infos) or _LISTS_POSITIONS.fullmatch(pattern)):
        raise SpecError(
            f"the pattern {pattern!r} needs parameter names, but these parameters have "
            "none. Pass the model, or named parameters." + suggestion(pattern, ROLES)
        )
    if any(selects(pattern, info) for info in infos):
        return
    names = [info.name for info in infos]
    if not is_optional:
        raise SpecError(
            f"{path}: the pattern {pattern!r} matches no parameter ({listed(names)})."
            + nearest(pattern, names)
            + _MAY_BE_IDLE.format(path)
        )
    if hasattr(spec, "warns_of_idle_patterns"):
        _warn(
            f"{path}: the pattern {pattern!r} matches no parameter, which a spec that an earlier "
            f"release saved may do.{nearest(pattern, names)} If that is meant, save the spec again."
        )


def _check_statement(path: str, statement: Statement, described: Sequence[ParamInfo]) -> None:
    """Require that each pattern of the statement selects a parameter of the stated shape."""
    patterns = optional.patterns_of(statement)
    if statement.optional or (statement.match and not patterns):
        return
    for pattern in patterns or [""]:
        alone = replace(statement, match=(pattern,)) if pattern else statement
        if not any(map(alone.selects, described)):
            shown = listed(f"{info.name} {info.shape}" for info in described)
            by = f" by {pattern!r}" if pattern else ""
            raise SpecError(
                f"{path} matches no parameter{by} ({shown})."
                + nearest(pattern, (info.name for info in described))
                + _MAY_BE_IDLE.format(path)
            )


def _check_roles(
    spec: Spec,
    path: str,
    selectors: Sequence[str],
    infos: Sequence[ParamInfo],
    undecayed: Container[str],
    advice: str,
) -> None:
    """Refuse a role that finds nothing only because no layer is there to tell it."""
    for role, by_rank in (("norm", "bias"), ("embedding", "kernel")):
        if role not in selectors or by_rank in selectors:
            continue
        if any(role in (info.role, bare.named_role(info)) for info in infos):
            continue
        unknown = (info for info in infos if BY_RANK in info.doubts)
        if any(role in that_matter(spec, x, x.name not in undecayed) for x in unknown):
            raise SpecError(
                f"{path} selects {role} parameters, but without their layers every vector counts "
                f"as a bias and every matrix as a kernel. Pass the model, since {advice}"
            )


def _warn_of_decayed_offsets(
    spec: Spec, described: Sequence[ParamInfo], infos: Sequence[ParamInfo]
) -> None:
    def is_decayed(info: ParamInfo) -> bool:
        found = treatment(spec, info)
        return bool(found and found.decay)

    names = [
        info.name
        for given, info in zip(described, infos, strict=True)
        if info.role == "norm"
        and parts(info.name)[-1] in ("bias", "beta", "offset")
        and not any(x.role and x.selects(given) for x in spec.parameters)
        and is_decayed(info)
        and not is_decayed(stating.with_role(info, "bias"))
    ]
    if names:
        _warn(
            f"weight_decay.exclude has bias, but a norm layer's bias has the role norm, so "
            f"{listed(names)} get decayed. Exclude norm too, or give them the role bias in the "
            'spec\'s parameters. To decay them, write "parameters": [{"match": "norm", "role": '
            '"norm"}].'
        )


def _warn_of_bare_units(stage: UnitStage, infos: Sequence[ParamInfo]) -> None:
    pairs = ((stage.for_param(one := info.one_slice()), one) for info in infos if info.bare)
    names = [one.name for own, one in pairs if own and own.canonical and one.shape]
    if names and stage.bare_outputs is None:
        _warn(
            f"{stage.key}: no layer tells which axis of {listed(names)} holds the outputs, so it "
            "is taken to be the first, as in torch. Pass the model, or write bare_outputs: first "
            "or last."
        )


def _warn(message: str) -> None:
    warnings.warn(message, OptiframeWarning, stacklevel=3)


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
    # A `UnitStage` has a warning of its own.
    is_oriented = any(not isinstance(x, UnitStage) for x in guessing_outputs(spec, info))
    of_bare = [OUTPUTS] if is_oriented else []
    if not (pairs := [(x, other) for x in info.doubts for other in _alternatives(info, x)]):
        return of_bare

    def effect(reading: ParamInfo) -> Any:
        found = treatment(spec, reading)
        return found if may_decay or not found else found._replace(decay=None)

    chosen = effect(info)
    found = [doubt for doubt, other in pairs if effect(other) != chosen]
    return list(dict.fromkeys(found + of_bare))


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


def _advice(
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
