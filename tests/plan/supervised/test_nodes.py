"""Which nodes a job leaves, and when it goes back."""

import dataclasses

import msgspec
import pytest

from tests.plan.supervised.world import ECC, ECHO, World, avoided_by, required_terms, supervised
from tests.support import manifests
from torchrelay.model.node import (
    AVOID_UNTIL_ANNOTATION,
    BAD_CONDITIONS,
    DEVICE_FAULT_ANNOTATION,
    Node,
    device_fault,
    name_label,
)


def on_nodes(nodes, workers=2, rejecting="", **settings):
    world = World(supervised(workers, **settings))
    world.nodes, world.rejecting_nodes = list(nodes), set(rejecting)
    return world.settle()


def nodes_in_use(world):
    return "".join(sorted(world.holder(rank).node for rank in range(world.state.attempt.world_size)))


def break_gpu(world, *nodes):
    for pod in world.pods.values():
        if pod.node in nodes and pod.agent and pod.agent.running:
            pod.agent.end(pod.agent.running[0], world.now, **ECC)
    return world


def test_a_device_fault_is_free_and_its_node_is_avoided_for_good():
    world = on_nodes("abc", retry=0)
    world.end_rank(0, error=ECHO)
    cause = break_gpu(world, "b").settle().state.last_cause
    assert (cause.kind, cause.node, nodes_in_use(world)) == ("DeviceFault", "b", "ac")
    world.settle(7200, 10, world.train).delete(world.holder(0))
    world.settle().end_ranks(exit_code=143)
    assert avoided_by(world.settle().holder(0)) == ["b"]


def test_an_elastic_job_shrinks_and_even_a_pod_that_was_waiting_keeps_off():
    world = on_nodes("ab", 3, fewest=1, retry=0)
    assert nodes_in_use(break_gpu(world.settle(31), "b").settle(600, 5)) == "a"
    assert [pod.node for pod in world.pods.values() if pod.node] == ["a"]


def test_a_job_that_fits_nowhere_else_goes_back_after_a_wait():
    world = break_gpu(on_nodes("ab", retry=0), "b")
    assert world.settle(55, 5).status.state == "Restarting"
    assert (world.settle(10, 5).status.state, nodes_in_use(world)) == ("Running", "ab")
    assert "NodeAllowed" in world.reasons()


def test_device_faults_on_every_node_are_free_only_five_times():
    world = on_nodes("abc", 1, retry=1)
    world.settle(3600, 10, lambda: break_gpu(world, *"abc"))
    assert (world.status.state, world.state.attempt.number) == ("Failed", 7)
    assert world.holder(0).name in world.pods, "its log is kept"


def test_a_new_checkpoint_makes_node_faults_free_again():
    world = on_nodes("abcdefghi", 1, retry=0)
    for step in range(1, 9):
        world.train(step)
        world.holder(0).agent.progress(saved_step=step)
        break_gpu(world, world.holder(0).node).settle()
    assert (world.status.state, nodes_in_use(world)) == ("Running", "i")


def next_job(earlier, manifest=None, ttl=86400):
    """Start another job on the same nodes, as the earlier one left them."""
    world = World(manifest or supervised(1))
    world.config = dataclasses.replace(world.config, device_fault_ttl=ttl)
    for name in ("now", "nodes", "labelled_nodes", "node_annotations"):
        setattr(world, name, getattr(earlier, name))
    return world.settle()


def test_the_next_job_keeps_off_a_node_with_a_device_fault_for_a_day():
    first = break_gpu(on_nodes("abc", 1), "a").settle()
    second = next_job(first)
    assert (nodes_in_use(second), "NodeAvoided" in second.reasons()) == ("b", True)
    first.now += 86400
    assert nodes_in_use(next_job(first)) == "a"


def test_a_shorter_time_to_live_holds_for_earlier_faults_too():
    first = break_gpu(on_nodes("abc", 1), "a").settle(60, 5)
    assert [nodes_in_use(next_job(first, ttl=ttl)) for ttl in (0, 59, 61)] == ["a", "a", "b"]


def test_an_administrator_ends_the_ban_even_while_the_first_job_runs():
    first = break_gpu(on_nodes("abc", 1), "a").settle()
    del first.node_annotations["a"][AVOID_UNTIL_ANNOTATION]
    assert nodes_in_use(next_job(first.settle(60, 5))) == "a"


def test_a_new_machine_of_the_same_name_does_not_inherit_the_fault():
    world = break_gpu(on_nodes("abc", 1), "a").settle(60, 5)
    world.node_annotations, world.nodes_created = {}, world.now
    assert nodes_in_use(next_job(world.settle())) == "a"


def test_a_job_that_needs_a_remembered_node_gets_it_after_a_wait():
    second = next_job(break_gpu(on_nodes("ab", 1), "a").settle(), supervised(2))
    assert second.settle(25, 5).state.attempt is None
    assert nodes_in_use(second.settle(10, 5)) == "ab"


