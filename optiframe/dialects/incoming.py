"""From a library's live optimizer, or its saved config, to a spec."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from optiframe.backend import registry as backends
from optiframe.base.fields import invalid, spelt_by
from optiframe.dialects import questions, registry
from optiframe.dialects.configs import formats, unread
from optiframe.dialects.configs.blanks import HAS_A_RATE
from optiframe.dialects.configs.reading import Reading, read_config
from optiframe.dialects.libraries import transformers
from optiframe.dialects.questions import Answers
from optiframe.errors import SpecError
from optiframe.rules import RULES
from optiframe.spec import Spec, SpecLike, chain_keys, files
from optiframe.spec.extending import extended

NO_SCHEDULER = "scheduler: only a stock torch optimizer is read together with one."


def from_native(
    optimizer: Any,
    scheduler: Any = None,
    *,
    model: Any = None,
    lr: float | None = None,
    dialect: str | None = None,
    select: str | None = None,
    steps: int | None = None,
    interval: str | None = None,
    partial: bool = False,
) -> Spec:
    """The spec of an existing optimizer. Its state stays behind.

    Args:
        optimizer: A torch, Keras 3, Keras 2 or Addons optimizer, a d3rlpy factory, transformers'
            TrainingArguments, or a config that has an optimizer (a dict or a file), which needs no
            framework installed. It may also be a list of torch optimizers for different parameters
            of one model, such as Muon and AdamW.
        scheduler: A torch optimizer's scheduler, if it is stepped after every update. An optimizer
            that has one is refused without it. For a list of optimizers, list their schedulers.
        model: The model, which names the parameters that the optimizer treats differently.
        lr: The rate, if a config leaves it to the program.
        dialect: The library that a config is written for, if its keys do not tell.
        select: Which of a config's several optimizers is meant.
        steps: The schedule's length, if a config leaves it to the program.
        interval: Whether a config's scheduler is stepped each "step" or each "epoch".
        partial: Read a config although some of its keys that change the updates are left out. A
            warning then lists them.

    Raises:
        SpecError: A spec cannot follow the optimizer, or the config cannot be read whole. The
            message names the key, and the arguments with which it can be read, if there are any.
        TypeError: `optimizer` is none of the above.

    torch's param groups, and the optimizers of a list, become `groups`: by role where that selects
    the same parameters, and otherwise by name. Parameters of `model` that the optimizer lacks are
    frozen. Keras's wrappers and `exclude_from_weight_decay` are read, and a LossScaleOptimizer
    gives the optimizer inside it. From a config, d3rlpy's `gpt_adam_w` decays every `kernel`; with
    `model`, just the weights of Linear and Conv2d layers, as d3rlpy does. The decay of
    TrainingArguments spares every `norm` and any bias; with `model`, just what the Trainer spares.
    """
    answers = Answers(dialect, select, lr, steps, interval, partial)
    parts = optimizer if type(optimizer) in (list, tuple) and optimizer else [optimizer]
    packages = [cls.__module__.partition(".")[0] for cls in type(parts[0]).__mro__]
    spec = getattr(optimizer, "spec", None)
    readers = (b for package in packages for b in backends.every() if package in b.packages)
    backend = None if isinstance(spec, Spec) else next(readers, None)
    if scheduler is not None and backend is None:
        raise SpecError(NO_SCHEDULER)
    if isinstance(optimizer, (str, os.PathLike)):
        data = formats.load(optimizer)
        try:
            return _from_config(data, answers, model)
        except SpecError as error:
            raise SpecError(f"{os.fspath(optimizer)}: {error}") from None
    if "d3rlpy" in packages and parts[0] is optimizer and not isinstance(spec, Spec):
        return _from_factory(optimizer, model, answers)
    if "transformers" in packages and hasattr(optimizer, "lr_scheduler_type"):
        optimizer = optimizer.to_dict()
    if isinstance(optimizer, Mapping):
        return _from_config(optimizer, answers, model)
    if lr is not None:
        raise SpecError(HAS_A_RATE)
    if given := answers.given():
        raise SpecError(f"{given[0]}: only a config takes it, and this is a live optimizer.")
    schedulers = scheduler if isinstance(scheduler, (list, tuple)) else [scheduler]
    for part in parts:
        is_paired = any(getattr(x, "optimizer", None) is part for x in schedulers)
        if scheduler is None or (len(parts) > 1 and not is_paired):
            _refuse_unseen_scheduler(part, isinstance(spec, Spec))
    if isinstance(spec, Spec):
        return spec
    if backend is not None:
        return backends.load(backend.name).read_spec(optimizer, scheduler, model)
    raise TypeError(
        "from_native takes a torch, Keras or Addons optimizer, a d3rlpy factory or a serialized "
        f"config, not a {type(optimizer).__name__}"
    )


def _refuse_unseen_scheduler(optimizer: Any, is_ours: bool) -> None:
    """torch's schedulers leave `initial_lr` in the groups, whose `lr` is then only this step's."""
    if any("initial_lr" in group for group in getattr(optimizer, "param_groups", ())):
        remedy = (
            "For the spec without it, read optimizer.spec."
            if is_ours
            else "Pass it: from_native(optimizer, scheduler). If it is no longer stepped, delete "
            "'initial_lr' from the param groups."
        )
        raise SpecError(
            f"scheduler: this optimizer has one, and the spec would lack its schedule. {remedy}"
        )


def read_any(source: SpecLike, answers: Answers | None = None) -> Reading:
    """Read a spec in any form, or a library's config. The dialect "optiframe" stands for a spec.

    A caller that has no way to take `answers` passes none. Its errors then give the call that
    makes the spec.
    """
    if isinstance(source, Spec):
        return Reading(source, None)
    if isinstance(source, Mapping):
        file, data = None, source
    else:
        file = os.fspath(source)
        is_a_name = files.is_name(file) or not os.path.exists(file)
        data = files.resolve(file) if is_a_name else formats.load(file)
        if not isinstance(data, Mapping):
            raise invalid(file, data, "a dict of an optimizer's settings")
    advise = functools.partial(questions.detour, file) if answers is None else questions.direct
    answers = answers or Answers()
    said, written = answers.dialect, data.get("dialect")
    if said and written and written != said:
        raise SpecError(f"{file}: its dialect is {written!r}, but --from is {said!r}")
    if said == "optiframe" or (said is None and _is_a_spec(data)):
        if answers._replace(dialect=None).given():
            raise SpecError("--select, --lr, --steps and --interval are for other libraries' files")
        return Reading(Spec(source), extended(data, file).get("dialect"))
    try:
        spec, dialect, _ = read_config(extended(data, file), answers, advise)
    except SpecError as error:
        raise SpecError(f"{file}: {error}" if file else str(error)) from None
    return Reading(spec, dialect, bool(dialect) and not (said or written))


def _is_a_spec(data: Mapping[str, Any]) -> bool:
    """Whether the data is meant as a spec, even a faulty one, rather than as a library's config."""
    if (
        data.get("dialect")
        or "optimizer" in data
        or unread.title_of(data)
        or ("learning_rate" in data and registry.owner(data))
    ):
        return False
    lacks_only_a_name = data.keys() <= {*chain_keys()}
    if lacks_only_a_name or "extends" in data or spelt_by(data.get("name"), RULES):
        return True
    has_sections = any(isinstance(x, Mapping) for key, x in data.items() if key not in chain_keys())
    return "name" in data and not has_sections


