"""Train a small network on each installed framework, and check it against the NumPy reference."""

import argparse
import dataclasses

import msgspec

from optiframe.parity import measure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "spec", help="the optimizer to check: a spec file, or the name of a preset or a rule"
    )
    parser.add_argument(
        "--backend",
        action="append",
        help="a framework to check, such as torch, keras or jax. Repeat the flag for several "
        "(default: every installed framework)",
    )
    parser.add_argument(
        "--steps", type=int, default=100, help="the number of training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype",
        choices=["float64", "float32"],
        default="float64",
        help="the dtype in which the frameworks train (default: %(default)s)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the largest gap from the reference's weights that passes, as a share of the distance "
        "that they travelled (default: 1e-8 in float64 and 1e-3 in float32, or more for a rule "
        "that amplifies rounding errors)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print the report as JSON (default: print it as text)"
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="draw the losses and the gaps in this image file (default: no plot)",
    )


def run(args: argparse.Namespace) -> int:
    report = measure(args.spec, args.backend, args.steps, args.dtype, args.tolerance)
    data = {"passed": report.passed, **dataclasses.asdict(report)}
    print(msgspec.json.encode(data).decode() if args.json else report)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.passed else 1
