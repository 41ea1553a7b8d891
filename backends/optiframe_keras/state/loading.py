"""Loading the values that Keras saves of an optimizer, which have positions and no names.

They come in the order in which `KerasStorage` makes its variables: those of format 1, the counts
and the table of settings that format 2 added, and then those that a run can do without. The last
are told apart by their dtypes and shapes.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import interrupts
from optiframe.base.ops import to_numpy
from optiframe.errors import CheckpointError, OptiframeWarning
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, SAMPLE_LENGTH, SEEN, Plan
from optiframe.state import life, resuming, table
from optiframe.state.written import Settings
from optiframe.upgrade import migrations
from optiframe_keras.state.storage import MARK_DTYPE, KerasStorage
from optiframe_keras.state.variables import dtype_name, read

_DOES_NOT_FIT = (
    "the saved optimizer's variables do not fit this one's. That happens with another rule, other "
    "stages, or if layers were frozen since it was built. To take only the weights, load them "
    "before compile(), or with compile=False."
)


class Resumed(NamedTuple):
    """The settings that a loaded run goes on with."""

    rate: float
    settings: Settings
    """The written ones, apart from a rate that all members share."""
    changes: dict[str, str]
    """In the spec, as `resuming.announce` takes them."""
    is_rate_in_doubt: bool


def resumed(storage: KerasStorage, rate: np.ndarray, saved_table: np.ndarray | None) -> Resumed:
    """It changes nothing, and raises if the saved slots would mean something else."""
    plan, is_polled = storage.plan, storage.rate_source is not None
    settings = {} if saved_table is None else table.from_table(plan, saved_table)
    if saved_table is None or not _tells_its_spec(saved_table):
        expected = np.array([plan.nominal_lr, storage.to_numpy(read(storage.rate))], np.float32)
        return Resumed(float(rate), settings, {}, not (is_polled or np.float32(rate) in expected))
    changes = table.spec_changes(plan, saved_table)
    sentences = dict(changes.sentences)
    if is_polled:  # The spec's rate is only what the callable first returned.
        sentences.pop("lr", None)
    if not storage.params and not changes.settings:
        sentences = {}  # `build` may still write exclusions into the spec, and compares then.
    new_rate = plan.nominal_lr if "lr" in changes.settings else float(rate)
    return Resumed(new_rate, settings, sentences, False)


def _tells_its_spec(saved_table: np.ndarray) -> bool:
    """Only from format 4 on are there columns for the settings that were not written."""
    tags = saved_table[..., table.TAG, :]
    return bool((np.abs(tags[..., 0]) == table.tag("lr")).all() and (tags < 0).any())


def announce(storage: KerasStorage, run: Resumed) -> None:
    resuming.announce(run.changes)
    if run.is_rate_in_doubt:
        nominal = storage.plan.nominal_lr
        warnings.warn(
            f"the run goes on at its saved rate of {run.rate:g}, and the spec says {nominal:g}. "
            "This state does not tell whether a callback wrote that rate or its spec was another. "
            f"For the spec's, set optimizer.learning_rate = {nominal:g}.",
            OptiframeWarning,
            stacklevel=2,
        )


def take_settings(storage: KerasStorage, run: Resumed) -> None:
    assign(storage.rate, np.array(run.rate))
    storage.early_settings = run.settings
    if storage.table is not None:
        assign(storage.table, storage.early_table())
    storage.was_spec_compared = bool(storage.params or run.changes)
    storage.watch.countdown = 0  # The loaded run may be close to `max_skips`.


def load_store(storage: KerasStorage, store: Any, variables: Callable[[], list[Any]]) -> None:
    """For `load_own_variables`. A file that has only the model's weights leaves the state."""
    saved = [np.array(store[str(position)]) for position in range(len(store.keys()))]
    if saved:
        load(storage, saved, variables)


