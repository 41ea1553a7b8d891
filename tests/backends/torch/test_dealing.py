"""Which rank owns which matrix."""

import collections

from optiframe.step.dealing import Load, rounds


def matrix(cost, size=1):
    return Load((8, 8), 0, 1, cost, size, 0)


def test_cheap_matrices_make_up_for_costly_ones():
    loads = (matrix(1),) * 8 + (matrix(4),) * 2
    (blocks,), work = rounds(loads, 1, 4, 100), collections.Counter()
    for block in blocks:
        work[block.owner] += loads[block.position].cost
    assert work == dict.fromkeys(range(4), 4)


def test_experts_stay_with_the_rank_that_holds_them():
    (blocks,) = rounds((Load((8, 3, 3), 0, 8, 1, 1, 0),), 1, 4, 100)
    assert [block.owner for block in blocks] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_round_that_is_full_ends_once_every_rank_has_as_much_to_do():
    assert [len(blocks) for blocks in rounds((matrix(1, 10),) * 18, 2, 2, 50)] == [8, 8, 2]
