"""Runs a copy of any Keras optimizer for `compare`, on stand-ins for a model's variables."""

import contextlib
import copy
import functools
import importlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from optiframe.backend.comparing import (
    WATCHED,
    Counts,
    Running,
    StandIns,
    changed_numbers,
    python_numbers,
)
from optiframe.base import trees
from optiframe.dialects import curves
from optiframe.dialects.libraries import keras_configs
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params.infer import words
from optiframe.spec import Spec
from optiframe_keras.driver import variables_of
from optiframe_keras.interop import reading
from optiframe_keras.step.precision import precision

_EAGER = 60
"""Compiling takes about as long as this many eager steps."""
_EXCLUSIONS = ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")
_MAKE_IT = "Pass a function without arguments that makes a new one."


def held_by(optimizer: Any) -> Any:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not getattr(optimizer, "_exclude_from_weight_decay", None):
        return None
    return list(getattr(optimizer, "_trainable_variables", ())) or None


@contextlib.contextmanager
def running(given: Any, stand_ins: StandIns) -> Iterator[Running]:
    given = getattr(given, "inner_optimizer", given)  # A LossScaleOptimizer only undoes its scale.
    is_keras_3 = isinstance(given, keras.optimizers.Optimizer) and hasattr(keras, "ops")
    on_tensorflow = not is_keras_3 or keras.backend.backend() == "tensorflow"
    with precision("float64"):
        pairs = zip(stand_ins.infos, stand_ins.weights, strict=True)
        variables = [_variable(info.name, x, is_keras_3) for info, x in pairs]
        tensor = keras.ops.array if is_keras_3 else importlib.import_module("tensorflow").constant
        _refuse_functions(given)
        made = stand_ins.make() if stand_ins.make else given
        made = getattr(made, "inner_optimizer", made)
        optimizer = _copied(given) if made is given else made
        _exclude_alike(given, optimizer, stand_ins, variables)
        spec, is_ours = _spec(optimizer, variables, tensor), hasattr(optimizer, "spec")
        for name, value in vars(optimizer).items():
            if type(value) is float and not is_ours:  # Keras would pass it through float32.
                vars(optimizer)[name] = np.float64(value)
        for layer in _wrapped(optimizer):
            if type(layer).__name__ == "SWA" and keras_configs.is_stock(type(layer)):
                # Addons' SWA fails in float64. Its average is compared as its settings tell it.
                layer.average_op = lambda var, average_var, *_: average_var
        trained = [i for i, x in enumerate(stand_ins.infos) if x.name not in stand_ins.untrained]
        if is_ours and is_keras_3:
            optimizer.build([variables[i] for i in trained], [stand_ins.infos[i] for i in trained])

        compiles = on_tensorflow and stand_ins.steps > _EAGER
        run = _Run(optimizer, variables, trained, tensor, spec is None, compiles)
        if optimizer is not made and int(given.iterations.numpy()):
            run.is_copy_of_stepped = True
        yield Running(
            run.step,
            run.weights,
            spec,
            *_label(given),
            rounding=float(np.finfo(np.float64 if on_tensorflow else np.float32).eps),
            is_whole=spec is not None,
            averaging=_averaging(optimizer),
            skip=run.skip,
            advance=optimizer.advance if is_ours else None,
        )


def _wrapped(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that Addons wraps in it."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "_optimizer", None)


def _refuse_functions(optimizer: Any) -> None:
    """A function without arguments reads the training loop's count, which no copy would move."""
    schedule = keras.optimizers.schedules.LearningRateSchedule
    if hasattr(optimizer, "spec"):
        return
    for layer in _wrapped(optimizer):
        rate = {"learning_rate": vars(layer).get("_learning_rate")}
        for name, value in getattr(layer, "_hyper", rate).items():
            if callable(value) and not isinstance(value, schedule):
                raise ValueError(
                    f"{type(layer).__name__}'s {name} is a function without arguments, so its "
                    "later values are not known. Write it as a LearningRateSchedule, or a number."
                )


def _averaging(optimizer: Any) -> Spec | None:
    """A spec with the optimizer's moving average, which even a subclass leaves to Keras."""
    if not hasattr(optimizer, "use_ema"):
        return None
    keywords = {key: getattr(optimizer, key) for key in ("use_ema", "ema_momentum")}
    if not hasattr(keras, "ops"):
        keywords["is_legacy_optimizer"] = False
    return Spec({"dialect": "keras", "name": "SGD", **keywords})


def _variable(name: str, value: np.ndarray, is_keras_3: bool) -> Any:
    *layers, leaf = words.parts(name)
    if not is_keras_3:
        return importlib.import_module("tensorflow").Variable(value, name="/".join([*layers, leaf]))
    with contextlib.ExitStack() as scopes:
        for layer in layers:
            scopes.enter_context(keras.name_scope(layer))
        return keras.Variable(keras.ops.array(value, "float64"), dtype="float64", name=leaf)


def _spec(optimizer: Any, variables: Sequence[Any], tensor: Callable[..., Any]) -> Spec | None:
    """The optimizer's reading. A user's own schedule becomes a function, which runs far quicker."""
    holder, key = _place_of_rate(optimizer)
    rate, schedules = holder.get(key), keras.optimizers.schedules
    if not isinstance(rate, schedules.LearningRateSchedule) or keras_configs.is_stock(type(rate)):
        return _read(optimizer, variables)
    holder[key] = schedules.PolynomialDecay(1.0, 2, 0.0)
    try:
        spec = _read(optimizer, variables)
    finally:
        holder[key] = rate
    if spec is None or spec.groups or [curves.value_at(spec.lr, n) for n in (0, 1)] != [1, 0.5]:
        return None  # The optimizer has a decay or a warm-up of its own on top.
    at = functools.cache(lambda count: float(rate(tensor(count, "int64"))))
    return Spec(spec.to_dict() | {"lr": lambda count: at(int(count))})


def _read(optimizer: Any, variables: Sequence[Any]) -> Spec | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OptiframeWarning)  # The run shows what it does.
            return reading.read(optimizer, None, SimpleNamespace(trainable_variables=variables))
    except SpecError:
        return None


