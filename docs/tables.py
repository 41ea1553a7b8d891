"""Rewrites the manual's tables of rules, schedules, stages and dialects from the code.

Each stands between `<!-- name -->` and `<!-- end -->`. Run `python docs/tables.py`.
"""

import inspect
import re
from pathlib import Path

from optiframe import catalog
from optiframe.dialects.libraries import torch_schedulers
from optiframe.rules.adam import MomentRule
from optiframe.schedules import Schedule

KINDS = catalog.kinds()


def table(head, rows):
    """Names whose other cells are equal share a row."""
    merged = {}
    for name, *cells in rows:
        merged.setdefault(tuple(cells), []).append(f"`{name}`")
    lines = [head, ["---"] * len(head), *([", ".join(x), *cells] for cells, x in merged.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines).replace("| --- ", "|---")


def code(options):
    return f"`{', '.join(options)}`" if options else ""


def rules():
    def options(cls):
        if issubclass(cls, MomentRule) and cls.name not in ("adam", "adamw"):
            return f"adam's {code(catalog.options(cls, [MomentRule]))}".replace("s `", "s, `")
        return code(catalog.options(cls))

    rows = (
        (name, catalog.shown(cls.default_lr), options(cls)) for name, cls in KINDS["rules"].items()
    )
    return table(["Rule", "`lr`", "Options"], rows)


def schedules():
    def value(cls):
        return " ".join(inspect.cleandoc(cls.__doc__).partition("\n\n")[0].split())

    rows = (
        (name, code(catalog.options(cls, [Schedule])), value(cls))
        for name, cls in KINDS["schedules"].items()
    )
    return table(["`schedule`", "Keys", "Value"], rows)


def stages():
    rows = (
        (key, code(catalog.options(cls)))
        for key, cls in KINDS["stages"].items()
        if key not in ("accumulate", "maximize", "clip_value")
    )
    return table(["Key", "Settings"], rows)


def dialects():
    rows = ((name, ", ".join(dialect.entries)) for name, dialect in KINDS["dialects"].items())
    return table(["`dialect`", "Names"], rows)


def dialect_schedules():
    names = {
        name: [*KINDS["dialects"][name].schedules] for name in ("keras", "keras2", "tfa", "optax")
    }
    of_torch = [*torch_schedulers.SCHEDULERS, *torch_schedulers.CYCLES]
    rows = ((name, ", ".join(x)) for name, x in ({"torch": of_torch} | names).items())
    return table(["`dialect`", "Schedules"], rows)


def rewritten(text):
    def one(found):
        return f"<!-- {found[1]} -->\n{globals()[found[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- (?!end)(\w+) -->.*?<!-- end -->", one, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(rewritten(page.read_text()))
