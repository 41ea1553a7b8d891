"""A copy of a live Keras optimizer, without its past."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from optiframe.backend.running import StandIns
from optiframe.base import trees
from optiframe.dialects.libraries import keras_configs
from optiframe_keras.driver import variables_of

_EXCLUSIONS = ("_exclude_from_weight_decay_pattern", "_exclude_from_weight_decay_names")
MAKE_IT = "Pass a function without arguments that makes a new one."


def copied(given: Any) -> Any:
    """From its config, with the attributes that the config leaves out."""
    holder, key = place_of_rate(given)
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
        raise TypeError(f"{name} cannot be copied by its config ({error}). {MAKE_IT}") from error
    if is_code and holder is not vars(given):
        place_of_rate(optimizer)[0][key] = rate
    if transformers := getattr(given, "gradient_transformers", None):  # Keras 2's.
        optimizer.gradient_transformers = transformers
    if not keras_configs.is_stock(type(given)) and not hasattr(given, "spec"):
        _copy_attributes(given, optimizer)
    return optimizer


def place_of_rate(optimizer: Any) -> tuple[dict[str, Any], str]:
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
    """Those that a subclass adds, apart from its variables."""
    is_legacy = not hasattr(given, "use_ema")
    stock = keras.optimizers.legacy.SGD if is_legacy else keras.optimizers.SGD
    for name in (vars(optimizer).keys() & vars(given).keys()) - vars(stock()).keys():
        ours, theirs = vars(optimizer)[name], vars(given)[name]
        if any(hasattr(x, "assign") for x in trees.flatten(theirs).values()):
            continue
        if int(given.iterations.numpy()) and not _are_equal(ours, theirs):
            raise ValueError(
                f"{type(given).__name__} has been stepped, and its {name} is not in its config, so "
                f"its start is not known. {MAKE_IT}"
            )
        vars(optimizer)[name] = _plain_copy(theirs)


def _are_equal(a: Any, b: Any) -> bool:
    ours, theirs = (trees.flatten(_plain_copy(x)) for x in (a, b))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[x], theirs[x]) for x in ours)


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


def exclude_alike(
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
