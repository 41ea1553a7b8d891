"""`Approximator`, which also runs the members of an `Ensemble`."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.approximators import checks, data, expected, member_axis, saving
from optiframe.approximators import weights as stored
from optiframe.approximators.inputs import Inputs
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
    - `input_shape`: None in it is any length. An input that is a dict has a dict of shapes, and a
      Gymnasium space may stand for a shape or for such a dict. A linen module, an unbuilt Keras
      model and a lazy torch module have no weights until it (for float inputs, or with a space's
      dtypes), `fit`, `predict` or `load` shows them an input.
    - `reinitialize`: start every fit from a fresh network and optimizer.
    - `seed`: decides the weights, shuffles and dropout; by default it is drawn from `np.random`.
    - `quiet`: None shows a progress bar on a terminal, once a fit has taken a second.

    An input is an array, or a dict of arrays, dicts and tuples, as Gymnasium's `Dict` spaces give.
    The network gets a dict with its keys sorted. Once `input_shape`, the first fit or `load` has
    shown the inputs, other keys or another number of axes are an error.

    Training mode is torch's and NNX's `train()`, Keras's `training=`, and a flax module's argument
    `train`, `training`, `is_training`, `deterministic` or `use_running_average`. Parameters are
    frozen by `requires_grad`, by `trainable=False` inside `make_network`, or by the spec's groups.
    Keras's regularizers count in the loss and its constraints are refused; several inputs reach it
    as a list, unless `call` names a parameter for each.
    """

    n_models: int | None = None
    bootstrap = False
    _checks_ranks = True

    def __init__(
        self,
        make_network: Callable[..., Any],
        *,
        optimizer: SpecLike | None = None,
        loss: str | Callable[..., Any] = "mse",
        batch_size: int = 0,
        n_fit_targets: int = 1,
        input_shape: Any = None,
        reinitialize: bool = False,
        seed: Any = None,
        quiet: bool | None = None,
    ) -> None:
        self._make_network = make_network
        self._spec = Spec({"name": "adam"} if optimizer is None else optimizer)
        self._loss = read_loss(loss)
        self._batch_size = require_count("batch_size", batch_size, least=0)
        self._n_fit_targets = require_count("n_fit_targets", n_fit_targets)
        self._shapes: expected.InputShapes | None = None
        self._example: Example | None = None
        if input_shape is not None:
            self._shapes, self._example = expected.read_input_shape(input_shape)
        self._reinitialize, self._quiet = reinitialize, quiet
        seed = np.random.randint(2**31) if seed is None else seed
        self._streams = Streams.of(seed, self.n_models)
        self._rate: float | None = None
        self._loss_fit = np.full(self.n_models or 1, np.nan)
        self.history: History | None = None
        """The losses of the last fit."""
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

    @contextlib.contextmanager
    def _unbuilt_on_error(self) -> Iterator[None]:
        """Data that is refused must not decide which inputs a waiting network is made for."""
        was_waiting = self._built is None
        try:
            yield
        except Exception:
            if was_waiting:
                self._example = None
                self._start(self._network_seeds)
            raise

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
        mask: Any = None,
        validation_split: float = 0.0,
        epsilon: float | None = None,
        patience: int | None = None,
        restore_best: bool = False,
        reinitialize: bool | None = None,
        idx: Members = None,
        per_member: bool | None = None,
        own_inputs: bool | None = None,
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

        `own_inputs=True` gives each member of an ensemble its own data. Every array, `weights` and
        `mask` included, then starts with (members, rows), and each member splits, shuffles and
        resamples its own rows. With a list as `idx`, that axis has an entry for each member of the
        ensemble, or for each listed member. False says that the first axis holds rows, which needs
        saying only while no input shape is known and there are as many rows as members.

        `mask` is for padded sequences. It is shaped (rows, steps), in an ensemble also (members,
        rows, steps), and is true for the steps that count. Every output and target must start with
        (rows, steps), and a loss function must return a value for each step. The losses are means
        over the real steps, each with its row's weight. A masked step's target may be anything,
        even NaN. Its inputs reach the network as they are, so they must be finite.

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
        epsilon = 0.0 if epsilon is None else checks.below("epsilon", epsilon, math.inf)
        quiet = self._quiet if quiet is None else quiet
        settings = Settings(
            self._batch_size, self.bootstrap, n_epochs, epsilon, patience, restore_best, quiet
        )
        share, chosen = checks.below("validation_split", validation_split, 1), self._chosen(idx)
        member_axis.check_own_inputs(own_inputs, self.n_models, per_member)

        arguments, labels = data.read_arrays(arrays, self._n_fit_targets, weights, mask)
        inputs, options = Inputs.read(arguments, own_inputs), _options(network_kwargs)
        given = self._read_data(inputs, labels, idx, per_member, own_inputs, options)
        with self._unbuilt_on_error():
            runner = self._runner_for(inputs)
            runner.require_training_weights("fit")
            forward = Forward(runner.parts.call, inputs.paths, options)
            objective = Objective(forward, runner.math, self._loss, True)
            training, validation = self._prepared(given, objective).split(share, chosen)
        self._example = self._example or inputs.example()
        if self._reinitialize if reinitialize is None else reinitialize:
            self.reinitialize(idx=idx)

        history = Fit(runner, objective, self._streams, settings, chosen).run(training, validation)
        runner.follow_python_values(self._loss.functions, after_run=True)
        counts = np.reshape(history.n_epochs, -1)
        last = history.loss.reshape(-1, len(counts))[counts - 1, np.arange(len(counts))]
        self._loss_fit, self.history = np.where(counts, last, self._loss_fit), history
        return history

    def _read_data(
        self,
        inputs: Inputs,
        labels: data.Named,
        idx: Members,
        per_member: bool | None,
        own_inputs: bool | None,
        options: Keywords,
    ) -> data.Data:
        if own_inputs:  # A wrong axis of members would make the samples look wrong too.
            given = data.read_own(inputs.named, labels, self.n_models or 1, self._several(idx))
            self._check(inputs)
            return given
        if own_inputs is None and self._example is None:
            member_axis.refuse_to_pool(inputs, labels, self.n_models, self._built, options)
        self._check(inputs)
        return data.read_shared(inputs.named, labels, self.n_models, per_member)

    def _prepared(self, given: data.Data, objective: Objective) -> data.Data:
        runner = self.runner
        cast = data.cast_data(given, objective.forward.paths, runner.dtype)
        inputs, targets, *_ = few = cast.of_member(0).rows(np.arange(2) % cast.size)
        shares, _ = few.shares(runner.dtype)
        kinds = tuple((x.shape, x.dtype) for x in (*inputs, *targets, *shares))
        key = (kinds, objective.forward)
        if key not in self._output_shapes:
            rehearsal = Rehearsal(objective)
            runner.probe(rehearsal, Batch(inputs, targets, shares, np.int32(0)))
            self._output_shapes[key] = rehearsal.shapes
        shapes = self._output_shapes[key]
        if cast.own:  # The loss tells labels from probabilities by the number of axes.
            pairs = zip(shapes, cast.own[len(inputs) :], strict=False)
            shapes = [(1, *shape) if is_own else shape for shape, is_own in pairs]
        return cast._replace(targets=self._loss.prepare(shapes, cast.targets, runner.dtype))

    def _check(self, inputs: Inputs) -> None:
        if self._example is None:
            return
        expected.check_keys(inputs, self._example)
        if self._checks_ranks:
            expected.check_shapes(inputs, self._example, self._shapes, self.n_models)

    def _runner_for(self, inputs: Inputs) -> Runner:
        if self._built is None:
            with self._unbuilt_on_error():
                self._build(inputs.example())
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

        An input is an array or a dict of them. NumPy gives NumPy; if any array is the framework's
        tensor, so are the outputs, and they are differentiable. `averaged` uses the optimizer's
        averaged weights and buffers.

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
        own_inputs: bool | None = None,
    ) -> Any:
        """The work of `predict`, shared with ensembles. `native` asks for framework tensors."""
        several = self._several(idx)
        one = None if several else self._member(idx)
        given = Inputs.read(inputs, own_inputs, keep=self._is_native)
        entries = member_axis.entries(given, idx, self.n_models)
        task, given, single = self._forward(given, batched, own_inputs, network_kwargs)
        runner = self.runner
        arrays, seed = given.cast(runner.dtype), runner.fresh_seed(one)
        native = native or any(map(runner.is_native, arrays))
        run = functools.partial(runner.run, task, averaged=averaged, differentiable=native)

        def of(member: int, entry: int | None, seed: Any) -> Any:
            return run(Batch(member_axis.entry_of(arrays, entry), (), (), seed), member)

        try:
            if several:  # The members run one by one, since a subset is typically 2 of 10.
                each = [of(member, entry, seed[member]) for member, entry in entries]
                outputs = mapped(lambda *members: runner.math.stack(members), *each)
            elif one is not None:
                outputs = of(*entries[0], seed)
            else:
                outputs = run(Batch(arrays, (), (), seed), None, own_rows=given.own)
        except Exception as error:
            if self._example is None or expected.is_like(given, self._example):
                raise
            rows = member_axis.entry_of(arrays, entries[0][1])
            raise refusal(given.paths, rows, error) from error
        runner.follow_python_values(self._loss.functions, after_run=True)
        stacked = self.n_models is not None and one is None

        def finish(output: Any) -> Any:
            if single:
                output = output[:, 0] if stacked else output[0]
            if stacked and prediction != "all":
                output = runner.math.reduce(prediction, output, (0,))
            return output if native else runner.read(output)

        return mapped(finish, outputs)

    def _forward(
        self,
        inputs: Inputs,
        batched: bool | None,
        own_inputs: bool | None,
        network_kwargs: Mapping[str, Any] | None,
    ) -> tuple[Forward, Inputs, bool]:
        """The task for these inputs, the inputs as a batch, and whether they were one sample."""
        options = _options(network_kwargs)
        single = expected.is_one_sample(inputs, self._example) if batched is None else not batched
        if single:
            inputs = inputs.as_batch_of_one()
        elif own_inputs is None and self._example is None:
            member_axis.refuse_to_pool(inputs, {}, self.n_models, self._built, options)
        self._check(inputs)
        inputs.check_lengths()
        return Forward(self._runner_for(inputs).parts.call, inputs.paths, options), inputs, single

    def _is_native(self, x: Any) -> bool:
        if self._built is not None:
            return self._built.is_native(x)
        return hasattr(x, "shape") and not isinstance(x, (np.ndarray, np.generic))

    def diff(
        self,
        *inputs: Any,
        batched: bool | None = None,
        idx: Members = None,
        own_inputs: bool | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """The Jacobian with respect to the flat weights, as (outputs, weights).

        A batch adds a leading axis of samples, and an ensemble one of members before that. The
        inputs and `batched` are as in `predict`, and `idx` and `own_inputs` as in an ensemble's.
        """
        given = Inputs.read(inputs, own_inputs)
        entries = member_axis.entries(given, idx, self.n_models)
        task, given, single = self._forward(given, batched, own_inputs, network_kwargs)
        runner = self.runner
        arrays, seed = given.cast(runner.dtype), runner.fresh_seed(0)

        def of(member: int, entry: int | None) -> np.ndarray:
            batch = Batch(member_axis.entry_of(arrays, entry), (), (), seed)
            found = runner.jacobian(task, batch, member if self.n_models else None)
            jacobian = stored.flatten(runner.parts.infos, found)
            return jacobian[0] if single else jacobian

        if self.n_models is None or (idx is not None and not np.ndim(idx)):
            return of(*entries[0])
        return np.stack([of(member, entry) for member, entry in entries])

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
        flat = checks.as_dtype(checks.numeric("weights", weights), runner.dtype)
        whole = (self.n_models, self.weights_size) if self.n_models else (self.weights_size,)
        several = self._several(idx)
        shape = whole if idx is None else (*np.shape(several or 0), self.weights_size)
        if flat.shape != shape:
            raise ValueError(f"weights: got the shape {flat.shape}, expected {shape}")
        checks.finite("weights", flat)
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
        saving.check_example(example, self._example)
        with self._unbuilt_on_error():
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
