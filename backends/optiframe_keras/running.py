"""Runs a copy of any Keras optimizer on stand-ins for a model's variables."""

import contextlib
import copy
import importlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from optiframe.backend.running import Running, StandIns
from optiframe.base import trees
from optiframe.dialects.libraries import keras_configs
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import words
from optiframe.spec import Spec
from optiframe_keras.driver import variables_of
from optiframe_keras.interop import reading
from optiframe_keras.precision import precision

_EXCLUSIONS = ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")
_MAKE_IT = "Pass a function without arguments that makes a new one."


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
        made = stand_ins.make() if stand_ins.make else given
        made = getattr(made, "inner_optimizer", made)
        optimizer = _copy(given) if made is given else made
        _exclude_alike(given, optimizer, stand_ins.model, variables)
        spec, is_ours = _spec(optimizer, variables), hasattr(optimizer, "spec")
        for name, value in vars(optimizer).items():
            if type(value) is float and not is_ours:  # Keras would pass it through float32.
                vars(optimizer)[name] = np.float64(value)
        trained = [i for i, x in enumerate(stand_ins.infos) if x.name not in stand_ins.untrained]
        if is_ours and is_keras_3:
            optimizer.build([variables[i] for i in trained], [stand_ins.infos[i] for i in trained])

        def step(grads: Sequence[np.ndarray]) -> None:
            optimizer.apply_gradients(
                [(tensor(grads[i], "float64"), variables[i]) for i in trained]
            )

        rounding = float(np.finfo(np.float64 if on_tensorflow else np.float32).eps)
        title, library = _label(given)
        yield Running(step, lambda: [x.numpy() for x in variables], spec, title, library, rounding)


def _variable(name: str, value: np.ndarray, is_keras_3: bool) -> Any:
    *layers, leaf = words.parts(name)
    if not is_keras_3:
        return importlib.import_module("tensorflow").Variable(value, name="/".join([*layers, leaf]))
    with contextlib.ExitStack() as scopes:
        for layer in layers:
            scopes.enter_context(keras.name_scope(layer))
        return keras.Variable(keras.ops.array(value, "float64"), dtype="float64", name=leaf)


def _copy(given: Any) -> Any:
    """From its config, with the attributes that the config leaves out."""
    stripped = object.__new__(type(given))  # A schedule of the user's may have no config.
    rate = getattr(given, "_learning_rate", None)
    is_code = callable(rate) and not hasattr(given, "spec")
    vars(stripped).update(vars(given), **{"_learning_rate": given.iterations} if is_code else {})
    try:
        config = stripped.get_config()
        config = {key: _as_typed(value) for key, value in config.items()}
        optimizer = type(given).from_config(config | ({"learning_rate": rate} if is_code else {}))
    except (TypeError, ValueError, NotImplementedError) as error:
        name = type(given).__name__
        raise TypeError(f"{name} cannot be copied by its config ({error}). {_MAKE_IT}") from error
    if transformers := getattr(given, "gradient_transformers", None):  # Keras 2's.
        optimizer.gradient_transformers = transformers
    if not keras_configs.is_stock(type(given)) and not hasattr(given, "spec"):
        _copy_attributes(given, optimizer)
    return optimizer


def _copy_attributes(given: Any, optimizer: Any) -> None:
    """Those that a subclass adds, apart from its variables."""
    is_legacy = not hasattr(given, "use_ema")
    stock = keras.optimizers.legacy.SGD if is_legacy else keras.optimizers.SGD
    for name in (vars(optimizer).keys() & vars(given).keys()) - vars(stock()).keys():
        ours, theirs = vars(optimizer)[name], vars(given)[name]
        if any(hasattr(x, "assign") for x in trees.flatten(theirs).values()):
            continue
        if int(given.iterations.numpy()) and repr(ours) != repr(theirs):
            raise ValueError(
                f"{type(given).__name__} has been stepped, and its {name} is not in its config, so "
                f"its start is not known. {_MAKE_IT}"
            )
        vars(optimizer)[name] = _plain_copy(theirs)


def _plain_copy(value: Any) -> Any:
    """Keras wraps an attribute's containers in its own, which know their optimizer."""
    if isinstance(value, Mapping):
        return {key: _plain_copy(x) for key, x in value.items()}
    if isinstance(value, list):
        return [*map(_plain_copy, value)]
    return value if callable(value) else copy.copy(value)


def _as_typed(value: Any) -> Any:
    """A number that comes back from a float32 variable, such as 0.0010000000474974513."""
    if isinstance(value, (float, np.floating)) and float(np.float32(value)) == value:
        short = float(str(np.float32(value)))
        return short if len(repr(short)) < len(repr(float(value))) - 4 else float(value)
    return value


def _exclude_alike(given: Any, optimizer: Any, model: Any, variables: Sequence[Any]) -> None:
    vars(optimizer).update({x: vars(given)[x] for x in _EXCLUSIONS if x in vars(given)})
    if not (keys := getattr(given, "_exclude_from_weight_decay", None)):
        return
    originals = [] if model is None else variables_of(model, None)[0]
    positions = [i for i, x in enumerate(originals) if given._var_key(x) in keys]
    if not positions:
        raise ValueError("params: exclude_from_weight_decay lists variables, so pass their model")
    excluded = {optimizer._var_key(variables[i]) for i in positions}
    vars(optimizer)["_exclude_from_weight_decay"] = excluded


def _spec(optimizer: Any, variables: Sequence[Any]) -> Spec | None:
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
