"""The Keras 3 optimizer in TensorFlow's own loops, on plain variables."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import optiframe
from optiframe import to_keras
from optiframe_keras.step import products
from support import make, run
from support.problem import FULL_CHAIN, draw, relative_error
from support.schedules import EXAMPLES

pytestmark = pytest.mark.long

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


def test_lazyadam_notices_a_new_16_bit_table_without_reading_it_at_each_step():
    table = tf.Variable(tf.ones((1000, 3), tf.bfloat16))
    optimizer = to_keras({"name": "lazyadam", "lr": 2**-10})
    step = tf.function(lookup_step(optimizer, table), autograph=False)
    step(tf.constant([1, 2]))
    (inner,) = optimizer.stepper._compiled.values()
    shapes = {tuple(x.shape) for op in inner.graph.get_operations() for x in op.outputs if x.shape}
    assert (1000, 3) not in shapes  # It is only in the branch that a replacement takes.
    remainder = optimizer.storage.slots[0]["weight_remainder"]
    step(tf.constant([3, 4]))
    assert remainder.numpy()[1:5].all()
    table.assign(table * 4)
    step(tf.constant([3, 4]))
    assert not remainder.numpy()[1:3].any()


def test_a_step_that_was_traced_alone_also_runs_under_xla():
    weight, optimizer = tf.Variable(1.0), to_keras({"name": "sgd", "lr": 0.25})
    step = tf.function(lambda: optimizer.apply([tf.constant(1.0)], [weight]), autograph=False)
    step()
    tf.function(lambda: step(), jit_compile=True, autograph=False)()
    assert weight.numpy() == 0.5


def test_autograph_has_nothing_to_say_of_apply_or_of_the_common_api(caplog):
    weight = tf.Variable(1.0)
    native, common = to_keras({"name": "sgd", "lr": 0.25}), make("keras", "sgd", {"w": 1})

    @tf.function
    def step():
        native.apply([tf.constant(1.0)], [weight])
        common.step({"w": tf.constant(1.0, tf.float64)})

    step()
    assert weight.numpy() == 0.75
    assert "AutoGraph" not in caplog.text


@pytest.mark.parametrize("legacy", [False, True])
def test_a_graph_raises_at_max_skips_and_is_exported_without_python(legacy, tmp_path, caplog):
    module = tf.Module()
    module.weight = tf.Variable([1.0])
    module.optimizer = to_keras({"name": "sgd", "lr": 0.25, "max_skips": 2}, legacy=legacy)

    @tf.function(input_signature=[tf.TensorSpec([1])])
    def step(gradient):
        module.optimizer.apply_gradients([(gradient, module.weight)])
        module.optimizer.advance(epochs=1)

    for gradient in (np.nan, 1.0, np.nan):
        step([gradient])
    with pytest.raises(tf.errors.OpError, match="skipped the last 2 updates"):
        step([np.nan])
    assert "AutoGraph" not in caplog.text
    module.step = step
    tf.saved_model.save(module, str(tmp_path))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.parametrize(("name", "members"), [("muon", None), ("soap", None), ("muon", 2)])
def test_products_ask_for_all_digits_where_a_device_would_round(name, members, monkeypatch):
    monkeypatch.setattr(products, "may_round", lambda variables: True)
    start, grads = draw(3, {"w": (2, 4, 3) if members else (4, 3)})
    optimizer = make("keras", name, start, "float32", members=members)
    reference = make("numpy", name, start, members=members)
    assert relative_error(run(optimizer, grads), run(reference, grads), start) < 1e-3
    (step,) = optimizer.native.stepper._compiled.values()
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(x for function in graph.library.function for x in function.node_def)]
    used = {source.partition(":")[0] for node in nodes for source in node.input}
    plain = [x for x in nodes if "MatMul" in x.op and x.name in used]
    by_xla = [x for x in nodes if x.op.startswith("XlaDot")]
    if members:
        assert tf.float64 in {x.attr["T"].type for x in plain}
    else:
        assert not plain
        assert {x.attr["precision_config"].s for x in by_xla} == {b"\n\x02\x02\x02"}  # HIGHEST
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_a_sum_of_no_squares_is_a_positive_zero_under_xla():
    """Stages divide by a norm, and a negative zero would turn their limit around."""
    from optiframe_keras.ops import TfOps

    inverse = tf.function(lambda x: 1 / TfOps().norm(x), jit_compile=True, autograph=False)
    assert tf.function(inverse)(tf.zeros(3)) == inverse(tf.zeros((80, 80))) == np.inf


def test_the_step_of_members_has_no_case_and_no_loop():
    """With a `Case`, XLA takes minutes to compile the step of a hundred members."""
    optimizer = make("keras", "adamw", {"w": np.ones((3, 2))}, "float32", members=3)
    step = tf.function(lambda g: optimizer.step({"w": g}), jit_compile=True, autograph=False)
    graph = step.get_concrete_function(tf.ones((3, 2))).graph.as_graph_def()
    kinds = {node.op for function in graph.library.function for node in function.node_def}
    assert "Sqrt" in kinds and kinds.isdisjoint({"StatelessCase", "While", "StatelessWhile"})
