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
    """Read another library's optimizer, or a config that describes one, into a spec.

    The spec describes the run from its first update, and holds none of the optimizer's state.
    [Porting](../porting.md) covers optimizer objects, and [Config files](../configs.md) covers
    configs. The arguments from `lr` on are for configs and d3rlpy factories.

    torch's param groups become the spec's `groups`. A group selects its parameters by role, such
    as `bias`, where that gives the same parameters, and otherwise by name. For Keras, wrappers and
    `exclude_from_weight_decay` are read too, and a `LossScaleOptimizer` gives the spec of the
    optimizer inside it.

    Args:
        optimizer: What to read. It may be a torch, Keras 3, Keras 2 or Addons optimizer, a d3rlpy
            optimizer factory, or transformers' `TrainingArguments`. It may be a list of torch
            optimizers for different parameters of one model, such as Muon and AdamW. It may also
            be a config, as a dict or as the path of a file, which needs no framework to be
            installed.
        scheduler: The scheduler of a torch optimizer, which the spec advances after every update.
            An optimizer that has a scheduler is refused without it. For a list of optimizers,
            pass a list of their schedulers.
        model: The model that the optimizer trains. It gives the names and roles of the parameters
            that the optimizer treats differently. The spec freezes any parameter of the model
            that a torch optimizer lacks. With a model, `TrainingArguments` and d3rlpy's
            `gpt_adam_w` factory decay exactly the parameters that their libraries decay. Without
            one, the former exempts all normalization layers and biases, and the latter decays
            every parameter with the role `kernel`.
        lr: The learning rate, for a d3rlpy factory or a config that leaves the rate to its program.
        dialect: The library that a config is written for, such as "torch" or "keras2". None tells
            the library from the config's keys.
        select: Which optimizer to read from a config that has several. Give its path in the config,
            or words of the path that no other optimizer has, such as "actor".
        steps: The length of the schedule, for a config that leaves it to its program. It is in
            updates, or in epochs for a scheduler that is stepped once an epoch.
        interval: Whether a config's torch scheduler is stepped after each "step" or each "epoch".
            None takes the interval from the config.
        partial: Whether to read a config even if the spec would leave out keys that change the
            updates. A warning then lists those keys.

    Returns:
        A spec that makes the same updates on every framework. For one of optiframe's own
            optimizers, the result is the spec that the optimizer was made from.

    Raises:
        SpecError: A spec cannot follow the optimizer, the file cannot be read, or the config
            leaves something open or has keys that the spec would leave out. The message names the
            key, and any arguments that would make the config readable. The error is also raised
            for an argument that the optimizer or config has no use for.
        TypeError: `optimizer` is none of the things above. An optax transformation cannot be read.
        ImportError: The file is an `.h5` file, and h5py is not installed.

    Examples:
        >>> import optiframe, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> spec = optiframe.from_native(torch.optim.Adam(model.parameters(), weight_decay=0.1))
        >>> spec.name, spec.weight_decay.mode
        ('adam', 'l2')
        >>> config = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}, "max_grad_norm": 0.5}
        >>> optiframe.from_native(config).clip_norm.value
        0.5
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
