"""A spec resolved against a list of parameters: who gets which rule, and what state there is."""

import dataclasses
import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from optiframe.base.codes import Code, EightBits
from optiframe.base.halves import Half, half_of
from optiframe.base.ops import NUMPY, Array, Ops
from optiframe.errors import SpecError
from optiframe.params import ParamInfo, places
from optiframe.plan import checks, compacting, treatment
from optiframe.plan.treatment import declared_slots, reads_whole_tensor
from optiframe.rules import Rule, Scalars, Slot
from optiframe.rules.base import EstimatingRule
from optiframe.schedules import UNITS, Clock, Function
from optiframe.schedules.base import Auto
from optiframe.schedules.blocks import Real
from optiframe.solvers import Solver
from optiframe.spec import Spec, probing
from optiframe.spec.settings import Block, Values, blocks, settings
from optiframe.stages import Stage
from optiframe.stages.accumulate import Accumulate
from optiframe.stages.base import defines, is_like_a_rule
from optiframe.stages.decay import NO_DECAY, WeightDecay
from optiframe.stages.maximize import Maximize

Counters = dict[str, Array]
"""The run's numbers, by name. In an ensemble, each has an axis of members."""

TALLIES = ("step", "has_started", "steps_since_reset", "seen", "run_step_at_reset")
STEP, STARTED, SINCE_RESET, SEEN, ORIGIN = TALLIES
"""The tallies are numbers that each parameter keeps. `STEP` counts its updates, `SINCE_RESET` those
since lookahead restarted the rule, and `SEEN` the gradients in its sum. `ORIGIN` is the run's count
at its last `reset`, under a shared count. `STARTED` is 1 once its copies are taken. If a stage has
`param_flags`, `STARTED` may instead be 2 plus the run's index of its last update."""
HAS_GRADIENT = "has a gradient"
"""A flag among the tallies, for an executor whose one recording must handle missing gradients."""
SUM = "accumulated"
"""The slot in which the step adds up gradients."""
REMAINDER = "weight_remainder"
"""The slot for what rounding a 16-bit parameter has dropped."""
SAMPLE, SAMPLE_SIZE = "weight_sample", 16
"""The slot by which `replacement` notices new weights, and the number of elements it looks at."""
SAMPLE_LENGTH = 3 * SAMPLE_SIZE + 1
OPTIONAL_SLOTS = (SAMPLE, REMAINDER)
"""The slots that a saved state may lack."""
IN_A_ROW = "skips_in_a_row"
"""The counter of the updates that were skipped since the last one that applied."""


def run_counters(unit: str) -> tuple[str, str]:
    """For `steps: auto`, the counters of the run's length in a unit, and of its last count."""
    return f"{unit}_in_run", f"{unit}_at_end"


class HostGroup(NamedTuple):
    """A host's own group of parameters, such as a torch param group, with its structure."""

    size: int
    rule: Rule
    maximize: bool
    decay_mode: str | None = None
    """None means the spec's mode."""


class Sources(NamedTuple):
    """Where a cohort finds its numbers among the settings."""

    rule: Block
    """The rule's block, before `for_param` adapts the rule to a parameter."""
    stages: tuple[Block, ...]
    """The blocks of the stages that define `param_scalars`."""
    rate: str
    factors: tuple[tuple[str, int], ...]
    """The rate is multiplied by each of these settings, to its power."""
    of_stages: Mapping[str, Block]
    """The blocks of the stages that have a `gradient` or a `change`, by their keys."""

    def rate_under(self, values: Values, nominals: Values) -> Array:
        """The cohort's rate. A setting that `values` lacks has its nominal value."""
        rate = values[self.rate] if self.rate in values else nominals[self.rate]
        for key, power in self.factors:
            factor = values.get(key, nominals[key])
            rate = rate * (factor if power == 1 else factor**power)
        return rate


class Binding(NamedTuple):
    """How a cohort's rule, or one of its stages, gets the settings in force."""

    block: Block
    """It lacks the settings that must stay Python numbers for these parameters."""
    structure: Any
    use: probing.Use

    def bound(self, values: Values, sample: ParamInfo) -> Any:
        if not values or self.block.keys.isdisjoint(values):
            return self.structure
        return self.block.bound(values).for_param(sample)


