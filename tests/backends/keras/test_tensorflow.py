"""The Keras 3 optimizer in TensorFlow's own loops, on plain variables."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import optiframe
from optiframe import to_keras
from support import make
from support.problem import FULL_CHAIN, draw, relative_error
from support.schedules import EXAMPLES

MODES = {
    "eager": lambda f: f,
    "graph": tf.function,
    "xla": lambda f: tf.function(f, jit_compile=True),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_gradient_tape_loop_traces_once(mode):
    spec = {
        "name": "nadam",
        **FULL_CHAIN,
        "lr": EXAMPLES["noisy_linear_cosine"] | {"unit": "timesteps"},
    }
    start, grads = draw(20)
    variables = {name: tf.Variable(value, name=name) for name, value in start.items()}
    optimizer, reference, traces = to_keras(spec), make("numpy", spec, start), []

    @MODES[mode]
    def step(slopes):
        traces.append(1)
        with tf.GradientTape() as tape:
            loss = sum([tf.reduce_sum(variables[name] * slopes[name]) for name in start])
        flat = list(variables.values())
        optimizer.apply_gradients(zip(tape.gradient(loss, flat), flat))  # noqa: B905  AutoGraph's zip.
        optimizer.advance(timesteps=tf.constant(1))

    for number, grad in enumerate(grads):
        if number == 5:
            optimizer.learning_rate = reference.lr = 0.07
            traces.clear()
        step({name: tf.constant(x) for name, x in grad.items()})
        reference.step(grad)
        reference.advance(timesteps=1)
    assert mode == "eager" or not traces
    assert (
        relative_error({n: v.numpy() for n, v in variables.items()}, reference.params, start)
        < 1e-10
    )


def test_the_common_api_runs_inside_a_graph():
    params = {"w": tf.Variable(1.0)}
    optimizer = optiframe.Optimizer({"name": "sgd", "lr": 0.25, "lookahead": {"period": 2}}, params)
    optimizer.load_state_dict(optimizer.state_dict())
    step = tf.function(lambda: optimizer.minimize(lambda params: params["w"] ** 2))
    assert [float(step()) for _ in range(3)] == [1, 0.25, 0.625**2]


def lookup_step(optimizer, table):
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, rows) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    return step


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["lazyadam", "adam"])
def test_indexed_slices_act_as_their_dense_form(name, mode):
    spec, (start, _) = {"name": name, **FULL_CHAIN, "accumulate": 1}, draw(0, {"w": (20, 3)})
    table, reference = tf.Variable(start["w"]), make("numpy", spec, start)
    step = MODES[mode](lookup_step(to_keras(spec), table))
    for rows in np.random.default_rng(0).integers(20, size=(12, 6)):
        step(tf.constant(rows))
        reference.step({"w": 2 * reference.params["w"] * np.bincount(rows, minlength=20)[:, None]})
    assert relative_error({"w": table.numpy()}, reference.params, start) < 1e-10


def test_lazyadam_never_reads_the_whole_table():
    table = tf.Variable(tf.ones((1000, 3)))
    step = tf.function(lookup_step(to_keras({"name": "lazyadam", "clip_norm": 1}), table))
    graph = step.get_concrete_function(tf.TensorSpec([None], tf.int32)).graph
    inner = [f.graph for f in graph._functions.values()]
    shapes = {
        tuple(x.shape)
        for g in (graph, *inner)
        for op in g.get_operations()
        for x in op.outputs
        if x.shape
    }
    assert (None, 3) in shapes
    assert (1000, 3) not in shapes


def test_raise_works_in_a_graph_and_is_refused_under_xla():
    variable, optimizer = tf.Variable([1.0]), to_keras({"name": "adam", "on_nonfinite": "raise"})

    def step():
        optimizer.apply([tf.constant([np.nan])], [variable])

    with pytest.raises(tf.errors.InvalidArgumentError, match="not finite"):
        MODES["graph"](step)()
    assert variable.numpy() == 1
    with pytest.raises(Exception, match=r"SpecError.*XLA drops assertions"):  # AutoGraph wraps it.
        MODES["xla"](step)()


def test_a_checkpoint_restores_into_an_unbuilt_optimizer(tmp_path):
    def build():
        table, optimizer = tf.Variable(tf.ones((4, 2))), to_keras({"name": "nadam", **FULL_CHAIN})
        return (
            table,
            lookup_step(optimizer, table),
            tf.train.Checkpoint(table=table, optimizer=optimizer),
        )

    (table, step, checkpoint), (twin, twin_step, twin_checkpoint) = build(), build()
    for _ in range(7):
        step([0, 1])
    twin_checkpoint.restore(checkpoint.save(tmp_path / "run"))
    for _ in range(5):
        step([1, 2])
        twin_step([1, 2])
    np.testing.assert_array_equal(twin.numpy(), table.numpy())


def test_no_gradient_flows_through_the_average():
    groups = [{"match": "b", "moving_average": False}]
    optimizer = to_keras({"name": "sgd", "moving_average": True, "groups": groups})
    optimizer.build(variables := [tf.Variable(1.0, name=name) for name in "ab"])
    with tf.GradientTape() as tape:
        total = sum(optimizer.average.values())
    assert tape.gradient(total, variables) == [None, None]


def test_a_setting_is_read_but_not_written_inside_a_compiled_function():
    optimizer = to_keras("adam")
    optimizer.build([tf.Variable(1.0)])
    read = tf.function(lambda: optimizer.beta_1)
    assert read() == 0.9
    optimizer.beta_1 = 0.5
    assert read() == 0.5
    with pytest.raises(RuntimeError, match="between compiled steps"):
        tf.function(lambda: setattr(optimizer, "beta_1", 0.25))()


def test_the_native_rate_of_an_ensemble_replaces_the_members_own():
    optimizer = make("keras", "sgd", {"w": [0, 0]}, members=2)
    optimizer.lr = [1, 2]
    optimizer.native.learning_rate = 0.5
    assert optimizer.hyperparams["lr"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("deterministic", [False, True])
def test_op_determinism_turns_xla_off(deterministic, request):
    variable, optimizer = tf.Variable(1.0), to_keras({"name": "sgd", "lr": 0.25})
    optimizer.build([variable])
    if deterministic:
        request.addfinalizer(disable_op_determinism)
        tf.config.experimental.enable_op_determinism()
    step = tf.function(lambda: optimizer.apply([tf.constant(2.0)]), autograph=False)
    step()
    assert variable.numpy() == 0.5
    functions = step.get_concrete_function().graph.as_graph_def().library.function
    assert any(x.attr["_XlaMustCompile"].b for x in functions) is not deterministic
