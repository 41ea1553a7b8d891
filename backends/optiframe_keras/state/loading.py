"""Loading the values that Keras saves of an optimizer, which have positions and no names.

They come in the order in which `KerasStorage` makes its variables. The early ones end with the
format. Those that `build` adds are the slots, the counts, the table of settings, and then the
optional ones, which are told apart by their dtypes and shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.base import interrupts, versions
from optiframe.base.ops import to_numpy
from optiframe.base.versions import STATE_FORMAT
from optiframe.errors import CheckpointError
from optiframe.params import ParamInfo
from optiframe.plan.plan import IN_A_ROW, REMAINDER, SAMPLE, SAMPLE_LENGTH, SEEN, Plan
from optiframe.state import compact, hosting, life, resuming, table
from optiframe.state.written import Settings
from optiframe.upgrade import roles
from optiframe_keras import upgrade
from optiframe_keras.state.storage import FORMAT_DTYPE, PINNED, PINNED_DTYPE, KerasStorage
from optiframe_keras.state.variables import assign, dtype_name, read

Values = list[np.ndarray]
Pairs = list[tuple[Any, np.ndarray]]
"""Variables, each with the value that it is to take."""

_DOES_NOT_FIT = (
    "the saved optimizer's variables do not fit this one's. That happens with another rule, other "
    "stages, or if layers were frozen since it was built. To take only the weights, load them "
    "before compile(), or with compile=False."
)


class Resumed(NamedTuple):
    """The settings that a loaded run goes on with."""

    rate: float
    settings: Settings
    """The written settings, except for a rate that all members share."""
    changes: dict[str, str]
    """How the spec differs from the saved one, as `resuming.announce` takes it."""
    is_rate_in_doubt: bool


def resumed(storage: KerasStorage, rate: np.ndarray, saved_table: np.ndarray | None) -> Resumed:
    """Work out the settings without writing any. Raise if the saved slots would change meaning."""
    plan, is_polled = storage.plan, storage.rate_source is not None
    settings = {} if saved_table is None else table.from_table(plan, saved_table)
    if saved_table is None or not upgrade.tells_its_spec(saved_table):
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


def announce(storage: KerasStorage, run: Resumed) -> None:
    resuming.announce(run.changes)
    if run.is_rate_in_doubt:
        upgrade.warn_of_rate(run.rate, storage.plan.nominal_lr)


def take_settings(storage: KerasStorage, run: Resumed) -> None:
    assign(storage.rate, np.array(run.rate))
    storage.early_settings = run.settings
    if storage.table is not None:
        assign(storage.table, storage.early_table())
    storage.was_spec_compared = bool(storage.params or run.changes)
    storage.watch.countdown = 0  # The loaded run may be close to `max_skips`.


def take_format(storage: KerasStorage, version: int, needs_pins: bool) -> None:
    """Adopt a state's format and roles before its values. If unbuilt, `build` finishes this."""
    if storage.params:
        roles.take(storage, needs_pins)
        version, needs_pins = STATE_FORMAT, False
    storage.waiting_format, storage.waits_for_pins = version, needs_pins
    assign(storage.format, np.array(version))


def values_in(store: Any) -> Values:
    return [np.array(store[str(position)]) for position in range(len(store.keys()))]


