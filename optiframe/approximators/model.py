"""`Approximator`, which also runs the members of an `Ensemble`."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.approximators import data, saving
from optiframe.approximators import weights as stored
from optiframe.approximators.losses import Shape, read_loss
from optiframe.approximators.tasks import Forward, Objective, Rehearsal, refusal
from optiframe.approximators.training import Fit, History, Settings, Streams
from optiframe.base.trees import mapped
from optiframe.checkpoint import file
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Names
from optiframe.errors import CheckpointError, require_count
from optiframe.networks import building
from optiframe.networks.adapter import Example
from optiframe.networks.building import Draft
from optiframe.networks.runner import Batch, Keywords, Parts, Runner
from optiframe.optimizer import Optimizer
from optiframe.params import member_index, member_indices
from optiframe.spec import Spec, SpecLike
from optiframe.state import life, progress
from optiframe.state.hyperparams import Hyperparams
from optiframe.upgrade import models

_KIND = "approximator"
Members = int | Sequence[int] | np.ndarray | None
"""One member of an ensemble, several, or all."""


class Approximator:
    """A regressor around a torch module, a Keras 3 model, or a flax linen or NNX module.

    `make_network()` returns a fresh network; if it has a parameter named `seed`, it is given one.
    `loss` is a name or a function of the outputs and the targets, and a `batch_size` of 0 is the
    full batch. `input_shape` is one sample's shape, or a list of them for several inputs.

    - `optimizer`: any spec; by default Adam.
    - `loss`: `mse`, `mae` and `huber` (threshold 1) take a target like the output. `cross_entropy`
      takes logits on the last axis, with labels or probabilities, and `binary_cross_entropy` logits
      with probabilities. Several outputs are each paired with one target, and their means added. A
      function returns a value per sample or element, or without `weights` a scalar; Keras's losses
      and torch's functional ones work as they are.
    - `n_fit_targets`: how many of `fit`'s arrays are targets.
    - `input_shape`: None in it is any length. A linen module, an unbuilt Keras model and a lazy
      torch module have no weights until it (for float inputs), `fit`, `predict` or `load` shows
      them an input.
    - `reinitialize`: start every fit from a fresh network and optimizer.
    - `seed`: decides the weights, shuffles and dropout; by default it is drawn from `np.random`.
    - `quiet`: None shows a progress bar on a terminal, once a fit has taken a second.

    Training mode is torch's and NNX's `train()`, Keras's `training=`, and a flax module's argument
    `train`, `training`, `is_training`, `deterministic` or `use_running_average`. Parameters are
    frozen by `requires_grad`, by `trainable=False` inside `make_network`, or by the spec's groups.
    Keras's regularizers count in the loss and its constraints are refused; several inputs reach it
    as a list, unless `call` names a parameter for each.
    """

    n_models: int | None = None
    bootstrap = False

    def __init__(
        self,
        make_network: Callable[..., Any],
        *,
        optimizer: SpecLike | None = None,
        loss: str | Callable[..., Any] = "mse",
        batch_size: int = 0,
        n_fit_targets: int = 1,
        input_shape: Sequence[Any] | None = None,
        reinitialize: bool = False,
        seed: Any = None,
        quiet: bool | None = None,
    ) -> None:
        self._make_network = make_network
        self._spec = Spec({"name": "adam"} if optimizer is None else optimizer)
        self._loss = read_loss(loss)
        self._batch_size = require_count("batch_size", batch_size, least=0)
        self._n_fit_targets = require_count("n_fit_targets", n_fit_targets)
        self._shapes = None if input_shape is None else data.read_input_shapes(input_shape)
        self._reinitialize, self._quiet = reinitialize, quiet
        seed = np.random.randint(2**31) if seed is None else seed
        self._streams = Streams.of(seed, self.n_models)
        self._example: Example | None = None
        self._rate: float | None = None
        self._loss_fit = np.full(self.n_models or 1, np.nan)
        self.history: History | None = None
        """The losses of the last fit."""
        if self._shapes is not None:
            self._example = tuple(np.zeros([1] + [n or 1 for n in x], "f") for x in self._shapes)
        self._start([self._streams.draw_seed(i) for i in range(self.n_models or 1)], is_new=True)

    def _start(self, network_seeds: list[int], is_new: bool = False) -> None:
        self._network_seeds = network_seeds
        self._drafts = [Draft(self._make_network, seed) for seed in network_seeds]
        self.backend = self._drafts[0].backend
        self._built: Runner | None = None
        self._output_shapes: dict[Any, list[Shape]] = {}
        self._build(self._example, is_new)

    def _build(self, example: Example | None, is_new: bool = True) -> None:
        parts = [part for draft in self._drafts if (part := draft.take_apart(example))]
        if len(parts) == len(self._drafts):
            building.check_members(parts)
            if is_new:  # The members of a copy get their weights afterwards.
                building.check_different_starts(parts, self._drafts[0].is_seeded)
            self._built = parts[0].runner(parts, self.n_models, self._spec)
            self._drafts, self._example = [], example
            if self._rate is not None:
                self._built.optimizer.lr = self._rate

    @property
    def runner(self) -> Runner:
        if self._built is None:
            raise RuntimeError(
                "this network has no weights until it has seen an input: "
                "pass input_shape, or call fit or predict first"
            )
        return self._built

    def fit(
        self,
        *arrays: Any,
        n_epochs: int | None = None,
        weights: Any = None,
        validation_split: float = 0.0,
        epsilon: float | None = None,
        patience: int | None = None,
        restore_best: bool = False,
        reinitialize: bool | None = None,
        idx: Members = None,
        per_member: bool | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
        quiet: bool | None = None,
    ) -> History:
        """Train on inputs followed by `n_fit_targets` targets, and return the losses by epoch.

        The last `validation_split` of the rows are held out. With `epsilon` or `patience`, a
        member stops once `patience` epochs in a row have not lowered its validation loss (or
        else its training loss) by more than `epsilon`; `n_epochs` then defaults to no limit,
        and otherwise to 1. `restore_best` ends on the weights of the epoch with the lowest loss.

        In an ensemble, a target or the weights may have a leading axis of members. Where there are
        as many members as samples, `per_member=True` says so of the targets.

        Floats are cast to the network's dtype. `weights` has a number >= 0 for each sample, and a
        batch of zero weights makes no step. A last batch of one row joins the one before it if the
        network has buffers. `restore_best` also restores batch statistics, but not the optimizer's
        moments. Validation uses the training weights. The values of `network_kwargs` must be
        hashable. Data that does not fit raises before any weight changes.

        Under `accumulate`, the last update takes the mean of the gradients that are left. Under
        `moving_average.overwrite_on_finalize`, the weights end as their average, and with
        `restore_best` as the average after the best epoch.
        """
        stops = epsilon is not None or patience is not None
        if n_epochs is not None or not stops:
            n_epochs = require_count("n_epochs", 1 if n_epochs is None else n_epochs)
        if stops:
            patience = require_count("patience", 1 if patience is None else patience)
        epsilon = 0.0 if epsilon is None else data.below("epsilon", epsilon, math.inf)
        quiet = self._quiet if quiet is None else quiet
        settings = Settings(
            self._batch_size, self.bootstrap, n_epochs, epsilon, patience, restore_best, quiet
        )
        share, chosen = data.below("validation_split", validation_split, 1), self._chosen(idx)
        if per_member and not self.n_models:
            raise ValueError("per_member is for an Ensemble, but this is a single network")

        given = data.read_data(arrays, self._n_fit_targets, weights, self.n_models, per_member)
        runner = self._runner_for(given.inputs)
        runner.require_training_weights("fit")
        options = _options(network_kwargs)
        objective = Objective(runner.parts.call, options, runner.math, self._loss, True)
        training, validation = self._prepared(given, objective).split(share)
        self._example = self._example or _example_of(given.inputs)
        if self._reinitialize if reinitialize is None else reinitialize:
            self.reinitialize(idx=idx)

        history = Fit(runner, objective, self._streams, settings, chosen).run(training, validation)
        runner.follow_python_values(self._loss.functions, after_run=True)
        counts = np.reshape(history.n_epochs, -1)
        last = history.loss.reshape(-1, len(counts))[counts - 1, np.arange(len(counts))]
        self._loss_fit, self.history = np.where(counts, last, self._loss_fit), history
        return history

    def _prepared(self, given: data.Data, objective: Objective) -> data.Data:
        runner = self.runner
        cast = data.cast_data(given, runner.dtype)
        one = cast.of_member(0)
        kinds = tuple((x.shape[1:], x.dtype) for x in (*one.inputs, *one.targets))
        key = (kinds, cast.weights is None, objective.options)
        if key not in self._output_shapes:
            inputs, targets, shares, _ = one.rows(np.arange(2) % cast.size)
            weighted = () if shares is None else (shares.astype(runner.dtype),)
            rehearsal = Rehearsal(objective)
            runner.probe(rehearsal, Batch(inputs, targets, weighted, np.int32(0)))
            self._output_shapes[key] = rehearsal.shapes
        shapes = self._output_shapes[key]
        if cast.own:  # The loss tells labels from probabilities by the number of axes.
            pairs = zip(shapes, cast.own, strict=False)
            shapes = [(1, *shape) if is_own else shape for shape, is_own in pairs]
        return cast._replace(targets=self._loss.prepare(shapes, cast.targets, runner.dtype))

    def _runner_for(self, inputs: Sequence[Any]) -> Runner:
        if self._shapes is not None:
            data.check_input_shapes(inputs, self._shapes)
        if self._built is None:
            self._build(_example_of(inputs))
        self.runner.follow_python_values(self._loss.functions)
        return self.runner

    def predict(
        self,
        *inputs: Any,
        averaged: bool = False,
        batched: bool | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """The outputs in evaluation mode, for one sample or a batch.

        NumPy gives NumPy; if any input is the framework's tensor, so are the outputs, and they
        are differentiable. `averaged` uses the optimizer's averaged weights.

        An input is one sample if it has one axis fewer than a batch, as known from `input_shape` or
        the first fit. Before either, a vector of floats is one sample. `batched` settles it.
        """
        return self.outputs(inputs, None, "all", averaged, batched, network_kwargs)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.predict(*inputs, **options)

    def outputs(
        self,
        inputs: Sequence[Any],
        idx: Members,
        prediction: str,
        averaged: bool,
        batched: bool | None,
        network_kwargs: Mapping[str, Any] | None,
        native: bool = False,
    ) -> Any:
        """The work of `predict`, shared with ensembles. `native` asks for framework tensors."""
        several = self._several(idx)
        one = None if several else self._member(idx)
        batch, single = self._read_inputs(inputs, batched, one)
        runner = self.runner
        native = native or any(map(runner.is_native, batch.inputs))
        task = Forward(runner.parts.call, _options(network_kwargs))
        run = functools.partial(runner.run, task, averaged=averaged, differentiable=native)
        try:
            if several:  # The members run one by one, since a subset is typically 2 of 10.
                each = [run(batch._replace(seed=batch.seed[x]), x) for x in several]
                outputs = mapped(lambda *members: runner.math.stack(members), *each)
            else:
                outputs = run(batch, one)
        except Exception as error:
            pairs = zip(batch.inputs, self._example or (), strict=False)
            if all(tuple(x.shape[1:]) == known.shape[1:] for x, known in pairs):
                raise
            raise refusal(batch.inputs, error) from error
        runner.follow_python_values(self._loss.functions, after_run=True)
        stacked = self.n_models is not None and one is None

        def finish(output: Any) -> Any:
            if single:
                output = output[:, 0] if stacked else output[0]
            if stacked and prediction != "all":
                output = runner.math.reduce(prediction, output, (0,))
            return output if native else runner.read(output)

        return mapped(finish, outputs)

    def _read_inputs(
        self, inputs: Sequence[Any], batched: bool | None, idx: int | None
    ) -> tuple[Batch, bool]:
        """The inputs as a batch, and whether they were one sample."""
        if not inputs:
            raise TypeError("at least one input is needed")
        arrays = [
            x if self._is_native(x) else data.numeric(f"input {i}", x) for i, x in enumerate(inputs)
        ]
        single = self._is_one_sample(arrays[0]) if batched is None else not batched
        arrays = [x[None] for x in arrays] if single else arrays
        data.check_lengths({f"input {i}": x for i, x in enumerate(arrays)})
        runner = self._runner_for(arrays)
        cast = [data.as_dtype(x, runner.dtype) if isinstance(x, np.ndarray) else x for x in arrays]
        return Batch(tuple(cast), (), (), runner.fresh_seed(idx)), single

    def _is_native(self, x: Any) -> bool:
        if self._built is not None:
            return self._built.is_native(x)
        return hasattr(x, "shape") and not isinstance(x, (np.ndarray, np.generic))

    def _is_one_sample(self, first: Any) -> bool:
        if self._example is not None:
            return len(first.shape) < self._example[0].ndim
        # No shape is known yet: a vector of floats is one sample, and one of indices a batch.
        return len(first.shape) < (2 if "float" in str(first.dtype) else 1)

    def diff(
        self,
        *inputs: Any,
        batched: bool | None = None,
        idx: Members = None,
        network_kwargs: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """The Jacobian with respect to the flat weights, as (outputs, weights).

        A batch adds a leading axis of samples, and an ensemble one of members before that.
        """
        several = self._several(idx)
        one = None if several else self._member(idx)
        arrays = [data.numeric(f"input {i}", x) for i, x in enumerate(inputs)]
        batch, single = self._read_inputs(arrays, batched, 0)
        runner = self.runner
        task = Forward(runner.parts.call, _options(network_kwargs))

        def of(member: int | None) -> np.ndarray:
            jacobian = stored.flatten(runner.parts.infos, runner.jacobian(task, batch, member))
            return jacobian[0] if single else jacobian

        if self.n_models is None or one is not None:
            return of(one)
        return np.stack([of(member) for member in several or range(self.n_models)])

    @property
    def network(self) -> Any:
        """The network that is trained. A linen module holds no weights: see `parameters`."""
        return self.runner.parts.network

    @property
    def optimizer(self) -> Optimizer:
        return self.runner.optimizer

    @property
    def hyperparams(self) -> Hyperparams:
        """The optimizer's real-valued settings, to read and to write."""
        return self.optimizer.hyperparams

    @property
    def loss_fit(self) -> Any:
        """The training loss of the last epoch, per member in an ensemble; NaN before a fit."""
        return self._loss_fit.copy() if self.n_models else float(self._loss_fit[0])

    def set_learning_rate(self, rate: Any) -> None:
        """Replace the nominal rate, or give each member its own. A schedule keeps its shape."""
        if np.ndim(rate) and self.n_models:
            self.hyperparams["lr"] = rate
            return
        self._rate = progress.checked_rate(rate)
        if self._built is not None:
            self._built.optimizer.lr = rate

    def parameters(self) -> list[Any]:
        """The framework's parameters, in the flat weights' order. An ensemble's are stacked."""
        return self.runner.exposed()

    @property
    def weights_size(self) -> int:
        """The number of weights in one network, frozen ones included."""
        return sum(math.prod(info.shape) for info in self.runner.parts.infos)

    def get_weights(self, *, averaged: bool = False, idx: Members = None) -> np.ndarray:
        """A flat copy, laid out alike on every framework; one row per member in an ensemble.

        It lists the parameters, frozen ones too, in the order of their declaration (in linen, of
        their first use), and each kernel as (outputs, inputs, *window). It holds no batch
        statistics.
        """
        runner, rows = self.runner, self._several(idx) or self._member(idx)
        params = runner.params
        if averaged:  # `average_view` would be rounded to the parameters' dtype.
            params = runner.with_trained(params, list(self.optimizer.average.values()))
        flat = stored.flatten(runner.parts.infos, [runner.read(x) for x in params])
        return flat if rows is None else flat[rows]

    def set_weights(self, weights: Any, *, idx: Members = None) -> None:
        """The inverse of `get_weights`. Lookahead and the average restart from the new weights."""
        runner, chosen = self.runner, self._chosen(idx)
        flat = data.as_dtype(data.numeric("weights", weights), runner.dtype)
        whole = (self.n_models, self.weights_size) if self.n_models else (self.weights_size,)
        several = self._several(idx)
        expected = whole if idx is None else (*np.shape(several or 0), self.weights_size)
        if flat.shape != expected:
            raise ValueError(f"weights: got the shape {flat.shape}, expected {expected}")
        data.finite("weights", flat)
        if several:
            flat, rows = np.zeros(whole, flat.dtype), flat
            flat[several] = rows
        flat = np.broadcast_to(flat, whole)
        stored.write(runner, stored.unflatten(runner, flat), chosen)
        life.resync(runner.optimizer.driver.storage, chosen)

    def reinitialize(self, *, idx: Members = None) -> None:
        """Take the weights and buffers of a fresh network, and reset the optimizer."""
        runner, chosen = self.runner, self._chosen(idx)
        fresh: list[Parts] = []
        for member in np.flatnonzero(chosen).tolist():
            draft = Draft(self._make_network, self._streams.draw_seed(member))
            parts = draft.take_apart(self._example)
            if parts is None or building.layout(parts) != building.layout(runner.parts):
                raise ValueError("make_network now gives a network with other shapes")
            if all(map(operator.is_, parts.params, runner.parts.params)):
                raise ValueError("make_network must return a fresh network each time")
            fresh.append(parts)
        # `write` needs values for every member, but ignores those of the members not chosen.
        every = [fresh[max(at, 0)] for at in (np.cumsum(chosen) - 1).tolist()]
        stored.write(runner, stored.values_of(every, self.n_models), chosen)
        life.restart(runner.optimizer.driver.storage, chosen)

    def _member(self, idx: Members) -> int | None:
        return None if idx is None else member_index(idx, self.n_models)

    def _several(self, idx: Members) -> list[int]:
        """The members that a list names; empty if `idx` is no list."""
        return member_indices(idx, self.n_models) if idx is not None and np.ndim(idx) else []

    def _chosen(self, idx: Members) -> np.ndarray:
        every = np.arange(self.n_models or 1)
        return every >= 0 if idx is None else np.isin(every, member_indices(idx, self.n_models))

    def save(self, path: file.PathLike) -> None:
        """Write the weights, buffers, optimizer and random state as one safetensors file."""
        file.write(path, _KIND, self._export(), {})

    def load(
        self,
        path: file.PathLike,
        *,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> None:
        """Continue from a file that `save` wrote. A file that does not fit changes nothing.

        `names` and `flatten` are as in `Optimizer.load_state_dict`.
        """
        try:
            self._import(file.read(path, _KIND)[0], names, flatten)
        except (KeyError, TypeError, AttributeError) as error:
            raise CheckpointError(f"this is not a saved approximator: {error!r}") from error

    def _export(self) -> dict[str, Any]:
        return saving.export(self.runner, self.backend) | {
            "random": saving.export_streams(self._streams),
            "example": saving.export_example(self._example),
            "loss_fit": self._loss_fit,
        }

    def _import(
        self,
        saved: Mapping[str, Any],
        names: Names | None,
        flatten: Flatten | None = None,
    ) -> None:
        saving.check_header(saved, self.n_models)
        streams, loss_fit = saving.import_streams(saved["random"]), np.array(saved["loss_fit"])
        example = saving.import_example(saved["example"])
        if self._built is None:
            self._build(example, is_new=False)
        saving.restore(self.runner, self.backend, saved, names, flatten)
        self._streams, self._loss_fit = streams, loss_fit
        self._example = self._example or example

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own network and compiled steps, and loads this one's state."""
        rebuilt = ("_built", "_drafts", "_output_shapes")
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        built = self._built
        return state | {"_saved": built and self._export(), "_frozen": built and built.frozen}

    def state_of_member(self, idx: int) -> dict[str, Any]:
        """`__getstate__` as it would be if this member were alone."""
        state = self.__getstate__()
        return state | {
            "_saved": state["_saved"] and saving.of_member(state["_saved"], idx),
            "_network_seeds": [self._network_seeds[idx]],
            "_streams": saving.import_streams([saving.export_streams(self._streams)[idx]]),
            "_loss_fit": self._loss_fit[[idx]],
            "history": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = models.approximator_attributes(state)
        saved, frozen = state.pop("_saved"), state.pop("_frozen")
        vars(self).update(state)
        self._start(self._network_seeds)
        if saved:
            self._import(saved, None)
        if frozen is not None:
            self.runner.freeze(frozen)


def _options(network_kwargs: Mapping[str, Any] | None) -> Keywords:
    return tuple(sorted(network_kwargs.items())) if network_kwargs else ()


def _example_of(inputs: Sequence[Any]) -> Example:
    return tuple(np.zeros_like(data.numeric("input", x[:1])) for x in inputs)
