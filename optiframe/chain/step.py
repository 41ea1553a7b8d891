"""One call of an optimizer, for any array library, eager or traced."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from optiframe.chain import elementwise
from optiframe.chain.elementwise import Moved
from optiframe.chain.plan import Cohort, Counters, Plan
from optiframe.chain.tick import Tick
from optiframe.ops import Array, Ops, known_zero
from optiframe.rules import Scalars, Slots


class Rows(NamedTuple):
    """A sparse gradient: distinct row numbers and those rows' values."""

    indices: Array
    values: Array


class Store(Protocol):
    """Where parameters and slots live. `rows` is given only for a `Rows` gradient."""

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]: ...

    def write(self, index: int, moved: Moved, rows: Array = None) -> None: ...


class ListStore:
    """A store for pure functions: it collects new arrays and changes none."""

    def __init__(self, params: Sequence[Array], slots: Sequence[Slots]) -> None:
        self.params, self.slots = list(params), list(slots)
        self.changes: list[Array] = [None] * len(params)

    def read(self, index: int, rows: Array = None) -> tuple[Array, Slots]:
        return self.params[index], self.slots[index]

    def write(self, index: int, moved: Moved, rows: Array = None) -> None:
        self.params[index], self.changes[index] = moved.param, moved.change
        self.slots[index] = self.slots[index] | moved.slots


def takes_rows(plan: Plan, index: int) -> bool:
    """Whether a sparse gradient may stay sparse. Otherwise the backend makes it dense."""
    cohort = plan.cohort_of[index]
    return cohort is not None and cohort.rule.lazy and plan.spec.accumulate == 1


def run_step(
    xp: Ops,
    plan: Plan,
    store: Store,
    grads: Sequence[Array | Rows | None],
    counters: Counters,
    rate: Array,
    active: Array = True,
) -> Tick:
    """Update `store` from one gradient per parameter. The new counters are in the result."""
    accumulating = plan.spec.accumulate > 1
    if all(g is None for g in grads):
        active = False
    sums: dict[int, Array] = {}
    seen: dict[int, Array] = {}
    for index, g in enumerate(grads):
        if plan.cohort_of[index] is None:
            continue
        if accumulating:
            sums[index], seen[index] = _accumulate(xp, store.read(index)[1], g, active)
        elif g is not None:
            sums[index] = g

    squares = {}
    if plan.needs_norm:
        values = {i: g.values if isinstance(g, Rows) else g for i, g in sums.items()}
        squares = {i: xp.real(xp.sum_squares(xp.widen(g))) for i, g in values.items()}
    tick = Tick(xp, plan, counters, [rate], sum(squares.values(), 0.0), active)

    for cohort, indices in plan.cohorts.items():
        k = tick.scalars(cohort)
        for index in filter(sums.__contains__, indices):
            g = sums[index]
            own = with_own_clip(plan, tick, k, squares.get(index))
            if isinstance(g, Rows):
                update_rows(xp, plan, cohort, index, store, g, own, tick)
                continue
            stored, slots = store.read(index)
            applies = xp.both(tick.applies, seen[index] > 0) if accumulating else tick.applies
            moved = elementwise.update(
                xp,
                plan.spec,
                cohort,
                plan.infos[index],
                stored,
                g,
                slots,
                own,
                tick.events,
                applies,
            )
            if accumulating:
                for name, value in (("accumulated", g), ("seen", seen[index])):
                    moved.slots[name] = xp.where(tick.due, xp.full(None, 0.0, value), value)
            store.write(index, moved)
    return tick


def with_own_clip(plan: Plan, tick: Tick, k: Scalars, square_sum: Array) -> Scalars:
    """`k` for one tensor: per-tensor clipping scales each gradient by its own norm."""
    clip = plan.spec.clip_norm
    return (
        k | {"gradient_scale": tick.gradient_scale(square_sum)} if clip and clip.per_tensor else k
    )


def update_rows(
    xp: Ops, plan: Plan, cohort: Cohort, index: int, store: Store, g: Rows, k: Scalars, tick: Tick
) -> None:
    """Descend in the given rows only. Lookahead and the average concern every row."""
    info, spec = plan.infos[index], plan.spec
    if known_zero(tick.applies):
        return
    stored, slots = store.read(index, g.indices)
    descent = elementwise.descend(xp, cohort, info, stored, g.values, slots, k, tick.applies)
    store.write(index, Moved(descent.param(xp), descent.change, descent.slots), g.indices)
    if spec.moving_average or not known_zero(tick.events.sync):
        stored, slots = store.read(index)
        still = elementwise.Descent(stored, 0.0, {})
        moved = elementwise.follow(
            xp, spec, cohort, info, still, slots, k, tick.events, tick.applies
        )
        store.write(index, moved)


def _accumulate(xp: Ops, slots: Slots, g: Array | None, active: Array) -> tuple[Array, Array]:
    """The running sum, and how many gradients it holds."""
    total, seen = slots["accumulated"], slots["seen"]
    if g is None:
        return total, seen
    return xp.where(active, total + xp.cast(g, total), total), xp.where(active, seen + 1, seen)
