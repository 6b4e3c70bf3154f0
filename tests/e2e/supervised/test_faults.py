"""The fault matrix, on the real cluster. A fault runs in at most one shape here, the rest in `make soak`."""

import itertools
import os
import signal
import sys
import time
from functools import partial

import pytest

from tests.lab.network import ip
from tests.support import until
from tests.support.manifests import on_spare
from tests.support.supervised import Training

pytestmark = pytest.mark.slow

SHAPES = {
    "last rank of 2": {"first": False, "ranks_per_pod": 1},
    "rank 0 of 4": {"first": True, "ranks_per_pod": 2},
    "rank 0 of 2": {"first": True, "ranks_per_pod": 1},
    "last rank of 4": {"first": False, "ranks_per_pod": 2},
}
_turns = itertools.cycle(SHAPES)


def in_every_shape(test):
    chosen = next(_turns)
    shapes = [
        pytest.param(shape, id=name, marks=() if name == chosen else pytest.mark.soak)
        for name, shape in SHAPES.items()
    ]
    return pytest.mark.parametrize("shape", shapes)(test)


@pytest.fixture
def train(cluster, shape):
    return partial(Training, cluster, **shape)


@in_every_shape
def test_crash(train):
    training = train()
    training.signal_victim(signal.SIGKILL)
    cause = training.assert_recovers("Signal", retries_used=1)
    assert (cause.rank, cause.signal) == (training.victim, "SIGKILL")


@in_every_shape
def test_exception(train):
    training = train()
    training.inflict("exception")
    cause = training.assert_recovers("Exception", retries_used=1)
    assert (cause.rank, cause.exit_code, cause.error) == (training.victim, 1, "ValueError: a bad batch")
    assert "in suffer" in cause.traceback


@in_every_shape
def test_oom_kill(train):
    training = train(victims={"resources": {"limits": {"memory": "900Mi"}}})
    training.inflict("oom")
    assert training.assert_recovers("OutOfMemory", retries_used=1).rank == training.victim


def test_an_oom_kill_that_takes_the_agent_too(cluster):
    training = Training(cluster, ranks_per_pod=2, victims={"resources": {"limits": {"memory": "900Mi"}}})
    with cluster.lab.oom_kills_all(training.pods[training.victim_pod].pod.metadata.uid):
        training.inflict("oom")
    assert training.assert_recovers("OutOfMemory", retries_used=1, replaced=True).rank == 3
    assert "its largest process was rank 3's" in cluster.cli("history", "train").stdout
    assert "caching the whole data set" in cluster.cli("logs", "train", "--rank=3", "--attempt=1").stdout


@in_every_shape
def test_sigstop(train):
    training = train(hang_after="8s")
    training.signal_victim(signal.SIGSTOP)
    cause = training.assert_recovers("Hang", retries_used=1)
    assert (cause.rank, "is stopped" in cause.message) == (training.victim, True)


@in_every_shape
def test_agent_killed(train):
    training = train()
    os.kill(training.victims_pids()[0], signal.SIGKILL)
    assert training.assert_recovers("PodFailed", retries_used=1, replaced=True).exit_code == 137


@pytest.mark.soak
@in_every_shape
def test_pod_deleted(train, cluster):
    training = train(retry=0)
    cluster.kubectl("delete", "pod", training.victim_pod, "--wait=false")
    training.assert_recovers("Deleted", retries_used=0, replaced=True)


@in_every_shape
def test_pod_evicted(train, cluster):
    training = train(retry=0)
    cluster.evict(training.victim_pod)
    training.assert_recovers("Evicted", retries_used=0, replaced=True)


@pytest.mark.soak
@in_every_shape
def test_node_killed(train, cluster):
    with cluster.lab.spare_node() as node:
        training = train(retry=0, lost_after="10s", victims={"pod": on_spare(node, only=False)})
        cluster.lab.kill(node)
        assert training.assert_recovers("NodeLost", retries_used=0, replaced=True).node == node