def load(
    storage: KerasStorage,
    saved: Sequence[Any],
    variables: Callable[[], list[Any]],
    is_marked: bool | None = None,
) -> None:
    """Load all of the values or none. Those of variables that do not exist yet wait for `build`.

    `variables` lists a wrapper's variables and then the optimizer's. It is a function because a
    change of roles replaces some. `is_marked` is for `upgrade.with_format`.
    """
    with storage.lock:
        life.wait_for_training_weights(storage, "loading")
        early = variables()
        del early[[id(x) for x in early].index(id(storage.format)) :]
        values = upgrade.with_format(list(map(_as_saved, saved)), len(early), is_marked)
        found, (version, *rest) = values[: len(early)], values[len(early) :] or [np.zeros(())]
        if _shapes(found) != _shapes(early) or version.dtype != FORMAT_DTYPE:
            raise CheckpointError(_DOES_NOT_FIT)
        number = versions.readable(version, STATE_FORMAT, "the saved optimizer")
        by_id = dict(zip(map(id, early), found, strict=True))
        step, saved_table = (
            by_id[id(storage.counts.counters["step"])],
            _table_in(rest, storage.lead),
        )
        needs_pins = roles.need_pins(
            number, any(x.dtype == PINNED_DTYPE and not x.ndim for x in rest)
        )
        # An optimizer that was never built adds its table at most.
        is_unstarted = not (rest or step.any())
        if rest and rest[0] is saved_table and upgrade.tells_its_spec(saved_table):
            is_unstarted = True
        if is_unstarted:
            number, needs_pins = STATE_FORMAT, storage.plan.is_pinned
        elif storage.params:
            _check_fit(storage, rest, variables(), number, needs_pins, step)
        run = resumed(storage, by_id[id(storage.rate)], saved_table)
        announce(storage, run)

        def write() -> None:
            take_format(storage, number, needs_pins)
            storage.waiting, storage.named_values = [], {}
            if not storage.params:
                storage.waiting = [] if is_unstarted else [np.array(x) for x in rest]
            elif is_unstarted:
                life.restore(storage, life.Snapshot.first(storage))
            else:
                _writer(storage, rest, variables(), number, step)()
            for variable, value in zip(early, found, strict=True):
                assign(variable, value)
            take_settings(storage, run)

        interrupts.completed(write)


def _as_saved(value: Any) -> np.ndarray:
    """`to_numpy` would widen every slot in bfloat16."""
    return value if type(value) is np.ndarray else to_numpy(value)


def described(storage: KerasStorage, infos: Sequence[ParamInfo]) -> Sequence[ParamInfo]:
    """The descriptions to build with, which a state that is already loaded may pin."""
    return roles.for_state(storage.plan.spec, infos, True) if storage.waits_for_pins else infos


def is_waiting(storage: KerasStorage) -> bool:
    return bool(storage.waiting) or storage.waiting_format != STATE_FORMAT


def load_waiting(storage: KerasStorage, variables: Sequence[Any]) -> None:
    """Load the waiting values after `bind`. Misfits keep waiting, so no step runs without them."""
    saved, step = storage.waiting, storage.to_numpy(read(storage.counts.counters["step"]))
    write_values = (
        _writer(storage, saved, variables, storage.waiting_format, step) if saved else None
    )
    saved_table = _table_in(saved, storage.lead)
    if saved_table is not None and not storage.was_spec_compared:
        resuming.announce(resumed(storage, np.zeros(()), saved_table).changes)

    def write() -> None:
        if write_values:
            write_values()
        assign(storage.format, np.array(STATE_FORMAT))
        storage.waiting, storage.waiting_format = [], STATE_FORMAT

    interrupts.completed(write)


def values_without_variables(storage: KerasStorage) -> Values:
    """What an optimizer that is not built saves after its variables: at least its table."""
    if storage.params:
        return []
    if not storage.waiting:
        return [storage.early_table()]
    old = (
        _table_in(storage.waiting, storage.lead) if storage.waiting_format == STATE_FORMAT else None
    )
    return [storage.early_table() if x is old else x for x in storage.waiting]


def _check_fit(
    storage: KerasStorage,
    saved: Values,
    variables: Sequence[Any],
    version: int,
    needs_pins: bool,
    step: np.ndarray,
) -> None:
    """Raise if the values do not fit. Under other roles, compare with the shapes to be made."""
    plan = storage.plan
    if (infos := roles.for_state(plan.spec, plan.described, needs_pins)) == plan.described:
        _writer(storage, saved, variables, version, step)
        return
    plan = plan.redescribed(infos)
    if version < STATE_FORMAT:
        saved = upgrade.split_carried(plan, saved, storage.host_count)[1]
    expected = _shapes(_made_by_build(storage, variables)[: storage.host_count])
    expected += _slot_shapes(plan, storage.lead)
    if _shapes(saved[: len(expected)]) != expected:
        raise CheckpointError(_DOES_NOT_FIT)