def _label(given: Any) -> tuple[str, str | None]:
    cls = type(given)
    if isinstance(spec := getattr(given, "spec", None), Spec):
        return f"optiframe's {spec.name} on Keras", None
    if not keras_configs.is_stock(cls):
        return cls.__name__, None
    if "addons" in cls.__module__:
        return f"Addons' {cls.__name__}", "tfa"
    if hasattr(given, "use_ema"):
        return f"Keras's {cls.__name__}", "keras"
    return f"Keras 2's legacy {cls.__name__}", "keras2"


class _Run:
    """Steps eagerly at first, and compiled once it is known that Python keeps no count."""

    is_copy_of_stepped = False

    def __init__(
        self,
        optimizer: Any,
        variables: Sequence[Any],
        trained: Sequence[int],
        tensor: Callable[..., Any],
        is_foreign: bool,
        compiles: bool,
    ) -> None:
        self._optimizer, self._trained, self._tensor = optimizer, trained, tensor
        self._all_variables, self._variables = variables, [variables[i] for i in trained]
        self._is_foreign, self._compiles, self._steps = is_foreign, is_foreign and compiles, 0
        self._apply: Callable[[Sequence[Any]], None] = self._apply_eagerly
        self._counts = Counts(lambda: {at: x.numpy().item() for at, x in self._scalars().items()})
        self._has_hidden_state = False
        self._weights: list[np.ndarray] | None = None
        """The weights that the last compiled step returned."""

    def weights(self) -> list[np.ndarray]:
        return self._weights or [x.numpy() for x in self._all_variables]

    def _apply_eagerly(self, grads: Sequence[Any]) -> None:
        tensors = [self._tensor(x, "float64") if isinstance(x, np.ndarray) else x for x in grads]
        self._optimizer.apply_gradients([*zip(tensors, self._variables, strict=True)])

    def step(self, grads: Sequence[np.ndarray]) -> None:
        is_watched = self._steps < WATCHED and self._is_foreign
        before = self._python_numbers() if is_watched else {}
        self._apply([grads[i] for i in self._trained])
        if is_watched and (changed := changed_numbers(before, self._python_numbers())):
            self._has_hidden_state |= self._steps > 0  # The first step builds the optimizer.
            counts = [path for path in changed if before.get(path)]
            if counts and self.is_copy_of_stepped and not self._steps:
                raise ValueError(
                    f"{type(self._optimizer).__name__} has been stepped, and the first value of "
                    f"its {counts[0]} is not known. {_MAKE_IT}"
                )
        self._steps += 1
        self._counts.note_step()
        if self._steps == WATCHED and self._compiles and not self._has_hidden_state:
            # Code that needs a tensor's value cannot be traced, and goes on eagerly.
            with contextlib.suppress(AttributeError, NotImplementedError, TypeError, ValueError):
                self._apply = self._compiled()

    def _compiled(self) -> Callable[[Sequence[np.ndarray]], None]:
        """The compiled step. One vector goes in and one comes out, since each array costs time."""
        tf = importlib.import_module("tensorflow")
        sizes = [math.prod(x.shape) for x in self._variables]
        shapes = [tuple(x.shape) for x in self._all_variables]
        ends = np.cumsum([*map(math.prod, shapes)])[:-1]

        def flat_step(vector: Any) -> Any:
            pairs = zip(tf.split(vector, sizes), self._variables, strict=True)
            self._apply_eagerly([tf.reshape(grad, x.shape) for grad, x in pairs])
            return tf.concat([tf.reshape(x, [-1]) for x in self._all_variables], 0)

        signature = tf.TensorSpec([sum(sizes)], "float64")
        traced = tf.function(flat_step, autograph=False).get_concrete_function(signature)

        def apply(grads: Sequence[np.ndarray]) -> None:
            flat = traced(tf.constant(np.concatenate(grads, axis=None))).numpy()
            self._weights = [*map(np.reshape, np.split(flat, ends), shapes)]

        return apply

    def skip(self, steps: int) -> bool:
        if self._has_hidden_state or hasattr(self._optimizer, "spec"):
            return False
        scalars = self._scalars()
        for at, gain in self._counts.skip(steps).items():
            scalars[at].assign_add(np.full_like(scalars[at].numpy(), gain))
        return True

    def _state(self) -> list[Any]:
        variables = self._optimizer.variables
        return variables() if inspect.ismethod(variables) else variables

    def _scalars(self) -> dict[Any, Any]:
        return {at: x for at, x in enumerate(self._state()) if tuple(x.shape) in ((), (1,))}

    def _python_numbers(self) -> dict[str, Any]:
        return python_numbers(vars(self._optimizer), {*map(id, (*self._state(), *self._variables))})


