"""When an attempt may resume from the snapshots in its pods' memory."""

import pytest

from tests.plan.supervised.world import ECC, ECHO, supervised, training
from torchrelay.plan.history import compaction

KILLED = {"signal": "SIGKILL"}
BUG = {"error": "KeyError: 'loss'", "place": "train.py:9"}
DIVERGED = {
    "error": "torchrelay.train.errors.Diverged: NaN",
    "error_type": "torchrelay.train.errors.Diverged",
}
LOST = {"error": ECHO}
TIMEOUT = {"error": "RuntimeError: Timed out waiting 1800000ms for recv operation to complete"}


def crash(world, step, ending, **progress):
    """Return the next attempt's assignment."""
    world.train(step)
    for rank in (0, 1):
        world.holder(rank).agent.progress(snapshot_step=step, **progress)
    world.settle().end_rank(1, **ending)
    if ending in (LOST, TIMEOUT):
        world.end_ranks(**ending)
    world.settle(10)
    return None if world.status.finished else world.holder(0).agent.assignment


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        pytest.param(KILLED, "", id="a kill"),
        pytest.param(BUG, "", id="an exception"),
        pytest.param(DIVERGED, "diverged", id="they may hold the NaN"),
        pytest.param(TIMEOUT, "failed collective", id="a timeout"),
        pytest.param(LOST, "failed collective", id="lost connections"),
    ],
)
def test_they_are_discarded_if_the_fault_may_have_reached_them(ending, reason):
    assignment = crash(training(), 50, ending)
    assert assignment.takes_snapshots
    assert reason in assignment.discard_snapshots
    assert bool(assignment.discard_snapshots) == bool(reason)


@pytest.mark.parametrize("ending", [ECC, DIVERGED], ids=["a device", "divergence"])
def test_they_are_discarded_even_if_an_eviction_at_that_moment_takes_the_blame(ending):
    world = training()
    world.train(50)
    world.end_rank(1, **ending)
    world.delete(world.holder(1), "EvictionByEvictionAPI")
    world.settle(60)
    assert world.state.last_cause.kind == "Evicted"
    assert world.holder(0).agent.assignment.discard_snapshots


def test_a_job_that_has_run_out_of_memory_has_none_from_then_on(monkeypatch):
    monkeypatch.setattr(compaction, "MAX_RECORDS", 2)
    world = training(retry=99)
    for step in (50, 60, 70, 80):
        assignment = crash(world, step, KILLED | {"out_of_memory": step == 50})
        assert (assignment.takes_snapshots, bool(assignment.discard_snapshots)) == (False, True)
    assert "OutOfMemory" in world.state.history.earlier.causes


def test_after_two_failures_from_one_snapshot_it_goes_back_to_storage():
    world = training()
    assert not crash(world, 50, KILLED).discard_snapshots
    assert not crash(world, 50, KILLED, from_snapshot=True).discard_snapshots
    assert "failed again" in crash(world, 50, KILLED, from_snapshot=True).discard_snapshots
    assert not crash(world, 60, KILLED).discard_snapshots
    assert [each.from_snapshot for each in world.state.history.attempts] == [False, True, True, False, False]


def test_a_permanent_exception_fails_the_job_only_once_storage_has_been_tried():
    world = training()
    crash(world, 50, BUG)
    assert "failed again" in crash(world, 50, BUG, from_snapshot=True).discard_snapshots
    assert crash(world, 50, BUG).stops_at_once
    world.end_ranks(exit_code=143)
    assert "twice running" in world.settle().status.failure.message


@pytest.mark.parametrize(("retry", "used"), [(None, 0), (9, 5)])
def test_a_snapshot_of_new_steps_earns_the_retry_as_a_checkpoint_does(retry, used):
    world = training(retry=retry)
    for step in range(10, 60, 10):
        crash(world, step, KILLED, from_snapshot=True)
    assert world.state.retries_used == used
    crash(world, 50, KILLED, from_snapshot=True)
    assert world.state.retries_used == used + 1


def failing(**progress):
    """Return a job that has no retry left, after a crash."""
    world = training(retry=0)
    crash(world, 50, KILLED, **progress)
    return world


@pytest.mark.parametrize("ending", [{"exit_code": 143}, {"exit_code": 0}, BUG, None], ids=str)
def test_a_job_that_fails_for_good_first_saves_its_snapshot_however_that_ends(ending):
    world = failing(saved_step=40)
    assignment = world.holder(0).agent.assignment
    assert (assignment.stops_at_once, assignment.discard_snapshots) == (True, "")
    assert (world.state.attempt.number, world.status.finished) == (2, False)
    if ending:
        world.end_ranks(**ending)
    world.settle(0 if ending else 300)
    assert (world.status.state, world.status.failure.reason) == ("Failed", "Fault")
    assert world.status.failure.message == world.state.last_cause.message
    assert [each.cause.kind for each in world.state.history.attempts] == ["Signal", "FinalSave"]


def test_there_is_no_final_save_of_what_storage_has_or_may_be_damaged():
    assert failing(saved_step=50).status.state == "Failed"
    assert crash(training(retry=0), 50, DIVERGED) is None


