"""The executor for a mesh, on which each matrix's products are made by one device only."""

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optiframe.base.ops import Array, Ops, known
from optiframe.plan.plan import Cohort, Plan
from optiframe.rules import Scalars, Slots
from optiframe.stages.base import Flags
from optiframe.state.tallies import Tallies
from optiframe.step import elementwise
from optiframe.step.dealing import ROUND_ELEMENTS
from optiframe.step.executor import ArrayExecutor, Job, ScalarRows
from optiframe_jax.step import exchange, sharding
from optiframe_jax.step.cutting import Cut
from optiframe_jax.step.following import following

_NOT_IN_A_TRACE = ("host_group", "sources", "sample", "forms")
"""The fields of a `Cohort` that only say which parameters it has and where their numbers are."""


def may_have_matrix_calls(cohort: Cohort) -> bool:
    """Only a trace can tell for certain, and it alone sees into code that is written for JAX."""
    return not cohort.records or any(x.use.calls - {"total"} for x in cohort.bindings.values())


def _chain(cohort: Cohort) -> Hashable:
    names = (x.name for x in dataclasses.fields(cohort) if x.name not in _NOT_IN_A_TRACE)
    return cohort.passed_on, *(getattr(cohort, name) for name in names)


def _family(name: str) -> exchange.Family:
    """Names that differ only in their numbers, and among those every fourth.

    The latter is for layers that have nothing but a number, and are split in alternating ways.
    """
    numbers = re.findall(r"\d+", name) or [0]
    return re.sub(r"\d+", "", name), int(numbers[-1]) % 4


class _Waiting(NamedTuple):
    """A parameter whose function has been cut, and what to do with the function's results."""

    family: exchange.Family
    arguments: Any
    done: Callable[[Any], None]


_Batches = dict[exchange.Kind, list[_Waiting]]


def _rounds(waiting: _Batches, devices: int) -> list[_Batches]:
    """A batch is divided only where each device has had as many matrices as the others."""
    rounds: list[_Batches] = []
    room = 0
    for kind, batch in waiting.items():
        batch, slices = sorted(batch, key=lambda x: x.family), kind.cut.slices or 1
        count = devices // math.gcd(devices, slices)
        for start in range(0, len(batch), count):
            some = batch[start : start + count]
            elements = math.ceil(len(some) * slices / devices) * kind.cut.elements // slices
            if not rounds or elements > room:
                rounds.append({})
                room = ROUND_ELEMENTS
            rounds[-1].setdefault(kind, []).extend(some)
            room -= elements
    return rounds


def _waiting_for(never: Array | None, arguments: Any) -> Any:
    """`arguments`, once the flag is known. On the CPU, XLA would drop an `optimization_barrier`."""
    if never is None:
        return arguments
    return jax.tree.map(
        lambda x: jnp.where(never, jnp.zeros_like(x), x) if x.ndim else x, arguments
    )


