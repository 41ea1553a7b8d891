"""The jobs are in tests/support/hosts."""

import pytest

from support import hosts

JOBS = ["tf_agents:Dqn", "tf_agents:Ppo"]


@pytest.mark.parametrize("job", JOBS)
def test_an_equal_spec_gives_the_weights_of_the_stock_run(job):
    hosts.check_stock_run(job)


def test_the_full_chain_resumes_in_a_new_process(tmp_path, subtests):
    hosts.check_resuming(JOBS, tmp_path, subtests)
