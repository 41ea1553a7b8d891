"""Runs a copy of any Keras optimizer on stand-ins for a model's variables."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from optiframe.backend.running import Running, StandIns
from optiframe.dialects import curves
from optiframe.dialects.libraries import keras_configs
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params.infer import words
from optiframe.spec import Spec
from optiframe_keras.interop import reading
from optiframe_keras.interop.copying import copied, exclude_alike, place_of_rate
from optiframe_keras.interop.stepping import EAGER, Run
from optiframe_keras.step.precision import precision


def held_by(optimizer: Any) -> Any:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    names_variables = getattr(optimizer, "_exclude_from_weight_decay", None)
    return list(getattr(optimizer, "_trainable_variables", ())) or None if names_variables else None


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
        optimizer = copied(given) if made is given else made
        exclude_alike(given, optimizer, stand_ins, variables)
        spec, is_ours = _spec(optimizer, variables, tensor), hasattr(optimizer, "spec")
        for name, value in vars(optimizer).items():
            if type(value) is float and not is_ours:  # Keras would pass it through float32.
                vars(optimizer)[name] = np.float64(value)
        for layer in _layers(optimizer):
            if type(layer).__name__ == "SWA" and keras_configs.is_stock(type(layer)):
                # Addons' SWA fails in float64. Its average is compared as its settings tell it.
                layer.average_op = lambda var, average_var, *_: average_var
        trained = [i for i, x in enumerate(stand_ins.infos) if x.name not in stand_ins.untrained]
        if is_ours and is_keras_3:
            optimizer.build([variables[i] for i in trained], [stand_ins.infos[i] for i in trained])

        compiles = on_tensorflow and stand_ins.steps > EAGER
        run = Run(optimizer, variables, trained, tensor, spec is None, compiles)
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


def _layers(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and those that Addons wraps in it."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "_optimizer", None)


def _refuse_functions(optimizer: Any) -> None:
    """One without arguments reads a count of the training loop's, which no copy would move."""
    schedule = keras.optimizers.schedules.LearningRateSchedule
    for layer in () if hasattr(optimizer, "spec") else _layers(optimizer):
        rate = {"learning_rate": vars(layer).get("_learning_rate")}
        for name, value in getattr(layer, "_hyper", rate).items():
            if callable(value) and not isinstance(value, schedule):
                raise ValueError(
                    f"{type(layer).__name__}'s {name} is a function without arguments, so its "
                    "later values are not known. Write it as a LearningRateSchedule, or a number."
                )


def _averaging(optimizer: Any) -> Spec | None:
    """A subclass of Keras's optimizer leaves the moving average to its base."""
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
    """A schedule of the user's own becomes a function in the spec, which runs far quicker."""
    holder, key = place_of_rate(optimizer)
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
