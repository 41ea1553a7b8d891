"""From a library's live optimizer, or its saved config, to a spec."""

import os
from collections.abc import Mapping
from typing import Any

from optiframe.backend import registry as backends
from optiframe.base.fields import plain
from optiframe.dialects import registry
from optiframe.dialects.libraries import keras_configs
from optiframe.errors import SpecError
from optiframe.spec import Spec, files

NO_SCHEDULER = "scheduler: only a stock torch optimizer is read together with one."


def from_native(
    optimizer: Any, scheduler: Any = None, *, model: Any = None, lr: float | None = None
) -> Spec:
    """The spec of an existing optimizer. Its state stays behind.

    `optimizer` is a torch, Keras 3, Keras 2 or Addons optimizer, a d3rlpy factory, or a serialized
    config of one of the last four (a dict or a file), which needs no framework installed.

    `scheduler` is a torch optimizer's scheduler, if it is stepped after every update. `model`
    names the parameters that the optimizer treats differently. `lr` is the rate of a d3rlpy
    factory, which has none of its own.
    """
    if isinstance(optimizer, (str, os.PathLike)):
        optimizer = files.read(optimizer)
    packages = [cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__]
    spec = getattr(optimizer, "spec", None)
    readers = (b for package in packages for b in backends.every() if package in b.packages)
    backend = None if isinstance(spec, Spec) else next(readers, None)
    if scheduler is not None and backend is None:
        raise SpecError(NO_SCHEDULER)
    if "d3rlpy" in packages and not isinstance(spec, Spec):
        return _from_factory(optimizer, model, lr)
    if isinstance(optimizer, Mapping):
        return _from_config(plain(optimizer), lr)
    if lr is not None:
        raise SpecError("lr: only a d3rlpy factory takes it; this optimizer has a rate of its own.")
    if isinstance(spec, Spec):
        return spec
    if backend is not None:
        return backends.load(backend.name).read_spec(optimizer, scheduler, model)
    raise TypeError(
        "from_native takes a torch, Keras or Addons optimizer, a d3rlpy factory or a serialized "
        f"config, not a {type(optimizer).__name__}"
    )


def _from_config(config: dict[str, Any], lr: float | None) -> Spec:
    dialect = config.get("dialect") or registry.by_shape(config)
    if dialect is None and {"name", "learning_rate"} <= config.keys():  # From `get_config()`.
        dialect = keras_configs.library_of(config)
        if "name" in config:
            config = {"class_name": keras_configs.unpack(config)["name"], "config": config}
    if dialect is None:
        raise SpecError(
            "this dict is no serialized Keras optimizer or d3rlpy factory. For a library's "
            f"keywords, use Spec with a dialect: {', '.join(registry.DIALECTS)}."
        )
    if lr is not None and dialect != "d3rlpy":
        raise SpecError("lr: only a d3rlpy factory takes it; this optimizer has a rate of its own.")
    return Spec({**config, "dialect": dialect, **({} if lr is None else {"learning_rate": lr})})


def _from_factory(factory: Any, model: Any, lr: float | None) -> Spec:
    if not hasattr(factory, "create_optimizer") or not type(factory).__module__.startswith(
        "d3rlpy."
    ):
        raise SpecError(
            f"{type(factory).__name__} is not one of d3rlpy's own optimizer factories, so its "
            "arithmetic is not known."
        )
    spec = _from_config({"type": factory.get_type(), "params": plain(factory.to_dict())}, lr)
    if model is None or not spec.weight_decay or not spec.weight_decay.exclude:
        return spec
    # Which layers GPTAdamW decays is a matter of their classes, so it is asked.
    groups = factory.create_optimizer(model.named_modules(), 1.0).param_groups
    data = spec.to_dict()
    data["weight_decay"]["exclude"] = backends.detect(model).selectors(groups[1]["params"], model)
    return Spec(data)
