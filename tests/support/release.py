"""Runs that a release saved in mid-training, and its public names.

`python -m support.release FOLDER [RUN ...]` records them with the optiframe that it imports. The
files in `tests/data/release-1` come from commit 1c0c351, and those in `tests/data/release-2` from
f617c4d. They are never recorded again. A folder's `results.json` names the runs that it has.
"""

import contextlib
import copy
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import optiframe
import support
from optiframe import checkpoint
from optiframe.rules import RULES
from support import docstrings, networks, pages
from support import transformer as dt

FOLDER = support.ROOT / "tests/data/release-1"
SECOND_FOLDER = support.ROOT / "tests/data/release-2"
FOLDERS = FOLDER, SECOND_FOLDER
BEFORE, AFTER = 7, 6
"""Calls before and after saving. The first ends inside an accumulation and a lookahead period."""

SPEC = {
    "name": "nadam",
    "lr": {"schedule": "cosine", "peak": 0.05, "warmup_steps": 2, "steps": 20},
    "clip_norm": 1.5,
    "weight_decay": {"value": 0.1, "mode": "decoupled", "exclude": ["bias"]},
    "lookahead": {"period": 2, "step_size": 0.6, "reset_state": True},
    "moving_average": {"decay": 0.8, "init": "zero", "debias": True},
    "accumulate": 2,
}
MIXED = {
    "name": "nadam",
    "lr": {"schedule": "linear", "peak": 0.05, "steps": 2**30 + 100, "unit": "tokens"},
    "moving_average": True,
    "groups": [
        {"match": "re:head.(kernel|weight)", "rule": "adafactor"},
        {"match": "head.bias", "frozen": True},
    ],
}
SHAPES = {"body": {"kernel": (3, 4), "bias": (4,)}, "head": {"kernel": (4, 2), "bias": (2,)}}
X = np.sin(np.arange(24.0)).reshape(8, 3)
Y = X[:, :2] * 2


def start_values(lead=(), shapes=SHAPES):
    return {
        f"{layer}/{leaf}": np.cos(np.arange(np.prod(lead + shape)) + len(leaf)).reshape(
            lead + shape
        )
        for layer, leaves in shapes.items()
        for leaf, shape in leaves.items()
    }


def flat(arrays):
    return np.concatenate([support.to_numpy(x).ravel() for x in arrays])


class Run:
    """`start` or `load` gives what `train` takes. `result` is all that the run has learnt."""

    needs = "numpy"
    tolerance = 1e-12
    shapes = SHAPES
    dtype = "float64"
    has_average = True
    written = None
    """Settings that are written in mid-run, before saving."""

    def __init__(self, spec=SPEC, **attributes):
        self.spec = spec
        vars(self).update(attributes)

    def gradient(self, x, sin):
        """A weight of 16 bits is its own gradient, which no compiler can round in another way."""
        return x if self.dtype == "bfloat16" else sin(3 * x)

    def averaged(self, optimizer):
        return optimizer.averaged() if self.has_average else contextlib.nullcontext()

    def write(self, run):
        run.optimizer.hyperparams.update(self.written)

    def save(self, run, path):
        path.write_bytes(pickle.dumps(run))

    def load(self, path):
        return pickle.loads(path.read_bytes())


class Common(Run):
    """`optiframe.Optimizer`, pickled."""

    members = None

    def start(self):
        values = start_values((self.members,) if self.members else (), self.shapes)
        return support.make(self.needs, self.spec, values, self.dtype, members=self.members)

    def write(self, optimizer):
        optimizer.hyperparams.update(self.written)

    def train(self, optimizer, calls):
        for _ in range(calls):
            params = support.to_numpy(optimizer.params)
            optimizer.step({name: self.gradient(x, np.sin) for name, x in params.items()})
            optimizer.advance(tokens=2**26)

    def result(self, optimizer):
        trees = (optimizer.params, optimizer.average if self.has_average else {})
        return flat(tree[name] for tree in trees for name in sorted(tree))


class Portable(Common):
    def save(self, optimizer, path):
        optimizer.save(path, params=True)

    def load(self, path):
        optimizer = self.start()
        optimizer.load(path)
        return optimizer


