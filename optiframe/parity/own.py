"""The check on the user's own networks, from their first step to the report."""

import contextlib
import dataclasses
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.backend.observing import Loss
from optiframe.base import trees
from optiframe.checkpoint.flattening import Flatten
from optiframe.checkpoint.names import Checked, Names
from optiframe.compare.report import Comparison
from optiframe.compare.verdict import compare
from optiframe.compare.views import View
from optiframe.dialects import outgoing
from optiframe.errors import CheckpointError, OptiframeWarning, SpecError, listed
from optiframe.params import Described
from optiframe.params.infer import words
from optiframe.parity import allowances, statistics, updates
from optiframe.parity.links import Links
from optiframe.parity.network import Evaluation, Network, common_dtype, described, read_batch
from optiframe.parity.pairing import Chooser
from optiframe.parity.recording import Recording
from optiframe.parity.report import Cause, Place, Report
from optiframe.parity.stages import Control, Limits, Parting, Port
from optiframe.spec import Spec
from optiframe.spec.groups import Group

_FORWARD = 0.01
"""The forward pass gets this share of the tolerance, since its errors grow in the gradients."""
_LEAST = 30
"""The limit of the forward pass is at least this many roundings."""
_OF_OPTIMIZERS = 1e-5
"""The tolerance for the user's own optimizers, which run in float64 as they do in `compare`."""
_HINTS = {
    "forward": "Look at the layers' defaults, such as a norm's epsilon, at padding and at dropout.",
    "gradients": "Look for a stopped gradient, a frozen layer or a custom derivative.",
    "update": "optiframe.explain shows what a spec does to each network's parameters.",
}
_NO_LAYERS = "No layers could be compared, so also look at how the report's names pair them."
_RECURRENT = {"lstm", "gru", "rnn", "cell", "hh", "recurrent"}
_NO_RECURRENT = (
    "A framework's own recurrent layer cannot be paired with another's, since each has its own "
    "gates and biases. Write the cell with dense layers on both sides, or check the rest alone."
)


class Task(NamedTuple):
    recording: Recording | None
    networks: Sequence[Any]
    """The live networks, which are all but the recording."""
    losses: Sequence[Loss]
    optimizers: Sequence[Any]
    """An optimizer for each live network. None stands for the spec."""
    batch: Any
    names: Sequence[Names | None]
    flatten: Sequence[Flatten | None]
    """`names` and `flatten` have an item for each port."""


