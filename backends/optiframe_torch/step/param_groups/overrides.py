"""Warnings for where the spec and a host's groups both set a number, and one of them loses."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from optiframe.chain import Plan
from optiframe.chain.written import Settings
from optiframe.errors import OptiframeWarning
from optiframe.spec import Spec
from optiframe_torch.step.param_groups.options import Group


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


def warn_if_group_rates_are_scaled(plan: Plan, rate: float) -> None:
    """A spec that leaves its rate to the host has the rule's default, which nobody chose."""
    if plan.group_rates and plan.nominal_lr and rate != plan.nominal_lr:
        warnings.warn(
            f"lr={rate:g} replaces the spec's {plan.nominal_lr:g}, and so multiplies "
            f"{', '.join(x.key for x in plan.group_rates)} by {rate / plan.nominal_lr:g}. "
            "Give the spec the same lr, or give its groups an lr_scale.",
            OptiframeWarning,
            stacklevel=3,
        )


def overruled(plan: Plan) -> dict[tuple[int, str], str]:
    """By param group and key, the spec's block that sets it for all of the group's parameters."""
    found: dict[tuple[int, str], list[str]] = {}
    for cohort in plan.cohorts if plan.spec.groups else ():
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
    """Says once for each key that a host has given it a value which no parameter gets."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, str], str] = {}
        """Those that are `overruled`."""
        self.ours: dict[int, Settings] = {}
        """What we wrote into each group ourselves, since we write to all."""
        self._told: set[str] = set()

    def look(self, plan: Plan, every: Sequence[Settings]) -> None:
        for (number, key), block in self.places.items():
            if key in self._told or (value := every[number].get(key)) is None:
                continue
            theirs = plan.nominals.get(block if key == "weight_decay" else f"{block}.{key}")
            if np.any(value != theirs) and np.any(value != self.ours.get(number, {}).get(key)):
                self._told.add(key)
                warnings.warn(
                    f"param_groups[{number}].{key} has no effect, since the spec's {block} holds "
                    "for all of its parameters. Change that through optimizer.hyperparams.",
                    OptiframeWarning,
                    stacklevel=2,
                )
