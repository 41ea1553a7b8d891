"""bfloat16 runs that were saved before weights had remainders.

`python -m support.half_runs FOLDER RUN ...` records them with the optiframe that it imports. Those
in `tests/data/uncompensated` are from 1c0c351 (format 1) and e308631 (format 2).

Each step is too small to move a weight of 1. After saving the gradient is 0, so the weight gets to
`END` only if the momentum is restored and the steps add up.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import optiframe
import support

FOLDER = support.ROOT / "tests/data/uncompensated"
SPEC = {"name": "sgd", "lr": 1e-3, "momentum": 0.9}
BEFORE, AFTER = [1.0, 1.0], [0.0] * 16
END = round((1 - 1.9e-3 * sum(0.9**n for n in range(1, 17))) * 256) / 256
MOVED = 1 - 2**-8


class Portable:
    needs = "torch"

    def start(self):
        self.optimizer = support.make(self.needs, SPEC, {"w": [1.0]}, "bfloat16")

    def train(self, grads):
        return support.run(self.optimizer, [{"w": [g]} for g in grads])["w"].item()

    def save(self, path):
        self.optimizer.save(path, params=True)

    def load(self, path):
        self.optimizer.load(path)


class TorchStateDict(Portable):
    def save(self, path):
        sys.modules["torch"].save(self.optimizer.native.state_dict(), path)

    def load(self, path):
        self.optimizer.native.load_state_dict(sys.modules["torch"].load(path))


class TorchPickle(Portable):
    def save(self, path):
        path.write_bytes(pickle.dumps(self.optimizer))

    def load(self, path):
        self.optimizer = pickle.loads(path.read_bytes())


class KerasWeights:
    """Keras 2's arrays by position, as in a `.weights.h5` file."""

    needs = "keras"

    def start(self):
        self.weight = support.native("keras", [1.0], "bfloat16")
        self.optimizer = optiframe.to_keras(SPEC, legacy=True)
        self.optimizer.build([self.weight])

    def train(self, grads):
        for g in grads:
            grad = support.native("keras", [g], "bfloat16") * 1
            self.optimizer.apply_gradients([(grad, self.weight)])
        return support.to_numpy(self.weight).item()

    def save(self, path):
        self.optimizer.save_own_variables(store := {})
        path.write_bytes(pickle.dumps({name: np.array(x) for name, x in store.items()}))

    def load(self, path):
        self.optimizer.load_own_variables(pickle.loads(path.read_bytes()))


class KerasCheckpoint(KerasWeights):
    def checkpoint(self):
        import tensorflow as tf

        return tf.train.Checkpoint(weight=self.weight, optimizer=self.optimizer)

    def save(self, path):
        self.checkpoint().write(str(path))

    def load(self, path):
        self.checkpoint().read(str(path)).expect_partial()


class KerasModel(KerasWeights):
    def start(self):
        import keras

        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="bfloat16")
        self.model = keras.Sequential([keras.Input((1,)), layer])
        self.model.compile(optiframe.to_keras(SPEC), "mse")
        self.keras = keras

    def train(self, grads):
        (weight,) = self.model.trainable_variables
        for g in grads:
            self.model.optimizer.apply([self.keras.ops.full((1, 1), g, "bfloat16")], [weight])
        return support.to_numpy(weight).item()

    def save(self, path):
        self.model.save(path)

    def load(self, path):
        self.model = self.keras.saving.load_model(path)


class Flax:
    needs = "jax"

    def start(self):
        self.params = {"w": support.native("jax", [1.0], "bfloat16")}
        self.tx = optiframe.to_optax(SPEC)
        self.state = self.tx.init(self.params)

    def train(self, grads):
        import jax
        import optax

        update = jax.jit(self.tx.update)
        for g in grads:
            grad = {"w": support.native("jax", [g], "bfloat16")}
            updates, self.state = update(grad, self.state, self.params)
            self.params = optax.apply_updates(self.params, updates)
        return float(self.params["w"][0])

    def save(self, path):
        from flax import serialization

        path.write_bytes(serialization.to_bytes(self.state))

    def load(self, path):
        from flax import serialization

        self.state = serialization.from_bytes(self.state, path.read_bytes())


class OptaxPickle(Flax):
    def save(self, path):
        path.write_bytes(pickle.dumps(self.state))

    def load(self, path):
        self.state = self.tx.migrate(pickle.loads(path.read_bytes()), self.state)


RUNS = {
    "portable.safetensors": Portable,
    "torch.pt": TorchStateDict,
    "torch.pickle": TorchPickle,
    "keras3.keras": KerasModel,
    "optax.msgpack": Flax,
    "optax.pickle": OptaxPickle,
    "keras2.pickle": KerasWeights,
    "keras2-checkpoint": KerasCheckpoint,
}


def resumed(name, folder):
    """The weight at the end of a saved run."""
    run = RUNS[name]()
    run.start()
    run.load(FOLDER / folder / name)
    return run.train(AFTER)


def interrupted(name, folder):
    """The weight after two steps with a save between them. Only both together get to `MOVED`."""
    first, second = RUNS[name](), RUNS[name]()
    first.start()
    assert first.train([1.5]) == 1
    first.save(folder / name)
    second.start()
    second.load(folder / name)
    return second.train([0.0])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        run = RUNS[name]()
        run.start()
        assert run.train(BEFORE) == 1
        run.save(Path(sys.argv[1]) / name)
