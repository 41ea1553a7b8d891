"""The weights to evaluate with, on any backend's `Storage`: copied, viewed or swapped in."""

import contextlib
import functools
import threading
from collections.abc import Container, Iterable, Iterator

import numpy as np

from optiframe.base import interrupts
from optiframe.base.ops import NUMPY, Array, Ops, known
from optiframe.compiler.uniform import Run
from optiframe.errors import listed
from optiframe.plan.plan import REMAINDER, RULE, SAMPLE_SIZE
from optiframe.rules import Rule, Slots
from optiframe.spec import Spec
from optiframe.spec.probing import Use
from optiframe.state import buffers, compact, life, replacement
from optiframe.state.constraints import ConstrainedStorage, for_any_dtype
from optiframe.state.storage import Storage


def copies(storage: Storage) -> list[Array]:
    """Copies of the weights to evaluate with, in at least float32."""
    return [storage.xp.copy(storage.xp.widen(value)) for value in _values(storage)]


def views(storage: Storage) -> list[Array]:
    """The weights to evaluate with, in the parameters' dtype, copied only where that differs."""
    life.require_training_weights(storage, "average")
    storage.plan.require_average()
    lent = _start(storage) if storage.in_place else ()
    pairs = zip(_values(storage, lent), storage.read_params(), strict=True)
    return [storage.xp.detached(storage.xp.cast(value, param)) for value, param in pairs]


def _start(storage: Storage) -> set[int]:
    """Fill the averages of parameters that have had no update, so that a view is of the slot and
    not of the parameter. Return the indices of the parameters whose slot can be read as it is."""
    xp, done = storage.xp, set()
    pairs = zip(
        storage.plan.cohort_of, storage.read_params(), life.unstarted_flags(storage), strict=True
    )
    for index, (cohort, param, unstarted) in enumerate(pairs):
        if cohort and unstarted is not False and "average" in cohort.copies:
            storage.write_slots(index, {})
            old = storage.read_slots(index)["average"]
            new = xp.select(unstarted, xp.widen(param), old)
            if (new != old).any():  # A write would spoil a graph that has read the slot.
                storage.write_slots(index, {"average": new})
            done.add(index)
    return done


def _values(storage: Storage, current: Container[int] = ()) -> Iterator[Array]:
    """Yield the weights to evaluate with. `current` has the indices that `_start` returned.

    A parameter is its own average before its first update, or if its next restarts the average.
    """
    plan, xp = storage.plan, storage.xp
    plan.require_average()
    settings_of = functools.cache(functools.partial(life.settings, storage))
    constraints = storage.constraints() if isinstance(storage, ConstrainedStorage) else {}
    pairs = zip(plan.cohort_of, storage.read_params(), life.unstarted_flags(storage), strict=True)
    for index, (cohort, param, unstarted) in enumerate(pairs):
        unstarted = False if index in current else unstarted
        if cohort and unstarted is not True:
            slots, stored = storage.read_slots(index), param
            if "average" not in slots or "average" in cohort.moving_copies:
                replaced = replacement.was_replaced(xp, plan.infos[index], param, slots)
                slots = slots | replacement.restarted_where(xp, cohort, param, slots, replaced)
            if cohort.rule.keeps_average or "average" not in slots:
                param = replacement.exact(xp, cohort, param, slots)
            value = slots.get("average", param)
            if cohort.rule.keeps_average:
                wide, every = xp.widen(param), settings_of(cohort.host_group)
                keys = cohort.sources.rule.keys
                rule = cohort.rule_with({key: _beside(xp, every[key], wide) for key in keys})
                slots = compact.decoded(xp, plan.codes(index), slots, wide)
                of_rule = _evaluation(xp, rule, cohort.bindings[RULE].use, wide, slots)
                value = value if of_rule is None else of_rule
            if index in constraints and value is not param:  # A mean of unit vectors is shorter.
                value = for_any_dtype(xp, constraints[index], stored)(value)
            param = (
                value if unstarted is False else xp.select(unstarted, xp.cast(param, value), value)
            )
        yield param


def _evaluation(xp: Ops, rule: Rule, use: Use, p: Array, s: Slots) -> Array | None:
    if "evaluation" not in use.wrapped:
        return rule.evaluation(xp, p, s)
    run = Run(f"{rule.name}.evaluation", xp, p)
    own = run.with_settings(rule, use.fixed)
    return run.unwrapped(own.evaluation(run.xp, *run.wrapped((p, s))))


