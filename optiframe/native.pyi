from typing import Any, Literal, overload

from optiframe.spec import SpecLike
from optiframe_jax.optimizer import Transformation
from optiframe_keras.legacy import LegacyOptimizer
from optiframe_keras.optimizer import Optimizer as KerasOptimizer
from optiframe_torch.optimizer import Optimizer as TorchOptimizer

def to_torch(spec: SpecLike, model_or_params: Any) -> TorchOptimizer: ...
@overload
def to_keras(
    spec: SpecLike, model: Any = None, *, legacy: Literal[False] = False
) -> KerasOptimizer: ...
@overload
def to_keras(spec: SpecLike, model: Any = None, *, legacy: Literal[True]) -> LegacyOptimizer: ...
@overload
def to_keras(
    spec: SpecLike, model: Any = None, *, legacy: bool
) -> KerasOptimizer | LegacyOptimizer: ...
def to_optax(spec: SpecLike) -> Transformation: ...
