import pytest

import optiframe
from support import docstrings

NAMES = [name for name in docstrings.public() if not name.needs_hosts]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.path)
def test_the_docstring_is_whole_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert docstrings.gaps(name) == []
    docstrings.run_example(name)


def test_every_function_and_main_class_of_the_package_has_an_example():
    classes = {"Spec", "Optimizer", "Approximator", "Ensemble", "DecisionTransformer", "Episodes"}
    exported = {name.shown.removeprefix("optiframe."): name for name in NAMES}
    main = [x for x in optiframe.__all__ if x.islower() or x in classes]
    assert [x for x in main if ">>>" not in exported[x].docstring] == []


def test_no_listed_member_is_one_that_mkdocstrings_would_drop_as_inherited():
    options = dict(docstrings.entries())
    for name in NAMES:
        if (own := options.get(name.path, {})) and not own.get("inherited_members"):
            assert set(own.get("members", ())) <= set(vars(name.value)), name.path
