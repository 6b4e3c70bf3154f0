"""Which rank or pod is named as the cause when an attempt ends."""

import pytest
from msgspec.structs import replace

from tests.plan.supervised.world import ECHO, IN_COLLECTIVE, World, supervised, training
from tests.protocol.test_failures import NCCL_SYSTEM, NO_SHM
from torchrelay.plan.supervised.hangs import find_culprit
from torchrelay.protocol.messages import STOPPED, UNANSWERED, UNWATCHED, RankProgress, Stack, Tail

echo = {"error": ECHO, "place": "distributed_c10d.py:1"}
bug = {
    "error": "ValueError: bad batch",
    "place": "train.py:7",
    "traceback": "Traceback…\nValueError: bad batch",
}
NCCL_ABORT = {"signal": "SIGABRT", "traceback": "[Rank 0] Watchdog caught collective operation timeout"}


@pytest.mark.parametrize(
    ("peer", "culprit", "kind", "words"),
    [
        pytest.param(echo, {"signal": "SIGKILL"}, "Signal", "was killed by SIGKILL", id="a signal"),
        pytest.param(echo, bug, "Exception", "raised ValueError: bad batch", id="an exception"),
        pytest.param(echo, {"exit_code": 3}, "Exit", "exited with code 3", id="an exit code"),
        pytest.param(echo, {"exit_code": 0}, "Exit", "while its peers needed it", id="an early success"),
        pytest.param(
            echo | {"out_of_memory": True},
            {"signal": "SIGKILL", "out_of_memory": True},
            "OutOfMemory",
            "lack of memory",
            id="the OOM killer's victim and not its neighbour",
        ),
        pytest.param(NCCL_ABORT, bug, "Exception", "ValueError", id="a watchdog's abort is an echo"),
        pytest.param(
            {"signal": "SIGABRT", "traceback": "  what():  CUDA error: Invalid access of peer GPU memory"},
            bug,
            "Exception",
            "ValueError",
            id="so is an abort over a dead peer's memory",
        ),
        pytest.param(
            {"signal": "SIGABRT", "reason": "CollectiveTimeout"},
            bug,
            "Exception",
            "ValueError",
            id="the agent's reason needs no text",
        ),
        pytest.param(
            echo, {"error": NCCL_SYSTEM + NO_SHM}, "Exception", NO_SHM, id="NCCL's local failure, in full"
        ),
        pytest.param(
            echo,
            {"signal": "SIGABRT", "traceback": "  what():  CUDA error: device-side assert triggered\nframe"},
            "Signal",
            "SIGABRT: CUDA error: device-side assert triggered",
            id="an abort with its C++ exception",
        ),
        pytest.param(echo, bug | {"signal": "SIGABRT"}, "Exception", "ValueError", id="an abort in teardown"),
        pytest.param(
            echo,
            {"error": "ConnectionResetError: [Errno 104] Connection reset by peer"},
            "Exception",
            "Errno 104",
            id="a lost data store is no echo",
        ),
    ],
)
def test_the_culprit_is_named_though_its_peer_failed_first(peer, culprit, kind, words):
    world = training()
    world.end_rank(0, **peer)
    world.settle(2)
    assert world.status.state == "Running"
    pod = world.holder(1)
    world.end_rank(1, **culprit)
    cause = world.settle().state.last_cause
    assert (cause.kind, cause.rank, cause.pod, cause.node) == (kind, 1, pod.name, pod.node)
    assert words in cause.message
    assert (world.state.retries_used, world.state.attempt.number) == (1, 2)
    assert not any("closed by peer" in event.message for event in world.events)


def test_a_late_report_corrects_the_cause_and_costs_nothing_more():
    world = training()
    world.end_rank(0, exit_code=1)
    world.agent(world.holder(0))
    world.operate()
    assert "rank 0" in world.status.current.message
    world.end_rank(1, signal="SIGSEGV")
    assert (world.settle().state.last_cause.signal, world.state.retries_used) == ("SIGSEGV", 1)


def test_status_holds_the_end_of_the_traceback_and_stays_small():
    world = training(retry=0)
    world.end_rank(1, error="E: " + "x" * 50_000, traceback="y" * 100_000 + "the end")
    cause = world.settle().state.last_cause
    assert (cause.exit_code, cause.traceback[-7:]) == (1, "the end")
    assert len(repr(replace(world.status, supervision=replace(world.state, history=None)))) < 10_000
    assert len(repr(world.state.history)) < 10_000


@pytest.mark.parametrize(("retry", "reason"), [(0, "Fault"), (1, "RetriesUsedUp")])
def test_a_failed_job_has_a_reason_code(retry, reason):
    world = training(retry=retry)
    for _ in range(retry + 1):
        assert world.status.failure is None
        world.end_rank(1, exit_code=3)
        world.settle(3)
    assert (world.status.failure.reason, world.status.failure.message in world.status.current.message) == (
        reason,
        True,
    )


def test_a_container_that_ended_oom_killed_is_the_cause():
    world = training()
    world.end_rank(0, **echo)
    world.end_pod(world.holder(1), 137, "OOMKilled")
    assert (world.settle().state.last_cause.kind, world.state.retries_used) == ("OutOfMemory", 1)


