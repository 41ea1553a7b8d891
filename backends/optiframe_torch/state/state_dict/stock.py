"""Translates a stock optimizer's state dict into our format."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from optiframe.base import versions
from optiframe.base.fields import plain
from optiframe.checkpoint import adoption
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.plan.plan import OPTIONAL_SLOTS, STARTED, STEP, TALLIES, Plan
from optiframe.rules import is_original
from optiframe.spec import Spec
from optiframe.state import progress, resuming
from optiframe.upgrade import roles
from optiframe_torch.counts.run_counters import RUN
from optiframe_torch.slots import as_tensor, fitted_slots, work_dtype
from optiframe_torch.state import stock_state
from optiframe_torch.state.param_groups import options, overrides
from optiframe_torch.state.param_groups.options import Group
from optiframe_torch.state.state_dict.notes import STAMP, Notes, live_keys
from optiframe_torch.state.storage import TorchStorage

Entry = Mapping[str, Any]
_ADOPT = (
    "load it into the stock optimizer, and call optiframe.checkpoint.adopt(stock, optimizer, model"
)
OTHER_GROUPS = f"Build this optimizer from the same groups, or {_ADOPT})."
AFRESH = "Use the stock optimizer's spec, or load only the weights and let this one start afresh."
_OF_EXECUTION = ("foreach", "fused", "capturable", "differentiable")


def is_stock(group: Group, entries: Sequence[Entry]) -> bool:
    """Whether a stock optimizer saved the state dict, perhaps after loading one of ours."""
    if STAMP not in group:
        return not any(RUN in entry for entry in entries)
    if not _stamped_rule(group):
        return False
    is_counted = RUN in group or any(RUN in x or torch.is_tensor(x.get(STEP)) for x in entries)
    has_got_foreach = "foreach" in group and not Notes.of(group).has_foreach
    return has_got_foreach or (any(entries) and not is_counted)


def _stamped_rule(group: Group) -> str:
    """The rule in the group's stamp, or "" unless we saved it under roles that need no pins."""
    version, _, rule = str(group.get(STAMP)).partition("/")
    is_known = version.isdecimal() and int(version) <= versions.STATE_FORMAT
    return rule if is_known and not roles.need_pins(int(version), Notes.of(group).is_pinned) else ""


def _is_stated(spec: Spec, key: str, live: Group) -> bool:
    """Whether the user chose the live value, and it does not affect the meaning of the slots."""
    rule, value = spec.rule, plain(live[key])
    if key in ("weight_decay", "decoupled_weight_decay"):
        return bool(plain(live["weight_decay"]) != rule.default_decay)
    if key not in rule.__struct_fields__ or isinstance(value, (bool, str)):
        return False
    defaults = {field.name: field.default for field in msgspec.structs.fields(rule)}
    return bool(value != plain(defaults[key]))