class Check:
    """`dtype`, if given, is what the networks must have."""

    def __init__(
        self, spec: Any, task: Task, steps: int, dtype: str | None, tolerance: float | None
    ) -> None:
        self._task, self._steps, self._tolerance = task, steps, tolerance
        self._notes: list[str] = []
        self._spec: Spec | None = None
        """The spec that runs on each network's own framework, if no other optimizer is given."""
        self._optimizers = [spec if x is None else x for x in task.optimizers]
        if task.recording is None and all(x is None for x in task.optimizers):
            self._spec, self._notes = allowances.past_warmup(
                _stepping(spec), steps, updates.PER_STEP
            )
        self._live = [*map(Network, task.networks, task.losses)]
        self._first: Network | Recording = task.recording or self._live[0]
        self._ports = self._live if task.recording else self._live[1:]
        found = set().union(*(network.dtypes for network in self._live))
        if task.recording:
            self._dtype = common_dtype(found | {task.recording.dtype}, dtype)
            self._batch = task.recording.checked_batch(task.batch)
        else:
            self._dtype = common_dtype(found, dtype)
            self._batch = read_batch(task.batch, self._dtype)
        backends = [side.backend for side in (self._first, *self._ports)]
        self._labels = [
            f"{x} {i}" if backends.count(x) > 1 else x for i, x in enumerate(backends, 1)
        ]
        limit = allowances.TOLERANCES[self._dtype] if tolerance is None else tolerance
        of_forward = max(limit * _FORWARD, _LEAST * float(np.finfo(self._dtype).eps))
        of_update = limit if self._spec else tolerance or _OF_OPTIMIZERS
        self._limits = Limits(of_forward, limit, limit, of_update)

    def report(self, horizon: int | None) -> Report:
        losses, ports = self._run()
        verdicts = [port.verdict(self._limits, self._tolerance is None) for port in ports]
        partings = [parting for parting, _ in verdicts]
        notes = [note for _, each in verdicts for note in each] + self._notes
        comparisons: list[Comparison | None] = [None] * len(ports)
        if not self._spec and all(x is None or x.stage == "update" for x in partings):
            comparisons = [self._compared(at, port, horizon) for at, port in enumerate(ports)]
        has_moved = any(port.updates.scales.any() for port in ports)
        if not (has_moved or any(x is not None for x in (*comparisons, *partings))):
            raise ValueError(
                f"the weights did not move in {len(losses)} steps, so there is nothing to compare"
            )
        for at, comparison in enumerate(comparisons):
            if comparison is not None and comparison.first_step:
                step, tensor = comparison.first_step, comparison.first_tensor
                partings[at] = Parting(step, "update", comparison.largest_gap, tensor)
            elif (place := ports[at].constraint) and not partings[at]:
                partings[at] = Parting(0, "update", place.gap, place.name, place)
        failed = [(x.order, at) for at, x in enumerate(partings) if x]
        at = min(failed)[1] if failed else 0
        horizons = [len(losses) if x is None else x.horizon for x in comparisons]
        report = dataclasses.replace(
            self._measures(losses, ports, partings),
            horizon=min(horizons),
            comparison=comparisons[at],
        )
        if parting := partings[at]:
            return self._failed(report, parting, self._labels[at + 1], notes)
        for reservation in self._reservations(ports, len(losses)):
            warnings.warn(f"the networks agree, but {reservation}", OptiframeWarning, stacklevel=3)
            notes.append(f"They agree, but {reservation}")
        if unreached := ports[0].unreached:
            notes.append(
                f"On this batch the loss has next to no gradient for {listed(unreached)}, so a "
                "mistake there may not show."
            )
        return dataclasses.replace(report, notes=tuple(dict.fromkeys(notes)))

    def _run(self) -> tuple[list[float], list[Port]]:
        """The first network's losses, and the ports that have followed it."""
        with contextlib.ExitStack() as stack:
            for network in self._live:
                stack.enter_context(network.borrowed())
            if isinstance(first := self._first, Recording):
                run = first.original(self._steps)
            else:
                updater = self._updater(first, first.weights(), stack)
                run = updates.original_run(first, updater, self._batch, self._steps)
            step = next(run.steps)
            start = dataclasses.replace(step.watched(), batch=self._batch)
            ports = []
            for at, network in enumerate(self._ports):
                links = self._paired(at, run, start)
                updater = self._updater(network, start.weights, stack)
                ports.append(Port(network, updater, links, self._limits))
                ports[-1].constraint = self._constraint(network, links)
            followers: list[Port | Control] = [*ports]
            if self._spec and self._tolerance is None:
                pair = (updates.on_stand_ins(self._spec, run.view, start.weights) for _ in "ab")
                followers.append(Control([*map(stack.enter_context, pair)], run.view))
            losses = []
            for each in itertools.chain([step], run.steps):
                losses.append(float(each.evaluation.loss.sum()))
                evaluation = dataclasses.replace(each.evaluation, batch=self._batch)
                for follower in followers:
                    follower.follow(each._replace(evaluation=evaluation))
        if isinstance(control := followers[-1], Control):
            of_update, said = allowances.widened(self._limits.update, control.gap)
            self._limits, self._notes = self._limits._replace(update=of_update), self._notes + said
        return losses, ports

    def _paired(self, at: int, run: updates.Original, start: Evaluation) -> Links:
        task, labels = self._task, (self._labels[0], self._labels[at + 1])
        chooser = Chooser(run.state, start, self._ports[at], labels, self._limits.forward)
        if task.recording:
            _check_runs(self._ports[at], self._batch, task.recording.path)
        try:
            return chooser.chosen(task.names[at], task.flatten[at])
        except CheckpointError as error:
            first = task.recording.path if task.recording else f"the {labels[0]} network"
            said = [
                f"{first} does not fit the {labels[1]} network: {error}",
                "The saved state is the first network's, and the names here are the port's.",
            ]
            views = run.view, self._ports[at].view
            if views[0].backend != views[1].backend and all(map(_is_recurrent, views)):
                said.append(_NO_RECURRENT)
            raise CheckpointError("\n".join(said)) from None

    def _constraint(self, port: Network, links: Links) -> Place | None:
        if self._spec:  # It runs on the networks themselves, with their constraints.
            return None
        first = self._first
        theirs = (
            first.constrained if isinstance(first, Recording) else updates.constraint_effects(first)
        )
        found = theirs, updates.constraint_effects(port)
        return updates.compare_constraints(
            links.first.view, found, links.labels, self._limits.forward
        )

    def _updater(
        self, network: Network, start: np.ndarray, stack: contextlib.ExitStack
    ) -> updates.Updater:
        if self._spec:
            return updates.OnNetwork(self._spec, network)
        optimizer = self._optimizers[self._live.index(network)]
        with network.observer.undisturbed():
            view = updates.view_for_optimizer(network)
        return stack.enter_context(updates.on_stand_ins(optimizer, view, start))

    def _compared(self, at: int, port: Port, horizon: int | None) -> Comparison | None:
        """Lets `compare` judge the optimizers' whole run. None for a recording without a spec."""
        first, network = self._first, self._ports[at]
        if isinstance(first, Network):
            reference, model = self._optimizers[0], first.model
            leaves = trees.flatten((model, network.model)).values()
            if first.backend == network.backend and any(hasattr(x, "shape") for x in leaves):
                model = _as_arrays(View.of(model))  # Two trees of one framework would pass for one.
        elif first.spec is None:
            return None
        else:
            reference, model = _with_frozen(first.spec, first.view), _as_arrays(first.view)
            if first.reach is not None:
                horizon = min(horizon or first.reach, first.reach)
        own, models = self._optimizers[self._live.index(network)], (model, network.model)
        limit, names = self._limits.update, port.start.pairing.names
        return compare(
            reference, own, models, tolerance=limit, names=names, quiet=True, horizon=horizon
        )

    def _reservations(self, ports: Sequence[Port], steps: int) -> list[str]:
        found = [
            f"no layers or running statistics are compared. {network.complaint}"
            for network in self._live
            if network.obstacle
        ]
        for port in ports:
            if layers := statistics.left_out(port.start, "statistics" in self._first.state):
                found.append(
                    f"the running statistics of {listed(layers)} are not compared, since they do "
                    "not show in a layer on both sides."
                )
            if crossed := port.start.pairing.crossed():
                found.append(
                    f"only if their layers are paired against their names: {listed(crossed)}. "
                    "Pass the report's names when you load a checkpoint."
                )
        if isinstance(first := self._first, Recording) and first.spec is None:
            found.append(
                f"the optimizer of {first.path}, {first.title}, could not be read as a spec, so "
                f"the optimizers are compared for only {steps} updates."
            )
        return found

    def _measures(
        self, losses: list[float], ports: Sequence[Port], partings: Sequence[Parting | None]
    ) -> Report:
        by_step = [np.max([x.max(axis=-1) for x in port.gaps().values()], axis=0) for port in ports]
        labels, names = self._labels, [port.start.pairing.names for port in ports]
        for at, parting in enumerate(partings):
            if parting and parting.stage == "forward":
                names[at] = Checked(names[at])  # It no longer vouches for the order of a flatten.
        return Report(
            self._dtype,
            max(self._limits),
            dict(zip(labels, [losses, *(port.losses for port in ports)], strict=True)),
            {label: float(x.max()) for label, x in zip(labels[1:], by_step, strict=True)},
            {label: x.tolist() for label, x in zip(labels[1:], by_step, strict=True)},
            forward_tolerance=self._limits.forward,
            names=names[0] if len(names) == 1 else names,
        )

    def _failed(self, report: Report, parting: Parting, label: str, notes: list[str]) -> Report:
        place, comparison = parting.place, report.comparison
        if comparison is not None and not comparison.passed:  # Its own report says it all.
            findings = [Cause(x.key, x.a, x.b, x.difference, x.fix) for x in comparison.findings]
            said = []
        else:
            findings, said = list(place.causes if place else ()), self._explained(parting, label)
        return dataclasses.replace(
            report,
            parted_first=parting.stage,
            first_step=parting.step or None,
            first_tensor=parting.tensor,
            first_layer=place.name if place else None,
            port=label,
            explanation=" ".join(said),
            findings=tuple(findings),
            notes=tuple(dict.fromkeys(notes)),
        )

    def _explained(self, parting: Parting, label: str) -> list[str]:
        stage, first = parting.stage, self._first
        if parting.place:
            hints = [_HINTS[stage]] if stage == "gradients" else []
            return [parting.place.text, *hints]
        limit = getattr(self._limits, stage)
        size = f"There {label} differs by {parting.gap:.1e}, and the limit is {limit:.0e}."
        if stage != "update":
            complaints = [network.complaint for network in self._live if network.obstacle]
            return [size, _HINTS[stage], *complaints, _NO_LAYERS]
        if parting.tensor in first.view.untrained:
            advice = f"It is frozen in {self._labels[0]}, so freeze it in the port's optimizer."
            return [size, advice]
        if isinstance(first, Recording) and first.spec is None:
            return [size, f"The recorded optimizer, {first.title}, has no spec to tell the cause."]
        return [size, _HINTS[stage]]


