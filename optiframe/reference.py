"""The NumPy backend: the float64 reference that the others are compared with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe import trees
from optiframe.chain import Counters, ListStore, Plan, progress, run_step
from optiframe.driver import Driver, Snapshot, check_shape, member_shape
from optiframe.ops import NUMPY, Array
from optiframe.params import ParamInfo, describe_by_name
from optiframe.spec import Spec


def handles(params: Any) -> bool:
    leaves = trees.flatten(params).values()
    return all(isinstance(leaf, (np.ndarray, np.generic, float)) for leaf in leaves)


class ReferenceDriver(Driver):
    """Works on float64 copies, and runs the members of an ensemble one after another."""

    native = None

    def __init__(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> None:
        leaves = trees.flatten(params)
        self.members = members
        self.params = params
        self.assign(list(leaves.values()))
        infos = infos or [
            describe_by_name(name, member_shape(name, np.shape(leaf), members))
            for name, leaf in leaves.items()
        ]
        self._plan = Plan(spec, infos)
        self.plan.check_selectors()
        self._rate = self.plan.nominal_lr
        self._watch = progress.RateWatch(spec)
        self._counters = [self.plan.first_counters() for _ in range(members or 1)]
        self._slots = [
            [self.plan.first_slots(NUMPY, index, param) for index, param in enumerate(member)]
            for member in self._split(self.arrays())
        ]

    @property
    def plan(self) -> Plan:
        return self._plan

    def _split(self, arrays: Sequence[Array]) -> list[list[Array]]:
        if self.members is None:
            return [list(arrays)]
        return [[None if x is None else x[j] for x in arrays] for j in range(self.members)]

    def _join(self, values: Sequence[Array]) -> np.ndarray:
        return np.array(values[0] if self.members is None else values)

    def _join_all(self, members: Sequence[Sequence[Array]]) -> list[np.ndarray]:
        return [self._join(values) for values in zip(*members, strict=True)]

    def step(self, grads: Any, active: np.ndarray | None) -> None:
        if grads is None:
            raise TypeError("step needs the gradients; only torch keeps them on the parameters")
        grads = trees.align(grads, [info.name for info in self.plan.infos])
        grads = [None if g is None else np.asarray(g, np.float64) for g in grads]
        for info, g in zip(self.plan.infos, grads, strict=True):
            if g is not None:
                check_shape(info, g.shape, self.members, "gradient")
        params, skipped = self._split(self.arrays()), 0
        for j, member_grads in enumerate(self._split(grads)):
            store, counters = ListStore(params[j], self._slots[j]), self._counters[j]
            enabled = active is None or bool(active[j])
            with np.errstate(all="ignore"):
                tick = run_step(
                    NUMPY, self.plan, store, member_grads, counters, self._rate, enabled
                )
            params[j], self._slots[j] = store.params, store.slots
            counters.update(_to_python(tick.counters))
            skipped = counters["skipped"] if tick.skips else skipped
        self.assign(self._join_all(params))
        if skipped:
            progress.report_skip(self.plan, skipped)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        result = loss_fn(self.params, *args)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("NumPy cannot differentiate, so loss_fn must return (loss, gradients)")
        return result

    def arrays(self) -> list[Array]:
        return [np.array(leaf, np.float64) for leaf in trees.flatten(self.params).values()]

    def assign(self, arrays: Sequence[Array]) -> None:
        self.params = self.shaped([np.array(x, np.float64) for x in arrays])

    def averages(self) -> list[Array]:
        members = zip(self._split(self.arrays()), self._slots, strict=True)
        return self._join_all(
            [[self.plan.averaged(NUMPY, i, p, s[i]) for i, p in enumerate(ps)] for ps, s in members]
        )

    def shaped(self, arrays: Sequence[Array]) -> Any:
        return trees.unflatten(self.params, arrays)

    def counters(self) -> Counters:
        return {name: self._join([c[name] for c in self._counters]) for name in self._counters[0]}

    def advance(self, amounts: Mapping[str, int]) -> None:
        for counters in self._counters:
            counters.update(progress.advanced(counters, amounts))

    def resync(self) -> None:
        for params, slots in zip(self._split(self.arrays()), self._slots, strict=True):
            for index, param in enumerate(params):
                slots[index] |= dict.fromkeys(self.plan.following(index), param)

    def get_rate(self) -> float:
        return self._rate

    def set_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._watch.changed()
        self._rate = rate

    def snapshot(self) -> Snapshot:
        slots = [
            {name: self._join([member[name] for member in members]) for name in members[0]}
            for members in zip(*self._slots, strict=True)
        ]
        return Snapshot(self.counters(), slots)

    def restore(self, snapshot: Snapshot) -> None:
        def member(values: Mapping[str, np.ndarray], j: int) -> dict[str, np.ndarray]:
            return {name: x if self.members is None else x[j] for name, x in values.items()}

        for j in range(self.members or 1):
            self._counters[j] = _to_python(member(snapshot.counters, j))
            self._slots[j] = [
                {name: np.array(x, np.float64) for name, x in member(slots, j).items()}
                for slots in snapshot.slots
            ]


def _to_python(counters: Counters) -> Counters:
    return {name: progress.to_python(value) for name, value in counters.items()}
