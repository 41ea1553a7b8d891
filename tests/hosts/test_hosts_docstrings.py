import pytest

from support import docstrings

NAMES = [name for name in docstrings.public() if name.needs_hosts]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name.path)
def test_the_docstring_is_whole_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert docstrings.gaps(name) == []
    docstrings.run_example(name)