def _check_runs(port: Network, batch: Sequence[Any], path: str) -> None:
    try:
        port.evaluate(port.weights(), batch)
    except Exception as error:
        shapes = [x.shape for x in trees.flatten(batch).values() if isinstance(x, np.ndarray)]
        raise CheckpointError(
            f"{path} does not fit the {port.backend} network or its loss, which fails on the "
            f"recorded batch of the shapes {shapes} with {described(error)}"
        ) from error


def _is_recurrent(view: View) -> bool:
    return any(words.words(info.name) & _RECURRENT for info in view.infos)


def _stepping(given: Any) -> Spec:
    spec = Spec(given)
    if spec.needs_loss:
        raise SpecError(
            f"{spec.needs_loss} takes its own steps, so it is checked without networks."
        )
    return spec


def _as_arrays(view: View) -> Described:
    return Described([np.zeros(info.shape) for info in view.infos], view.infos)


def _with_frozen(spec: Spec, view: View) -> Spec:
    """The spec with a group for what the network froze, which bare arrays cannot say."""
    frozen = [f"re:^{re.escape(x.name)}$" for x in view.infos if x.name in view.untrained]
    if not frozen:
        return spec
    return outgoing.changed(spec, groups=(*spec.groups, Group(match=tuple(frozen), frozen=True)))
