"""The alarms for a run that does not train, for any step that JAX compiles."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from optiframe.base.ops import Array, known
from optiframe.plan.plan import IN_A_ROW, Counters, Plan
from optiframe.state import progress
from optiframe.state.progress import RunWatch
from optiframe.step.run import Stepped
from optiframe_jax.step import sharding
from optiframe_jax.step.alarms import Alarm, Rank, armed, tied


def watched(plan: Plan, watch: RunWatch, new: Stepped, *more: Alarm | None) -> Stepped:
    """One model's step, tied to the alarms. Using it raises or warns if the run does not train."""
    counters = new.state.counters
    zero = armed(*more, skip_alarm(plan, new.skipped), run_alarm(watch, counters))
    state = new.state._replace(counters=counters | {"step": tied(counters["step"], zero)})
    params, changes = tied_to_one(new.params, zero), tied_to_one(new.changes, zero)
    return Stepped(params, changes, state, new.skipped)


def tied_to_one(arrays: list[Array], zero: Array) -> list[Array]:
    """Tie the smallest array to `zero`. A program may drop the counters, but not the weights."""
    sizes = {i: math.prod(x.shape) for i, x in enumerate(arrays) if _has_real_numbers(x)}
    chosen = min(sizes, key=sizes.__getitem__, default=None)
    return [tied(x, zero) if index == chosen else x for index, x in enumerate(arrays)]


def _has_real_numbers(x: Array) -> bool:
    return isinstance(x, jax.Array) and x.size != 0 and jnp.issubdtype(x.dtype, jnp.floating)


def run_alarm(watch: RunWatch, counters: Counters) -> Alarm:
    """An alarm for endless skips, and for a schedule's unit that never advances."""
    units = [name for unit in watch.units.waiting for name in (unit, f"{unit}_high")]
    values = {name: counters[name] for name in ("step", IN_A_ROW, *units) if name in counters}
    due = watch.is_due(values)
    # Other devices may train other models, and would wait in a collective for one that raised.
    raises = not sharding.may_differ_between_devices(due)

    def rank() -> Rank:
        """`advance` often follows `update` in the same compiled function."""
        return Rank.ABOVE_THE_CACHE if watch.units.waiting else Rank.USUAL

    return Alarm(due, lambda found: watch.look(found, raises), values, rank)


def skip_alarm(plan: Plan, skipped: Array) -> Alarm | None:
    """Compiled code raises at a skip if the spec says so, but does not warn of one."""
    mode, is_traced = plan.spec.on_nonfinite, isinstance(skipped, jax.core.Tracer)
    if mode == "ignore" or (is_traced and mode != "raise"):
        return None

    def report(count: np.ndarray) -> None:
        progress.report_skip(plan, int(count.max()))

    due = (skipped if is_traced else np.asarray(skipped)) > 0
    return Alarm(due, report, skipped, lambda: Rank.ABOVE_EXPORT)


def report_skip(plan: Plan, skipped: Array) -> None:
    """Report a skip after a compiled step has returned. Inside one, `watched` costs less."""
    if not known(zero := armed(skip_alarm(plan, skipped))):
        # With no result to tie the alarm to, an effect that never runs has to keep it.
        jax.lax.cond(zero > 0, lambda: jax.debug.callback(lambda: None), lambda: None)
