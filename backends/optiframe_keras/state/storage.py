"""An optimizer's state in Keras's or TensorFlow's variables."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.base.ops import Array, Ops
from optiframe.base.versions import STATE_FORMAT
from optiframe.errors import CheckpointError, OptiframeWarning, listed
from optiframe.params import ParamInfo
from optiframe.params.places import Places
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, SEEN, Counters, Plan
from optiframe.plan.treatment import changed_by_pins
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe.state import life, progress
from optiframe.state.constraints import ConstrainedStorage, Constraints
from optiframe.state.storage import Pin
from optiframe.state.table import as_typed, from_table, read_table, to_table
from optiframe.state.tallies import STAMP, Columns
from optiframe.state.written import Settings, Written
from optiframe_keras.state import polling
from optiframe_keras.state.variables import (
    LATE_COUNTERS,
    Counts,
    dtype_name,
    has_lost_its_value,
    read,
    write,
)

AddVariable = Callable[[str, tuple[int, ...], str, Any, Any], Any]
"""Makes a variable from its name, shape, dtype, fill value and the parameter it belongs to."""
FORMAT, PINNED = "format", "is_pinned"
"""The variable that holds the state's format, and one that only a state with pinned roles has."""
FORMAT_DTYPE, PINNED_DTYPE = "uint8", "int8"
"""Saved values have no names, so no other variable has either of these dtypes."""
SAVED_WHILE_AVERAGED = (
    "a model that is saved or copied inside `with optimizer.averaged()` has the averaged weights "
    "and not the training weights, so its run cannot be resumed from there"
)
STEP_WHILE_AVERAGED = (
    "a compiled step cannot be used inside `with optimizer.averaged()`, in this thread or another, "
    "and its update was not applied. To evaluate while training goes on, read optimizer.average."
)


