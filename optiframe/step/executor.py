"""The `Executor` protocol for a step's work on arrays, and an executor for any array library."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from optiframe.base.ops import Array, Ops, known, known_zero
from optiframe.plan.plan import SAMPLE, Cohort, Plan
from optiframe.rules import Scalars, Slots
from optiframe.stages.base import Flags
from optiframe.state import compact, replacement
from optiframe.state.constraints import Constraints, for_any_dtype, imposed
from optiframe.state.tallies import Tallies, is_vector
from optiframe.step import elementwise
from optiframe.step.scalars import ParamScalars

_SHORT = 4096
"""The length up to which vectors are summed together if `Ops.can_join` them."""


class Rows(NamedTuple):
    """A sparse gradient: distinct row numbers and those rows' values."""

    indices: Array
    values: Array


Gradients = Sequence[Array | Rows | None]
"""A gradient, or None, for each parameter of the plan."""


class Job(NamedTuple):
    cohort: Cohort
    indices: Sequence[int]
    scalars: ParamScalars


class Executor(Protocol):
    """Does a step's work on arrays. `run_step` decides all, and calls the methods in this order.

    An executor that is not made from `elementwise` must list the stages that it computes, and
    leave any other cohort to one that is.
    """

    xp: Ops
    """The operations with which the step computes its scalars."""
    tallies: Tallies

    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        """Add each gradient of a trained parameter to this slot, where `active`."""

    def slot(self, slot: str, index: int) -> Array | None:
        """A parameter's slot, or None if the slot has not been made yet."""

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        """Take the gradients to update with. List each cohort, and its parameters that have one."""

    def square_sum(self) -> Array:
        """The sum of the squares of the gradients that `prepare` took."""

    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        """One of `totals.rounds`: these sums over the jobs' parameters. Nothing is updated."""

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        """Run the chain on these parameters, now or in `finish`."""

    def finish(self) -> None: ...

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        """Set this slot to zero, where `due`."""


