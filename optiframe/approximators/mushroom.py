"""An `Approximator` behind the interface of MushroomRL's `TorchApproximator`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optiframe.approximators.checks import numeric
from optiframe.approximators.model import Approximator


class _AnyRankApproximator(Approximator):
    """MushroomRL hands a network whatever it gets, such as actions shaped (n,) and then (n, 1)."""

    _checks_ranks = False


class MushroomApproximator:
    """Pass this class wherever MushroomRL takes `TorchApproximator`, with the same parameters.

    `optimizer` is a spec, or MushroomRL's `{"class": ..., "params": ...}`. `model` is the
    `Approximator` inside. Other keywords go to `network`, as in MushroomRL.

    It differs from MushroomRL's in these points:

    - `fit` runs in training mode and everything else in evaluation mode, whatever `dropout` says.
    - `reinitialize` builds a fresh network, calls its `weights_init` if it has one, and resets the
      optimizer.
    - `loss_fit` is the mean over samples, not over batches.
    - A batch of one keeps its axis even if the network squeezes it.
    """

    def __init__(
        self,
        input_shape: Any,
        output_shape: Any,
        network: Callable[..., Any],
        optimizer: Any = None,
        loss: str | Callable[..., Any] | None = None,
        batch_size: int = 0,
        n_fit_targets: int = 1,
        use_cuda: bool = False,
        reinitialize: bool = False,
        dropout: bool = False,
        quiet: bool = True,
        **params: Any,
    ) -> None:
        self.use_cuda, self._n_fit_targets = use_cuda, n_fit_targets
        self._can_fit = optimizer is not None and loss is not None
        several = isinstance(input_shape[0], (list, tuple))
        self._sample_rank = len(input_shape[0] if several else input_shape)
        params |= {"use_cuda": use_cuda, "dropout": dropout}
        make = functools.partial(_make, network, input_shape, output_shape, params, reinitialize)
        if isinstance(optimizer, Mapping) and "class" in optimizer:
            from optiframe.dialects import from_native

            optimizer = from_native(optimizer["class"](make().parameters(), **optimizer["params"]))
        self.model: Approximator = _AnyRankApproximator(
            make,
            optimizer=optimizer,
            loss="mse" if loss is None else loss,
            batch_size=batch_size,
            n_fit_targets=n_fit_targets,
            reinitialize=reinitialize,
            quiet=quiet,
        )

    def predict(self, *args: Any, output_tensor: bool = False, **kwargs: Any) -> Any:
        """NumPy arrays, or with `output_tensor` differentiable tensors."""
        if not output_tensor:
            args = tuple(numeric(f"input {i}", x) for i, x in enumerate(args))
        batched = np.ndim(args[0]) > self._sample_rank
        return self.model.outputs(args, None, "all", False, batched, kwargs, output_tensor)

    def fit(
        self,
        *args: Any,
        n_epochs: int | None = None,
        weights: Any = None,
        epsilon: float | None = None,
        patience: int = 1,
        validation_split: float = 1.0,
        **kwargs: Any,
    ) -> None:
        """`validation_split` is the share of the rows that is trained on."""
        if not self._can_fit:
            raise ValueError("fit needs the parameters optimizer and loss")
        if not 0 < validation_split <= 1:
            raise ValueError(f"validation_split: got {validation_split!r}, expected (0, 1]")
        size = len(args[0])
        held_out = size - math.ceil(size * validation_split)
        targets = [numeric("target", y).astype(float) for y in args[-self._n_fit_targets :]]
        self.model.fit(
            *args[: -self._n_fit_targets],
            *targets,
            n_epochs=n_epochs,
            weights=weights,
            epsilon=epsilon,
            patience=None if epsilon is None else patience,
            validation_split=held_out and held_out / size,
            network_kwargs=kwargs,
        )

    def diff(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """The Jacobian as (weights, outputs); several samples add a leading axis."""
        batch = [np.atleast_2d(x) for x in args]
        jacobian = self.model.diff(*batch, batched=True, network_kwargs=kwargs).swapaxes(1, 2)
        return jacobian[0] if len(jacobian) == 1 else jacobian

    def get_weights(self) -> np.ndarray:
        return self.model.get_weights()

    def set_weights(self, weights: Any) -> None:
        self.model.set_weights(weights)

    def reset(self) -> None:
        self.model.reinitialize()

    @property
    def network(self) -> Any:
        return self.model.network

    @property
    def weights_size(self) -> int:
        return self.model.weights_size

    @property
    def loss_fit(self) -> float | None:
        return None if self.model.history is None else self.model.loss_fit


def _make(
    network: Callable[..., Any],
    input_shape: Any,
    output_shape: Any,
    params: dict[str, Any],
    reinitialize: bool,
) -> Any:
    module = network(input_shape, output_shape, **params)
    if reinitialize and hasattr(module, "weights_init"):
        module.weights_init()
    return module.cuda() if params["use_cuda"] else module
