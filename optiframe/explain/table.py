"""A row for each parameter under a spec, and the table for a terminal or a notebook."""

import html
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from optiframe import backend
from optiframe.base import tables
from optiframe.compiler.program import ITEM_BYTES
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.params import ParamInfo
from optiframe.plan import checks
from optiframe.plan.plan import SAMPLE, Plan
from optiframe.plan.treatment import guessing_outputs
from optiframe.schedules import nominal
from optiframe.spec import Spec, SpecLike

FROZEN = "frozen"
_HEADS = ("parameter", "count", "shape", "role", "layout", "rule", "lr", "decay", "state")
_ON_THE_RIGHT = ("count", "lr", "decay", "state")
_MARKS = {
    "?": "a guess, which changes no number under this spec",
    "!": "a guess that this spec's numbers depend on",
}


class Row(NamedTuple):
    """What a spec does to one parameter, as `explain` reports it. A row is a named tuple.

    Attributes:
        name: The parameter's name, which a spec's patterns match. For a parameter without a name,
            this is its position.
        shape: The shape in which the framework stores the parameter.
        role: The parameter's job in its layer: "kernel", "bias", "norm", "embedding" or "other".
        layout: The parameter's axes as the rule sees them, such as "out 8, in 4". The string is
            empty if the array is taken as it is stored.
        guessed: Whether the role or the layout is a guess, even one that changes no number.
        rule: The name of the rule that updates the parameter, or "frozen".
        lr: The learning rate, after groups and `layer_decay`. For a schedule, this is the peak. It
            is 0 for a frozen parameter.
        weight_decay: The strength of the weight decay, after groups and exclusions. For a
            schedule, this is the peak. It is 0 if the parameter is not decayed.
        state_bytes: The size in bytes of the optimizer's state for this parameter.
    """

    name: str
    shape: tuple[int, ...]
    role: str
    layout: str
    guessed: bool
    rule: str
    lr: float
    weight_decay: float
    state_bytes: int


class Explanation(Sequence[Row]):
    """The result of `explain`: a sequence with one `Row` for each parameter.

    Iterate over it or index it to read the rows. Print it to get a table, which a notebook shows as
    HTML. In the table, parameters that differ only in their rates and in the numbers in their names
    share a line. After a role, `!` marks a guess that the optimizer's numbers depend on, and `?`
    marks any other guess. The totals and the warnings stand under the table.
    """

    def __init__(self, rows: list[Row], decisive: Container[str], notes: list[str]) -> None:
        self._rows, self._decisive, self._notes = rows, decisive, notes

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        table = tables.as_text(_HEADS, self._cells(), _ON_THE_RIGHT)
        footer = [
            textwrap.fill(x, 100, break_long_words=False, break_on_hyphens=False)
            for x in self._footer()
        ]
        return "\n".join([*table, table[1], *footer])

    def _repr_html_(self) -> str:
        footer = "".join(f"<p>{html.escape(text)}</p>" for text in self._footer())
        return tables.as_html(_HEADS, self._cells(), _ON_THE_RIGHT) + footer

    def _mark(self, row: Row) -> str:
        if row.name in self._decisive and row.rule != FROZEN:
            return "!"
        return "?" if row.guessed else ""

    def _cells(self) -> list[tuple[str, ...]]:
        """The table's lines. Rows fold if only their rates and the numbers in names differ."""
        alike: dict[Any, list[Row]] = {}
        for row in self._rows:
            name = row.name if row.name.isdigit() else re.sub(r"\d+", "#", row.name)
            alike.setdefault((row._replace(name=name, lr=0.0), self._mark(row)), []).append(row)
        return [_folded(rows, mark) for (_, mark), rows in alike.items()]

    def _footer(self) -> list[str]:
        def count(rows: Sequence[Row]) -> str:
            return f"{sum(math.prod(row.shape) for row in rows):,}"

        rules = dict.fromkeys(row.rule for row in self._rows)
        parts = [f"{rule} {count([x for x in self if x.rule == rule])}" for rule in rules]
        totals = (
            f"{count(self)} numbers in {len(self)} parameters ({', '.join(parts)}); "
            f"{count([row for row in self if row.weight_decay])} decayed; "
            f"{_size(sum(row.state_bytes for row in self))} of state"
        )
        marks = set(map(self._mark, self._rows))
        return [totals, *(f"{x} {text}" for x, text in _MARKS.items() if x in marks), *self._notes]


