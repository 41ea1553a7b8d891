import runpy

import pytest

import support

pytestmark = pytest.mark.long


def main(name):
    return runpy.run_path(str(support.ROOT / "examples" / name))["main"]


def test_a_population_finds_a_better_rate_than_any_that_it_began_with():
    (fixed_error, _), (error, rate) = map(main("population.py"), (False, True))
    assert error < fixed_error / 5
    assert rate > 1e-3


def test_td3_learns_with_the_averages_as_its_targets():
    before, after = main("pendulum_td3.py")()
    assert before < -1000
    assert after > -400


def test_trpo_learns_from_one_spec(framework):
    lengths = main("cartpole_trpo.py")(framework, updates=10)
    assert lengths[0] < 40
    assert lengths[-1] > 70


@pytest.mark.parametrize("name", ["three_frameworks.py", "uncertainty.py", "fitted_q.py"])
def test_a_script_passes_its_own_assertions(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with support.precision(32):
        runpy.run_path(str(support.ROOT / "examples" / name))


def test_the_reports_on_a_ppo_port_lead_to_its_five_mistakes_in_turn():
    with support.precision(32):
        *wrong, right = main("port_ppo.py")()
    assert [(x.first_step, x.first_layer, x.causes) for x in wrong] == [
        (1, "between actor.0 and actor.2", ["activation"]),
        (1, "actor.3", ["epsilon"]),
        (1, "the loss", []),
        (1, None, ["eps"]),
        (321, None, ["lr"]),
    ]
    assert right.passed and right.horizon == 3200


def test_dqn_learns_with_a_hard_target_and_redo_and_plots_its_norms(tmp_path):
    lengths, recycled = main("cartpole_redo.py")(plot=tmp_path / "redo.png")
    assert sum(lengths[:10]) / 10 < 30 and sum(lengths[-10:]) / 10 > 90
    assert recycled > 0 and (tmp_path / "redo.png").read_bytes().startswith(b"\x89PNG")
