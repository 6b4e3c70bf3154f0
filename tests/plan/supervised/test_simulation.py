"""Random faults, with a stale view of the pods, late messages, lost writes and an operator that dies."""

import dataclasses
import random
from collections import Counter

import pytest

from tests.plan.scenes import at
from tests.plan.supervised.world import ECC, ECHO, World, supervised
from torchrelay.protocol.messages import STOPPED, Stack


class Storm(World):
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.workers = chance.randint(1, 3)
        self.settings = {
            "retry": chance.choice([0, 1, 3, 50]),
            "fewest": chance.choice([None, 1]),
            "most": 3,
            "hang_after": "60s",
            "save_grace": "20s",
            "spares": chance.choice("001"),
        }
        self.policy = {"cleanPodPolicy": chance.choice(["None", "Running", "All"])}
        super().__init__(self.manifest(), ranks_per_pod=chance.randint(1, 2))
        self.reports_steps = chance.random() < 0.5
        self.last_news = self.wake_at = None
        self.crashes = self.node_faults = 0
        self.partitioned, self.heals_at = [], 0
        self.charged = Counter()
        self.completed = set()
        """The ranks that really finished their training, with their attempts."""
        self.tainted = set()
        """The attempts in which the operator heard of a device fault, whose snapshots may hold garbage."""
        self.faults = chance.choice([DISRUPTIONS, DISRUPTIONS + 2 * CRASHES])

    def manifest(self, suspend=False):
        return supervised(self.workers, policy=self.policy | {"suspend": suspend}, **self.settings)

    @property
    def chargeable(self):
        return self.crashes + max(0, self.node_faults - 5)

    def step(self, *, faults):
        chance, pods = self.chance, list(self.pods.values())
        self.now += chance.choice([0, 0, 0.01, 0.1, 1])
        self.heal_if_due()
        if faults and pods and chance.random() < 0.06:
            chance.choice(self.faults)(self, chance.choice(pods))
        elif pods and chance.random() < 0.75:
            chance.choice([self.kubelet, self.agent, self.agent, self.ranks])(chance.choice(pods))
        else:
            self.operator(faults)
        self.publish()

    def ranks(self, pod):
        """They train while the whole group is there, and otherwise fail as torch would or wait."""
        agent = pod.agent
        if not (agent and agent.running) or agent.frames:
            return
        rank, number = self.chance.choice(agent.running), agent.report.attempt
        peers = [self.assigned.get((number, each)) for each in range(agent.assignment.world_size)]
        if agent.report.stopped:
            agent.end(rank, self.now, exit_code=self.chance.choice([0, 0, 143]))
        elif not all(peers) or any(
            self._is_stuck(peer, number, each) for each, (peer, _) in enumerate(peers)
        ):
            return
        elif any(not self._is_there(peer, number, each) for each, (peer, _) in enumerate(peers)):
            agent.end(rank, self.now, exit_code=1, error=ECHO, place="train.py:9")
        elif self.chance.random() < 0.1:
            self.completed.add((number, rank))
            agent.end(rank, self.now, exit_code=0)
        else:
            step = int(self.now * 1000) if self.reports_steps else None
            agent.progress(stepped_at=self.now - agent.began_at + 0.001, has_stepped=True, step=step)
            if step and agent.snapshots_of:
                agent.progress(snapshot_step=step, from_snapshot=len(agent.snapshots_of) > 1)

    def _note_start(self, pod):
        super()._note_start(pod)
        assert self.tainted.isdisjoint(pod.agent.snapshots_of - {pod.agent.report.attempt})

    def _is_stuck(self, pod, number, rank):
        return (number, rank) not in self.completed and (pod.cut_off or (pod.agent and pod.agent.frames))

    def _is_there(self, pod, number, rank):
        alive = pod.agent and pod.agent.report.attempt == number and rank in pod.agent.running
        return alive or (number, rank) in self.completed

    def operate_if_woken(self):
        """As the real one does: on news, on the echo of its own write, or at the time that it asked for."""
        self.publish()
        reports = {
            uid: (each.connected, dataclasses.replace(each.report, progress=None))
            for uid, each in self.contacts.items()
        }
        news = (self.views[-1], reports, self.status, self.credential)
        if news != self.last_news or (self.wake_at and self.wake_at <= at(self.now)):
            self.last_news = news
            self.operator(faults=False)

    def operator(self, faults):
        def mishap():
            return faults and self.chance.random() < 0.1

        was, decided = self.status, self.decide(lag=self.chance.choice([0, 1, 5]) if faults else 0)
        self.wake_at = decided.wake_at
        if mishap():
            return  # The write is lost.
        self.store(decided)
        self.check(was)
        if mishap():
            return  # It is applied, and its answer is lost.
        self.direct(decided)
        for action in decided.actions:
            if mishap():
                return
            self.carry_out(action)

    def check(self, was):
        status, state = self.status, self.state
        assert status.conditions[-1].status == "True"
        if was.finished:
            assert (status.conditions, state) == (was.conditions, was.supervision)
        if state is None or was.supervision is None:
            return
        before, attempt = was.supervision.attempt, state.attempt
        if before and before.number == attempt.number:
            assert (before.members, before.master_port) == (attempt.members, attempt.master_port)
            assert before.stopped_at in (None, attempt.stopped_at)
        elif attempt:
            assert self.job.smallest_size <= len(attempt.ranks_by_member) <= self.job.training_size
        assert state.retries_used <= min(self.job.retry_limit, self.chargeable)
        assert state.retries_used >= was.supervision.retries_used
        if state.retries_used > was.supervision.retries_used and state.last_cause.attempt:
            self.charged[state.last_cause.attempt] += 1
            assert self.charged[state.last_cause.attempt] == 1
        if state.history != was.supervision.history:
            self.check_history(state.history, attempt)
        if before and not before.ended_at and (attempt.ended_at or attempt.number > before.number):
            reports = [each.report for each in self.contacts.values() if each.report.attempt == before.number]
            if any(ending.error == ECC["error"] for each in reports for ending in each.endings):
                self.tainted.add(before.number)
        if status.holds("Succeeded"):
            assert attempt.stopped_at is None
            assert not was.supervision.pending_failure
            assert all((attempt.number, rank) in self.completed for rank in range(attempt.world_size))
        if status.holds("Failed"):
            assert self.chargeable > self.job.retry_limit or "twice running" in status.current.message

    def check_history(self, history, attempt):
        booked = history.wait.total + sum(each.seconds.total for each in history.attempts)
        assert booked == pytest.approx((history.booked_until - at(0)).total_seconds(), abs=1e-6)
        assert history.booked_until <= at(self.now)
        assert [each.number for each in history.attempts] == [*range(1, attempt.number + 1 if attempt else 0)]
        if self.status.finished and attempt:
            assert all(each.ended_at for each in history.attempts)
            assert [not each.cause for each in history.attempts].count(True) == self.status.holds("Succeeded")

    def evict(self, pod):
        self.delete(pod, self.chance.choice(["", "EvictionByEvictionAPI", "PreemptionByScheduler"]))

    def force_delete(self, pod):
        self.end_pod(pod, 137)
        self.remove(pod)

    def evict_for_pressure(self, pod):
        if pod.node and not pod.exit:
            self.end_pod(pod, 137)
            self.node_faults += 1
            pod.reason = "Evicted"

    def break_device(self, pod):
        if pod.agent and pod.agent.running:
            self.node_faults += 1
            pod.agent.end(self.chance.choice(pod.agent.running), self.now, **ECC)

    def reject_at_admission(self, pod):
        if pod.node and pod.phase == "Pending":
            self.node_faults += 1
            self.reject(pod)

    def cordon(self, pod):
        self.cordoned_nodes.add(pod.node or "elsewhere")

    def cut_off(self, pod):
        pod.cut_off = bool(pod.node) and not pod.cut_off
        self.dead_nodes.discard(pod.node)
        pod.inbox.clear()

    def cut_off_operator(self, _):
        """The path heals by itself, unlike a node."""
        self.partitioned += [pod for pod in self.pods.values() if pod.node and not pod.cut_off]
        self.heals_at = self.now + self.chance.choice([5, 28, 60])
        for pod in self.partitioned:
            pod.cut_off = True
            pod.inbox.clear()

    def heal_if_due(self):
        while self.partitioned and self.now >= self.heals_at:
            pod = self.partitioned.pop()
            pod.cut_off = pod.node in self.dead_nodes

    def sicken_node(self, pod):
        self.unhealthy_nodes[pod.node or "elsewhere"] = "the condition KernelDeadlock=True"

    def kill_operator(self, _):
        self.now += self.chance.choice([0, 5, 50])
        for pod in self.pods.values():  # They train meanwhile, or they would really have hung.
            self.ranks(pod)
        self.restart_operator()

    def scale(self, _):
        self.workers = self.chance.randint(1, 3)
        self.edit(self.manifest(suspend=self.chance.random() < 0.3))

    def crash_rank(self, pod):
        if pod.agent and pod.agent.running:
            self.crashes += 1
            how = self.chance.choice(
                [{"signal": "SIGKILL"}, {"exit_code": 3}, {"error": "ValueError: x", "place": "train.py:1"}]
            )
            pod.agent.end(self.chance.choice(pod.agent.running), self.now, **how)

    def freeze_rank(self, pod):
        if pod.agent and pod.agent.running:
            self.crashes += 1
            pod.agent.frames[pod.agent.running[0]] = Stack(pod.agent.running[0], problem=STOPPED)

    def kill_agent(self, pod):
        if pod.node and not pod.exit:
            self.crashes += 1
            self.end_pod(pod, 137, self.chance.choice(["Error", "OOMKilled"]))


