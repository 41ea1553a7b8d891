import pytest

from support import recording


@pytest.mark.parametrize("library", ["keras2", "tfa"])
def test_the_recording_script_gives_the_files(library):
    recording.assert_reproduces(library)
