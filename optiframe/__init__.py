"""Write an optimizer once; get the same numbers on torch, Keras/TensorFlow and optax."""

import importlib
from typing import TYPE_CHECKING, Any

from optiframe import backend, reference
from optiframe.base.fields import Beta, Count, Fraction, NonNegative, Period, Positive
from optiframe.base.ops import Array, Ops
from optiframe.errors import CheckpointError, NonFiniteError, OptiframeWarning, SpecError
from optiframe.hosted import unwrap, watch
from optiframe.native import to_keras, to_optax, to_torch
from optiframe.optimizer import Optimizer
from optiframe.params import ParamInfo
from optiframe.rules import Rule, Scalars, Slot, Slots, register_rule
from optiframe.rules.base import EstimatingRule
from optiframe.spec import Spec
from optiframe.spec.files import presets
from optiframe.stages import Stage, register_stage

if TYPE_CHECKING:
    from optiframe.approximators import Approximator, Ensemble
    from optiframe.compare.verdict import compare
    from optiframe.dialects import from_native, to_stock
    from optiframe.explain.table import explain
    from optiframe.parity import check_parity, record
    from optiframe.transformer import DecisionTransformer, Episodes

__version__ = "0.1.0"

__all__ = [
    "Approximator",
    "Array",
    "Beta",
    "CheckpointError",
    "Count",
    "DecisionTransformer",
    "Ensemble",
    "Episodes",
    "EstimatingRule",
    "Fraction",
    "NonFiniteError",
    "NonNegative",
    "Ops",
    "OptiframeWarning",
    "Optimizer",
    "ParamInfo",
    "Period",
    "Positive",
    "Rule",
    "Scalars",
    "Slot",
    "Slots",
    "Spec",
    "SpecError",
    "Stage",
    "check_parity",
    "compare",
    "explain",
    "from_native",
    "presets",
    "record",
    "register_rule",
    "register_stage",
    "to_keras",
    "to_optax",
    "to_stock",
    "to_torch",
    "unwrap",
    "watch",
]

# Imported on first use, so that `import optiframe` stays quick.
_LAZY = {
    "Approximator": "approximators",
    "Ensemble": "approximators",
    "DecisionTransformer": "transformer",
    "Episodes": "transformer",
    "from_native": "dialects",
    "to_stock": "dialects",
    "explain": "explain.table",
    "check_parity": "parity",
    "record": "parity",
    "compare": "compare.verdict",
}


# The layers below do not import these two, which are built on them.
backend.register(reference.NumpyBackend())
Spec.dialects = lambda: importlib.import_module("optiframe.dialects.registry").READER

if not TYPE_CHECKING:  # A type checker would take any name for an export.
    # The first import of a package binds its name here, which would hide the function of that name.
    for _package in ("compare", "explain"):
        importlib.import_module(f"optiframe.{_package}")
        del globals()[_package]

    def __getattr__(name: str) -> Any:
        if name in _LAZY:
            return getattr(importlib.import_module(f"optiframe.{_LAZY[name]}"), name)
        raise AttributeError(f"module 'optiframe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
