"""Plots for the command line."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optiframe.errors import not_installed

_STYLES = ("-", "--", "-.", ":")
_LEAST = 1e-17
"""The value at which a logarithmic axis shows 0."""


class Panel(NamedTuple):
    title: str
    x_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    log: bool = False
    limits: Mapping[str, float] = {}
    """Horizontal lines, by their labels."""


class Bars(NamedTuple):
    title: str
    x_label: str
    lengths: Mapping[str, float]


def save_plot(
    path: str | os.PathLike[str], panels: Sequence[Panel | Bars], usual: Sequence[str] = ()
) -> None:
    """Draw the panels side by side. A label has one style in all, and one entry in the legend.

    The `usual` labels keep their style from one plot to the next.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise not_installed("matplotlib", "plot") from error

    figure = Figure(figsize=(max(4.8 * len(panels), 6.4), 3.8), layout="constrained")
    labels = list(usual)
    legend: dict[str, Any] = {}
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(title=panel.title, xlabel=panel.x_label)
        if isinstance(panel, Bars):
            axes.barh(list(panel.lengths), list(panel.lengths.values()), 0.6, color="gray")
            axes.set_ylim(max(len(panel.lengths), 3) - 0.5, -0.5)
            continue
        for label, values in panel.lines.items():
            if label not in (*labels, panel.title):
                labels.append(label)
            number = labels.index(label) if label in labels else 0
            values = np.maximum(values, _LEAST).tolist() if panel.log else values
            (line,) = axes.plot(panel.x, values, _STYLES[number % len(_STYLES)], color=f"C{number}")
            if label != panel.title:
                legend[label] = line
        for (label, level), style in zip(panel.limits.items(), _STYLES, strict=False):
            legend[label] = axes.axhline(level, color="black", linewidth=0.8, linestyle=style)
        axes.locator_params(axis="x", integer=True)
        axes.set_yscale("log" if panel.log else "linear")
    if legend:
        longest = max(map(len, legend))
        columns = max(int(figure.get_figwidth() * 12 / (longest + 8)), 1)
        figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False
        )
    figure.savefig(path)
