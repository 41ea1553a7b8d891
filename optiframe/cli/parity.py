"""Train one small network on each installed framework, and compare the results."""

import argparse
import dataclasses

import msgspec

from optiframe.parity import measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", help="a spec file, a preset or a rule")
    parser.add_argument("--backend", action="append", help="only this one; may be repeated")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--tolerance", type=float, help="default: 1e-8, or 1e-3 in float32")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the losses and the differences")


def run(args: argparse.Namespace) -> int:
    report = measure(args.spec, args.backend, args.steps, args.dtype, args.tolerance)
    data = {"passed": report.passed, **dataclasses.asdict(report)}
    print(msgspec.json.encode(data).decode() if args.json else report)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.passed else 1