def _from_config(data: Any, answers: Answers, model: Any) -> Spec:
    spec = read_config(data, answers).spec
    exclude = spec.weight_decay.exclude if spec.weight_decay else ()
    if exclude == transformers.UNDECAYED and hasattr(model, "named_parameters"):
        return _sparing(spec, transformers.undecayed(model), model)
    return spec


def _sparing(spec: Spec, params: list[Any], model: Any) -> Spec:
    data = spec.to_dict()
    data["weight_decay"]["exclude"] = backends.detect(model).selectors(params, model)
    return Spec(data)


def _from_factory(factory: Any, model: Any, answers: Answers) -> Spec:
    is_stock = type(factory).__module__.startswith("d3rlpy.")
    if not (is_stock and hasattr(factory, "create_optimizer")):
        raise SpecError(
            f"{type(factory).__name__} is not one of d3rlpy's own optimizer factories, so its "
            "arithmetic is not known."
        )
    config = {"dialect": "d3rlpy", "type": factory.get_type(), "params": factory.to_dict()}
    spec = read_config(config, answers).spec
    if model is None or not spec.weight_decay or not spec.weight_decay.exclude:
        return spec
    # GPTAdamW picks the layers to decay by their classes, so its own groups are read.
    groups = factory.create_optimizer(model.named_modules(), 1.0).param_groups
    return _sparing(spec, groups[1]["params"], model)
