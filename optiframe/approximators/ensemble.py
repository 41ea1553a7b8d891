"""Many copies of one network, stacked so that they train together."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optiframe.approximators import checks, weights
from optiframe.approximators.model import Approximator, Members
from optiframe.errors import require_count
from optiframe.params import member_index

PREDICTIONS = ("all", "mean", "min", "max", "sum", "std")


class Ensemble(Approximator):
    """Independent copies of a network that train in one vectorised pass and one optimizer step.

    Each copy is called a member. An ensemble has every method of `Approximator`, and `idx` picks
    the members that a method applies to. `len(ensemble)` is the number of members.
    [The guide](../approximators.md#members) says what the members share.

    Args:
        make_network: A function that returns a fresh network, which is called once for each member.
            For an NNX module it must take a seed, as in `lambda seed: Net(nnx.Rngs(seed))`.
        n_models: The number of members.
        prediction: What `predict` returns by default. `"all"` is every member's outputs. `"mean"`,
            `"min"`, `"max"`, `"sum"` and `"std"` are statistics over the members. `"std"` divides
            by the number of members, not by one less.
        bootstrap: Whether each member trains on its own resample of the rows, drawn with
            replacement. A member's resample is the same in every fit with the same number of rows.
        **options: The other arguments of `Approximator`. `seed` may also be a list with a seed for
            each member. A member then starts and shuffles as an `Approximator` with its seed does.

    Raises:
        ValueError: An argument is invalid, the members' networks differ in shape, or the members
            share a trainable layer. It is also raised if NNX members would start from the same
            weights because `make_network` takes no seed.
        TypeError: `make_network` is a network rather than a function, or it returns something that
            is no supported network.
        SpecError: The optimizer's spec is invalid, or its rule needs the loss, as L-BFGS does.

    Examples:
        >>> import numpy as np, optiframe, torch
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> ensemble = optiframe.Ensemble(lambda: torch.nn.Linear(1, 1), n_models=5)
        >>> ensemble.fit(x, 2 * x, n_epochs=3).loss.shape  # Epochs and members.
        (3, 5)
        >>> ensemble.predict(x).shape, ensemble.predict(x, prediction="mean").shape
        ((5, 20, 1), (20, 1))
    """

    n_models: int

    def __init__(
        self,
        make_network: Callable[..., Any],
        n_models: int,
        *,
        prediction: str = "all",
        bootstrap: bool = False,
        **options: Any,
    ) -> None:
        self.n_models = require_count("n_models", n_models)
        self._prediction = checks.one_of("prediction", prediction, PREDICTIONS)
        self.bootstrap = bootstrap
        super().__init__(make_network, **options)

    def __len__(self) -> int:
        return self.n_models

    def predict(
        self,
        *inputs: Any,
        prediction: str | None = None,
        idx: Members = None,
        own_inputs: bool | None = None,
        averaged: bool = False,
        batched: bool | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run the members in evaluation mode, and return their outputs or a statistic of them.

        Args:
            *inputs: The network's inputs, as one sample or a batch. Each is an array, a tensor or a
                dict of them.
            prediction: `"all"` for every member's outputs, or one of the statistics `"mean"`,
                `"min"`, `"max"`, `"sum"` and `"std"`. None follows the constructor's `prediction`.
            idx: One member, or a list of members. With a list, `prediction` covers the listed
                members only. None is all members.
            own_inputs: True gives each member its own inputs. Every array then starts with an axis
                of members, followed by a batch or by one sample. With a list as `idx`, that axis
                has an entry for each listed member, or for each member of the ensemble. False says
                that the first axis holds rows. That needs saying only while the ensemble does not
                know its input shape and there are as many rows as members.
            averaged: Whether to use the optimizer's averaged weights and buffers.
            batched: Whether the inputs are a batch or one sample, as in `Approximator.predict`.
            network_kwargs: Keyword arguments for the network. Their values must be hashable.

        Returns:
            The outputs. Under `"all"` they start with an axis of members. A statistic, or a single
            member as `idx`, has no such axis. NumPy inputs give NumPy outputs, and tensors give
            differentiable tensors.

        Raises:
            ValueError: The inputs do not fit the model, `prediction` is unknown, or `prediction` is
                given together with a single member as `idx`.
            IndexError: `idx` names a member that the ensemble does not have.
            SpecError: `averaged` is true, but the optimizer keeps no average.
        """
        if idx is not None and not np.ndim(idx) and prediction is not None:
            raise ValueError("pass idx for one member or prediction for all, not both")
        prediction = self._prediction if prediction is None else prediction
        checks.one_of("prediction", prediction, PREDICTIONS)
        return self.outputs(
            inputs, idx, prediction, averaged, batched, network_kwargs, own_inputs=own_inputs
        )

    def copy_member(self, source: int, target: int) -> None:
        """Copy one member's weights, buffers, optimizer state and settings into another member.

        The member that is overwritten keeps its own shuffles, dropout masks and `loss_fit`.

        Args:
            source: The index of the member to copy.
            target: The index of the member to overwrite.

        Raises:
            IndexError: The ensemble has no such member.
            RuntimeError: The networks have no weights yet, because they have not seen an input.
        """
        source, target = (member_index(x, self.n_models) for x in (source, target))
        self.optimizer.copy_member(source, target)
        values = [np.broadcast_to(x[source], x.shape) for x in weights.read_all(self.runner)]
        weights.write(self.runner, values, np.arange(self.n_models) == target)

    def member(self, idx: int) -> Approximator:
        """Copy one member into a model of its own.

        Args:
            idx: The member's index. A negative index counts from the end.

        Returns:
            An `Approximator` with the member's weights, buffers, optimizer state and random state.
            It trains on as `fit(idx=idx)` would train the member, and leaves the ensemble as it is.

        Raises:
            IndexError: The ensemble has no such member.
        """
        model = Approximator.__new__(Approximator)
        state = self.state_of_member(member_index(idx, self.n_models))
        del state["n_models"], state["_prediction"]
        model.__setstate__(state)
        return model

    @property
    def network(self) -> Any:
        raise AttributeError("an Ensemble holds stacked parameters, not networks: see parameters()")

    @property
    def vectorised(self) -> bool:
        """Whether the members run in one vectorised pass.

        It is true at first. It turns false once a call has found that the network cannot be
        vectorised. The members then run in a loop.

        Raises:
            RuntimeError: The networks have no weights yet, because they have not seen an input.
        """
        return self.runner.vectorised