def load(
    storage: KerasStorage,
    saved: Sequence[Any],
    variables: Callable[[], list[Any]],
    is_old: bool | None = None,
) -> None:
    """All of the values or none. Those of variables that do not exist yet wait for `build`.

    `variables` lists the optimizer's, after those of a wrapper. A change of roles replaces some.
    `is_old` is for a file that says by other means than the mark which roles it rests on.
    """
    values = [to_numpy(x) for x in saved]
    if is_old is None:
        is_old = not any(x.dtype == MARK_DTYPE for x in values)
    with storage.lock:
        life.wait_for_training_weights(storage, "loading")
        early = variables()
        if storage.params:
            del early[-_made_by_build(storage) :]
        if _shapes(values[: len(early)]) != _shapes(early):
            raise CheckpointError(_DOES_NOT_FIT)
        rest = values[len(early) :]
        saved_table = _table_among(rest, storage.lead)
        found = {id(variable): x for variable, x in zip(early, values, strict=False)}
        if rest:  # An optimizer that was never built adds only its table, or before format 4 none.
            is_unstarted = rest[0] is saved_table and _tells_its_spec(rest[0])
        else:
            is_unstarted = not found[id(storage.counts.counters["step"])].any()
        if is_unstarted:
            is_old = storage.plan.is_earlier
        elif storage.params:
            _check_fit(storage, rest, variables()[len(early) :], is_old)
        run = resumed(storage, found[id(storage.rate)], saved_table)
        if not _repeats_wrappers_load(storage, len(values)):
            announce(storage, run)

        def write() -> None:
            storage.take_roles(is_old)
            pairs = list(zip(early, values, strict=False))
            storage.waiting, storage.named_values = [], {}
            if not storage.params:
                storage.waiting = [] if is_unstarted else [np.array(x) for x in rest]
            elif is_unstarted:
                life.restore(storage, life.Snapshot.first(storage))
            else:
                pairs += _paired(storage, rest, variables()[len(early) :])
            for variable, value in pairs:
                assign(variable, value)
            take_settings(storage, run)

        interrupts.completed(write)


def _repeats_wrappers_load(storage: KerasStorage, count: int) -> bool:
    """Keras 3 loads a `LossScaleOptimizer` with all our variables, and then loads ours again."""
    expected, storage.values_to_come_again = storage.values_to_come_again, None
    return count == expected


def load_waiting(storage: KerasStorage, variables: Sequence[Any]) -> None:
    """After `bind`. Values that do not fit go on waiting, so that no step runs without them."""
    pairs = _paired(storage, storage.waiting, variables[-_made_by_build(storage) :])
    saved_table = _table_among(storage.waiting, storage.lead)
    if saved_table is not None and not storage.was_spec_compared:
        resuming.announce(resumed(storage, np.zeros(()), saved_table).changes)

    def write() -> None:
        for variable, value in pairs:
            assign(variable, value)
        storage.waiting = []

    interrupts.completed(write)


def values_without_variables(storage: KerasStorage) -> list[np.ndarray]:
    """What an optimizer that is not built saves after its variables: at least its table."""
    if storage.params:
        return []
    if not storage.waiting:
        return [storage.early_table()]
    old = _table_among(storage.waiting, storage.lead)
    is_renewed = old is not None and _tells_its_spec(old)
    return [storage.early_table() if is_renewed and x is old else x for x in storage.waiting]


def _check_fit(
    storage: KerasStorage, saved: Sequence[np.ndarray], variables: Sequence[Any], is_old: bool
) -> None:
    """Other roles give the slots other shapes, and their variables are not made yet."""
    plan = storage.plan
    if migrations.needs_earlier_roles(plan, is_old) == plan.is_earlier:
        _paired(storage, saved, variables)
        return
    expected = _shapes(variables[: storage.host_count])
    expected += _first_shapes(plan.redescribed(is_old), storage.lead)
    if _shapes(saved[: len(expected)]) != expected:
        raise CheckpointError(_DOES_NOT_FIT)


def _made_by_build(storage: KerasStorage) -> int:
    return storage.host_count + len(_first_shapes(storage.plan, storage.lead)) + len(storage.added)


