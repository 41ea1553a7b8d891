"""The adapter for Stable-Baselines3.

An algorithm tells its optimizer nothing, and takes no keyword that could. So the optimizer's
factory finds the policy and the algorithm among its callers, and gives that algorithm overrides.
"""

import inspect
import math
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from torch import Tensor
from torch.nn import ModuleDict

from optiframe.params import Described
from optiframe.plan.plan import Plan
from optiframe.schedules import nominal
from optiframe.spec import Spec, SpecLike, optional
from optiframe.state import hosting, life, run_length
from optiframe.state.storage import Storage
from optiframe_torch.describe import describe_module
from optiframe_torch.hosts.subclassing import Overrides, has, mix_into
from optiframe_torch.optimizer import Optimizer
from optiframe_torch.state.state_dict.notes import STAMP

__all__ = ["arguments"]


def arguments(spec: SpecLike, algorithm: type[BaseAlgorithm], **others: Any) -> dict[str, Any]:
    """Make the keywords with which a Stable-Baselines3 algorithm trains with a spec.

    Unpack the result into the algorithm's constructor. To load a saved model under another spec,
    pass the result to `load` as `custom_objects`.

    The spec replaces the algorithm's own optimizer, learning rate and clipping. Its groups can
    select the policy's layers by name. A schedule with `steps: auto` lasts for one call of `learn`,
    in updates or in timesteps. An `EvalCallback` uses the averaged weights, if the spec keeps any.
    A saved model still does all this after it is loaded.
    [Trainers](../hosts.md#stable-baselines3) has the details.

    Args:
        spec: The optimizer's description: a dict, the path of a file, the name of a preset or a
            rule, or a `Spec`.
        algorithm: The algorithm's class, such as `PPO` or `SAC`.
        **others: Further keywords for the algorithm, which are passed on in the result. If you
            have `policy_kwargs`, they must be given here, because the optimizer is added to them.

    Returns:
        A dict of `others` together with `learning_rate` and `policy_kwargs`. If the algorithm
        clips gradients, the dict also has a `max_grad_norm` of infinity.

    Raises:
        TypeError: `algorithm` is not the class of a Stable-Baselines3 algorithm.
        SpecError: The spec is invalid, `learning_rate` is a function, `learning_rate` or
            `max_grad_norm` contradicts the spec, or `policy_kwargs` has `optimizer_class` or
            `optimizer_kwargs`.

    Examples:
        >>> from optiframe_torch.hosts.sb3 import arguments
        >>> from stable_baselines3 import A2C
        >>> spec = {"name": "adam", "lr": 1e-3, "clip_norm": 0.5}
        >>> keywords = arguments(spec, A2C, policy_kwargs={"net_arch": [8]})
        >>> model = A2C("MlpPolicy", "CartPole-v1", n_steps=5, **keywords).learn(10)
        >>> model.policy.optimizer.metrics["step"]
        2
    """
    spec = Spec(spec)
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise TypeError(f"expected an algorithm's class, such as PPO, got {algorithm!r}")
    policy = dict(others.pop("policy_kwargs", None) or {})
    if policy.keys() & {"optimizer_class", "optimizer_kwargs"}:
        raise hosting.given_twice("policy_kwargs chooses an optimizer", "its own")
    rate = nominal(spec.lr)
    _check(spec, others.get("learning_rate", rate), others.get("max_grad_norm"))
    # Plain data still loads when our classes change, and needs no file.
    policy |= {"optimizer_class": make_optimizer, "optimizer_kwargs": {"spec": spec.to_dict()}}
    ours = {"learning_rate": rate, "policy_kwargs": policy}
    if _clips(algorithm):
        ours["max_grad_norm"] = math.inf
    return others | ours


def _clips(algorithm: type) -> bool:
    """A subclass may pass its keywords on."""
    for cls in algorithm.__mro__:
        taken = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        if "max_grad_norm" in taken:
            return True
        if all(x.kind is not x.VAR_KEYWORD for x in taken.values()):
            break
    return False


