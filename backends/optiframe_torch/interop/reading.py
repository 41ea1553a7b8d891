"""Reads a stock torch optimizer, with its param groups and scheduler, into a spec."""

import contextlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base.fields import NonNegative
from optiframe.dialects.libraries import torch_schedulers, transformers_schedules
from optiframe.errors import SpecError
from optiframe.params import ROLES, ParamInfo
from optiframe.params.infer.trees import without_settled_doubts
from optiframe.schedules import read_value
from optiframe.spec import Spec
from optiframe_torch.describe import describe_module

# Without its layer, a parameter's rank is all that tells its role.
_BY_RANK = {"kernel": ["kernel", "embedding"], "bias": ["bias", "norm"], "other": ["other"]}


def read(optimizer: Any, scheduler: Any, model: Any) -> Spec:
    return read_described(optimizer, scheduler, None if model is None else infos_of(model))


def read_described(
    optimizer: Any, scheduler: Any, infos: Mapping[Tensor, ParamInfo] | None
) -> Spec:
    """`optimizer` and `scheduler` may be lists."""
    parts = _paired(_listed(optimizer), [x for x in _listed(scheduler) if x is not None])
    groups, configs = [], []
    for part, its_scheduler in parts:
        for number, group in enumerate(part.param_groups):
            if group["params"]:
                groups.append(group)
                configs.append(_config(part, its_scheduler, number))
    specs = [Spec(config) for config in configs]
    infos = _bare_infos(groups) if infos is None else infos

    # The main settings are those of a group that has a rate to scale, and of matrices if any.
    main = max(
        range(len(groups)),
        key=lambda i: (configs[i]["lr"] > 0, any(p.ndim > 1 for p in groups[i]["params"])),
    )
    overrides = []
    for group, config, spec in zip(groups, configs, specs, strict=True):
        if override := _override(config, spec, configs[main], specs[main]):
            overrides.append({"match": selectors(group["params"], infos), **override})
    held = {param for group in groups for param in group["params"]}
    if held - infos.keys():
        raise SpecError("model: the optimizer has parameters that this model lacks.")
    if idle := [p for p in infos if p.requires_grad and p not in held]:
        overrides.append({"match": selectors(idle, infos), "frozen": True})
    return Spec(configs[main] | {"groups": overrides})


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, (list, tuple)) else [given]


