"""Plots for the command line."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optiframe.errors import not_installed

_STYLES = ("-", "--", "-.", ":")


class Panel(NamedTuple):
    title: str
    x_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    log: bool = False
    limits: Mapping[str, float] = {}
    """Levels to mark."""


class Bars(NamedTuple):
    title: str
    x_label: str
    lengths: Mapping[str, float]


def save_plot(path: str | os.PathLike[str], panels: Sequence[Panel | Bars]) -> None:
    """A label has one look in all panels, and one entry in the legend below them."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise not_installed("matplotlib", "plot") from error

    figure = Figure(figsize=(max(4.8 * len(panels), 6.4), 3.8), layout="constrained")
    looks: dict[str, dict[str, str]] = {}
    legend: dict[str, Any] = {}
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(title=panel.title, xlabel=panel.x_label)
        if isinstance(panel, Bars):
            axes.barh(list(panel.lengths), list(panel.lengths.values()), 0.6, color="gray")
            axes.set_ylim(max(len(panel.lengths), 3) - 0.5, -0.5)
            continue
        for label, values in panel.lines.items():
            look = {"color": f"C{len(looks)}", "linestyle": _STYLES[len(looks) % len(_STYLES)]}
            (line,) = axes.plot(
                panel.x, values, **look if label == panel.title else looks.setdefault(label, look)
            )
            legend |= {} if label == panel.title else {label: line}
        for label, level in panel.limits.items():
            legend[label] = axes.axhline(level, color="black", linewidth=0.8)
        axes.set_yscale("log" if panel.log else "linear")
    if legend:
        longest = max(map(len, legend))
        columns = max(int(figure.get_figwidth() * 12 / (longest + 8)), 1)
        figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False
        )
    figure.savefig(path)
