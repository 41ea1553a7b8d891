"""Small data and models for the Decision Transformer's tests, and the network worked in NumPy."""

import importlib.util
import math

import numpy as np

import optiframe
import support

TINY = {"context_size": 4, "width": 8, "layers": 1, "heads": 2, "batch_size": 6, "max_timestep": 12}
NO_DROPOUT = {"attention_dropout": 0, "residual_dropout": 0, "embedding_dropout": 0}
ADAM = {"name": "adam", "lr": 0.01}


def episodes(discrete=True, as_tuple=False, seed=0, size=None):
    """Random episodes that fit CartPole if discrete, and Pendulum if continuous with `size=1`."""
    rng, made = np.random.default_rng(seed), []
    for steps in (2, 9, 5, 1, 12):
        vector = rng.normal(3, 2, (steps, 4 if discrete else 3))
        image = rng.integers(256, size=(steps, 2, 2), dtype=np.uint8)
        actions = (
            rng.integers(size or 2, size=steps)
            if discrete
            else rng.uniform(-1.5, 2, (steps, size or 2))
        )
        observations = (vector, image) if as_tuple else vector
        made.append(
            {"observations": observations, "actions": actions, "rewards": rng.random(steps)}
        )
    return made


def data(*args, **options):
    return optiframe.Episodes(episodes(*args, **options))


CONVOLUTIONS = [(3, 3, 2), (2, 2, 1)]
FOR_SEEING = {
    "encoder_convolutions": CONVOLUTIONS,
    "observation_scaler": {"speed": None, "camera": "pixel", "map": "pixel"},
    "reward_scale": 1,
}


def seeing():
    """One episode of dicts, with an image whose channels are last, and one where they are first."""
    rng = np.random.default_rng(0)
    observations = {
        "speed": rng.normal(size=(6, 2)),
        "map": rng.integers(256, size=(6, 1, 5, 8), dtype=np.uint8),
        "camera": rng.integers(256, size=(6, 7, 9, 3), dtype=np.uint8),
    }
    steps = {"actions": [0, 1, 2, 1, 0, 2], "rewards": rng.random(6)}
    return optiframe.Episodes([steps | {"observations": observations}])


def model(backend="torch", optimizer=ADAM, **options):
    return optiframe.DecisionTransformer(backend, optimizer, **TINY | options)


def built(recorded, backend="torch", optimizer=ADAM, **options):
    made = model(backend, optimizer, **options)
    made.build(recorded)
    return made


def fit(model, recorded, n_steps, **options):
    return model.fit(recorded, n_steps, **{"show_progress": False} | options)


def weights(model):
    params = model.optimizer.state_dict(params=True)["params"]
    return {name: entry["value"] for name, entry in params.items()}


def set_weights(model, values):
    """From the canonical layout."""
    state = model.optimizer.state_dict(params=True)
    for name, entry in state["params"].items():
        entry["value"] = values[name]
    model.optimizer.load_state_dict(state)


def scramble(model):
    """Weights so large that every term of the network shows in its output."""
    rng = np.random.default_rng(1)
    values = {name: rng.normal(0, 0.4, x.shape) for name, x in sorted(weights(model).items())}
    set_weights(model, values)
    return values


def assert_same_weights(a, b, atol=0.0):
    ours, theirs = weights(a), weights(b)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, err_msg=name)


def example():
    path = support.ROOT / "examples" / "decision_transformer.py"
    spec = importlib.util.spec_from_file_location("decision_transformer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def reference(w, config, observations, actions, returns, timesteps):
    """The outputs for one scaled window without padding, one token and one head at a time."""

    def linear(name, x):
        return w[f"{name}.weight"] @ x + w[f"{name}.bias"]

    def norm(name, x):
        return (x - x.mean()) / math.sqrt(x.var() + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def activation(x):
        if config.activation == "relu":
            return np.maximum(x, 0)
        return np.array([v * (1 + math.erf(v / math.sqrt(2))) / 2 for v in x])

    tokens = []
    for i, x in enumerate(observations):
        for layer in range(len(config.encoder_units)):
            x = activation(linear(f"encoder.{layer}", x))
        action = w["action.weight"][actions[i]] if config.discrete else linear("action", actions[i])
        position = w["timestep.weight"][timesteps[i]]
        if config.position_encoding == "global":
            position = w["timestep.weight"][timesteps[-1]] + w["slot.weight"][i - len(timesteps)]
        for token in linear("return_to_go", returns[i, None]), linear("observation", x), action:
            token = np.tanh(token) if config.embedding_activation else token
            tokens.append(norm("embedding_norm", token + position))
    for block in (f"blocks.{layer}" for layer in range(config.layers)):
        normed = [norm(f"{block}.attention_norm", x) for x in tokens]
        q, k, v = (
            np.array([linear(f"{block}.{name}", x).reshape(config.heads, -1) for x in normed])
            for name in ("query", "key", "value")
        )
        for i, x in enumerate(tokens):
            heads = []
            for head in range(config.heads):
                shares = np.exp(k[: i + 1, head] @ q[i, head] / math.sqrt(q.shape[-1]))
                heads.append(shares / shares.sum() @ v[: i + 1, head])
            x = x + linear(f"{block}.out", np.concatenate(heads))
            expanded = activation(linear(f"{block}.expand", norm(f"{block}.mlp_norm", x)))
            tokens[i] = x + linear(f"{block}.contract", expanded)
    outputs = np.array([linear("head", norm("final_norm", x)) for x in tokens[1::3]])
    return outputs if config.discrete else np.tanh(outputs)


def torch_network(config, normed=True):
    from support.torch_policy import Policy

    return Policy(config, normed)


def keras_network(config, normed=True):
    import keras

    class Policy(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.dropout = keras.layers.Dense(config.width), keras.layers.Dropout(0.3)
            self.norm = keras.Sequential([keras.layers.BatchNormalization()]) if normed else None
            self.head = keras.layers.Dense(config.action_size)

        def call(self, inputs):
            x = self.hidden(inputs["observations"])
            return self.head(self.dropout(keras.ops.relu(self.norm(x) if normed else x)))

    return Policy()


def jax_network(config, normed=True):
    from flax import nnx

    class Policy(nnx.Module):
        def __init__(self, rngs):
            self.hidden = nnx.Linear(*config.observation_shapes[0], config.width, rngs=rngs)
            self.norm = nnx.BatchNorm(config.width, rngs=rngs) if normed else None
            self.dropout = nnx.Dropout(0.3, rngs=rngs)
            self.head = nnx.Linear(config.width, config.action_size, rngs=rngs)

        def __call__(self, inputs):
            x = self.hidden(inputs["observations"])
            return self.head(self.dropout(nnx.relu(self.norm(x) if normed else x)))

    return Policy(nnx.Rngs(config.seed))


NETWORKS = {"torch": torch_network, "keras": keras_network, "jax": jax_network}