class KerasStorage(ConstrainedStorage):
    """Holds the state outside the optimizer, where Keras does not wrap its dicts and lists.

    Keras saves variables by position, so the order in which they are made is part of the format.
    """

    host_count = 0
    """How many variables the optimizer makes for itself when it is built, ahead of `bind`."""
    waiting_format, waits_for_pins = STATE_FORMAT, False
    """The format of a state that was loaded before `bind`, and whether it needs pinned roles."""
    was_spec_compared = True
    """False until the spec of the `waiting` values has been compared with this optimizer's."""
    of_wrapper: Sequence[tuple[Any, np.ndarray]] = ()
    """A wrapper's variables with their saved values, until ours have been loaded."""
    restore: Any = None
    """A `tf.train.Checkpoint`'s restore, kept until all the variables that it fills exist."""
    named_values: Mapping[str, np.ndarray] = {}
    """Values that wait for `bind` by name. They come from Keras 2's checkpoints."""
    stand_ins: Mapping[str, Any] = {}
    """Temporary variables through which a checkpoint saves values that have no variable yet."""
    holder: Any = None
    """The object whose children are the `stand_ins`. It replaces Keras 3's list of variables."""
    shows_applied_rate = False
    """Whether `learning_rate` reads as the last update's rate, and not as the nominal one."""
    is_driven = False
    """Whether `optiframe.Optimizer` is making the step, and so follows the buffers."""
    _counts_at_swap: dict[str, np.ndarray] | None = None
    _is_lent = False

    def __init__(
        self,
        spec: Spec,
        ops: Callable[[], Ops],
        wide: str,
        add: AddVariable,
        rebind: Callable[[Sequence[ParamInfo]], None],
        members: int | None,
        step: Any = None,
    ) -> None:
        """`step` is a variable that the optimizer has for the count already. `rebind` drops the
        variables that `bind` made, and calls it again with other descriptions."""
        self._rebind = rebind
        self.is_compiled_in = False
        """Whether a traced graph holds this storage's variables and plan."""
        self.members, self._ops, self._wide, self._add = members, ops, wide, add
        spec, self.rate_source = polling.taken_out(spec)
        self.plan = Plan(spec, [])
        self.params: list[Any] = []
        self.slots: list[dict[str, Any]] = []
        self.counts = Counts({} if step is None else {"step": step}, {})
        self.rate = add("learning_rate", (), wide, self.plan.nominal_lr, None)
        self.table: Any = None
        """The written settings other than the rate, once the optimizer is built."""
        self.early_settings: Settings = {}
        """The written settings while there is no table."""
        self.iterations: Any = None
        """The optimizer's `iterations`, if it is a separate variable that mirrors the count."""
        self.count_variables: list[Any] = []
        """The counters and tallies that `bind` makes after the slots, and before the table."""
        self.optional: dict[str, list[Any]] = {}
        """By name, the variables after the table. A saved state may lack them."""
        self.waiting: list[np.ndarray] = []
        """Loaded values for the variables that `bind` will create."""
        self._watch = progress.RateWatch(spec)
        first = self.plan.first_counters()
        self._add_counters({name: x for name, x in first.items() if name not in LATE_COUNTERS})
        self.format = add(FORMAT, (), FORMAT_DTYPE, STATE_FORMAT, None)

    @property
    def xp(self) -> Ops:  # type: ignore[override]
        xp = self._ops()
        xp.narrow = dtype_name(self.counts.counters["step"]) == "int32"
        return xp

    def _add_counters(self, first: Counters) -> list[Any]:
        for name, value in first.items():
            if name not in self.counts.counters:
                dtype = "int" if type(value) is int else self._wide
                variable = self._add(name, self.lead, dtype, value, None)
                self.counts.counters[name] = variable
        return [self.counts.counters[name] for name in first]

    def bind(
        self,
        params: Sequence[Any],
        infos: Sequence[ParamInfo],
        key: Callable[[Any], Any],
        add_tally: Callable[[Any, str, float], Any] | None = None,
    ) -> None:
        """Create the state for `params`. With `add_tally`, each gets its own tally variables."""
        plan = Plan(self.plan.spec, infos, dtypes=list(map(dtype_name, params)))
        if not self.params:
            plan.check_selectors()
        plan.require_unmoved(self.early_settings)
        positions = {key(param): index for index, param in enumerate(params)}
        if len(positions) != len(params):
            raise ValueError("a variable is listed twice; pass tied weights once")
        for info, param in zip(infos, params, strict=True):
            if "float" not in dtype_name(param):
                raise TypeError(f"{info.name} is not a floating-point variable")
        self.plan, self.params, self.key, self._positions = plan, list(params), key, positions
        self.slots, self.stand_ins, self.holder = [], {}, None
        seen: list[Any] = [None] * len(params)
        for index, param in enumerate(params):
            dtype = "float64" if dtype_name(param) == "float64" else "float32"
            self.slots.append({})
            for name in plan.required_slots(index):
                slot = plan.slots(index)[name]
                shape = tuple(param.shape) if slot.shape is None else self.lead + slot.shape
                fill: Any = 0.0 if slot.start == "param" else slot.start
                fill = fill.values() if isinstance(fill, Places) else float(fill)
                owner = param if slot.shape is None else None
                stored = slot.dtype or dtype
                self.slots[index][name] = self._add(f"{name}_{index}", shape, stored, fill, owner)
            if SEEN in plan.first_tallies(index):
                seen[index] = self._add(f"{SEEN}_{index}", self.lead, dtype, 0.0, None)

        self.count_variables = self._add_counters({"step_high": 0, STAMP: 0})
        for name, first in plan.first_columns.items():
            if name == SEEN:
                self.counts.tallies[name] = seen
            elif add_tally:
                pairs = zip(params, first.tolist(), strict=True)
                self.counts.tallies[name] = [add_tally(param, name, x) for param, x in pairs]
                self.count_variables += self.counts.tallies[name]
            else:
                dtype, shape = (
                    "int" if first.dtype.kind == "i" else self._wide,
                    self.lead + first.shape,
                )
                self.counts.tallies[name] = self._add(f"tally_{name}", shape, dtype, first, None)
                self.count_variables.append(self.counts.tallies[name])
        table = self.early_table()
        self.table = self._add("written_settings", table.shape, self._wide, table, None)
        self._add_optional()

    def _add_optional(self) -> None:
        plan = self.plan
        self.optional = {PINNED: [], REMAINDER: [], IN_A_ROW: [], SAMPLE: []}
        if plan.is_pinned:
            self.optional[PINNED].append(self._add(PINNED, (), PINNED_DTYPE, 1, None))
        for index in filter(plan.compensated, plan.trained):
            name, param = f"{REMAINDER}_{index}", self.params[index]
            self.slots[index][REMAINDER] = self._add(name, tuple(param.shape), "int16", 0, param)
            self.optional[REMAINDER].append(self.slots[index][REMAINDER])
        self.optional[IN_A_ROW] = self._add_counters({IN_A_ROW: 0})
        for index in plan.trained:
            if slot := plan.slots(index).get(SAMPLE):
                name, param = f"{SAMPLE}_{index}", self.params[index]
                dtype = "float64" if dtype_name(param) == "float64" else "float32"
                shape = self.lead + (slot.shape or ())
                self.slots[index][SAMPLE] = self._add(name, shape, dtype, 0.0, param)
                self.optional[SAMPLE].append(self.slots[index][SAMPLE])

    @property
    def after_slots(self) -> list[Any]:
        """The variables that `bind` makes after the slots, in their order."""
        optional = (variable for each in self.optional.values() for variable in each)
        return [*self.count_variables, self.table, *optional] if self.params else []

    def early_table(self) -> np.ndarray:
        return to_table(self.plan, self.early_settings, self.lead)

    def redescribe(self, infos: Sequence[ParamInfo], pin: Pin | None = None) -> None:
        if self.is_compiled_in:
            pinned = self.plan.infos if self.plan.is_pinned else infos
            raise CheckpointError(
                "this state was saved with other roles or layouts for "
                f"{listed(changed_by_pins(self.plan.spec, pinned))}, but a compiled step holds "
                "those of this optimizer. Load it into a new optimizer, before the first step."
            )
        self.early_settings = from_table(self.plan, self.to_numpy(read(self.table)))
        early = {n: x for n, x in self.counts.counters.items() if n not in LATE_COUNTERS}
        self.counts = Counts(early, {})
        self._rebind(infos)

    def has(self, variable: Any) -> bool:
        return bool(self.params) and self.key(variable) in self._positions

    def position(self, variable: Any) -> int:
        position = self._positions.get(self.key(variable))
        if position is None:
            raise ValueError(
                f"{variable.name} is not one of the variables that this optimizer was built with. "
                "Make one optimizer per model, or call build() with all variables first."
            )
        return position

    def in_order(self, grads: Sequence[Array], variables: Sequence[Any]) -> list[Array]:
        """One gradient for each bound variable, None where none was given."""
        if len(grads) != len(variables):
            raise ValueError(f"got {len(grads)} gradients for {len(variables)} variables")
        life.require_training_weights(self, "step")
        if all(grad is None for grad in grads):
            raise ValueError("No gradients provided for any variable.")
        if len(variables) == len(self.params) and all(
            a is b for a, b in zip(variables, self.params, strict=True)
        ):
            return list(grads)
        ordered: list[Array] = [None] * len(self.params)
        for grad, variable in zip(grads, variables, strict=True):
            position = self.position(variable)
            if ordered[position] is not None:
                raise ValueError(f"{variable.name} is listed twice; sum its gradients first")
            ordered[position] = grad
        return ordered

    def constraints(self) -> Constraints:
        every = ((index, self.params[index].constraint) for index in self.plan.trained)
        return {index: constraint for index, constraint in every if constraint is not None}

    def assign(self, variable: Any, value: Array) -> None:
        write(self.xp, variable, value)

    def read_params(self) -> list[Array]:
        return list(map(read, self.params))

    def write_params(self, values: Iterable[Array]) -> None:
        for variable, value in zip(self.params, values, strict=True):
            self.assign(variable, value)

    def keep_params(self) -> list[Array]:
        counters = self.read_counters()
        counts = {n: self.xp.readable(counters[n]) for n in ("step", IN_A_ROW)}
        self._counts_at_swap = None
        if counts["step"] is not None:  # On torch the counts share the variables' memory.
            self._counts_at_swap = {name: np.array(x) for name, x in counts.items()}
        return super().keep_params()

    def lend_params(self, values: Sequence[Array]) -> None:
        """Swap `values` in. Python never sees a compiled step run, so `IN_A_ROW` is set to -1, and
        a step that finds it negative does nothing but set it to -2."""
        self._is_lent = True
        if self._counts_at_swap:
            self.write_counters({IN_A_ROW: np.full(self.lead, -1)})
        self.write_params(values)

    def return_params(self, kept: Sequence[Array]) -> None:
        if not self._is_lent:
            return
        self.write_params(kept)
        has_stepped = False
        if before := self._counts_at_swap:
            now = {name: self.to_numpy(read(self.counts.counters[name])) for name in before}
            has_stepped = bool(np.any(now[IN_A_ROW] < -1) or np.any(now["step"] != before["step"]))
            self.write_counters({IN_A_ROW: before[IN_A_ROW]})
        self._is_lent = False
        if has_stepped:
            self.swapped, self.swapped_by = False, None  # The error skips the caller's cleanup.
            self.swap_ended.notify_all()
            raise RuntimeError(STEP_WHILE_AVERAGED)

    def warn_if_averaged(self) -> None:
        """Only warn: Keras saves and copies by one path, and people do export the average."""
        if self.swapped:
            warnings.warn(SAVED_WHILE_AVERAGED, OptiframeWarning, stacklevel=2)

    def read_slots(self, index: int) -> Slots:
        return {name: read(variable) for name, variable in self.slots[index].items()}

    def write_slots(self, index: int, slots: Slots) -> None:
        for name, value in slots.items():
            self.assign(self.slots[index][name], value)

    def read_counters(self) -> Counters:
        counters = {name: read(variable) for name, variable in self.counts.counters.items()}
        if self._is_lent and self._counts_at_swap:
            counters[IN_A_ROW] = self.xp.convert(self._counts_at_swap[IN_A_ROW], counters[IN_A_ROW])
        elif IN_A_ROW not in counters:  # `build` creates this counter.
            counters[IN_A_ROW] = counters["step"] * 0
        return counters

    def write_counters(self, counters: Counters) -> None:
        for name, value in counters.items():
            self.assign(self.counts.counters[name], value)
        if "step" in counters and self.iterations is not None:
            self.assign(self.iterations, np.max(counters["step"]))

    def read_tallies(self) -> Columns:
        return self.counts.read(self.xp, self.plan)[1]

    def write_tallies(self, columns: Columns) -> None:
        counters = {name: read(self.counts.counters[name]) for name in ("step", "step_high")}
        for variable, value in self.counts.writes(self.xp, counters, columns):
            self.assign(variable, value)

    def read_settings(self) -> list[Settings]:
        rate, settings = self.to_numpy(read(self.rate)), dict(self.early_settings)
        if self.table is not None:
            settings = from_table(self.plan, self.to_numpy(read(self.table)))
        if rate != np.array(self.plan.nominal_lr, rate.dtype):
            settings.setdefault("lr", as_typed(rate) if rate.itemsize < 8 else float(rate))
        return [settings]

    def write_settings(self, settings: Sequence[Settings]) -> None:
        rest = dict(settings[0])
        if not np.ndim(rest.get("lr", 0.0)):  # The table has a rate only if the members' differ.
            self._assign_rate(rest.pop("lr", self.plan.nominal_lr))
        if self.table is None:
            self.early_settings = rest
        else:
            self.table.assign(to_table(self.plan, rest, self.lead).astype(self._wide))

    def traced_settings(self) -> Written | None:
        xp, rate = self.xp, read(self.rate)
        if xp.readable(rate) is not None:
            return None
        if self.table is None:
            return Written(self.early_settings | {"lr": rate})
        return read_table(xp, self.plan, read(self.table), rate)

    @contextlib.contextmanager
    def in_sight(self) -> Iterator[None]:
        """Keras compiles its training step, which would hide the gradients."""
        with contextlib.ExitStack() as stack:
            self._require_values()
            if (jax := sys.modules.get("jax")) and isinstance(self.rate.value, jax.Array):
                stack.enter_context(jax.disable_jit())
            elif tf := sys.modules.get("tensorflow"):
                stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
                tf.config.run_functions_eagerly(True)
            yield
        self._require_values()

    def _require_values(self) -> None:
        if has_lost_its_value(self.rate):
            raise RuntimeError(
                "on JAX, fit holds the variables' values. In a callback, read self.model just "
                "before watch begins and before it ends, which makes Keras hand them back."
            )

    def write_rate(self, value: Any) -> None:
        """Set every member's rate. A callable is polled each step, until a number is written."""
        if callable(value):
            polling.check(self.plan.spec, value)
            self.rate_source = value
            return
        self._assign_rate(value)
        self.rate_source = None
        if self.members:
            self.write_settings([self.read_settings()[0] | {"lr": float(value)}])

    def poll_rate(self) -> None:
        if self.rate_source is not None:
            value = polling.value(self.rate_source, self.counts.counters["step"])
            if isinstance(value, (int, float)):
                value = np.array(progress.checked_rate(value), self._wide)
            self.assign(self.rate, read(value) if hasattr(value, "assign") else value)

    def _assign_rate(self, value: Any) -> None:
        rate = progress.checked_rate(value)
        self._watch.written(np.float32(self.to_numpy(read(self.rate))), np.float32(rate))
        self.rate.assign(np.array(rate, self._wide))
