"""Serialized Keras objects, {"class_name": ..., "config": ...}, read without Keras."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from optiframe.base.fields import invalid, join, rename, squash
from optiframe.dialects.libraries import keras_schedules, tfa_multi
from optiframe.dialects.table import Data, Dialect
from optiframe.errors import SpecError
from optiframe.schedules import Schedule

_PACKAGES = ("keras", "keras_core", "tf_keras", "tensorflow", "tensorflow_addons")
_ENVELOPE = (
    *("class_name", "config", "module", "registered_name"),
    *("build_config", "shared_object_id", "__passive_serialization__"),
)
"""The keys that Keras puts around an object's config."""
_WRAPPERS = ("lookahead", "movingaverage", "swa")
_ONLY_IN_ADDONS = (
    *("RectifiedAdam", "LazyAdam", "SGDW", "AdaBelief", "Yogi", "NovoGrad", "COCOB"),
    *("ProximalAdagrad", "ConditionalGradient"),
)
_MARKS_OF_ADDONS = ("tensorflow_addons", "Addons", "OptimizerWithDecoupledWeightDecay")
_FROM_TRANSFORMERS = ("WarmUp", "AdamWeightDecay")


def is_stock(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _PACKAGES


def unpack(data: Mapping[str, Any], path: str = "") -> Data:
    """Flatten a serialized object: its config, any keys beside it, and its class as `name`."""
    if "class_name" not in data:
        name = data.get("name")
        if not isinstance(name, str):
            return dict(data)
        # `get_config()` has only the instance's name, which Keras derives from the class's.
        return {**data, "name": re.sub(r"_\d+$", "", name.rpartition(".")[2])}
    config, name = data.get("config", {}), str(data["class_name"])
    if not isinstance(config, Mapping):
        raise invalid(join(path, "config"), config, "a dict of keywords")
    package, _, name = name.rpartition(">")
    module, registered = str(data.get("module")), data.get("registered_name")
    foreign = module.partition(".")[0] not in _PACKAGES and (registered or data.get("module"))
    foreign = foreign and not (module.startswith("transformers.") and name in _FROM_TRANSFORMERS)
    foreign = foreign and not str(registered).startswith("Addons>")
    if foreign or package not in ("", "Addons", "Custom"):
        raise SpecError(
            f"{join(path, 'class_name')}: {data['class_name']} is a custom class, "
            "whose arithmetic is not known."
        )
    beside = {key: value for key, value in data.items() if key not in _ENVELOPE}
    return {**{key: _as_typed(value) for key, value in config.items()}, **beside, "name": name}


def _as_typed(value: Any) -> Any:
    """A saved value as it was typed: 0.001 for the 0.0010000000474974513 of a float32 variable."""
    match value:
        case {"class_name": "__tensor__" | "__numpy__" | "__tuple__", "config": {"value": inner}}:
            return _as_typed(inner)
        case list():
            return [_as_typed(item) for item in value]
    if isinstance(value, float) and abs(value) < 1e38:
        short = float(f"{value:.6g}")
        return short if float(np.float32(short)) == value else value
    return value


def is_serialized(data: Mapping[str, Any]) -> bool:
    """Whether the data is wrapped as Keras wraps an object, or as one optimizer wraps another."""
    if "class_name" in data:
        return "config" in data or data.keys() <= {*_ENVELOPE}
    if tfa_multi.PARTS in data:
        return True
    is_wrapper = squash(str(unpack(data).get("name"))) in _WRAPPERS
    return isinstance(data.get("optimizer" if is_wrapper else "inner_optimizer"), Mapping)


def library_of(data: Mapping[str, Any]) -> str:
    """The dialect of a serialized optimizer, or of what `get_config()` returns."""
    config = data.get("config", data)
    config = config if isinstance(config, Mapping) else {}
    labels = (data.get(key) for key in ("module", "class_name", "registered_name"))
    parts = {part for x in labels if isinstance(x, str) for part in re.split("[.>]", x)}
    if isinstance(inner := config.get("inner_optimizer"), Mapping):
        return library_of(inner)
    name = str(data.get("class_name", config.get("name")))
    if name.endswith("AdamWeightDecay"):
        return "transformers"
    if not parts.isdisjoint(_MARKS_OF_ADDONS) or "optimizer" in config:
        return "tfa"
    if name in _ONLY_IN_ADDONS or tfa_multi.PARTS in config:
        return "tfa"
    if "use_ema" in config:
        return "keras"
    if "legacy" in parts or "decay" in config or "schedule_decay" in config:
        return "tfa" if "weight_decay" in config else "keras2"
    return "tfa" if name == "LAMB" else "keras"


class KerasFamily(Dialect):
    """What the dialects of Keras 2, Keras 3 and Addons share."""

    schedules: ClassVar = {
        **keras_schedules.SCHEDULES,
        **keras_schedules.RETIRED,
        **keras_schedules.CYCLICAL,
        "WarmUp": keras_schedules.warm_up,
    }

    def fits(self, config: Mapping[str, Any]) -> bool:
        config = unpack({key: x for key, x in config.items() if key != "class_name"})
        if "decay" in config:  # Keras 2 also takes `lr`, and stores Nadam's option as `decay`.
            config = rename(config, {} if "learning_rate" in config else {"lr": self.rate_key}, "")
            if squash(str(config.get("name"))) == "nadam":
                config["schedule_decay"] = config.pop("decay")
        return super().fits(config)

    def owns(self, config: Mapping[str, Any]) -> bool:
        return is_serialized(config) and library_of(config) == self.name

    def flatten(self, config: Data) -> Data:
        data = unpack(config)
        if isinstance(data.get("inner_optimizer"), Mapping):
            # A LossScaleOptimizer undoes its own scaling; `compile` adds it again where needed.
            beside = {k: v for k, v in config.items() if "config" in config and k not in _ENVELOPE}
            return self.flatten({**data["inner_optimizer"], **beside})
        return data

    def read_value(self, value: Any, path: str) -> Any:
        if hasattr(value, "get_config") and is_stock(type(value)):
            value = {"class_name": type(value).__name__, "config": value.get_config()}
        return super().read_value(value, path)

    def schedule_call(self, data: Data, path: str) -> tuple[Any, Data]:
        return super().schedule_call(unpack(data, path), path)

    def spell(self, schedule: Schedule) -> Iterator[Data]:
        for name, config in keras_schedules.spell(schedule):
            if name in keras_schedules.SCHEDULES:
                yield {"module": "keras.optimizers.schedules", "class_name": name, "config": config}
