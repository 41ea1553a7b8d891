"""`reset`: the state of a fresh run for some parameters, some of their elements, or some parts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import codes, interrupts
from optiframe.base.fields import choose
from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.errors import SpecError, listed, suggestion
from optiframe.params import ROLES, ParamInfo, read_selectors, selects
from optiframe.plan.plan import ORIGIN, REMAINDER, SAMPLE, SEEN, STARTED, STEP, Plan
from optiframe.rules import Slots
from optiframe.rules.base import EstimatingRule
from optiframe.state import buffers, compact, life, progress, replacement
from optiframe.state.storage import Storage

PARTS = SLOTS, COUNT, AVERAGE = ("slots", "count", "average")
Selector = str | Sequence[str] | None


class Request(NamedTuple):
    masks: Mapping[str, Array]
    """By name, each parameter to reset, with a mask of its own rank or None for all elements."""
    parts: frozenset[str]

    def is_whole(self, name: str) -> bool:
        return self.masks[name] is None and len(self.parts) == len(PARTS)


def requested(
    plan: Plan, selector: Selector, mask: Any, parts: Any, lead: tuple[int, ...] = ()
) -> Request:
    """Read and check the arguments of `reset`. `mask` is one array, or a tree of them by name."""
    chosen = [plan.infos[index] for index in _selected(plan, selector)]
    names = PARTS if parts is None else [parts] if isinstance(parts, str) else list(parts)
    if not names:
        raise SpecError(f"parts: the list is empty; give any of {', '.join(PARTS)}.")
    masks: dict[str, Array] = dict.fromkeys(info.name for info in chosen)
    if isinstance(mask, Mapping):
        masks = _by_name(plan, {info.name for info in chosen}, mask, lead)
    elif mask is not None:
        masks = _fitted(chosen, mask, lead)
    request = Request(masks, frozenset(choose(name, PARTS, "parts") for name in names))
    for index, info in enumerate(plan.infos):
        if info.name in masks:
            _check(plan, index, request)
    return request


def _selected(plan: Plan, selector: Selector) -> list[int]:
    """The indices of the parameters that any of the selectors matches, or of all for None."""
    if selector is None:
        return list(range(len(plan.infos)))
    found: set[int] = set()
    for one in read_selectors(selector, "reset"):
        indices = {index for index, info in enumerate(plan.infos) if selects(one, info)}
        if not indices:
            names = ", ".join(info.name for info in plan.infos[:6])
            problem = f"reset: {one!r} matches no parameter ({names}, ...)."
            raise SpecError(problem if one in ROLES else problem + suggestion(one, ROLES))
        found |= indices
    return sorted(found)


def _by_name(
    plan: Plan, chosen: set[str], tree: Mapping[str, Any], lead: tuple[int, ...], above: str = ""
) -> dict[str, Array]:
    """A key is a parameter's name or a selector. Masks that meet in one parameter are joined."""
    masks: dict[str, Array] = {}
    for key, mask in tree.items():
        path = f"{above}{key}"
        if isinstance(mask, Mapping):
            found = _by_name(plan, chosen, mask, lead, f"{path}/")
        elif mask is None:
            continue
        else:
            named = [info for info in plan.infos if info.name == path]
            named = named or [plan.infos[index] for index in _selected(plan, path)]
            found = _fitted([info for info in named if info.name in chosen], mask, lead)
        masks |= {name: x | masks[name] if name in masks else x for name, x in found.items()}
    if not (masks or above):
        raise SpecError(f"mask: it names none of the selected parameters {listed(sorted(chosen))}.")
    return masks


def _fitted(infos: Sequence[ParamInfo], mask: Any, lead: tuple[int, ...]) -> dict[str, Array]:
    """One mask in the rank of each parameter. A vector has a flag for each of a layer's outputs."""
    mask = mask if hasattr(mask, "shape") else np.asarray(mask)
    if "bool" not in str(mask.dtype):
        raise TypeError(f"mask: got the dtype {mask.dtype}, expected booleans")
    shape, found = tuple(mask.shape), {}
    has_vector = any(len(info.shape) == 1 for info in infos)
    for info in infos:
        whole, own = lead + info.shape, mask
        if len(shape) == 1 < len(info.shape):
            own = mask[_along_outputs(info, shape[0], has_vector)]
        if len(own.shape) in (0, len(info.shape)):  # All members have the same mask.
            own = own[(None,) * (len(whole) - len(own.shape))]
        sizes = zip(own.shape, whole, strict=False)
        if len(own.shape) != len(whole) or any(n not in (1, size) for n, size in sizes):
            raise ValueError(
                f"mask: its shape is {shape}, but {info.name} has {whole}. A mask has its "
                "parameter's axes, or is a vector over the layer's outputs."
            )
        found[info.name] = own
    return found


