"""Records the trajectories in tests/data/recorded from the libraries themselves.

    PYTHONPATH=tests .venv/bin/python -m support.recording torch keras optax
    PYTHONPATH=tests .venv-legacy/bin/python -m support.recording keras2 tfa

Each case of a library's file is run again, and gets the new values. To add a case, write it there
without them. Nothing here uses optiframe.
"""

import functools
import importlib
import json
import sys

import numpy as np

import support
from support import recorded

STEPS = (1, 2, 10, 50)


def record(case):
    """The case's `checkpoints`, and its `average` if it has one."""
    run = {"torch": _torch, "optax": _optax, "keras": _keras}.get(case["dialect"], _keras_2)
    found = {}
    with support.precision(64):
        for step, parts in enumerate(run(case), 1):
            for key, arrays in parts.items() if step in STEPS else ():
                values = np.concatenate([np.ravel(x) for x in arrays])
                found.setdefault(key, {})[str(step)] = [float(f"{x:.14g}") for x in values]
    return found


def _wrappers(case):
    return {wrapper["class"]: wrapper["kwargs"] for wrapper in case.get("wrappers", ())}


def _steps(case):
    """The gradients of w and b, each with the rows that it has if it is sparse."""
    for grad, rows in zip(recorded.gradients(case), recorded.PROBLEM["rows"], strict=True):
        present = (rows, list(range(4))) if case.get("sparse") else (None, None)
        yield list(zip(grad.values(), present, strict=True))


def _torch(case):
    import torch
    from torch.optim import swa_utils

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        model = torch.nn.ParameterList(map(torch.tensor, recorded.START.values()))
        optimizer = getattr(torch.optim, case["class"])(model.parameters(), **case["kwargs"])
        wrappers, scheduler, average = _wrappers(case), None, None
        if schedule := case.get("schedule"):
            kind = getattr(torch.optim.lr_scheduler, schedule["name"])
            scheduler = kind(optimizer, **schedule["kwargs"])
        if (calls := wrappers.pop("AveragedModel", None)) is not None:
            made = {key: getattr(swa_utils, x["class"])(**x["kwargs"]) for key, x in calls.items()}
            average = swa_utils.AveragedModel(model, **made)
        for grads in _steps(case):
            for param, (grad, rows) in zip(model, grads, strict=True):
                param.grad = torch.tensor(grad)
                if rows is not None:
                    param.grad = torch.sparse_coo_tensor([rows], grad[rows], grad.shape)
            for name, keywords in wrappers.items():
                getattr(torch.nn.utils, name)(model.parameters(), **keywords)
            optimizer.step()
            if scheduler:
                scheduler.step()
            parts = {"checkpoints": model}
            if average is not None:
                average.update_parameters(model)
                parts["average"] = average.module
            yield {key: [x.detach().numpy() for x in module] for key, module in parts.items()}
    finally:
        torch.set_default_dtype(before)


def _optax(case):
    import jax.numpy as jnp
    import optax

    keywords, wrappers = dict(case["kwargs"]), _wrappers(case)
    if schedule := case.get("schedule"):
        given = dict(schedule["kwargs"])
        if scales := given.get("boundaries_and_scales"):
            given["boundaries_and_scales"] = {int(n): x for n, x in scales.items()}
        keywords["learning_rate"] = getattr(optax, schedule["name"])(**given)
    ahead, ema = wrappers.pop("lookahead", None), wrappers.pop("ema", None)
    before = [getattr(optax, name)(**x) for name, x in wrappers.items()]
    tx = optax.chain(*before, getattr(optax, case["class"])(**keywords))
    params = weights = list(map(jnp.asarray, recorded.START.values()))
    if ahead:
        tx, params = optax.lookahead(tx, **ahead), optax.LookaheadParams.init_synced(params)
    state = tx.init(params)
    ema = ema and optax.ema(**ema)
    ema_state = ema and ema.init(weights)
    for grads in _steps(case):
        updates, state = tx.update([jnp.asarray(grad) for grad, _ in grads], state, params)
        params = optax.apply_updates(params, updates)
        parts = {"checkpoints": params.fast if ahead else params}
        if ema:
            parts["average"], ema_state = ema.update(parts["checkpoints"], ema_state)
        yield parts


