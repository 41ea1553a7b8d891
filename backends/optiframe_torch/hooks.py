"""Skips torch's wrapper around `step`, a fifth of a small model's step, if nothing needs it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch


def unwrapped_unless_observed(step: Callable[..., Any]) -> Callable[..., Any]:
    """Go through torch's wrapper only if it has a hook to call or a profiler to tell."""
    try:
        module = importlib.import_module("torch.optim.optimizer")
        before, after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
        profiling = torch.autograd._profiler_enabled
    except AttributeError:
        return step  # These are private names. Without them, torch wraps `step` as usual.
    wrapped = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def dispatch(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = before or after or self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if hooks or torch.compiler.is_compiling() or profiling():
            return wrapped(self, *args, **kwargs)
        return step(self, *args, **kwargs) if args or kwargs else self.storage.step(None, True)

    dispatch.hooked = True  # type: ignore[attr-defined]
    return dispatch
