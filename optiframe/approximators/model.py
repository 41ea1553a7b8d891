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
    """A regressor with `fit` and `predict` around your network.

    The network may be a torch module, a Keras 3 model, or a flax linen or NNX module. The
    approximator holds the network, its optimizer and the training loop.
    [Approximators and ensembles](../approximators.md) is the guide.

    Args:
        make_network: A function that returns a fresh network each time, on the device and in the
            dtype that you want. If the function has a parameter named `seed`, it is given a seed.
        optimizer: The optimizer's [spec](../spec.md), in any form that `Spec` takes. None is Adam.
        loss: The name of a loss, or a function. `"mse"`, `"mae"` and `"huber"` (with a threshold of
            1) take a target that is shaped like the output. `"cross_entropy"` takes logits on the
            last axis, with class labels or probabilities as the target. `"binary_cross_entropy"`
            takes logits, with probabilities as the target. A named loss pairs each output with one
            target, and adds up the mean losses. A function is called as `loss(outputs, *targets)`,
            and returns a value for each sample or element. It may return a scalar if `fit` gets
            neither `weights` nor `mask`. Keras's losses and torch's functional losses work as they
            are.
        batch_size: The number of rows in a batch. 0 trains on all rows in one batch.
        n_fit_targets: How many of the arrays that `fit` gets are targets.
        input_shape: The shape of one sample, such as `(17,)`, in which None is an axis of any
            length. An input that is a dict has a dict of shapes, and a Gymnasium space may stand
            for a shape or for such a dict. Several inputs have a list with an entry for each. If
            `input_shape` is None, the first `fit` or `load` tells the model its inputs. A linen
            module, an unbuilt Keras model and a lazy torch module are built at once from
            `input_shape`, for float inputs or for a space's dtypes. Otherwise they have no weights
            until `fit`, `predict` or `load`.
        reinitialize: Whether every `fit` starts from a fresh network and a fresh optimizer. By
            default, each `fit` goes on from the one before.
        seed: A whole number that decides the initial weights, the shuffles and the dropout. None
            draws the seed from `np.random`.
        quiet: True hides the progress bar of `fit`, and False shows it. None shows the bar only on
            a terminal, once a fit has taken a second.

    Attributes:
        history: The `History` of the last `fit`, or None before the first.

    Raises:
        TypeError: `make_network` is a network rather than a function, or it returns something that
            is no supported network.
        ValueError: An argument is invalid, the network has no parameters to train, or a Keras
            weight has a constraint.
        SpecError: The optimizer's spec is invalid.

    Examples:
        >>> import numpy as np, optiframe, torch
        >>> x = np.linspace(-1, 1, 20)[:, None]
        >>> sgd = {"name": "sgd", "lr": 0.5}
        >>> model = optiframe.Approximator(lambda: torch.nn.Linear(1, 1), optimizer=sgd, seed=0)
        >>> history = model.fit(x, 2 * x + 1, n_epochs=30)
        >>> model.predict(np.array([3.0])).round(2)
        array([7.], dtype=float32)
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
        """Train the network on arrays of inputs and targets.

        Under the spec's `accumulate`, the fit's last update takes the mean of the gradients that
        are left. Under `moving_average.overwrite_on_finalize`, the fit ends on the averaged
        weights, and with `restore_best` on the average after the best epoch.

        Args:
            *arrays: The inputs, followed by `n_fit_targets` targets. Each is an array or a tensor
                with one row for each sample. An input may also be a dict of arrays, or a list with
                a dict for each sample. Floats are cast to the network's dtype. In an ensemble, a
                target that starts with the axes (members, rows) gives each member its own.
            n_epochs: The largest number of passes over the data. None is 1 pass, or no limit if
                `epsilon` or `patience` turns on early stopping.
            weights: A number >= 0 for each row, by which the row counts in the mean loss. A batch
                whose weights are all 0 makes no update. In an ensemble, the shape may also be
                (members, rows).
            mask: For padded sequences, an array shaped (rows, steps) that is true at the real
                steps. In an ensemble, the shape may also be (members, rows, steps). Every output
                and target must then start with (rows, steps), and a loss function must return a
                value for each step. The loss is the mean over the real steps, each with its row's
                weight. At a masked step the target may be anything, even NaN, but the inputs must
                be finite.
            validation_split: The share of the rows that is held out, from 0 to below 1. The last
                rows are held out. Validation uses the training weights, not their average.
            epsilon: Turns on early stopping. An epoch counts as an improvement only if it lowers
                the loss by more than `epsilon`. The loss is the validation loss, or the training
                loss if no rows are held out. With `patience` alone, `epsilon` is 0.
            patience: Turns on early stopping. Training stops after this many epochs in a row
                without an improvement. With `epsilon` alone, `patience` is 1. Each member of an
                ensemble stops by itself.
            restore_best: Whether to end on the weights and batch statistics of the epoch with the
                lowest loss. The optimizer's moments are not restored.
            reinitialize: Whether to start from a fresh network and a fresh optimizer. None follows
                the constructor's `reinitialize`.
            idx: In an ensemble, the member to train, or a list of members. None trains all.
            per_member: In an ensemble, whether the targets start with an axis of members. None
                tells that from their shapes. Pass True if they do and there are exactly as many
                rows as members, because the shapes cannot tell then.
            own_inputs: True gives each member of an ensemble its own data. Every array, including
                `weights` and `mask`, then starts with (members, rows), and each member splits,
                shuffles and resamples its own rows. With a list as `idx`, the first axis has an
                entry for each listed member, or for each member of the ensemble. False says that
                the first axis holds rows. That needs saying only while the ensemble does not know
                its input shape and there are as many rows as members.
            network_kwargs: Keyword arguments for each call of the network. Their values must be
                hashable.
            quiet: True hides the progress bar, and False shows it. None follows the constructor's
                `quiet`.

        Returns:
            The losses by epoch. The model also keeps them as `history`.

        Raises:
            ValueError: An argument is invalid, or the data does not fit the network. For example,
                the arrays differ in length, a value is NaN or infinite, a dict has other keys, or a
                target is not shaped like its output. No weight has changed then.
            TypeError: There are too few arrays, or an array does not hold real numbers.
            IndexError: `idx` names a member that the ensemble does not have.
            SpecError: A schedule has `steps: auto`, and `n_epochs` has no limit or the fit would
                end inside the warm-up.
            NonFiniteError: A gradient was NaN or infinite under `on_nonfinite: raise`, or
                `max_skips` times in a row.

        Examples:
            >>> import numpy as np, optiframe, torch
            >>> x = np.linspace(-1, 1, 20)[:, None]
            >>> model = optiframe.Approximator(lambda: torch.nn.Linear(1, 1), batch_size=8)
            >>> history = model.fit(x, 2 * x, n_epochs=3, validation_split=0.2)
            >>> history.loss.shape, history.validation_loss.shape
            ((3,), (3,))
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
        """Run the network in evaluation mode, on one sample or on a batch.

        Calling the model, as in `model(x)`, does the same.

        Args:
            *inputs: The network's inputs. Each is an array, a tensor or a dict of them.
            averaged: Whether to use the optimizer's averaged weights and buffers.
            batched: True says that the inputs are a batch, and False that they are one sample. With
                None, they are one sample if they have one axis fewer than a batch has, as known
                from `input_shape` or the first fit. While neither is known, a vector of floats is
                one sample.
            network_kwargs: Keyword arguments for the network. Their values must be hashable.

        Returns:
            The network's outputs, which for one sample have no axis of rows. NumPy inputs give
            NumPy outputs. If any input is a tensor of the network's framework, the outputs are
            tensors too, and they are differentiable.

        Raises:
            ValueError: The inputs differ in length, or their keys or shapes do not fit the model.
            TypeError: An input does not hold real numbers.
            SpecError: `averaged` is true, but the optimizer keeps no average.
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
        """Compute the Jacobian of the outputs with respect to the weights.

        The network runs in evaluation mode. The weights are in the order of `get_weights`.

        Args:
            *inputs: The network's inputs, as in `predict`.
            batched: Whether the inputs are a batch or one sample, as in `predict`.
            idx: In an ensemble, one member or a list of members. None is all members.
            own_inputs: In an ensemble, whether each member has its own inputs, as in
                `Ensemble.predict`.
            network_kwargs: Keyword arguments for the network. Their values must be hashable.

        Returns:
            An array shaped (outputs, weights) for one sample, and (rows, outputs, weights) for a
            batch. An ensemble puts an axis of members first, unless `idx` is a single member.

        Raises:
            ValueError: The inputs differ in length, or their keys or shapes do not fit the model.
            IndexError: `idx` names a member that the ensemble does not have.

        Examples:
            >>> import numpy as np, optiframe, torch
            >>> model = optiframe.Approximator(lambda: torch.nn.Linear(2, 1))
            >>> model.diff(np.array([3.0, 4.0]))  # For the two weights, and then for the bias.
            array([[3., 4., 1.]], dtype=float32)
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
        """The network that is trained, as `make_network` returned it.

        A linen module holds no weights, so read those with `parameters`. An `Ensemble` has no
        `network`. Use its `parameters` or `member` instead.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
        """
        return self.runner.parts.network

    @property
    def optimizer(self) -> Optimizer:
        """The `optiframe.Optimizer` that trains the network, for example to read its `metrics`.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
        """
        return self.runner.optimizer

    @property
    def hyperparams(self) -> Hyperparams:
        """The optimizer's real-valued settings, as a mapping that you can read and write.

        This is `optimizer.hyperparams`, which [Settings](../settings.md) describes. In an ensemble,
        a setting takes one value, or one value for each member.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
        """
        return self.optimizer.hyperparams

    @property
    def loss_fit(self) -> Any:
        """The training loss of the last epoch that was trained, or NaN before the first fit.

        An ensemble gives an array with the loss of each member.
        """
        return self._loss_fit.copy() if self.n_models else float(self._loss_fit[0])

    def set_learning_rate(self, rate: Any) -> None:
        """Change the learning rate for the updates that follow.

        Args:
            rate: The new rate. If the spec has a schedule, `rate` is the schedule's new peak, and
                the schedule keeps its shape. An ensemble also takes a rate for each member.

        Raises:
            ValueError: The rate is negative, NaN or infinite.
        """
        if np.ndim(rate) and self.n_models:
            self.hyperparams["lr"] = rate
            return
        self._rate = progress.checked_rate(rate)
        if self._built is not None:
            self._built.optimizer.lr = rate

    def parameters(self) -> list[Any]:
        """Return the network's parameters as the framework's own tensors, variables or arrays.

        Returns:
            The parameters, in the order of `get_weights`. In an ensemble, each parameter starts
            with an axis of members.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
        """
        return self.runner.exposed()

    @property
    def weights_size(self) -> int:
        """The number of weights in one network, including the frozen ones.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
        """
        return sum(math.prod(info.shape) for info in self.runner.parts.infos)

    def get_weights(self, *, averaged: bool = False, idx: Members = None) -> np.ndarray:
        """Return a copy of all weights as one flat vector, laid out alike on every framework.

        The vector lists the parameters in the order of their declaration, or in linen in the order
        of their first use. Each kernel is laid out as `(outputs, inputs, *window)`. The vector
        includes frozen parameters, but no buffers such as batch statistics.

        Args:
            averaged: Whether to return the optimizer's averaged weights.
            idx: In an ensemble, one member or a list of members. None is all members.

        Returns:
            A NumPy vector of length `weights_size`. An ensemble gives a row for each member, unless
            `idx` is a single member.

        Raises:
            RuntimeError: The network has no weights yet, because it has not seen an input.
            SpecError: `averaged` is true, but the optimizer keeps no average.
            IndexError: `idx` names a member that the ensemble does not have.
        """
        runner, rows = self.runner, self._several(idx) or self._member(idx)
        params = runner.params
        if averaged:  # `average_view` would be rounded to the parameters' dtype.
            params = runner.with_trained(params, list(self.optimizer.average.values()))
        flat = stored.flatten(runner.parts.infos, [runner.read(x) for x in params])
        return flat if rows is None else flat[rows]

    def set_weights(self, weights: Any, *, idx: Members = None) -> None:
        """Replace all weights with those in a flat vector.

        Lookahead's slow weights and the moving average restart from the new weights. The
        optimizer's moments and the network's buffers stay as they are.

        Args:
            weights: The weights, in the shape and order that `get_weights` gives for this `idx`.
            idx: In an ensemble, the member to set, or a list of members. None is all members.

        Raises:
            ValueError: `weights` has another shape, or holds a value that is NaN or infinite.
            RuntimeError: The network has no weights yet, because it has not seen an input.
            IndexError: `idx` names a member that the ensemble does not have.

        Examples:
            >>> import numpy as np, optiframe, torch
            >>> model = optiframe.Approximator(lambda: torch.nn.Linear(2, 1))
            >>> model.set_weights([1.0, 2.0, 0.5])  # The two weights, and then the bias.
            >>> model.predict(np.array([1.0, 1.0]))
            array([3.5], dtype=float32)
        """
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
        """Take the weights and buffers of a fresh network, and reset the optimizer's state.

        Settings that you wrote with `hyperparams` or `set_learning_rate` stay.

        Args:
            idx: In an ensemble, the member to reset, or a list of members. None is all members.

        Raises:
            ValueError: `make_network` returns the same network again, or one with other shapes.
            RuntimeError: The network has no weights yet, because it has not seen an input.
            IndexError: `idx` names a member that the ensemble does not have.
        """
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
        """Write the weights, buffers, optimizer state and random state to one safetensors file.

        The file does not hold the network's code, so `load` needs a model that was made alike.

        Args:
            path: The file to write.

        Raises:
            RuntimeError: The network has no weights yet, or the call is inside the optimizer's
                `averaged()`.
        """
        file.write(path, _KIND, self._export(), {})

    def load(
        self,
        path: file.PathLike,
        *,
        names: Names | None = None,
        flatten: Flatten | None = None,
    ) -> None:
        """Continue from a file that `save` wrote.

        Make this model with the same arguments as the saved one. The network may be an equal one on
        another framework, as long as its buffers correspond to the saved buffers.

        Args:
            path: The file to read.
            names: A dict from the saved name of a parameter or layer to its name here, for those
                that optiframe cannot pair by itself. `"in_order"` accepts a pairing by position.
                [Checkpoints](../checkpoints.md#how-parameters-are-matched) has the rules.
            flatten: For a layer that follows a flattened feature map, the map's saved shape and the
                order of its axes here, as in `Optimizer.load_state_dict`.

        Raises:
            CheckpointError: The file is damaged, or it holds a model with other parameters, buffers
                or input keys, or with another number of members. Nothing has changed then.
            FileNotFoundError: There is no such file.

        Examples:
            >>> import optiframe, torch
            >>> model = optiframe.Approximator(lambda: torch.nn.Linear(1, 1))
            >>> model.set_weights([2.0, 1.0])
            >>> model.save("model.safetensors")
            >>> loaded = optiframe.Approximator(lambda: torch.nn.Linear(1, 1))
            >>> loaded.load("model.safetensors")
            >>> loaded.get_weights()
            array([2., 1.], dtype=float32)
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
