"""Warnings and errors for a number that both the spec and a host's groups set."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.errors import OptiframeWarning, SpecError
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state.written import Settings
from optiframe_torch.state.param_groups.options import Group


def warn_if_decay_is_replaced(spec: Spec, ours: Any, groups: Sequence[Group]) -> None:
    """transformers' Trainer, for one, puts its own decay into every group, and 0 by default."""
    theirs = [group["weight_decay"] for group in groups]
    left_to_groups = ours == spec.rule.default_decay and any(theirs)
    if ours and ours not in theirs and not left_to_groups:
        warnings.warn(
            f"every param group sets its own weight_decay ({theirs}), which replaces the spec's "
            f"{ours:g}. Pass the model instead of groups, or give them the spec's value.",
            OptiframeWarning,
            stacklevel=4,
        )


def warn_if_rate_is_replaced(plan: Plan, source: Any, rates: Sequence[Any], is_given: bool) -> None:
    """`rates` are the groups' own, and `is_given` says that the constructor got one.

    A spec that leaves its rate to the host has the rule's default, which nobody chose.
    """
    ours, theirs = plan.nominal_lr, [x for x in rates if np.any(x != plan.nominal_lr)]
    is_scaled = bool(is_given and plan.group_rates and ours)
    if not (theirs and len(theirs) == len(rates) and (is_scaled or states_rate(plan.spec, source))):
        return
    given = ", ".join(f"{rate:g}" for rate in dict.fromkeys(np.hstack(theirs).tolist()))
    message = f"the host's lr={given} replaces the spec's {ours:g}"
    if is_scaled:
        keys = ", ".join(x.key for x in plan.group_rates)
        message += f", and so multiplies {keys} by {np.max(theirs[0]) / ours:g}"
    remedy = "give the spec's groups an lr_scale" if is_scaled else "leave it out of the spec"
    warnings.warn(f"{message}. Give both the same lr, or {remedy}.", OptiframeWarning, stacklevel=3)


def states_rate(spec: Spec, source: Any = None) -> bool:
    """Whether the user chose a rate. A dict with `format` is `to_dict`'s, which always has one."""
    is_typed = isinstance(source, Mapping) and "format" not in source
    if is_typed and any(isinstance(source.get(x), (int, float)) for x in ("lr", "learning_rate")):
        return True
    return bool(spec.lr != spec.rule.default_lr)


def overruled(plan: Plan) -> dict[tuple[int, str], str]:
    """By param group and key, the spec's block that sets it for all of the group's parameters."""
    if not plan.spec.groups:
        return {}
    found: dict[tuple[int, str], list[str]] = {}
    for cohort in plan.cohorts:
        prefixes = dict.fromkeys(plan.blocks[""].keys, cohort.sources.rule.prefix)
        decays = (x.prefix for x in cohort.sources.stages if x.options is cohort.decay)
        prefixes["weight_decay"] = next(decays, "")
        for key, prefix in prefixes.items():
            found.setdefault((cohort.host_group, key), []).append(prefix)
    return {
        place: prefixes[0]
        for place, prefixes in found.items()
        if all(prefix.startswith("groups") for prefix in prefixes)
    }


class OverruledWatch:
    """Refuses a value that a host has given a group's key, and which no parameter would get."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, str], str] = {}
        """The result of `overruled` for the current plan."""
        self.ours: Sequence[Settings] = ()
        """The settings that we wrote ourselves. They are not refused, as we write to all groups."""
        self.is_loading = False
        """Whether the next values come from a checkpoint, and so count as ours."""

    def look(self, plan: Plan, every: Sequence[Settings]) -> None:
        if self.is_loading:
            self.ours, self.is_loading = every, False
        for (number, key), block in self.places.items():
            if (value := every[number].get(key)) is None:
                continue
            theirs = plan.nominals.get(block if key == "weight_decay" else f"{block}.{key}")
            # A group that was added since then has taken its defaults from the others.
            ours = [each.get(key) for each in self.ours[number : number + 1] or self.ours]
            if all(np.any(value != other) for other in (theirs, plan.nominals.get(key), *ours)):
                raise SpecError(
                    f"param_groups[{number}].{key} would have no effect, since the spec's {block} "
                    "holds for all of its parameters. Leave the key as it was, and change that "
                    "through optimizer.hyperparams."
                )