def _keras_keywords(case):
    import keras

    if not (schedule := case.get("schedule")):
        return dict(case["kwargs"])
    rate = getattr(keras.optimizers.schedules, schedule["name"])(**schedule["kwargs"])
    return case["kwargs"] | {"learning_rate": rate}


def _tensorflow_steps(case):
    import tensorflow as tf

    def tensor(grad, rows):
        if rows is None:
            return tf.constant(grad)
        return tf.IndexedSlices(tf.constant(grad[rows]), tf.constant(rows), tf.constant(grad.shape))

    return ([tensor(*x) for x in grads] for grads in _steps(case))


def _keras(case):
    import keras

    variables = [support.native("keras", x) for x in recorded.START.values()]
    optimizer = getattr(keras.optimizers, case["class"])(**_keras_keywords(case))
    for grads in _tensorflow_steps(case):
        optimizer.apply(grads, variables)
        parts = {"checkpoints": variables}
        if optimizer.use_ema:
            parts["average"] = optimizer._model_variables_moving_average
        yield {key: [x.numpy() for x in each] for key, each in parts.items()}


def _keras_2(case):
    import tensorflow as tf
    from tensorflow_addons import optimizers as addons

    name, keywords, wrappers = case["class"], _keras_keywords(case), _wrappers(case)
    is_addons = case["dialect"] == "tfa" and "." not in name
    kind = getattr(addons if is_addons else tf.keras.optimizers.legacy, name.rpartition(".")[2])
    clip = wrappers.pop("tf.clip_by_global_norm", None)
    if decay := wrappers.pop("extend_with_decoupled_weight_decay", None):
        kind = functools.partial(addons.extend_with_decoupled_weight_decay(kind), **decay)
    if name == "Nadam" and callable(rate := keywords.get("learning_rate")):  # It refuses schedules.
        keywords["learning_rate"] = lambda: rate(optimizer.iterations)
    optimizer = kind(**keywords)
    for wrapper, given in wrappers.items():
        optimizer = getattr(addons, wrapper)(optimizer, **given)
    variables = list(map(tf.Variable, recorded.START.values()))
    for grads in _tensorflow_steps(case):
        grads = tf.clip_by_global_norm(grads, **clip)[0] if clip else grads
        optimizer.apply_gradients(zip(grads, variables, strict=True))
        parts = {"checkpoints": variables}
        if "MovingAverage" in wrappers:
            parts["average"] = [optimizer.get_slot(x, "average") for x in variables]
        yield {key: [x.numpy() for x in each] for key, each in parts.items()}


def assert_reproduces(library):
    """The cases with something new beside their class; with OPTIFRAME_TEST_EXHAUSTIVE=1, all."""
    seen = set()
    for case in (x for x in recorded.CASES if x["dialect"] == library):
        parts = (*_wrappers(case), *(key for key in case if key != "wrappers"))
        if support.EXHAUSTIVE or not seen.issuperset(parts):
            seen.update(parts)
            found = record(case)
            assert found.keys() == case.keys() & {"checkpoints", "average"}, case["id"]
            for key, values in found.items():
                np.testing.assert_allclose(
                    [*values.values()], [*case[key].values()], 0, 1e-12, err_msg=case["id"]
                )


def main(libraries):
    for library in libraries:
        path = recorded.FOLDER / f"{library}.json"
        cases = json.loads(path.read_text())["cases"]
        cases = [case | record(case | {"dialect": library}) for case in cases]
        package = {"keras2": "keras", "tfa": "tensorflow_addons"}.get(library, library)
        version = f"{package} {importlib.import_module(package).__version__}"
        lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
        path.write_text(f'{{"library":"{version}","cases":[\n{lines}\n]}}\n')


if __name__ == "__main__":
    main(sys.argv[1:])
