"""How compiled code raises or warns: a call to the host, in a branch that is taken when it is due.

JAX's own callbacks need a CPU device, and those with an effect make each call of a compiled step
ten times as slow to start. So the call is a pure primitive. It gives a zero, which the caller has
to tie to a result, or JAX drops the call.

JAX neither exports a program that can call the host nor keeps it in its persistent cache. There the
call is left out, unless an alarm's `Rank` says otherwise.
"""

import enum
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from optiframe.base.ops import Array, known, known_zero
from optiframe.plan.plan import IN_A_ROW, Counters, Plan
from optiframe.rules import Slots
from optiframe.state import progress
from optiframe.state.progress import RunWatch
from optiframe.step.executor import Gradients
from optiframe.step.run import Stepped, culprit_of
from optiframe_jax.ops import JaxOps
from optiframe_jax.step import sharding


class Rank(enum.IntEnum):
    """What a program gives up in order to keep an alarm."""

    USUAL = 0
    ABOVE_THE_CACHE = 1
    ABOVE_EXPORT = 2


class Alarm(NamedTuple):
    due: Array
    report: Callable[[Any], None]
    """The callback that raises or warns. It gets `values` in NumPy, with a leading axis for each
    `vmap`."""
    values: Any = None
    rank: Callable[[], Rank] = lambda: Rank.USUAL
    """The rank is read at compile time, after the whole program has been traced."""


_sound = Primitive("optiframe_alarm")
"""The primitive's operands are whether any alarm is due, and then each alarm's flag and values."""
_one_at_a_time = threading.RLock()
"""Each device of a mesh makes the call, on a thread of its own."""


def armed(*alarms: Alarm | None) -> Array:
    """Report the due alarms, at once or when the traced code runs. Pass the result to `tied`."""
    traced = []
    for alarm in filter(None, alarms):
        if isinstance(alarm.due, jax.core.Tracer):
            traced.append(alarm)
        elif np.any(alarm.due):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(alarm.values)):
                traced.append(alarm)
            else:
                alarm.report(jax.tree.map(np.asarray, alarm.values))
    if not traced:
        return 0
    leaves, structure = jax.tree.flatten([(x.due, x.values) for x in traced])
    is_due = functools.reduce(jnp.logical_or, [jnp.any(x.due) for x in traced])
    return _sound.bind(
        is_due,
        *(jax.lax.stop_gradient(jnp.asarray(x)) for x in leaves),
        report=functools.partial(_report, [x.report for x in traced], structure),
        ranks=tuple(x.rank for x in traced),
    )


def tied(x: Array, zero: Array) -> Array:
    """`x` with the same values, but dependent on `zero`, the result of `armed`."""
    return x if known_zero(zero) else x - zero.astype(jnp.result_type(x))


def _report(reports: Sequence[Callable[[Any], None]], structure: Any, _: Array, *rest: Any) -> Any:
    pairs = structure.unflatten([np.array(x) for x in rest])
    with _one_at_a_time:
        for report, (due, values) in zip(reports, pairs, strict=True):
            if due.any():
                report(values)
    return np.int32(0)


def _evaluated(is_due: Array, *rest: Array, report: Any, ranks: Any) -> Array:
    return jnp.asarray(report(is_due, *rest) if is_due else np.int32(0))


