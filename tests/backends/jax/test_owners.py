"""Each matrix has one owner. JAX fixes its devices at the start, so the checks are scripts."""

import dataclasses

import jax
import pytest

import optiframe
from optiframe.compiler import owners as of_graphs
from optiframe.compiler.graph import Graph
from optiframe.plan.plan import Cohort, Plan
from optiframe.spec import probing
from optiframe_jax.ops import JaxOps
from optiframe_jax.step import cutting, owners
from support import devices


@pytest.mark.long
def test_products_collectives_numbers_and_transformations_on_four_devices(tmp_path):
    devices.launch("jax_owners", tmp_path, JAX_PLATFORMS="cpu")


@pytest.mark.long
def test_four_processes_share_the_matrices_and_two_resume(tmp_path):
    devices.launch("jax_processes", tmp_path, JAX_PLATFORMS="cpu")


def test_a_new_field_of_a_cohort_gets_a_trace_of_its_own():
    newer = dataclasses.make_dataclass("Newer", ["new"], bases=(Cohort,), frozen=True, eq=False)
    cohort, *_ = Plan.of_samples(optiframe.to_optax("muon").spec).cohorts
    fields = [getattr(cohort, x.name) for x in dataclasses.fields(cohort)]
    assert len({owners._chain(newer(*fields, x)) for x in (0, 0, 1)}) == 2


@pytest.mark.parametrize("name", sorted(probing.DECOMPOSING - {"cond"}))
def test_a_decomposition_costs_what_it_does_in_a_graph(name):
    count, graph = 1 + (name == "solve"), Graph()
    results = getattr(graph, name)(*(graph.array(at, (8, 8)) for at in range(count)))
    expected = of_graphs.multiplications(graph, [x.number for x in jax.tree.leaves(results)])
    cut = cutting.Cut(getattr(JaxOps(), name), [jax.ShapeDtypeStruct((8, 8), "float32")] * count)
    assert 8**3 < expected <= cut.cost < 2 * expected
