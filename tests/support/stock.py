"""Runs a library's own optimizer. Each function returns `(start, grads) -> final values`."""

from support import native, to_numpy


def torch_run(build):
    def run(start, grads):
        import torch

        params = {name: native("torch", value) for name, value in start.items()}
        optimizer = build(list(params.values()))
        for grad in grads:
            for name, param in params.items():
                param.grad = torch.tensor(grad[name])
            optimizer.step()
        return to_numpy(params)

    return run


def keras_run(optimizer):
    def run(start, grads):
        import keras

        params = {name: native("keras", value) for name, value in start.items()}
        for grad in grads:
            tensors = [keras.ops.convert_to_tensor(grad[name], "float64") for name in params]
            optimizer.apply(tensors, list(params.values()))
        return to_numpy(params)

    return run


def optax_run(tx):
    def run(start, grads):
        import jax
        import optax

        @jax.jit
        def step(params, state, grad):
            updates, state = tx.update(grad, state, params)
            return optax.apply_updates(params, updates), state

        params = {name: native("jax", value) for name, value in start.items()}
        state = tx.init(params)
        for grad in grads:
            params, state = step(params, state, grad)
        return to_numpy(params)

    return run
