"""The NumPy backend: the float64 reference that the others are compared with."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from optiframe.backend import Backend, Driver
from optiframe.backend.driver import Arrays
from optiframe.base import trees
from optiframe.base.ops import NUMPY, Array
from optiframe.params import Described, ParamInfo, describe_leaves
from optiframe.plan.plan import Plan
from optiframe.spec import Spec
from optiframe.state import progress
from optiframe.state.storage import ArrayStorage
from optiframe.state.written import Written, of_member
from optiframe.step.run import culprit_of, pure_step
from optiframe.upgrade import pickles

_DIFFERENCE = 1e-5


class NumpyBackend(Backend):
    name, priority = "numpy", 2

    def handles(self, params: Any) -> bool:
        leaves = trees.flatten(params.tree if isinstance(params, Described) else params).values()
        return all(isinstance(leaf, (np.ndarray, np.generic, float)) for leaf in leaves)

    def driver(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> Driver:
        if isinstance(params, Described):
            params, infos, members, _ = params
        return ReferenceDriver(spec, params, members, infos)


class _Storage(ArrayStorage):
    def read_params(self) -> list[Array]:
        return [np.asarray(leaf, np.float64) for leaf in super().read_params()]

    def like(self, new: Array, old: Array) -> Array:
        return np.array(new, old.dtype)


class ReferenceDriver(Driver):
    """Works on float64 copies, and runs the members of an ensemble one after another."""

    storage: ArrayStorage

    def __init__(
        self, spec: Spec, params: Any, members: int | None, infos: Sequence[ParamInfo] | None
    ) -> None:
        plan = Plan(spec, infos or describe_leaves(trees.flatten(params), members))
        plan.check_selectors()
        self.storage = _Storage(NUMPY, plan, params, members)
        self.storage.write_params(self.storage.read_params())

    @property
    def params(self) -> Any:
        return self.storage.tree

    def step(self, grads: Sequence[Array | None] | None, active: np.ndarray | None) -> None:
        storage, members = self.storage, self.storage.members
        grads = [g if g is None else np.asarray(g, np.float64) for g in grads or ()]
        given, results = (storage.read_params(), grads, storage.state), []
        for j in range(members or 1):
            params, grads, state = (
                trees.mapped(lambda x, j=j: x[j, ...], given) if members else given
            )
            enabled = active is None or bool(active[j])
            written = Written(of_member(storage.settings, j))
            with np.errstate(all="ignore"):
                new = pure_step(NUMPY, self.plan, params, grads, state, written, enabled)
            results.append((new.params, new.state, new.skipped))
        params, state, skipped = trees.mapped(lambda *x: np.array(x if members else x[0]), *results)
        storage.replace_params(params)
        storage.state = state._replace(slots=list(state.slots))
        culprit = functools.partial(culprit_of, NUMPY, self.plan, given[1], given[2].slots)
        progress.report_skip(self.plan, int(skipped.max()), culprit)

    def differentiate(self, loss_fn: Callable[..., Array], args: Sequence[Any]) -> tuple[Any, Any]:
        result = loss_fn(self.params, *args)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("NumPy cannot differentiate, so loss_fn must return (loss, gradients)")
        return result

    def evaluate(self, function: Callable[..., Array], args: Sequence[Any]) -> Any:
        result = function(self.params, *args)
        return result[0] if isinstance(result, tuple) else result

    def curvature(
        self, function: Callable[..., Array], args: Sequence[Any]
    ) -> Callable[[Arrays], Arrays]:
        """Use fourth-order central differences of the gradients, which keep about ten digits."""
        here = self.storage.read_params()

        def slopes(vectors: Arrays, length: float) -> list[Array]:
            moved = [p if v is None else p + length * v for p, v in zip(here, vectors, strict=True)]
            try:
                self.storage.replace_params(moved)
                grads = self.loss_and_gradients(function, args)[1]
            finally:
                self.storage.replace_params(here)
            return [np.zeros_like(p) if g is None else g for p, g in zip(here, grads, strict=True)]

        def product(vectors: Arrays) -> Arrays:
            largest = max(np.abs(v).max(initial=0) for v in vectors if v is not None)
            length = _DIFFERENCE / (largest or 1.0)
            around = zip(*(slopes(vectors, n * length) for n in (1, -1, 2, -2)), strict=True)
            return [(8 * (a - b) - (c - d)) / (12 * length) for a, b, c, d in around]

        return product

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if "_plan" in saved:
            arguments, saved = pickles.reference_driver(saved)
            ReferenceDriver.__init__(self, *arguments)
        super().__setstate__(saved)
