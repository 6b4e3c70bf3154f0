"""Who is named when an attempt ends."""

import pytest
from msgspec.structs import replace

from tests.plan.supervised.jobs import training
from tests.plan.supervised.world import ECHO, IN_COLLECTIVE
from tests.wire.test_failures import NCCL_SYSTEM, NO_SHM
from torchrelay.plan.supervised.hangs import odd_one_out
from torchrelay.wire.messages import STOPPED, UNANSWERED, UNWATCHED, Stack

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


def test_a_container_that_ended_oom_killed_is_the_cause():
    world = training()
    world.end_rank(0, **echo)
    world.end_pod(world.holder(1), 137, "OOMKilled")
    assert (world.settle().state.last_cause.kind, world.state.retries_used) == ("OutOfMemory", 1)


def test_echoes_wait_for_a_silent_member_which_costs_nothing():
    world = training()
    world.end_rank(0, **echo)
    world.holder(1).cut_off = True
    assert world.settle(14).state.attempt.number == 1
    assert (world.settle(2).state.last_cause.kind, world.state.retries_used) == ("NodeLost", 0)


def test_with_only_echoes_the_error_is_shown_and_no_rank_is_accused():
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
        pytest.param([READING, READING, LOGGING], 2, id="the rarest place"),
        pytest.param([BACKWARD, IN_COLLECTIVE, BACKWARD], 1, id="the one in another collective"),
        pytest.param([READING, STOPPED, UNANSWERED], 1, id="a stopped process first"),
        pytest.param([READING, UNANSWERED], 1, id="one that does not answer"),
        pytest.param([READING], 0, id="the only rank"),
        pytest.param([IN_COLLECTIVE, IN_COLLECTIVE], None, id="none if all agree"),
        pytest.param([READING, LOGGING], None, id="none in a tie"),
        pytest.param([UNWATCHED, UNWATCHED], None, id="none if none can be asked"),
    ],
)
def test_the_odd_rank_out(ranks, odd):
    stacks = [
        Stack(rank, problem=each) if isinstance(each, str) else Stack(rank, each)
        for rank, each in enumerate(ranks)
    ]
    found = odd_one_out(stacks)
    assert (found and found.rank) == odd


def test_a_cause_that_quotes_the_log_has_no_bylines():
    world = training(retry=0)
    pod = world.holder(1)
    world.end_pod(pod, 1)
    pod.exit = replace(pod.exit, message="@torchrelay rank 1 attempt 1\nloss 0.5\n")
    assert world.settle().state.last_cause.message.endswith("exited with code 1 (loss 0.5)")
