"""A rank that waits for a debugger is no hang."""

import pytest

from tests.plan.supervised.test_snapshots import BUG, TIMEOUT
from tests.plan.supervised.world import training


def paused(**settings):
    world = training(**settings)
    world.train(5)
    world.holder(1).agent.change(paused_ranks=[1])
    return world.settle()


def test_it_outlasts_every_timeout_and_a_new_operator():
    world = paused(hang_after="10s").settle(120)
    world.end_rank(0, **TIMEOUT)
    world.restart_operator()
    attempt = world.settle(120).state.attempt
    assert (attempt.number, attempt.paused_ranks, attempt.stopped_at) == (1, "1", None)
    assert "Stalled" not in world.reasons()
    world.holder(1).agent.change(paused_ranks=[])
    assert world.settle(30).state.attempt.number > 1


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda world: world.end_rank(0, **BUG), "Exception"),
        (lambda world: world.power_off(world.holder(1)), "NodeLost"),
    ],
)
def test_a_fault_ends_the_pause(fault, kind):
    world = paused()
    fault(world)
    assert (world.settle(60).state.last_cause.kind, world.state.attempt.paused_ranks) == (kind, "")
