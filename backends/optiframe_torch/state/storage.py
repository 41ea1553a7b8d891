"""A torch optimizer's state, which is all in its `state` and `param_groups`."""

import gc
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.base.ops import Array, known_zero, to_numpy
from optiframe.errors import SpecError
from optiframe.params import ParamInfo
from optiframe.plan.plan import REMAINDER, Counters, Plan
from optiframe.rules import Slots
from optiframe.spec import Spec
from optiframe.state import averaging, buffers, life
from optiframe.state.storage import Pin, Storage
from optiframe.state.tallies import Columns
from optiframe.state.written import Settings, Written
from optiframe_torch import capture, forks, sharding
from optiframe_torch.counts.entries import Entries
from optiframe_torch.ops import TorchOps
from optiframe_torch.peers import Peers
from optiframe_torch.replicas import Replicas
from optiframe_torch.slots import as_tensor, fitted_slots, slot_shape, work_dtype
from optiframe_torch.state import lending
from optiframe_torch.state.buffers import TorchBuffers
from optiframe_torch.state.model import Model
from optiframe_torch.state.param_groups import options, schedulers
from optiframe_torch.state.param_groups.groups import Groups
from optiframe_torch.state.param_groups.names import Names
from optiframe_torch.step import probe
from optiframe_torch.step.buffers import following
from optiframe_torch.step.executor import TorchExecutor
from optiframe_torch.step.on_device import DeviceExecutor

_GRADIENT, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")
_IS, _NONES = operator.is_, itertools.repeat(None)


