"""List the rules, schedules, stages, presets and dialects, or describe one of them."""

import argparse
import shutil
import textwrap

from optiframe.base.fields import choose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        help="the rule, schedule, stage, preset or dialect to describe, such as adamw, cosine, "
        "lookahead, gpt2 or keras (default: list all names)",
    )


def run(args: argparse.Namespace) -> int:
    from optiframe import catalog

    kinds, width = catalog.kinds(), min(shutil.get_terminal_size().columns, 100)
    if args.name is None:
        for kind, entries in kinds.items():
            print(textwrap.fill(f"{kind}: {', '.join(entries)}", width, subsequent_indent="  "))
        print("\nFor the equations and options of one, run: optiframe list NAME")
        return 0
    name = choose(
        args.name, dict.fromkeys(x for entries in kinds.values() for x in entries), "name"
    )
    found = [(kind, entries[name]) for kind, entries in kinds.items() if name in entries]
    print("\n\n".join(f"{name} ({kind[:-1]})\n\n{catalog.described(x)}" for kind, x in found))
    return 0
