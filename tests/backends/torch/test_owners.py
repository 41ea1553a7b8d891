"""Each matrix has one owner: four real processes against one device."""

import functools

import pytest
import torch

import optiframe
from support import devices
from support.devices import torch_owners as script

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:skipped an update")]


@pytest.fixture(autouse=True)
def registered(registries):
    script.register()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = devices.launch("torch_owners", tmp_path_factory.mktemp("owners"), TRITON_INTERPRET="0")
    return [torch.load(folder / f"found-{rank}") for rank in range(script.RANKS)]


@functools.cache
def on_one_device(case, kind, dtype):
    model = script.Network(kind, dtype)
    optimizer = optiframe.to_torch(script.SPECS[case], model)
    script.train(model, optimizer, script.CALLS)
    assert optimizer.metrics["skipped"] == 1
    return script.outcome(optimizer)


def comparable(outcome):
    """The run's counters lie in any one entry, and the signs of SOAP's bases are arbitrary."""
    return [
        {n: x.abs() if "basis0" in each else x for n, x in each.items()}
        for each in ({n: x for n, x in each.items() if "." not in n} for each in outcome)
    ]


@pytest.mark.parametrize("run", script.RUNS, ids=lambda run: "-".join(filter(None, run)))
def test_the_weights_and_the_state_are_those_of_one_device(ranks, run):
    engine, case, kind, special = run
    expected = comparable(on_one_device(case, kind, script.dtype_for(special)))
    for found, path in (each[run] for each in ranks):
        if special == "in bfloat16":  # The average holds the weights with their remainders.
            for ours, theirs in zip(comparable(found), expected, strict=True):
                torch.testing.assert_close(ours["average"], theirs["average"], rtol=0, atol=1e-5)
        else:
            torch.testing.assert_close(comparable(found), expected, rtol=0, atol=1e-9)
        assert any(name.endswith("_codes") for name in found[0]) == ("8bit" in case)
        has_owner = engine != "ddp" or case != "adafactor"  # It has no products.
        count = 2 if "two ranks" in special else 4
        assert (path == f"owned: shared out among {count} ranks") == has_owner


@pytest.mark.parametrize(("engine", "case", "depth"), script.COUNTED)
def test_a_rank_does_a_quarter_of_the_products_in_a_few_collectives(ranks, engine, case, depth):
    whole, *_ = script.counted(case, script.Network(depth))
    for (products, collectives, _), (_, of_twice_as_many, _) in (x[engine, case] for x in ranks):
        assert 0 < 0.18 * whole <= products <= 0.32 * whole
        assert 0 < collectives == of_twice_as_many <= 6


def test_muon_sends_each_matrix_once_each_way(ranks):
    elements = sum(x.numel() for x in script.Network(3).parameters() if x.ndim == 2)
    assert sum(each["fsdp", "muon"][0][2] for each in ranks) == 2 * elements


def test_soap_sends_no_bases_between_its_refreshes(ranks):
    layer = [(16, 16)] * 4 + [(16, 64)] * 2
    elements = 4 * sum(3 * rows * columns + rows**2 + columns**2 for rows, columns in layer)
    assert [each["ddp", "soap"][0][2] for each in ranks] == [elements] * script.RANKS


@pytest.mark.parametrize(("how", "reason"), (script.APART | script.EDITS).items())
def test_ranks_part_and_warn_once_if_their_updates_may_differ(ranks, how, reason):
    for found, expected, path, warnings in (each[how] for each in ranks):
        torch.testing.assert_close(comparable(found), comparable(expected), rtol=0, atol=1e-9)
        assert ("owned" in path) == (reason is None)
        assert [reason in x for x in warnings] == [True] * (reason is not None)
    if reason:
        at = 2 if how in script.APART else -1
        assert not torch.equal(*(each[how][0][at]["weight"] for each in ranks[:2]))


@pytest.mark.parametrize("engine", ["fsdp", "ddp"])
def test_a_rule_that_draws_gives_the_noise_of_one_device(ranks, engine):
    with torch.random.fork_rng(devices=[]):
        expected = script.noisy(engine, None)
    for each in ranks:
        torch.testing.assert_close(each[engine, "noisy"], expected, rtol=0, atol=0)


def test_a_rule_that_begins_to_draw_at_its_owner_is_refused(ranks):
    assert all("Draw in every update" in each["noisy later"] for each in ranks)


def test_one_large_matrix_is_not_padded_for_every_rank(ranks):
    assert all(5 * 7 <= each["lopsided"] <= 2 * 5 * 7 for each in ranks)


def test_a_step_that_some_ranks_leave_out_fails_and_pairs_with_no_collective(ranks):
    for (error,), count in (each["missed"] for each in ranks):
        assert "Call it on every rank" in error
        assert "model.module" in error
        assert count == script.RANKS