RULE = "rule"
"""The rule's key among a cohort's bindings. No stage can have it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cohort:
    """Parameters with the same chain and settings. Those with equal tallies share their scalars."""

    host_group: int
    rule: Rule
    """The rule and the stages give only the structure. `rule_with` binds the settings in force."""
    decay: WeightDecay | None
    stages: tuple[Stage, ...]
    copies: tuple[str, ...]
    """The slots that a parameter's first update fills from the parameter."""
    moving_copies: tuple[str, ...]
    """The copies that move the parameter, as slow weights do and a plain average does not."""
    restart_period: int | None
    shares_count: bool
    sources: Sources
    sample: ParamInfo
    """The first of the parameters, or a slice of it."""
    by_slice: bool
    """Whether the parameters are stacks, and the chain takes a norm, a factor or a matrix."""
    half: Half | None
    """The parameters' dtype, if it has 16 bits."""
    compensated: Half | None
    """The parameters' 16-bit dtype, if they keep a `REMAINDER`."""
    precision: str
    """The `precision.state` in force."""
    forms: dict[Any, ParamInfo]
    """One of the parameters or slices for each shape. The plan fills it."""

    def codes(self, info: ParamInfo) -> dict[str, Code]:
        """The code of each compact slot of one of the parameters."""
        if self.precision == "float32":
            return {}
        if (key := (info.shape, info.canonical_shape, info.stacked)) not in self._codes:
            parts: list[Rule | Stage] = [self.rule, *self.stages]
            self._codes[key] = {
                name: code
                for part in parts
                for name, slot in declared_slots(part, info).items()
                if (code := compacting.code_for(slot, info.shape, self.precision))
            }
        return self._codes[key]

    @functools.cached_property
    def _codes(self) -> dict[Any, dict[str, Code]]:
        return {}

    @functools.cached_property
    def bindings(self) -> dict[str, Binding]:
        """For `RULE` and each stage that is like one. Only a step or a write needs them."""
        parts: dict[str, tuple[Block, Any]] = {RULE: (self.sources.rule, self.rule)}
        parts |= {x.key: (self.sources.of_stages[x.key], x) for x in self.inner_stages}
        found = {}
        for key, (block, structure) in parts.items():
            use = probing.use(block.options, [*self.forms.values()])
            if use.fixed.keys() != block.fixed.keys():
                block = Block(block.options, block.prefix, use.fixed)
            found[key] = Binding(block, structure, use)
        return found

    @functools.cached_property
    def of_one_slice(self) -> "Cohort":
        """The cohort as it treats each slice. It is kept, since `bindings` goes over all forms."""
        return dataclasses.replace(self, by_slice=False)

    @functools.cached_property
    def without_remainders(self) -> "Cohort":
        return dataclasses.replace(self, compensated=None)

    @functools.cached_property
    def passed_on(self) -> tuple[str, ...]:
        """The names in `k` of the settings that the arithmetic reads from `self`."""
        every = self.bindings.items()
        return tuple(passed_name(key, real) for key, x in every for real in x.use.passed_on)

    @functools.cached_property
    def scalar_stages(self) -> tuple[tuple[str, Binding], ...]:
        """The stages whose `scalars` count, or that have settings to pass on."""
        return tuple(
            (stage.key, self.bindings[stage.key])
            for stage in self.inner_stages
            if has_scalars(stage) or self.bindings[stage.key].use.passed_on
        )

    @functools.cached_property
    def inner_stages(self) -> tuple[Stage, ...]:
        """The stages that have a `gradient` or a `change`."""
        return tuple(filter(is_like_a_rule, self.stages))

    @property
    def canonical(self) -> bool:
        """Whether the rule or a stage sees the parameters in the canonical layout."""
        return self.rule.canonical or any(stage.canonical for stage in self.stages)

    @property
    def records(self) -> bool:
        """Whether all the arithmetic keeps to the array interface."""
        return all(x.use.records for x in self.bindings.values())

    @property
    def decomposes(self) -> bool:
        """Whether the chain decomposes matrices, or has a costly branch. Batching suits neither."""
        found = any(x.use.calls & probing.DECOMPOSING for x in self.bindings.values())
        return found or self.rule.decomposes

    def rule_with(self, values: Values) -> Rule:
        """The rule with the settings in force."""
        rule: Rule = self.bindings[RULE].bound(values, self.sample)
        return rule

    def having(self, method: str) -> tuple[Stage, ...]:
        return _having(self.stages, method)

    @functools.cached_property
    def flag_stages(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.param_flags(NUMPY, 0, 0, 0))

    @functools.cached_property
    def is_periodic(self) -> bool:
        return type(self.rule).periodic_scalars is not Rule.periodic_scalars

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Whether a slot moves the parameter, so that updates must look for replaced weights."""
        return bool(self.rule.has_sums or self.moving_copies or self.compensated)

    @functools.cached_property
    def carried(self) -> dict[str, str]:
        """For each scalar that the rule or a stage carries, by its name in `k`, its tally."""
        found = {name: f"rule_{name}" if name in TALLIES else name for name in self.rule.carried}
        for stage in self.inner_stages:
            found |= {f"{stage.key}.{name}": f"{stage.key}_{name}" for name in stage.carried}
        return found

    @functools.cached_property
    def carried_starts(self) -> dict[str, float]:
        parts: list[Rule | Stage] = [self.rule, *self.inner_stages]
        starts = (x for part in parts for x in part.carried.values())
        return dict(zip(self.carried, map(float, starts), strict=True))

    @functools.cached_property
    def first_tallies(self) -> Scalars:
        """The tallies of a new parameter: Python ints for counts, and floats for the rest."""
        slots = {name for stage in self.stages for name in declared_slots(stage, self.sample)}
        kept = {
            STEP: True,
            STARTED: self.copies or "average" in slots or self.rule.keeps_average,
            SINCE_RESET: self.restart_period,
            SEEN: any(isinstance(stage, Accumulate) for stage in self.stages),
            ORIGIN: self.shares_count,
        }
        first: Scalars = {name: 0.0 if name == SEEN else 0 for name in kept if kept[name]}
        return first | {self.carried[name]: x for name, x in self.carried_starts.items()}

    def counts_after(self, xp: Ops, done: Array) -> Scalars:
        """The counts of a parameter that took part in each of a run's `done` updates."""
        counts = {STEP: done, STARTED: xp.count(done > 0), ORIGIN: 0}
        counts[SINCE_RESET] = done % (self.restart_period or 1)
        return {name: value for name, value in counts.items() if name in self.first_tallies}


