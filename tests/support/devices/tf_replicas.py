"""MirroredStrategy and a split model on two logical CPUs, with Keras 3 and with Keras 2."""

import keras
import tensorflow as tf
import tf_keras

import optiframe
from optiframe import checkpoint
from optiframe_keras.step.on_tensorflow import tf_variable
from support import EXHAUSTIVE, devices

LIBRARIES = {"keras3": keras, "legacy": tf_keras}
# Each replica compiles its own step, so the two optimizers share the rules between them.
CASES = [
    *(("keras3", case) for case in ("lamb", "muon", "soap")),
    *(("legacy", case) for case in ("adafactor", "accumulating")),
]
if not EXHAUSTIVE:
    CASES = [("keras3", "muon"), ("legacy", "accumulating")]


def build(library, case):
    layers, (inputs, hidden, outputs) = LIBRARIES[library].layers, devices.WIDTHS
    model = LIBRARIES[library].Sequential(
        [
            layers.Input((inputs,), dtype="float64"),
            layers.Dense(hidden, "tanh", dtype="float64", name="fc1"),
            layers.Dense(outputs, dtype="float64", name="fc2"),
        ]
    )
    optimizer = optiframe.to_keras(devices.SPECS[case], legacy=library == "legacy")
    optimizer.build(model.trainable_variables)
    return model, optimizer


def trainer(model, optimizer, strategy):
    def on_replica(x, y, poison):
        context = tf.distribute.get_replica_context()
        replica, count = context.replica_id_in_sync_group, context.num_replicas_in_sync
        with tf.GradientTape() as tape:
            errors = model(x[replica::count]) - y[replica::count]
            own_poison = tf.where(replica == count - 1, poison, 0)
            loss = tf.reduce_mean(errors**2) / count + own_poison * model.weights[1][-1]
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    step = tf.function(lambda *batch: strategy.run(on_replica, batch), autograph=False)

    def train(calls):
        for call in calls:
            step(*(tf.constant(x, tf.float64) for x in devices.batch(call)))

    return train


def check_mirrored(strategy, variables):
    for variable in variables:
        held = variable if isinstance(variable, tf.Variable) else variable.value
        first, second = strategy.experimental_local_results(held)
        assert first.device != second.device
        assert first.numpy().tobytes() == second.numpy().tobytes(), variable.name


def run(library, case, strategy):
    with strategy.scope():
        model, optimizer = build(library, case)
    checkpoint.load(f"{case}-start", optimizer, model)
    train = trainer(model, optimizer, strategy)
    train(devices.FIRST)
    checkpoint.save(f"{library}-{case}-middle", optimizer, model, params=True)
    tf.train.Checkpoint(model=model, optimizer=optimizer).write(f"{library}-{case}-tf")
    if "moving_average" in devices.SPECS[case]:
        with optimizer.averaged():
            check_mirrored(strategy, model.weights)
    train(devices.REST)
    own = optimizer.variables() if library == "legacy" else optimizer.variables
    check_mirrored(strategy, [*model.weights, *own])
    checkpoint.save(f"{library}-{case}-end", optimizer, model, params=True)


def fit(library, strategy):
    with strategy.scope():
        model, optimizer = build(library, "adamw")
        model.compile(optimizer, LIBRARIES[library].losses.MeanSquaredError())
    checkpoint.load("adamw-start", optimizer, model)
    model.fit(*devices.batch(0)[:2], batch_size=8, epochs=3, verbose=0)
    checkpoint.save(f"{library}-fit", optimizer, model, params=True)


def split(library):
    """Without a strategy, and each layer on a device of its own."""
    model = LIBRARIES[library].Sequential([LIBRARIES[library].layers.Input(devices.WIDTHS[:1])])
    for number, activation in enumerate(["tanh", None], 1):
        with tf.device(f"CPU:{number - 1}"):
            width, name = devices.WIDTHS[number], f"fc{number}"
            model.add(
                LIBRARIES[library].layers.Dense(width, activation, dtype="float64", name=name)
            )
    optimizer = optiframe.to_keras(devices.SPECS["adamw"], legacy=library == "legacy")
    optimizer.build(model.trainable_variables)
    checkpoint.load("adamw-start", optimizer, model)
    trainer(model, optimizer, tf.distribute.get_strategy())([*devices.FIRST, *devices.REST])
    checkpoint.save(f"{library}-split", optimizer, model, params=True)
    for variable in optimizer.storage.slots[-1].values():
        assert tf_variable(variable).device.endswith("CPU:1")


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for library in LIBRARIES.values():
        library.backend.set_floatx("float64")
    for library, case in CASES:
        run(library, case, mirrored)
    for library in LIBRARIES:
        fit(library, mirrored)
        split(library)
