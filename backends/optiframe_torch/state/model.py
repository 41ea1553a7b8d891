"""The module that an optimizer was made for, whose Parameter objects a host may replace."""

import operator
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from optiframe.errors import OptiframeWarning, listed

_TRAINS = operator.attrgetter("requires_grad")
_PERIOD = 8
"""Steps between checks. A replaced parameter shows at once, unless it keeps its last gradient."""
_PATIENCE = 100
"""Steps with no gradient before a warning. If the module is unknown, there is no other sign."""


class Model:
    """Watches a module for replaced parameters, without keeping the module alive."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self._module = weakref.ref(module) if module is not None else lambda: None
        self._names: dict[Tensor, str] = {}
        """The name of every parameter that the module has had."""
        self._tables: Sequence[Any] = ()
        self._keys: Sequence[str] = ()
        self._values: Sequence[Any] = ()
        """What each of the modules' tables had under its key, at the last look."""
        self.countdown = 0
        """The steps left until `check` is due even though every parameter has a gradient."""
        self._idle_calls = 0
        if module is not None:
            self._remember(module)

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    def _remember(self, module: nn.Module) -> None:
        self._names |= {param: name for name, param in module.named_parameters()}
        tables = [x for layer in module.modules() for x in (layer._parameters, layer._modules)]
        found = [(table, key, value) for table in tables for key, value in table.items()]
        self._tables, self._keys, self._values = ([x[n] for x in found] for n in range(3))

    def check(self, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
        """Raise if the step would train parameters in place of those that the module now has."""
        try:
            now = map(operator.getitem, self._tables, self._keys)
            is_same = all(map(operator.is_, now, self._values))
        except KeyError:
            is_same = False
        is_frozen = not any(map(_TRAINS, params))  # Adding adapters freezes the base model.
        if (is_frozen or not is_same) and (module := self.module) is not None:
            self._compare(module, params, grads)
            self._remember(module)
        self.countdown = _PERIOD
        if is_frozen or any(grad is not None for grad in grads):
            self._idle_calls = 0
            return
        self.countdown, self._idle_calls = 0, self._idle_calls + 1
        if self._idle_calls == _PATIENCE and self.module is None:
            warnings.warn(
                f"none of this optimizer's parameters had a gradient in {_PATIENCE} steps. If the "
                "model's Parameter objects were replaced, make the optimizer afterwards.",
                OptiframeWarning,
                stacklevel=2,
            )

    def _compare(self, module: nn.Module, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
        if any(hasattr(layer, "reshard") for layer in module.modules()):
            # FSDP shows gathered weights in place of the shards from one pass to the next.
            grads = [param.grad if hasattr(param, "device_mesh") else None for param in params]
            if any(grad is not None for grad in grads):
                return
        now, ours = {param: name for name, param in module.named_parameters()}, set(params)
        untrained = {name for x, name in now.items() if x.requires_grad and x not in ours}
        lost = [
            name
            for param, grad in zip(params, grads, strict=True)
            if param not in now and (name := self._names.get(param)) and param.requires_grad
            if grad is None or name in untrained
        ]
        newcomers = any(x.requires_grad and x not in ours and x not in self._names for x in now)
        if lost and (newcomers or ours.isdisjoint(now)):
            self.countdown = 0
            raise RuntimeError(
                f"the model no longer has the Parameter objects {listed(lost)} that this optimizer "
                "was made for, so what took their place would not train. Make the optimizer after "
                "the parameters are replaced, load weights without assign=True, or put the new "
                "parameters into param_groups in place of the old ones. If another optimizer "
                "trains the new ones, take the old ones out of param_groups."
            )
        if newcomers and not any(param.requires_grad for param in params):
            self.countdown = 0
            raise RuntimeError(
                f"the model has gained {listed(sorted(untrained))} since this optimizer was made, "
                "whose own parameters are all frozen, so nothing would train. Make the optimizer "
                "after the adapters are added, or pass them to add_param_group."
            )
        if gone := [name for name in lost if name not in now.values()]:
            warnings.warn(
                f"the model no longer has {listed(gone)}. Its other parameters go on training.",
                OptiframeWarning,
                stacklevel=2,
            )