@pytest.mark.parametrize(
    ("largest", "rank", "suffix"),
    [
        pytest.param(3, 3, "; its largest process was rank 3's, last seen at 7,168 MiB", id="as reported"),
        pytest.param(None, 2, "", id="an older agent names none"),
        pytest.param(0, 2, "", id="not one of the pod's"),
    ],
)
def test_an_oom_kill_of_the_whole_container_names_its_largest_rank(largest, rank, suffix):
    world = World(supervised(), ranks_per_pod=2).settle()
    pod = world.holder(3)
    tails = [Tail(2, "step 5\n"), Tail(3, "loading a huge shard\n")]
    pod.agent.progress(largest_rank=largest, largest_bytes=7 << 30, tails=tails)
    world.settle().end_pod(pod, 137, "OOMKilled")
    record = world.settle().state.history.attempts[0]
    assert record.cause.message == f"pod {pod.name} on {pod.node} was killed for lack of memory{suffix}"
    assert (record.cause.rank, record.tails[0].text) == (rank, tails[rank - 2].text)
    assert pod not in world.pods.values()


def test_secondary_failures_wait_for_a_silent_member_which_costs_nothing():
    world = training()
    world.end_rank(0, **echo)
    world.holder(1).cut_off = True
    assert world.settle(14).state.attempt.number == 1
    assert (world.settle(2).state.last_cause.kind, world.state.retries_used) == ("NodeLost", 0)


def test_with_only_secondary_failures_the_error_is_shown_and_no_rank_is_accused():
    world = training()
    world.end_ranks(**echo)
    cause = world.settle().state.last_cause
    assert (cause.kind, "no rank is at fault" in cause.message, cause.error) == ("ConnectionLost", True, ECHO)


def test_when_every_rank_timed_out_the_cause_says_so_and_names_none():
    world = training()
    world.end_ranks(**NCCL_ABORT)
    cause = world.settle().state.last_cause
    assert (cause.kind, cause.rank) == ("ConnectionLost", None)
    assert cause.message.startswith("every rank timed out in a collective")


def test_a_timeout_is_the_cause_though_it_made_the_others_lose_their_connections():
    world = training()
    world.end_rank(0, **echo)
    world.end_rank(1, **NCCL_ABORT)
    cause = world.settle().state.last_cause
    assert (cause.kind, cause.rank) == ("ConnectionLost", None)
    assert cause.message.startswith("1 of 2 ranks timed out in a collective")


def test_a_rank_that_its_peers_gave_up_on_is_named_without_hang_after():
    world = training()
    world.holder(1).agent.frames[1] = Stack(1, ["data.py:3 in read"])
    world.end_rank(0, **echo)
    cause = world.settle(7).state.last_cause
    assert (cause.kind, cause.rank, cause.traceback) == ("Hang", 1, "data.py:3 in read")


READING, LOGGING = ["data.py:3 in read"], ["log.py:1 in send"]
BACKWARD = ["/lib/torch/autograd/graph.py:8 in _engine_run_backward"]


@pytest.mark.parametrize(
    ("ranks", "odd"),
    [
        pytest.param([IN_COLLECTIVE, READING], 1, id="of two the one outside the collective"),
        pytest.param([READING, BACKWARD], 0, id="a backward pass waits for peers too"),
        pytest.param([LOGGING, READING, READING], None, id="a rare place proves nothing"),
        pytest.param([BACKWARD, READING, LOGGING], None, id="none of two that are outside"),
        pytest.param([READING, STOPPED, UNANSWERED], 1, id="a stopped process first"),
        pytest.param([READING, UNANSWERED], 1, id="one that does not answer"),
        pytest.param([IN_COLLECTIVE], None, id="not the last rank if it waits"),
        pytest.param([READING], 0, id="the only rank"),
        pytest.param([IN_COLLECTIVE, IN_COLLECTIVE], None, id="none if all agree"),
        pytest.param([READING, LOGGING], None, id="none in a tie"),
        pytest.param([UNWATCHED, UNWATCHED], None, id="none if none can be asked"),
    ],
)
def test_the_culprit_by_stacks_alone_as_from_an_older_agent(ranks, odd):
    stacks = [
        Stack(rank, problem=each) if isinstance(each, str) else Stack(rank, each)
        for rank, each in enumerate(ranks)
    ]
    found = find_culprit(stacks)
    assert (found and found.rank) == odd


ITEM, TO_DEVICE = ["train.py:9 in log_loss"], ["train.py:4 in to_device"]
RECEIVING = ["/lib/torch/distributed/distributed_c10d.py:9 in recv"]


def at(frames, step=None, *, in_flight=False, optimizer_steps=0, **collectives):
    return lambda rank: Stack(
        rank, frames, "", "", RankProgress(rank, step, optimizer_steps), collectives, in_flight
    )


def waits(frames, step=None, **collectives):
    return at(frames, step, in_flight=True, **collectives)


