"""The rows of `explain`, and how they look in a terminal and in a notebook."""

import html
import itertools
import math
import re
import textwrap
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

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
    """As it is stored."""
    role: str
    layout: str
    """How the rules see it; empty if that is as it is stored."""
    guessed: bool
    rule: str
    lr: float
    """Of a schedule, the peak. So for the decay."""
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
        lines = [_HEADS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.rjust if head in _ON_THE_RIGHT else str.ljust for head in _HEADS]
        table = [
            "  ".join(pad(x, width) for pad, x, width in zip(pads, line, widths, strict=True))
            for line in lines
        ]
        table.insert(1, "-" * len(table[0]))
        footer = [
            textwrap.fill(x, 100, break_long_words=False, break_on_hyphens=False)
            for x in self._footer()
        ]
        return "\n".join([*table, table[1], *footer])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if head in _ON_THE_RIGHT else "left" for head in _HEADS)
            inside = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(inside)}</tr>"

        body = "".join(line("td", cells) for cells in self._cells())
        footer = "".join(f"<p>{html.escape(text)}</p>" for text in self._footer())
        return f"<table><thead>{line('th', _HEADS)}</thead><tbody>{body}</tbody></table>{footer}"

    def _mark(self, row: Row) -> str:
        return "!" if row.name in self._decisive and row.rule != FROZEN else "?" * row.guessed

    def _cells(self) -> list[tuple[str, ...]]:
        """Rows fold if they differ only in the numbers in their names, and in their rates."""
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
