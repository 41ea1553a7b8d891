"""Runs the code on a Markdown page, top to bottom, in the current folder.

- A `python` block is executed; a page's blocks share their variables.
- A block whose fence has `title="name"` is written to that file instead.
- In an `sh` block, each line that starts with `optiframe ` is run and must succeed.
- A fence with `env=hosts`, `env=legacy` or `env=gpu` is run only by that environment's tests.
"""

import re
import shlex
import sys
import types
from pathlib import Path

import support
from optiframe.cli import main

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)([^\n]*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, env="main"):
    text = page.read_text()
    for match in BLOCK.finditer(text):
        language, rest, code = match.groups()
        attributes = dict(item.split("=") for item in shlex.split(rest))
        if attributes.get("env", "main") == env:
            yield language, attributes.get("title"), text.count("\n", 0, match.start(3)), code


def pages_with_code(env="main"):
    return [page for page in PAGES if any(block[0] == "python" for block in blocks(page, env))]


def run_page(page, env="main"):
    module = sys.modules["page"] = types.ModuleType("page")  # Pickle looks classes up by module.
    with support.precision(32), support.registries():
        for language, title, line, code in blocks(page, env):
            if title:
                Path(title).write_text(code)
            elif language == "python":
                exec(compile("\n" * line + code, str(page), "exec"), module.__dict__)
            elif language == "sh":
                for command in code.splitlines():
                    if command.startswith("optiframe "):
                        assert main(shlex.split(command, comments=True)[1:]) == 0, command