class ArrayExecutor:
    """Updates one parameter at a time with `xp`. It collects new arrays and modifies none.

    A subclass that overrides `read` and `write` works in place. Only there may gradients be `Rows`.
    """

    keeps_changes = True

    def __init__(
        self, xp: Ops, plan: Plan, params: Sequence[Array], slots: Sequence[Slots], tallies: Tallies
    ) -> None:
        self.xp, self.plan, self.tallies = xp, plan, tallies
        self.params, self.slots = list(params), list(slots)
        self.changes: list[Array] = [None] * len(params)
        self.grads: Gradients = ()
        self.constraints: Constraints = {}
        self._updates: dict[Any, Callable[..., Any]] = {}
        self._found: dict[int, Array] = {}
        """The sampled elements of each parameter, from before its update."""

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        return self.params[index], self.slots[index]

    def write(self, index: int, param: Array | None, slots: Slots, rows: Array = None) -> None:
        self.params[index] = self.params[index] if param is None else param
        self.slots[index] = self.slots[index] | slots

    def elements(self, index: int) -> Array:
        """The sampled elements of a parameter, as they are now."""
        return replacement.elements(self.xp, self.plan.infos[index], self.read(index)[0])

    def constrain(self, constraints: Constraints) -> None:
        """Set the constraints that the step imposes. Call this before the step."""
        self.constraints = {
            index: for_any_dtype(self.xp, constraint, self.params[index])
            for index, constraint in constraints.items()
        }

    def add(self, slot: str, grads: Gradients, active: Array) -> None:
        for index in self.plan.trained:
            if grads[index] is not None:
                total = self.slot(slot, index)
                new = self.xp.where(active, total + self.xp.cast(grads[index], total), total)
                self.write(index, None, {slot: new})

    def slot(self, slot: str, index: int) -> Array:
        return self.read(index)[1][slot]

    def prepare(self, grads: Gradients) -> Sequence[tuple[Cohort, Sequence[int]]]:
        self.grads, cohorts = grads, self.plan.cohorts.items()
        return [(cohort, [i for i in every if grads[i] is not None]) for cohort, every in cohorts]

    def square_sum(self) -> Array:
        xp, squares = self.xp, []
        vectors: dict[Any, list[Array]] = {}
        for index in self.plan.trained:
            if (g := self.grads[index]) is None:
                continue
            values = xp.widen(g.values if isinstance(g, Rows) else g)
            is_short = not isinstance(g, Rows) and len(g.shape) == 1 and g.shape[0] <= _SHORT
            if is_short and xp.can_join(values):
                vectors.setdefault(values.dtype, []).append(values)
            else:
                squares.append(xp.real(xp.sum_squares(values)))
        joined = (xp.real(xp.sum_squares(xp.concatenate(each))) for each in vectors.values())
        return sum([*squares, *joined], 0.0)

    def totals(self, names: Sequence[str], jobs: Sequence[Job]) -> Scalars:
        xp, sums = self.xp, dict.fromkeys(names, 0.0)
        for cohort, indices, scalars in jobs:
            self.start(cohort, indices, False, scalars.flags["applies"])
            for position, index in enumerate(indices):
                (p, s), g, info = self.read(index), self.grads[index], self.plan.infos[index]
                k, flags = _picked(scalars.k, position), _picked(scalars.flags, position)
                shares = elementwise.shares(xp, cohort, info, p, g, s, k, flags)
                sums |= {
                    name: sums[name] + xp.real(shares[name]) for name in names if name in shares
                }
        return sums

    def update(self, cohort: Cohort, indices: Sequence[int], scalars: ParamScalars) -> None:
        flags = dict(scalars.flags)
        self.start(cohort, indices, flags.pop("first", False), flags["applies"])
        by_dtype: dict[Any, ScalarRows] = {}
        for position, index in enumerate(indices):
            if (dtype := self.params[index].dtype) not in by_dtype:
                like = self.xp.widen(self.xp.constant(0.0, dtype, self.params[index]))
                by_dtype[dtype] = ScalarRows(self.xp, scalars.k, flags, like)
            self.update_at(cohort, index, by_dtype[dtype], position)
            if index in self._found:
                self._take_sample(index, _at(flags["applies"], position))

    def update_at(self, cohort: Cohort, index: int, rows: "ScalarRows", position: int) -> None:
        """Under a compiler, parameters that are alike share one traced update."""
        g: Array = self.grads[index]
        if not self.xp.fuses or isinstance(g, Rows) or index in self.constraints:
            self.update_one(self.xp, cohort, index, *rows.at(position))
            return
        (p, slots), info = self.read(index), self.plan.infos[index]

        def update(p: Array, g: Array, slots: Slots, at: Array) -> Any:
            k, flags = rows.at_index(at)
            u = elementwise.update(self.xp, cohort, info, p, g, slots, k, flags)
            return u.change if self.keeps_changes else None, u.param(self.xp), u.new

        arguments = (p, g, slots, rows.index(position))
        if (
            key := (rows, elementwise.form(info), self.xp.signature(arguments))
        ) not in self._updates:
            self._updates[key] = self.xp.traced_once(update, arguments)
        self.changes[index], param, new = self._updates[key](*arguments)
        self.write(index, param, new)

    def update_one(self, xp: Ops, cohort: Cohort, index: int, k: Scalars, flags: Flags) -> None:
        g, info = self.grads[index], self.plan.infos[index]
        constraint = self.constraints.get(index)
        if isinstance(g, Rows):  # The rule runs on these rows only, and later stages on all rows.
            codes, (p, stored) = cohort.codes(info), self.read(index, g.indices)
            s = compact.decoded(xp, codes, stored, p)
            u = elementwise.descend(xp, cohort, info, p, g.values, s, k, flags["applies"])
            elementwise.settled(xp, cohort, u, p, flags["applies"])
            elementwise.encoded(xp, codes, u, k, stored)
            self.write(index, u.param(xp), u.new, g.indices)
            if not (constraint or cohort.having("after_rule")):
                return
            p, stored = self.read(index)
            u = elementwise.begun(xp, cohort, info, p, compact.decoded(xp, codes, stored, p))
            if constraint:
                u = imposed(xp, cohort, u, k, flags["applies"], constraint)
            elementwise.after_rule(xp, cohort, u, k, flags)
            elementwise.settled(xp, cohort, u, p, flags["applies"])
            elementwise.encoded(xp, codes, u, k, stored)
        else:
            p, s = self.read(index)
            u = elementwise.update(xp, cohort, info, p, g, s, k, flags, constraint)
        self.changes[index] = u.change
        self.write(index, None if known_zero(u.change) else u.param(xp), u.new)

    def start(self, cohort: Cohort, indices: Sequence[int], first: Array, applies: Array) -> None:
        """Start the slots of parameters that are new or were replaced.

        This runs ahead of the chain. Inside it, XLA would have to keep a copy of each old weight.
        """
        xp, replaced = self.xp, self.replaced(indices, applies)
        if known_zero(first) and not replaced:
            return
        held = [self.read(index) for index in indices]
        # A weight may be initialized outside its constraint.
        allowed = [self.constraints.get(index, lambda p: p) for index in indices]

        def started(position: int) -> Slots:
            index, (p, s) = indices[position], held[position]
            flags = {"first": _at(first, position), "replaced": replaced.get(index, False)}
            return elementwise.fresh_slots(xp, cohort, allowed[position](p), s, flags)

        def copies(every: Iterable[Slots]) -> tuple[Array, ...]:
            pairs = zip(held, every, strict=True)
            return tuple((s | new)[name] for (_, s), new in pairs for name in cohort.copies)

        for position, index in enumerate(indices):
            if index in replaced:  # Slots other than copies restart for free in the chain's pass.
                p, s = held[position]
                new = replacement.restarted_where(xp, cohort, p, s, replaced[index])
                self.write(index, None, {n: x for n, x in new.items() if n not in cohort.copies})
        if not cohort.copies:
            return
        counts = [xp.count(x) for x in (first, *replaced.values())]
        is_any: Array = True
        if xp.branches:
            is_any = sum(xp.sum(x) if is_vector(x) else x for x in counts) > 0
        values = iter(
            xp.cond(
                is_any,
                lambda: copies(map(started, range(len(held)))),
                lambda: copies([{}] * len(held)),
            )
        )
        for index in indices:
            self.write(index, None, {name: next(values) for name in cohort.copies})

    def replaced(self, indices: Sequence[int], applies: Array) -> dict[int, Array]:
        """For each parameter that keeps a sample, whether this update finds replaced weights."""
        xp, flags = self.xp, {}
        for position, index in enumerate(indices):
            if SAMPLE in self.slots[index]:
                now = self._found[index] = self.elements(index)
                rounding = replacement.precision(self.params[index].dtype)
                is_replaced = replacement.is_replaced(xp, self.slot(SAMPLE, index), now, rounding)
                flags[index] = xp.both(_at(applies, position), is_replaced)
        return flags

    def _take_sample(self, index: int, applies: Array) -> None:
        xp, old, dtype = self.xp, self.slot(SAMPLE, index), self.params[index].dtype
        earlier, before = old[..., replacement.LEFT], self._found.pop(index)
        new = replacement.taken(xp, earlier, before, self.elements(index), dtype)
        self.write(index, None, {SAMPLE: xp.where(applies, xp.cast(new, old), old)})

    def finish(self) -> None:
        pass

    def clear(self, slot: str, indices: Sequence[int], due: Array) -> None:
        for index in indices:
            total = self.slot(slot, index)
            self.write(index, None, {slot: self.xp.where(due, self.xp.full(None, 0, total), total)})


