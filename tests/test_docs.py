import inspect
import re
import runpy

import pytest

import optiframe
from support import ROOT, pages


@pytest.mark.parametrize("page", pages.pages_with_code(), ids=lambda page: page.name)
def test_the_code_on_the_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pages.run_page(page)
    printed = capsys.readouterr().out
    for language, _, _, text in pages.blocks(page):
        assert language != "text" or text.split() == printed.split()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_readme_leads_to_every_page():
    readme, *others = pages.PAGES
    assert [x.name for x in others if f"(docs/{x.name})" not in readme.read_text()] == []


def test_the_generated_tables_are_up_to_date():
    rewritten = runpy.run_path(ROOT / "docs/tables.py")["rewritten"]
    assert [x.name for x in pages.PAGES if rewritten(x.read_text()) != x.read_text()] == []


def test_every_attribute_that_a_page_uses_is_in_the_api_reference():
    import optiframe_jax.optimizer
    import optiframe_keras
    import optiframe_torch
    from optiframe import approximators, parity, schedulers, transformer
    from optiframe.compare.report import Comparison, Finding

    modules = optiframe, approximators, parity, schedulers, transformer
    classes = [getattr(x, name) for x in modules for name in x.__all__]
    classes += [optiframe_torch.Optimizer, optiframe_keras.Optimizer, Comparison, Finding]
    classes += [optiframe_jax.optimizer.Transformation]
    on_rules_md = optiframe.Rule, optiframe.Ops
    ours = {
        name
        for cls in filter(inspect.isclass, classes)
        for base in cls.__mro__
        if base.__module__.startswith("optiframe") and not issubclass(base, on_rules_md)
        for name in (*vars(base), *inspect.get_annotations(base))
    }
    used = {x for page in pages.PAGES for x in re.findall(r"[\w)\]]\.([a-z]\w+)", page.read_text())}
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    of_others = {"apply", "beta", "decay", "epsilon", "layers"}  # As in `keras.layers`.
    assert (ours & used) - listed == of_others
