"""`optiframe.Optimizer` on torch."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optiframe.backend import Attached, Driver, Listing
from optiframe.backend.driver import Arrays, Frozen, Untrained
from optiframe.base import trees
from optiframe.checkpoint.untrained import of_trained_layers
from optiframe.errors import CheckpointError, SpecError
from optiframe.hosted import innermost
from optiframe.params import Described, ParamInfo, describe_leaves
from optiframe.solvers import LossRule
from optiframe.spec import Spec
from optiframe.state import buffers
from optiframe_torch import ops, sharding
from optiframe_torch.describe import describe_module, named_buffers, named_parameters, statistics
from optiframe_torch.optimizer import Optimizer
from optiframe_torch.slots import as_tensor
from optiframe_torch.state import modes, solving
from optiframe_torch.state.buffers import TorchBuffers
from optiframe_torch.state.storage import TorchStorage


def create(
    spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
) -> Driver:
    if isinstance(params, torch.nn.Module):
        if members is not None:
            raise ValueError("members needs a dict of stacked tensors, not a module")
        return TorchDriver(Optimizer(params, spec=spec), params)
    if isinstance(params, list) and all(
        isinstance(x, tuple) and isinstance(x[0], str) for x in params
    ):
        params = dict(params)  # From named_parameters().
    leaves = trees.flatten(params)
    for name, leaf in leaves.items():
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name} is a {type(leaf).__name__}; pass one module, or only tensors")
    if len(set(leaves.values())) != len(leaves):
        raise ValueError("a tensor appears twice in the parameters; pass tied weights once")
    # `follow_buffers` brings the buffers, or refuses the key.
    described = Described(params, infos or describe_leaves(leaves, members), members, {})
    return TorchDriver(Optimizer(described, spec=spec), params)


def listing(params: Any, members: int | None) -> Listing:
    driver = create(Spec({"name": "sgd"}), params, members, None)
    infos, tensors = driver.plan.described, driver.native.storage.params
    frozen = [isinstance(x, torch.nn.Parameter) and not x.requires_grad for x in tensors]
    untrained = {info.name for info in itertools.compress(infos, frozen)}
    return Listing(infos, [x.dtype for x in tensors], untrained)


def tensors_of(params: Any) -> list[Tensor]:
    """The tensors of `params`, in the order of their `listing`."""
    return list(create(Spec({"name": "sgd"}), params, None, None).native.storage.params)


def attach(optimizer: Any, model: Any, state: Any) -> Attached:
    if state is not None:
        raise TypeError("state= is for optax; a torch optimizer holds its own state")
    optimizer = innermost(optimizer)
    if isinstance(optimizer, Optimizer) and optimizer.storage.peers:
        raise CheckpointError(
            "this rank holds only a part of the state. Call consolidate_state_dict(), load "
            "ZeroRedundancyOptimizer's state_dict() into a plain optimizer, and use that one."
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected the result of to_torch, got a {type(optimizer).__name__}")
    infos, params = optimizer.storage.plan.described, optimizer.storage.params
    if isinstance(model, torch.nn.Module):
        sharding.reshard(sharding.fsdp_modules(model))
        described = describe_module(model)
        if not any(param in described for param in params):
            raise ValueError("this optimizer does not train this model")
        infos = [described.get(param, info) for param, info in zip(params, infos, strict=True)]
    return Attached(TorchDriver(optimizer, model), infos)


class TorchDriver(Driver):
    def __init__(self, native: Optimizer, params: Any) -> None:
        self.native, self.params = native, params

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchDriver, (self.native, self.params)  # `native` copies its own groups.

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        """The first release pickled the attributes, and not the constructor's arguments."""
        self.native, self.params = saved["native"], saved["params"]

    @property
    def storage(self) -> TorchStorage:  # type: ignore[override]
        return self.native.storage

    def follow(self, source: Any) -> None:
        self.storage.follow(source)

    def follow_buffers(self, source: Any) -> None:
        if source is not None:
            self.storage.take_buffers(TorchBuffers(source))
        elif not isinstance(self.params, torch.nn.Module):
            raise buffers.without_a_model()

    def training(self) -> contextlib.AbstractContextManager[None]:
        return modes.training(self.storage, self.native.state)

    def statistics(self) -> dict[str, Tensor]:
        if not isinstance(self.params, torch.nn.Module):
            return {}
        ours, named = set(self.storage.params), named_parameters(self.params)
        trained = [name for name, param in named.items() if param in ours]
        return of_trained_layers(statistics(self.params), trained, named)

    def write_statistics(self, values: Mapping[str, np.ndarray]) -> None:
        for name, buffer in self.statistics().items():
            if name in values:
                buffer.copy_(as_tensor(values[name], buffer))

    def untrained(self) -> Untrained:
        if not isinstance(model := self.params, torch.nn.Module):
            return Untrained()
        ours, every, trained = set(self.storage.params), statistics(model), self.statistics()
        params = enumerate(describe_module(model).items())
        frozen = [Frozen(info, x, position) for position, (x, info) in params if x not in ours]
        saved = model.state_dict(keep_vars=True)
        persistent = set(map(id, saved.values()))
        others = {
            n: x for n, x in named_buffers(model).items() if id(x) in persistent and n not in every
        }
        return Untrained(
            frozen,
            {name: x for name, x in every.items() if name not in trained},
            {name: x.to_dense() for name, x in others.items()},
            unreadable=[
                n for n, x in saved.items() if n.endswith("_extra_state") and x is not None
            ],
        )

    @torch.no_grad()
    def write_untrained(self, values: Mapping[str, np.ndarray]) -> None:
        if not values:
            return
        for name, old in (named_parameters(self.params) | named_buffers(self.params)).items():
            if name in values:
                new = as_tensor(values[name], old)
                if old.layout != torch.strided:
                    new = new.to_sparse(layout=old.layout)
                old.copy_(sharding.placed_like(new, old))
        sharding.reshard(sharding.fsdp_modules(self.params))

    def full_products(self) -> contextlib.AbstractContextManager[None]:
        return ops.full_products()

    def gradients(self, tree: Any) -> list[Any] | None:
        if tree is not None:
            return list(map(as_tensor, super().gradients(tree) or (), self.storage.params))
        if all(p.grad is None for group in self.native.param_groups for p in group["params"]):
            raise ValueError(
                "no parameter has a .grad: call backward() first, or pass the gradients"
            )
        return None

    def step(self, grads: Sequence[Any] | None, active: np.ndarray | None) -> None:
        # Hosts wrap `step` in functions that take only a closure.
        given = {"grads": grads, "active": active}
        self.native.step(**{name: x for name, x in given.items() if x is not None})

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[Tensor]]:
        """Plain tensors are differentiated too; a Parameter without requires_grad is frozen."""
        params = [param for group in self.native.param_groups for param in group["params"]]
        lent = [p for p in params if not (p.requires_grad or isinstance(p, torch.nn.Parameter))]
        try:
            for param in lent:
                param.requires_grad_(True)
            with torch.enable_grad():
                yield params
        finally:
            for param in lent:
                param.requires_grad_(False)

    def differentiate(self, loss_fn: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Any]:
        self.native.zero_grad()
        with self._recording():
            loss = loss_fn(self.params, *args)
            (loss.sum() if loss.ndim else loss).backward()  # DDP and FSDP hook into backward.
        return loss.detach(), None

    def loss_and_gradients(
        self, loss_fn: Callable[..., Any], args: Sequence[Any]
    ) -> tuple[Any, Arrays]:
        return self.differentiate(loss_fn, args)[0], [param.grad for param in self.storage.params]

    def evaluate(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        with torch.enable_grad():  # A loss may itself hold derivatives.
            value = function(self.params, *args)
        return value.detach() if torch.is_tensor(value) else value

    def curvature(
        self, function: Callable[..., Any], args: Sequence[Any]
    ) -> Callable[[Arrays], Arrays]:
        with self._recording() as params:
            product = solving.hessian_products(lambda: function(self.params, *args), params)

        def recorded(vectors: Arrays) -> Arrays:
            with self._recording():
                return product(vectors)

        return recorded

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.storage.params[0].device)

    def movable(self) -> Sequence[int]:
        spec = self.plan.spec
        decides = spec.line_search or isinstance(spec.rule, LossRule)
        if decides and isinstance(self.params, torch.nn.parallel.DistributedDataParallel):
            raise SpecError(
                f"{spec.needs_loss} decides by the loss, which differs between the ranks "
                "of DistributedDataParallel."
            )
        return solving.movable(self.storage)
