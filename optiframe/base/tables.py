"""A table as text for a terminal, and as HTML for a notebook."""

import html
from collections.abc import Container, Sequence

Lines = Sequence[Sequence[str]]


def as_text(heads: Sequence[str], cells: Lines, on_the_right: Container[str]) -> list[str]:
    """The heads, a rule, and a line for each row."""
    lines = [heads, *cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if head in on_the_right else str.ljust for head in heads]
    first, *rest = (
        "  ".join(pad(x, width) for pad, x, width in zip(pads, line, widths, strict=True))
        for line in lines
    )
    return [first, "-" * len(first), *rest]


def as_html(heads: Sequence[str], cells: Lines, on_the_right: Container[str]) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        sides = ("right" if head in on_the_right else "left" for head in heads)
        inside = (
            f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'
            for side, text in zip(sides, texts, strict=True)
        )
        return f"<tr>{''.join(inside)}</tr>"

    body = "".join(line("td", texts) for texts in cells)
    return f"<table><thead>{line('th', heads)}</thead><tbody>{body}</tbody></table>"