class StockStateDict:
    def __init__(self, group: Group, entries: Sequence[Entry], storage: TorchStorage) -> None:
        self._storage = storage
        self._replaced: dict[str, str] = {}
        self._kept: dict[str, str] = {}
        self._scheduled: dict[str, list[tuple[float, float]]] = {}
        """For a rate or decay that the spec schedules, each group's saved and live value."""
        self._assumes_mode = False
        # Our own keys in a group that we once saved would mislead `kind_of`.
        kinds = (x for x, rules in stock_state.RULES_OF.items() if _stamped_rule(group) in rules)
        self._kind = next(kinds, "") or stock_state.kind_of(group, entries, storage.plan.spec.rule)
        if not self._kind:
            raise CheckpointError(
                "this state dict was saved neither by optiframe nor by torch.optim's "
                f"{', '.join(stock_state.RULES_OF)}. Load only the weights, and let this "
                "optimizer start afresh."
            )
        rules, name = stock_state.RULES_OF[self._kind], storage.plan.spec.name
        if name not in rules or not is_original(storage.plan.spec.rule):
            raise CheckpointError(
                f"this is the state dict of torch's {self._kind}, which {' or '.join(rules)} "
                f"can go on from, but not {name}. {AFRESH}"
            )

    def group(self, saved: Group, live: Group) -> Group:
        """Merge a saved group into a live one. What the spec states or schedules stays.

        Other saved settings win, as in torch. So does the saved rate, which schedulers write.
        """
        spec, known = self._storage.plan.spec, self._storage.groups.options
        dtype = live["params"][0].dtype if live["params"] else torch.float32
        group = stock_state.in_our_words(saved, spec.rule, dtype)
        group = {key: x for key, x in group.items() if key not in (*_OF_EXECUTION, RUN)}
        if not group.get("weight_decay"):
            group.pop("decoupled_weight_decay", None)
        else:
            group = stock_state.decay_switch(self._kind) | group
            self._assumes_mode |= "decoupled_weight_decay" not in group
        group = live | group | live_keys(spec)
        for key, setting in known.settings.items():
            if not setting.is_scheduled:
                continue
            if setting.keeps_shape:
                theirs, ours = (x.get(f"initial_{key}") or x.get(key) or 0 for x in (saved, live))
                self._scheduled.setdefault(key, []).append((float(theirs), float(ours)))
            options.put(group, setting, options.get(live, setting))
        if known.settings["lr"].is_scheduled and "initial_lr" not in live:
            group.pop("initial_lr", None)
        for key in sorted(known.defaults().keys() - {"lr"}):
            if (theirs := plain(group[key])) == (ours := plain(live[key])):
                continue
            is_cycled = "base_momentum" in saved and key in ("momentum", "betas")
            if _is_stated(spec, key, live) and not is_cycled:
                group[key], self._kept[key] = live[key], resuming.sentence(key, theirs, ours)
            else:
                self._replaced[key] = f"{key} is now {theirs}, not {ours}"
        theirs, ours = (plain(x.get("initial_lr", x["lr"])) for x in (saved, live))
        if theirs != ours and not known.settings["lr"].is_scheduled and overrides.states_rate(spec):
            self._replaced["lr"] = f"lr is now {theirs}, not {ours}"
        return group

    def entries(self, plan: Plan, saved: Sequence[Entry], notes: Notes) -> list[dict[str, Any]]:
        """Convert the entries and fill in `notes`. Lookahead and averages start next update."""
        storage, ours = self._storage, {RUN, *OPTIONAL_SLOTS, *TALLIES}
        if storage.members is not None:
            raise CheckpointError("an ensemble cannot load the state of one stock optimizer")
        if self._kind == "LBFGS" and saved and "n_iter" in saved[0]:
            saved = stock_state.lbfgs_by_parameter(plan, saved[0])
        held = [{n: x for n, x in entry.items() if n in stock_state.KEYS} for entry in saved]
        stock = stock_state.read(f"torch's {self._kind}", self._kind, held, lambda x: x)
        for each in filter(None, stock.held):
            each.factors = {axis: storage.to_numpy(x) for axis, x in each.factors.items()}
        hint = f"To give the number of updates so far, {_ADOPT}, step=n)."
        done = max(stock.steps, default=None if any(held) else 0)
        counters = {n: progress.to_python(x) for n, x in storage.read_counters().items()}
        passed = {n: x for n, x in counters.items() if n.removesuffix("_high") in plan.units}
        counted = adoption.counted_units(storage)
        step, entries = adoption.run_count(plan, stock, done, hint, counted), []
        for index, (cohort, param) in enumerate(zip(plan.cohort_of, storage.params, strict=True)):
            taken = {*ours, *stock_state.KEYS, *plan.slots(index), *plan.first_tallies(index)}
            entries.append({n: x for n, x in saved[index].items() if n not in taken})
            if cohort is None or not (held[index] or (step and not plan.required_slots(index))):
                continue
            try:
                slots, tallies = adoption.taken(plan, index, cohort, stock, step)
            except CheckpointError as error:
                raise CheckpointError(f"{error}. {AFRESH}") from error
            if not slots and held[index].get(STEP) and cohort.rule.slots(param.shape):
                raise CheckpointError(
                    f"the state dict has none of {cohort.rule.name}'s slots for "
                    f"{plan.infos[index].name}, only {list(saved[index])}. {AFRESH}"
                )
            slots = {name: as_tensor(x, param, work_dtype(param)) for name, x in slots.items()}
            entries[-1] |= tallies | ({STARTED: 0} if STARTED in tallies else {})
            if slots:
                entries[-1] |= fitted_slots(plan, index, param, slots, None)
        notes.has_stored_factors = False
        notes.others = [
            name
            for index, entry in enumerate(entries)
            for name in entry.keys() - plan.slots(index) - plan.first_tallies(index).keys()
        ]
        if any(entries):
            entries[0][RUN] = plan.first_counters() | passed | {"step": step}
        return entries

    def warn_of_settings(self) -> None:
        name = f"torch's {self._kind}"
        resuming.announce(self._kept)
        if self._replaced:
            _warn(
                f"the settings saved by {name} replace the spec's: "
                f"{'; '.join(self._replaced.values())}. To take over only the state, {_ADOPT})."
            )
        for key, pairs in self._scheduled.items():
            theirs, ours = map(np.array, zip(*pairs, strict=True))
            if not np.allclose(theirs * ours.max(), ours * theirs.max(), atol=0):
                _warn(
                    f"the groups of {name} had the {key} {theirs.tolist()}, but the spec schedules "
                    f"it, so they keep {ours.tolist()}. Build these groups with their own {key}."
                )
        if self._assumes_mode and (decay := self._storage.plan.spec.weight_decay):
            _warn(
                "this state dict is from a torch in which Adam's and AdamW's look alike. Its decay "
                f"goes on in the spec's mode, {decay.mode}; Adam's was l2, and AdamW's decoupled."
            )


def _warn(message: str) -> None:
    warnings.warn(message, OptiframeWarning, stacklevel=6)
