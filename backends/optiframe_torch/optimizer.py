"""The `torch.optim.Optimizer` that runs a spec."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optiframe.base import interrupts, trees, versions
from optiframe.base.ops import known_zero
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import Described
from optiframe.plan import checks
from optiframe.plan.plan import IN_A_ROW, Plan
from optiframe.spec import Spec, SpecLike
from optiframe.state import averaging, buffers, life, progress, resetting
from optiframe.state.hyperparams import Hyperparams
from optiframe.upgrade import roles
from optiframe_torch import upgrade
from optiframe_torch.describe import describe_module
from optiframe_torch.hooks import unwrapped_unless_observed
from optiframe_torch.peers import Peers
from optiframe_torch.state import modes, scaling, stock_state
from optiframe_torch.state.buffers import TorchBuffers
from optiframe_torch.state.param_groups import overrides, scheduled
from optiframe_torch.state.solving import ClosureProblem
from optiframe_torch.state.state_dict import buffers as saved_buffers
from optiframe_torch.state.state_dict import loading, notes, resuming, saving
from optiframe_torch.state.storage import TorchStorage
from optiframe_torch.step import planner

_PICKLED = ("spec", "_infos", "_members", "_format", "_written", "_skips", "_buffers")


class Optimizer(torch.optim.Optimizer):
    """One flat torch optimizer for any spec.

    `params` is a module, or what torch takes: parameters, named parameters or group dicts. Only a
    module tells the roles `norm` and `embedding`. `lr` replaces the spec's nominal rate, as does
    writing `param_groups[i]["lr"]`. `weight_decay` and the rule's options may be written too.

    The spec's own `groups` do not show in `param_groups`, and their `rule` and `weight_decay` win;
    a key that therefore reaches no parameter is refused. A key of the chain, such as `clip_norm`,
    is refused there. A tensor given for a setting is read in every step. With several groups,
    `hyperparams` keeps their ratios of `lr` and `weight_decay` and gives any other value to all,
    and `del` returns each to its first value. A group that is added later starts at the
    constructor's rate.

    From the first step on, `state[p]["step"]` is each parameter's own count, which the rule reads
    unless `count` is `shared`. You may read, write or delete an entry, and assign `param_groups`;
    the run and its schedules go on. Emptying all of `state` starts a new run and frees the slots,
    so read `average` again. One entry also holds the run's counters, as `run_counters.step` and so
    on, and a 16-bit parameter's entry holds `weight_remainder`. All values are tensors, which
    change in place and which `state_dict()` shares. Several optimizers may hold the same tensors,
    also in shared memory, and then share the run's count.

    `load_state_dict` matches by name where there are names, and checks everything first. If this
    spec or a group was made with other values than the saved one, its values win. A state dict that
    is saved after `eval()` or inside `averaged()` has the training weights too, which `train()`
    brings back.
    """

    _is_built = True

    def __init__(self, params: Any, lr: float | Tensor | None = None, *, spec: SpecLike) -> None:
        self.spec, described, members = Spec(spec), {}, None
        source = params if isinstance(params, torch.nn.Module) else None
        if isinstance(params, Described):
            described = dict(zip(trees.flatten(params.tree).values(), params.infos, strict=True))
            members, source = params.members, params.buffers
        elif isinstance(params, torch.nn.Module):
            described = describe_module(params)
        self.storage = TorchStorage(self, self.spec, members, Peers.of_caller(self.spec))
        self.storage.names.known.update(described)
        if isinstance(params, torch.nn.Module):
            self.storage.take_model(params)
        if isinstance(params, (Described, torch.nn.Module)):
            params = [(info.name, param) for param, info in described.items()]
        defaults = self.storage.groups.options.defaults() | notes.live_keys(self.spec)
        if lr is not None:
            rate = progress.checked_rate(lr)
            defaults["lr"] = lr if isinstance(lr, Tensor) else rate
        self._is_built = False
        super().__init__(list(params.items()) if isinstance(params, Mapping) else params, defaults)
        del self._is_built
        peers = self.storage.peers
        plan = Plan(self.spec, [*peers.described().values()]) if peers else self.storage.plan
        plan.check_selectors(self._undecayed())
        rates = [each.get("lr", plan.nominal_lr) for each in self.storage.groups.first]
        overrides.warn_if_rate_is_replaced(plan, spec, rates, lr is not None)
        overrides.warn_if_decay_is_replaced(self.spec, defaults["weight_decay"], self.param_groups)
        self.storage.follow(spec)
        if buffers.are_asked_for(self.spec):
            if source is None:
                raise buffers.without_a_model()
            self.storage.take_buffers(TorchBuffers(source))
        if peers:
            self.register_step_pre_hook(resuming.follow_shard)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        with self.storage.lock:
            self._require_no_swap("add_param_group")
            self._add_param_group(param_group)

    def _require_no_swap(self, action: str) -> None:
        if not self.storage.is_evaluating:
            life.wait_for_training_weights(self.storage, action)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        if not isinstance(params, set):  # torch raises its own error for a set.
            params = _each_once([params] if isinstance(params, Tensor) else list(params))
        if self.storage.peers:
            self.storage.names.known.update(self.storage.peers.described())
        start = sum(len(group["params"]) for group in self.param_groups)
        nameless = (
            len(self.param_groups) > 0
            and "param_names" in self.param_groups[0]
            and not any(isinstance(p, tuple) for p in params)
        )
        if nameless:  # torch wants names for all groups or none, and a module gives names unasked.
            params = [(str(start + i), param) for i, param in enumerate(params)]
        tensors = (p[1] if isinstance(p, tuple) else p for p in params)
        dtype = next((p.dtype for p in tensors if torch.is_tensor(p)), torch.float32)
        group = stock_state.in_our_words(param_group, self.spec.rule, dtype) | {"params": params}
        group |= notes.live_keys(self.spec)
        path = f"param_groups[{len(self.param_groups)}]"
        first = self.storage.groups.options.own_settings(group, self.defaults, path)
        super().add_param_group(group)
        groups = self.storage.groups
        groups.first = [*groups.first[: len(self.param_groups) - 1], first]
        groups.flags = [*groups.flags[: len(self.param_groups) - 1], groups.options.flags_of(group)]
        try:
            if self._is_built:
                self._check_added(start)
        except SpecError:
            del self.param_groups[-1], groups.first[-1], groups.flags[-1]
            raise
        if self.storage.peers:
            resuming.mark_shard(self.spec, groups, self.param_groups)
        if any(self.state.values()):
            self.storage.after_new_group()

    def _check_added(self, start: int) -> None:
        """Planning for all groups is slow, so do it only if the new group may have a problem."""
        storage, group = self.storage, self.param_groups[-1]
        if storage.groups.may_object_to(group, storage.names.describe_alone(group, start)):
            checks.check_added(self.spec, storage.plan.infos, start, self._undecayed())

    def _undecayed(self) -> set[str]:
        """The names of the parameters in groups that were made with a decay of 0."""
        plan, first = self.storage.plan, self.storage.groups.first
        pairs = zip(plan.infos, plan.host_group_of, strict=True)
        return {info.name for info, n in pairs if known_zero(first[n].get("weight_decay", 1.0))}

    @unwrapped_unless_observed
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grads: Sequence[Tensor | None] | None = None,
        active: Any = True,
    ) -> Any:
        """`grads` and `active` come from `optiframe.Optimizer`, which calls this so hooks run."""
        loss = None
        if closure is not None:
            if self.storage.needs_loss:
                return self._solve(closure)
            with torch.enable_grad():
                loss = closure()
        run = self.storage.step
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        run(grads, active)
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler asks this before each step, and leaves an overflow to us if it is true."""
        return scaling.takes_overflow(self.storage)

    def _solve(self, closure: Callable[[], Any]) -> Any:
        def run() -> Any:
            return ClosureProblem(self.storage, closure).run()

        return torch.compiler.disable(run)() if torch.compiler.is_compiling() else run()

    @property
    def metrics(self) -> dict[str, Any]:
        """Updates done and skipped, and the last update's rates and gradient norm."""
        return life.metrics(self.storage)

    @property
    def hyperparams(self) -> Hyperparams:
        """The real-valued settings by the spec's keys, to read and to write."""
        return Hyperparams(self.storage, self)

    @property
    def average(self) -> dict[str, Tensor]:
        """The averaged weights by name, as `torch.func.functional_call` takes them. No copies.

        Under `moving_average.buffers` it has the averaged buffers too.
        """
        names, self.storage.lends_averages = [info.name for info in self.storage.plan.infos], True
        are_in_place = self.storage.is_evaluating
        values = self.storage.read_params() if are_in_place else averaging.views(self.storage)
        return dict(zip(names, values, strict=True)) | buffers.views(self.storage)

    def reset(
        self,
        selector: str | Sequence[str] | None = None,
        *,
        mask: Any = None,
        parts: str | Sequence[str] | None = None,
    ) -> None:
        """Restart the state of the selected parameters, or of all. Schedules go on.

        `mask` limits that to some elements, and `parts` to any of "slots", "count" and "average".
        See `optiframe.Optimizer.reset`.
        """
        resetting.reset(self.storage, selector, mask, parts)

    def paths(self) -> dict[str, str]:
        """For each parameter, the passes that the next step makes over it, or why it has none."""
        plan, params, stacked = self.storage.plan, self.storage.params, bool(self.storage.members)
        found = planner.paths(plan, params, [p.grad for p in params], stacked)
        paths = {
            i: f"multi-tensor: {x}" if isinstance(x, str) else x.described()
            for i, x in found.items()
        }
        for i, grid in planner.owned(plan, params, found, stacked, self.storage.replicas).items():
            paths[i] = f"owned: shared out among {grid.size} ranks"
        return {info.name: paths.get(i, "frozen") for i, info in enumerate(plan.infos)}

    def advance(
        self, *, timesteps: int = 0, episodes: int = 0, tokens: int = 0, epochs: int = 0
    ) -> None:
        """Add to the counts that schedules may use as their unit."""
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        life.advance(self.storage, {name: progress.to_python(x) for name, x in amounts.items()})

    def resync(self) -> None:
        """Restart the slow weights and the average from weights that were set from outside."""
        life.resync(self.storage)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Swap the averaged weights in. The training weights come back bit for bit."""
        return averaging.swapped_in(self.storage)

    def eval(self) -> None:
        """For a schedule-free rule, put the weights to evaluate with in place until `train()`."""
        modes.evaluate(self.storage, self.state)

    def train(self) -> None:
        """Undo `eval()`. An optimizer starts in this mode."""
        modes.train(self.storage, self.state)

    def state_dict(self) -> dict[str, Any]:
        def as_plain_data(_: Any, saved: dict[str, Any]) -> None:
            saving.as_plain_data(saved, self.storage, held)

        with self.storage.lock:
            buffers.saved(self.storage)
            held = self.storage.entries()
            with self.register_state_dict_post_hook(as_plain_data, prepend=True):
                return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state dict or a stock one, by name if possible. A refusal changes nothing."""
        storage, load_as_torch = self.storage, super().load_state_dict
        prepared: dict[str, Any] = {}
        hooks: list[Any] = []

        def prepare(_: Any, saved: dict[str, Any]) -> Any:
            if not hooks:  # An interrupt has left this hook behind.
                return None
            if not prepared:
                prepared.update(loading.prepare(saved, self.param_groups, storage))
            modes.train(storage, self.state)
            roles.take(storage, prepared[loading.NEEDS_PINS])
            return prepared

        def restore(_: Any) -> None:
            if hooks:
                storage.groups.restore(prepared[notes.WRITTEN])

        def load() -> None:
            hooks.append(self.register_load_state_dict_pre_hook(prepare))
            hooks.append(self.register_load_state_dict_post_hook(restore, prepend=True))
            load_as_torch(state_dict)
            move_back()
            settle_buffers(state_dict)
            if old_bases := prepared.get(loading.OLD_BASES):
                storage.before_next_step(functools.partial(resuming.rebase_schedulers, old_bases))
            storage.watch.countdown = 1  # The loaded run may be about to give up.
            storage.entries()
            storage.show_schedules()
            modes.follow(storage, self.state)

        with storage.lock, torch.inference_mode(False):
            self._require_no_swap("load_state_dict")
            move_back = storage.keep_addresses()
            settle_buffers = saved_buffers.around_load(storage, self)
            try:
                interrupts.completed(load)
            finally:
                handles, hooks = hooks, []
                for handle in handles:
                    handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        if not self.storage.is_evaluating:
            life.require_training_weights(self.storage, "copying or pickling")
        self.storage.entries()
        try:
            spec: Any = self.spec.to_dict()  # Plain data survives changes to our classes.
        except ValueError:
            spec = self.spec
        infos = [dataclasses.asdict(info) for info in self.storage.plan.described]
        ours = {"spec": spec, "_infos": infos, "_members": self.storage.members}
        ours |= {"_format": versions.STATE_FORMAT}
        ours |= {"_written": self.storage.groups.saved()}
        ours |= {"_skips": self.storage.read_counters()[IN_A_ROW]}  # The entries do not show it.
        if self.storage.buffers:
            ours["_buffers"] = self.storage.buffers
        state = super().__getstate__() | ours
        if self.storage.groups.options.scheduled:
            every = (self.defaults, *self.param_groups)
            state["defaults"], *state["param_groups"] = (
                {key: scheduled.hidden(value) for key, value in group.items()} for group in every
            )
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls this for a pickle, and with no `spec` at the end of `load_state_dict`."""
        entries = state["state"]
        for param, entry in entries.items():
            entries[param] = entry.entry if isinstance(entry, loading.Shielded) else entry
        super().__setstate__({name: x for name, x in state.items() if name not in _PICKLED})
        if "spec" in state:
            version, infos = upgrade.pickled(state)
            self.spec = Spec(state["spec"])
            storage = self.storage = TorchStorage(self, self.spec, state["_members"])
            for group in (self.defaults, *self.param_groups):
                group.update(notes.live_keys(self.spec))
                storage.groups.options.complete(group)
            params = [param for group in self.param_groups for param in group["params"]]
            storage.names.known.update(zip(params, infos, strict=True))
            storage.names.pin = roles.pin_for(infos)
            storage.groups.restore(state.get("_written"))
            checks.warn_of_pins(self.spec, storage.plan.infos)
            if version < versions.STATE_FORMAT:
                old = [entries.get(param, {}) for param in params]
                new = zip(params, upgrade.entries(storage.plan, old, version), strict=True)
                entries.update((param, entry) for param, entry in new if entry)
            storage.entries(are_copies=True).write_counters({IN_A_ROW: state.get("_skips", 0)})
            if "_buffers" in state:
                storage.take_buffers(copy.copy(state["_buffers"]))
            storage.show_schedules()
            modes.follow(storage, self.state)


def _each_once(params: list[Any]) -> list[Any]:
    distinct: dict[int, Any] = {}
    for item in params:
        distinct.setdefault(id(item[1] if isinstance(item, tuple) else item), item)
    if len(distinct) < len(params):
        warnings.warn(
            "got a parameter group with duplicate parameters. Each is updated once in a step, "
            "where a stock optimizer would update it as often as it is listed.",
            OptiframeWarning,
            stacklevel=6,
        )
    return [*distinct.values()]