class PortableWithItsSpec(Portable):
    def load(self, path):
        optimizer = Common(checkpoint.read_spec(path)).start()
        optimizer.load(path)
        return optimizer


class SpecFile(Common):
    """Only the spec is saved, so the run is repeated under it."""

    def save(self, optimizer, path):
        optimizer.spec.save(path)

    def load(self, path):
        optimizer = Common(optiframe.Spec.load(path)).start()
        self.train(optimizer, BEFORE)
        return optimizer


class SpecPickle(Common):
    def save(self, optimizer, path):
        super().save((optimizer.spec, optimizer.state_dict(params=True)), path)

    def load(self, path):
        spec, state = super().load(path)
        optimizer = support.make("numpy", spec, start_values())
        optimizer.load_state_dict(state)
        return optimizer


class Torch(Run):
    """A model and its optimizer with two param groups, pickled."""

    needs = "torch"

    def start(self):
        import torch
        from torch import nn

        model = nn.ModuleDict({"body": nn.Linear(3, 4), "head": nn.Linear(4, 2)}).double()
        for param, value in zip(model.parameters(), start_values().values(), strict=True):
            param.data = torch.tensor(value.T.copy()).to(getattr(torch, self.dtype))
        groups = [{"params": list(layer.named_parameters(name))} for name, layer in model.items()]
        groups[1]["lr"] = 0.02
        return model, optiframe.to_torch(self.spec, groups)

    def train(self, run, calls):
        model, optimizer = run
        for _ in range(calls):
            for param in model.parameters():
                param.grad = self.gradient(param.detach().clone(), lambda x: x.sin())
            optimizer.step()
            optimizer.advance(tokens=2**26)

    def write(self, run):
        run[1].hyperparams.update(self.written)

    def result(self, run):
        model, optimizer = run
        with self.averaged(optimizer):
            average = flat(model.parameters())
        return flat([*model.parameters(), average])


class TorchStateDict(Torch):
    def save(self, run, path):
        importlib.import_module("torch").save([x.state_dict() for x in run], path)

    def load(self, path):
        run = self.start()
        saved = importlib.import_module("torch").load(path, weights_only=True)
        for part, state in zip(run, saved, strict=True):
            part.load_state_dict(state)
        return run


class TorchScheduled(TorchStateDict):
    """Settings are written as torch's schedulers write them."""

    def write(self, run):
        run[1].param_groups[0].update(self.written)


class TorchAfterEval(TorchStateDict):
    def save(self, run, path):
        run[1].eval()
        super().save(run, path)
        run[1].train()

    def load(self, path):
        run = super().load(path)
        run[1].train()
        return run


class TorchPortable(Torch):
    def save(self, run, path):
        checkpoint.save(path, *reversed(run), params=True)

    def load(self, path):
        run = self.start()
        checkpoint.load(path, *reversed(run))
        return run