def _paired(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each optimizer with its scheduler or None. No two may share a parameter."""
    pairs, held = [], set[Tensor]()
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"from_native takes an optimizer, not a {type(optimizer).__name__}")
        _require_stock(optimizer)
        if not held.isdisjoint(params_of(optimizer)):
            raise SpecError(
                "optimizer: two of these share a parameter, and a spec updates each one only once."
            )
        held.update(params_of(optimizer))
        own = [x for x in schedulers if getattr(x, "optimizer", None) is optimizer]
        if len(own) > 1:
            raise SpecError("scheduler: join those of one optimizer in a ChainedScheduler.")
        pairs.append((optimizer, own[0] if own else None))
    if sum(scheduler is not None for _, scheduler in pairs) < len(schedulers):
        raise SpecError("scheduler: it does not belong to this optimizer.")
    return pairs


def params_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_stock(instance: Any) -> bool:
    return type(instance).__module__.startswith("torch.optim")


def _require_stock(instance: Any) -> None:
    cls = type(instance)
    if not is_stock(instance):
        raise SpecError(
            f"{cls.__module__}.{cls.__name__} is not one of torch.optim's own classes, so its "
            "arithmetic is not known."
        )


def _config(optimizer: Any, scheduler: Any, number: int) -> dict[str, Any]:
    group = optimizer.param_groups[number]
    # Hosts keep notes of their own in param groups, which torch does not read.
    config = {key: group[key] for key in optimizer.defaults if key in group}
    if not config.get("differentiable"):
        config.pop("differentiable", None)  # Added to every optimizer that is loaded or copied.
    if type(optimizer).__name__ == "Adafactor" and config["eps"][0] is None:
        config["eps"] = (torch.finfo(group["params"][0].dtype).eps, config["eps"][1])
    config["lr"] = float(group["lr"] if scheduler is None else group.get("initial_lr", group["lr"]))
    if scheduler is not None:
        config["lr_scheduler"] = scheduler_config(scheduler, number)
    return {"dialect": "torch", "name": type(optimizer).__name__, **config}


def scheduler_config(scheduler: Any, number: int) -> dict[str, Any]:
    _require_stock(scheduler)
    name = type(scheduler).__name__
    config: dict[str, Any] = {"name": name}
    if name in torch_schedulers.CYCLES:
        return config | (_one_cycle if name == "OneCycleLR" else _cyclic)(scheduler, number)
    if name == "LambdaLR" and (named := _of_transformers(scheduler, number)):
        return named
    if (row := torch_schedulers.SCHEDULERS.get(name)) is None:
        return config
    for key, parameter in inspect.signature(row).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if key == "schedulers":
            config[key] = [scheduler_config(part, number) for part in scheduler._schedulers]
        elif key == "milestones" and name == "SequentialLR":
            config[key] = list(scheduler._milestones)
        elif key == "milestones":
            config[key] = list(scheduler.milestones.elements())
        elif key == "lr_lambda":
            config[key] = scheduler.lr_lambdas[number]
        else:
            config[key] = getattr(scheduler, key)
    return config


def _one_cycle(scheduler: Any, number: int) -> dict[str, Any]:
    group, phases = scheduler.optimizer.param_groups[number], scheduler._schedule_phases
    config = {"max_lr": float(group["max_lr"]), "total_steps": scheduler.total_steps}
    config["pct_start"] = (phases[0]["end_step"] + 1) / scheduler.total_steps
    config |= {"anneal_strategy": scheduler._anneal_func_type, "three_phase": len(phases) == 3}
    if group["max_lr"]:
        config["div_factor"] = float(group["max_lr"] / group["initial_lr"])
        config["final_div_factor"] = float(group["initial_lr"] / group["min_lr"])
    if not scheduler.cycle_momentum:
        return config | {"cycle_momentum": False}
    return config | {key: group[key] for key in ("base_momentum", "max_momentum")}


def _cyclic(scheduler: Any, number: int) -> dict[str, Any]:
    up = round(scheduler.total_size * scheduler.step_ratio, 9)
    config = {"step_size_up": up, "step_size_down": scheduler.total_size - up}
    config |= {"base_lr": scheduler.base_lrs[number], "max_lr": scheduler.max_lrs[number]}
    config |= {"mode": scheduler.mode, "gamma": scheduler.gamma}
    config["scale_fn"] = scheduler._scale_fn_custom
    if not scheduler.cycle_momentum:
        return config | {"cycle_momentum": False}
    config["base_momentum"] = scheduler.base_momentums[number]
    return config | {"max_momentum": scheduler.max_momentums[number]}


def _of_transformers(scheduler: Any, number: int) -> dict[str, Any] | None:
    """The config of a transformers schedule. None for another function, or for invalid lengths."""
    lr = float(scheduler.base_lrs[number])
    if config := transformers_schedules.config_of(scheduler.lr_lambdas[number], lr):
        with contextlib.suppress(SpecError):
            read_value(torch_schedulers.read(config, lr, ""), NonNegative, "")
            return config
    return None


def _override(
    config: Mapping[str, Any], spec: Spec, main_config: Mapping[str, Any], main: Spec
) -> dict[str, Any]:
    if spec.maximize != main.maximize:
        raise SpecError("maximize: differs between the param groups; a spec has one direction.")
    scheduler = config.get("lr_scheduler")
    override: dict[str, Any] = {}
    is_scaled = config["lr"] != main_config["lr"]
    if scheduler != main_config.get("lr_scheduler") or (
        is_scaled and torch_schedulers.floors(scheduler)
    ):
        if spec.lr != main.lr:
            override["lr"] = spec.lr
    elif is_scaled:
        override["lr_scale"] = config["lr"] / main_config["lr"]
    if spec.rule != main.rule:
        override["rule"] = spec.rule.to_data()
    if spec.weight_decay != main.weight_decay or "rule" in override:
        override["weight_decay"] = spec.weight_decay.to_data() if spec.weight_decay else 0.0
    return override


def infos_of(model: Any) -> dict[Tensor, ParamInfo]:
    if isinstance(model, torch.nn.Module):
        return describe_module(model)
    return _settled({x: ParamInfo.of_bare(name, x.shape) for name, x in dict(model).items()})


def _settled(infos: Mapping[Tensor, ParamInfo]) -> dict[Tensor, ParamInfo]:
    """The infos without the doubts that `to_torch` would settle."""
    return dict(zip(infos, without_settled_doubts([*infos.values()]), strict=True))


def _bare_infos(groups: Sequence[Mapping[str, Any]]) -> dict[Tensor, ParamInfo]:
    infos = {}
    for group in groups:
        for i, param in enumerate(group["params"]):
            name = group["param_names"][i] if "param_names" in group else ""
            infos[param] = ParamInfo.of_bare(name, param.shape, named=bool(name))
    return _settled(infos)


def selectors(params: Sequence[Tensor], infos: Mapping[Tensor, ParamInfo]) -> list[str]:
    """What selects exactly these parameters: roles, which carry to other frameworks, or names."""
    chosen = set(params)
    if chosen - infos.keys():
        raise SpecError("model: the optimizer has parameters that this model lacks.")
    roles = {infos[param].role for param in chosen}
    named = all(infos[param].named for param in chosen)
    bare = all(info.bare for info in infos.values())
    if chosen == {p for p, info in infos.items() if info.role in roles} and not (bare and named):
        roles_in_order = [role for role in ROLES if role in roles]
        return [r for role in roles_in_order for r in _BY_RANK[role]] if bare else roles_in_order
    if not named:
        raise SpecError(
            "param_groups: they differ, and a spec selects parameters by role or name, which "
            "these lack. Pass model=..., or give the optimizer named parameters."
        )
    names = {infos[param].name for param in chosen}
    if twins := [x.name for p, x in infos.items() if p not in chosen and x.name in names]:
        raise SpecError(
            f"param_groups: they differ, and several have a parameter named {twins[0]!r}. "
            "Pass model=..., which gives each its whole name."
        )
    return [f"re:^{re.escape(infos[param].name)}$".replace(r"\.", "[./]") for param in params]
