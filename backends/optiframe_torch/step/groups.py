"""Reads the hyperparameters that hosts and schedulers write into `param_groups`."""

import copy
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from optiframe.base.fields import NonNegative, plain, read, read_options
from optiframe.chain import Plan, progress
from optiframe.chain.plan import HostGroup
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import ParamInfo
from optiframe.schedules import nominal
from optiframe.schedules.composite import Product
from optiframe.spec import Spec
from optiframe.spec.spec import CHOICES
from optiframe.stages import STAGES
from optiframe.stages.decay import read_weight_decay

Group = dict[str, Any]
_PARAMS, _RATE = operator.itemgetter("params"), operator.itemgetter("lr")

# Groups may carry any key of the host's own, so only torch's usual options are checked.
_RULE_KEYS = ("momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "rho", "centered")


def defaults(spec: Spec) -> Group:
    decay = nominal(spec.weight_decay.value) if spec.weight_decay else 0.0
    return {"lr": nominal(spec.lr), **msgspec.structs.asdict(spec.rule), "weight_decay": decay}


def read_group(spec: Spec, group: Mapping[str, Any], path: str) -> HostGroup:
    for key in (key for stage in STAGES for key in (stage.key, *stage.shorthands)):
        if group.get(key) and key not in ("weight_decay", *spec.rule.__struct_fields__):
            raise SpecError(f"{path}.{key}: cannot be set for one param group; put it in the spec.")
    if "count" not in spec.rule.__struct_fields__ and group.get("count") in CHOICES["count"]:
        raise SpecError(f"{path}.count: cannot be set for one param group; put it in the spec.")
    for key in _RULE_KEYS:
        if key in group and key not in spec.rule.__struct_fields__:
            raise SpecError(f"{path}.{key}: {spec.name} has no such option.")
    progress.checked_rate(group["lr"])
    options = plain({key: group[key] for key in spec.rule.__struct_fields__})
    rule = read_options(type(spec.rule), options, path, spec.name)
    where = f"{path}.weight_decay"
    value, decay = read(plain(group["weight_decay"]), NonNegative, where), spec.weight_decay
    size = len(group["params"])
    if decay is None:
        return HostGroup(size, rule, read_weight_decay(value, rule, where))
    if isinstance(decay.value, float):
        return HostGroup(size, rule, msgspec.structs.replace(decay, value=value))
    # Like the rate: the written value replaces the peak, and the schedule keeps its shape.
    if (peak := nominal(decay.value)) not in (0, value):
        scaled = Product(of=(decay.value, value / peak), unit=decay.value.unit)
        decay = msgspec.structs.replace(decay, value=scaled)
    return HostGroup(size, rule, decay)


def warn_if_decay_is_replaced(spec: Spec, groups: Sequence[Group]) -> None:
    """transformers' Trainer, for one, puts its own decay into every group, and 0 by default."""
    ours, theirs = defaults(spec)["weight_decay"], [group["weight_decay"] for group in groups]
    left_to_groups = ours == spec.rule.default_decay and any(theirs)
    if ours and ours not in theirs and not left_to_groups:
        warnings.warn(
            f"every param group sets its own weight_decay ({theirs}), which replaces the spec's "
            f"{ours:g}. Pass the model instead of groups, or give them the spec's value.",
            OptiframeWarning,
            stacklevel=4,
        )


class GroupReader:
    """Gives the plan and rates for the groups as they are now, cheaply if nothing changed."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._infos: Sequence[ParamInfo] = ()
        self._settings_of = operator.itemgetter("weight_decay", *spec.rule.__struct_fields__)
        self._settings: list[Any] | None = None
        self._rates: list[float] | None = None
        self._watch = progress.RateWatch(spec)

    def plan(self, groups: Sequence[Group], infos: Sequence[ParamInfo]) -> Plan:
        settings = [*map(self._settings_of, groups), *map(len, map(_PARAMS, groups))]
        if settings != self._settings or infos is not self._infos:
            hosts = [read_group(self._spec, g, f"param_groups[{i}]") for i, g in enumerate(groups)]
            self._plan, self._infos = Plan(self._spec, infos, hosts), infos
            self._settings = copy.deepcopy(settings)
        return self._plan

    def rates(self, groups: Sequence[Group]) -> list[float]:
        rates = [*map(float, map(_RATE, groups))]
        if rates != self._rates:
            for rate in rates:
                progress.checked_rate(rate)
            if self._rates is not None and rates[: len(self._rates)] != self._rates:
                self._watch.changed()
            self._rates = rates
        return rates