def _batched(values: Any, axes: Any, **options: Any) -> tuple[Array, None]:
    """All members share one call."""
    pairs = list(zip(values, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    is_due, *rest = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    return _sound.bind(is_due.any(), *rest, **options), None


def _least_rank(module: Any) -> Rank:
    if getattr(module.lowering_parameters, "for_export", False):
        return Rank.ABOVE_EXPORT
    config: Any = jax.config
    is_cached = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    return Rank.ABOVE_THE_CACHE if is_cached else Rank.USUAL


def _lowered(context: Any, *operands: Any, report: Any, ranks: Any) -> Any:
    try:
        context.module_context.get_backend()
    except ValueError:  # The program is for a platform that this process lacks, or for several.
        return _lowered_elsewhere(context, *operands, report=report, ranks=ranks)
    zero = mlir.ir_constant(np.int32(0))
    if max(rank() for rank in ranks) < _least_rank(context.module_context):
        return [zero]
    branches = stablehlo.IfOp([zero.type], operands[0])
    with ir.InsertionPoint(branches.true_branch.blocks.append()):
        # With no sharding of its own the call is made on every device. If one alone raised, the
        # others would wait for it.
        results, *_ = mlir.emit_python_callback(
            context,
            lambda *values: (report(*values),),
            None,
            list(operands),
            context.avals_in,
            context.avals_out,
            has_side_effect=False,
        )
        stablehlo.return_(list(results))
    with ir.InsertionPoint(branches.false_branch.blocks.append()):
        stablehlo.return_([zero])
    return branches.results


def _lowered_elsewhere(context: Any, *operands: Any, report: Any, ranks: Any) -> Any:
    """A TPU reaches the host by a channel that only JAX's own callback can set up, and other
    devices may have none. So only an alarm above the usual rank makes a call there."""
    least = max(_least_rank(context.module_context), Rank.ABOVE_THE_CACHE)

    def sound(is_due: Array, *rest: Array) -> Array:
        zero = jnp.zeros_like(is_due, jnp.int32)
        if max(rank() for rank in ranks) < least:
            return zero
        call = functools.partial(jax.pure_callback, report, zero, is_due, *rest)
        return jax.lax.cond(is_due, lambda: zero + call(), lambda: zero)

    return mlir.lower_fun(sound, multiple_results=False)(context, *operands)


_sound.def_impl(_evaluated)
_sound.def_abstract_eval(lambda is_due, *_, **__: is_due.update(dtype=np.dtype("int32")))
batching.primitive_batchers[_sound] = _batched
mlir.register_lowering(_sound, _lowered_elsewhere, cacheable=False)
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(_sound, _lowered, _platform, cacheable=False)


def watched(plan: Plan, watch: RunWatch, new: Stepped, *more: Alarm | None) -> Stepped:
    """One model's step, tied to the alarms. Using it raises or warns if the run does not train."""
    counters = new.state.counters
    zero = armed(*more, run_alarm(watch, counters))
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


def skip_alarm(
    plan: Plan, skipped: Array, grads: Gradients, slots: Sequence[Slots] | None = None
) -> Alarm | None:
    """Compiled code raises at a skip if the spec says so, but does not warn of one.

    `slots` are those from before the step, unless they were donated to it.
    """
    mode, is_traced = plan.spec.on_nonfinite, isinstance(skipped, jax.core.Tracer)
    if mode == "ignore" or (is_traced and mode != "raise"):
        return None

    def culprit() -> Array:
        if slots is None:
            return progress.first_not_finite(JaxOps(), plan, grads)
        return culprit_of(JaxOps(), plan, grads, slots)

    def report(values: tuple[np.ndarray, np.ndarray]) -> None:
        counts, culprits = np.broadcast_arrays(*values)
        progress.report_skip(plan, int(counts.max()), lambda: culprits.flat[counts.argmax()])

    due = (skipped if is_traced else np.asarray(skipped)) > 0
    return Alarm(
        due, report, (skipped, culprit() if is_traced or due else -1), lambda: Rank.ABOVE_EXPORT
    )


def report_skip(
    plan: Plan, skipped: Array, grads: Gradients, slots: Sequence[Slots] | None = None
) -> None:
    """Report a skip after a compiled step has returned. Inside one, `watched` costs less."""
    if not known(zero := armed(skip_alarm(plan, skipped, grads, slots))):
        # With no result to tie the alarm to, an effect that never runs has to keep it.
        jax.lax.cond(zero > 0, lambda: jax.debug.callback(lambda: None), lambda: None)
