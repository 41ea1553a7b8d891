import os

import pytest

os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """Hosts write logs and checkpoints to the current folder."""
    monkeypatch.chdir(tmp_path)