class Plan:
    """Everything about an optimizer that is fixed once its parameters are known."""

    def __init__(
        self,
        spec: Spec,
        infos: Sequence[ParamInfo],
        hosts: Sequence[HostGroup] | None = None,
        dtypes: Sequence[Any] = (),
    ) -> None:
        """`dtypes` has each parameter's dtype. Only a plan that holds state needs them."""
        self.spec, self.described, self.stages = spec, list(infos), spec.stages()
        self._hosts, self._dtypes = hosts, dtypes
        self.is_pinned = any(info.is_pinned for info in infos)
        self.infos = infos = treatment.resolved(spec, infos)
        """The descriptions in `described`, with the spec's statements applied."""
        self.blocks = {block.prefix: block for block in blocks(spec)}
        self.settings = settings(spec, self.blocks.values())
        self.nominals = {key: setting.nominal for key, setting in self.settings.items()}
        self.moving = [x for x in self.settings.values() if x.is_scheduled or x.is_traced]
        """The settings that change without being written: scheduled and traced ones."""
        self.unchecked = [setting.key for setting in self.moving if setting.is_unchecked]
        self.group_rates = [x for x in self.settings.values() if x.is_rate and x.block]
        self.scalar_stages = [self.blocks[x.key] for x in _having(self.stages, "step_scalars")]
        self.flag_stages = _having(self.stages, "flags")
        self._selective = _having(self.stages, "for_param")
        self._with_slots = _having(self.stages, "slots")
        self.see_raw_gradients = _seeing_raw_gradients(spec)
        """The keys of the stages for which the step's norm is the norm of what they are given."""
        self.estimates = spec.rule.estimates() if isinstance(spec.rule, EstimatingRule) else {}
        repeats = spec.multi_step
        self.updates_per_count = repeats.steps if repeats and repeats.schedules_count_calls else 1
        self.needs_loss = spec.needs_loss
        self.restart_period = _restart_period(self.stages)
        self.recordings: dict[Any, Any] = {}
        """What `step/` has recorded of this plan."""
        self.checked: set[Cohort] = set()
        """The cohorts whose scalars `step/` has found to have names of their own."""
        hosts = hosts or [HostGroup(len(infos), spec.rule, spec.maximize)]
        self._host_stages = [self._stages_of(host) for host in hosts]
        rules = {id(spec.rule): self.blocks[""]}
        for host in hosts:
            rules[id(host.rule)] = rules.get(id(host.rule)) or Block(host.rule, "")
        self.host_rules = [rules[id(host.rule)] for host in hosts]
        self.host_group_of = [number for number, host in enumerate(hosts) for _ in range(host.size)]
        self._made: dict[Any, Cohort] = {}
        depths = spec.layer_decay.depths(infos) if spec.layer_decay else [0] * len(infos)
        halves = [*map(half_of, dtypes)] or [None] * len(infos)
        self.cohort_of = list(map(self._resolve, infos, self.host_group_of, depths, halves))
        """Each parameter's cohort; None if it is frozen."""
        self.cohorts: dict[Cohort, list[int]] = {}
        self.trained: list[int] = []
        for index, cohort in enumerate(self.cohort_of):
            if cohort is not None:
                self.cohorts.setdefault(cohort, []).append(index)
                self.trained.append(index)
        used = {schedule.unit for _, schedule in spec.schedules()}
        self.units = [unit for unit in UNITS[1:] if unit in used]
        autos = [x for _, x in spec.schedules() if isinstance(x, Auto)]
        self.auto_units = [unit for unit in UNITS if any(x.unit == unit for x in autos)]
        """The units of the schedules that have `steps: auto`."""
        self.lacks_length = any(x.length is None for x in autos)
        self.clocks = [*self.units, *(x for unit in self.auto_units for x in run_counters(unit))]
        """The counters, apart from `step`, that have a high half."""
        self.needs_norm = spec.on_nonfinite != "ignore" or any(x.needs_norm() for x in self.stages)
        self.nominal_lr = self.nominals["lr"]
        self._declared: dict[int, dict[str, Slot]] = {}
        self._slots: dict[int, dict[str, Slot]] = {}

    @classmethod
    def of_samples(cls, spec: Spec) -> "Plan":
        """A plan for arrays of ranks 0 to 2, to answer questions before there are parameters."""
        infos = [ParamInfo.of_bare(str(rank), (2,) * rank) for rank in range(3)]
        infos = [info for info in infos if treatment.takes(spec, info)]
        # The samples are pinned, since the spec's `parameters` are not meant for them.
        return cls(spec, [dataclasses.replace(x, doubts=(), is_pinned=True) for x in infos])

    def _stages_of(self, host: HostGroup) -> dict[str, Block]:
        """The blocks of a host group's stages, by each stage's key and in their order."""
        blocks = {x.key: self.blocks[x.key] for x in self.stages}
        blocks[Maximize.key] = _MAXIMIZE
        blocks.setdefault(WeightDecay.key, _NO_DECAY)
        found = {key: blocks[key] for key in vars(self.spec) if key in blocks}
        if not host.maximize:
            del found[Maximize.key]
        if host.decay_mode and (decay := self.spec.weight_decay):
            found[decay.key] = Block(replace(decay, mode=host.decay_mode), decay.key)
        return found

    def _resolve(
        self, info: ParamInfo, number: int, depth: int, half: Half | None
    ) -> Cohort | None:
        positions = treatment.matching_groups(self.spec, info)
        chosen = treatment.overriding_groups(self.spec, positions)

        def path(name: str) -> str:
            return f"groups[{chosen[name]}].{name}" if name in chosen else name

        def says(name: str, value: bool) -> bool:
            return name in chosen and self.spec.groups[chosen[name]].overrides()[name] is value

        if says("frozen", True) or info.is_statistic:
            return None
        source = self.blocks[path("rule")] if "rule" in chosen else self.host_rules[number]
        one = info.one_slice()
        rule, of_host = probing.adapted(source.options, one), self._host_stages[number]
        decay = (self.blocks if "weight_decay" in chosen else of_host).get(path("weight_decay"))
        if decay is _NO_DECAY or (decay and treatment.is_spared(decay.options, info)):
            decay = None
        if decay and not decay.options.suits(rule):
            mode = ("cautious " if decay.options.cautious else "") + decay.options.mode
            raise SpecError(f"groups: {info.name} gets {rule.name}, which has no {mode} decay.")
        own, variants = {}, [rule, source.variant(one)]
        for stage in self._selective:
            own[stage.key] = probing.adapted(stage, one)
            variants += [own[stage.key], self.blocks[stage.key].variant(one)]
        alike = (number, (*positions,), decay, depth, half, *variants)
        form = (one.shape, one.canonical_shape)
        if cohort := self._made.get(exact := (alike, form, bool(info.stacked))):
            return cohort

        slots = probing.slots_of(rule, info.slice_shape)
        for stage in self._with_slots:
            if not says(stage.key, False) and (adapted := own.get(stage.key, stage)) is not None:
                slots = slots | declared_slots(adapted, one)
        by_slice = bool(info.stacked) and reads_whole_tensor(
            rule, [*self.stages, *filter(None, own.values())], info.slice_shape
        )
        starts = ((name, x.start, x.shape is None, x.pulls) for name, x in slots.items())
        if cohort := self._made.get(kind := (alike, by_slice, *starts)):
            cohort.forms.setdefault(form, one)
            self._made[exact] = cohort
            return cohort

        by_key = {name: block for name, block in of_host.items() if not says(name, False)}
        by_key["weight_decay"] = decay or _NO_DECAY
        every = (own.get(key, block.options) for key, block in by_key.items())
        stages = tuple(stage for stage in every if stage is not None)
        factors = [(path("lr_scale"), 1)] if "lr_scale" in chosen else []
        if depth > 0:
            factors.append(("layer_decay.rate", depth))
        sources = Sources(
            source,
            tuple(by_key[stage.key] for stage in _having(stages, "param_scalars")),
            path("lr"),
            tuple(factors),
            {stage.key: by_key[stage.key] for stage in filter(is_like_a_rule, stages)},
        )
        self._made[kind] = self._made[exact] = Cohort(
            number,
            rule,
            decay.options if decay else None,
            stages,
            tuple(name for name, slot in slots.items() if slot.start == "param"),
            tuple(name for name, slot in slots.items() if _pulls(slot)),
            _restart_period(stages),
            self.spec.count == "shared",
            sources,
            one,
            by_slice,
            half,
            half if self.spec.precision.weights == "compensated" else None,
            treatment.state_precision(self.spec, chosen),
            {form: one},
        )
        return self._made[kind]

    @functools.cached_property
    def unmovable(self) -> dict[str, str]:
        """The settings that one of these parameters needs as Python numbers, with the reasons."""
        return {
            key: binding.use.fixed[real.field]
            for cohort in self.cohorts
            for name, binding in cohort.bindings.items()
            for key, real in cohort.sources.of_stages.get(name, cohort.sources.rule).places.items()
            if real.field in binding.use.fixed
        }

    def require_unmoved(self, values: Values) -> None:
        """Refuse a written value for one of the `unmovable` settings."""
        for key in (key for key in values if key in self.unmovable):
            # A table in float32 gives the spec's number back rounded.
            allowed = [self.nominals[key], float(np.float32(self.nominals[key]))]
            if not np.isin(values[key], allowed).all():
                raise self.cannot_move(key)

    def cannot_move(self, key: str) -> SpecError:
        reason = self.unmovable[key]
        return SpecError(f"{key}: cannot move, since {reason}. Set it in the spec, as a number.")

    def check_selectors(self, undecayed: Container[str] = ()) -> None:
        """Refuse patterns that cannot work here. Warn of idle ones, and of guesses that matter."""
        if self.is_pinned:
            checks.warn_of_pins(self.spec, self.infos)
        else:
            checks.check(self.spec, self.described, self.infos, undecayed)

    def redescribed(self, infos: Sequence[ParamInfo]) -> "Plan":
        """The plan for other descriptions of the same parameters."""
        return Plan(self.spec, infos, self._hosts, self._dtypes)

    def under(self, spec: Spec) -> "Plan":
        """The plan of another spec for the same parameters."""
        return Plan(spec, self.described, self._hosts, self._dtypes)

    def of_some(self, infos: Mapping[int, ParamInfo]) -> "Plan":
        """The plan for the parameters at these indices alone, with these descriptions."""
        groups = [self.host_group_of[index] for index in infos]
        hosts = self._hosts and [
            x._replace(size=groups.count(n)) for n, x in enumerate(self._hosts)
        ]
        pinned = [dataclasses.replace(info, is_pinned=True) for info in infos.values()]
        return Plan(self.spec, pinned, hosts, self._dtypes and [self._dtypes[i] for i in infos])

    def slots(self, index: int) -> dict[str, Slot]:
        """The arrays that one parameter keeps: its `declared` slots, as they are stored."""
        if index not in self._slots:
            declared, shape, codes = (
                self.declared(index),
                self.infos[index].shape,
                self.codes(index),
            )
            every = [compacting.stored(n, x, codes.get(n), shape) for n, x in declared.items()]
            slots = {name: slot for arrays in every for name, slot in arrays.items()}
            if len(slots) < sum(map(len, every)):
                raise SpecError(
                    "precision.state: 8bit stores a slot under its name with _codes and _scales, "
                    f"and one of the slots {list(declared)} has such a name already. Rename it."
                )
            self._slots[index] = slots
        return self._slots[index]

    def codes(self, index: int) -> dict[str, Code]:
        """The code of each of a parameter's compact slots."""
        cohort = self.cohort_of[index]
        return cohort.codes(self.infos[index]) if cohort else {}

    def scales(self, index: int) -> list[str]:
        """The names of the scales of those 8-bit slots that are shaped like the parameter.

        Their axes but the last are the parameter's, and the last counts blocks along its next.
        """
        return [
            code.names(name)[1]
            for name, code in self.codes(index).items()
            if isinstance(code, EightBits) and self.declared(index)[name].shape is None
        ]

    def declared(self, index: int) -> dict[str, Slot]:
        """One parameter's slots: the rule's, the stages', then the optional ones."""
        cohort = self.cohort_of[index]
        if cohort is not None and index not in self._declared:
            info = self.infos[index]
            parts: list[Rule | Stage] = [cohort.rule, *cohort.stages]
            owners = [(probing.name_of(x), declared_slots(x, info)) for x in parts]
            # Keras saves slots by position, so the sum of gradients must stay after the stages'.
            of_step = {SUM: Slot()} if self.spec.accumulate > 1 else {}
            if cohort.is_sampled and 0 not in info.shape:
                of_step[SAMPLE] = Slot(shape=(SAMPLE_LENGTH,))
            if cohort.compensated:
                of_step[REMAINDER] = Slot(dtype="int16")
            taken = {*of_step, *cohort.first_tallies}
            for owner, slots in owners[::-1]:
                if clashes := sorted(slots.keys() & taken):
                    raise SpecError(f"{owner}: the slot names {clashes} are the chain's.")
                taken |= slots.keys()
            self._declared[index] = {
                name: slot._replace(start=self._places[index]) if slot.start == "places" else slot
                for _, slots in owners
                for name, slot in slots.items()
            } | of_step
        return self._declared.get(index, {})

    @functools.cached_property
    def _places(self) -> dict[int, places.Places]:
        return places.places(self.infos, self.trained)

    def compensated(self, index: int) -> Half | None:
        """A parameter's dtype, if it keeps a `REMAINDER`."""
        cohort = self.cohort_of[index]
        return cohort.compensated if cohort else None

    def required_slots(self, index: int) -> list[str]:
        """The names of a parameter's slots, without the `OPTIONAL_SLOTS`."""
        return [name for name in self.slots(index) if name not in OPTIONAL_SLOTS]

    def first_tallies(self, index: int) -> Scalars:
        cohort = self.cohort_of[index]
        return {STEP: 0} if cohort is None else cohort.first_tallies

    @functools.cached_property
    def first_columns(self) -> dict[str, np.ndarray]:
        """For each tally, its first value for every parameter; 0 where one does not keep it."""
        rows = [self.first_tallies(index) for index in range(len(self.infos))]
        kinds = {name: type(x) for row in ({STEP: 0}, *rows) for name, x in row.items()}
        return {n: np.array([row.get(n, 0) for row in rows], kind) for n, kind in kinds.items()}

    def first_counters(self) -> Counters:
        """A new run's counters: ints for counts, else floats. `*_high` is a `Clock`'s high half."""
        counters: Counters = {"step": 0, "skipped": 0}
        if self.spec.accumulate > 1:
            counters["pending"] = 0
        for name in self.clocks:
            counters[name] = counters[f"{name}_high"] = 0
        counters |= self.estimates
        for stage in self.stages:
            if isinstance(stage, Solver):
                counters |= stage.counters()
        rate = self.settings["lr"]
        if isinstance(rate.value, Function) and rate.value.first is not None:
            counters["last_lr"] = rate.value.first
        else:
            counters["last_lr"] = 0.0 if rate.is_traced else rate.at(NUMPY, Clock(0))
        counters["grad_norm"] = 0.0 if self.needs_norm else math.nan
        return counters | {"step_high": 0, IN_A_ROW: 0}

    def takes_rows(self, index: int) -> bool:
        """Whether a sparse gradient may stay sparse. Otherwise the backend makes it dense."""
        cohort = self.cohort_of[index]
        if cohort is None or not cohort.rule.lazy or self.infos[index].stacked:
            return False
        if len(self.infos[index].shape) < 2 and self.scales(index):  # A block spans several rows.
            return False
        is_summed = "total" in cohort.bindings[RULE].use.calls or any(
            stage.needs_norm() and stage.key not in self.see_raw_gradients for stage in self.stages
        )
        return not is_summed and all(x.takes_rows for x in self.stages if is_like_a_rule(x))

    @property
    def has_average(self) -> bool:
        of_rule = any(cohort.rule.keeps_average for cohort in self.cohorts)
        return of_rule or self.spec.moving_average is not None

    def require_average(self) -> None:
        if not self.has_average:
            raise SpecError("there are no averaged weights: add moving_average to the spec.")


