"""optiframe against Keras 3's AdamW on TensorFlow."""

import keras
import tensorflow as tf
from timing import LEGEND, cell, interleaved, print_table
from workloads import ADAMW, MODELS, SECONDS, arrays, unchecked

import optiframe

MODES = {
    "eager": lambda step: step,
    "tf.function": tf.function,
    "tf.function, XLA": lambda step: tf.function(step, jit_compile=True),
}


def stepper(optimizer, shapes, mode):
    variables = [keras.Variable(x) for x in arrays(shapes, 0)]
    grads = [tf.constant(x) for x in arrays(shapes, 1)]
    optimizer.build(variables)

    def step(grads):
        optimizer.apply_gradients(zip(grads, variables, strict=True))

    wrapped = MODES[mode](step)
    return lambda: wrapped(grads)


def row(mode):
    yield mode
    for size, shapes in MODELS.items():
        optimizers = {
            "stock": keras.optimizers.AdamW(1e-3, weight_decay=0.01),
            "ours": optiframe.to_keras(ADAMW),
            "unchecked": optiframe.to_keras(unchecked(ADAMW)),
        }
        t = interleaved({n: stepper(o, shapes, mode) for n, o in optimizers.items()}, SECONDS[size])
        yield cell(t["stock"], t)


def main():
    print(LEGEND)
    print_table(["Keras 3, AdamW", *MODELS], map(row, MODES))


if __name__ == "__main__":
    main()
