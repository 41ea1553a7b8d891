"""`precision.state`: slots in bfloat16 or in 8 bits."""

import copy
import pickle

import numpy as np
import pytest

import optiframe
from optiframe import Slot
from optiframe.base.codes import dither
from optiframe.base.ops import NUMPY
from optiframe.state import compact
from support import codes, make, run
from support.problem import FULL_CHAIN, GRADIENT_RULES, draw, flat, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:skipped an update")
SHAPES = {"w": (16, 512), "b": (7,)}
STATES = ["bfloat16", "8bit"]
CANNOT = {"asgd", "cocob", "ftrl", "schedule_free_sgd"}
OPTIONS = {
    **{name: {"momentum": 0.9} for name in ("sgd", "sgdw", "sign_sgd")},
    "prodigy": {"lr": 1.0, "d0": 0.01},
    "soap": {"max_precondition_dim": 16},  # In float32, rounding would choose a larger basis.
    "normuon": {"bare_outputs": "first"},
}


def spec(state, name="adamw", **more):
    return {"name": name, "lr": 0.01, **more, "precision": {"state": state}}


def slots(optimizer, name="w"):
    saved = optimizer.state_dict()["params"][name]["slots"]
    return {slot: np.float64(compact.unpacked(x)) for slot, x in saved.items()}


def stored_bytes(optimizer):
    storage = optimizer.driver.storage
    arrays = [
        x for index in range(len(storage.plan.infos)) for x in storage.read_slots(index).values()
    ]
    return sum(np.prod(x.shape) * (getattr(x.dtype, "itemsize", 0) or x.dtype.size) for x in arrays)


def assert_same_state(a, b):
    for name in a.state_dict()["params"]:
        for slot, x in slots(a, name).items():
            np.testing.assert_array_equal(x, slots(b, name)[slot], f"{slot} of {name}")


@pytest.fixture
def keeper(registries):
    """A user's rule that stores what it is given, so that only the code changes it."""

    @optiframe.register_rule("keeper")
    class Keeper(optiframe.Rule, frozen=True):
        def slots(self, shape):
            return {
                "signed": Slot(kind="signed"),
                "positive": Slot(kind="positive"),
                "exact": Slot(kind="exact"),
                "undeclared": Slot(),
            }

        def update(self, xp, p, g, s, k):
            new = {"signed": g, "positive": xp.abs(g), "exact": g, "undeclared": g}
            return -k["lr"] * (s["signed"] + s["positive"]), new


@pytest.mark.parametrize("state", STATES)
def test_the_codes_are_those_worked_out_without_bits(backend, keeper, state):
    rng = np.random.default_rng(0)
    optimizer = make(backend, spec(state, "keeper", lr=1.0), {"w": np.zeros((16, 512))}, "float32")
    moved = np.zeros((16, 512))
    for count in (1, 2, 3):
        g = np.float32(rng.normal(size=(16, 512)) * 2.0 ** rng.uniform(-45, 5, (16, 512)))
        g[:, ::50] = 0
        weights, found, dither = (
            run(optimizer, [{"w": g}])["w"],
            slots(optimizer),
            codes.share(count),
        )
        if state == "8bit":
            signed, positive = (codes.in_8_bits(g, dither, x, 256) for x in (True, False))
            assert positive.min() > 0 and 0.2 < np.mean(signed == 0) < 0.8
        else:
            signed = codes.in_bfloat16(g, dither)
            positive = np.abs(signed)
        np.testing.assert_array_equal(found["signed"], signed)
        np.testing.assert_array_equal(found["positive"], positive)
        np.testing.assert_array_equal(found["exact"], g)
        np.testing.assert_array_equal(found["undeclared"], g)
        np.testing.assert_allclose(weights, -moved, 1e-6)  # The step reads what a file holds.
        moved += signed + positive


@pytest.mark.parametrize(("state", "width"), [("bfloat16", 4), ("8bit", 2 + 4 / 256)])
def test_the_state_has_the_bytes_that_explain_shows(narrow_backend, state, width):
    start, grads = draw(1, {"w": (16, 512)})
    optimizer = make(narrow_backend, spec(state), start, "float32")
    run(optimizer, grads)
    assert optiframe.explain(spec(state), optimizer.params)[0].state_bytes == width * 16 * 512
    if optimizer.driver.storage.xp.lib is not np or state == "8bit":  # NumPy has no bfloat16.
        assert stored_bytes(optimizer) == width * 16 * 512