_NO_DECAY = Block(NO_DECAY, "no decay")
_MAXIMIZE = Block(Maximize(), Maximize.key)


def _restart_period(stages: Sequence[Stage]) -> int | None:
    return next(filter(None, (stage.restart_period() for stage in stages)), None)


def _pulls(slot: Slot) -> bool:
    return slot.start == "param" if slot.pulls is None else slot.pulls


def _having(stages: Sequence[Stage], method: str) -> tuple[Stage, ...]:
    """The stages that override this method of `Stage`."""
    return tuple(x for x in stages if getattr(type(x), method) is not getattr(Stage, method))


def _seeing_raw_gradients(spec: Spec) -> set[str]:
    """Taking the mean of a sum, or turning its sign, is all that may come before such a stage."""
    found, named = set(), {key for group in spec.groups for key in group.overrides()}
    for stage in spec.stages():
        if not (stage.key in named or defines(stage, "for_param")):
            found.add(stage.key)
        if defines(stage, "gradient", "before_rule") and type(stage) not in (Accumulate, Maximize):
            break
    return found


def has_scalars(stage: Stage) -> bool:
    """Whether `scalars` is called. The methods that see the step take the place of the default."""
    return defines(stage, "scalars") or not defines(stage, "step_scalars", "param_scalars")


def passed_name(key: str, real: Real) -> str:
    """The name in `k` of a setting that the binding `key` reads from `self`."""
    return f"self.{key}.{real.name}"
