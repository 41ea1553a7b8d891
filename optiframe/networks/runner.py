"""A network as a function of its variables, and what runs and trains such functions."""

import abc
import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optiframe.base.ops import Array, to_numpy
from optiframe.errors import OptiframeWarning
from optiframe.networks.captured import Captured
from optiframe.optimizer import Optimizer
from optiframe.params import Described, ParamInfo
from optiframe.spec import Spec
from optiframe.state import buffers as followed
from optiframe.state import life, progress

Variable = Any
"""Whatever holds an array that changes: a torch parameter, a `tf.Variable`, a cell."""
Keywords = tuple[tuple[str, Any], ...]
"""Keyword arguments for the network, in a form that can key a compiled function."""


class Math(NamedTuple):
    """What losses and predictions need beyond Python's operators."""

    where: Callable[[Array, Array, Array], Array]
    cast_like: Callable[[Array, Array], Array]
    softplus: Callable[[Array], Array]
    log_softmax: Callable[[Array], Array]
    one_hot: Callable[[Array, Array], Array]
    """Turns labels into one-hot vectors with the shape and dtype of the given logits."""
    reduce: Callable[[str, Array, tuple[int, ...]], Array]
    """The mean, sum, min, max or std over some axes."""
    stack: Callable[[Sequence[Array]], Array]


class Batch(NamedTuple):
    """One call's data. When all members of an ensemble run, each array starts with their axis."""

    inputs: tuple[Array, ...]
    targets: tuple[Array, ...]
    weights: tuple[Array, ...]
    """Empty, or one array that sums to 1, with a number for each row or for each step of a row."""
    seed: Array


class Step(NamedTuple):
    batch: Batch
    active: np.ndarray | None
    """For an ensemble, which members learn from the batch."""


class Called(NamedTuple):
    outputs: Any
    buffers: list[Array]
    penalty: Array = None
    """What the network itself adds to the loss, such as a Keras regularizer."""


@dataclasses.dataclass
class Parts:
    """One network as its variables and a function of their values."""

    runner: type["Runner"]
    network: Any
    infos: list[ParamInfo]
    params: list[Variable]
    """The parameters in the order of their declaration, frozen ones included."""
    trainable: list[bool]
    buffers: dict[str, Variable]
    call: Callable[[Sequence[Array], Sequence[Array], Batch, bool, Keywords], Called]
    """Takes parameters, buffers, a batch, whether to train, and options."""
    constraints: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    """By a parameter's name, the function that applies its constraint after each update."""
    layers: Sequence[Any] = ()
    """The layers whose Python attributes a compiled `call` holds as constants."""
    settings: Sequence[Callable[[], Any]] = ()
    """Functions that read the other constants of `call`, which no public attribute holds."""
    after_load: Callable[[], None] = lambda: None
    """Refreshes whatever layers have derived from their buffers."""
    buffer_names: Sequence[str | None] = ()
    """For each buffer, the name of its average, or None if it has none. By default, its own."""


Task = Callable[[Sequence[Array], Sequence[Array], Batch], Any]
"""A function of one member's parameters, buffers and batch. It may key a compiled function."""