def _check(spec: Spec, rate: Any, limit: float | None) -> None:
    if callable(rate):
        raise hosting.given_twice("learning_rate is a schedule", "its own lr")
    hosting.require_same("learning_rate", rate, "lr", spec.lr)
    hosting.require_same_clip("max_grad_norm", limit, spec)


def make_optimizer(params: Iterable[Tensor], lr: float, *, spec: SpecLike) -> Optimizer:
    """A policy's `optimizer_class`. Saved models name this function."""
    policy, algorithm = _callers()
    ours, params = Spec(spec), list(params)
    if algorithm is not None:
        mix_into(algorithm, _SpecAlgorithm)
        algorithm.leave_to(ours)
    if policy is None:
        return Optimizer(params, spec=ours)
    described = describe_module(policy)
    infos = [described[param] for param in params]
    part = policy
    if len(params) < len(described):  # Parts may share their first layers, but not their last.
        parts = policy.named_children()
        part = ModuleDict({name: x for name, x in parts if params[-1] in set(x.parameters())})
    # A pattern may be meant for another of the policy's optimizers, so `learn` checks them.
    optimizer = Optimizer(Described(params, infos, buffers=part), spec=optional.everywhere(ours))
    optimizer.register_load_state_dict_pre_hook(_without_stock_settings)
    return optimizer


def _without_stock_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A stock optimizer's saved rate would count as written, and so replace the spec's."""
    live, fields = optimizer.param_groups[0], optimizer.storage.groups.options.fields
    groups = [
        group if STAMP in group else group | {key: live[key] for key in fields & group.keys()}
        for group in saved["param_groups"]
    ]
    return saved | {"param_groups": groups}


def _callers() -> tuple[Any, Any]:
    """The policy that is being built, and its algorithm unless the policy is loaded alone."""
    policy = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, BasePolicy):
            policy = policy or owner
        elif isinstance(owner, BaseAlgorithm):
            return policy, owner if frame.f_code.co_name == "_setup_model" else None
    return policy, None


class _SpecAlgorithm(Overrides):
    policy: Any
    policy_kwargs: dict[str, Any]
    learning_rate: Any
    logger: Any
    num_timesteps: int
    spec_counts: dict[str, int]
    """The host's counts that the optimizers have been told. It is saved with the model."""

    def leave_to(self, spec: Spec) -> None:
        _check(spec, self.learning_rate, getattr(self, "max_grad_norm", None))
        if getattr(self, "max_grad_norm", None):
            self.max_grad_norm = math.inf

    def _optimizers(self) -> dict[str, Optimizer]:
        """Ours, by the names of the policy's parts that hold them."""
        parts = {"": self.policy, **dict(self.policy.named_children())}
        held = {name: getattr(part, "optimizer", None) for name, part in parts.items()}
        return {name: x for name, x in held.items() if isinstance(x, Optimizer)}

    def spec_storages(self) -> list[Storage]:
        return [optimizer.storage for optimizer in self._optimizers().values()]

    def set_parameters(self, *args: Any, **options: Any) -> None:
        if "spec_counts" not in vars(self):  # A stock optimizer's state lacks the timesteps.
            self._count()
        self.as_host.set_parameters(*args, **options)

    def _setup_learn(self, total_timesteps: int, *args: Any, **options: Any) -> Any:
        spec, optimizers = Spec(self.policy_kwargs["optimizer_kwargs"]["spec"]), self._optimizers()
        self.leave_to(spec)
        infos = (info for x in optimizers.values() for info in x.storage.plan.described)
        Plan(spec, [*{info.name: info for info in infos}.values()]).check_selectors()
        self._count()  # An earlier run may have collected more than it trained on.
        total, callback = self.as_host._setup_learn(total_timesteps, *args, **options)
        if self.num_timesteps == 0:
            self.spec_counts = {}
        for name, optimizer in optimizers.items():
            optimizer.train()  # The best model of an `EvalCallback` has loaded the average.
            lengths, done = _lengths_and_done(self, name, optimizer.storage.plan, total)
            run_length.begin(optimizer.storage, type(self).__name__, lengths, done)
        for each in _nested(callback):
            if isinstance(each, EvalCallback):
                mix_into(each, _AveragedEvaluation)
        return total, callback

    def _count(self) -> None:
        counts = {"timesteps": self.num_timesteps, "episodes": getattr(self, "_episode_num", 0)}
        told = vars(self).get("spec_counts", {})
        passed = {
            unit: x - told.get(unit, 0) for unit, x in counts.items() if x > told.get(unit, 0)
        }
        for optimizer in self._optimizers().values():
            life.advance(optimizer.storage, passed)
        self.spec_counts = counts

    def learn(self, *args: Any, **options: Any) -> Any:
        result = self.as_host.learn(*args, **options)
        for storage in self.spec_storages():
            hosting.take_average(storage)
        return result

    def _update_learning_rate(self, optimizers: Any) -> None:
        """The host writes its rate only into an optimizer of its own, such as SAC's for entropy."""
        every = optimizers if isinstance(optimizers, list) else [optimizers]
        self.as_host._update_learning_rate([x for x in every if not isinstance(x, Optimizer)])

    def train(self, *args: Any, **options: Any) -> None:
        self._count()
        self.as_host.train(*args, **options)
        for name, optimizer in self._optimizers().items():
            logs = hosting.logs(optimizer.storage)
            self.logger.record("train/learning_rate", logs["learning_rate"])  # The critic is last.
            for key, value in logs.items():
                self.logger.record(f"train/{name}_{key}" if name else f"train/{key}", value)


