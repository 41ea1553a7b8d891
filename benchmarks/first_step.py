"""What happens once or rarely: compiling a step, saving the state, and adding param groups.

Each measurement runs in a process of its own, so that no compiler has seen its code before.
"""

import gc
import statistics
import subprocess
import sys
import time

from timing import print_table
from workloads import ADAMW, transformer

ROUNDS = 3


def shapes(count):
    """So many of a transformer's arrays."""
    return transformer(64, count // 12 + 1, 500)[:count]


def seconds(call):
    gc.collect()  # Otherwise either side may pay for collecting what the imports left.
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def jax_compile(is_ours, count):
    import jax
    import jax.numpy as jnp
    import optax

    import optiframe

    stock = optax.apply_if_finite(optax.adamw(1e-3, weight_decay=0.01), 100)
    tx = optiframe.to_optax(ADAMW) if is_ours else stock
    params = [jnp.ones(shape) for shape in shapes(count)]
    state = tx.init(params)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1))
    return seconds(lambda: compiled.lower(params, state, params).compile())


def keras_first_step(is_ours, count):
    """With the building of the optimizer's variables, which the first step does."""
    import keras
    import tensorflow as tf

    import optiframe

    stock = keras.optimizers.AdamW(1e-3, weight_decay=0.01)
    optimizer = optiframe.to_keras(ADAMW) if is_ours else stock
    variables = [keras.Variable(tf.ones(shape)) for shape in shapes(count)]
    grads = [tf.ones(shape) for shape in shapes(count)]
    return seconds(lambda: optimizer.apply(grads, variables))


def stepped_torch(is_ours, count):
    import torch

    import optiframe

    params = [torch.nn.Parameter(torch.ones(4)) for _ in range(count)]
    optimizer = optiframe.to_torch(ADAMW, params) if is_ours else torch.optim.AdamW(params)
    for param in params:
        param.grad = torch.ones(4)
    optimizer.step()
    return optimizer


def torch_state_dict(is_ours, count):
    optimizer = stepped_torch(is_ours, count)
    return statistics.median(seconds(optimizer.state_dict) for _ in range(15))


def torch_add_groups(is_ours, count):
    """In mid-run."""
    import torch

    optimizer = stepped_torch(is_ours, 1)
    groups = [{"params": [torch.nn.Parameter(torch.ones(4))]} for _ in range(count)]
    return seconds(lambda: [optimizer.add_param_group(group) for group in groups])


WORK = [
    ("JAX trace and compile, {} arrays", jax_compile, (200, 1000)),
    ("Keras first eager step, {} variables", keras_first_step, (100,)),
    ("torch `state_dict()`, {} tensors", torch_state_dict, (1000, 10_000)),
    ("torch `add_param_group`, {} calls", torch_add_groups, (250, 1000)),
]


def measured(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def row(label, work, count):
    rounds = [[measured(work.__name__, x, count) for x in (1, 0)] for _ in range(ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    return label.format(f"{count:,}"), f"{ours:.3g} s", f"{peer:.3g} s", f"{ours / peer:.2f}"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(globals()[sys.argv[1]](*map(int, sys.argv[2:])))
    else:
        rows = (row(label, work, count) for label, work, counts in WORK for count in counts)
        print_table(["AdamW", "Ours", "Stock", "Ours over stock"], rows)
