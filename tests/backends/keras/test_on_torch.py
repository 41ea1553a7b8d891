"""The Keras 3 optimizer on torch."""

import pytest

from support import devices


@pytest.mark.long
def test_a_step_waits_for_the_device_only_after_a_write(tmp_path):
    devices.launch("keras_on_torch", tmp_path, KERAS_BACKEND="torch")