def _lengths_and_done(
    algorithm: Any, name: str, plan: Plan, total: int
) -> tuple[run_length.Lengths, dict[str, int]]:
    """For the optimizer of the policy's part `name`, in a run that ends at `total` timesteps."""
    now, idle, calls = algorithm.num_timesteps, 0, None  # `calls` is the steps after a rollout.
    if isinstance(algorithm, OnPolicyAlgorithm):
        host: Any = algorithm
        size = host.n_steps * host.n_envs
        if isinstance(host, A2C):
            calls = 1
        elif hasattr(host, "n_epochs") and host.target_kl is None:
            calls = host.n_epochs * math.ceil(size / host.batch_size)
    elif algorithm.train_freq.unit == TrainFrequencyUnit.STEP:
        size, idle = algorithm.train_freq.frequency * algorithm.n_envs, algorithm.learning_starts
        calls = size if algorithm.gradient_steps < 0 else algorithm.gradient_steps
    if calls is None:
        return {"updates": None, "timesteps": total}, {"timesteps": now}
    past = max(now // size - idle // size, 0)
    coming = max(math.ceil((total - now) / size) - max(idle - now, 0) // size, 0)
    delay = getattr(algorithm, "policy_delay", 1) if name == "actor" else 1
    done, length = (run_length.updates_in(plan, x * calls // delay) for x in (past, past + coming))
    return {"updates": length, "timesteps": total}, {"updates": done, "timesteps": now}


def _nested(callback: Any) -> Iterator[Any]:
    yield callback
    children = callback.callbacks if isinstance(callback, CallbackList) else []
    for child in (*children, getattr(callback, "callback", None)):
        if hasattr(child, "on_step"):
            yield from _nested(child)


class _AveragedEvaluation(Overrides):
    model: Any
    eval_freq: int
    n_calls: int

    def on_step(self) -> bool:
        is_due = self.eval_freq > 0 and (self.n_calls + 1) % self.eval_freq == 0
        is_ours = is_due and has(self.model, _SpecAlgorithm)
        with hosting.evaluating(self.model.spec_storages() if is_ours else []):
            return bool(self.as_host.on_step())
