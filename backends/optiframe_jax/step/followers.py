"""Refuses an optax chain that changes our updates, if our slots assume that they are unchanged.

optax tells a transformation nothing of its chain, and the weights of a later step cannot tell a
scaled update from a clamped weight. So the chain is read from the call stack, and what follows us
in it is traced.
"""

import inspect
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Literal

from optiframe.errors import SpecError
from optiframe.plan.plan import REMAINDER, Plan
from optiframe_jax.describe import named_leaves

_GUARDS = {x().update.__code__ for x in (optax.zero_nans, optax.keep_params_nonnegative)}
"""Allowed followers: `zero_nans` changes only NaNs, and the slots stay valid under a clamp."""


def require_last(plan: Plan, remainders: set[str], checked: deque[Any]) -> None:
    """`remainders` names the parameters that keep one. `checked` caches followers that passed."""
    if not (slots := _following_the_updates(plan, remainders)):
        return
    for follower, position, arguments in _followers():
        if (key := (follower, *slots)) in checked or _is_guard(follower):
            continue
        if changed := _changed_by(follower, list(slots), *arguments):
            raise SpecError(_message(plan, position, changed[0], slots[changed[0]]))
        checked.append(key)


def _following_the_updates(plan: Plan, remainders: set[str]) -> dict[str, list[str]]:
    """For each parameter, the slots that assume that its update is added to it unchanged."""
    found = {}
    for cohort, indices in plan.cohorts.items():
        for index in indices:
            name = plan.infos[index].name
            slots = [x for x in plan.slots(index) if x in (*cohort.copies, "average")]
            if cohort.rule.has_sums:
                slots.append(f"the sums of {cohort.rule.name}")
            if cohort.compensated and name in remainders:
                slots.append(REMAINDER)
            if slots:
                found[name] = slots
    return found


def _message(plan: Plan, position: Any, name: str, slots: Sequence[str]) -> str:
    message = (
        f"item {position!r} of the optax chain changes the updates of optiframe's "
        f"{plan.spec.name}, but the state of {name} ({', '.join(slots)}) assumes that they are "
        "applied as they are. Put optiframe's transformation last in the chain, and scale or decay "
        "in the spec, or with tx.with_lr."
    )
    if list(slots) == [REMAINDER]:
        return f"{message} Or give up the remainders, with precision: {{weights: nearest}}."
    return message


def _followers() -> Iterator[tuple[Callable[..., Any], Any, tuple[Any, ...]]]:
    """In each chain that is calling us, the later `update` functions with their arguments."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _changed_by.__code__:  # We are a follower ourselves, and being traced.
            return
        if frame.f_globals.get("__name__") != optax.chain.__module__:
            continue
        local = dict(frame.f_locals)
        if isinstance(done := local.get("new_state"), list):
            every = list(enumerate(local.get("update_fns", ())))
        elif isinstance(done, dict) and isinstance(local.get("transforms"), list):
            every = [(name, tx.update) for name, tx in local["transforms"]]
        else:
            continue
        for key, update in every[len(done) + 1 :]:
            state, extra = local["state"][key], local["extra_args"]
            yield update, key, (local["updates"], state, local["params"], extra)


def _is_guard(update: Any) -> bool:
    """Whether `update` is in `_GUARDS`. optax may wrap it as `tx`, or under a mask as `inner`."""
    if not inspect.isfunction(update):
        return False
    held = inspect.getclosurevars(update).nonlocals
    is_wrapper = update.__module__ in (optax.identity.__module__, optax.masked.__module__)
    inner = getattr(held.get("tx", held.get("inner")), "update", None)
    return update.__code__ in _GUARDS or (is_wrapper and _is_guard(inner))


def _changed_by(
    update: Callable[..., Any], ours: list[str], updates: Any, state: Any, params: Any, extra: Any
) -> list[str]:
    """The names in `ours` whose updates the follower `update` does not pass on unchanged."""
    given = named_leaves(updates)
    if not given.keys() >= set(ours):  # A wrapper in between has renamed them.
        return ours if _changed_by(update, list(given), updates, state, params, extra) else []

    def follow(arrays: list[Any]) -> list[Any]:
        tree = jax.tree.structure(updates).unflatten(arrays)
        results = named_leaves(update(tree, state, params, **extra)[0])
        return [results.get(name, 0.0) for name in ours]

    try:
        jaxpr = jax.make_jaxpr(follow)(list(given.values())).jaxpr
    except jax.errors.JAXTypeError:  # The follower reads values in Python, as a logger may.
        pairs = zip(ours, follow(list(given.values())), strict=True)
        return [name for name, result in pairs if result is not given[name]]
    source = dict(zip(map(id, jaxpr.invars), given, strict=True))
    for equation in jaxpr.eqns:
        rest = [x for x in equation.invars if not (isinstance(x, Literal) and x.val == 1)]
        if equation.primitive is jax.lax.mul_p and len(rest) == 1 and id(rest[0]) in source:
            source[id(equation.outvars[0])] = source[id(rest[0])]
    return [name for name, x in zip(ours, jaxpr.outvars, strict=True) if source.get(id(x)) != name]
