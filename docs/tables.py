"""Rewrites the parts of the manual that list rules, schedules, stages, dialects and commands.

Each stands between `<!-- name -->` and `<!-- end -->`. Run `python docs/tables.py`.
"""

import argparse
import inspect
import re
from pathlib import Path

from optiframe import catalog, cli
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


def equations():
    """Each docstring stands once, so a class links to those that it builds on."""

    def section(kind):
        names = {cls: name for name, cls in KINDS[kind].items()}
        shared = (base for cls in names for base in catalog.lineage(cls) if base not in names)
        names |= {base: base.__name__ for base in shared if kind == "rules"}
        yield f"## {kind.capitalize()}"
        for cls, name in names.items():
            own, *bases = catalog.lineage(cls)
            yield f"### `{name}`\n\n```text\n{inspect.cleandoc(own.__doc__)}\n```"
            if links := [f"[`{names[x]}`](#{names[x].lower()})" for x in bases if x in names]:
                yield f"`{name}` builds on {' and '.join(links)}."
            if name in KINDS["rules"] and cls.decay_mode:
                decay = f"{catalog.shown(cls.default_decay)} by default, in the mode"
                yield f"Its `weight_decay` is {decay} `{cls.decay_mode}`."

    return "\n\n".join(part for kind in ("rules", "stages", "schedules") for part in section(kind))


def commands():
    def row(action):
        shown = argparse.HelpFormatter("")._format_action_invocation(action)
        return shown, action.help % vars(action)

    def section(name, module):
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        arguments = table(["Argument", "Meaning"], map(row, parser._actions))
        return f"## `optiframe {name}`\n\n{inspect.cleandoc(module.__doc__)}\n\n{arguments}"

    return "\n\n".join(section(name, module) for name, module in cli.subcommands().items())


def rewritten(text):
    def one(found):
        # Python-Markdown ends a table only at a blank line.
        return f"<!-- {found[1]} -->\n\n{globals()[found[1]]()}\n\n<!-- end -->"

    return re.sub(r"<!-- (?!end)(\w+) -->.*?<!-- end -->", one, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in Path(__file__).parent.rglob("*.md"):
        page.write_text(rewritten(page.read_text()))