def _along_outputs(info: ParamInfo, length: int, has_vector: bool) -> tuple[Any, ...]:
    """The index that lays a vector along a kernel's outputs.

    Broadcasting would take the last axis. Only a selected bias shows that this is not meant.
    """
    is_known = info.role == "kernel" and not (info.bare or info.stacked)
    if is_known and length == info.canonical_shape[0] == 1:  # A layout leaves out such an axis.
        return (None,) * (len(info.shape) - 1)
    axis = info.layout[0][0] if is_known and len(info.layout[0]) == 1 else None
    last = len(info.shape) - 1
    if axis is None or (axis != last and length == info.shape[last] and not has_vector):
        raise ValueError(
            f"mask: a vector could lie along several axes of {info.name}, whose shape is "
            f"{info.shape}. Give it that many axes, as in mask[:, None] or mask[None, :]."
        )
    return tuple(slice(None) if n == axis else None for n in range(len(info.shape)))


def _check(plan: Plan, index: int, request: Request) -> None:
    name, slots, average = plan.infos[index].name, plan.declared(index), plan.spec.moving_average
    factors = [n for n, slot in slots.items() if slot.shape is not None and n != SAMPLE]
    is_masked = request.masks[name] is not None
    if factors and is_masked and SLOTS in request.parts:
        raise SpecError(
            f"mask: {name} keeps {listed(factors)}, whose numbers do not belong to single "
            "elements. Reset it without a mask, or leave slots out of parts."
        )
    cohort, keeps_slots = plan.cohort_of[index], SLOTS not in request.parts or is_masked
    if cohort and cohort.rule.keeps_average and COUNT in request.parts and keeps_slots:
        raise SpecError(
            f"parts: {cohort.rule.name} weighs its average by the count, so restarting the count "
            f"of {name} would move all of its weights. Leave count out of parts."
        )
    keeps_some = AVERAGE not in request.parts or is_masked
    if (
        average
        and average.reads_count
        and AVERAGE in slots
        and COUNT in request.parts
        and keeps_some
    ):
        raise SpecError(
            f"parts: this moving_average weighs by the count, so restarting the count of {name} "
            "would restart all of its average. Leave count out of parts."
        )


def reset(
    storage: Storage, selector: Selector, mask: Any, parts: Any, chosen: Array = True
) -> None:
    carry_out(storage, requested(storage.plan, selector, mask, parts, storage.lead), chosen)


def carry_out(storage: Storage, request: Request, chosen: Array = True) -> None:
    """Reset those of the request's parameters that this storage has. The run's schedules go on.

    `chosen` is True, or has a flag for each member of an ensemble.
    """
    life.require_training_weights(storage, "reset")
    plan, params = storage.plan, storage.read_params()
    indices = [index for index, info in enumerate(plan.infos) if info.name in request.masks]

    def write() -> None:
        for index in indices:
            if new := _first_slots(storage, index, params[index], request):
                old = storage.read_slots(index)
                storage.write_slots(
                    index, {n: storage.xp.select(chosen, x, old[n]) for n, x in new.items()}
                )
        _reset_estimates(storage, request, chosen)
        _reset_tallies(storage, request, chosen)
        if AVERAGE in request.parts:
            whole = [index for index in indices if request.masks[plan.infos[index].name] is None]
            buffers.restart(storage, whole, chosen)

    with storage.lock:
        interrupts.completed(write)


