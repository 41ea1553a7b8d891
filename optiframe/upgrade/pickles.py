"""Upgrades the drivers and parameter descriptions inside earlier releases' pickles."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base import versions
from optiframe.params import ParamInfo
from optiframe.params.info import DICT
from optiframe.plan import checks
from optiframe.plan.plan import IN_A_ROW, SEEN, Plan
from optiframe.schedules.clock import LIMB
from optiframe.state.storage import Storage
from optiframe.upgrade import roles, state

_HOLDERS = [
    *((DICT, name) for name in ("gamma", "embedding", "bias", "query/bias", "other")),
    *((DICT, f"{x}/kernel") for x in ("dense", "query", "out", "depthwise", "conv2d_transpose")),
    *((f"nn.{kind} nn.Module", "weight") for kind in ("Linear", "ConvTranspose1d")),
]
"""Together, these holders give every description that the first release had."""


class Attributes:
    """Stands for an inner class that a pickle names, so that only the attributes are read."""

    def __new__(cls, *_: Any) -> "Attributes":
        return super().__new__(cls)


def described(
    pickled: Sequence[ParamInfo | Mapping[str, Any]], needs_pins: bool
) -> list[ParamInfo]:
    """Today's descriptions, from an earlier release's objects or their fields.

    The second release kept the first one's description beside its own, as `earlier`.
    """
    pairs = list(map(_with_first, pickled))
    infos, firsts = [info for info, _ in pairs], [first for _, first in pairs]
    if any(firsts) or not needs_pins:
        infos = list(map(_with_holder, infos, firsts))
        if not needs_pins:
            return infos
        return [roles.pin(first or info, info) for info, first in zip(infos, firsts, strict=True)]
    if all(info.bare for info in infos):
        return roles.pinned([ParamInfo.of_bare(x.name, x.shape, x.named) for x in infos])
    return [dataclasses.replace(info, doubts=(), is_pinned=True) for info in infos]


def _with_first(pickled: Any) -> tuple[ParamInfo, ParamInfo | None]:
    fields = dict(pickled if isinstance(pickled, Mapping) else vars(pickled))
    first = fields.pop("earlier", None)
    return ParamInfo(**fields), first and _with_first(first)[0]


def _with_holder(info: ParamInfo, first: ParamInfo | None) -> ParamInfo:
    """Find a holder from which `roles` derives `first`, as a later load will need."""

    def form(x: ParamInfo) -> tuple[Any, ...]:
        return x.role, x.axes, x.canonical_shape, x.stacked, x.bare

    def candidates() -> Iterator[ParamInfo]:
        yield info
        for holder in _HOLDERS:
            yield info.held_by(*holder)

    return next((x for x in candidates() if form(roles.first_release(x)) == form(first or x)), info)


def driver_state(storage: Storage, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Upgrade the argument of a driver's `__setstate__`, and the storage's descriptions with it."""
    if "format" in saved:
        versions.readable(saved["format"], versions.STATE_FORMAT, "the pickle")
        return saved
    infos = described(storage.plan.described, saved.get("is_earlier", True))
    checks.warn_of_pins(storage.plan.spec, infos)
    storage.redescribe(infos)
    counters, *rest = saved["snapshot"]
    return {**saved, "snapshot": ({IN_A_ROW: np.zeros(storage.lead, int), **counters}, *rest)}


def lacks_todays_roles(storage: Storage) -> bool:
    return any(info.is_pinned and not info.unpinned for info in storage.plan.described)


def warn_against(storage: Storage, today: Sequence[ParamInfo]) -> None:
    """Warn of the pins in a pickle of the first release, given today's descriptions."""
    by_name = {info.name: info for info in today}
    infos = [roles.pin(x, by_name.get(x.name, x)) for x in storage.plan.described]
    checks.warn_of_pins(storage.plan.spec, infos)


def reference_driver(saved: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and the state of a NumPy driver, from the first release's attributes."""

    def joined(dicts: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        return {n: np.array([x[n] for x in dicts] if members else dicts[0][n]) for n in dicts[0]}

    spec, infos, members = saved["_plan"].spec, saved["_plan"].infos, saved["members"]
    plan, counters = Plan(spec, described(infos, True)), joined(saved["_counters"])
    slots = [joined(of_members) for of_members in zip(*saved["_slots"], strict=True)]
    tallies = [state.tallies(plan, index, counters) for index in range(len(infos))]
    for of_param, old in zip(tallies, slots, strict=True):
        if SEEN in old:
            of_param[SEEN] = old.pop(SEEN)
    for unit in plan.units:
        counters[unit] += counters.pop(f"{unit}_high") * LIMB
    run = {name: x for name, x in counters.items() if "@" not in name}
    written = {"lr": saved["_rate"]} if saved["_rate"] != plan.nominal_lr else {}
    pickled = {"snapshot": (run, slots, tallies), "settings": [written]}
    return (spec, saved["params"], members, infos), pickled