def _folded(rows: Sequence[Row], mark: str) -> tuple[str, ...]:
    pieces = zip(*(re.split(r"(\d+)", row.name) for row in rows), strict=True)
    first, rates = rows[0], sorted(row.lr for row in rows)
    is_trained = first.rule != FROZEN
    return (
        "".join(map(_span, pieces)),
        str(len(rows)),
        "x".join(map(str, first.shape)) or "()",
        first.role + mark,
        first.layout,
        first.rule,
        "..".join(dict.fromkeys(f"{x:.3g}" for x in (rates[0], rates[-1]))) if is_trained else "-",
        f"{first.weight_decay:.3g}" if first.weight_decay else "-",
        _size(first.state_bytes * len(rows)) if first.state_bytes else "-",
    )


def _span(pieces: Sequence[str]) -> str:
    if len(set(pieces)) == 1:
        return pieces[0]
    numbers = sorted(set(map(int, pieces)))
    steps = {b - a for a, b in itertools.pairwise(numbers)}
    if len(numbers) > 2 and steps == {1}:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    shown = numbers if len(numbers) < 5 else [*numbers[:2], "..", numbers[-1]]
    return f"{{{','.join(map(str, shown))}}}"


def _size(count: int) -> str:
    power = min((max(count, 1).bit_length() - 1) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def explain(spec: SpecLike, model: Any) -> Explanation:
    """Show what a spec does to each parameter of a model, without making an optimizer.

    Use it to check a spec's groups and exclusions, and the size of the optimizer's state. The
    warnings that an optimizer would give about the parameters are printed under the table.
    [Real models](../models.md) explains the table's columns.

    Args:
        spec: A dict, the path of a spec file, the name of a preset or a rule, or a `Spec`.
        model: A torch module, a Keras model, a flax NNX model, or a list, dict or tree of arrays.
            No state is allocated, so a torch model on the `meta` device or the result of
            `jax.eval_shape` works too.

    Returns:
        A sequence with one `Row` for each parameter, which prints as a table. The frozen variables
        of a Keras model are not listed.

    Raises:
        SpecError: The spec is not valid, holds values that JAX is tracing, or does not fit the
            model, as when one of its patterns matches no parameter.
        TypeError: `model` is not a model or a collection of arrays that optiframe knows.
        ValueError: The model has no parameters.

    Examples:
        >>> import optiframe, torch
        >>> spec = {"name": "muon", "weight_decay": {"value": 0.1, "exclude": ["bias", "norm"]}}
        >>> for row in optiframe.explain(spec, torch.nn.Linear(4, 8)):
        ...     print(row.name, row.role, row.rule, row.weight_decay)
        weight kernel muon 0.1
        bias bias adamw 0.0
    """
    spec, model = Spec(spec), list(model) if isinstance(model, Iterator) else model
    if spec.is_traced:
        raise SpecError("explain needs a spec without traced settings.")
    infos, dtypes, untrained = backend.detect(model).describe(model, None)
    if not infos:
        raise ValueError("there are no parameters to explain")
    plan = Plan(spec, infos, dtypes=dtypes)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", OptiframeWarning)
        plan.check_selectors()
    rows = [_row(plan, i, dtypes[i], x.name in untrained) for i, x in enumerate(plan.infos)]
    decisive = {
        x.name for x in plan.infos if checks.that_matter(spec, x) or guessing_outputs(spec, x)
    }
    return Explanation(rows, decisive, [str(x.message).removesuffix(checks.ADVICE) for x in said])


def _row(plan: Plan, index: int, dtype: Any, is_untrained: bool) -> Row:
    info, cohort = plan.infos[index], plan.cohort_of[index]
    told = (info.name, info.shape, info.role, _layout(info), bool(info.doubts))
    if cohort is None or is_untrained:
        return Row(*told, FROZEN, 0.0, 0.0, 0)
    rate = cohort.sources.rate_under({}, plan.nominals)
    decay = nominal(cohort.decay.value) if cohort.decay else 0.0
    width = 8 if "float64" in str(dtype) else 4
    size = sum(
        math.prod(info.shape if slot.shape is None else slot.shape)
        * (ITEM_BYTES[slot.dtype] if slot.dtype else width)
        for name, slot in plan.slots(index).items()
        if name != SAMPLE  # Like the counts, it does not grow with the parameter.
    )
    return Row(*told, cohort.rule.name, float(rate), float(decay), size)


def _layout(info: ParamInfo) -> str:
    """The canonical axes, such as `8 x (out 64, in 16)` for a stack of eight."""
    sizes = list(map(str, info.slice_shape))
    if info.role == "kernel" and not info.bare:
        outputs, inputs, *window = sizes
        sizes = [f"out {outputs}", f"in {inputs}"]
        if window:
            sizes.append(f"window {'x'.join(window)}")
    elif info.canonical_shape == info.shape and not info.stacked:
        return ""
    one = ", ".join(sizes)
    return " x ".join([*map(str, info.stack_shape), f"({one})"]) if info.stacked else one
