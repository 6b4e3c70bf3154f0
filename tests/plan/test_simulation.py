"""Random histories, with a stale view of the pods and an operator that dies between any two writes."""

import random

import pytest
from msgspec.structs import replace

from tests.plan.scenes import at, pod
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.dialects.registry import read_status, to_job, write_status


class PlainWorld:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        policy = chance.choice(["Never", "OnFailure", "ExitCode"])
        self.limit = chance.choice([None, 0, 1, 3])
        self.job = to_job(
            job(
                master=chance.choice([None, role(policy=policy)]),
                worker=role(replicas=chance.randint(1, 3), policy=policy),
                backoffLimit=self.limit,
                cleanPodPolicy=chance.choice(["None", "Running", "All"]),
            )
        )
        self.pods = {}
        """The fields of each existing pod, by its replica."""
        self.views = [[]]
        """The states that the watch has yet to show, the one that it shows first."""
        self.made = 0
        self.broken = 0

    def change(self, replica, **fields):
        if fields:
            self.pods[replica] = self.pods.get(replica, {}) | fields
        else:
            del self.pods[replica]
        self.views.append([pod(name, **each) for name, each in self.pods.items()])

    def kubelet(self, *, faults):
        if not self.pods:
            return
        replica, fields = self.chance.choice(list(self.pods.items()))
        if fields.get("deleting") and fields["phase"] != "Running":
            self.change(replica)
        elif fields.get("deleting"):
            self.change(replica, phase="Failed", code=143)
        elif fields["phase"] == "Pending":
            self.change(replica, phase="Running")
        elif fields["phase"] == "Running" and not faults:
            self.change(replica, phase="Succeeded", code=0)
        elif fields["phase"] == "Running":
            self.broken += 1
            self.change(replica, **self.chance.choice([{"deleting": True}, {"phase": "Failed", "code": 137}]))

    def operator(self, *, faults):
        del self.views[: self.chance.randrange(len(self.views)) if faults else -1]
        was = self.job.status
        decided = plan.plan(self.job, plan.Observed(self.views[0]), at(0))
        self.job = replace(self.job, status=read_status({"status": write_status(decided.status)}))
        self.check(was, decided)
        for action in decided.actions:
            if faults and self.chance.random() < 0.3:
                return
            self.carry_out(action)

    def carry_out(self, action):
        if isinstance(action, plan.CreatePod):
            replica = action.replica.name.removeprefix("train-")
            if replica not in self.pods:
                self.made += 1
                self.change(replica, phase="Pending", generation=self.made)
        elif isinstance(action, plan.DeleteChild):
            replica = action.child.name.removeprefix("train-")
            if (
                replica in self.pods
                and pod(replica, **self.pods[replica]).metadata.uid == action.child.metadata.uid
            ):
                self.change(replica, deleting=True)

    def check(self, was, decided):
        status = self.job.status
        assert status == decided.status, "status must survive being stored"
        assert status.conditions[-1].status == "True"
        assert sum(each.status == "True" for each in status.conditions if each.type != "Created") <= 1
        assert was.retries.pod_failures <= status.retries.pod_failures <= self.broken
        if was.finished:
            assert status.conditions == was.conditions
        if status.finished:
            assert not any(isinstance(action, plan.CreatePod) for action in decided.actions)
        elif self.limit is not None:
            assert status.retries.pod_failures <= self.limit


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_no_failure_counts_twice_and_every_job_ends_once_faults_stop(first_seed):
    endings = set()
    for seed in range(first_seed, first_seed + 250):
        world = PlainWorld(seed)
        for _ in range(world.chance.randint(0, 60)):
            world.chance.choice([world.kubelet, world.operator])(faults=True)
        for _ in range(500):
            if world.job.status.finished:
                break
            world.kubelet(faults=False)
            world.operator(faults=False)
        assert world.job.status.finished, f"seed {seed}"
        assert world.made <= world.job.size + world.broken, f"seed {seed}"
        assert world.broken or world.job.status.state == "Succeeded", f"seed {seed}"
        endings.add(world.job.status.state)
    assert endings == {"Succeeded", "Failed"}
