"""The `torch.optim.Optimizer` that runs a spec."""

import contextlib
import copy
import dataclasses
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
    """The `torch.optim.Optimizer` that runs a spec. `optiframe.to_torch` returns one.

    Construct the class yourself where a library asks for an optimizer class and its keyword
    arguments. The whole spec runs in this one optimizer, which wraps no other. Inherited methods,
    such as `zero_grad` and the hooks, work as in torch. [The torch section](../frameworks.md#torch)
    of the manual has the rules for `param_groups` and `state`.

    Args:
        params: A module, or whatever torch's optimizers take: parameters, named parameters or a
            list of group dicts. Prefer the module, since its layers tell each parameter's
            [role](../models.md), such as `norm` or `embedding`.
        lr: A learning rate that replaces the spec's rate, or the peak of its schedule. A tensor is
            read again in every step. None keeps the spec's rate.
        spec: The optimizer's description: a dict, a `Spec`, the name of a rule or a preset, or the
            path of a spec file.

    Attributes:
        spec: The checked `Spec` that the optimizer runs.
        param_groups: torch's list of groups. You may write `lr`, `weight_decay` and the rule's
            options there. The spec's own `groups` do not appear in this list.
        state: torch's dict with an entry for each parameter. An entry holds the parameter's state
            tensors, such as `exp_avg`, and its count of updates as `step`.

    Raises:
        SpecError: The spec is invalid, a pattern in it matches no parameter, or a group dict has a
            key that would have no effect. `moving_average.buffers` is refused without a module.
        ValueError: There are no parameters, or `lr` is negative or not finite.

    Examples:
        >>> import optiframe_torch, torch
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = optiframe_torch.Optimizer(model.parameters(), lr=0.01, spec="lion")
        >>> optimizer.param_groups[0]["lr"]
        0.01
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
        """Add a group of parameters, such as a layer that joins the run late.

        A group without its own `lr` starts at the rate that the optimizer was made with.

        Args:
            param_group: A dict with the parameters under "params". It may also set `lr`,
                `weight_decay` and the rule's options.

        Raises:
            TypeError: `param_group` is not a dict.
            SpecError: A value is out of range, or a key cannot be set for one group, such as
                `clip_norm`.
            ValueError: A parameter is in another group already.
            RuntimeError: The call is inside `averaged()`.
        """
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
        """Update the parameters from their `.grad`, which the step never modifies.

        Args:
            closure: A function that computes the loss, calls `backward()` and returns the loss. A
                spec with a [solver](../solvers.md), such as `lbfgs` or `sam`, needs a closure and
                may call it several times.
            grads: Leave this out. `optiframe.Optimizer` passes its gradients here, so that torch's
                hooks run for its steps too.
            active: Leave this out. `optiframe.Optimizer` passes an ensemble's flags here.

        Returns:
            The loss from the closure's first call, or None without a closure.

        Raises:
            NonFiniteError: A gradient is not finite under `on_nonfinite: raise`, or `max_skips`
                updates in a row have been skipped.
            SpecError: The spec needs the loss and there is no closure, or `param_groups` holds a
                value that is out of range or would have no effect.
            RuntimeError: The call is inside `averaged()`, or between `eval()` and `train()` under
                a schedule-free rule.
        """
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
        """The run's counts, and the last update's learning rate and gradient norm, for logging.

        `step` counts the updates that were applied, and `skipped` those that were skipped. `lr`
        is the last update's rate, with its schedule. `grad_norm` is the norm before clipping.
        [Watching a run](../watching.md) also lists the keys for each group's rate.
        """
        return life.metrics(self.storage)

    @property
    def hyperparams(self) -> Hyperparams:
        """The spec's real-valued settings, as a mapping that you can read and write between steps.

        An example is `optimizer.hyperparams["clip_norm"] = 0.5`.
        [Reading and writing](../settings.md#reading-and-writing) describes the keys.

        With several param groups, writing `lr` or `weight_decay` keeps the ratios between the
        groups. Any other value goes to all groups. `del` returns each group to its first value.
        """
        return Hyperparams(self.storage, self)

    @property
    def average(self) -> dict[str, Tensor]:
        """The averaged weights by name, in the form that `torch.func.functional_call` takes.

        The tensors are not copies and have no gradient. They move with each step, so the dict can
        serve as a [target network](../settings.md#the-average-as-a-target-network). With 16-bit
        parameters or a schedule-free rule, read the property again after each step.

        Under `moving_average.buffers`, the dict holds the averaged buffers too.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The property is read inside `averaged()`.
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
        """Restart the optimizer's state for some parameters, or for all.

        The weights, the schedules and the settings that you wrote stay as they are.
        [Resetting layers](../settings.md#resetting-layers) explains masks and parts.

        Args:
            selector: The parameters to reset, as a [selector](../groups.md) or a list of selectors.
                None selects all parameters.
            mask: Booleans that mark the elements to reset. Give an array with the parameter's axes,
                a vector over a layer's outputs, or a dict of these by name or selector. None marks
                all elements.
            parts: What to restart: "slots", "count", "average", or a list of these. None restarts
                all three.

        Raises:
            SpecError: A selector matches no parameter, a part is unknown, or the spec does not
                allow this mask or these parts.
            TypeError: The mask does not hold booleans.
            ValueError: The mask's shape does not fit a parameter.
            RuntimeError: The averaged weights are in the model, through `averaged()` or `eval()`.
        """
        resetting.reset(self.storage, selector, mask, parts)

    def paths(self) -> dict[str, str]:
        """Tell how the next step will compute each parameter's update, to find out why it is slow.

        Returns:
            A description for each parameter's name. It lists the compiled passes over the
            parameter, or gives the reason why the step uses torch's own operations instead.
            [Compiled steps](../compiling.md) explains the words.

        Examples:
            >>> import optiframe, torch
            >>> optiframe.to_torch("adamw", torch.nn.Linear(2, 1)).paths()
            {'weight': 'one-pass', 'bias': 'one-pass'}
        """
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
        """Count timesteps, episodes, tokens or epochs for the schedules that have such a `unit`.

        The optimizer counts only its updates by itself. An amount is ignored if no
        [schedule](../schedules.md) has that unit.

        Args:
            timesteps: The environment steps since the last call.
            episodes: The episodes since the last call.
            tokens: The tokens since the last call.
            epochs: The epochs since the last call.

        Raises:
            ValueError: An amount is negative, or is not a whole number.
        """
        amounts = {"timesteps": timesteps, "episodes": episodes, "tokens": tokens, "epochs": epochs}
        life.advance(self.storage, {name: progress.to_python(x) for name, x in amounts.items()})

    def resync(self) -> None:
        """Restart the moving average from the current weights, after you have set the weights.

        Lookahead's slow weights and all other state that follows the weights restart too. The
        moments and the counts stay. See
        [Weights that you replace](../settings.md#weights-that-you-replace).

        Raises:
            RuntimeError: The averaged weights are in the model, through `averaged()` or `eval()`.
        """
        life.resync(self.storage)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the averaged weights into the model for the length of a `with` block.

        Use the block to evaluate or export the model. The training weights come back bit for bit
        when the block ends. Inside the block, you cannot step, load or copy the optimizer, or
        change the weights. A step in another thread waits up to a minute for the block to end.

        Returns:
            A context manager, for `with optimizer.averaged():`.

        Raises:
            SpecError: The spec has neither `moving_average` nor a schedule-free rule.
            RuntimeError: The weights were changed inside the block. The change is lost.
        """
        return averaging.swapped_in(self.storage)

    def eval(self) -> None:
        """Under a schedule-free rule, put the weights to evaluate with into the model.

        The weights stay there until you call `train()`, which you must do before the next step.
        Under any other rule this method does nothing. To evaluate with a `moving_average`, use
        `averaged()`.
        """
        modes.evaluate(self.storage, self.state)

    def train(self) -> None:
        """Put the training weights back into the model after `eval()`.

        A new optimizer is in training mode already. Weights that you have set since `eval()` stay,
        and training goes on from them.
        """
        modes.train(self.storage, self.state)

    def state_dict(self) -> dict[str, Any]:
        """Give the optimizer's state in torch's format, for `torch.save`.

        A state dict that you take after `eval()` or inside `averaged()` holds the training weights
        too. After you load such a state dict, `train()` puts those weights back into the model.

        Returns:
            A dict with "state" and "param_groups", which `torch.load` reads with
            `weights_only=True`. As in torch, it shares its tensors with the optimizer, so use
            `copy.deepcopy` to keep a snapshot in memory.
        """

        def as_plain_data(_: Any, saved: dict[str, Any]) -> None:
            saving.as_plain_data(saved, self.storage, held)

        with self.storage.lock:
            self.storage.settle_schedulers()
            buffers.saved(self.storage)
            held = self.storage.entries()
            with self.register_state_dict_post_hook(as_plain_data, prepend=True):
                return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue a run from a state dict of this class, or of a stock torch optimizer.

        Parameters are paired by name where both sides have the same names, and otherwise by
        position. If this optimizer's spec or groups were made with other values than the saved
        optimizer's, the new values win. [Resuming a run](../resuming.md) has the details, and
        [Checkpoints](../checkpoints.md#adopting-a-stock-optimizer) covers stock state dicts.

        Args:
            state_dict: The result of an optimizer's `state_dict()`.

        Raises:
            CheckpointError: The state dict is damaged, or has other groups, parameters or state
                tensors than this optimizer. Nothing has changed then.
            RuntimeError: The call is inside `averaged()`.
        """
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
            storage.rebase_schedulers(prepared.get(loading.OLD_BASES, {}))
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
