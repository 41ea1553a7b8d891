"""The remainders of 16-bit weights in the frameworks' own files, and in files that lack them."""

import pickle

import numpy as np
import pytest

from optiframe import CheckpointError, OptiframeWarning
from support import half_runs, make

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")
NAMES = [name for name in half_runs.RUNS if not name.startswith("keras2")]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", ["format-1", pytest.param("format-2", marks=pytest.mark.long)])
def test_a_run_that_was_saved_without_remainders_goes_on_with_them(folder, name):
    assert half_runs.resumed(name, folder) == half_runs.END


@pytest.mark.parametrize("name", NAMES)
def test_a_file_holds_the_remainder(name, tmp_path):
    assert half_runs.interrupted(name, tmp_path) == half_runs.MOVED


def test_a_pickled_optax_state_warns_until_it_has_room_for_remainders():
    run = half_runs.OptaxPickle()
    run.start()
    run.state = pickle.loads((half_runs.FOLDER / "format-1/optax.pickle").read_bytes())
    with pytest.warns(OptiframeWarning, match="tx.migrate"):
        assert run.train(half_runs.AFTER) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"remainder_of": "float8"}, "is for 'float8'"),
        ({"slots": {"weight_remainder": np.array([0.5])}}, "16-bit whole numbers"),
        ({"slots": {"weight_remainder": np.array([40000])}}, "16-bit whole numbers"),
        ({"slots": {"weight_remainder": np.zeros(2, np.int16)}}, r"saved with shape \(2,\)"),
        ({"slots": {}}, "remainder"),
    ],
)
def test_a_damaged_remainder_is_refused(change, message):
    saved = make("torch", "sgd", {"w": [1]}, "bfloat16").state_dict(params=True)
    saved["params"]["w"] |= change
    optimizer = make("torch", "sgd", {"w": [5]}, "bfloat16")
    with pytest.raises(CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    assert optimizer.params["w"] == 5
