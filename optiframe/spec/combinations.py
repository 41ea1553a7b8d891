"""The parts of a spec that cannot go together."""

from collections.abc import Iterator
from typing import Any

from optiframe.errors import SpecError
from optiframe.rules import Rule
from optiframe.rules.base import EstimatingRule
from optiframe.rules.rprop import Rprop
from optiframe.schedules import Schedule
from optiframe.solvers import LossRule, Solver
from optiframe.stages import STAGES
from optiframe.stages.base import defines

_AROUND_ANY_MOVE = ("maximize", "clip_update", "lookahead", "moving_average")
"""The stages that also work with a rule that finds its move from the loss."""


def check(spec: Any) -> None:
    """Raise `SpecError` for the first conflict in a `Spec` whose fields are valid one by one."""
    rules = [spec.rule, *(group.rule for group in spec.groups if group.rule)]
    of_rules = (problem for rule in rules for problem in _of_rule(spec, rule))
    problems = [*_of_groups(spec), *_of_order(spec), *of_rules, *_of_solvers(spec, rules)]
    if problems := [*problems, *_of_precision(spec, rules)]:
        raise SpecError(f"{problems[0]}.")


def _of_order(spec: Any) -> Iterator[str]:
    last = None
    for stage in spec.stages():
        if last and defines(stage, "change") and not isinstance(stage, Solver):
            yield (
                f"{stage.key}: is registered after {last}, which acts on the finished step, when "
                f'no change is left to adjust. Register it with before="{last}"'
            )
        if last is None and defines(stage, "after_rule"):
            last = stage.key


def _of_groups(spec: Any) -> Iterator[str]:
    on = {stage.key for stage in spec.stages()}
    for position, group in enumerate(spec.groups):
        path = f"groups[{position}]"
        for stage, value in group.overrides().items():
            if value is True and stage in STAGES and stage not in on:
                yield (
                    f"{path}.{stage}: a group can only opt out of it, or back in; turn it on "
                    "in the spec"
                )
        if isinstance(group.rule, (LossRule, EstimatingRule)):
            yield (
                f"{path}.rule: {group.rule.name} works on the model as a whole, so it must be "
                "the spec's rule"
            )
        if isinstance(group.rule or spec.rule, Rprop) and isinstance(group.lr, Schedule):
            yield f"{path}.lr: cannot be scheduled, since it only gives rprop's first step"
        for key in ("rule", "lr", "lr_scale", "weight_decay"):
            if isinstance(spec.rule, LossRule) and getattr(group, key) is not None:
                yield (
                    f"{path}.{key}: {spec.name} moves all parameters as one, so a group can "
                    "only freeze some"
                )


def _of_rule(spec: Any, rule: Rule) -> Iterator[str]:
    on = {key for key, value in vars(spec).items() if value is not None and key not in STAGES}
    on |= {stage.key for stage in spec.stages()}
    for stage in rule.requires:
        if stage not in on:
            yield f"{stage}: is off, but it is part of {rule.name}"
    refused = {key: why for key, why in rule.refuses.items() if key in on}
    for stage in spec.stages():
        if defines(stage, "change") and rule.keeps_average:
            refused[stage.key] = "the rule's own average would not follow the parameters"
        is_around = isinstance(stage, Solver) or stage.key in _AROUND_ANY_MOVE
        if isinstance(rule, LossRule) and not is_around:
            refused[stage.key] = "the rule takes its gradients from the loss itself"
        if stage.restart_period() and isinstance(rule, (LossRule, EstimatingRule)):
            refused[f"{stage.key}.reset_state"] = "the rule's state is that of the whole model"
    if isinstance(rule, LossRule) and spec.layer_decay:
        refused["layer_decay"] = "the rule moves all parameters as one"
    for key, reason in refused.items():
        yield f"{key}: cannot be combined with {rule.name}: {reason}"
    if rule is spec.rule and isinstance(rule, Rprop) and isinstance(spec.lr, Schedule):
        yield "lr: cannot be scheduled, since it only gives rprop's first step"


def _of_precision(spec: Any, rules: list[Rule]) -> Iterator[str]:
    """Refuse compact state where it would save nothing, since every slot must stay exact."""
    asking = {"precision": (spec.precision, rules)} | {
        f"groups[{position}].precision": (group.precision, [group.rule] if group.rule else rules)
        for position, group in enumerate(spec.groups)
    }
    for path, (precision, chosen) in asking.items():
        if precision is None or precision.state == "float32":
            continue
        try:
            slots = {rule.name: _kinds(rule) for rule in chosen}
            kinds = {x.kind for stage in spec.stages() for x in stage.slots((2, 2)).values()}
        except Exception:  # A user's code may raise anything for a shape that its model lacks.
            continue
        of_rules = {kind for each in slots.values() for kind in each.values()}
        if of_rules == {"exact"} and kinds.isdisjoint(("signed", "positive")):
            name = next(name for name in slots if slots[name])
            yield (
                f"{path}.state: {name} cannot have compact state, since all its slots "
                f"({', '.join(slots[name])}) must stay exact. Leave the state in float32"
            )


def _kinds(rule: Rule) -> dict[str, str | None]:
    slots = rule.slots((2, 2)).items()
    return {name: "exact" if rule.has_sums or x.is_exact else x.kind for name, x in slots}


def _of_solvers(spec: Any, rules: list[Rule]) -> Iterator[str]:
    if spec.line_search and spec.accumulate > 1:
        yield (
            "line_search: cannot be combined with accumulate, since it would judge the step "
            "by the last batch alone"
        )
    has_average = spec.moving_average or any(rule.keeps_average for rule in rules)
    if spec.multi_step and spec.multi_step.max_norm is not None and has_average:
        yield "multi_step.max_norm: an average would follow the weights from before it"
    if spec.tries_steps and spec.on_nonfinite == "ignore":
        yield "on_nonfinite: a solver that tries steps must skip or raise when a loss is not finite"