class Runner(abc.ABC):
    """Runs tasks on one network, or on the stacked variables of an ensemble.

    `idx` picks one member; the batch and the result then have no member axis.
    """

    math: Math
    export_suffix: str
    """The ending of the file that `export` writes, or "" if it writes a folder."""
    fixed_shapes = False
    """Whether inputs come in so few shapes that compiling for each one pays."""
    compiles = False
    averages_buffers = False
    """Whether `train` moves the averages of the buffers, and `run` uses them."""
    _captured: Captured | None = None

    def __init__(self, parts: Sequence[Parts], members: int | None, spec: Spec) -> None:
        first = self.parts = parts[0]
        self.members, self.vectorised = members, True
        self.params, self.buffers = first.params, list(first.buffers.values())
        if members is not None:
            self.params = [self.stack(x) for x in zip(*(p.params for p in parts), strict=True)]
            every = (p.buffers.values() for p in parts)
            self.buffers = [self.stack(x) for x in zip(*every, strict=True)]
        self.trained = [i for i, trainable in enumerate(first.trainable) if trainable]
        if not self.trained:
            raise ValueError("the network has no parameters to train")
        infos = [first.infos[i] for i in self.trained]
        tree = self.optimized({first.infos[i].name: self.params[i] for i in self.trained})
        names = enumerate(first.buffer_names or first.buffers)
        self._averaged_buffers = {name: position for position, name in names if name}
        source = self.buffer_source() if self.averages_buffers else None
        self.optimizer = Optimizer(spec, Described(tree, infos, members, source))
        if source is not None and spec.moving_average and spec.moving_average.buffers is not False:
            self._follow_buffers(source)
        self.dtype = self.read(self.params[self.trained[0]]).dtype
        self._noise = itertools.count()

    def buffer_source(self) -> Any:
        """The buffers to average, as `Described` takes them."""
        return {name: self.buffers[at] for name, at in self._averaged_buffers.items()}

    def _follow_buffers(self, source: Any) -> None:
        self.optimizer.driver.follow_buffers(source)
        storage = self.optimizer.driver.storage
        if storage.buffers and followed.read(storage):
            storage.buffers.is_in_loop = True
        else:
            storage.buffers = None

    def start_averages(self) -> dict[str, Array]:
        """Call this before a forward pass that trains. It returns the averages of the buffers."""
        storage = self.optimizer.driver.storage
        return followed.start(storage)[0] if storage.buffers else {}

    def with_buffers(self, buffers: Sequence[Array], named: Mapping[str, Array]) -> list[Array]:
        """`buffers` with some replaced, by the names of their averages."""
        merged = list(buffers)
        for name, value in named.items():
            merged[self._averaged_buffers[name]] = value
        return merged

    def named_buffers(self, buffers: Sequence[Array], names: Iterable[str]) -> dict[str, Array]:
        return {name: buffers[self._averaged_buffers[name]] for name in names}

    def buffer_averages(self) -> dict[str, Array]:
        return followed.views(self.optimizer.driver.storage)

    @staticmethod
    @abc.abstractmethod
    def stack(variables: Sequence[Variable]) -> Variable: ...

    @staticmethod
    def read(variable: Variable) -> np.ndarray:
        """A copy of a variable or a native array; bfloat16 comes as float32."""
        return np.array(to_numpy(variable))

    @staticmethod
    @abc.abstractmethod
    def write(variable: Variable, value: np.ndarray) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def is_native(x: Any) -> bool: ...

    @abc.abstractmethod
    def vectorise(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        """Run all members in one vectorised call."""

    @abc.abstractmethod
    def loop(self, task: Task, params: Any, buffers: Any, batch: Batch) -> Any:
        """Run the members one after another, and stack the results."""

    @abc.abstractmethod
    def run(
        self,
        task: Task,
        batch: Batch,
        idx: int | None,
        *,
        averaged: bool = False,
        differentiable: bool = False,
        own_rows: bool = False,
    ) -> Any:
        """The result of `task`.

        All members get the same rows, so only the seed has their axis. With `own_rows`, every
        array of the batch has it.
        """

    @abc.abstractmethod
    def probe(self, task: Task, batch: Batch) -> None:
        """Run or trace `task` on one member, for the sake of its checks. Change nothing."""

    @abc.abstractmethod
    def train(self, task: Task, steps: Iterable[Step], idx: int | None) -> np.ndarray:
        """Descend on `task`, which returns a loss and new buffers, once for each of `steps`.

        Return the losses as (steps, members that ran). There is at least one step.
        """

    @abc.abstractmethod
    def jacobian(self, task: Task, batch: Batch, idx: int | None) -> list[np.ndarray]:
        """For each parameter of one member, the derivatives of the outputs that `task` returns.

        Shaped (samples, outputs, *parameter), with several outputs flattened and joined.
        """

    @abc.abstractmethod
    def export(
        self, function: Callable[..., Array], constants: Any, example: Any, path: Path
    ) -> None:
        """Write `function(params, buffers, constants, *arguments)` in the framework's own format.

        `constants` and `example`, of the arguments, are trees of NumPy arrays. The arguments'
        first axis may have any length.
        """

    def forget_compiled(self) -> None:  # noqa: B027  torch compiles nothing.
        """Trace each task again when it next runs."""

    def follow_python_values(self, functions: Sequence[Any], after_run: bool = False) -> None:
        """Compile anew if a Python value has changed that the network or these functions hold.

        `after_run` only takes note, since tracing itself may change such values.
        """
        if not self.compiles or (self._captured and not self._captured.has_changed()):
            return
        if self._captured and not after_run:
            self.forget_compiled()
        parts = self.parts
        self._captured = Captured([parts.network, *parts.layers, *functions], parts.settings)

    def solve(self, task: Task, steps: Iterable[Step]) -> np.ndarray:
        """`train` for a spec that needs the loss. The buffers move once for each batch."""
        losses, storage = [], self.optimizer.driver.storage
        for batch, _ in steps:
            with followed.following(storage), followed.left_out(storage):
                moved = self.run(task, batch, None)[1] if self.buffers else []
                moved = [*map(self.read, moved)]
                loss_fn = functools.partial(self._loss_of_rows, task, batch.seed)
                losses.append(self.read(self.optimizer.minimize(loss_fn, *batch[:3])))
                for buffer, value in zip(self.buffers, moved, strict=True):
                    self.write(buffer, value)
        return np.reshape(losses, (-1, 1))

    def _loss_of_rows(
        self, task: Task, seed: Any, tree: Any, inputs: Any, targets: Any, weights: Any
    ) -> Array:
        shares = tuple(x / (x.sum() or 1) for x in weights)  # A subsample's weights must sum to 1.
        return self.run_on(tree, task, Batch(inputs, targets, shares, seed))[0]

    def run_on(self, tree: Any, task: Task, batch: Batch) -> Any:
        """Run `task` differentiably on `tree`, the parameters that `minimize` hands to a loss."""
        return self.run(task, batch, None, differentiable=True)

    def optimized(self, variables: dict[str, Variable]) -> Any:
        """The trained variables in the form that the optimizer takes."""
        return variables

    def exposed(self) -> list[Any]:
        """The parameters as a user of the framework would hold them."""
        return list(self.params)

    def fitting(self) -> contextlib.AbstractContextManager[None]:
        """The context in which `train` must be called."""
        return contextlib.nullcontext()

    def rest(self) -> None:  # noqa: B027  Most frameworks have nothing to put back.
        """Leave the network in evaluation mode, and without gradients."""

    @property
    def frozen(self) -> list[int]:
        """The indices of the parameters that the user froze after the runner was made."""
        return []

    def freeze(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Freeze these parameters and no others, if the framework allows that."""

    def require_training_weights(self, action: str) -> None:
        life.require_training_weights(self.optimizer.driver.storage, action)

    def count_steps(self, count: int) -> None:
        """Count compiled steps, which cannot warn by themselves that the run does not train."""
        storage = self.optimizer.driver.storage
        storage.watch.countdown -= count - 1
        life.watch(storage)

    def unpack(self, results: Sequence[Array]) -> np.ndarray:
        """The losses in the results of compiled steps, one row for each step.

        A compiled step cannot warn, so it ends its row with the count of skipped updates if it
        skipped one, and otherwise with 0.
        """
        table = np.vstack([np.asarray(result) for result in results])
        for count in table[table[:, -1] > 0, -1]:
            progress.report_skip(self.optimizer.driver.plan, int(count))
        return table[:, :-1]

    def fresh_seed(self, idx: int | None) -> np.ndarray:
        """A new seed for each member that runs, since a network may draw noise outside training."""
        count = self.members or 1
        seeds = ((next(self._noise) * count + np.arange(count)) % 2**31).astype(np.int32)
        return seeds if self.members and idx is None else seeds[idx or 0]

    def with_trained(self, params: Sequence[Array], trained: Sequence[Array]) -> list[Array]:
        """`params` with the trainable ones replaced."""
        merged = list(params)
        for index, value in zip(self.trained, trained, strict=True):
            merged[index] = value
        return merged

    def averages(self) -> list[Array]:
        """The averaged values of the trainable parameters."""
        return list(self.optimizer.average_view.values())

    def on_shared_rows(self, task: Task, params: Any, buffers: Any, batch: Batch, idx: Any) -> Any:
        """`over_members` for a batch in which only the seed has an axis of members."""

        def member(params: Any, buffers: Any, seeded: Batch) -> Any:
            return task(params, buffers, batch._replace(seed=seeded.seed))

        return self.over_members(member, params, buffers, Batch((), (), (), batch.seed), idx)

    def over_members(self, task: Task, params: Any, buffers: Any, batch: Batch, idx: Any) -> Any:
        """Run `task` on member `idx` or on all members, in a loop if they cannot be vectorised."""
        if self.members is None:
            return task(params, buffers, batch)
        if idx is not None:
            return task([p[idx] for p in params], [b[idx] for b in buffers], batch)
        if not self.vectorised:
            return self.loop(task, params, buffers, batch)
        try:
            return self.vectorise(task, params, buffers, batch)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
        result = self.loop(task, params, buffers, batch)  # If this fails too, it tells why.
        self.vectorised = False
        warnings.warn(
            f"the network cannot be vectorised, so the members run in a loop ({reason})",
            OptiframeWarning,
            stacklevel=2,
        )
        return result


def cross_entropy(math: Math, logits: Array, target: Array) -> Array:
    rank = len(logits.shape)
    if len(target.shape) < rank:
        target = math.one_hot(target, logits)
    # A masked class has the logit -inf, and 0 * inf is NaN.
    terms = target * math.where(target > 0, math.log_softmax(logits), target)
    return -math.reduce("sum", terms, (rank - 1,))


def leaves(outputs: Any) -> list[Array]:
    """The arrays that a network returned. Dicts count in the order of their sorted keys."""
    if isinstance(outputs, Mapping):
        outputs = [outputs[key] for key in sorted(outputs)]
    if isinstance(outputs, (list, tuple)):
        return [leaf for item in outputs for leaf in leaves(item)]
    return [outputs]
