import inspect
import re
import runpy
import subprocess
import sys

import pytest

import optiframe
from support import ROOT, docstrings, pages


@pytest.mark.parametrize("page", pages.pages_with_code(), ids=lambda page: page.name)
def test_the_code_on_the_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pages.run_page(page)
    printed = capsys.readouterr().out
    for language, _, _, text in pages.blocks(page):
        assert language != "text" or text.split() == printed.split()


@pytest.mark.long
def test_the_hogwild_script_makes_one_run(tmp_path):
    ((_, title, _, code),) = pages.blocks(ROOT / "docs/hogwild.md")
    (tmp_path / title).write_text(code)
    assert subprocess.check_output([sys.executable, tmp_path / title], text=True) == "41 updates\n"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_every_page_is_in_the_sites_menu_and_in_a_table_of_pages():
    readme, *others = pages.PAGES
    tables = readme.read_text() + (ROOT / "docs/api.md").read_text().replace("](", "](docs/")
    menu = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    names = [page.relative_to(ROOT / "docs").as_posix() for page in others]
    assert [x for x in names if x not in menu or f"(docs/{x})" not in tables] == []


def test_the_readmes_figures_are_those_of_the_performance_page():
    page = (ROOT / "docs/performance.md").read_text()

    def cells(start):
        return re.search(rf"^\| {re.escape(start)} \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")

    chain = sorted(cells("The chain | Fused and foreach"))
    on_jax = page.partition("| optax's rule or stage |")[2].partition("\n\n")[0]
    assert re.findall(r"\d+\.\d+%?", prose(ROOT / "README.md").partition("## What you get")[2]) == [
        *(chain[0], chain[-1], cells("optiframe, `8bit`")[0]),
        *(cells(f"bfloat16 | {whose}'s AdamW")[-1] for whose in ("optiframe", "torch")),
        *(cells(row)[-1] for row in ("AdamW | Fused", "Under XLA", "AdamW | optax")),
        min(re.findall(r"\d\.\d+", on_jax)),
    ]


def test_the_generated_tables_are_up_to_date():
    rewritten = runpy.run_path(ROOT / "docs/tables.py")["rewritten"]
    assert [x.name for x in pages.PAGES if rewritten(x.read_text()) != x.read_text()] == []


def test_every_attribute_that_a_page_uses_is_in_the_api_reference():
    public = [name for name in docstrings.public() if not name.needs_hosts]
    ours = {
        member
        for cls in filter(inspect.isclass, (name.value for name in public))
        for base in cls.__mro__
        if base.__module__.startswith("optiframe")
        for member in (*vars(base), *inspect.get_annotations(base))
    }
    used = {x for page in pages.PAGES for x in re.findall(r"[\w)\]]\.([a-z]\w+)", page.read_text())}
    listed = {path.rpartition(".")[2] for name in public for path in name.paths()}
    of_others = {"apply", "beta", "decay", "epsilon", "layers"}  # As in `keras.layers`.
    of_others |= {"apply_gradients", "astype", "call"}  # flax's, NumPy's and `jax.export`'s.
    assert (ours & used) - listed == of_others


def test_every_exported_name_is_in_the_api_reference():
    listed = {name.shown for name in docstrings.public()}
    assert [x for x in optiframe.__all__ if f"optiframe.{x}" not in listed] == []