def _first_slots(storage: Storage, index: int, param: Array, request: Request) -> Slots:
    plan, xp = storage.plan, storage.xp
    info, old = plan.infos[index], storage.read_slots(index)
    mask = request.masks[info.name]
    # With a mask, compact slots are joined as real numbers.
    slots = plan.slots(index) if mask is None else plan.declared(index)
    first = {
        name: slot.first_value(xp, param, storage.members)
        for name, slot in slots.items()
        if name not in (SAMPLE, REMAINDER)
        and (AVERAGE if name == AVERAGE else SLOTS) in request.parts
    }
    has_slots = SLOTS in request.parts
    if mask is None:
        if request.is_whole(info.name) and SAMPLE in old:
            first[SAMPLE] = xp.full(None, 0.0, old[SAMPLE])
        elif has_slots and SAMPLE in old:  # Weights that are drawn after this must still be seen.
            every = xp.full(None, 1.0, xp.widen(param))
            first[SAMPLE] = replacement.resampled(xp, info, param, old[SAMPLE], every)
        if has_slots and REMAINDER in old:  # It is part of the weight, unless that was replaced.
            replaced = replacement.was_replaced(xp, info, param, old)
            first[REMAINDER] = xp.select(replaced, old[REMAINDER] * 0, old[REMAINDER])
        return first
    flags, own = _spread(xp, mask, xp.widen(param)), plan.codes(index)
    held = compact.decoded(xp, own, old, param)
    first = {name: xp.where(flags > 0, x, held[name]) for name, x in first.items()}
    if has_slots and SAMPLE in old:  # The new values under the mask must not count as a load.
        first[SAMPLE] = replacement.resampled(xp, info, param, old[SAMPLE], flags)
    if has_slots and REMAINDER in old:
        first[REMAINDER] = xp.where(flags > 0, old[REMAINDER] * 0, old[REMAINDER])
    return compact.encoded(xp, own, first, xp.convert(codes.NEAREST, flags), old)


def _spread(xp: Ops, mask: Array, like: Array) -> Array:
    """The mask as ones and zeros with the shape, the device and the shards of `like`."""
    readable = mask if isinstance(mask, (np.ndarray, np.generic)) else xp.readable(mask)
    if readable is None:
        return xp.full(None, 0.0, like) + xp.cast(mask, like)
    return xp.spread(np.broadcast_to(readable, tuple(like.shape)).astype(np.float32), like)


def _reset_estimates(storage: Storage, request: Request, chosen: Array) -> None:
    """A rule's sums over the model restart with any slots, and its estimates with the whole run."""
    plan, rule = storage.plan, storage.plan.spec.rule
    if not isinstance(rule, EstimatingRule) or SLOTS not in request.parts:
        return
    unmasked = {name for name, mask in request.masks.items() if mask is None}
    if not unmasked:
        return
    is_all = COUNT in request.parts and all(plan.infos[i].name in unmasked for i in plan.trained)
    counters, new = storage.read_counters(), {}
    for name in plan.estimates if is_all else rule.running_sums:
        old = counters[name]
        xp = NUMPY if known(old) or isinstance(old, np.ndarray) else storage.xp
        first = plan.estimates[name] + 0 * old
        new[name] = first if chosen is True else xp.select(chosen, first, old)
    storage.write_counters(new)


def _reset_tallies(storage: Storage, request: Request, chosen: Array) -> None:
    plan, xp, columns = storage.plan, storage.xp, storage.read_tallies()
    firsts: dict[str, Array] = dict(plan.first_columns)
    if isinstance(columns[STEP], np.ndarray):
        xp = NUMPY
    if ORIGIN in firsts:
        counters = storage.read_counters()
        if xp is NUMPY:
            counters = {name: storage.to_numpy(x) for name, x in counters.items()}
        firsts[ORIGIN] = progress.updates_done(xp, counters)[..., None]
    members = np.reshape(chosen, (*np.shape(chosen), 1))
    has_flags, new = _has_flags(storage, xp, request, columns[STEP]), {}
    for tally, old in columns.items():
        restarts = np.array([_restarts(tally, info.name, request) for info in plan.infos])
        flags = xp.constant(restarts & members, None, old)
        if tally not in (STARTED, SEEN):
            flags = flags & has_flags
        new[tally] = xp.where(flags, xp.convert(firsts[tally], old), old)
    storage.write_tallies(new)


def _restarts(tally: str, name: str, request: Request) -> bool:
    if name not in request.masks:
        return False
    if tally == STARTED:  # The next update then takes all copies anew, the average among them.
        return request.is_whole(name)
    if tally == SEEN:
        return SLOTS in request.parts and request.masks[name] is None
    return COUNT in request.parts


def _has_flags(storage: Storage, xp: Ops, request: Request, like: Array) -> Array:
    """For each parameter, whether its mask, if it has one, marks any element."""
    if all(mask is None for mask in request.masks.values()):
        return True
    lead, found = len(storage.lead), []
    for info in storage.plan.infos:
        mask = request.masks.get(info.name)
        mask = np.ones((1,) * lead) if mask is None else mask
        if xp is NUMPY and not isinstance(mask, (np.ndarray, np.generic)):
            mask = storage.to_numpy(mask)
        marked = xp.sum(xp.reshape(xp.convert(mask, like), (*mask.shape[:lead], -1)), -1)
        found.append(marked + 0 * like[..., :1])
    return xp.concatenate(found, -1) > 0
