"""Print what an optimizer does in one update, in order, with the settings of each part."""

import argparse
import json
from typing import Any

import numpy as np
from msgspec.structs import asdict

from optiframe.base.ops import NUMPY
from optiframe.base.plotting import Panel, save_plot
from optiframe.plan.plan import Plan
from optiframe.schedules import Clock
from optiframe.schedules.base import Auto
from optiframe.solvers import Solver
from optiframe.spec import Spec
from optiframe.spec.settings import Setting
from optiframe.spec.spec import with_schedules
from optiframe.stages.base import defines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "spec",
        help="the optimizer to show: a spec file, another library's config file, or the name of a "
        "preset or a rule",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the whole spec as JSON (default: print the parts of an update as text)",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="draw the learning rate and every other scheduled setting in this image file "
        "(default: no plot)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        help="the number of steps that the plot covers, which needs --plot "
        "(default: enough to show each schedule)",
    )


def run(args: argparse.Namespace) -> int:
    from optiframe.dialects.incoming import read_any

    spec = read_any(args.spec).spec
    if args.steps is not None and (args.steps < 1 or not args.plot):
        raise ValueError("--steps takes a number >= 1, and needs --plot")
    print(json.dumps(spec.to_dict(), indent=2) if args.json else _chain(spec))
    if args.plot:
        length = args.steps or 1000
        spec = with_schedules(spec, lambda x: x.of(length).sized if isinstance(x, Auto) else x)
        drawn = (x for x in Plan(spec, []).settings.values() if x.is_scheduled or x.key == "lr")
        save_plot(args.plot, [_panel(setting, args.steps) for setting in drawn])
    return 0


def _chain(spec: Spec) -> str:
    data, rule = spec.to_dict(), spec.rule.to_data()
    names = [stage.key for stage in spec.stages()]
    later = [stage.key for stage in spec.stages() if defines(stage, "change")]
    loops = [x.key for x in spec.stages()[::-1] if isinstance(x, Solver) and x.key not in later]
    later += [stage.key for stage in spec.stages() if defines(stage, "after_rule")]
    earlier = [name for name in names if name not in (*later, *loops)]
    earlier.insert(1 if spec.accumulate > 1 else 0, "on_nonfinite")
    earlier = loops + earlier
    stages = {name: data[name] for name in earlier} | {rule.pop("name"): rule or "no options"}
    stages |= {name: data[name] for name in later}
    rows = [(f"{number}. {name}", value) for number, (name, value) in enumerate(stages.items(), 1)]
    rows += [
        ("lr", data["lr"]),
        ("max_skips", spec.max_skips),
        ("count", spec.count),
        ("precision", asdict(spec.precision)),
    ]
    if spec.layer_decay:
        rows.append(("layer_decay", data["layer_decay"]))
    rows += [("group", group) for group in data["groups"]]
    rows += [("parameters", said) for said in data["parameters"]]
    if spec.tensors != "by_layer":
        rows.append(("tensors", spec.tensors))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {_text(value, top=True)}" for label, value in rows)


def _text(value: Any, top: bool = False) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(
            f"{key}: {_text(item)}" for key, item in value.items() if item is not None
        )
        return pairs if top else f"{{{pairs}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _panel(setting: Setting, steps: int | None) -> Panel:
    name, value = setting.key, setting.value
    length = max(
        getattr(value, "steps", 0),
        8 * getattr(value, "period", 0),
        8 * getattr(value, "step_size_up", 0),
        2 * max(getattr(value, "boundaries", ()), default=0),
        2 * getattr(value, "warmup_steps", 0),
    )
    counts = np.unique(np.linspace(0, steps or max(1.1 * length, 100), 1000).astype(int)).tolist()

    def at(count: int) -> float:
        return float(setting.at(NUMPY, Clock(count)))

    return Panel(name, setting.unit, counts, {name: list(map(at, counts))})
