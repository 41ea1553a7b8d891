"""The documentation and the example that need TF-Agents."""

import runpy

import support
from support import pages


def test_the_manuals_tf_agents_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.run_page(support.ROOT / "docs/other-hosts.md", "legacy")
    assert (tmp_path / "policy/saved_model.pb").exists()  # A page without such code runs too.


def test_ppo_learns_cartpole_with_ranger():
    before, after = runpy.run_path(support.ROOT / "examples/cartpole_tf_agents.py")["main"]()
    assert before < 50 and after > 300
