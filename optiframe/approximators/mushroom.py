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
    """A replacement for MushroomRL's `TorchApproximator` that trains with any optiframe spec.

    Pass this class wherever MushroomRL takes `TorchApproximator`, with the same parameters.
    [The guide](../approximators.md#mushroomrl) has an example with DQN, and lists what differs.

    Args:
        input_shape: The shape of one input sample, or a list of shapes for several inputs.
        output_shape: The shape of one output sample.
        network: The class of a torch module. It is called as `network(input_shape, output_shape,
            use_cuda=use_cuda, dropout=dropout, **params)`.
        optimizer: A [spec](../spec.md), or MushroomRL's `{"class": ..., "params": ...}`. None is
            for a model that only predicts.
        loss: The name of a loss or a function, as in `Approximator`. None is for a model that only
            predicts.
        batch_size: The number of rows in a batch. 0 trains on all rows in one batch.
        n_fit_targets: How many of the arrays that `fit` gets are targets.
        use_cuda: Whether to move the network to the GPU.
        reinitialize: Whether every `fit` starts from a fresh network and a fresh optimizer. The
            fresh network's `weights_init` is called if it has one.
        dropout: A flag that is only passed on to `network`. Whatever it says, `fit` runs in
            training mode, and everything else runs in evaluation mode.
        quiet: Whether to hide the progress bar of `fit`.
        **params: Further keyword arguments for `network`.

    Attributes:
        model: The `Approximator` inside, which has the optimizer, `save` and `load`.

    Raises:
        SpecError: The optimizer is invalid, or optiframe cannot read its class.
        ValueError: `loss` is an unknown name, or `batch_size` or `n_fit_targets` is invalid.

    Examples:
        >>> import numpy as np, torch
        >>> from optiframe.approximators import MushroomApproximator
        >>> def network(input_shape, output_shape, **_):
        ...     return torch.nn.Linear(input_shape[0], output_shape[0])
        >>> model = MushroomApproximator((2,), (3,), network, optimizer="adam", loss="mse")
        >>> model.fit(np.ones((4, 2)), np.zeros((4, 3)))
        >>> model.predict(np.ones((4, 2))).shape, model.diff(np.ones(2)).shape
        ((4, 3), (9, 3))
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
        """Run the network in evaluation mode, on one sample or on a batch.

        Args:
            *args: The network's inputs.
            output_tensor: Whether to return differentiable tensors instead of NumPy arrays.
            **kwargs: Keyword arguments for the network. Their values must be hashable.

        Returns:
            The network's outputs. A batch of one row keeps its axis even if the network squeezes
            that axis away.
        """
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
        """Train the network on arrays of inputs and targets.

        Args:
            *args: The inputs, followed by `n_fit_targets` targets, with one row for each sample.
            n_epochs: The largest number of passes over the data. None is 1 pass, or no limit if
                `epsilon` is given.
            weights: A number >= 0 for each row, by which the row counts in the mean loss.
            epsilon: Turns on early stopping. An epoch counts as an improvement only if it lowers
                the loss by more than `epsilon`.
            patience: With `epsilon`, training stops after this many epochs in a row without an
                improvement.
            validation_split: The share of the rows that is trained on, as in MushroomRL. The other
                rows are held out. In `Approximator.fit`, this argument is the held-out share.
            **kwargs: Keyword arguments for the network. Their values must be hashable.

        Raises:
            ValueError: The model was made without `optimizer` or `loss`, `validation_split` is not
                above 0 and at most 1, or the data does not fit the network.
        """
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
        """Compute the Jacobian of the outputs with respect to the weights.

        Args:
            *args: The network's inputs, as one sample or a batch.
            **kwargs: Keyword arguments for the network. Their values must be hashable.

        Returns:
            An array shaped (weights, outputs), as in MushroomRL. Several samples give the shape
            (rows, weights, outputs).
        """
        batch = [np.atleast_2d(x) for x in args]
        jacobian = self.model.diff(*batch, batched=True, network_kwargs=kwargs).swapaxes(1, 2)
        return jacobian[0] if len(jacobian) == 1 else jacobian

    def get_weights(self) -> np.ndarray:
        """Return a copy of all weights.

        Returns:
            A flat NumPy vector of length `weights_size`.
        """
        return self.model.get_weights()

    def set_weights(self, weights: Any) -> None:
        """Replace all weights.

        Args:
            weights: A flat vector in the order of `get_weights`.

        Raises:
            ValueError: `weights` has another shape, or holds a value that is NaN or infinite.
        """
        self.model.set_weights(weights)

    def reset(self) -> None:
        """Take the weights and buffers of a fresh network, and reset the optimizer's state."""
        self.model.reinitialize()

    @property
    def network(self) -> Any:
        """The torch module that is trained."""
        return self.model.network

    @property
    def weights_size(self) -> int:
        """The number of weights in the network."""
        return self.model.weights_size

    @property
    def loss_fit(self) -> float | None:
        """The last epoch's training loss as a mean over samples, or None before the first fit."""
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
