"""What to tell a person about a spec once its parameters are known."""

import re
import warnings
from collections.abc import Container, Sequence

from optiframe.chain import guesses
from optiframe.chain.treatment import treatment
from optiframe.errors import OptiframeWarning, SpecError, listed, suggestion
from optiframe.params import ROLES, ParamInfo, selects, stating
from optiframe.params.info import BY_RANK
from optiframe.params.words import parts
from optiframe.spec import Spec
from optiframe.stages.units import UnitStage

_LISTS_POSITIONS = re.compile(r"re:\^\([\d|]+\)\$")
"""How a mask, or a list of variables, picks among parameters that have no names."""


def check(
    spec: Spec,
    described: Sequence[ParamInfo],
    infos: Sequence[ParamInfo],
    undecayed: Container[str],
) -> None:
    """`infos` are `described` with what the spec says of them. For `undecayed`, see `advice`."""
    decays = [spec.weight_decay, *(group.weight_decay for group in spec.groups)]
    exclusions = [decay.exclude for decay in decays if decay]
    lists = exclusions + [group.match for group in spec.groups]
    by_unit = [stage for stage in spec.stages() if isinstance(stage, UnitStage)]
    lists += [stage.exclude for stage in by_unit]
    lists += [layers.before] if (layers := spec.layer_decay) and layers.before else []
    for selector in dict.fromkeys(selector for items in lists for selector in items):
        _check_pattern(selector, infos)
    for position, statement in enumerate(spec.parameters):
        if not any(map(statement.selects, described)):
            shown = listed(f"{info.name} {info.shape}" for info in described)
            _warn(f"parameters[{position}] matches no parameter ({shown}).")
    if spec.layer_decay:
        spec.layer_decay.check_selectors(infos)
    needs_layers = any("embedding" in x or ("norm" in x and "bias" not in x) for x in lists)
    advice = guesses.advice(spec, infos, infos, undecayed)
    if needs_layers and all(BY_RANK in info.doubts for info in infos) and not spec.parameters:
        _warn(
            "the spec selects norm or embedding parameters, but without their layers every vector "
            "counts as a bias and every matrix as a kernel. Pass the model"
            + (f", since {advice}" if advice else ", or give the roles in the spec's parameters.")
        )
    elif advice:
        _warn(advice)
    if any("bias" in items and "norm" not in items for items in exclusions):
        _warn_of_decayed_offsets(spec, described, infos)
    for stage in by_unit:
        _warn_of_bare_units(stage, infos)


def check_added(
    spec: Spec, infos: Sequence[ParamInfo], start: int, undecayed: Container[str]
) -> None:
    """For those from `start` on, which have joined later."""
    if advice := guesses.advice(spec, infos[start:], infos, undecayed):
        _warn(advice)


def _check_pattern(selector: str, infos: Sequence[ParamInfo]) -> None:
    """Refuse one that cannot work here, and warn of one that selects nothing."""
    if selector in ROLES:
        return
    if not (any(info.named for info in infos) or _LISTS_POSITIONS.fullmatch(selector)):
        raise SpecError(
            f"the pattern {selector!r} needs parameter names, but these parameters have "
            "none. Pass the model, or named parameters." + suggestion(selector, ROLES)
        )
    if not any(selects(selector, info) for info in infos):
        names = ", ".join(info.name for info in infos[:6])
        problem = f"the pattern {selector!r} matches no parameter ({names}, ...)."
        _warn(problem + suggestion(selector, ROLES))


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
    names = [one.name for own, one in pairs if own and own.layout_key(one)]
    if names and stage.bare_outputs is None:
        _warn(
            f"{stage.key}: no layer tells which axis of {listed(names)} holds the outputs, so it "
            "is taken to be the first, as in torch. Pass the model, or write bare_outputs: first "
            "or last."
        )


def _warn(message: str) -> None:
    warnings.warn(message, OptiframeWarning, stacklevel=3)