def test_there_is_none_without_every_pod():
    world = training(retry=0)
    world.train(50)
    world.holder(0).agent.progress(snapshot_step=50)
    world.settle().end_pod(world.holder(1), 137)
    assert (world.settle(10).status.state, world.state.attempt.number, len(world.pods)) == ("Failed", 1, 2)


def test_there_is_none_at_a_size_that_the_job_no_longer_allows():
    world = training(retry=0)
    world.train(50)
    world.holder(0).agent.progress(snapshot_step=50)
    world.settle().end_rank(1, signal="SIGKILL")
    world.edit(supervised(3, retry=0))
    assert (world.settle(10).status.state, world.state.attempt.number) == ("Failed", 1)


def test_a_suspension_during_the_final_save_does_not_revive_the_job():
    world = failing()
    world.edit(supervised(retry=0, policy={"suspend": True}))
    world.settle().end_ranks(exit_code=143)
    assert world.settle().status.state == "Failed"


def evict(world, *ranks):
    for rank in ranks:
        world.delete(world.holder(rank), "EvictionByEvictionAPI")


def share_a_node(world):
    world.holder(1).node = world.holder(0).node
    evict(world, 0, 1)


def with_no_room(world):
    world.room = 2
    evict(world, 1)


def stopping(world, change):
    """Return the order of a member that the change leaves alone, once it is told to stop."""
    world.train(50)
    member = world.holder(world.state.attempt.world_size - 1)
    change(world)
    for _ in range(100):
        if not member.agent.order.assignment:
            return member.agent.order
        world.now += 0.5
        world.round()
    raise AssertionError("the attempt goes on")


@pytest.mark.parametrize(
    ("workers", "settings", "change", "suffices"),
    [
        pytest.param(3, {"spares": "1"}, lambda world: evict(world, 0), True, id="a spare takes over"),
        pytest.param(2, {}, lambda world: evict(world, 0), True, id="a replacement is warm"),
        pytest.param(2, {}, with_no_room, False, id="no replacement has a node"),
        pytest.param(2, {"fewest": 1}, with_no_room, True, id="an elastic job needs none"),
        pytest.param(5, {"spares": "2"}, lambda world: evict(world, 0, 1), False, id="two nodes leave"),
        pytest.param(5, {"spares": "2"}, share_a_node, True, id="two pods of one node leave"),
        pytest.param(2, {"spares": "1"}, lambda world: evict(world, 0), False, id="the only member leaves"),
        pytest.param(2, {}, lambda world: world.edit(supervised(3)), True, id="it grows"),
        pytest.param(3, {}, lambda world: world.edit(supervised(2)), True, id="it shrinks by one"),
        pytest.param(
            3,
            {"spares": "1"},
            lambda world: world.edit(supervised(2, spares="1")),
            True,
            id="a member becomes a spare",
        ),
        pytest.param(4, {}, lambda world: world.edit(supervised(2)), False, id="it shrinks by two nodes"),
        pytest.param(
            2, {}, lambda world: world.edit(supervised(policy={"suspend": True})), False, id="it is suspended"
        ),
    ],
)
def test_a_planned_stop_may_end_on_a_snapshot_if_a_copy_stays_and_the_job_can_go_on(
    workers, settings, change, suffices
):
    order = stopping(training(workers, **settings), change)
    assert (order.grace_seconds > 0, order.snapshot_suffices) == (True, suffices)


def test_a_second_eviction_during_the_stop_calls_for_a_save():
    world = training(5, spares="2")
    assert stopping(world, lambda world: evict(world, 0)).snapshot_suffices
    evict(world, 1)
    assert not world.settle().holder(2).agent.order.snapshot_suffices


@pytest.mark.parametrize(
    ("snapshot_step", "is_suspended", "lost"), [(50, False, 0), (45, False, 5), (50, True, 10)]
)
def test_steps_that_are_left_in_memory_are_lost_only_if_no_attempt_follows(snapshot_step, is_suspended, lost):
    world = training(3, spares="1")
    stopping(world, lambda world: evict(world, 0))
    for rank in (0, 1):
        world.holder(rank).agent.progress(saved_step=40, snapshot_step=snapshot_step)
    if is_suspended:
        world.edit(supervised(3, spares="1", policy={"suspend": True}))
    world.settle().end_ranks(exit_code=143)
    assert (world.settle().state.last_cause.lost_steps or 0) == lost


def test_an_attempt_knows_if_storage_lacks_its_snapshot_even_after_a_failed_start():
    world = training(retry=9)
    assert not crash(world, 50, KILLED, saved_step=50).has_unsaved_snapshot
    assert crash(world, 60, KILLED, saved_step=50).has_unsaved_snapshot
    world.end_rank(1, **KILLED)
    assert world.settle(10).holder(0).agent.assignment.has_unsaved_snapshot
    world.edit(supervised(retry=9, policy={"suspend": True}))
    world.settle().end_ranks(exit_code=143)
    assert world.settle().state.snapshot_step is None
