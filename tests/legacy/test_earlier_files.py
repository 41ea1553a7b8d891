"""The rarer routes by which the second release saved a Keras 2 optimizer."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow_addons as tfa
from tensorflow import keras

from optiframe import CheckpointError, to_keras
from support import keras2_files as files
from support import release

RESULTS = release.results(files.FOLDER)


@pytest.mark.parametrize("name", files.WRAPPERS)
def test_an_h5_file_brings_the_state_inside_an_addons_wrapper(name):
    before = dict(vars(tfa.optimizers.Lookahead))
    model = keras.models.load_model(files.FOLDER / name)
    np.testing.assert_allclose(files.trained(model, 4), RESULTS[name], atol=1e-6)
    assert vars(tfa.optimizers.Lookahead) == before
    again = files.model_with(files.WRAPPERS[name])
    files.trained(again, 1)
    again.optimizer.set_weights(model.optimizer.get_weights())
    assert again.optimizer._optimizer.metrics["step"] == 8


def test_a_wrapper_refuses_the_state_of_another_rule():
    files.trained(source := files.model_with(tfa.optimizers.Lookahead), 1)
    target = files.model_with(lambda _: tfa.optimizers.Lookahead(to_keras("adam", legacy=True)))
    files.trained(target, 2)
    with pytest.raises(CheckpointError):
        target.optimizer.set_weights(source.optimizer.get_weights())
    assert target.optimizer._optimizer.metrics["step"] == 2


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_restored_optimizer_is_not_copied_without_its_slots(duplicate):
    run = files.RESAVED.load(release.SECOND_FOLDER / "keras2-checkpoint")
    with pytest.raises(RuntimeError, match="build"):
        duplicate(run.optimizer)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_saved_models_variables_bring_the_carried_scalars(is_built):
    files.trained(model := files.model_with(), int(is_built))
    model.load_weights(str(files.FOLDER / "saved-model" / "variables")).expect_partial()
    np.testing.assert_allclose(files.trained(model, 4), RESULTS["saved-model"], atol=1e-6)


def test_a_pickle_goes_on_and_can_be_pickled_after_a_step():
    run = pickle.loads((files.FOLDER / "built.pickle").read_bytes())
    np.testing.assert_allclose(files.stepped(*run), RESULTS["built.pickle"], atol=1e-6)
    np.testing.assert_array_equal(
        files.stepped(*pickle.loads(pickle.dumps(run))), files.stepped(*run)
    )


@pytest.mark.parametrize("start", [files.RESAVED.start, files.built_checkpoint])
def test_a_checkpoint_of_format_1_that_was_saved_again_without_a_step_goes_on(start):
    (run := start()).read(str(files.FOLDER / "resaved" / "saved"))
    files.RESAVED.train(run, release.AFTER)
    expected = release.results()["keras2-checkpoint"]
    np.testing.assert_allclose(files.RESAVED.result(run), expected, atol=1e-12)
