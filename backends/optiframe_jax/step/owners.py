"""The executor for a mesh, on which each matrix's products are made by one device only."""

import copy
import functools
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
from optiframe.step.executor import ArrayExecutor, Job, ScalarRows
from optiframe_jax.step import exchange, sharding
from optiframe_jax.step.cutting import Cut


def may_have_matrix_calls(cohort: Cohort) -> bool:
    """Only a trace can tell for certain, and it alone sees into code that is written for JAX."""
    return not cohort.records or any(x.use.calls - {"total"} for x in cohort.bindings.values())


class _Waiting(NamedTuple):
    """A parameter whose function has been cut, and what to do with the function's results."""

    arguments: Any
    done: Callable[[Any], None]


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
        self._waiting: dict[exchange.Kind, list[_Waiting]] = {}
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
            self.changes[index] = sharding.following(change, p, info.name)
            new = {n: sharding.following(x, old[n], f"{info.name}.{n}") for n, x in new.items()}
            self.write(index, sharding.following(param, p, info.name), new)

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
        chain: tuple[Hashable, ...] = (
            cohort.rule,
            cohort.stages,
            cohort.passed_on,
            cohort.precision,
        )
        chain += (cohort.compensated, cohort.by_slice)
        types = (jax.tree.structure(arguments), self.xp.signature(arguments))
        form = elementwise.form(self.plan.infos[index])
        key = (purpose, chain, form, types, *(tuple(each.items()) for each in fixed))
        if key not in self._cuts:
            self._cuts[key] = Cut(
                lambda p, g, s, k, flags: function(p, g, s, k | fixed[0], flags | fixed[1]),
                arguments,
            )
        kind = exchange.Kind(self._cuts[key], self._specs[index], self._has_split_slices(index))
        self._waiting.setdefault(kind, []).append(_Waiting(arguments, done))

    def _has_split_slices(self, index: int) -> bool:
        """On automatic axes only the name can tell. A wrong guess changes no number."""
        info, spec = self.plan.infos[index], self._specs[index]
        if self._has_automatic_axes and re.search("expert|moe|ensemble", info.name, re.IGNORECASE):
            return bool(info.stacked)
        return any(spec[axis] for axis in info.axes[: info.stacked])

    def _run_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        shared, sent = [kind for kind in waiting if kind.cut.has_middle], []
        for kind in shared:
            before = jax.jit(kind.cut.before)
            sent.append([before(x.arguments) for x in waiting[kind]])
        results = exchange.by_owners(self._mesh, shared, sent) if shared else []
        returned = dict(zip(shared, results, strict=True))
        for kind, batch in waiting.items():
            after = jax.jit(kind.cut.after)
            for each, arrays in zip(batch, returned.get(kind, [[]] * len(batch)), strict=True):
                each.done(after(each.arguments, arrays))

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
