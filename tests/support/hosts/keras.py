# ruff: noqa: RUF012
import importlib

import numpy as np

import optiframe
import optiframe_keras
from support.hosts import AUTO_CHAIN, Outcome

_RNG = np.random.default_rng(0)
# No batch repeats a row of the embedding: Keras 3's Adam would square those before it sums them.
X = np.concatenate([_RNG.permutation(10)[:8].reshape(4, 2) for _ in range(4)])
Y = _RNG.normal(size=(16, 1)).astype("float32")


class Keras3:
    STOCK = {"name": "adam", "lr": 0.01, "eps": 1e-7, "eps_mode": "raw"}
    UPDATES = 16
    package, class_name, file = "keras", "Optimizer", "model.keras"

    @property
    def keras(self):
        return importlib.import_module(self.package)

    def model(self):
        keras, layers = self.keras, self.keras.layers
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [keras.Input([2]), layers.Embedding(10, 3), layers.Flatten(), layers.Dense(1)]
        )

    def run(self, spec, folder=None):
        keras, model = self.keras, self.model()
        if spec is None:
            model.compile(keras.optimizers.Adam(0.01), "mse")
        else:
            model.compile(optiframe.to_keras(spec, legacy=self.package != "keras"), "mse")
        self.fit(model)
        if folder:
            model.save(folder / self.file)
        return self.fit(model)

    def resume(self, spec, folder):
        getattr(optiframe_keras, self.class_name)  # Registers the class.
        return self.fit(self.keras.models.load_model(folder / self.file))

    def fit(self, model):
        callbacks = [
            self.keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 0.9),
            self.keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9),
        ]
        model.fit(X, Y, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        return Outcome(model.trainable_variables, [model.optimizer])


class TfKeras(Keras3):
    package, class_name = "tf_keras", "LegacyOptimizer"


class TfKerasH5(TfKeras):
    file = "model.h5"


class Adapted(Keras3):
    def fit(self, model, folder, **options):
        saver = self.keras.callbacks.ModelCheckpoint(f"{folder}/{{epoch}}.keras")
        options |= {"validation_data": (X, Y), "callbacks": [saver, optiframe_keras.SpecCallback()]}
        model.fit(X, Y, batch_size=4, epochs=4, shuffle=False, verbose=0, **options)
        return Outcome(model.trainable_variables, [model.optimizer])

    def run(self, spec, folder):
        model = self.model()
        model.compile(optiframe.to_keras(AUTO_CHAIN), "mse")
        return self.fit(model, folder)

    def resume(self, spec, folder):
        getattr(optiframe_keras, self.class_name)
        return self.fit(self.keras.models.load_model(folder / "2.keras"), folder, initial_epoch=2)
