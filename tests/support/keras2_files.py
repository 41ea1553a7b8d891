"""What the second release saved of a Keras 2 optimizer by the rarer routes.

`python -m support.keras2_files` records the files with the optiframe that it imports. Those in
`FOLDER` come from commit f617c4d, and are never recorded again.
"""

import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa
from tensorflow import keras

import optiframe
from support import release

FOLDER = release.SECOND_FOLDER / "keras2"
SPEC = {"name": "nadam", "lr": 0.1, "on_nonfinite": "ignore"}
WRAPPERS = {"lookahead.h5": tfa.optimizers.Lookahead, "average.h5": tfa.optimizers.MovingAverage}
RESAVED = release.RUNS["keras2-checkpoint"]
"""The first release's run, which the second loaded and saved again without a step."""


def model_with(wrap=lambda optimizer: optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")])
    model.set_weights([np.cos(np.arange(6)).reshape(3, 2), np.ones(2)])
    model.compile(wrap(optiframe.to_keras(SPEC, legacy=True)), "mse")
    return model


def trained(model, steps):
    for _ in range(steps):
        model.train_on_batch(release.X, release.Y)
    return release.flat(model.get_weights())


def stepped(optimizer, variables):
    for _ in range(3):
        optimizer.apply_gradients([(tf.sin(x), x) for x in variables])
    return release.flat(variables)


def built_checkpoint():
    run = RESAVED.start()
    run.optimizer.build(list(run.params.values()))
    return run


def record():
    FOLDER.mkdir(exist_ok=True)
    ends = {}
    for name, wrap in WRAPPERS.items():
        trained(model := model_with(wrap), 4)
        model.save(FOLDER / name)
        ends[name] = trained(model, 4).tolist()

    trained(model := model_with(), 4)
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        shutil.copytree(Path(folder) / "variables", FOLDER / "saved-model")
    variables = [tf.Variable(x) for x in model.get_weights()]
    optimizer = optiframe.to_keras(SPEC, legacy=True)  # One that has stepped could not be pickled.
    optimizer.build(variables)
    optimizer.set_weights(model.optimizer.get_weights())
    (FOLDER / "built.pickle").write_bytes(pickle.dumps((optimizer, variables)))
    ends["built.pickle"] = stepped(optimizer, variables).tolist()
    ends["saved-model"] = trained(model, 4).tolist()
    release.write_json(FOLDER / "results.json", ends)

    run = built_checkpoint()
    run.read(str(release.FOLDER / "keras2-checkpoint" / "saved"))
    run.write(str(FOLDER / "resaved" / "saved"))


if __name__ == "__main__":
    record()
