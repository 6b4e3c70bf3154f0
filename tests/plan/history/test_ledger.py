"""Where the planner books each second, and what it keeps of each attempt."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.plan.scenes import at
from tests.plan.supervised.world import ECHO, World, supervised, training
from torchrelay.dialects.registry import write_status
from torchrelay.explain.history_view import history_of
from torchrelay.model.history import Excerpt
from torchrelay.protocol.messages import Stack, Tail


def history(world):
    found = history_of(world.job, at(world.now))
    assert found.seconds.total == pytest.approx((found.until - at(0)).total_seconds(), abs=1e-6)
    return found


def ledger(world):
    return {name: round(seconds) for name, seconds in history(world).seconds.items() if round(seconds)}


def agents(world):
    return [pod.agent for pod in world.pods.values() if pod.agent and pod.agent.running]


def tell(world, **progress):
    for agent in agents(world):
        agent.progress(**progress)


def train(world, seconds, *, after=0, first_step=0):
    """A step a second, once `after` seconds of start-up have passed."""
    world.settle(after)
    began = world.now
    for agent in agents(world):
        agent.progress(began_at=began - agent.began_at, first_step=first_step)
    return world.settle(seconds, step=1, each_step=lambda: world.train(first_step + int(world.now - began)))


def test_a_job_waits_starts_trains_and_saves():
    world = World(supervised())
    world.room = 1
    assert ledger(world.settle(20)) == {"queued": 20}
    world.room = 2
    assert ledger(world.settle().settle(7)) == {"queued": 20, "starting": 7}
    assert ledger(train(world, 50)) == {"queued": 20, "starting": 7, "training": 50}
    tell(world, saving_seconds=4, saved_step=50)
    world.end_ranks(exit_code=0)
    assert ledger(world.settle().settle(100)) == {"queued": 20, "starting": 7, "training": 46, "saving": 4}
    [only] = history(world).attempts
    assert (only.first_step, only.last_step, only.saved_step, only.cause) == (0, 50, 50, None)


def test_a_crash_costs_a_restart_and_the_steps_since_the_checkpoint():
    world = train(World(supervised()).settle(), 40)
    world.end_rank(1, signal="SIGKILL")
    world.end_rank(0, exit_code=1, error=ECHO)
    assert world.settle().holder(0).agent.assignment.step_to_beat == 40
    train(world, 25, after=3, first_step=30)
    tell(world, redone_seconds=10)
    world.end_ranks(exit_code=0)
    assert ledger(world.settle()) == {"training": 55, "restarting": 3, "redone": 10}
    first, second = history(world).attempts
    assert (first.cause.kind, first.cause.attempt, first.last_step, second.first_step) == (
        "Signal",
        1,
        40,
        30,
    )
    assert first.endings == (
        Excerpt(ranks="1", text="was killed by SIGKILL"),
        Excerpt(ranks="0", text="lost its peers"),
    )
    assert [(span.activity, span.attempt) for span in history(world).spans if span.seconds > 0.1] == [
        ("training", 1),
        ("restarting", 2),
        ("redone", 2),
        ("training", 2),
    ]


def test_a_hang_is_booked_from_the_last_step_and_leaves_every_stack():
    world = train(World(supervised(3, hang_after="20s")).settle(), 35)
    world.holder(2).agent.frames[2] = Stack(2, ["data.py:4 in read", "train.py:8 in main"])
    world.settle(21.5)
    assert ledger(world) | {"restarting": 0} == {
        "training": 35,
        "hung": pytest.approx(21, abs=1),
        "restarting": 0,
    }
    stacks = history(world).attempts[0].stacks
    assert [each.ranks for each in stacks] == ["2", "0-1"]
    assert stacks[0].text == "train.py:8 in main\ndata.py:4 in read"


def test_a_lost_node_is_a_hang_and_then_a_wait_for_another():
    world = train(World(supervised()).settle(), 10)
    tell(world, tails=[Tail(0, "loss 0.5\n")])
    world.settle().holder(0).cut_off, world.room = True, 2
    assert ledger(world.settle(45)) == {"training": 10, "hung": 15, "queued": 30}
    assert history(world).attempts[0].tails == (Excerpt(ranks="0", text="loss 0.5\n"),)


def test_the_last_output_of_a_pod_that_vanishes_is_kept():
    world = training()
    victim = world.holder(1)
    victim.agent.progress(tails=[Tail(1, "my last words\n"), Tail(0, "not mine to tell\n")])
    world.settle().end_pod(victim, 137)
    world.remove(victim)
    assert history(world.settle()).attempts[0].tails == (Excerpt(ranks="1", text="my last words\n"),)


def test_a_script_that_answers_sigterm_is_saving_and_a_suspended_job_is_queued():
    world = World(supervised()).settle()
    world.settle(10, each_step=world.train)
    world.edit(supervised(policy={"suspend": True}))
    world.settle().settle(6).end_ranks(exit_code=0)
    world.settle().settle(60).edit(supervised())
    assert ledger(world.settle().settle(2)) == {"training": 10, "saving": 6, "queued": 60, "starting": 2}


def test_gpu_time_follows_each_attempts_size():
    def manifest(workers):
        job = supervised(workers)
        container = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]
        container["resources"] = {"limits": {"nvidia.com/gpu": 4}}
        return job

    world = train(World(manifest(2)).settle(), 10)
    world.edit(manifest(1))
    world.settle().end_ranks(exit_code=143)
    train(world.settle(), 5, first_step=10)
    assert [each.gpus for each in history(world).attempts] == [8, 4]
    assert history(world).gpu_seconds.training == pytest.approx(10 * 8 + 5 * 4, abs=0.1)


def test_a_stall_is_reported_without_hang_after_and_ends_nothing():
    world = train(World(supervised()).settle(), 10)
    assert world.settle(29).state.attempt.stalled_since is None
    assert ledger(world.settle(31)) == {"training": 10, "hung": 60}
    assert (world.state.attempt.number, world.state.attempt.stopped_at) == (1, None)
    assert "Stalled" in world.reasons()

    world.train(11)
    tell(world, longest_pause=60)
    assert ledger(world.settle(290)) == {"training": 360}, "a pause that ended was work, and excuses the next"
    assert world.settle(20).state.attempt.stalled_since


def test_a_job_whose_history_was_removed_has_an_unknown_past():
    world = train(World(supervised()).settle(), 10)
    world.end_rank(0, signal="SIGKILL")
    train(world.settle(), 5, first_step=10)
    world.job = replace(
        world.job, status=replace(world.status, supervision=replace(world.state, history=None))
    )
    assert ledger(world) == {"unknown": 15}
    world.restart_operator()
    assert ledger(world.settle()) == {"unknown": 10, "training": 5}
    assert (history(world).earlier.attempts, [each.number for each in history(world).attempts]) == (1, [2])


def test_a_job_does_not_train_on_once_it_has_finished_unseen():
    world = train(World(supervised()).settle(), 10)
    tell(world, finished_at=10)
    world.end_ranks(exit_code=0)
    world.now += 3600
    world.restart_operator()
    assert ledger(world.settle()) == {"training": 10, "unknown": 3600}


def test_nor_does_one_whose_pods_have_gone_unseen():
    world = train(World(supervised(1)).settle(), 1)
    world.now += 3600
    world.remove(world.holder(0))
    world.restart_operator()
    seconds = history(world.settle()).seconds
    assert (seconds.training, seconds.unknown) == pytest.approx((1, 3600), abs=1)


def test_a_history_that_has_lost_its_record_begins_anew():
    world = train(World(supervised()).settle(), 10)
    state = replace(world.state, history=replace(world.state.history, attempts=()))
    world.job = replace(world.job, status=replace(world.status, supervision=state))
    world.end_rank(0, signal="SIGKILL")
    assert ledger(world.settle()) == {"training": 10}
    assert world.state.attempt.number == 2


def test_a_script_with_no_steps_is_said_to_have_none():
    world = World(supervised()).settle().settle(20)
    assert (ledger(world), "no step has been seen" in history(world).note) == ({"starting": 20}, True)
    world.end_ranks(exit_code=0)
    assert (ledger(world.settle()), history(world).note) == ({"training": 20}, "")


def printing(seconds):
    world = World(supervised()).settle()
    return world.settle(
        seconds, step=1, each_step=lambda: tell(world, printed_at=world.now, output_at=world.now)
    )


def test_a_script_that_only_prints_is_training_while_it_runs():
    world = printing(20)
    assert (ledger(world), "the script prints" in history(world).note) == ({"training": 20}, True)
    assert ledger(printing(1).settle(19)) == {"starting": 20}, "a banner is no work"


@pytest.mark.parametrize("is_reported", [True, False])
def test_the_first_step_shows_that_its_output_was_start_up(is_reported):
    world = printing(20)
    if is_reported:
        train(world, 5)
    else:
        tell(world, began_at=20, optimizer_steps=1)
        world.settle().settle(5)
    assert (ledger(world), history(world).note) == ({"starting": 20, "training": 5}, "")


@pytest.mark.parametrize(("seconds", "activity"), [(20, "starting"), (90, "training")])
def test_output_before_a_crash_was_work_if_it_outlasted_a_start_up(seconds, activity):
    world = printing(seconds)
    world.end_rank(0, signal="SIGSEGV")
    assert ledger(world.settle()) == {activity: seconds}


def test_a_script_that_has_taken_steps_prints_its_way_through_a_restart():
    world = train(World(supervised()).settle(), 10)
    world.end_rank(0, signal="SIGSEGV")
    tell(world.settle().settle(8), printed_at=7)
    assert ledger(world.settle()) == {"training": 10, "restarting": 8}


@pytest.mark.parametrize("alphabet", ["loss 0.25 ", "<&\x1b\U0001f525"], ids=["plain", "dear to store"])
def test_the_history_is_bounded_and_still_adds_up(alphabet):
    chance, world = random.Random(0), World(supervised(ranks := 2, retry=1000)).settle()
    for number in range(1, 101):
        world.now += chance.random()
        world.train(number)
        noise = "".join(chance.choices(alphabet + "\n", k=4000))
        for rank in range(ranks):
            world.holder(rank).agent.progress(tails=[Tail(rank, f"{noise}\nrank {rank} in {number}\n")])
        world.end_rank(1, error=f"ValueError: {number}", traceback=noise)
        while world.state.attempt.number == number or not agents(world):
            world.round()
        stored = json.dumps(write_status(world.status), ensure_ascii=False, separators=(",", ":"))
        assert len(stored.replace("<", "\\u003c").replace("&", "\\u0026").encode()) < 128 * 1024
    found = history(world)
    assert found.earlier.attempts + len(found.attempts) == 101
    assert found.earlier.causes == {"Exception": found.earlier.attempts}
    assert len(found.attempts) >= (64 if alphabet.isascii() else 10)
    assert all(each.tails[0].text.endswith(f"rank 1 in {each.number}\n") for each in found.attempts[:-1])
    assert len(found.attempts[-2].tails[0].text) > 2 * len(found.attempts[0].tails[0].text)