def _copied(given: Any) -> Any:
    """A new optimizer from the config of `given`, with the attributes that a config leaves out."""
    holder, key = _place_of_rate(given)
    rate = holder.get(key)
    is_code = callable(rate) and not hasattr(given, "spec")
    try:
        config = (_at_a_constant_rate(given) if is_code else given).get_config()
        config = {key: _as_typed(value) for key, value in config.items()}
        if is_code and holder is vars(given):
            config["learning_rate"] = rate
        optimizer = type(given).from_config(config)
    except (TypeError, ValueError, NotImplementedError) as error:
        name = type(given).__name__
        raise TypeError(f"{name} cannot be copied by its config ({error}). {_MAKE_IT}") from error
    if is_code and holder is not vars(given):
        _place_of_rate(optimizer)[0][key] = rate
    if transformers := getattr(given, "gradient_transformers", None):  # Keras 2's.
        optimizer.gradient_transformers = transformers
    if not keras_configs.is_stock(type(given)) and not hasattr(given, "spec"):
        _copy_attributes(given, optimizer)
    return optimizer


def _place_of_rate(optimizer: Any) -> tuple[dict[str, Any], str]:
    """The dict and the key under which an optimizer, or the one that Addons wraps, has its rate."""
    inner = getattr(optimizer, "_optimizer", optimizer)
    if hasattr(inner, "_hyper"):  # Keras 2's legacy kind.
        return inner._hyper, "learning_rate"
    return vars(inner), "_learning_rate"


def _at_a_constant_rate(given: Any) -> Any:
    """A shallow copy to take the config from, since a schedule of the user's may have none."""
    stripped = object.__new__(type(given))
    own = vars(stripped)
    own.update(vars(given))
    if "_optimizer" in own:
        own["_optimizer"] = _at_a_constant_rate(own["_optimizer"])
    elif "_hyper" in own:
        own["_hyper"] = {**own["_hyper"], "learning_rate": 1.0}
    else:
        own["_learning_rate"] = given.iterations
    return stripped


def _copy_attributes(given: Any, optimizer: Any) -> None:
    """Copies the attributes that a subclass adds, apart from its variables."""
    is_legacy = not hasattr(given, "use_ema")
    stock = keras.optimizers.legacy.SGD if is_legacy else keras.optimizers.SGD
    for name in (vars(optimizer).keys() & vars(given).keys()) - vars(stock()).keys():
        ours, theirs = vars(optimizer)[name], vars(given)[name]
        if any(hasattr(x, "assign") for x in trees.flatten(theirs).values()):
            continue
        if int(given.iterations.numpy()) and not _are_equal(ours, theirs):
            raise ValueError(
                f"{type(given).__name__} has been stepped, and its {name} is not in its config, so "
                f"its start is not known. {_MAKE_IT}"
            )
        vars(optimizer)[name] = _plain_copy(theirs)


def _are_equal(a: Any, b: Any) -> bool:
    ours, theirs = (trees.flatten(_plain_copy(x)) for x in (a, b))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[x], theirs[x]) for x in ours)


def _plain_copy(value: Any) -> Any:
    """A copy in plain containers. Keras's own containers refer to their optimizer."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(x) for key, x in value.items()}
    if isinstance(value, list):
        return [*map(_plain_copy, value)]
    return value if callable(value) else copy.copy(value)


def _as_typed(value: Any) -> Any:
    """The number that was typed, for one from a float32 variable, such as 0.0010000000474974513."""
    if isinstance(value, (float, np.floating)) and float(np.float32(value)) == value:
        short = float(str(np.float32(value)))
        return short if len(repr(short)) < len(repr(float(value))) - 4 else float(value)
    return value


def _exclude_alike(
    given: Any, optimizer: Any, stand_ins: StandIns, variables: Sequence[Any]
) -> None:
    vars(optimizer).update({x: vars(given)[x] for x in _EXCLUSIONS if x in vars(given)})
    if not (keys := getattr(given, "_exclude_from_weight_decay", None)):
        return
    model = stand_ins.model
    originals = [] if model is None else stand_ins.chosen(variables_of(model, None)[0])
    positions = [i for i, x in enumerate(originals) if given._var_key(x) in keys]
    if not positions:
        raise ValueError("params: exclude_from_weight_decay lists variables, so pass their model")
    excluded = {optimizer._var_key(variables[i]) for i in positions}
    vars(optimizer)["_exclude_from_weight_decay"] = excluded