class OwnerExecutor(ArrayExecutor):
    """Holds back the parameters that have matrix operations, to share them out all together."""

    def __init__(
        self,
        xp: Ops,
        plan: Plan,
        params: Sequence[Array],
        slots: Sequence[Slots],
        tallies: Tallies,
        *,
        mesh: Any,
        specs: Sequence[Any],
    ) -> None:
        """`specs` has what is known of each parameter's sharding. A batch must have only one."""
        super().__init__(xp, plan, params, slots, tallies)
        self._mesh, self._specs = sharding.as_automatic(mesh), specs
        self._has_automatic_axes = bool(mesh.auto_axes)
        self._cuts: dict[Hashable, Cut] = {}
        self._waiting: _Batches = {}
        self._samples: list[tuple[int, Array]] = []
        self._by_slice = copy.copy(xp)
        self._by_slice.over_slices = self._over_slices  # type: ignore[method-assign]

    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        """A total of the changes, as for their global norm, needs the products too."""
        sums = super().totals(names, [x for x in jobs if not may_have_matrix_calls(x.cohort)])

        def add(shares: Scalars) -> None:
            sums.update({name: sums[name] + self.xp.real(x) for name, x in shares.items()})

        def shares(cohort: Cohort, *arguments: Any) -> Scalars:
            found = elementwise.shares(self._by_slice, cohort, *arguments)
            return {name: found[name] for name in names if name in found}

        for cohort, indices, scalars in jobs:
            if may_have_matrix_calls(cohort):
                self.start(cohort, indices, False, scalars.flags["applies"])
                rows = ScalarRows(self.xp, scalars.k, scalars.flags, jnp.zeros((), self.xp.wide))
                for position, index in enumerate(indices):
                    function = functools.partial(shares, cohort, self.plan.infos[index])
                    self._submit(tuple(names), function, cohort, index, *rows.at(position), add)
        self._run_waiting()
        return sums

    def update_at(self, cohort: Cohort, index: int, rows: ScalarRows, position: int) -> None:
        if not may_have_matrix_calls(cohort):
            super().update_at(cohort, index, rows, position)
            return
        xp, info, constraint = self._by_slice, self.plan.infos[index], self.constraints.get(index)
        p, old = self.read(index)

        def update(p: Array, g: Array, slots: Slots, k: Scalars, flags: Flags) -> Any:
            u = elementwise.update(xp, cohort, info, p, g, slots, k, flags, constraint)
            return u.change, u.param(xp), u.new

        def store(results: Any) -> None:
            change, param, new = results
            self.changes[index] = following(change, p)
            new = {name: following(x, old[name]) for name, x in new.items()}
            self.write(index, following(param, p), new)

        self._submit(constraint, update, cohort, index, *rows.at(position), store)

    def _take_sample(self, index: int, applies: Array) -> None:
        self._samples.append((index, applies))

    def finish(self) -> None:
        self._run_waiting()
        for index, applies in self._samples:
            super()._take_sample(index, applies)

    def _submit(
        self,
        purpose: Hashable,
        function: Callable[..., Any],
        cohort: Cohort,
        index: int,
        k: Scalars,
        flags: Flags,
        done: Callable[[Any], None],
    ) -> None:
        """See that `done` gets `function(p, g, slots, k, flags)`.

        Cohorts that differ only in their numbers, as under a layer-wise rate, share one trace.
        """
        fixed = [{name: x for name, x in each.items() if known(x)} for each in (k, flags)]
        traced = [{name: x for name, x in each.items() if not known(x)} for each in (k, flags)]
        p, slots = self.read(index)
        arguments = (p, self.grads[index], slots, *traced)
        types = (jax.tree.structure(arguments), self.xp.signature(arguments))
        form = elementwise.form(self.plan.infos[index])
        key = (purpose, _chain(cohort), form, types, *(tuple(each.items()) for each in fixed))
        if key not in self._cuts:
            self._cuts[key] = Cut(
                lambda p, g, s, k, flags: function(p, g, s, k | fixed[0], flags | fixed[1]),
                arguments,
            )
        kind = exchange.Kind(self._cuts[key], self._specs[index], self._has_split_slices(index))
        family = _family(self.plan.infos[index].name) if self._has_automatic_axes else ()
        self._waiting.setdefault(kind, []).append(_Waiting(family, arguments, done))

    def _has_split_slices(self, index: int) -> bool:
        """On automatic axes only the name can tell. A wrong guess changes no number."""
        info, spec = self.plan.infos[index], self._specs[index]
        if self._has_automatic_axes and re.search("expert|moe|ensemble", info.name, re.IGNORECASE):
            return bool(info.stacked)
        return any(spec[axis] for axis in info.axes[: info.stacked])

    def _run_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for kind in [kind for kind in waiting if not kind.cut.has_middle]:
            after = jax.jit(kind.cut.after)
            for each in waiting.pop(kind):
                each.done(after(each.arguments, []))
        never = None
        for batches in _rounds(waiting, self._mesh.size):
            never = self._run_round(batches, never)

    def _run_round(self, batches: _Batches, never: Array | None) -> Array:
        """`never` is the flag from the round before, and the result is that for the next."""
        arguments = {
            kind: [_waiting_for(never, x.arguments) for x in batch]
            for kind, batch in batches.items()
        }
        families = [[x.family for x in batch] for batch in batches.values()]
        sent = [list(map(jax.jit(kind.cut.before), each)) for kind, each in arguments.items()]
        returned, never = exchange.by_owners(self._mesh, list(batches), families, sent)
        for (kind, batch), arrays in zip(batches.items(), returned, strict=True):
            results = map(jax.jit(kind.cut.after), arguments[kind], arrays)
            for each, result in zip(batch, results, strict=True):
                each.done(result)
        return never

    def _over_slices(
        self, function: Callable[..., tuple[Array, ...]], arrays: Sequence[Array], at_once: bool
    ) -> Sequence[Array]:
        """Loop over the middle alone, so that the `Cut` of the stack finds its slices."""
        kinds = jax.eval_shape(lambda arrays: [x[0] for x in arrays], arrays)
        cut = Cut(functools.partial(function, self.xp), kinds)
        if not cut.has_middle:
            return self.xp.over_slices(function, arrays, at_once)
        returned = jax.lax.map(lambda sent: cut.middle(*sent), jax.vmap(cut.before)(arrays))
        return list(jax.vmap(cut.after)(arrays, returned))