@pytest.mark.parametrize(
    ("ranks", "culprit"),
    [
        pytest.param(
            [waits(ITEM, 7, world=9), *[waits(TO_DEVICE, 8, world=9)] * 4, at(TO_DEVICE, 8, world=8)],
            5,
            id="the fewest collectives, wherever the others wait",
        ),
        pytest.param(
            [waits(ITEM, 7, world=9), waits(TO_DEVICE, 8, world=9), waits(BACKWARD, 8, world=9)],
            None,
            id="none if all have joined, though one reads its loss before its step",
        ),
        pytest.param(
            [waits(ITEM, a=4, c=3), waits(ITEM, a=4, d=3), waits(ITEM, b=4, c=2), at(ITEM, b=3, d=2)],
            3,
            id="not one that is late in a group because it waits in another",
        ),
        pytest.param(
            [at(ITEM, 7, in_flight=None, a=9), at(BACKWARD, 8, in_flight=None, a=9)],
            None,
            id="nor if the flight recorder is off",
        ),
        pytest.param([waits(ITEM, a=2, b=1), waits(READING, a=1, b=2)], None, id="none in a deadlock"),
        pytest.param(
            [waits(ITEM, a=2), at(READING, a=1), at(LOGGING, a=1)], None, id="none of two late ones"
        ),
        pytest.param(
            [waits(ITEM, 1, a=2), at(ITEM, 5, a=1), at(ITEM, 4, a=1)], 2, id="of those the fewest steps"
        ),
        pytest.param([at(RECEIVING, 1, a=1), at(READING, 2, a=1)], 1, id="the one that does not send"),
        pytest.param([waits(ITEM, a=2), waits(ITEM, a=2), at(READING)], 2, id="the one that holds the GIL"),
        pytest.param([at(ITEM, 8), at(READING, 8), at(READING, 7)], 2, id="steps with no process group"),
        pytest.param([at(ITEM, optimizer_steps=3), at(ITEM, optimizer_steps=2)], 1, id="optimizer steps"),
        pytest.param([at(ITEM, optimizer_steps=3), at(ITEM)], None, id="not one that never takes steps"),
    ],
)
def test_the_culprit_by_its_counts(ranks, culprit):
    found = find_culprit([make(rank) for rank, make in enumerate(ranks)])
    assert (found and found.rank) == culprit


def test_a_tie_names_no_rank_and_says_who_is_missing():
    world = training(3, hang_after="10s")
    for rank, make in enumerate([waits(ITEM, a=2), at(READING, a=1), at(LOGGING, a=1)]):
        world.holder(rank).agent.frames[rank] = make(rank)
    cause = world.settle(13).state.last_cause
    assert (cause.kind, cause.rank, cause.node) == ("Hang", None, "")
    assert "ranks 1-2 are missing from a collective" in cause.message


def test_a_stall_names_the_ranks_with_the_fewest_steps():
    world = training(ranks_per_pod=2)
    for first in (0, 2):
        ranks = [RankProgress(rank, 6 if rank == 3 else 7) for rank in (first, first + 1)]
        world.holder(first).agent.progress(ranks=ranks)
    [stalled] = [event for event in world.settle(40).events if event.reason == "Stalled"]
    assert stalled.message.endswith("Ranks with the fewest steps: 3.")


@pytest.mark.parametrize(
    ("hang_after", "phase_limit", "words"),
    [("10m", 600, None), ("20m", 0, "--hang-after of 1200 s"), ("1m", 3600, "hang_after of 3600 s")],
)
def test_a_limit_beyond_the_process_groups_timeout_gets_a_warning(hang_after, phase_limit, words):
    world = training(hang_after=hang_after)
    world.holder(1).agent.progress(collective_timeout=600, phase="eval", phase_limit=phase_limit)
    assert ("CollectiveTimeoutTooShort" in world.settle(2).reasons()) == bool(words)
    first, second = (world.holder(rank).agent.order.warning for rank in (0, 1))
    assert (words in first if words else not first, second) == (True, "")


def test_a_cause_that_quotes_the_log_has_no_log_markers():
    world = training(retry=0)
    pod = world.holder(1)
    world.end_pod(pod, 1)
    pod.exit = replace(pod.exit, message="@torchrelay rank 1 attempt 1\nloss 0.5\n")
    assert world.settle().state.last_cause.message.endswith("exited with code 1 (loss 0.5)")


@pytest.mark.parametrize("is_removed", [False, True])
def test_an_eviction_that_shows_only_after_the_ranks_have_finished_is_still_free(is_removed):
    world = training(1, retry=0)
    pod = world.holder(0)
    pod.agent.change(leaving=True)
    world.agent(pod)
    world.operate()
    world.end_rank(0, exit_code=0)
    world.contacts[pod.uid] = world.contacts[pod.uid]._replace(report=pod.agent.speak(world.now))
    world.operate()
    world.operate()
    world.delete(pod, "EvictionByEvictionAPI")
    if is_removed:
        world.remove(pod)
    world.operate()
    assert (world.state.last_cause.kind, world.status.finished) == (
        "Deleted" if is_removed else "Evicted",
        False,
    )
