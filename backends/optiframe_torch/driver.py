"""`optiframe.Optimizer` on torch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe import trees
from optiframe.chain import Counters, Plan, progress
from optiframe.driver import Driver, Snapshot, check_shape, member_shape
from optiframe.params import ParamInfo, describe_by_name
from optiframe.spec import Spec
from optiframe_torch import sharding
from optiframe_torch.describe import describe_module
from optiframe_torch.engine import ensure_counters, find_counters
from optiframe_torch.optimizer import Optimizer, assign
from optiframe_torch.slots import fitted_slots, work_dtype


def create(
    spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
) -> Driver:
    if isinstance(params, torch.nn.Module):
        if members is not None:
            raise ValueError("members needs a dict of stacked tensors, not a module")
        described = describe_module(params)
    else:
        if isinstance(params, list) and all(
            isinstance(x, tuple) and isinstance(x[0], str) for x in params
        ):
            params = dict(params)  # From named_parameters().
        leaves = trees.flatten(params)
        for name, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                raise TypeError(
                    f"{name} is a {type(leaf).__name__}; pass one module, or only tensors"
                )
        infos = infos or [
            describe_by_name(n, member_shape(n, x.shape, members)) for n, x in leaves.items()
        ]
        described = dict(zip(leaves.values(), infos, strict=True))
        if len(described) != len(leaves):
            raise ValueError("a tensor appears twice in the parameters; pass tied weights once")
    native = Optimizer.__new__(Optimizer)
    native._start([(info.name, p) for p, info in described.items()], None, spec, described, members)
    native._fsdp_modules = sharding.fsdp_modules(params)
    return TorchDriver(native, params)


class TorchDriver(Driver):
    def __init__(self, native: Optimizer, params: Any) -> None:
        self.native, self.params, self.members = native, params, native._members

    @property
    def plan(self) -> Plan:
        return self.native._plan()

    def step(self, grads: Any, active: np.ndarray | None) -> None:
        if grads is not None:
            grads = trees.align(grads, [info.name for info in self.native._infos])
            grads = [_as_tensor(g, p) for g, p in zip(grads, self.native._params(), strict=True)]
            for info, grad in zip(self.native._infos, grads, strict=True):
                if grad is not None:
                    check_shape(info, grad.shape, self.members, "gradient")
        elif all(p.grad is None for p in self.native._params()):
            raise ValueError(
                "no parameter has a .grad: call backward() first, or pass the gradients"
            )
        engine = self.native._engine
        engine.given = (grads, True if active is None else active)
        try:
            self.native.step()
        finally:
            engine.given = ()

    def differentiate(self, loss_fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Any]:
        params = self.native._params()
        # Plain tensors are differentiated too; a Parameter without requires_grad is frozen.
        lent = [p for p in params if not (p.requires_grad or isinstance(p, torch.nn.Parameter))]
        self.native.zero_grad()
        try:
            for param in lent:
                param.requires_grad_(True)
            with torch.enable_grad():
                loss = loss_fn(self.params, *args)
                (loss.sum() if loss.ndim else loss).backward()  # DDP and FSDP hook into backward.
        finally:
            for param in lent:
                param.requires_grad_(False)
        return loss.detach(), None

    def arrays(self) -> list[Tensor]:
        return [param.detach().clone() for param in self.native._params()]

    def assign(self, arrays: Sequence[Any]) -> None:
        params = self.native._params()
        pairs = zip(arrays, params, strict=True)
        assign(params, [sharding.placed_like(_as_tensor(x, p), p) for x, p in pairs])
        sharding.reshard(self.native._fsdp_modules)

    def averages(self) -> list[Tensor]:
        return [average.clone() for average in self.native._averages()]

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self.native.averaged()

    def shaped(self, arrays: Sequence[Any]) -> Any:
        if isinstance(self.params, torch.nn.Module):
            return {info.name: x for info, x in zip(self.plan.infos, arrays, strict=True)}
        return trees.unflatten(self.params, arrays)

    def counters(self) -> Counters:
        held = find_counters(self.native._params(), self.native.state) or {}
        shape = () if self.members is None else (self.members,)
        first = self.plan.first_counters()
        return {n: np.full(shape, progress.to_python(held.get(n, x))) for n, x in first.items()}

    def advance(self, amounts: Mapping[str, int]) -> None:
        self.native.advance(**amounts)

    def resync(self) -> None:
        self.native.resync()

    def get_rate(self) -> float:
        return float(self.native.param_groups[0]["lr"])

    def set_rate(self, rate: float) -> None:
        self.native.param_groups[0]["lr"] = rate

    def to_numpy(self, array: Tensor) -> np.ndarray:
        array = sharding.whole(array.detach())
        return np.array((array.float() if array.dtype == torch.bfloat16 else array).cpu().numpy())

    def snapshot(self) -> Snapshot:
        plan, all_slots, started = self.plan, [], self.counters()["step"].any()
        for index, param in enumerate(self.native._params()):
            entry = self.native.state.get(param, {})
            fitted = fitted_slots(plan, index, param, entry, self.members)
            if "average" in fitted and "average" not in entry and started:
                fitted["average"] = param.detach().to(work_dtype(param))  # It never had a gradient.
            slots = {name: self.to_numpy(value) for name, value in fitted.items()}
            if "seen" in plan.slots(index):
                slots["seen"] = np.full(
                    () if self.members is None else self.members, entry.get("seen", 0.0)
                )
            all_slots.append(slots)
        return Snapshot(self.counters(), all_slots)

    def restore(self, snapshot: Snapshot) -> None:
        plan, params = self.plan, self.native._params()
        entries = []
        for index, (param, slots) in enumerate(zip(params, snapshot.slots, strict=True)):
            tensors = {
                name: torch.tensor(
                    np.ascontiguousarray(x).reshape(x.shape), dtype=work_dtype(param)
                )
                for name, x in slots.items()
            }
            entry: dict[str, Any] = fitted_slots(plan, index, param, tensors, self.members)
            if "seen" in slots:
                entry["seen"] = float(slots["seen"].max())
            entries.append(entry)
        self.native.state.clear()
        self.native.state.update(zip(params, entries, strict=True))
        counters = ensure_counters(plan, params, self.native.state)
        counters.update({name: progress.to_python(x) for name, x in snapshot.counters.items()})


def _as_tensor(value: Any, like: Tensor) -> Any:
    if value is None or isinstance(value, Tensor):
        return value if value is None or not value.requires_grad else value.detach()
    return torch.tensor(np.array(value), dtype=like.dtype, device=like.device)
