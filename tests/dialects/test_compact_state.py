"""Libraries' keywords for compact state are read with a note, and no export passes for equal."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optiframe
from optiframe import OptiframeWarning, Spec, SpecError, from_native, to_stock
from optiframe.cli import main
from optiframe.dialects.libraries.optax_entries import ENTRIES
from support import native

pytestmark = pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")
ADAM = {"dialect": "optax", "name": "adam", "learning_rate": 0.01}
TRAINER = {"dialect": "transformers", "lr_scheduler_type": "constant", "weight_decay": 0.1}
BFLOAT16, EIGHT_BITS = ({"precision": {"state": x}} for x in ("bfloat16", "8bit"))
KEYWORDS = [
    (name, key)
    for name, entry in ENTRIES.items()
    for key in entry.keys.keys() & {"mu_dtype", "accumulator_dtype"}
]


def trees(count):
    rng = np.random.default_rng(0)
    return [{"w": jnp.asarray(rng.normal(size=(6, 8)), jnp.float32)} for _ in range(count)]


def updates_of(tx, state, params, grads):
    every = []
    for grad in grads:
        updates, state = tx.update(grad, state, params)
        every.append(updates["w"])
    return np.array(every), state


def gap(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("name", "key"), KEYWORDS)
def test_each_dtype_of_a_moment_reads_as_the_states_precision(name, key):
    config = ADAM | {"name": name} | ({"momentum": 0.9} if name == "sgd" else {})
    with pytest.warns(OptiframeWarning, match=f"^{key}: read as precision.state.*every moment"):
        spec = Spec(config | {key: "bfloat16"})
    assert spec == Spec(config | BFLOAT16) != Spec(config)
    with pytest.raises(SpecError, match=f"^{key}: got 'float16'"):
        Spec(config | {key: jnp.float16})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.dtype("bfloat16"), "jax.numpy.bfloat16"])
def test_a_dtype_is_read_in_any_form(dtype):
    for reader in (Spec, from_native):
        with pytest.warns(OptiframeWarning, match="^mu_dtype"):
            assert reader(ADAM | {"mu_dtype": dtype}) == Spec(ADAM | BFLOAT16)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("adamw", {"mu_dtype": jnp.bfloat16}),
        ("sgd", {"momentum": 0.9, "accumulator_dtype": jnp.bfloat16}),
    ],
)
def test_the_reading_stays_near_optax_in_as_few_bits(name, keywords):
    params, *grads = trees(11)
    with pytest.warns(OptiframeWarning, match="close, but not equal"):
        ours = optiframe.to_optax(ADAM | {"name": name, **keywords})
    (updates, state), (theirs, _) = (
        updates_of(tx, tx.init(params), params, grads)
        for tx in (ours, getattr(optax, name)(0.01, **keywords))
    )
    assert gap(updates, theirs) < 0.02
    assert {x.dtype.name for x in jax.tree.leaves(state) if x.shape == (6, 8)} == {"bfloat16"}


def test_the_dtype_of_a_momentum_that_is_off_means_nothing():
    plain = ADAM | {"name": "sgd"}
    assert Spec(plain | {"accumulator_dtype": "bfloat16"}) == Spec(plain)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ADAM | {"name": "schedule_free_adamw", "state_dtype": "bfloat16"}, "^state_dtype.*copy"),
        (ADAM | {"name": "adagrad", "mu_dtype": "bfloat16"}, "^mu_dtype"),
        (ADAM | {"mu_dtype": "bfloat16"} | EIGHT_BITS, "^precision.state: given twice.*mu_dtype"),
        (TRAINER | {"optim": "adamw_torch_4bit"}, "^optim: got 'adamw_torch_4bit'"),
        (TRAINER | {"optim": "galore_adamw_8bit"}, "^optim: got 'galore_adamw_8bit'"),
    ],
)
def test_what_cannot_be_compact_is_refused_by_name(config, message):
    with pytest.raises(SpecError, match=message):
        Spec(config)


@pytest.mark.parametrize("state", ["float32", "bfloat16", "8bit"])
def test_a_bfloat16_moment_of_optax_is_adopted(state):
    params, *grads = trees(7)
    stock = optax.adam(0.01, mu_dtype=jnp.bfloat16)
    held = updates_of(stock, stock.init(params), params, grads[:5])[1]
    ours = optiframe.to_optax(ADAM | {"precision": {"state": state}})
    adopted = optiframe.checkpoint.adopt(held, ours, params, state=ours.init(params))[1]
    theirs = updates_of(stock, held, params, grads[5:])[0]
    assert gap(updates_of(ours, adopted, params, grads[5:])[0], theirs) < 0.01


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("adamw_bnb_8bit", "bitsandbytes.*embeddings in 32 bits"),
        ("adamw_8bit", "bitsandbytes.*embeddings in 32 bits"),
        ("paged_adamw_8bit", "bitsandbytes.*embeddings in 32 bits.*does not page"),
        ("adamw_torch_8bit", r"torchao .* not equal\.$"),
    ],
)
def test_the_trainers_8bit_adamw_is_its_adamw_with_a_note(name, said):
    config = TRAINER | {"adam_beta2": 0.9, "adam_epsilon": 1e-6}
    with pytest.warns(OptiframeWarning, match=f"^optim: {name} .*{said}"):
        assert Spec(config | {"optim": name}) == Spec(config | EIGHT_BITS) != Spec(config)


def test_only_torchao_gets_optim_args():
    config = TRAINER | {"optim_args": "block_size=64, bf16_stochastic_round=True"}
    with pytest.warns(OptiframeWarning, match="own block_size.*bf16_stochastic_round"):
        precision = Spec(config | {"optim": "adamw_torch_8bit"}).precision
    assert (precision.weights, precision.state) == ("compensated", "8bit")
    with pytest.warns(OptiframeWarning) as notes:
        assert Spec(config | {"optim": "adamw_8bit"}).precision.weights == "nearest"
    assert any("ignores block_size, bf16_stochastic_round" in str(x.message) for x in notes)


@pytest.mark.parametrize(
    "config", [ADAM | {"mu_dtype": "bfloat16"}, TRAINER | {"optim": "adamw_8bit"}]
)
def test_the_weights_precision_may_stand_beside_such_a_keyword(config):
    with pytest.warns(OptiframeWarning, match="precision.state"):
        precision = Spec(config | {"precision": {"weights": "compensated"}}).precision
    assert precision.weights == "compensated"
    assert precision.state != "float32"


@pytest.mark.parametrize("library", ["torch", "keras", "optax", "tensorforce", "d3rlpy"])
@pytest.mark.parametrize("compact", [BFLOAT16, EIGHT_BITS], ids=["bfloat16", "8bit"])
def test_no_library_runs_compact_state(library, compact):
    params = [native("torch", [1.0], "float32")] if library == "torch" else None
    with pytest.raises(SpecError, match=r"precision\.state: .* set it to float32"):
        to_stock({"name": "adam"} | compact, library, params)


@pytest.mark.parametrize(("library", "framework"), [("torch", "torch"), ("optax", "jax")])
def test_an_export_goes_by_each_groups_precision(library, framework):
    params = {"w": native(framework, [[1.0]], "float32"), "b": native(framework, [1.0], "float32")}
    with pytest.raises(SpecError, match=r"precision\.state"):
        to_stock({"name": "adam", "groups": [{"match": "w"} | BFLOAT16]}, library, params)
    exact = {"match": ["w", "b"], "precision": {"state": "float32"}}
    assert to_stock({"name": "adam", "groups": [exact]} | BFLOAT16, library, params)


def test_the_nearest_config_of_optax_has_a_bfloat16_moment(tmp_path, capsys):
    (file := tmp_path / "spec.json").write_text(json.dumps({"name": "adam"} | BFLOAT16))
    assert main(["convert", "--to", "optax", str(file)]) == 1
    assert "precision.state" in capsys.readouterr().err
    assert main(["convert", "--to", "optax", "--nearest", str(file)]) == 0
    config, params = json.loads(capsys.readouterr().out), trees(1)[0]
    state = getattr(optax, config.pop("name"))(**config).init(params)
    assert optax.tree.get(state, "mu")["w"].dtype == jnp.bfloat16


def test_show_gives_the_precision_of_the_spec_and_of_a_group(tmp_path, capsys):
    spec = {"name": "adam", "groups": [{"match": "kernel"} | EIGHT_BITS]}
    (file := tmp_path / "spec.json").write_text(json.dumps(spec))
    assert main(["show", str(file)]) == 0
    shown = capsys.readouterr().out
    assert "weights: compensated, state: float32" in shown
    assert "precision: {state: 8bit}" in shown
