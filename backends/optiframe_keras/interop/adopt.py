"""Reading the state of Keras's and Addons' optimizers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend import Driver
from optiframe.backend.stock import ADAM, RADAM, SGD, Deferred, Held, Stock, counterparts
from optiframe.base.ops import to_numpy
from optiframe.dialects.libraries import tfa_multi
from optiframe.errors import CheckpointError
from optiframe_keras.state.variables import read


class _Kind(NamedTuple):
    rules: tuple[str, ...]
    slots: Mapping[str, tuple[str, ...]]
    """For each of our slots: OptimizerV2's name for it, then the later optimizers' attributes."""


_MOMENTS = {
    "exp_avg": ("m", "_momentums"),
    "exp_avg_sq": ("v", "_velocities"),
    "max_exp_avg_sq": ("vhat", "_velocity_hats"),
}
_KINDS = {
    "SGD": _Kind(SGD, {"momentum_buffer": ("momentum", "momentums")}),
    "Adam": _Kind(ADAM, _MOMENTS),
    "AdamW": _Kind(ADAM, _MOMENTS),
    "Nadam": _Kind(("nadam",), _MOMENTS),
    "RectifiedAdam": _Kind(RADAM, _MOMENTS),
    "Lamb": _Kind(("lamb",), _MOMENTS),
    "LAMB": _Kind(("lamb",), _MOMENTS),
    "Lion": _Kind(("lion",), {"exp_avg": ("", "_momentums", "momentums")}),
    "Adamax": _Kind(("adamax",), {"exp_avg": ("m", "_m"), "exp_inf": ("v", "_u")}),
    "Adafactor": _Kind(("adafactor",), {"variance": ("", "_v"), "r": ("", "_r"), "c": ("", "_c")}),
    "Adagrad": _Kind(("adagrad",), {"sum": ("accumulator", "_accumulators")}),
    "Adadelta": _Kind(
        ("adadelta",),
        {
            "square_avg": ("accum_grad", "_accumulated_grads"),
            "acc_delta": ("accum_var", "_accumulated_delta_vars"),
        },
    ),
    "RMSprop": _Kind(
        ("rmsprop",),
        {
            "square_avg": ("rms", "_velocities"),
            "grad_avg": ("mg", "_average_gradients"),
            "momentum_buffer": ("momentum", "_momentums"),
        },
    ),
    "Ftrl": _Kind(
        ("ftrl",),
        {"accumulator": ("accumulator", "_accumulators"), "linear": ("linear", "_linears")},
    ),
    "AdaBelief": _Kind(
        ("adabelief",), {"exp_avg": ("m",), "exp_avg_var": ("v",), "max_exp_avg_var": ("vhat",)}
    ),
    "Yogi": _Kind(("yogi",), _MOMENTS),
    "NovoGrad": _Kind(
        ("novograd",),
        {"momentum_buffer": ("m",), "square_avg": ("v",), "max_square_avg": ("vhat",)},
    ),
    "COCOB": _Kind(
        ("cocob",),
        {"max_abs": ("lr",), "abs_sum": ("grad_norm_sum",), "grad_sum": ("gradients_sum",)}
        | {"reward": ("reward",), "bet": ("tilde_w",)},
    ),
    "ProximalAdagrad": _Kind(("adagrad",), {"sum": ("accumulator",)}),
    "ConditionalGradient": _Kind(("conditional_gradient",), {}),
}
_CHAIN = {
    "slow": ("slow",),
    "average": ("average", "_model_variables_moving_average"),
    "accumulated": ("", "_accumulated_gradients"),
}
_FACTORS = {"r": -1, "c": -2}
_WRAPPERS = ("Lookahead", "MovingAverage", "SWA")
_OPTIONS: dict[str, dict[str, Any]] = {
    "momentum_buffer": {"lr_in_momentum": True},
    "max_exp_avg_sq": {"amsgrad_mode": "raw"},
}


def read_stock(stock: Any, driver: Driver) -> Stock:
    if parts := getattr(getattr(stock, "inner_optimizer", stock), tfa_multi.PARTS, None):
        return _read_parts(parts, driver)
    layers = list(_unwrapped(stock))
    inner, name = layers[-1], type(layers[-1]).__name__
    kind = next((c.__name__ for c in type(inner).__mro__ if c.__name__ in _KINDS), None)
    if kind is None or not hasattr(inner, "apply_gradients"):
        raise CheckpointError(f"cannot adopt a {name} on Keras; expected {', '.join(_KINDS)}")
    rules, names = _KINDS[kind]
    every = getattr(inner, "gradient_accumulation_steps", None) or 1
    # Addons' wrappers count for the optimizer inside them.
    calls = int(_value(inner._iterations if every > 1 else layers[0].iterations))
    params = driver.native.storage.params
    if not calls:
        return Stock(name, [Held(rules) for _ in params], {0})
    if theirs := getattr(inner, "_trainable_variables", None):
        params = counterparts(params, list(theirs), inner._var_key, _value, name)
    result = Stock(name, [], {calls // every}, calls % every)
    for param in params:
        if param is None or not _optimizes(inner, param):
            result.held.append(None)
            continue
        slots = _slots(inner, param, names)
        for layer in layers:
            slots |= _slots(layer, param, _CHAIN)
        if kind == "SGD" and "momentum_buffer" in slots:
            slots["momentum_buffer"] = -slots["momentum_buffer"]  # Keras keeps the change to add.
            if not hasattr(inner, "get_slot") and not inner.momentum:
                del slots["momentum_buffer"]  # Keras 2 makes it even if it has no use for it.
        if kind == "NovoGrad":
            slots["momentum_buffer"] = -slots["momentum_buffer"]
            if "max_square_avg" in slots:  # Addons repeats it for each element.
                slots["max_square_avg"] = np.asarray(slots["max_square_avg"]).max()
        if kind == "Yogi":  # With a beta 1 of 0 it keeps none, and we never read ours.
            slots.setdefault("exp_avg", np.zeros(param.shape))
        if kind == "Nadam":
            slots["mu_product"] = _value(
                getattr(inner, "_m_cache" if hasattr(inner, "get_slot") else "_u_product")
            )
        factors = {
            axis: np.asarray(slots.pop(name)) for name, axis in _FACTORS.items() if name in slots
        }
        if factors and len(param.shape) > 1:
            del slots["variance"]  # Keras keeps both forms for every variable, and uses one.
        else:
            factors = {}
        options = {key: x for slot in slots for key, x in _OPTIONS.get(slot, {}).items()}
        result.held.append(Held(rules, slots, options, factors))
    return result


def _read_parts(parts: Sequence[Mapping[str, Any]], driver: Driver) -> Stock:
    """The state of a MultiOptimizer, each of whose optimizers has the variables that it names."""
    params = driver.native.storage.params
    result = Stock(tfa_multi.NAME, [None] * len(params), set())
    for part in parts:
        found = read_stock(part["optimizer"], driver)
        for index in (i for i, param in enumerate(params) if param.name in part["weights"]):
            result.held[index] = found.held[index]
            result.steps |= found.steps
    return result


def _unwrapped(stock: Any) -> Iterator[Any]:
    """Addons' wrappers, outermost first, then the optimizer. Loss scaling holds nothing of ours."""
    stock = getattr(stock, "inner_optimizer", stock)
    yield stock
    if type(stock).__name__ in _WRAPPERS:
        yield from _unwrapped(stock._optimizer)


def _value(variable: Any) -> np.ndarray:
    return np.array(to_numpy(read(variable)))


def _index(stock: Any, param: Any) -> int | None:
    # No generation after OptimizerV2 has a public way from a variable to its slots.
    keras_3 = hasattr(stock, "_trainable_variables_indices")
    indices = stock._trainable_variables_indices if keras_3 else stock._index_dict
    return indices.get(stock._var_key(param))


def _optimizes(stock: Any, param: Any) -> bool:
    if not hasattr(stock, "get_slot"):
        return _index(stock, param) is not None
    try:
        return all(stock.get_slot(param, name) is not None for name in stock.get_slot_names())
    except KeyError:
        return False


def _slots(stock: Any, param: Any, names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    if hasattr(stock, "get_slot"):
        kept = {slot: old for slot, (old, *_) in names.items() if old in stock.get_slot_names()}
        return {slot: Deferred(stock.get_slot(param, old), _value) for slot, old in kept.items()}
    return {
        slot: Deferred(getattr(stock, attribute)[_index(stock, param)], _value)
        for slot, (_, *attributes) in names.items()
        for attribute in attributes
        if getattr(stock, attribute, None)
    }
