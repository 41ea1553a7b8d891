"""The variables that hold an optimizer's state, and what both Keras generations do with them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.chain import Plan, progress
from optiframe.ops import Array, Ops
from optiframe.params import ParamInfo
from optiframe.spec import Spec

AddVariable = Callable[[str, tuple[int, ...], str, float, Any], Any]
"""Makes a variable from its name, shape, dtype, fill value and the parameter it belongs to."""


def dtype_name(variable: Any) -> str:
    return str(getattr(variable.dtype, "name", variable.dtype))


def read(variable: Any) -> Array:
    """The current value of a Keras 3 variable or a `tf.Variable`."""
    value = variable.value
    value = value() if callable(value) else value
    if hasattr(value, "read_value"):
        return value.read_value()
    return value.detach() if hasattr(value, "detach") else value


def to_numpy(value: Array) -> np.ndarray:
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).cpu().numpy()
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


class State:
    """A plain object, since Keras would wrap dicts and lists that an optimizer holds itself.

    Slots that start as copies of the parameters are filled by the first update, because Keras
    builds optimizers before weights are loaded, and sometimes where no value can be read.
    """

    def __init__(
        self, spec: Spec, xp: Callable[[], Ops], wide: str, add: AddVariable, members: int | None
    ) -> None:
        self.spec, self.xp, self.members = spec, xp, members
        self._wide, self._add = wide, add
        self._lead = () if members is None else (members,)
        self.plan = Plan(spec, [])
        self.params: list[Any] = []
        self.slots: list[dict[str, Any]] = []
        self.counters: dict[str, Any] = {}
        self.rate = add("learning_rate", (), wide, self.plan.nominal_lr, None)
        self.waiting: list[np.ndarray] = []
        """Loaded values for the variables that `bind` will create."""
        self.swapped = False
        self._watch = progress.RateWatch(spec)

    def add_counters(self) -> None:
        for name, value in self.plan.first_counters().items():
            if name not in self.counters:
                dtype = "int" if isinstance(value, int) else self._wide
                self.counters[name] = self._add(
                    name.replace("@", "_"), self._lead, dtype, value, None
                )

    def bind(
        self, params: Sequence[Any], infos: Sequence[ParamInfo], key: Callable[[Any], Any]
    ) -> None:
        plan = Plan(self.spec, infos)
        plan.check_selectors()
        positions = {key(param): index for index, param in enumerate(params)}
        if len(positions) != len(params):
            raise ValueError("a variable is listed twice; pass tied weights once")
        for info, param in zip(infos, params, strict=True):
            if "float" not in dtype_name(param) or getattr(param, "overwrite_with_gradient", False):
                raise TypeError(f"{info.name} is not an ordinary floating-point variable")
        self.plan, self.params, self._key, self._positions = plan, list(params), key, positions
        self.add_counters()
        for index, param in enumerate(params):
            dtype = "float64" if dtype_name(param) == "float64" else "float32"
            own = {}
            for name, slot in plan.slots(index).items():
                shape = tuple(param.shape) if slot.shape is None else self._lead + slot.shape
                fill = 0.0 if slot.start == "param" else float(slot.start)
                own[name] = self._add(
                    f"{name}_{index}", shape, dtype, fill, param if slot.shape is None else None
                )
            self.slots.append(own)

    def position(self, variable: Any) -> int:
        position = self._positions.get(self._key(variable))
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
        if self.swapped:
            raise RuntimeError("the optimizer cannot step inside `with optimizer.averaged()`")
        if all(grad is None for grad in grads):
            raise ValueError("no gradients provided for any variable")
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

    def fill_copies_if_unstarted(self) -> None:
        if not np.any(to_numpy(read(self.counters["step"]))):
            for index, name in self.plan.copies():
                self._copy_param(index, name)

    def _copy_param(self, index: int, name: str) -> None:
        xp = self.xp()
        self.slots[index][name].assign(xp.copy(xp.widen(read(self.params[index]))))

    def set_rate(self, value: Any) -> None:
        if callable(value):
            raise TypeError("put the schedule in the spec's lr; learning_rate takes a number")
        rate = progress.checked_rate(value)
        if np.float32(rate) != np.float32(to_numpy(read(self.rate))):
            self._watch.changed()
        self.rate.assign(np.array(rate, self._wide))

    def metrics(self) -> dict[str, Any]:
        values = progress.metrics(self.counters)
        return {name: progress.to_python(to_numpy(read(x))) for name, x in values.items()}

    def advance(self, amounts: Mapping[str, Array]) -> None:
        values = {name: read(self.counters[name]) for name in self.counters}
        if hasattr(values["step"], "ref"):  # TensorFlow adds no int32 tensor to an int64 one.
            amounts = {
                n: self.xp().cast(x, values["step"]) if hasattr(x, "ref") else x
                for n, x in amounts.items()
            }
        for name, value in progress.advanced(values, amounts).items():
            self.counters[name].assign(value)

    def resync(self) -> None:
        if self.swapped:
            raise RuntimeError("resync cannot be used inside `with optimizer.averaged()`")
        for index in range(len(self.params)):
            for name in self.plan.following(index):
                self._copy_param(index, name)

    def averages(self) -> list[Array]:
        self.fill_copies_if_unstarted()
        xp = self.xp()
        return [
            xp.copy(
                self.plan.averaged(xp, index, read(param), {n: read(x) for n, x in slots.items()})
            )
            for index, (param, slots) in enumerate(zip(self.params, self.slots, strict=True))
        ]

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        if not self.params and np.any(self.metrics()["step"]):
            raise RuntimeError(
                "the optimizer was loaded but does not know its variables yet; "
                "call optimizer.build(model.trainable_variables) first"
            )
        plan = self.plan if self.params else Plan(self.spec, [ParamInfo.of_bare("", ())])
        plan.require_average()
        if self.swapped:
            yield
            return
        xp = self.xp()
        training, averages = [xp.copy(read(param)) for param in self.params], self.averages()
        self.swapped = True
        try:
            for param, average, old in zip(self.params, averages, training, strict=True):
                param.assign(xp.cast(average, old))
            yield
        finally:
            for param, old in zip(self.params, training, strict=True):
                param.assign(old)
            self.swapped = False


class StateMethods:
    """What optiframe adds to a Keras optimizer of either generation."""

    _held: State

    @property
    def spec(self) -> Spec:
        return self._held.spec

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        return self._held.metrics()

    def advance(self, *, timesteps: Array = 0, episodes: Array = 0, tokens: Array = 0) -> None:
        """Add to the counts that schedules may use as their unit."""
        self._held.advance({"timesteps": timesteps, "episodes": episodes, "tokens": tokens})

    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        self._held.resync()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        return self._held.averaged()
