"""A d3rlpy optimizer factory for any spec.

Importing this module registers it, which a process must do before it loads a saved algorithm.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from d3rlpy.models.torch.parameters import Parameter
from d3rlpy.optimizers import LRSchedulerFactory, OptimizerFactory
from d3rlpy.optimizers.optimizers import register_optimizer_factory
from torch import Tensor, nn

from optiframe.params import Described, ParamInfo
from optiframe.spec import Spec, SpecLike
from optiframe_torch.describe import describe_module
from optiframe_torch.optimizer import Optimizer

__all__ = ["SpecFactory"]


@dataclasses.dataclass(init=False)
class SpecFactory(OptimizerFactory):
    """A d3rlpy optimizer factory that makes its optimizers from a spec.

    Pass it wherever an algorithm's config takes a factory, as in `optim_factory`. The config's
    learning rate replaces the spec's rate, or the peak of the spec's schedule.

    A process must import this class before it loads a saved algorithm, because the import registers
    the factory with d3rlpy. [Other hosts](../other-hosts.md#d3rlpy) has the details.

    Args:
        spec: The optimizer's description: a dict, the path of a file, the name of a preset or a
            rule, or a `Spec`. A schedule needs a number for its `steps`.
        clip_grad_norm: d3rlpy's own limit on the gradients' norm, which acts before any clipping
            in the spec. With None, d3rlpy does not clip.
        lr_scheduler_factory: d3rlpy's own scheduler, which acts on top of any schedule in the
            spec. With None, d3rlpy does not schedule the rate.

    Attributes:
        spec: The spec as a plain dict with every default spelled out. d3rlpy saves this dict, so
            a saved algorithm does not depend on a spec file or a preset.

    Raises:
        SpecError: The spec is invalid.

    Examples:
        >>> import d3rlpy, optiframe
        >>> from optiframe_torch.hosts.d3rlpy import SpecFactory
        >>> factory = SpecFactory({"name": "adamw", "clip_norm": 1.0})
        >>> dqn = d3rlpy.algos.DQNConfig(learning_rate=3e-4, optim_factory=factory).create()
        >>> dqn.create_impl(observation_shape=(4,), action_size=2)
        >>> optiframe.unwrap(dqn.impl.modules.optim).hyperparams["lr"]
        0.0003
    """

    spec: dict[str, Any] = dataclasses.field(kw_only=True)

    def __init__(
        self,
        spec: SpecLike,
        clip_grad_norm: float | None = None,
        lr_scheduler_factory: LRSchedulerFactory | None = None,
    ) -> None:
        super().__init__(clip_grad_norm, lr_scheduler_factory)
        self.spec = Spec(spec).to_dict()

    def create_optimizer(
        self, named_modules: Iterable[tuple[str, nn.Module]], lr: float
    ) -> Optimizer:
        described = _describe(_one_model(module for _, module in named_modules))
        return Optimizer(Described(list(described), list(described.values())), lr, spec=self.spec)

    @staticmethod
    def get_type() -> str:
        return "optiframe"


def _one_model(modules: Iterable[nn.Module]) -> nn.Module:
    """The networks as one module. Several get numbered, since their names can coincide."""
    roots: list[nn.Module] = []
    seen: set[nn.Module] = set()
    for module in modules:
        if module not in seen:
            roots.append(module)
            seen.update(module.modules())
    return roots[0] if len(roots) == 1 else nn.ModuleList(roots)


def _describe(model: nn.Module) -> dict[Tensor, ParamInfo]:
    """Describe a model. Its position tables, temperatures and log deviations are bare matrices."""
    described = describe_module(model)
    for path, module in model.named_modules():
        for leaf, param in module.named_parameters(recurse=False):
            if isinstance(module, Parameter) or leaf == "_logstd":
                role = "embedding" if "embed" in path.rpartition(".")[2] else "other"
                described[param] = ParamInfo.of_layer(described[param].name, param.shape, role)
    return described


register_optimizer_factory(SpecFactory)
