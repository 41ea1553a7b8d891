"""MirroredStrategy against the single-device run on the whole batch."""

import numpy as np
import pytest
import tensorflow as tf

import optiframe
from optiframe.base.trees import flatten
from support import devices
from support.devices import tf_replicas

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return devices.launch("tf_replicas", tmp_path_factory.mktemp("tf"), KERAS_BACKEND="tensorflow")


@pytest.mark.parametrize(("library", "case"), tf_replicas.CASES)
def test_the_run_is_that_of_one_device_and_resumes_on_one(folder, library, case):
    devices.assert_is_the_whole_run(case, folder / f"{library}-{case}-end")
    devices.assert_is_the_whole_run(case, folder / f"{library}-{case}-middle", devices.REST)


@pytest.mark.parametrize(("library", "case"), tf_replicas.CASES)
def test_tensorflows_checkpoint_resumes_on_one_device(folder, library, case, tmp_path):
    model, optimizer = tf_replicas.build(library, case)
    saved = tf.train.Checkpoint(model=model, optimizer=optimizer)
    saved.read(str(folder / f"{library}-{case}-tf")).assert_existing_objects_matched()
    optiframe.checkpoint.save(tmp_path / "middle", optimizer, model, params=True)
    devices.assert_is_the_whole_run(case, tmp_path / "middle", devices.REST)


@pytest.mark.parametrize("library", tf_replicas.LIBRARIES)
def test_fit(folder, library):
    found = flatten(devices.single_device("adamw", path=folder / f"{library}-fit").params)
    for name, value in flatten(devices.single_device("adamw", [0, 0, 0]).params).items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-9)


@pytest.mark.parametrize("library", tf_replicas.LIBRARIES)
def test_a_model_may_be_split_over_devices(folder, library):
    devices.assert_is_the_whole_run("adamw", folder / f"{library}-split")
