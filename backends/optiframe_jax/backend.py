"""The JAX backend's entry point. Importing it does not import JAX."""

import importlib
import sys
from types import ModuleType
from typing import Any

FRAMEWORKS = ("jax", "optax")
EXTRA = "jax"


def part(name: str) -> ModuleType:
    return importlib.import_module(f"optiframe_jax.{name}")


def handles(params: Any) -> bool:
    jax = sys.modules.get("jax")
    if isinstance(params, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        return True
    return jax is not None and any(isinstance(x, jax.Array) for x in jax.tree.leaves(params))
