"""Line plots for the command line."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optiframe.errors import not_installed


class Panel(NamedTuple):
    title: str
    x_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    log: bool = False


def save_plot(path: str, panels: Sequence[Panel]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise not_installed("matplotlib", "plot") from error

    figure = Figure(figsize=(4.8 * len(panels), 3.4), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for number, (label, values) in enumerate(panel.lines.items()):
            axes.plot(panel.x, values, ("-", "--", "-.", ":")[number % 4], label=label)
        axes.set(title=panel.title, xlabel=panel.x_label, yscale="log" if panel.log else "linear")
        if list(panel.lines) != [panel.title]:
            axes.legend()
    figure.savefig(path)
