"""A job that runs on Kueue's quota, and on the nodes that Kueue has chosen."""

import pytest

from tests.plan.supervised.test_nodes import break_gpu, nodes_in_use
from tests.plan.supervised.world import World, supervised
from tests.support import kueue
from torchrelay import plan
from torchrelay.model.patch import merge_patch

ZONE = {"matchExpressions": [{"key": "zone", "operator": "Exists", "values": []}]}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def holding(world):
    return sum(not pod.exit for pod in world.pods.values())


def admitted(manifest=None):
    world = World(kueue.admitted(manifest or kueue.submitted(supervised()))).settle()
    world.train(step=5)
    return world.settle()


@pytest.mark.parametrize("manifest", [None, supervised()], ids=["in a queue", "managed with no queue's name"])
def test_an_evicted_pod_is_replaced_only_once_it_has_ended(manifest):
    world = admitted(manifest)
    world.delete(world.holder(1), "EvictionByEvictionAPI")
    assert world.settle().state.attempt.stopped_at, "no replacement is waited for"
    assert holding(world.settle(10)) == 2
    world.end_ranks(exit_code=143)
    assert (world.settle().state.attempt.number, holding(world)) == (2, 2)


def test_a_job_that_is_admitted_again_waits_for_its_old_pods():
    world, manifest = admitted(), kueue.submitted(supervised())
    world.edit(manifest)
    world.settle().edit(kueue.admitted(manifest))
    assert holding(world.settle(10)) == 2
    world.end_ranks(exit_code=143)
    assert (world.settle().state.attempt.number, holding(world)) == (2, 2)


def test_a_pod_on_a_lost_node_is_not_waited_for():
    world = admitted()
    world.holder(1).cut_off = True
    world.settle(40, 1, lambda: world.state.attempt.stopped_at and world.end_ranks(exit_code=143))
    assert world.state.attempt.number == 2


class Pinned(World):
    """With a Kueue that pins each pod to one of the first nodes that its Workload's template allows."""

    def __init__(self, manifest, nodes):
        self.workload = self.manifest = kueue.submitted(manifest)
        super().__init__(self.manifest)
        self.all_nodes, self.nodes, self.admissions = nodes, [], 0

    def carry_out(self, action):
        if isinstance(action, plan.PatchJob):
            self.write(merge_patch(self.manifest, action.patch))
        super().carry_out(action)

    def write(self, manifest):
        self.manifest = manifest
        self.edit(manifest)

    def round(self):
        super().round()
        if spec_of(self.manifest)["containers"] != spec_of(self.workload)["containers"]:
            self.workload = kueue.stopped(self.manifest, self.workload)
            self.write(self.workload)
        if self.job.suspended:
            banned = [
                node
                for term in terms_of(self.workload)
                for rules in term.values()
                for rule in rules
                for node in rule["values"]
            ]
            free = [node for node in self.all_nodes if node not in banned]
            if len(free) >= self.job.size:
                self.nodes, self.admissions = free[: self.job.size], self.admissions + 1
                self.write(kueue.admitted(self.manifest, topology=True))


def spec_of(manifest):
    return manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]


def terms_of(manifest):
    of_nodes = spec_of(manifest).get("affinity", {}).get("nodeAffinity", {})
    return of_nodes.get(REQUIRED, {}).get("nodeSelectorTerms", [])


def test_a_job_that_is_pinned_to_a_broken_node_is_requeued_for_others():
    world = Pinned(supervised(retry=0), "abcd").settle().settle()
    assert nodes_in_use(break_gpu(world, "b").settle(2)) == "ac"
    assert nodes_in_use(break_gpu(world, "a").settle(2)) == "cd"
    assert (world.settle(600, 10, world.train).admissions, "Requeued" in world.reasons()) == (3, True)


@pytest.mark.parametrize("own_terms", [[], [ZONE]], ids=["no affinity", "the user's affinity"])
@pytest.mark.parametrize("may_label", [True, False], ids=["bans by label", "bans by name"])
def test_a_ban_that_keeps_it_in_the_queue_is_lifted_and_leaves_no_trace(own_terms, may_label):
    manifest = supervised(retry=0)
    if own_terms:
        spec_of(manifest)["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": own_terms}}}
    world = Pinned(manifest, "ab")
    world.may_patch_nodes = may_label
    assert break_gpu(world.settle().settle(), "b").settle(50, 5).status.state == "Suspended"
    assert (world.settle(20, 5).status.state, nodes_in_use(world)) == ("Running", "ab")
    assert terms_of(world.manifest) == own_terms
    assert spec_of(world.manifest)["containers"] == spec_of(manifest)["containers"]


def test_an_elastic_job_that_can_train_keeps_its_admission():
    world = Pinned(supervised(fewest=1, retry=0), "abc").settle().settle()
    assert (nodes_in_use(break_gpu(world, "b").settle(300, 10, world.train)), world.admissions) == ("a", 1)
