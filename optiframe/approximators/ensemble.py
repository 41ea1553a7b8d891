"""`Ensemble`."""

from collections.abc import Callable, Mapping
from typing import Any

from optiframe.approximators import data
from optiframe.approximators.model import Approximator

PREDICTIONS = ("all", "mean", "min", "max", "sum", "std")


class Ensemble(Approximator):
    """`n_models` independent networks that train in one pass and with one optimizer step.

    `prediction` is what `predict` gives by default. With `bootstrap`, each member trains on its
    own resample of the rows. `seed` is one number, or one for each member, which then starts and
    shuffles as an `Approximator` with that seed does. The other options are `Approximator`'s.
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
        self.n_models = data.whole("n_models", n_models, 1)
        self._prediction = data.one_of("prediction", prediction, PREDICTIONS)
        self.bootstrap = bootstrap
        super().__init__(make_network, **options)

    def __len__(self) -> int:
        return self.n_models

    def predict(
        self,
        *inputs: Any,
        prediction: str | None = None,
        idx: int | None = None,
        averaged: bool = False,
        batched: bool | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """As `Approximator.predict`: one member's outputs, all members', or a statistic of them."""
        if idx is not None and prediction is not None:
            raise ValueError("pass idx for one member or prediction for all, not both")
        prediction = self._prediction if prediction is None else prediction
        data.one_of("prediction", prediction, PREDICTIONS)
        return self.outputs(inputs, idx, prediction, averaged, batched, network_kwargs)

    @property
    def network(self) -> Any:
        raise AttributeError("an Ensemble holds stacked parameters, not networks: see parameters()")

    @property
    def vectorised(self) -> bool:
        """False once the members have had to run in a loop."""
        return self.runner.vectorised
