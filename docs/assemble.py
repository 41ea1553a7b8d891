"""Gathers the site's pages in `build/pages`, from files that are written for the repository.

The pages link to files outside `docs/`. Each such file gets a page, and the links follow it there.
Any other link that leaves `docs/` stays as it is, so the site's build reports it as broken.
"""

import posixpath
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build/pages"
EXAMPLES = {f"examples/{path.name}": path for path in sorted(ROOT.glob("examples/*.py"))}
PRESETS = {f"specs/{path.name}": path for path in sorted(ROOT.glob("specs/*.yaml"))}
IN_SITE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "specs": "specs/index.md",
    "specs/schema.json": "specs/schema.json",
    **{name: f"specs/index.md#{path.stem}" for name, path in PRESETS.items()},
    **{name: name.removesuffix(".py") + ".md" for name in EXAMPLES},
}
"""For a path outside `docs/`, where the site has it."""


def in_site(name):
    return IN_SITE.get(name, name.removeprefix("docs/"))


def for_the_site(name):
    """The page's text, with links that lead to where the site has their targets."""

    def followed(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link[1]))
        if target not in IN_SITE and not target.startswith("docs/"):
            return link[0]
        return f"]({posixpath.relpath(in_site(target), posixpath.dirname(in_site(name)) or '.')}"

    # A fence's `env` tells the tests where to run it, and would keep the fence from rendering.
    text = re.sub(r"^(```.*) env=\w+", r"\1", (ROOT / name).read_text("utf-8"), flags=re.MULTILINE)
    return re.sub(r"\]\(([\w./-]+)(?=[#)])", followed, text)


def fenced(language, path):
    return f"```{language}\n{path.read_text('utf-8')}```\n"


def write(name, text):
    path = PAGES / in_site(name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    manual = (path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
    for name in ("README.md", "CHANGELOG.md", *manual):
        write(name, for_the_site(name))
    for name, path in EXAMPLES.items():
        write(name, f"# `{name}`\n\n{fenced('python', path)}")
    presets = (f"## `{path.stem}`\n\n{fenced('yaml', path)}" for path in PRESETS.values())
    write("specs", "\n".join(["# The presets' files\n", *presets]))
    write("specs/schema.json", (ROOT / "specs/schema.json").read_text("utf-8"))


if __name__ == "__main__":
    main()