@pytest.mark.parametrize(("state", "limit"), [("bfloat16", 0.01), ("8bit", 0.12)])
@pytest.mark.parametrize("rule", sorted({*GRADIENT_RULES} - CANNOT))
def test_each_rule_stays_near_its_float32_run(backend, rule, state, limit):
    start, grads = draw(20, SHAPES)
    options = OPTIONS.get(rule, {})
    expected = run(make("numpy", spec("float32", rule, **options), start), grads)
    optimizer = make(backend, spec(state, rule, **options), start, "float32")
    assert relative_error(run(optimizer, grads), expected, start) < limit * (
        3 if rule in ("lion", "sign_sgd") else 1
    )
    saved = optimizer.state_dict()["params"]
    held = [x for entry in saved.values() for x in entry["slots"].values() if x.size > 1]
    assert not held or any(x.dtype == np.uint16 for x in held)


@pytest.mark.parametrize("state", STATES)
def test_a_second_moment_decays_and_a_sum_grows(backend, state):
    """Each change here is under half a spacing, so rounding to nearest would stall."""
    groups = [{"match": "sum", "rule": {"name": "adagrad", "initial_accumulator_value": 1.0}}]
    ones = np.ones((16, 256))
    optimizer = make(
        backend, spec(state, "adam", groups=groups), {"w": ones, "sum": ones}, "float32"
    )
    run(optimizer, [{"w": ones * 1000**0.5, "sum": 0 * ones}])
    run(optimizer, [{"w": 0 * ones, "sum": 0.001**0.5 * ones}] * 400)
    rounding = 0.13 if state == "8bit" else 0.02
    np.testing.assert_allclose(slots(optimizer)["exp_avg_sq"], 0.999**400, rounding)
    np.testing.assert_allclose(slots(optimizer, "sum")["sum"], 1.4, rounding)


def test_a_slow_average_leaves_zero_beside_a_large_neighbour():
    """Each update adds a tenth of the lowest code."""
    g, start = np.full((16, 256), 1e-3), {"w": np.zeros((16, 256))}
    g[:, 0] = 1
    optimizer = make("numpy", spec("8bit", "ademamix", beta3=0.999), start)
    run(optimizer, [{"w": np.floor(g)}] * 1000 + [{"w": g}] * 300)
    np.testing.assert_allclose(
        slots(optimizer)["exp_avg_slow"][:, 1:], 1e-3 * (1 - 0.999**300), 0.25
    )


@pytest.mark.parametrize("period", [1, 34, 128, 233, 466, 1597])
def test_the_dither_is_even_for_a_gradient_of_any_period(period):
    counts = np.arange(400)[:, None] * period + np.arange(20)
    shares = dither(NUMPY, counts.astype(np.int32)) / 2**16
    np.testing.assert_array_equal(shares, codes.share(counts + 1))
    np.testing.assert_allclose(np.mean(shares < 0.25, 0), 0.25, atol=0.1)


@pytest.mark.parametrize("state", STATES)
def test_a_skip_leaves_no_trace(backend, state):
    start, grads = draw(4, SHAPES)
    bad = {name: x * np.inf for name, x in grads[0].items()}
    a, b = (make(backend, spec(state), start, "float32") for _ in range(2))
    np.testing.assert_array_equal(flat(run(a, grads)), flat(run(b, [*grads[:2], bad, *grads[2:]])))
    assert_same_state(a, b)
    assert b.metrics["skipped"] == 1


@pytest.mark.parametrize("rule", ["adamw", "adopt", "adagrad"])
def test_a_reset_gives_a_fresh_run(backend, rule):
    start, grads = draw(6, SHAPES)
    options = {"initial_accumulator_value": 0.1} if rule == "adagrad" else {}
    used = make(backend, spec("8bit", rule, **options), start, "float32")
    fresh = make(backend, spec("8bit", rule, **options), run(used, grads[:3]), "float32")
    used.reset()
    np.testing.assert_array_equal(flat(run(used, grads[3:])), flat(run(fresh, grads[3:])))


