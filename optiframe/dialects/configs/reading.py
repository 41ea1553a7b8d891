"""From a config, or a whole file that has one, to a spec."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from optiframe.base.fields import PositiveCount, choose, invalid, join, plain, read
from optiframe.dialects import classes, questions, registry, vocabulary
from optiframe.dialects.configs import finding, formats, unread
from optiframe.dialects.configs.blanks import Blanks, has_rate
from optiframe.dialects.configs.finding import Found
from optiframe.dialects.configs.surroundings import Surroundings
from optiframe.dialects.leftovers import Item
from optiframe.dialects.libraries import tensorforce, torch_schedulers, transformers
from optiframe.dialects.questions import Answers, OpenQuestion, needs_partial, needs_rate
from optiframe.dialects.table import NAME_KEYS, Data, name_in, tell
from optiframe.dialects.tree import References, shown
from optiframe.errors import SpecError, listed
from optiframe.spec import Spec, chain_keys

_FLAT = ("torch", "optax", "keras", "keras2")
"""The dialects in which an optimizer is a name beside its keywords."""
_IS_A_SPEC = "this is an optiframe spec, so read it with Spec."
_SCHEDULER_KEYS = ("lr_scheduler", "scheduler")


class Reading(NamedTuple):
    spec: Spec
    dialect: str | None
    """The config's dialect, or None for a spec of our own, alone or inside a saved model."""
    is_inferred: bool = False
    """Whether `read_any` inferred the dialect, because neither the file nor the caller named it."""


def read_config(
    data: Any, answers: Answers, advise: questions.Advise = questions.direct
) -> Reading:
    """Read a config into a spec. `advise` words the error if the config leaves a question open."""
    if not isinstance(data, Mapping):
        raise invalid("config", data, "a dict of an optimizer's settings", f" {formats.READ}")
    root = plain(formats.without_layers(data))
    answers = _checked(answers, root.pop("dialect", None))
    if "params" in root:  # At the top and without a rate inside, `params` is d3rlpy's nesting.
        answers = answers._replace(
            dialect=answers.dialect or registry.owner({**root, "learning_rate": 0})
        )
    # Warnings are held back, so that failed attempts issue none.
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        try:
            reading = _read(root, answers)
        except OpenQuestion as question:
            attempt = functools.partial(_read, root)
            raise questions.advised(question, attempt, answers, advise) from None
    for note in notes:
        warnings.warn(note.message, stacklevel=4)
    return reading


def _read(root: Data, answers: Answers) -> Reading:
    every = _optimizers(root, answers)
    found, blanks = finding.chosen(every, answers.select), Blanks(answers)
    references, where = References(root), shown(found.place)
    beside = Surroundings(references, found, [x for x in every if x is not found])
    if (own := _saved_spec(found.config)) is not None:
        blanks.refuse_unused()
        _settle(beside.left_out({}, False, False), answers)
        return Reading(Spec(own), None)
    config = references.resolved(found.config, found.place)
    dialect = answers.dialect or found.dialect
    if dialect is None:
        raise _which_dialect(root, found)
    if found.is_trainers:
        config = transformers.with_version(config, root)
    config, left_out = _keywords(config, found, dialect)
    if dialect == "torch" and (scheduler := _scheduler(config, found, beside, blanks)):
        config = {key: x for key, x in config.items() if key not in _SCHEDULER_KEYS}
        config["lr_scheduler"] = scheduler
    config = blanks.optimizer(config, where, dialect, found.is_trainers)
    has_default = found.is_trainers and "learning_rate" not in config
    if not (has_rate(config) or has_default):
        _check_absent_rate(config, found, dialect, beside.rates(), answers)
    if not (found.parts or dialect == "transformers"):
        config = beside.stages(config) | config
    blanks.refuse_unused()
    spec = Spec({**_as_keras_ran_it(config, dialect), "dialect": dialect})
    decays = bool(spec.weight_decay and spec.weight_decay.value)
    _settle(left_out + beside.left_out(config, decays, answers.lr is not None), answers)
    if answers.dialect is None:
        _tell_of_other_version(spec, dialect, found, root, config)
    return Reading(spec, dialect)