@in_every_shape
def test_node_partitioned_and_healed(train, cluster):
    with cluster.lab.spare_node() as node:
        training = train(retry=0, lost_after="10s", victims={"pod": on_spare(node, only=False)})
        cluster.lab.partition(node)
        training.until_training(2)
        assert training.victims_pids()
        cluster.lab.heal(node)
        until(lambda: not training.victims_pids(), "the member that came back to be ended")
        assert training.assert_recovers("NodeLost", retries_used=0, replaced=True).node == node


@in_every_shape
def test_node_turns_unhealthy(train, cluster):
    with cluster.lab.spare_node() as node:
        training = train(retry=0, victims={"pod": on_spare(node, only=False)})
        fault = '{"status": {"conditions": [{"type": "KernelDeadlock", "status": "True"}]}}'
        cluster.kubectl("patch", "node", node, "--subresource=status", "--patch", fault)
        assert training.assert_recovers("NodeUnhealthy", retries_used=0, replaced=True).node == node


@pytest.mark.soak
def test_a_crash_on_a_cordoned_node(cluster):
    with cluster.lab.spare_node() as node:
        training = Training(cluster, victims={"pod": on_spare(node, only=False)})
        cluster.kubectl("cordon", node)
        training.inflict("segfault")
        assert training.assert_recovers("Signal", retries_used=1, replaced=True).node == node


@pytest.mark.soak
@in_every_shape
@pytest.mark.own_operator
def test_operator_killed_before_a_restart(train, cluster):
    training = train()
    cluster.operator.kill()
    training.signal_victim(signal.SIGKILL)
    cluster.operator.start()
    assert training.assert_recovers("Signal", retries_used=1).rank == training.victim


@in_every_shape
@pytest.mark.own_operator
def test_operator_killed_after_each_write_of_a_restart(train, cluster):
    training = train()
    cluster.operator.kill()
    training.inflict("segfault")
    while training.state.attempt.number == 1:
        cluster.operator.start(sys.executable, "-m", "tests.support.dying_operator")
        assert cluster.operator.process.wait() == -signal.SIGKILL
    cluster.operator.start()
    assert training.assert_recovers("Signal", retries_used=1).signal == "SIGSEGV"


@pytest.mark.soak
@in_every_shape
@pytest.mark.own_operator
def test_operator_killed_after_a_restart(train, cluster):
    training = train()
    training.signal_victim(signal.SIGKILL)
    until(lambda: training.journal(2, "from"))
    cluster.operator.kill()
    training.until_training(2)
    cluster.operator.start()
    training.assert_recovers("Signal", retries_used=1)


@pytest.mark.soak
@pytest.mark.parametrize("spare_pods", [1, 2], ids=["on two nodes", "on one node"])
@pytest.mark.own_operator
def test_operator_cut_off_from_every_agent_for_a_minute_and_then_a_node_lost(cluster, spare_pods):
    port = cluster.operator.arguments[0].rpartition(":")[2]
    rule = ("ipproto", "tcp", "sport", port, "blackhole")
    with cluster.lab.spare_node() as node:
        there = {"pod": on_spare(node, only=False)}
        training = Training(cluster, retry=0, victims=there, others=there if spare_pods == 2 else None)
        assert [each.node for each in training.pods.values()].count(node) == spare_pods
        with cluster.lab.network():
            ip("rule", "add", *rule)
            try:
                time.sleep(60)  # The length of the fault.
                assert training.state.cut_off_since
            finally:
                ip("rule", "delete", *rule)
        until(lambda: not training.state.cut_off_since, "the agents to be heard again")
        assert (training.state.attempt.number, training.state.attempt.stopped_at) == (1, None)
        cluster.lab.kill(node)
        cause = until(lambda: training.state.last_cause)
        assert (cause.kind, cause.node) == ("NodeLost", node)
        training.until_training(2)


@pytest.mark.exclusive
@in_every_shape
def test_api_server_away_for_a_minute(train, cluster):
    training = train()
    with cluster.lab.api_server_away():
        time.sleep(30)  # The length of the fault, in which no agent may be taken for lost.
        training.signal_victim(signal.SIGKILL)
        time.sleep(30)
        assert not training.journal(2, "from"), "no attempt starts before it is stored"
    assert training.assert_recovers("Signal", retries_used=1).rank == training.victim