def _beside(xp: Ops, value: Array, like: Array) -> Array:
    """A setting, which may differ for each member, in a shape that broadcasts against `like`."""
    if known(value):
        return value
    shape = (*value.shape, *[1] * (len(like.shape) - len(value.shape)))
    return xp.reshape(xp.convert(value, like), shape)


def ends_on_average(spec: Spec) -> bool:
    """Whether a run's end puts the average into the weights' place."""
    return bool(spec.moving_average and spec.moving_average.overwrite_on_finalize)


def overwrite(storage: Storage, indices: Container[int]) -> None:
    """Put the averaged weights into these parameters for good."""
    life.require_training_weights(storage, "overwriting the weights")
    values, params, new_slots = list(_values(storage)), storage.read_params(), {}
    for index in filter(indices.__contains__, storage.plan.trained):
        cohort, slots = storage.plan.cohort_of[index], storage.read_slots(index)
        if cohort and (cohort.rule.keeps_average or "average" in slots):
            params[index] = storage.xp.copy(values[index])
            # If the rule derives its average from copies, set them all so the average stays.
            own = cohort.copies if cohort.rule.keeps_average else ("average",)
            new_slots[index] = dict.fromkeys(own, params[index])
            if REMAINDER in slots:
                new_slots[index][REMAINDER] = slots[REMAINDER] * 0

    def write() -> None:
        for index, slots in new_slots.items():
            storage.write_slots(index, slots)
        storage.write_params(params)
        life.end_step_here(storage, new_slots)
        buffers.overwrite(storage, filter(indices.__contains__, range(len(params))))

    interrupts.completed(write)


@contextlib.contextmanager
def swapped_in(storage: Storage) -> Iterator[None]:
    """Swap the averaged weights in. The training weights come back bit for bit.

    Another thread's step waits meanwhile. Weights that are set inside the block would be lost, so
    setting them raises an error once the training weights are back.
    """
    if storage.swapped and storage.swapped_by in (None, threading.get_ident()):
        yield
        return
    training: list[Array] = []

    def swap_back() -> None:
        with storage.lock:
            if training:
                return_buffers()
                storage.return_params(training)
                storage.swapped, storage.swapped_by = False, None
                storage.swap_ended.notify_all()
                training.clear()

    try:
        with storage.lock:
            life.wait_for_training_weights(storage, "averaged()")
            values = list(_values(storage))
            lend_buffers, return_buffers = buffers.swap(storage)
            training += storage.keep_params()
            storage.swapped, storage.swapped_by = True, threading.get_ident()
            storage.lend_params(values)
            lend_buffers()
            del values, lend_buffers
        lent = sampled(storage, storage.swappable())
        yield
        changed = _changed(storage, lent)
        interrupts.completed(swap_back)
    finally:
        if training:  # An exception came, perhaps just as the swap back above began.
            interrupts.completed(swap_back)
    if changed:
        raise RuntimeError(
            f"{listed(changed)} changed inside `with optimizer.averaged()`, and the training "
            "weights have now taken their place again. Load or edit weights outside the block, or "
            "on a copy of the model."
        )


def sampled(storage: Storage, indices: Iterable[int]) -> dict[int, np.ndarray]:
    """A few elements of each of these parameters, unless it is being traced."""
    xp, found = storage.xp, {}
    infos, params = storage.plan.infos, storage.read_params()
    for index in indices:
        if 0 not in infos[index].shape and not infos[index].is_statistic:
            found[index] = xp.readable(replacement.elements(xp, infos[index], params[index]))
    return {index: x for index, x in found.items() if x is not None}


def _changed(storage: Storage, lent: dict[int, np.ndarray]) -> list[str]:
    """The parameters whose sampled elements are no longer those that were `lent`."""
    names, infos, params = [], storage.plan.infos, storage.read_params()
    for index, now in sampled(storage, lent).items():
        if np.array_equal(was := lent[index], now):
            continue
        sample = replacement.taken(NUMPY, was, was, was, was.dtype)
        rounding = replacement.precision(params[index].dtype)
        is_new = replacement.is_replaced(NUMPY, sample, now, rounding).any()
        if is_new and not _is_constrained(now, was):
            names.append(infos[index].name)
    return names


def _is_constrained(now: np.ndarray, was: np.ndarray) -> bool:
    """Whether the change looks like a layer's own clamping or shortening of rows during a call.
    Loaded weights would not all be smaller, unless the sample has few distinct values."""
    is_telling = len(np.unique(was)) >= SAMPLE_SIZE // 2 and now.any()
    is_slight = np.all(abs(now) >= 0.75 * abs(was))
    return bool(replacement.has_shrunk(NUMPY, now, was).all() and (is_telling or is_slight))