class TorchDistributed(Torch):
    """A folder of torch.distributed.checkpoint, read as docs/checkpoints.md says."""

    def save(self, run, path):
        from torch.distributed import checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict

        dcp.save(
            dict(zip(("model", "optim"), get_state_dict(*run), strict=True)), checkpoint_id=path
        )
        # The metadata remember the folder, which is no part of the checkpoint.
        metadata = pickle.loads((path / ".metadata").read_bytes())
        metadata.storage_meta.checkpoint_id = path.name
        (path / ".metadata").write_bytes(pickle.dumps(metadata))

    def load(self, path):
        import io

        import torch
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        from torch.distributed.checkpoint.state_dict import set_state_dict

        run, file = self.start(), io.BytesIO()
        dcp_to_torch_save(path, file)
        file.seek(0)
        saved = torch.load(file, weights_only=True)
        set_state_dict(*run, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
        return run


class KerasModel(Run):
    needs, legacy = "keras", False
    tolerance, dtype = 1e-5, "float32"

    def keras(self):
        return importlib.import_module("tf_keras" if self.legacy else "keras")

    def start(self):
        keras = self.keras()
        units = {"body": 4, "head": 2}
        layers = [keras.layers.Dense(n, name=name, dtype=self.dtype) for name, n in units.items()]
        model = keras.Sequential([keras.Input((3,)), *layers], name="network")
        model.set_weights(list(start_values().values()))
        model.compile(optiframe.to_keras(self.spec, legacy=self.legacy), "mse")
        return model

    def train(self, model, calls):
        for _ in range(calls):
            model.train_on_batch(X, Y)
            model.optimizer.advance(tokens=2**26)

    def save(self, model, path):
        model.save(path)

    def load(self, path):
        optiframe.to_keras("sgd", legacy=self.legacy)  # This registers the class.
        return self.keras().models.load_model(path)

    def result(self, model):
        with self.averaged(model.optimizer):
            average = model.get_weights()
        return flat(model.get_weights() + average)


class KerasWeights(KerasModel):
    def save(self, model, path):
        model.save_weights(path)

    def load(self, path):
        model = self.start()
        model.load_weights(path)
        return model


class KerasLoop(KerasModel):
    """The gradients are given, since a processor may round a model's own in its own way."""

    def train(self, model, calls):
        ops, weights = self.keras().ops, model.trainable_variables
        for _ in range(calls):
            model.optimizer.apply([self.gradient(ops.copy(x), ops.sin) for x in weights], weights)


class KerasLossScale(KerasModel):
    def start(self):
        model = super().start()
        wrapper = self.keras().optimizers.LossScaleOptimizer
        model.compile(wrapper(optiframe.to_keras(self.spec), dynamic_growth_steps=3), "mse")
        return model

    def train(self, model, calls):
        for _ in range(calls):
            model.train_on_batch(X, Y)

    def result(self, model):
        return flat([*model.get_weights(), np.array(model.optimizer.dynamic_scale)])


class TfCheckpoint(Run):
    needs, legacy = "keras", False

    def start(self):
        tf = importlib.import_module("tensorflow")
        params = {
            name: tf.Variable(x, name=name) for name, x in start_values((), self.shapes).items()
        }
        return tf.train.Checkpoint(
            params=params, optimizer=optiframe.to_keras(self.spec, legacy=self.legacy)
        )

    def train(self, run, calls):
        tf = importlib.import_module("tensorflow")
        for _ in range(calls):
            run.optimizer.apply_gradients([(tf.sin(3 * x), x) for x in run.params.values()])
            run.optimizer.advance(tokens=2**26)

    def save(self, run, path):
        run.write(str(path / "saved"))

    def load(self, path):
        run = self.start()
        run.read(str(path / "saved"))
        return run

    def result(self, run):
        with self.averaged(run.optimizer):
            average = flat(run.params.values())
        return flat([*run.params.values(), average])


class Optax(Run):
    """Parameters and the state of a chain around ours, pickled."""

    needs, is_chained = "jax", True

    def start(self):
        import jax.numpy as jnp
        import optax

        self.ours = optiframe.to_optax(self.spec)
        self.tx = optax.chain(optax.trace(0.5), self.ours) if self.is_chained else self.ours
        values = start_values((), self.shapes)
        params = {
            layer: {leaf: jnp.asarray(values[f"{layer}/{leaf}"], self.dtype) for leaf in leaves}
            for layer, leaves in self.shapes.items()
        }
        return {"params": params, "state": self.tx.init(params)}

    def train(self, run, calls):
        import jax
        import optax

        def step(carry, _):
            params, state = carry
            grads = jax.tree.map(lambda x: self.gradient(x, jax.numpy.sin), params)
            updates, state = self.tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), self.ours.advance(state, tokens=2**26)), 0

        carry = jax.lax.scan(step, (run["params"], run["state"]), length=calls)[0]
        run["params"], run["state"] = carry

    def write(self, run):
        run["state"] = self.ours.with_hyperparams(run["state"], self.written)

    def load(self, path):
        self.start()
        return super().load(path)

    def result(self, run):
        average = self.ours.average(run["state"], run["params"]) if self.has_average else {}
        return flat(importlib.import_module("jax").tree.leaves((run["params"], average)))


class FlaxBytes(Optax):
    def save(self, run, path):
        path.write_bytes(importlib.import_module("flax.serialization").to_bytes(run))

    def load(self, path):
        from flax import serialization

        return serialization.from_bytes(self.start(), path.read_bytes())


