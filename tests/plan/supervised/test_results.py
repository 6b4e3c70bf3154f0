"""The planner's part in a job's record, and in the copying of its results."""

import json

from tests.plan.supervised.test_snapshots import BUG
from tests.plan.supervised.world import training
from torchrelay.protocol.messages import RankExit, status_digest


def copying(world, **changes):
    for rank in (0, 1):
        world.holder(rank).agent.change(endings=[RankExit(rank, exit_code=0)], **changes)
    return world


def test_a_long_copy_of_the_results_is_no_hang_and_a_failed_one_is_named():
    world = training(hang_after="10s")
    world.train(5)
    attempt = copying(world, is_copying_results=True).settle(600).state.attempt
    assert (attempt.number, attempt.stopped_at, attempt.stalled_since) == (1, None, None)
    for rank in (0, 1):
        world.holder(rank).agent.running = []
    copying(world, is_copying_results=False, results_problem="the disk is full").settle()
    assert world.status.current.message.endswith("are lost: the disk is full.")


def test_one_agent_gets_each_status_once():
    world = training()

    def sent():
        world.settle(1)
        return [order.status for order in world.decide().orders.values() if order.status]

    assert not sent(), "an older agent"
    for rank in (0, 1):
        world.holder(rank).agent.change(status_digest="")
    [status] = sent()
    for rank in (0, 1):
        world.holder(rank).agent.change(status_digest=status_digest(status))
    assert not sent()
    world.end_rank(0, **BUG)
    world.settle()
    [status] = sent()
    assert json.loads(status)["supervision"]["lastCause"]["kind"] == "Exception"
