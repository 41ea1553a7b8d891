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
    """`n_models` independent networks that train in one pass and with one optimizer step.

    `prediction` is what `predict` gives by default. With `bootstrap`, each member trains on its
    own resample of the rows. `seed` is one number, or one for each member, which then starts and
    shuffles as an `Approximator` with that seed does. The other options are `Approximator`'s.

    `prediction` is `all`, `mean`, `min`, `max`, `sum` or `std` (divided by the number of members).
    A member's resample is the same in every fit with as many rows. A `History` has NaN after a
    member has stopped.

    Only parameters and buffers are stacked: any other attribute comes from the first member's
    network, and a trainable layer that `make_network` shares between members is refused. On torch,
    the members draw their dropout masks from one generator, so a member's masks depend on which
    others train with it.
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
        """As `Approximator.predict`: one member's outputs, or all members' or a statistic of them.

        - `prediction`: `all`, or a statistic over the members; by default the ensemble's own.
        - `idx`: one member, or a list, which stands in for all members.
        - `own_inputs`: True gives each member its own inputs. Every array then starts with the
          members' axis, followed by a batch or by one sample. With a list as `idx`, that axis has
          an entry for each member of the ensemble, or for each listed member. False says that the
          first axis holds rows, which needs saying only while no input shape is known and there
          are as many rows as members.
        """
        if idx is not None and not np.ndim(idx) and prediction is not None:
            raise ValueError("pass idx for one member or prediction for all, not both")
        prediction = self._prediction if prediction is None else prediction
        checks.one_of("prediction", prediction, PREDICTIONS)
        return self.outputs(
            inputs, idx, prediction, averaged, batched, network_kwargs, own_inputs=own_inputs
        )

    def copy_member(self, source: int, target: int) -> None:
        """Give `target` the weights, buffers, optimizer state and hyperparameters of `source`.

        It keeps its own shuffles, dropout masks and `loss_fit`.
        """
        source, target = (member_index(x, self.n_models) for x in (source, target))
        self.optimizer.copy_member(source, target)
        values = [np.broadcast_to(x[source], x.shape) for x in weights.read_all(self.runner)]
        weights.write(self.runner, values, np.arange(self.n_models) == target)

    def member(self, idx: int) -> Approximator:
        """A copy of one member as a model of its own, which trains on as `fit(idx=idx)` would."""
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
        """False once the members have had to run in a loop."""
        return self.runner.vectorised
