"""Reading the state of optax's own transformations."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optiframe.backend import Driver
from optiframe.backend.stock import ADAM, RADAM, SGD, Deferred, Held, Stock
from optiframe.errors import CheckpointError
from optiframe.rules.prodigy import Prodigy
from optiframe_jax.describe import named_leaves

_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
_RMS = ("rmsprop",), {"nu": "square_avg"}
_CENTERED = ("rmsprop",), {"nu": "square_avg", "mu": "grad_avg"}
# For each class of state: the rules that use it, and our names for its fields.
_STATES: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    "ScaleByAdamState": ((*ADAM, *RADAM, "nadam", "lamb", "adamax", "yogi", "adopt"), _MOMENTS),
    "ScaleByBeliefState": (("adabelief",), {"mu": "exp_avg", "nu": "exp_avg_var"}),
    "ScaleByNovogradState": (("novograd",), {"mu": "momentum_buffer", "nu": "square_avg"}),
    "ScaleByAdanState": (
        ("adan",),
        {"m": "exp_avg", "v": "exp_avg_diff", "n": "exp_avg_sq", "g": "prev"},
    ),
    "ScaleByRpropState": (("rprop",), {"step_sizes": "step_size", "prev_updates": "prev"}),
    "ScaleByOptimisticGradientState": (
        ("optimistic_sgd", "optimistic_adam"),
        {"previous_gradient": "prev"},
    ),
    "EmaState": (("sign_sgd",), {"ema": "exp_avg"}),
    "ScaleBySM3State": (("sm3",), {"nu": "exp_avg"}),
    "ProdigyState": (
        ("prodigy",),
        {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "grad_sum": "s", "params0": "p0"},
    ),
    "ScaleByAmsgradState": (ADAM, _MOMENTS | {"nu_max": "max_exp_avg_sq"}),
    "ScaleByLionState": (("lion",), {"mu": "exp_avg"}),
    "ScaleByAdemamixState": (
        ("ademamix",),
        {"m1": "exp_avg", "m2": "exp_avg_slow", "nu": "exp_avg_sq"},
    ),
    "MuonState": (("muon",), {"mu": "momentum_buffer"}),
    "ScaleByRssState": (("adagrad",), {"sum_of_squares": "sum"}),
    "ScaleByAdaDeltaState": (("adadelta",), {"e_g": "square_avg", "e_x": "acc_delta"}),
    "ScaleByRmsState": _RMS,
    "ScaleByRmsWithCountState": _RMS,
    "ScaleByRStdDevState": _CENTERED,
    "ScaleByRStdDevWithCountState": _CENTERED,
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "ScaleByAmsgradState": {"amsgrad_mode": "corrected"},
    "ScaleByNovogradState": {"lr_in_momentum": False},
    "ScaleByRpropState": {"delayed": True},
    "ScaleByAdanState": {"change_weight": "complement"},
}
_WITHOUT_STATE = (*SGD, "lars", "fromage", "sign_sgd", "polyak_sgd")
"""The rules that keep no state, or only a momentum."""
_INNER = ("inner_state", "inner_states", "inner_opt_state", "fast_state")
_WRAPPERS = (
    "MaskedState",
    "PartitionState",
    "MultiTransformState",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "ScaleByScheduleState",
    "WeightDecaySchedule",
    "AddNoiseState",
)


class _Reader:
    """Walks a chain's state. A transformation's class of state tells what it holds."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._by_name = {info.name: Held(_WITHOUT_STATE) for info in driver.plan.infos}
        self.stock = Stock("the optax state", list(self._by_name.values()), set())

    def visit(self, node: Any, is_last: bool = False) -> None:
        kind = type(node).__name__
        if not jax.tree.leaves(node):
            return
        if type(node) in (tuple, list) or isinstance(node, Mapping):
            children = list(node.values() if isinstance(node, Mapping) else node)
            for position, child in enumerate(children):
                self.visit(child, 0 < position == len(children) - 1)
            return
        if kind in _STATES and not (kind == "EmaState" and is_last):  # There it averages updates.
            rules, names = _STATES[kind]
            for field, slot in names.items():
                for held in self._take(slot, getattr(node, field)):
                    held.rules = rules
                    held.options |= _OPTIONS.get(kind, {})
            self._take_particulars(kind, node)
        elif kind == "TraceState":
            # At the end of a chain, as in optax.rmsprop, it sums updates that have the rate's sign.
            for held in self._take("momentum_buffer", node.trace, -1 if is_last else 1):
                held.options["lr_in_momentum"] = is_last
        elif kind == "FactoredState":
            self._take_factored(node)
        elif kind == "MultiStepsState":
            self.stock.pending = _count(node.mini_step)
            self.stock.steps.add(_count(node.gradient_step))
            self._take("accumulated", node.acc_grads, self.stock.pending)  # It keeps the mean.
        elif kind == "ApplyIfFiniteState":
            self.stock.skipped = _count(node.total_notfinite)
        elif kind == "LookaheadState":
            self.stock.since_sync = _count(node.steps_since_sync)
        elif kind == "LookaheadParams":
            self._take("slow", node.slow)
        elif kind not in _WRAPPERS:
            raise CheckpointError(f"cannot adopt a {kind} on JAX: no rule has such a state")
        if "count" in node._fields:
            self.stock.steps.add(_count(node.count))
        for field in filter(node._fields.__contains__, _INNER):
            self.visit(getattr(node, field))

    def _take_particulars(self, kind: str, node: Any) -> None:
        to_numpy, rule = self._driver.storage.to_numpy, self._driver.plan.spec.rule
        if kind == "ScaleByAdanState":
            self.stock.steps.add(_count(node.t))
        elif kind == "ScaleByOptimisticGradientState" and _count(node.is_initial_step):
            self.stock.steps.add(0)
        elif kind == "ScaleBySM3State":  # Each parameter has a list of vectors.
            for path, leaf in named_leaves(node.mu).items():
                name, _, axis = path.rpartition("/")
                held = self._by_name[name]
                if len(held.slots["exp_avg"].shape) > 1:
                    held.maxima[int(axis)] = to_numpy(leaf)
                else:
                    held.slots["sum"] = to_numpy(leaf)
        elif kind == "ProdigyState" and isinstance(rule, Prodigy):
            d, r = (float(*jax.tree.leaves(x)) for x in (node.estim_lr, node.numerator_weighted))
            self.stock.estimates = {"d_growth": d / rule.d0, "d_numerator": r}
            for held in self._by_name.values():
                held.slots["exp_avg"] = held.slots["exp_avg"] / rule.d0
                held.slots["exp_avg_sq"] = held.slots["exp_avg_sq"] / rule.d0**2

    def _take_factored(self, node: Any) -> None:
        for held in self._take("variance", node.v):
            held.rules = ("adafactor",)
        rows, columns = named_leaves(node.v_row), named_leaves(node.v_col)
        for info in self._driver.plan.infos:
            held = self._by_name[info.name]
            if info.name in rows and held.slots["variance"].shape != info.shape:  # A placeholder.
                del held.slots["variance"]
                second, largest = map(int, np.argsort(info.shape)[-2:])
                factors = {largest: rows[info.name], second: columns[info.name]}
                held.factors = {
                    axis: self._driver.storage.to_numpy(x) for axis, x in factors.items()
                }

    def _take(self, slot: str, tree: Any, factor: int = 1) -> list[Held]:
        leaves = named_leaves(tree)
        for name, leaf in leaves.items():
            if name not in self._by_name:
                raise CheckpointError(
                    f"the optax state holds {name}, but the parameters are {list(self._by_name)}"
                )
            if slot in self._by_name[name].slots:
                raise CheckpointError(f"the optax state holds two {slot} for {name}")
            deferred = Deferred(leaf, self._driver.storage.to_numpy)
            self._by_name[name].slots[slot] = deferred.mapped(lambda x: factor * x)
        return [self._by_name[name] for name in leaves]