def _first_shapes(plan: Plan, lead: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Of the variables that `bind` makes before those `added`."""
    shapes = [lead] * len({(name, x.key) for x in plan.cohorts for name in x.carried})
    for index, info in enumerate(plan.infos):
        for slot in map(plan.slots(index).__getitem__, plan.required_slots(index)):
            shapes.append(lead + (info.shape if slot.shape is None else slot.shape))
        if SEEN in plan.first_tallies(index):
            shapes.append(lead)
    return shapes


def _paired(
    storage: KerasStorage, saved: Sequence[np.ndarray], variables: Sequence[Any]
) -> list[tuple[Any, np.ndarray]]:
    """The variables that `build` made, apart from the table, with their values from any format."""
    first = variables[: -len(storage.added)]
    if _shapes(saved[: len(first)]) != _shapes(first):
        raise CheckpointError(_DOES_NOT_FIT)
    added = _paired_with_added(storage, saved[len(first) :])
    return [*zip(first, saved, strict=False), *added]


def _paired_with_added(
    storage: KerasStorage, saved: Sequence[np.ndarray]
) -> list[tuple[Any, np.ndarray]]:
    counts = storage.added[: [id(x) for x in storage.added].index(id(storage.table))]
    if not saved:  # Format 1. With this `as_of`, each parameter takes the run's count.
        as_of = storage.counts.counters["as_of"]
        pairs = [(x, np.full(x.shape, -1 if x is as_of else 0)) for x in counts]
    elif _shapes(saved[: len(counts)]) == _shapes(counts) and len(saved) > len(counts):
        pairs = list(zip(counts, saved, strict=False))
    else:
        raise CheckpointError(_DOES_NOT_FIT)
    if saved and not _is_table(saved[len(counts)], storage.lead):
        raise CheckpointError(_DOES_NOT_FIT)
    optional: dict[str, list[np.ndarray]] = {name: [] for name in storage.optional}
    for value in saved[len(counts) + 1 :]:
        optional[_optional_name(value, storage.lead)].append(value)
    # A state that was saved inside `averaged()` has a negative count.
    optional[IN_A_ROW] = [np.maximum(x, 0) for x in optional[IN_A_ROW]]
    for name, variables in storage.optional.items():
        if _shapes(optional[name]) == _shapes(variables):
            pairs += zip(variables, optional[name], strict=True)
        else:  # Other weights have them here, and the file does not say whose they were.
            pairs += [(x, np.zeros(x.shape, dtype_name(x))) for x in variables]
    return pairs


def _optional_name(value: np.ndarray, lead: tuple[int, ...]) -> str:
    if value.dtype == MARK_DTYPE:
        return migrations.TODAYS_ROLES
    if value.dtype == np.int16:
        return REMAINDER
    if value.shape == lead:
        return IN_A_ROW
    if value.shape == (*lead, SAMPLE_LENGTH):
        return SAMPLE
    raise CheckpointError(_DOES_NOT_FIT)


def _is_table(value: np.ndarray, lead: tuple[int, ...]) -> bool:
    return value.shape[:-1] == (*lead, 4) and value.shape[-1] % 32 == 0 and value.dtype.kind == "f"


def _table_among(saved: Sequence[np.ndarray], lead: tuple[int, ...]) -> np.ndarray | None:
    """In format 1 a slot may pass for it, but names no setting."""
    return next((x for x in reversed(saved) if x.size and _is_table(x, lead)), None)


def _shapes(arrays: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays]


def assign(variable: Any, value: np.ndarray) -> None:
    """Under a strategy, a `tf.Variable` may be loaded from inside one replica."""
    value, tf = np.asarray(value, dtype_name(variable)), sys.modules.get("tensorflow")
    if tf and isinstance(variable, tf.Variable):
        for replica in tf.distribute.get_strategy().experimental_local_results(variable):
            replica.assign(value)
    else:
        variable.assign(value)