class TorchStorage(Storage):
    """Each use rereads `state` and `param_groups`, which hosts edit. Slots are made on demand."""

    in_place = True
    lends_averages = False
    """Whether a caller may hold the averages' tensors. Loading must then write into them."""
    is_evaluating = False
    """Whether the weights are `swapped` by `eval()`, rather than by `averaged()`."""
    calls_of_scaler = 0
    """How often GradScaler has called `takes_overflow` since the last step."""

    replicas: Replicas | None = None
    buffers: TorchBuffers | None = None

    def __init__(
        self, optimizer: Any, spec: Spec, members: int | None, peers: Peers | None = None
    ) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)  # A cycle would delay freeing the slots.
        self.members, self.xp = members, TorchOps(torch.device("cpu"))
        self.needs_loss = spec.needs_loss
        self.names = Names(members)
        self.model = Model()
        self.fsdp_modules: Sequence[Any] = ()
        self._fsdp_found: weakref.WeakSet[Any] | None = None
        self.kept: Sequence[lending.Kept] = ()
        """Inside `averaged()`, the training weights."""
        self._hooks: list[Any] = []
        self._old_starts: Mapping[int, float] = {}
        """Between a load under a new rate and the next step, the saved schedulers' first rates."""
        self.saved_averages: list[weakref.ref[Tensor]] = []
        """The views of lent averages that state dicts hold."""
        self._last_written: list[Written] = []
        self.params: list[Tensor] = []
        self._infos: list[ParamInfo] = []
        groups = self.groups = Groups(spec, members)
        self._entries = Entries(members, lambda: groups.written)
        self._executor = TorchExecutor(members)
        self._device_executor = DeviceExecutor(members, probe.check)
        self.peers = self._executor.peers = self._device_executor.peers = peers
        self._entries.are_copies = bool(peers)
        self.lock = forks.step_lock()  # Kernels release the GIL, and their tables are shared.

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        return self._refresh()

    def take_model(self, model: torch.nn.Module) -> None:
        self.model, self.fsdp_modules = Model(model), sharding.fsdp_modules(model)
        self.replicas = Replicas.of(model)
        self._executor.replicas = self._device_executor.replicas = self.replicas

    def take_buffers(self, held: TorchBuffers) -> None:
        self.buffers = held.join(self, self._optimizer)
        held.read()  # It refuses a buffer that cannot be averaged.

    def _refresh(self) -> Plan:
        """The plan for the groups as they are now. It brings `params` and `groups` up to date."""
        groups = self._optimizer.param_groups
        params: list[Tensor] = []
        for group in groups:
            params += group["params"]
        if [*map(_DTYPE, params)] != self.groups.dtypes or not all(map(_IS, params, self.params)):
            self._drop_remainders_of_converted()
            self._infos = self.names.describe(groups, params, self.params)
            self.params = params
            self.groups.dtypes = [*map(_DTYPE, params)]
        try:
            self._plan = self.groups.plan(groups, self._infos)
        except KeyError:  # A group that was assigned, and not added.
            for group in groups:
                group |= self._optimizer.defaults | group
            self._plan = self.groups.plan(groups, self._infos)
        return self._plan

    @property
    def while_swapped(self) -> str:  # type: ignore[override]
        if self.is_evaluating:
            return "after eval(), or on state that was saved inside averaged(); call train() first"
        return Storage.while_swapped

    @property
    def slot_names(self) -> set[str]:
        """Every slot name that the parameters have had. A changed group may leave some unused."""
        return self._entries.slot_names

    def redescribe(self, infos: Sequence[ParamInfo], pin: Pin | None = None) -> None:
        with self.lock:
            self._infos, self.names.pin = list(infos), pin
            self.names.known.update(zip(self.params, infos, strict=True))
            plan = self._refresh()
            for index, param in enumerate(self.params):
                entry, declared = self._optimizer.state.get(param, {}), plan.slots(index)
                for name in entry.keys() & self.slot_names:
                    shape = name in declared and slot_shape(declared[name], param, self.members)
                    if entry[name].shape != shape:
                        del entry[name]

    def take_spec(self, spec: Spec) -> None:
        with self.lock:
            self._optimizer.spec = spec
            self.groups.take_spec(spec)
            self.show_schedules()

    def _drop_remainders_of_converted(self) -> None:
        for param, dtype in zip(self.params, self.groups.dtypes, strict=True):
            if param.dtype != dtype and dtype.itemsize == 2:
                self._optimizer.state.get(param, {}).pop(REMAINDER, None)

    def step(self, grads: Sequence[Any] | None, active: Any) -> None:
        with self.lock:
            if self.swapped:
                life.wait_for_training_weights(self, "step")
            plan, params = self._refresh(), self.params
            state, held, model = self._optimizer.state, self._entries, self.model
            grads = grads or [*map(_GRADIENT, params)]
            if not state and self._only_asks_for_slots(plan, grads):
                return
            if self.replicas:
                self.replicas.meet_and_compare(self, plan, grads)
            if plan.needs_loss:
                life.require_solver(self)
            if plan.estimates:
                self._require_shared_options(plan)
            self.calls_of_scaler = 0
            if model.countdown and grads and not any(map(_IS, grads, _NONES)):
                model.countdown -= 1
            else:
                if self._old_starts:
                    self.settle_schedulers()
                    plan, self._old_starts = self._refresh(), {}
                model.check(params, grads)
                if not self.peers and all(map(_IS, grads, _NONES)):
                    return
            if self.peers and not self._takes_part(self.peers, plan, grads):
                return
            for observe in self.observers:
                observe(grads)
            entries, self._last_written = held.read(plan, params, state), self.groups.written
            ending = self.buffers and following(self, held)
            try:
                if held.device:
                    self._step_on_device(plan, grads, entries, active)
                else:
                    if capture.is_capturing():
                        capture.refuse("a step of parameters on the CPU", "")
                    counters, written = held.counters, self.groups.written
                    self._executor.run(
                        plan, params, grads, entries, held.tallies, counters, written, active
                    )
            finally:  # A step that is interrupted, or that raises, may have counted.
                if held.links:
                    held.settle(entries)
                elif not held.device:
                    held.shown.show(held.counters)
                if self.groups.options.scheduled:
                    self._show_coming(held)
                if ending:
                    ending.close()
            if self.replicas:
                self.replicas.note_slots(self)
            watch = self.watch
            if watch.countdown > 1:  # Inlined from `life.watch`, to save small models a call.
                watch.countdown -= 1
            elif not capture.is_capturing():
                life.watch(self)

    def forget_routes(self) -> None:
        self._executor.route = self._device_executor.route = None

    def _only_asks_for_slots(self, plan: Plan, grads: Sequence[Any]) -> bool:
        """torch.distributed.checkpoint makes a new optimizer's slots by a step with zero gradients
        at a rate of 0. That is no update of the run, so this makes the slots and nothing else."""
        rates = [each.values.get("lr") for each in self.groups.written]
        given = [index for index, grad in enumerate(grads) if grad is not None]
        if self.peers or not given or not all(map(known_zero, rates)) or capture.is_capturing():
            return False
        for grad in map(grads.__getitem__, given):
            if grad.is_meta or grad.layout != torch.strided or sharding.whole(grad.abs().sum()):
                return False
        self.entries(create=True)
        for index in given:
            self.write_slots(index, {})
        buffers.views(self)
        return True

    def _show_coming(self, held: Entries) -> None:
        ready = self._device_executor.coming if held.device else {}
        self.groups.show(held.xp, self._optimizer.param_groups, held.read_counters(), ready)

    def _require_shared_options(self, plan: Plan) -> None:
        for key in getattr(plan.spec.rule, "shared_options", ()):
            first, *rest = (x.values.get(key, plan.nominals[key]) for x in self.groups.written)
            if any(np.any(other != first) for other in rest):
                raise SpecError(
                    f"{key}: the param groups differ in it, but {plan.spec.name} has one estimate."
                )

    def _takes_part(self, peers: Peers, plan: Plan, grads: Sequence[Any]) -> bool:
        """A call counts on all ranks if any has a gradient. A rank without parameters waits."""
        counts = peers.summed(sum(grads[index] is not None for index in plan.trained)) > 0
        if counts and not grads and plan.needs_norm:
            peers.summed(0.0)
        return bool(counts and grads)

    def _step_on_device(self, plan: Plan, grads: Any, entries: Any, active: Any) -> None:
        state, groups, executor = self._entries.device, self.groups, self._device_executor
        if capture.is_capturing():
            groups.refuse_what_a_replay_would_miss(self._optimizer.param_groups)
        state.settings.upload(plan, groups.written, groups.live)
        executor.run_on(state, plan, self.params, grads, entries, active)

    def follow(self, source: Any) -> None:
        """Put the tensors that a spec's dict holds where its numbers are, to be read each step."""
        optimizer = self._optimizer
        for setting, tensor in options.tensors_in(source, self.groups.options.settings):
            for group in (optimizer.defaults, *optimizer.param_groups):
                if options.get(group, setting) is setting.nominal:
                    options.put(group, setting, tensor)
            self.groups.read_again()

    def keep_addresses(self) -> Callable[[], None]:
        """Call this before a load, and its result afterwards, to keep tensors at their addresses.

        A caller may hold the averages, and a captured graph points at all of the state.
        """
        is_captured = self._entries.device and self._entries.device.captured
        plan, state, live = self.plan, self._optimizer.state, self.groups.live
        held = [
            (index, name, state[param][name])
            for index, param in enumerate(self.params)
            for name in plan.slots(index).keys() & state.get(param, {})
            if is_captured or (self.lends_averages and name == "average")
        ]
        while self.saved_averages:  # An earlier state dict keeps its numbers.
            if (saved := self.saved_averages.pop()()) is not None:
                saved.data = saved.clone()

        def move_back() -> None:
            if is_captured:
                self.groups.move_into(self._optimizer.param_groups, live)
            if held:
                self.entries(create=True)
                if self.lends_averages:
                    averaging.views(self)  # Starts the averages that the new state lacks.
            for index, name, old in held:
                if (new := self.read_slots(index).get(name)) is not None and new.shape == old.shape:
                    self.write_slots(index, {})
                    self._optimizer.state[self.params[index]][name] = old.copy_(new)
            self.update_graphs()

        return move_back

    def update_graphs(self) -> None:
        """Put the settings where a CUDA graph's replay reads them."""
        if (state := self._entries.device) and state.captured:
            state.settings.upload(plan := self._refresh(), self.groups.written, self.groups.live)
            state.settings.follow_tensors()
            self._device_executor.warn_unless_captured_with(plan)

    def after_new_group(self) -> None:
        """A new group's entries are made only when needed, so that adding groups stays cheap."""
        held = self._entries
        if held.device and held.device.captured:
            self.entries()
            self.update_graphs()
        if self.groups.options.scheduled and held.shown is not None:
            self.groups.show(held.xp, self._optimizer.param_groups[-1:], held.read_counters())

    def show_schedules(self) -> None:
        if self.groups.options.scheduled:
            held = self.entries()
            self.groups.show(held.xp, self._optimizer.param_groups, held.read_counters())

    def entries(self, create: bool = False, are_copies: bool = False) -> Entries:
        """Reading leaves an empty `state` empty, which hosts take for an optimizer that is new."""
        with self.lock:
            plan, state, held = self.plan, self._optimizer.state, self._entries
            held.are_copies = are_copies or bool(self.peers)
            try:
                entries = held.read(
                    plan, self.params, state if create or any(state.values()) else {}
                )
            finally:
                held.are_copies = bool(self.peers)
            if not held.device:
                held.settle(entries)  # An interrupt may have come before a step had done that.
        return held

    def read_params(self) -> list[Tensor]:
        return [param.detach() for _, param in zip(self.plan.infos, self.params, strict=True)]

    def write_params(self, values: Iterable[Array]) -> None:
        self._write(zip(self.read_params(), values, strict=True))

    def _write(self, pairs: Iterable[tuple[Tensor, Array]]) -> None:
        for param, value in pairs:
            param.detach().copy_(sharding.placed_like(as_tensor(value, param), param))
        sharding.reshard(self._sharded_modules())
        if self.peers:
            self.peers.share(self.params)
        torch.clear_autocast_cache()  # The cache holds the old weights, in 16 bits.

    def _sharded_modules(self) -> Sequence[Any]:
        """A parameter does not name its module, so without the model take all FSDP modules."""
        if self.model.module is not None or not any(map(sharding.is_sharded, self.params)):
            return self.fsdp_modules
        if self._fsdp_found is None:
            kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
            found = (x for x in gc.get_objects() if issubclass(type(x), kind))
            self._fsdp_found = weakref.WeakSet(found)
        return [*self._fsdp_found]

    def swappable(self) -> list[int]:
        """A frozen parameter is its own average, and under an adapter it is most of the model."""
        return [i for i in self.plan.trained if self.params[i].requires_grad or self.has_slots(i)]

    @torch.inference_mode(False)
    def keep_params(self) -> list[Array]:
        changing, ours = set(self.swappable()), set(self.params)
        kept = [lending.Kept.of(x, True, i in changing) for i, x in enumerate(self.params)]
        others = [x for x in self.peers.described() if x not in ours] if self.peers else []
        self.kept = kept + [lending.Kept.of(x, False, x.requires_grad) for x in others]
        return list(self.kept)

    @torch.inference_mode(False)
    def lend_params(self, values: Sequence[Array]) -> None:
        pairs = [x for x in zip(self.kept, values, strict=False) if x[0].weights is not None]
        self._write((kept.param, value) for kept, value in pairs if not kept.is_shared)
        lending.move_out(self.kept)
        for kept, value in pairs:
            if kept.is_shared:
                kept.param.detach().copy_(value)
        if any(map(sharding.is_sharded, self.params)):
            model = self.model.module
            modules = self._sharded_modules() if model is None else [model]
            for module in modules:
                self._hooks.append(module.register_state_dict_post_hook(lending.copy_shards))

    @torch.inference_mode(False)
    def return_params(self, kept: Sequence[Array]) -> None:
        for hook in self._hooks:
            hook.remove()
        lending.move_back(kept)
        ours = (x for x in kept if x.weights is not None)
        self._write((x.param, x.weights) for x in ours if not (x.is_shared and x.is_home))
        self.kept, self._hooks = (), []

    def read_slots(self, index: int) -> Slots:
        param = self.params[index]
        entry = self._optimizer.state.get(param, {})
        return fitted_slots(self._plan, index, param, entry, self.members)

    def existing_slots(self, index: int) -> list[Tensor]:
        entry = self._optimizer.state.get(self.params[index], {})
        return [x for x in map(entry.get, self._plan.slots(index)) if isinstance(x, Tensor)]

    def has_slots(self, index: int) -> bool:
        entry = self._optimizer.state.get(self.params[index], {})
        return not entry.keys().isdisjoint(self._plan.slots(index))

    def write_slots(self, index: int, slots: Slots) -> None:
        param, held = self.params[index], self.read_slots(index)
        for name, value in slots.items():
            value = as_tensor(value, param, work_dtype(param))
            held[name].copy_(sharding.placed_like(value, held[name]))
        if not any(self._optimizer.state.values()):
            self.entries(create=True)
        self._optimizer.state.setdefault(param, {}).update(held)

    def write_slot_rows(self, index: int, name: str, rows: Array, axis: int, first: int) -> None:
        self.write_slots(index, {})
        self.read_slots(index)[name].narrow(axis, first, rows.shape[axis]).copy_(rows)

    def read_counters(self) -> Counters:
        return self.entries().read_counters()

    def write_counters(self, counters: Counters) -> None:
        if counters:
            self.entries(create=True).write_counters(counters)
            self.show_schedules()

    def read_tallies(self) -> Columns:
        return self.entries().tallies.columns()

    def write_tallies(self, columns: Columns) -> None:
        self.entries(create=True).write(self.plan, self.params, self._optimizer.state, columns)

    def read_settings(self) -> list[Settings]:
        self.groups.read_again()
        self._refresh()
        return [dict(each.values) for each in self.groups.written]

    def write_settings(self, settings: Sequence[Settings]) -> None:
        capture.refuse("writing hyperparams", "Write them between replays.")
        if self.peers:
            raise RuntimeError(
                "ZeroRedundancyOptimizer would overwrite or lose these settings. Write its own "
                "param_groups, or schedule them in the spec."
            )
        with self.lock:
            self.read_settings()
            self.groups.write(self._optimizer.param_groups, self._optimizer.defaults, settings)
            self.update_graphs()
            self.show_schedules()

    def last_settings(self) -> list[Written]:
        is_known = len(self._last_written) == len(self.plan.host_rules)
        if is_known and not any(self.groups.live):
            return self._last_written
        return super().last_settings()

    def first_settings(self) -> list[Settings]:
        self._refresh()
        return self.groups.first

    def scheduler_starts(self) -> dict[int, float]:
        self.settle_schedulers()
        return schedulers.starts(self._optimizer.param_groups)

    def rebase_schedulers(self, old_starts: Mapping[int, float]) -> None:
        self._old_starts, self.model.countdown = old_starts, 0

    def settle_schedulers(self) -> None:
        if self._old_starts:
            schedulers.rebase(self._old_starts, self._optimizer.param_groups)

    def proportions(self, key: str) -> list[float]:
        return self.groups.proportions(self._optimizer.param_groups, key)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(to_numpy(sharding.whole(array)))
