"""Cuts a traced function around its matrix operations, so that another device can run those."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

from optiframe.base.ops import Array
from optiframe.compiler.owners import PRODUCTS_IN_A_DECOMPOSITION

_DECOMPOSITIONS = ("cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd")
"""JAX's primitives, which lie behind those in `probing.DECOMPOSING` and behind `xp.lib.linalg`."""


class Cut:
    """`function(*arguments)` is `after(arguments, middle(*before(arguments)))`.

    The middle holds the matrix operations and all that lies between them. The rest stays on the
    shards, so Muon sends one tensor each way.
    """

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        kinds = jax.tree.map(_without_mesh, arguments)
        # A trace holds on to its mesh, and the middle will run inside a `shard_map`.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*kinds)
        whole, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        self._whole, self._constants = whole, closed.consts
        self._results, self._given = jax.tree.structure(shapes), [*whole.constvars, *whole.invars]
        core = [] if whole.effects else _core(whole.eqns)  # An effect must happen exactly once.
        self.has_middle = bool(core)
        self.slices: int | None = None
        """For a stack, its length. The middle then takes one slice of each array."""
        if len(core) == 1 and (body := _mapped(core[0])):
            self._sent, self._returned = core[0].invars, core[0].outvars
            self._middle, self.slices = body, core[0].params["length"]
        else:
            made = {x for eqn in core for x in eqn.outvars}
            rest = [eqn for eqn in whole.eqns if made.isdisjoint(eqn.outvars)]
            read = _variables([*(x for eqn in rest for x in eqn.invars), *whole.outvars])
            wanted = [x for x in _variables(x for eqn in core for x in eqn.invars) if x not in made]
            self._returned = [x for x in read if x in made]
            self._sent = _cheapest(whole, wanted, self._returned)
            self._middle = _part(whole, self._sent, self._returned)
        self.cost = _cost(self._middle.eqns)
        """About how many multiplications the middle makes."""
        self.elements: int = max(
            sum(x.aval.size for x in xs) for xs in (self._sent, self._returned)
        )
        """How many travel to the owner or back, whichever is more."""

    def before(self, arguments: Any) -> list[Array]:
        part = _part(self._whole, self._given, self._sent)
        return _evaluated(part, *self._constants, *jax.tree.leaves(arguments))

    def middle(self, *sent: Array) -> list[Array]:
        return _evaluated(self._middle, *sent)

    def after(self, arguments: Any, returned: Sequence[Array]) -> Any:
        part = _part(self._whole, [*self._given, *self._returned], self._whole.outvars)
        results = _evaluated(part, *self._constants, *jax.tree.leaves(arguments), *returned)
        return self._results.unflatten(results)

    @functools.cached_property
    def returns(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self._middle.outvars]


def _without_mesh(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(x for x in atoms if not isinstance(x, Literal)))


def _inner(eqn: Any) -> Iterator[Jaxpr]:
    for x in jax.tree.leaves(eqn.params):
        if isinstance(x, (Jaxpr, ClosedJaxpr)):
            yield x.jaxpr if isinstance(x, ClosedJaxpr) else x


def _cost(eqns: Iterable[Any]) -> int:
    """A product with a vector counts as free, since it costs less than sending the matrix."""
    total = 0
    for eqn in eqns:
        shapes = [getattr(x.aval, "shape", ()) for x in eqn.invars]
        if eqn.primitive.name == "dot_general" and min(map(len, shapes)) > 1:
            (summed, _), _ = eqn.params["dimension_numbers"]
            total += eqn.outvars[0].aval.size * math.prod(shapes[0][axis] for axis in summed)
        elif eqn.primitive.name in _DECOMPOSITIONS:
            total += PRODUCTS_IN_A_DECOMPOSITION * math.prod(shapes[0]) * min(shapes[0][-2:])
        total += eqn.params.get("length", 1) * sum(_cost(x.eqns) for x in _inner(eqn))
    return total


def _core(eqns: Sequence[Any]) -> list[Any]:
    """The matrix operations, and those that both follow one and lead to one."""
    later, following = set[Var](), []
    for eqn in eqns:
        if _cost([eqn]) or not later.isdisjoint(_variables(eqn.invars)):
            later.update(eqn.outvars)
            following.append(eqn)
    needed, core = set[Var](), []
    for eqn in reversed(following):
        if _cost([eqn]) or not needed.isdisjoint(eqn.outvars):
            needed.update(_variables(eqn.invars))
            core.append(eqn)
    return core[::-1]


def _mapped(eqn: Any) -> Jaxpr | None:
    """The body of a `scan` that only maps over the first axis of each of its operands."""
    if eqn.primitive.name != "scan" or (closed := eqn.params["jaxpr"]).consts:
        return None
    body: Jaxpr = closed.jaxpr
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
    return body if all(x.aval.ndim > one.aval.ndim for x, one in pairs) else None


def _bytes(variables: Iterable[Any]) -> int:
    return sum(x.aval.size * x.aval.dtype.itemsize for x in variables)


def _cheapest(whole: Jaxpr, wanted: Sequence[Any], returned: Sequence[Any]) -> list[Any]:
    """What to send so that the middle has the `wanted` values.

    The middle takes over the work that needs no further array, such as a reshape or a norm. On the
    shards, that would cost a collective for each matrix.
    """
    sent = dict.fromkeys(wanted)
    for eqn in reversed(whole.eqns):
        made, read = [x for x in eqn.outvars if x in sent], _variables(eqn.invars)
        further = [x for x in read if x.aval.shape and x not in sent]
        if any(x.aval.shape for x in made) and len(further) < 2 and _bytes(further) <= _bytes(made):
            sent = {x: None for x in [*sent, *read] if x not in made}
    inputs = [*whole.constvars, *whole.invars]
    sent |= dict.fromkeys(x for x in inputs if not x.aval.shape)
    at_hand = set(sent)
    for eqn in whole.eqns:
        if at_hand.issuperset(_variables(eqn.invars)):
            at_hand.update(eqn.outvars)
            sent = {x: None for x in sent if x not in eqn.outvars}
    used = {x for eqn in _part(whole, list(sent), returned).eqns for x in _variables(eqn.invars)}
    return [x for x in sent if x in used]


def _part(whole: Jaxpr, inputs: Sequence[Any], outputs: Sequence[Any]) -> Jaxpr:
    """The equations that lead from `inputs` to `outputs`."""
    given, eqns = set(inputs), []
    needed = set(_variables(outputs)) - given
    for eqn in reversed(whole.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(x for x in _variables(eqn.invars) if x not in given)
            eqns.append(eqn)
    names = whole.debug_info._replace(arg_names=None, result_paths=None)
    return Jaxpr((), inputs, outputs, eqns[::-1], debug_info=names)


def _evaluated(jaxpr: Jaxpr, *arguments: Array) -> list[Array]:
    return list(jax.core.eval_jaxpr(jaxpr, (), *arguments))
