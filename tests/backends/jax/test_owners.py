"""Each matrix has one owner. JAX fixes its devices at the start, so the checks are scripts."""

import pytest

from support import devices

pytestmark = pytest.mark.long


def test_products_collectives_numbers_and_transformations_on_four_devices(tmp_path):
    devices.launch("jax_owners", tmp_path, JAX_PLATFORMS="cpu")


def test_four_processes_share_the_matrices_and_two_resume(tmp_path):
    devices.launch("jax_processes", tmp_path, JAX_PLATFORMS="cpu")
