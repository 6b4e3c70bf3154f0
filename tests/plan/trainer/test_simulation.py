"""The storms of the supervised simulation, on a TrainJob with two initializers."""

import pytest

from tests.plan.scenes import at
from tests.plan.supervised.test_simulation import Storm, assert_every_job_ends, weather
from tests.plan.trainer.world import DATASET, MODEL, TrainJobWorld, job_of, manifest, with_initializers
from torchrelay import plan


class TrainJobStorm(TrainJobWorld, Storm):
    def __init__(self, seed):
        self.fetched = set()
        """The initializers that have really done their work."""
        self.is_view_fresh = True
        super().__init__(seed)

    def manifest(self, suspend=False):
        options = {
            "nodes": self.workers,
            "hang-after": "60s",
            "save-grace": "20s",
            "spares": self.settings["spares"],
        }
        if self.settings["fewest"]:
            options["min-nodes"] = self.settings["fewest"]
        annotations = {f"torchrelay/{name}": str(value) for name, value in options.items()}
        its_runtime = with_initializers(batch={"backoffLimit": self.settings["retry"]}, tries=1000)
        return manifest(its_runtime, 3, annotations=annotations, suspend=suspend)

    def ranks(self, pod):
        if job_of(pod) == "node":
            super().ranks(pod)
        elif pod.phase == "Running" and not pod.cut_off:
            # One that is being stopped may exit 0 with its work undone.
            code = self.chance.choice([0, 0, 0, 1])
            self.fetched |= set() if code or pod.deleting else {job_of(pod)}
            self.end_pod(pod, code)

    def decide(self, lag=0):
        self.is_view_fresh = not lag
        return super().decide(lag)

    def carry_out(self, action):
        if isinstance(action, plan.CreatePod):
            name = action.replica.role.key
            assert {DATASET: set(), MODEL: {DATASET}}.get(name, {DATASET, MODEL}) <= self.fetched
            assert name == "node" or not self.job.has_completed(action.replica.role)
            rivals = [pod for pod in self.pods_of(name) if pod.name != action.name and not pod.deleting]
            assert name == "node" or not rivals, "an initializer runs once at a time"
        super().carry_out(action)
        if isinstance(action, plan.PatchJob):
            self.check_published()

    def check_published(self):
        state = {"Succeeded": ["Complete"], "Failed": ["Failed"], "Suspended": ["Suspended"]}.get(
            self.status.state, []
        )
        published = [kind for kind, _ in self.conditions]
        assert published == state or (self.status.finished and not published)
        assert not {*self.counted("ready")} & {*self.counted("succeeded")}, "Kueue adds the two"
        assert {*self.counted("succeeded")} - {"node"} <= self.fetched
        for pod in self.pods.values() if self.is_view_fresh else ():
            seen = pod.observe()
            is_overdue = seen.metadata.deleting and seen.metadata.deletion_timestamp <= at(self.now)
            assert seen.ended or is_overdue or job_of(pod) in self.counted("active"), "its quota is in use"


def initialized(seed):
    """Most storms would otherwise be over before the trainers start."""
    storm = TrainJobStorm(seed).settle()
    for name in (DATASET, MODEL):
        storm.fetched.add(name)
        storm.finish(name)
    return storm


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(each, marks=pytest.mark.soak) for each in (100, 200, 300))]
)
def test_the_guarantees_hold_and_every_job_ends_once_faults_stop(first_seed):
    assert_every_job_ends(range(first_seed, first_seed + 100), initialized)


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(each, marks=pytest.mark.soak) for each in (100, 200, 300))]
)
def test_initializers_keep_their_order_and_the_published_status_ends_right(first_seed):
    for seed in range(first_seed, first_seed + 100):
        storm = weather(TrainJobStorm(seed))
        storm.now += storm.job.save_grace
        storm.operate()
        assert storm.conditions[0][0] == {"Succeeded": "Complete", "Failed": "Failed"}[storm.status.state], (
            seed
        )
        assert storm.counted("succeeded")[:2] == [DATASET, MODEL], seed