def _settle(left_out: list[str], answers: Answers) -> None:
    if left_out and not answers.partial:
        raise needs_partial(left_out)
    if left_out:
        tell(f"left out of the spec, though it may change the updates: {', '.join(left_out)}.")


def _checked(answers: Answers, written: Any) -> Answers:
    named = [registry.load(x).name for x in (written, answers.dialect) if x is not None]
    if len(set(named)) > 1:
        raise SpecError(f"dialect: the config says {named[0]}, but {named[1]} was asked for.")
    interval = answers.interval and choose(answers.interval, torch_schedulers.INTERVALS, "interval")
    steps = read(plain(answers.steps), PositiveCount | None, "steps")
    partial = read(answers.partial, bool | None, "partial")
    return Answers(next(iter(named), None), answers.select, answers.lr, steps, interval, partial)


def _optimizers(root: Data, answers: Answers) -> list[Found]:
    """The file's optimizers. There is at least one, or else an error."""
    dialect = answers.dialect
    if unread.title_of(root):
        blocks = finding.optimizers_in(root, None)
        if not any(x.dialect for x in blocks):
            cause = "" if blocks else "no optimizer was found, since "
            raise unread.refusal(root, cause, answers.select)
    if every := finding.optimizers_in(root, dialect):
        return every
    if dialect == "transformers" and root:
        raise SpecError(
            "no key of TrainingArguments that is about the updates was found. The Trainer's are "
            f"{', '.join(transformers.DEFAULTS)}."
        )
    if dialect is not None:  # The dialect's own error will say what the keywords lack.
        return [Found((), root, None, is_trainers=dialect == "transformers")]
    if registry.refusal(None, root) is None:
        raise SpecError(f"config: {_IS_A_SPEC}")
    likely = finding.likeliest_arguments(root)
    # Any program may have a learning_rate and a weight_decay.
    if not any(transformers.count_keys(block) > 2 for _, block in likely):
        raise unread.refusal(root, "no optimizer was found, so ")
    where = f"under {shown(likely[0][0])}" if likely[0][0] else "at the top"
    cause = f"no optimizer was found, unless the keys {where} are transformers' TrainingArguments."
    raise OpenQuestion(cause, "dialect", ["transformers"])


def _saved_spec(config: Mapping[str, Any]) -> Data | None:
    """The spec inside one of our own Keras optimizers."""
    match config:
        case {"class_name": str(), "config": {"spec": {"format": _} as spec}}:
            return dict(spec)
        case {"config": {"inner_optimizer": dict(inner)}}:
            return _saved_spec(inner)
    return None


def _which_dialect(root: Data, found: Found) -> SpecError:
    """The error for a block that does not say which library it is for."""
    where, name = shown(found.place), name_in(found.config)
    if classes.path_of(found.config):
        return classes.unknown(found.config, where)
    fitting = registry.candidates(found.config) or [
        x for x in _FLAT if registry.load(x).fits(_without_settings(found.config, x, "")[0])
    ]
    is_a_spec = registry.refusal(None, found.config) is None
    if is_a_spec and not fitting:
        return SpecError(f"{where or 'config'}: {_IS_A_SPEC}")
    if fitting:
        own = " If it is an optiframe spec, read it with Spec." if is_a_spec else ""
        return OpenQuestion(
            f"{where or 'dialect'}: the keys of {name} do not say which library they are for, and "
            f"libraries differ in defaults and arithmetic.{own}",
            "dialect",
            fitting,
        )
    lacking = (
        [str(key) for key in found.config if not registry.load(x).fits({"name": name, key: None})]
        for x in registry.candidates({"name": name})
    )
    unknown = [key for key in min(lacking, key=len, default=[]) if key not in NAME_KEYS]
    keys = f" with {listed(unknown)}" if unknown else ""
    return unread.refusal(root, f"{where or 'config'}: no dialect has {name}{keys}, so ")


