"""Silence that is the network's, and silence that is a node's."""

import pytest

from tests.plan.supervised.world import ECHO, training


def cut_off(world, *ranks):
    for rank in ranks:
        world.holder(rank).cut_off = True
    return world


def test_no_attempt_ends_while_all_agents_are_cut_off_nor_as_they_come_back_one_by_one():
    world = cut_off(training(3), 0, 1, 2).settle(600, 5)
    assert "CoordinatorUnreachable" in world.reasons()
    for rank in range(3):
        world.holder(rank).cut_off = False
        world.settle(4)
    assert (world.settle(60).state.last_cause, world.state.cut_off_since) == (None, None)


def test_an_agent_that_does_not_come_back_with_the_others_is_lost():
    world = cut_off(training(), 0, 1).settle(60)
    world.holder(0).cut_off = False
    cause = world.settle(16).state.last_cause
    assert (cause.kind, cause.rank) == ("NodeLost", 1)


def test_nodes_that_die_together_are_replaced_once_one_is_not_ready():
    world = cut_off(training(retry=0), 0, 1).settle(50)
    world.holder(1).is_node_ready = False
    assert (world.settle().state.last_cause.kind, world.state.attempt.number) == ("NodeLost", 2)


def test_silent_nodes_are_replaced_once_a_rank_in_reach_has_lost_them():
    world = cut_off(training(3, retry=0), 0, 1).settle(20)
    world.end_rank(2, error=ECHO)
    assert (world.settle().state.last_cause.kind, world.state.attempt.number) == ("NodeLost", 2)


def test_the_silence_of_a_single_node_is_its_loss():
    world = training()
    world.holder(1).node = world.holder(0).node
    assert cut_off(world, 0, 1).settle(16).state.last_cause.kind == "NodeLost"


def test_a_silent_node_is_not_lost_while_other_jobs_nodes_are_silent_too():
    world = cut_off(training(1), 0)
    world.is_cut_off = True
    assert world.settle(60).state.last_cause is None
    world.is_cut_off = False
    world.settle(4).holder(0).cut_off = False
    assert world.settle(60).state.last_cause is None


def with_leases(world, seconds, *nodes):
    return world.settle(seconds, 1, lambda: world.renew_leases(*nodes))


def test_a_silent_node_is_not_lost_while_its_kubelet_renews_its_lease():
    world = training(1)
    node = world.holder(0).node
    with_leases(cut_off(with_leases(world, 9, node), 0), 60, node).holder(0).cut_off = False
    assert with_leases(world, 60, node).state.last_cause is None


def test_an_agent_that_stays_silent_on_a_live_node_is_lost_in_the_end():
    world = cut_off(training(1), 0)
    node = world.holder(0).node
    assert with_leases(world, 295, node).state.last_cause is None
    assert with_leases(world, 25, node).state.last_cause.kind == "NodeLost"


@pytest.mark.parametrize("dies_at", [10, 11, 19])
@pytest.mark.parametrize(("pods", "seconds"), [(1, 16), (2, 31)])
def test_nodes_whose_leases_stop_are_lost_before_kubernetes_says_so(pods, seconds, dies_at):
    world = training(pods)
    with_leases(world, dies_at, *(world.holder(rank).node for rank in range(pods)))
    assert cut_off(world, *range(pods)).settle(seconds, 1).state.last_cause.kind == "NodeLost"


def test_a_node_that_dies_during_a_partition_is_lost():
    world = cut_off(training(), 0, 1)
    nodes = [world.holder(rank).node for rank in range(2)]
    assert with_leases(world, 60, *nodes).state.last_cause is None
    cause = with_leases(world, 31, nodes[0]).state.last_cause
    assert (cause.kind, cause.node) == ("NodeLost", nodes[1])


@pytest.mark.parametrize(("lost_after", "seconds"), [("15s", 3), ("2s", 2), ("60s", 12)])
def test_a_node_that_its_peers_cannot_reach_either_is_lost_sooner(lost_after, seconds):
    world = training(4, lost_after=lost_after)
    world.power_off(world.holder(2))
    assert world.settle(seconds - 0.5).state.last_cause is None
    cause = world.settle(0.5).state.last_cause
    assert (cause.kind, cause.rank, world.state.attempt.number) == ("NodeLost", 2, 2)
    assert cause.message.endswith("has been silent, and its peers cannot reach it")


def test_all_pods_of_an_unreachable_node_are_lost_together():
    world = training(3)
    world.holder(2).node = world.holder(1).node
    world.power_off(world.holder(1))
    assert world.settle(3).state.attempt.number == 2


def test_a_node_that_only_its_peers_cannot_reach_is_left_to_the_ranks():
    world = training()
    world.dead_nodes.add(world.holder(1).node)
    assert world.settle(60).state.last_cause is None


def test_a_peers_word_from_before_an_agent_last_spoke_does_not_count():
    world = training(3)
    world.dead_nodes.add(world.holder(1).node)
    cut_off(world.settle(1), 0, 2).settle(1)
    assert cut_off(world, 1).settle(10).state.last_cause is None


def test_a_pod_that_has_ended_is_no_sign_that_its_node_is_down():
    world = training(3)
    world.holder(2).node = world.holder(1).node
    world.end_rank(1, exit_code=0)
    world.settle().end_pod(world.holder(1), 0)
    world.dead_nodes.add(world.holder(1).node)
    assert cut_off(world.settle(1), 2).settle(10).state.last_cause is None