DISRUPTIONS = [
    Storm.evict,
    Storm.force_delete,
    Storm.evict_for_pressure,
    Storm.break_device,
    Storm.reject_at_admission,
    Storm.cordon,
    Storm.cut_off,
    Storm.power_off,
    Storm.cut_off_operator,
    Storm.sicken_node,
    Storm.kill_operator,
    Storm.scale,
]
CRASHES = [Storm.crash_rank, Storm.crash_rank, Storm.freeze_rank, Storm.kill_agent]


def weather(storm):
    for _ in range(storm.chance.randint(20, 250)):
        storm.step(faults=True)
    storm.edit(storm.manifest())
    # A node that is cut off stays so: nothing may depend on its return.
    for tick in range(1500):
        if storm.status.finished and all(
            pod.exit or pod.reason or pod.cut_off for pod in storm.pods.values()
        ):
            return storm
        storm.now += 1
        storm.heal_if_due()
        for pod in list(storm.pods.values()):
            pod.is_node_ready = not (tick >= 50 and pod.cut_off and pod not in storm.partitioned)
            # Of a pod whose agent was never heard, only Kubernetes can tell that its node is dead.
            if tick >= 300 and pod.cut_off and pod.uid not in storm.contacts:
                pod.deleting, pod.disruption = True, "DeletionByTaintManager"
            for part in (storm.ranks, storm.agent, storm.kubelet):
                part(pod)
        storm.operate_if_woken()
    raise AssertionError(f"the job has not ended: {storm.status}")