_Key = tuple[str, bool]
"""A name, and whether it names a flag. A rule's scalar may have the same name as a flag."""


class ScalarRows:
    """The scalars and flags of some parameters of a cohort, in the dtype of their arithmetic.

    For XLA, those that differ between the parameters go into a matrix with a row for each. An
    update reads its row at an index that the compiler does not know. So the updates of equal shapes
    are the same code and are compiled once, and none of them repeats the work on the scalars.
    """

    def __init__(self, xp: Ops, k: Scalars, flags: Flags, like: Array) -> None:
        self._xp = xp
        self._values: dict[_Key, Array] = {(name, False): xp.cast(x, like) for name, x in k.items()}
        self._values |= {(name, True): x for name, x in flags.items()}
        self._own = [name for name, x in self._values.items() if xp.fuses and is_vector(x)]
        self.matrix: Array = None
        if self._own:
            self.matrix = xp.lib.stack([xp.cast(self._values[n], like) for n in self._own], -1)
        shared = [n for n, x in self._values.items() if not (known(x) or is_vector(x))]
        if xp.fuses and shared:  # Shared scalars are read from a matrix too, but only once.
            row = xp.stack([xp.cast(self._values[name], like) for name in shared])
            self._values |= self._read(shared, xp.stack([row, -row]), self._pair(0, 1))

    def index(self, position: int) -> Array:
        count = 1 if self.matrix is None else self.matrix.shape[0]
        return self._pair(position % count, (position + 1) % count)

    def _pair(self, row: int, other: int) -> Array:
        """Make an index of two different rows. XLA would inline a single number into its reader."""
        return self._xp.constant(np.array([row, other], np.int32), None)

    def at(self, position: int) -> tuple[Scalars, Flags]:
        if self.matrix is None:
            return _split(_picked(self._values, position))
        return self.at_index(self.index(position))

    def at_index(self, index: Array) -> tuple[Scalars, Flags]:
        own = self._read(self._own, self.matrix, index) if self._own else {}
        return _split(self._values | own)

    def _read(self, keys: Sequence[_Key], matrix: Array, index: Array) -> dict[_Key, Array]:
        pairs = zip(keys, self._xp.unstack(self._xp.row(matrix, index)), strict=True)
        return {(name, is_flag): x > 0 if is_flag else x for (name, is_flag), x in pairs}


def _split(values: dict[_Key, Array]) -> tuple[Scalars, Flags]:
    k = {name: x for (name, is_flag), x in values.items() if not is_flag}
    return k, {name: x for (name, is_flag), x in values.items() if is_flag}


def _at(value: Array, position: int) -> Array:
    return value[position] if is_vector(value) else value


def _picked(values: dict[Any, Array], position: int) -> dict[Any, Array]:
    return {name: _at(x, position) for name, x in values.items()}