def _count(value: Any) -> int:
    return int(jax.tree.leaves(value)[0])  # nnx.Optimizer wraps each array in a Variable.


def read_stock(stock: Any, driver: Driver) -> Stock:
    """`stock` is an optax state, or a flax `TrainState` or `nnx.Optimizer` that holds one."""
    reader = _Reader(driver)
    reader.visit(getattr(stock, "opt_state", stock))
    result = reader.stock
    if hasattr(stock, "opt_state") and not result.steps:
        result.steps.add(_count(stock.step))
    for held, cohort in zip(result.held, driver.plan.cohort_of, strict=True):
        assert held is not None
        if result.since_sync is not None and "slow" not in held.slots:
            raise CheckpointError(
                "optax.lookahead keeps the slow weights with the parameters: "
                "pass (state, lookahead_params)"
            )
        if cohort is None or "exp_avg_sq" not in held.slots:
            continue
        if cohort.rule.name == "adopt" and not any(result.steps):
            held.slots = {}
        elif cohort.rule.name == "adamax":
            held.slots["exp_inf"] = held.slots.pop("exp_avg_sq")
        elif cohort.rule.name == "nadam":  # optax needs no running product of its one momentum.
            held.options["constant_momentum"] = True
            held.slots["mu_product"] = np.array(cohort.rule.betas[0] ** max(result.steps))  # type: ignore[attr-defined]
    return result
