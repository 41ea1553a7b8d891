"""Train one small network on each installed framework, and compare the results."""

import argparse
import dataclasses
import json

import numpy as np

from optiframe.base.plotting import Panel, save_plot
from optiframe.parity import measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", help="a spec file, a preset or a rule")
    parser.add_argument("--backend", action="append", help="only this one; may be repeated")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--tolerance", type=float, help="default: 1e-8, or 1e-3 in float32")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the losses")


def run(args: argparse.Namespace) -> int:
    report = measure(args.spec, args.backend, args.steps, args.dtype, args.tolerance)
    if args.json:
        text = json.dumps({"passed": report.passed, **dataclasses.asdict(report)})
        print(json.dumps(json.loads(text, parse_constant=lambda _: None)))  # JSON has no NaN.
    else:
        print(report)
    if args.plot:
        steps, reference = range(args.steps), np.array(report.losses["numpy"])
        gaps = {
            n: np.maximum(abs(report.losses[n] - reference), 1e-17).tolist()
            for n in report.differences
        }
        panels = [
            Panel("loss", "step", steps, report.losses),
            Panel("distance from the reference's loss", "step", steps, gaps, log=True),
        ]
        save_plot(args.plot, panels)
    return 0 if report.passed else 1
