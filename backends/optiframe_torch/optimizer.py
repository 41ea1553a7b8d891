"""The `torch.optim.Optimizer` that runs a spec."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.chain import Plan, progress
from optiframe.params import ParamInfo
from optiframe.spec import Spec, SpecLike
from optiframe_torch import groups, loading, route, sharding
from optiframe_torch.describe import describe_module
from optiframe_torch.engine import Engine, ensure_counters, find_counters
from optiframe_torch.hooks import unwrapped_unless_observed
from optiframe_torch.ops import TorchOps
from optiframe_torch.slots import fitted_slots


class Optimizer(torch.optim.Optimizer):
    """One flat torch optimizer for any spec.

    `params` is a module, or what torch takes: parameters, named parameters or group dicts. Only a
    module tells the roles `norm` and `embedding`. `lr` replaces the spec's nominal rate, as does
    writing `param_groups[i]["lr"]`. `weight_decay` and the rule's options may be written too.
    """

    _fsdp_modules: Sequence[Any] = ()

    def __init__(self, params: Any, lr: float | None = None, *, spec: SpecLike) -> None:
        described: dict[Tensor, ParamInfo] = {}
        if isinstance(params, torch.nn.Module):
            described, self._fsdp_modules = describe_module(params), sharding.fsdp_modules(params)
            params = [(info.name, param) for param, info in described.items()]
        elif isinstance(params, Mapping):
            params = list(params.items())
        self._start(params, lr, Spec(spec), described, None)

    def _start(
        self,
        params: Any,
        lr: float | None,
        spec: Spec,
        described: Mapping[Tensor, ParamInfo],
        members: int | None,
    ) -> None:
        self.spec, self._members = spec, members
        self._infos: list[ParamInfo] = []
        self._engine = Engine(spec, self._infos, members)
        defaults = groups.defaults(spec)
        if lr is not None:
            defaults["lr"] = progress.checked_rate(lr)
        super().__init__(params, defaults)
        self._infos[:] = [
            described.get(p, info) for p, info in zip(self._params(), self._infos, strict=True)
        ]
        self._engine = Engine(spec, self._infos, members)
        self._plan().check_selectors()
        groups.warn_if_decay_is_replaced(spec, self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        if not isinstance(params, set):
            params = [params] if isinstance(params, Tensor) else list(params)
        start = len(self._infos)
        nameless = (
            len(self.param_groups) > 0
            and "param_names" in self.param_groups[0]
            and not any(isinstance(p, tuple) for p in params)
        )
        if nameless:  # torch wants names for all groups or none, and a module gives names unasked.
            params = [(str(start + i), param) for i, param in enumerate(params)]
        group = param_group | {"params": params}
        groups.read_group(
            self.spec, self.defaults | group, f"param_groups[{len(self.param_groups)}]"
        )
        tensors = [p[1] if isinstance(p, tuple) else p for p in params]
        if len(set(map(id, tensors))) != len(tensors):
            raise ValueError("a parameter is listed twice in one group; pass tied weights once")
        super().add_param_group(group)
        names = group.get("param_names")
        for i, param in enumerate(tensors):
            name = names[i] if names else str(start + i)
            self._infos.append(
                ParamInfo.of_bare(name, param.shape, named=bool(names) and not nameless)
            )

    @unwrapped_unless_observed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        run = self._engine.step
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        run(self.param_groups, self.state, *self._engine.given)
        return loss

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rate and gradient norm."""
        counters = find_counters(self._params(), self.state) or self._plan().first_counters()
        return {name: progress.to_python(x) for name, x in progress.metrics(counters).items()}

    def paths(self) -> dict[str, str]:
        """For each parameter, the path that the next step takes, and why if it is the slow one."""
        plan, params = self._plan(), self._params()
        why = route.reasons(plan, params, [p.grad for p in params], self._members is not None)
        paths = {
            i: f"multi-tensor: {reason}" if reason else "one-pass" for i, reason in why.items()
        }
        return {info.name: paths.get(i, "frozen") for i, info in enumerate(plan.infos)}

    def advance(self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0) -> None:
        """Add to the counts that schedules may use as their unit."""
        counters = ensure_counters(self._plan(), self._params(), self.state)
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens}
        counters.update(
            progress.advanced(counters, {n: progress.to_python(x) for n, x in amounts.items()})
        )

    @torch.no_grad()
    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        if self._engine.swapped:
            raise RuntimeError("resync cannot be used inside `with optimizer.averaged()`")
        plan = self._plan()
        for index, param in enumerate(self._params()):
            entry = self.state.get(param, {})
            for name in filter(entry.__contains__, plan.following(index)):
                entry[name].copy_(param)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        self._plan().require_average()
        if self._engine.swapped:
            yield
            return
        params = self._params()
        training = [param.detach().clone() for param in params]
        self._engine.swapped = True
        try:
            assign(params, self._averages())
            sharding.reshard(self._fsdp_modules)
            yield
        finally:
            assign(params, training)
            sharding.reshard(self._fsdp_modules)
            self._engine.swapped = False

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_as_plain_data, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load by name where there are names, keeping float32 slots, or change nothing."""

        def prepare(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return loading.prepare(saved, self.spec, self.param_groups, self._infos, self._members)

        with self.register_load_state_dict_pre_hook(prepare):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        infos = [dataclasses.asdict(info) for info in self._infos]
        try:
            spec: Any = self.spec.to_dict()  # Data, so that a pickle outlives our inner classes.
        except ValueError:
            spec = self.spec
        return super().__getstate__() | {"spec": spec, "_infos": infos, "_members": self._members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        entries = state["state"]
        for param, entry in entries.items():
            entries[param] = entry.entry if isinstance(entry, loading.Shielded) else entry
        super().__setstate__(state)
        if "spec" in state:
            self.spec = Spec(state["spec"])
            self._infos = [ParamInfo(**info) for info in state["_infos"]]
            self._engine = Engine(self.spec, self._infos, self._members)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _plan(self) -> Plan:
        return self._engine.groups.plan(self.param_groups)

    def _averages(self) -> Iterator[Tensor]:
        plan = self._plan()
        for index, param in enumerate(self._params()):
            entry, param = self.state.get(param, {}), param.detach()
            started = any(name in entry for name in plan.slots(index))
            slots = fitted_slots(plan, index, param, entry, self._members) if started else {}
            yield plan.averaged(TorchOps(param.device), index, param, slots)


@torch.no_grad()
def assign(params: list[Tensor], values: Any) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(value)


def _as_plain_data(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return torch.tensor(value)
        return value.item() if isinstance(value, np.generic) else value

    plan = optimizer._plan()
    counters = plan.first_counters()  # Other names are left from options that have since changed.
    saved["state"] = {
        key: {n: plain(x) for n, x in entry.items() if n in counters or n in plan.slots(key)}
        for key, entry in saved["state"].items()
        if entry
    }
    if saved["state"]:  # torch.distributed.checkpoint wants an entry for all parameters or none.
        for index in (i for i in range(len(plan.infos)) if not plan.slots(i)):
            saved["state"].setdefault(index, {})
    for group in saved["param_groups"]:
        group.update({name: plain(value) for name, value in group.items()})
        group[loading.STAMP] = loading.stamp(optimizer.spec)