def assert_every_job_ends(seeds, make_storm=Storm):
    endings = Counter()
    for seed in seeds:
        try:
            storm = weather(make_storm(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        endings[storm.status.state] += 1
        endings["restarted"] += bool(storm.state.attempt and storm.state.attempt.number > 1)
        endings["from memory"] += any(each.from_snapshot for each in storm.state.history.attempts)
    assert (
        min(endings[each] for each in ("Succeeded", "Failed", "restarted", "from memory")) >= len(seeds) // 50
    )


@pytest.mark.parametrize("first_seed", [0, pytest.param(500, marks=pytest.mark.soak)])
def test_the_guarantees_hold_and_every_job_ends_once_faults_stop(first_seed):
    assert_every_job_ends(range(first_seed, first_seed + 500))


def storm_in_training(seed):
    """Most storms end attempts before several pods have snapshots. This one begins with three that train."""
    storm = Storm(seed)
    storm.workers, storm.reports_steps = 3, True
    storm.faults = [Storm.break_device, Storm.crash_rank, Storm.evict, Storm.force_delete, Storm.power_off]
    storm.edit(storm.manifest())
    return storm.settle()


@pytest.mark.parametrize(
    "first_seed", [0, *(pytest.param(each, marks=pytest.mark.soak) for each in (200, 400))]
)
def test_the_same_for_the_snapshots_and_spares_of_a_job_that_trains(first_seed):
    assert_every_job_ends(range(first_seed, first_seed + 200), storm_in_training)


@pytest.mark.soak
@pytest.mark.parametrize("first_seed", range(1000, 11_000, 500))
def test_the_same_over_many_more_seeds(first_seed):
    assert_every_job_ends(range(first_seed, first_seed + 500))
