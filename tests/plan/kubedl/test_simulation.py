"""The supervised storm over KubeDL's elastic jobs, with an AIMaster that is slow, silent or confused."""

import json
from collections import Counter

import pytest

from tests.plan.kubedl.world import KubeDLWorld, elastic
from tests.plan.scenes import at
from tests.plan.supervised.test_simulation import Storm, weather
from tests.support import kubedl
from torchrelay import plan

_NOISE = [
    {kubedl.COMPLETED: "{"},
    {kubedl.REQUESTED: "{"},
    {kubedl.REQUESTED: None},
    {kubedl.MAY_START: "true"},
    {kubedl.MAY_START: "false"},
    {kubedl.START_NOW: "true"},
    {kubedl.RESTART_PODS: '{"worker": [0]}'},
    kubedl.completion(1),
]


class KubeDLStorm(Storm, KubeDLWorld):
    def __init__(self, seed, *, ai_master, agents):
        self.kind = {"ai_master": ai_master, "agents": agents}
        self.versions, self.last_stored, self.has_trained = [], None, False
        super().__init__(seed)
        self.ranks_per_pod = 1
        self.answers = self.chance.random() < 0.7
        if not agents:
            self.faults = [Storm.evict, Storm.force_delete, Storm.kill_operator, Storm.scale]
        self.faults = [*map(_sparing_ai_master, self.faults), *[KubeDLStorm.scribble] * ai_master]
        if self.chance.random() < 0.8:  # Three roles start in turn, which would take most of a storm.
            self.settle()

    def manifest(self, suspend=False):
        annotations = {
            "torchrelay/hang-after": "60s",
            "torchrelay/save-grace": "20s",
            "torchrelay/suspend": str(suspend).lower(),
        }
        retry = self.settings["retry"] if self.kind["agents"] else 1000
        return elastic(self.workers, annotations=annotations, backoffLimit=retry, **self.kind, **self.policy)

    def edit(self, manifest):
        self.annotate({"torchrelay/suspend": manifest["metadata"]["annotations"]["torchrelay/suspend"]})
        self.resize(self.workers)

    def scribble(self, _):
        self.annotate(self.chance.choice(_NOISE))

    def ranks(self, pod):
        if (
            self.status.finished
            and not pod.agent
            and not pod.exit
            and ("aimaster" in pod.name or not self.job.supervised)
        ):
            self.end_pod(pod, 0)
        elif "aimaster" in pod.name:
            if self.answers and kubedl.open_request(self.annotations) and self.chance.random() < 0.5:
                self.complete()
        elif self.job.supervised:
            super().ranks(pod)
        else:
            self._finish_if_all_agree()

    def _finish_if_all_agree(self):
        """With no agents, a training gets anywhere only if every pod has read the same size."""
        pods = [pod for name, pod in self.pods.items() if "aimaster" not in name]
        running = [pod for pod in pods if pod.phase == "Running" and not pod.deleting]
        is_whole = [pod.started_with for pod in running] == [str(len(pods))] * len(pods)
        self.has_trained = self.has_trained or (pods and is_whole and self.chance.random() < 0.05)
        for pod in running if self.has_trained else ():
            self.end_pod(pod, 0)

    def operate_if_woken(self):
        if self.stored != self.last_stored:
            self.last_stored, self.last_news = self.stored, None
        super().operate_if_woken()

    def carry_out(self, action):
        checkpoint = self.status.checkpoint
        if isinstance(action, plan.RemoveFinalizer):
            assert not checkpoint or checkpoint.outcome != "InProgress", "no pod leaves during a round"
        if isinstance(action, plan.PatchJob) and (
            text := action.patch["metadata"]["annotations"].get(kubedl.REQUESTED)
        ):
            assert json.loads(text)["version"] <= self.generation
        super().carry_out(action)

    def check(self, was):
        super().check(was)
        before, now = was.checkpoint, self.status.checkpoint
        if now and (
            before is None or now.requested_at != before.requested_at or now.version != before.version
        ):
            assert all(earlier < now.version for earlier in self.versions), "the generation rises after each"
            self.versions.append(now.version)
        if (
            now
            and self.job.ai_master
            and before
            and (before.outcome, now.outcome) == ("InProgress", "Failed")
        ):
            is_late = at(self.now - 20) >= now.requested_at
            assert is_late or self.status.finished or self.job.suspended
        if self.job.ai_master and self.state and (attempt := self.state.attempt):
            is_new = (
                not (was.supervision and was.supervision.attempt)
                or was.supervision.attempt.number != attempt.number
            )
            assert not is_new or (attempt.world_size == self.job.size and not (now and not now.published))


def _sparing_ai_master(fault):
    """Its failure fails the job, which another test shows."""

    def inflict(storm, pod):
        if fault is Storm.evict or "aimaster" not in pod.name:
            fault(storm, pod)

    return inflict


def assert_every_job_ends_and_holds_no_pod(seeds, **kind):
    seen = Counter()
    for seed in seeds:
        try:
            storm = weather(KubeDLStorm(seed, **kind))
            storm.operate()
            assert not any(pod.finalizers for pod in storm.pods.values())
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        seen[storm.status.state] += 1
        seen["saved"] += bool(storm.versions)
    assert seen["Succeeded"] >= len(seeds) // 2
    assert (seen["saved"] >= len(seeds) // 20) == any(kind.values())


KINDS = pytest.mark.parametrize(
    ("ai_master", "agents"), [(True, True), (False, True), (True, False), (False, False)]
)


@KINDS
def test_the_handshakes_guarantees_hold_and_every_job_ends(ai_master, agents):
    assert_every_job_ends_and_holds_no_pod(range(100), ai_master=ai_master, agents=agents)


@pytest.mark.soak
@KINDS
@pytest.mark.parametrize("first_seed", range(100, 1600, 300))
def test_the_same_over_many_more_seeds(ai_master, agents, first_seed):
    seeds = range(first_seed, first_seed + 300)
    assert_every_job_ends_and_holds_no_pod(seeds, ai_master=ai_master, agents=agents)