def test_at_most_half_of_the_nodes_are_remembered():
    first = on_nodes("abcde", 1)
    for node in "abcd":
        break_gpu(first, node).settle(20, 5)
    assert avoided_by(next_job(first).holder(0)) == ["c", "d"]


def test_a_plain_job_only_prefers_other_nodes():
    plain = World(manifests.job(master=manifests.role()))
    first = break_gpu(on_nodes("ab", 1), "a").settle()
    plain.nodes, plain.node_annotations, plain.labelled_nodes = first.nodes, first.node_annotations, {"a"}
    plain.operate()
    rule = {"key": "torchrelay/node", "operator": "NotIn", "values": ["a"]}
    assert plain.pod(0).manifest["spec"]["affinity"]["nodeAffinity"] == {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "preference": {"matchExpressions": [rule]}}
        ]
    }


def test_a_pod_that_waits_for_a_new_node_has_an_affinity_that_karpenter_takes():
    """Karpenter ignores a pod with a required `matchFields`, or a rule on kubernetes.io/hostname."""
    world = break_gpu(on_nodes("ab"), "b").settle()
    rule = {"key": "torchrelay/node", "operator": "NotIn", "values": ["b"]}
    assert (world.pod(1).node, required_terms(world.pod(1))) == ("", [{"matchExpressions": [rule]}])


def test_without_the_permission_to_patch_nodes_a_ban_names_the_node():
    world = on_nodes("ab")
    world.may_patch_nodes = False
    rule = {"key": "metadata.name", "operator": "NotIn", "values": ["b"]}
    assert required_terms(break_gpu(world, "b").settle().pod(1)) == [{"matchFields": [rule]}]


def test_long_node_names_give_distinct_labels_that_fit():
    labels = {name_label("n" * 200 + last) for last in "ab"}
    assert [len(each) for each in labels] == [63, 63]


@pytest.mark.parametrize("text", ["", "yesterday", "2027-01-01T00:00:00"])
def test_an_annotation_that_is_no_time_bans_nothing(text):
    assert device_fault({DEVICE_FAULT_ANNOTATION: text, AVOID_UNTIL_ANNOTATION: text}) is None


def test_a_pod_that_is_pinned_to_its_node_is_not_kept_off_it():
    manifest = supervised(1)
    manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["nodeName"] = "a"
    world = World(manifest).settle()
    world.end_rank(0, **ECC)
    assert not avoided_by(world.settle().holder(0))


@pytest.mark.parametrize(
    ("ending", "after"),
    [({"signal": "SIGSEGV"}, "ac"), ({"error": "KeyError: 'loss'"}, "ab")],
    ids=["it may be the hardware", "a bug"],
)
def test_a_cordoned_node_is_left_only_after_a_fault(ending, after):
    world = on_nodes("abc")
    world.cordoned_nodes.add("b")
    assert world.settle(60, 5).state.attempt.number == 1
    world.end_rank(0, **ending)
    assert nodes_in_use(world.settle()) == after


def test_a_node_that_rejects_pods_is_avoided():
    world = on_nodes("abc", rejecting="a", retry=0)
    assert (world.state.last_cause.kind, nodes_in_use(world)) == ("Rejected", "bc")


def test_rejections_with_no_other_node_end_the_job():
    world = on_nodes("a", 1, rejecting="a").settle(4 * 3600, 30)
    assert (world.status.state, world.state.node_faults) == ("Failed", 9)
    assert "UnexpectedAdmissionError" in world.status.current.message


def test_a_script_that_fills_every_node_ends_the_job():
    world = on_nodes("ab", 1, retry=0)

    def fill():
        for pod in world.pods.values():
            if pod.agent and pod.agent.running:
                world.end_pod(pod, 137)
                pod.reason, pod.message = "Evicted", "The node was low on resource: ephemeral-storage. "

    world.settle(3600, 10, fill)
    assert (world.status.state, world.state.last_cause.kind, world.state.node_faults) == (
        "Failed",
        "NodePressure",
        6,
    )


def test_a_lost_node_that_is_back_is_used_when_no_other_has_room():
    world = on_nodes("ab")
    lost = world.holder(1)
    lost.cut_off = True
    world.settle(20)
    lost.cut_off = False
    assert (world.settle(30).status.state, nodes_in_use(world)) == ("Running", "ab")


@pytest.mark.parametrize(
    ("kind", "bad", "good"), [("XfsShutdown", "True", "False"), ("NetworkingReady", "False", "True")]
)
def test_conditions_of_node_monitors(kind, bad, good):
    def problem(status):
        node = {"metadata": {"name": "a"}, "status": {"conditions": [{"type": kind, "status": status}]}}
        return msgspec.convert(node, Node).problem(BAD_CONDITIONS)

    assert (problem(bad), problem(good)) == (f"the condition {kind}={bad}", None)