def _keywords(config: Data, found: Found, dialect: str) -> tuple[Data, list[str]]:
    """The block as its dialect takes it, and the paths of the settings that it cannot take."""
    where, groups = shown(found.place), list[str]()
    if found.is_trainers:
        if dialect != "transformers":
            raise SpecError(f"dialect: these keys are of transformers, not of {dialect}.")
        return transformers.without_metric(config, found.place)
    if classes.path_of(config):
        registry.check_class(dialect, config)
        config, groups = classes.without_groups(config, where)
        # A scheduler keeps its class's path, which tells how it is stepped.
        own = {key: config.pop(key) for key in _SCHEDULER_KEYS if key in config}
        config = classes.keywords(config, where) | own
    config, settings = _without_settings(config, dialect, where)
    return config, groups + settings


def _without_settings(config: Data, dialect: str, where: str) -> tuple[Data, list[str]]:
    """The block without the settings that a program keeps among its keywords, and their paths."""
    entry = registry.load(dialect).entry_for(config) if dialect in _FLAT else None
    if entry is None:
        return config, []
    known = {*entry.keys, *chain_keys(), *vocabulary.RATES, *NAME_KEYS}
    known -= {key for key in _SCHEDULER_KEYS if not isinstance(config.get(key), Mapping)}
    if dialect == "torch" and isinstance(config.get("scheduler"), Mapping):
        known.add("scheduler")
    settings = [key for key in config if key not in known and vocabulary.is_a_setting(key)]
    paths = [join(where, key) for key in settings if not vocabulary.is_idle(key, config[key])]
    return {key: x for key, x in config.items() if key not in settings}, paths


def _scheduler(config: Data, found: Found, beside: Surroundings, blanks: Blanks) -> Data | None:
    """A torch optimizer's scheduler: the one in its block, or else the one beside it."""
    inside = [key for key in _SCHEDULER_KEYS if isinstance(config.get(key), Mapping)]
    if len(inside) == 1:
        item = Item((*found.place, inside[0]), config[inside[0]])
        return blanks.scheduler(item, None, found.place)
    if not inside and (taken := beside.scheduler()):
        return blanks.scheduler(taken, beside.interval(taken.place), found.place)
    return None


def _check_absent_rate(
    config: Data, found: Found, dialect: str, elsewhere: list[str], answers: Answers
) -> None:
    """Ask for a missing rate if the program seems to supply it. Otherwise the default applies."""
    where = shown(found.place) or "lr"
    if dialect == "d3rlpy" and found.parts:
        raise needs_rate(f"{where}: the rate is the algorithm's, and the config does not hold it.")
    if dialect != "optax" and not config.keys().isdisjoint(vocabulary.RATES):  # optax allows null.
        raise needs_rate(f"{where}: the rate is null.")
    if elsewhere and not answers.partial:
        raise needs_rate(f"{where}: it has no rate, and the program may give it {elsewhere[0]}.")
    if dialect == "d3rlpy":
        tell(
            "lr: a d3rlpy factory has no rate, so torch's default applies. Pass lr= to from_native "
            "or --lr to convert."
        )


def _as_keras_ran_it(config: Data, dialect: str) -> Data:
    """Before it moved into TensorFlow, Keras started Adagrad at 0 and saved no such key."""
    match dialect, config:
        case "keras2", {"class_name": "Adagrad", "config": {"decay": _, "epsilon": _} as saved}:
            if "initial_accumulator_value" not in saved:
                tell("initial_accumulator_value: read as 0, as in a Keras that did not save it.")
            return config | {"config": {"initial_accumulator_value": 0.0, **saved}}
    return config


def _tell_of_other_version(
    spec: Spec, dialect: str, found: Found, root: Data, config: Data
) -> None:
    if dialect == "tensorforce" and tensorforce.version_of(root) is None:
        other = tensorforce.Tensorforce06.name
    elif dialect == "keras" and not ("module" in found.config or classes.path_of(found.config)):
        other = "keras2"
    else:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            differs = Spec({**config, "dialect": other}) != spec
        except SpecError:
            return
    if differs:
        tell(
            f"the config does not say which version it is for. It is read as {dialect}; the "
            f"dialect {other} gives other numbers. Pass dialect= to from_native or --from to "
            "convert."
        )
