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
    name: str
    shape: tuple[int, ...]
    """The shape in which the parameter is stored."""
    role: str
    layout: str
    """The layout in which the rules see the parameter. It is empty if that is the stored one."""
    guessed: bool
    rule: str
    lr: float
    """The rate, or a schedule's peak. The same goes for `weight_decay`."""
    weight_decay: float
    state_bytes: int


class Explanation(Sequence[Row]):
    """A row for every parameter. Only the table folds repeated blocks."""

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
    """Each parameter's role, layout, rule, rate, decay and state size. It prints as a table.

    `model` is whatever `Optimizer` takes. What an optimizer would warn of stands under the table.

    A notebook shows it as HTML, where as in the text `!` marks a guess that the numbers depend on,
    and `?` any other. A row's `layout` is empty if the array is taken as it is stored, and its `lr`
    and `weight_decay` are those after groups and layer decay; of a schedule, the peak. Keras's
    frozen variables are not listed.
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