@pytest.mark.parametrize("state", STATES)
def test_members_are_runs_of_their_own(backend, state):
    (start, grads), (other, others) = draw(3, SHAPES), draw(3, SHAPES, seed=1)

    def both(a, b):
        return {name: np.stack([a[name], b[name] * 2**-20]) for name in a}

    ensemble = make(backend, spec(state), both(start, other), "float32", members=2)
    run(ensemble, map(both, grads, others))
    before = slots(ensemble)
    ensemble.step(both(grads[0], others[0]), active=[True, False])
    alone = make(backend, spec(state), start, "float32")
    run(alone, [*grads, grads[0]])
    for name, x in slots(ensemble).items():
        np.testing.assert_array_equal(x[1], before[name][1])
        assert np.mean(x[0] == slots(alone)[name]) > 0.999  # A compiler may fuse them otherwise.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("state", STATES)
def test_a_run_resumes_bit_for_bit(narrow_backend, tmp_path, state, dtype):
    chain = {"name": "adamw", **FULL_CHAIN, "precision": {"state": state}}
    start, grads = draw(12, SHAPES)
    whole, resumed = (make(narrow_backend, chain, start, dtype) for _ in range(2))
    run(whole, grads[:5])
    whole.save(tmp_path / "run", params=True)
    resumed.load(tmp_path / "run")
    copies = [pickle.loads(pickle.dumps(whole)), copy.deepcopy(whole)] * (narrow_backend != "keras")
    expected = flat(run(whole, grads[5:]))
    for other in (resumed, *copies):
        np.testing.assert_array_equal(flat(run(other, grads[5:])), expected)
        assert_same_state(other, whole)


@pytest.mark.filterwarnings("ignore:the run goes on under another spec")
@pytest.mark.parametrize(
    ("old", "new"), [("8bit", "float32"), ("float32", "8bit"), ("bfloat16", "8bit")]
)
def test_the_portable_file_moves_a_run_to_another_precision(backend, tmp_path, old, new):
    start, grads = draw(3, SHAPES)
    source, target = make("numpy", spec(old), start), make(backend, spec(new), start, "float32")
    run(source, grads)
    source.save(tmp_path / "run")
    target.load(tmp_path / "run")
    for name, x in slots(source).items():
        expected = codes.in_8_bits(x, 0.5, name == "exp_avg", 256) if new == "8bit" else x
        np.testing.assert_array_equal(slots(target)[name], expected)
    size = (tmp_path / "run").stat().st_size / (16 * 512)
    assert size > 8 if old == "float32" else size < 5


@pytest.mark.parametrize("state", STATES)
def test_the_backends_runs_agree(backend, state):
    start, grads = draw(100, SHAPES)
    expected = run(make("numpy", spec(state), start), grads)
    result = run(make(backend, spec(state), start, "float32"), grads)
    assert relative_error(result, expected, start) < 1e-3


def test_a_group_has_a_precision_of_its_own(backend):
    shapes = dict.fromkeys("abc", (16, 256))
    start, grads = draw(3, shapes)
    groups = [
        {"match": "a", "precision": {"state": "float32"}},
        {"match": "b", "precision": {"state": "bfloat16"}},
    ]
    mixed = run(make(backend, spec("8bit", groups=groups), start, "float32"), grads)
    for name, state in zip("abc", ("float32", *STATES), strict=True):
        alone = run(make("numpy", spec(state), start), grads)
        assert np.mean(np.abs(mixed[name] - alone[name]) < 1e-6) > 0.999
        assert not any(np.mean(np.abs(mixed[x] - alone[x]) < 1e-6) > 0.9 for x in {*"abc"} - {name})


@pytest.mark.parametrize("state", STATES)
def test_lookahead_restarts_compact_slots(backend, state):
    start, grads = draw(3, SHAPES)
    optimizer = make(
        backend, spec(state, lookahead={"period": 3, "reset_state": True}), start, "float32"
    )
    run(optimizer, grads[:2])
    assert slots(optimizer)["exp_avg_sq"].all()
    weights = run(optimizer, grads[2:])
    assert not (slots(optimizer)["exp_avg_sq"].any() or slots(optimizer)["exp_avg"].any())
    np.testing.assert_allclose(slots(optimizer)["slow"], weights["w"], 1e-6)
