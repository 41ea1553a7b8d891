"""The documentation and the example that need the hosts."""

import runpy

import pytest

import support
from support import pages


@pytest.mark.parametrize("page", pages.pages_with_code("hosts"), ids=lambda page: page.name)
def test_the_code_on_the_page_runs(page):
    pages.run_page(page, "hosts")


def test_ppo_learns_cartpole_with_ranger():
    before, after = runpy.run_path(support.ROOT / "examples/cartpole_sb3.py")["main"]()
    assert before < 50 and after > 300
