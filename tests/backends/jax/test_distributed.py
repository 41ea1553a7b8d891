"""Sharded JAX arrays against the single-device run on the whole batch."""

import jax
import orbax.checkpoint as ocp
import pytest

import optiframe
from support import devices
from support.devices.jax_shards import CASES

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return devices.launch("jax_shards", tmp_path_factory.mktemp("jax"), JAX_PLATFORMS="cpu")


@pytest.mark.parametrize(("way", "case"), CASES)
def test_the_run_is_that_of_one_device_and_resumes_on_one(folder, way, case):
    devices.assert_is_the_whole_run(case, folder / f"{way}-{case}-end")
    devices.assert_is_the_whole_run(case, folder / f"{way}-{case}-middle", devices.REST)


def test_the_orbax_checkpoint_resumes_on_one_device(folder, float64, tmp_path):
    tx = optiframe.to_optax(devices.SPECS["lamb"])
    params = jax.device_put(devices.first_params())
    with ocp.StandardCheckpointer() as loader:
        params, state = loader.restore(folder / "orbax", (params, tx.init(params)))
    optiframe.checkpoint.save(tmp_path / "middle", tx, params, state=state, params=True)
    devices.assert_is_the_whole_run("lamb", tmp_path / "middle", devices.REST)