class Orbax(Optax):
    def save(self, run, path):
        with importlib.import_module("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            checkpointer.save(path, run)
        (path / "commit_success.txt").write_text("")  # It names the folder.

    def load(self, path):
        fresh = self.start()
        with importlib.import_module("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            return self.ours.migrate(checkpointer.restore(path), fresh)


class NnxOrbax(Orbax):
    def start(self):
        from flax import nnx

        self.ours, model = optiframe.to_optax(self.spec), self.model()
        return model, nnx.Optimizer(model, self.ours, wrt=nnx.Param)

    def model(self):
        return networks.mlp("nnx")(0)

    def train(self, run, calls):
        import jax
        from flax import nnx

        model, optimizer = run
        for _ in range(calls):
            grads = jax.tree.map(lambda x: jax.numpy.sin(3 * x), nnx.state(model, nnx.Param))
            optimizer.update(model, grads)

    def save(self, run, path):
        from flax import nnx

        super().save({"model": nnx.state(run[0], nnx.Param), "optimizer": nnx.state(run[1])}, path)

    def load(self, path):
        from flax import nnx

        model, optimizer = self.start()
        with importlib.import_module("orbax.checkpoint").StandardCheckpointer() as checkpointer:
            saved = checkpointer.restore(path)
        nnx.update(model, self.ours.migrate(saved["model"], nnx.state(model, nnx.Param)))
        return model, self.ours.migrate(saved["optimizer"], optimizer)

    def result(self, run):
        from flax import nnx

        params = nnx.state(run[0], nnx.Param)
        return super().result({"params": params, "state": run[1].opt_state})


def torch_network():
    """A pickle names the function that makes its network."""
    return networks.mlp("torch", dropout=0.2, batch_norm=True)()


class ApproximatorPickle(Run):
    needs = "torch"
    tolerance = 1e-10

    def start(self):
        return optiframe.Approximator(torch_network, optimizer=self.spec, batch_size=4, seed=1)

    def train(self, model, calls):
        model.fit(*networks.data(12), n_epochs=calls)

    def result(self, model):
        return flat([model.get_weights(), model.get_weights(averaged=True), model.predict(X)])


class EnsembleFile(ApproximatorPickle):
    def start(self):
        make = networks.mlp(self.kind, batch_norm=True)
        options = {"optimizer": self.spec, "batch_size": 4, "seed": 1, "input_shape": (3,)}
        return optiframe.Ensemble(make, 2, bootstrap=True, **options)

    def save(self, model, path):
        model.save(path)

    def load(self, path):
        model = self.start()
        model.load(path)
        return model


class Transformer(Run):
    tolerance = 1e-9
    own_network = dropout = False

    def network(self):
        return dt.NETWORKS[self.needs] if self.own_network else None

    def start(self):
        options = {"dtype": "float32"} if self.own_network else {"dtype": "float64", "width": 4}
        options |= dt.NO_DROPOUT if self.needs == "jax" and not self.dropout else {}
        return dt.built(dt.data(), self.needs, self.spec, network=self.network(), **options)

    def train(self, model, calls):
        dt.fit(model, dt.data(), calls)

    def save(self, model, path):
        model.save(path)

    def load(self, path):
        return optiframe.DecisionTransformer.load(path, network=self.network())

    def result(self, model):
        return model.predict(dt.data().sample(3, 4, seed=0)).ravel()


class TransformerAsSaved(Transformer):
    """A user's network, whose running statistics are in the file under the backend's own names."""

    own_network, tolerance = True, 1e-5

    def train(self, model, calls):
        if calls == BEFORE:
            super().train(model, calls)


# A bias before a batch norm has only rounding for a gradient, which a small eps would amplify.
DAMPED = SPEC | {"eps": 1e-3}
SGD = {"name": "sgd", "lr": 0.1, "momentum": 0.5, "lookahead": {"period": 3}}
ADAMW = {"name": "adamw", "lr": 0.02, "weight_decay": 0.1}
WRITTEN = {"lr": 0.03, "betas[0]": 0.7}
HALVES = {
    "spec": ADAMW | {"eps": 0.1},
    "dtype": "bfloat16",
    "tolerance": 1e-5,
    "has_average": False,
}
ITERATES = {
    "name": "schedule_free_adamw",
    "lr": 0.05,
    "groups": [{"match": "head", "rule": "ftrl"}],
}
"""Both rules compute the weights from their slots."""
UNMATCHED = ADAMW | {
    "weight_decay": {"value": 0.1, "exclude": ["bias", "decoder"]},
    "groups": [{"match": "encoder", "frozen": True}],
    "moving_average": True,
}
"""No model here has an encoder or a decoder, so these runs load only under their saved spec."""
RUNS = {
    "portable.safetensors": Portable(),
    "portable-mixed.safetensors": Portable(MIXED, members=2),
    "portable-groups.safetensors": TorchPortable(),
    "spec.pickle": SpecPickle(),
    "optimizer-numpy.pickle": Common(members=2),
    "optimizer-torch.pickle": Common(MIXED, needs="torch", members=2),
    "torch.pickle": Torch(),
    "torch.pt": TorchStateDict(),
    "torch-mixed.pt": TorchStateDict(MIXED),
    "torch-distributed": TorchDistributed(),
    "keras3.keras": KerasModel(),
    "keras3-mixed.keras": KerasModel(MIXED),
    "keras3-loss-scale.keras": KerasLossScale(),
    "keras3-checkpoint": TfCheckpoint(),
    "keras2.keras": KerasModel(legacy=True),
    "keras2.h5": KerasModel(legacy=True),
    "keras2-checkpoint": TfCheckpoint(legacy=True),
    "keras2-mixed-checkpoint": TfCheckpoint(MIXED, legacy=True),
    "optax.pickle": Optax(),
    "optax.msgpack": FlaxBytes(),
    "optax-mixed.msgpack": FlaxBytes(MIXED),
    "optax-orbax": Orbax(),
    "nnx-orbax": NnxOrbax(),
    "approximator.pickle": ApproximatorPickle(DAMPED),
    "ensemble-torch.safetensors": EnsembleFile(DAMPED, kind="torch"),
    "ensemble-jax.safetensors": EnsembleFile(DAMPED, kind="nnx", needs="jax", tolerance=1e-6),
    **{f"transformer-{x}.safetensors": Transformer(SGD, needs=x) for x in dt.NETWORKS},
    "transformer-dropout-jax.safetensors": Transformer(SGD, needs="jax", dropout=True),
    **{f"transformer-own-{x}.safetensors": TransformerAsSaved(SGD, needs=x) for x in dt.NETWORKS},
    "keras3.weights.h5": KerasWeights(written=WRITTEN),
    "torch-adamw.pt": TorchStateDict(ADAMW, has_average=False),
    "optax-adamw.msgpack": FlaxBytes(ADAMW, has_average=False, is_chained=False),
    "portable-written.safetensors": Portable(written=WRITTEN),
    "torch-written.pt": TorchStateDict(written=WRITTEN),
    "torch-written.pickle": Torch(written=WRITTEN),
    "torch-scheduled.pt": TorchScheduled(
        ADAMW, has_average=False, written={"lr": 0.03, "betas": (0.7, 0.999)}
    ),
    "portable-bfloat16.safetensors": Portable(**HALVES, needs="torch"),
    "torch-bfloat16.pt": TorchStateDict(**HALVES),
    "keras3-bfloat16.keras": KerasLoop(**HALVES, written=WRITTEN),
    "optax-bfloat16.msgpack": FlaxBytes(**HALVES, written=WRITTEN, is_chained=False),
    "portable-iterates.safetensors": Portable(ITERATES),
    "torch-iterates.pt": TorchStateDict(ITERATES),
    "torch-after-eval.pt": TorchAfterEval(ITERATES),
    "keras3-iterates-checkpoint": TfCheckpoint(ITERATES),
    "optax-iterates.msgpack": FlaxBytes(ITERATES),
    "spec-unmatched.json": SpecFile(UNMATCHED),
    "portable-unmatched.safetensors": PortableWithItsSpec(UNMATCHED),
    "torch-unmatched.pickle": Torch(UNMATCHED),
    "keras3-unmatched.keras": KerasLoop(UNMATCHED),
}
NEED_THE_LOSS = {"evolutionary", "lbfgs", "natural_gradient", "polyak_sgd"}

PUBLIC = {
    "optiframe": optiframe.__all__,
    "optiframe.checkpoint": ["save", "load", "adopt", "read_spec"],
    "optiframe.schedulers": [
        *("LinearScheduler", "StepScheduler", "LambdaScheduler", "Scheduler", "SchedulerList")
    ],
    "optiframe.approximators": ["History", "MushroomApproximator"],
    "optiframe.transformer": ["Batch", "Config", "SoftmaxSampler", "StatefulWrapper"],
    "optiframe_torch": ["Optimizer", "SpecScheduler"],
    "optiframe_keras": ["Optimizer", "LegacyOptimizer"],
}


def signatures():
    """For each public name and each member that optiframe gives it, its parameters or None."""
    found = {}
    named = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module, names in PUBLIC.items()
        for name in names
    }
    for path, value in (named | {"to_optax()": type(optiframe.to_optax("sgd"))}).items():
        found[path] = _parameters(value)
        for cls in reversed(getattr(value, "__mro__", ())):
            for name in vars(cls) if cls.__module__.startswith("optiframe") else ():
                if not name.startswith("_"):
                    found[f"{path}.{name}"] = _parameters(getattr(value, name))
    return found


def _parameters(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in parameters
        if not p.name.startswith("_")
    ]


def documented_signatures():
    """Those of `signatures` that the API reference shows."""
    names = [name for name in docstrings.public() if not name.needs_hosts]
    shown = {path for name in names for path in name.paths()}
    classes = {name.shown: name.value for name in names if inspect.isclass(name.value)}
    for owner, _, member in (path.rpartition(".") for path in [*shown]):
        if owner in classes:  # A member is shown once, for all classes that have it from one base.
            bases = (x for x in classes[owner].__mro__ if member in vars(x))
            base = next(bases, classes[owner])
            shown |= {f"{path}.{member}" for path, cls in classes.items() if issubclass(cls, base)}
    shown = {x.replace("optiframe_jax.optimizer.Transformation", "to_optax()") for x in shown}
    return {path: parameters for path, parameters in signatures().items() if path in shown}


def programs(page):
    """The page with nothing but its code."""
    return "\n".join(match[0] for match in pages.BLOCK.finditer(page.read_text())) + "\n"


def precision(case):
    return support.precision(32 if case.tolerance == 1e-5 else 64)


def results(folder=FOLDER):
    return json.loads((folder / "results.json").read_text())


def write_json(path, table):
    rows = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def recorded(case, path):
    """Save a run in mid-training, and return the result that it goes on to."""
    with precision(case):
        run = case.start()
        case.train(run, BEFORE)
        if case.written:
            case.write(run)
        case.save(run, path)
        case.train(run, AFTER)
        return case.result(run).tolist()


def step_by_cosine(optimizer):
    """Step a torch optimizer that has one weight, and return a copy of that weight."""
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = weight.detach().cos()
    optimizer.step()
    return weight.detach().clone()


def record_rules(path):
    import torch

    runs = {}
    for name in sorted(RULES.keys() - NEED_THE_LOSS):
        weight = torch.nn.Parameter(torch.tensor(X[:2]))
        optimizer = optiframe.to_torch(name, [weight])
        step_by_cosine(optimizer)
        runs[name] = {
            "before": step_by_cosine(optimizer),
            "state": copy.deepcopy(optimizer.state_dict()),
            "pickle": torch.tensor(list(pickle.dumps(optimizer)), dtype=torch.uint8),
            "after": step_by_cosine(optimizer),
        }
    torch.save(runs, path)


def record(folder, names):
    (folder / "programs").mkdir(parents=True, exist_ok=True)
    ends = results(folder) if (folder / "results.json").exists() else {}
    for name in names or RUNS:
        ends[name] = recorded(RUNS[name], folder / name)
        write_json(folder / "results.json", ends)
    if not names:
        record_rules(folder / "torch-rules.pt")
        write_json(folder / "signatures.json", documented_signatures())
        for page in pages.PAGES:
            if "```python" in page.read_text():
                (folder / "programs" / page.name).write_text(programs(page))


if __name__ == "__main__":
    module = importlib.import_module("support.release")  # Pickles name that module.
    module.record(Path(sys.argv[1]).resolve(), sys.argv[2:])