def _made_by_build(storage: KerasStorage, variables: Sequence[Any]) -> Sequence[Any]:
    return variables[[id(x) for x in variables].index(id(storage.format)) + 1 :]


def _slot_shapes(plan: Plan, lead: tuple[int, ...]) -> list[tuple[int, ...]]:
    shapes = []
    for index, info in enumerate(plan.infos):
        for slot in map(plan.slots(index).__getitem__, plan.required_slots(index)):
            shapes.append(lead + (info.shape if slot.shape is None else slot.shape))
        if SEEN in plan.first_tallies(index):
            shapes.append(lead)
    return shapes


def _writer(
    storage: KerasStorage, saved: Values, variables: Sequence[Any], version: int, step: np.ndarray
) -> Callable[[], None]:
    """Check the values for the variables that `build` made, and return what writes them."""
    slots = _made_by_build(storage, variables)[: -len(storage.after_slots)]
    required, carried = [*slots, *storage.count_variables], None
    if version < STATE_FORMAT:
        saved, carried = upgrade.built_values(storage, saved, len(slots), step)
    rest = saved[len(required) :]
    is_whole = rest and _is_table(rest[0], storage.lead)
    if not is_whole or _shapes(saved[: len(required)]) != _shapes(required):
        theirs, ours = (any(dtype_name(x) == "int8" and x.shape for x in y) for y in (saved, slots))
        raise CheckpointError(_DOES_NOT_FIT if theirs == ours else compact.OTHER_PRECISION)
    pairs = [*zip(required, saved, strict=False), *_optional_pairs(storage, rest[1:])]

    def write() -> None:
        for variable, value in pairs:
            assign(variable, value)
        if carried:
            upgrade.take_carried(storage, carried)
        storage.ending = None
        if any(x.shape == storage.lead and np.any(x < 0) for x in rest[1:]):
            hosting.note_loaded_average(storage, int(np.max(step)))

    return write


def _optional_pairs(storage: KerasStorage, saved: Values) -> Pairs:
    optional: dict[str, Values] = {name: [] for name in storage.optional}
    for value in saved:
        optional[_optional_name(value, storage.lead)].append(value)
    # A state that was saved inside `averaged()` has a negative count.
    optional[IN_A_ROW] = [np.maximum(x, 0) for x in optional[IN_A_ROW]]
    pairs: Pairs = []
    for name, variables in storage.optional.items():
        if _shapes(optional[name]) == _shapes(variables):
            pairs += zip(variables, optional[name], strict=True)
        elif name != PINNED:  # The file has these for other weights, and does not say which.
            pairs += [(x, np.zeros(x.shape, dtype_name(x))) for x in variables]
    return pairs


def _optional_name(value: np.ndarray, lead: tuple[int, ...]) -> str:
    if value.dtype == PINNED_DTYPE:
        return PINNED
    if value.dtype == np.int16:
        return REMAINDER
    if value.shape == lead:
        return IN_A_ROW
    if value.shape == (*lead, SAMPLE_LENGTH):
        return SAMPLE
    raise CheckpointError(_DOES_NOT_FIT)


def _is_table(value: np.ndarray, lead: tuple[int, ...]) -> bool:
    return value.shape[:-1] == (*lead, 4) and value.shape[-1] % 32 == 0 and value.dtype.kind == "f"


def _table_in(saved: Sequence[np.ndarray], lead: tuple[int, ...]) -> np.ndarray | None:
    """Find the table of settings. If there is none, a slot may match, but it names no setting."""
    return next((x for x in reversed(saved) if x.size and _is_table(x, lead)), None)


def _shapes(arrays: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in arrays]
