"""A cluster in miniature: kubelets, agents and an operator, each of which acts only when it is told to."""

import dataclasses
import uuid
from dataclasses import dataclass, field

from msgspec.structs import replace

from tests.plan.scenes import at
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.agent.main import seconds_to_answer
from torchrelay.dialects.registry import read_status, to_job, write_status
from torchrelay.model import pod as model
from torchrelay.model.meta import Meta, PodAnnotations
from torchrelay.model.node import device_fault
from torchrelay.plan.render import render_pod
from torchrelay.protocol.messages import LastReport, Order, Progress, RankExit, Report, Stack

ECHO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer"
ECC = {"error": "RuntimeError: CUDA error: uncorrectable ECC error encountered", "place": "train.py:9"}
IN_COLLECTIVE = ["/lib/torch/distributed/distributed_c10d.py:2 in all_reduce", "train.py:9 in main"]
WAITER = model.ContainerStatus(name="master-waiter", state=model.ContainerState(running=model.Started()))


class Agent:
    """Keeps the promises of protocol.messages, and nothing more."""

    def __init__(self, ranks):
        self.report = Report(ranks=ranks, port=1000)
        self.order = Order()
        self.running = []
        self.assignment = None
        self.began_at = 0
        self.kill_at = None
        self.frames = {}
        self.signalled_at = None
        self.snapshots_of = set()
        """The attempts whose state its snapshots may hold."""

    def change(self, **fields):
        self.report = dataclasses.replace(self.report, **fields)

    def obey(self, order, now):
        """True if that started ranks."""
        if order.attempt < self.report.attempt:
            return False
        self.order, is_new = order, order.attempt > self.report.attempt
        starts = is_new and order.assignment and not self.report.leaving
        if is_new:
            assert not (starts and self.running), "a pod is assigned only once its older ranks are gone"
            self.change(attempt=order.attempt, port=self.report.port + 1, endings=[], progress=Progress())
            self.change(stopped=not starts, paused_ranks=[])
            self.assignment, self.began_at, self.kill_at, self.frames = order.assignment, now, None, {}
            if starts:
                self._keep_or_discard_snapshots()
            first = order.assignment.first_rank if starts else 0
            self.running = list(range(first, first + self.report.ranks)) if starts else []
        if not order.assignment:
            self.stop(now + order.grace_seconds)
        return bool(starts)

    def _keep_or_discard_snapshots(self):
        if self.assignment.discard_snapshots or self.report.attempt - 1 not in self.snapshots_of:
            self.snapshots_of = set()
        if self.assignment.takes_snapshots:
            self.snapshots_of.add(self.report.attempt)

    def stop(self, kill_at):
        if self.running:
            self.change(stopped=True)
            self.kill_at = kill_at if self.kill_at is None else min(self.kill_at, kill_at)

    def end(self, rank, now, **how):
        self.running.remove(rank)
        ending = RankExit(rank, **how, after_stop=self.report.stopped)
        self.change(endings=[*self.report.endings, ending])
        if how != {"exit_code": 0} and self.report.progress.ended_at is None:
            self.progress(ended_at=now - self.began_at)

    def progress(self, **fields):
        self.change(progress=dataclasses.replace(self.report.progress, **fields))

    def speak(self, now):
        if self.kill_at is not None and now >= self.kill_at:
            self.running = []
        stacks = [self.frames.get(rank) or Stack(rank, IN_COLLECTIVE) for rank in self.running]
        self.progress(elapsed=now - self.began_at)
        self.change(running=bool(self.running), stacks=stacks if self.order.dump_stacks else None)
        return self.report


@dataclass
class Pod:
    manifest: dict
    uid: str
    created: float
    node: str = ""
    phase: str = "Pending"
    exit: model.Terminated | None = None
    started: float = 0
    reason: str = ""
    message: str = ""
    disruption: str = ""
    no_node: str = ""
    deleting: bool = False
    deleted: float = 0
    cut_off: bool = False
    is_node_ready: bool = True
    is_waiting: bool = False
    started_with: str = ""
    """The world size that a pod with no agent read as it started."""
    agent: Agent | None = None
    inbox: list = field(default_factory=list)

    @property
    def name(self):
        return self.manifest["metadata"]["name"]

    @property
    def finalizers(self):
        return tuple(self.manifest["metadata"].get("finalizers", ()))

    @property
    def world_size(self):
        return self.manifest["metadata"].get("annotations", {}).get("kubedl.io/world-size", "")

    def observe(self):
        running = model.Started(started_at=at(self.started)) if self.phase == "Running" else None
        state = model.ContainerState(running=running, terminated=self.exit)
        marks = [("DisruptionTarget", "True", self.disruption), ("PodScheduled", "False", self.no_node)]
        if not self.is_node_ready:
            marks += [("Ready", "False", "NodeNotReady"), ("ContainersReady", "True", "as before")]
        main = self.manifest["metadata"]["labels"].get(model.MAIN_CONTAINER_LABEL, "pytorch")
        grace = self.manifest["spec"].get("terminationGracePeriodSeconds", 30)
        return model.Pod(
            metadata=Meta(
                name=self.name,
                uid=self.uid,
                labels=self.manifest["metadata"]["labels"],
                annotations=PodAnnotations(world_size=self.world_size),
                finalizers=self.finalizers,
                creation_timestamp=at(self.created),
                deletion_timestamp=at(self.deleted + grace) if self.deleting else None,
                deletion_grace_period_seconds=grace,
            ),
            spec=model.PodSpec(node_name=self.node),
            status=model.PodStatus(
                phase=self.phase,
                reason=self.reason,
                message=self.message,
                pod_ip=f"ip-{self.uid[:8]}" if self.node else "",
                conditions=tuple(
                    model.PodCondition(type=a, status=b, reason=why) for a, b, why in marks if why
                ),
                init_container_statuses=(WAITER,) if self.is_waiting else (),
                container_statuses=(model.ContainerStatus(name=main, state=state),),
            ),
        )


def required_terms(pod):
    rule = pod.manifest["spec"].get("affinity", {}).get("nodeAffinity", {})
    return rule.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", [])


def avoided_by(pod):
    return [
        node
        for term in required_terms(pod)
        for rules in term.values()
        for rule in rules
        for node in rule["values"]
    ]


def _created(manifest):
    job = to_job(manifest)
    return replace(job, metadata=replace(job.metadata, creation_timestamp=at(0)))


class World:
    def __init__(self, manifest, ranks_per_pod=1):
        self.job = _created(manifest)
        self.config = plan.PlannerConfig(coordinator=plan.CoordinatorAddress("operator", 1, "ab"))
        self.ranks_per_pod = ranks_per_pod
        self.now = 0
        self.pods = {}
        self.made = 0
        self.room = 99
        """How many pods the nodes can hold."""
        self.unhealthy_nodes = {}
        self.cordoned_nodes = set()
        self.labelled_nodes = set()
        self.node_annotations = {}
        self.nodes_created = 0
        self.may_patch_nodes = True
        self.heartbeats = {}
        self.is_cut_off = False
        self.nodes = None
        """Their names, if there are only these. Each holds one pod."""
        self.rejecting_nodes = set()
        self.dead_nodes = set()
        self.events = []
        self.views = [[]]
        """The states of the pods that the watch has yet to show, the one that it shows first."""
        self.assigned = {}
        """By attempt and rank: the pod, and what it was told of the group."""
        self.restart_operator()

    # What tests read.

    @property
    def status(self):
        return self.job.status

    @property
    def state(self):
        return self.status.supervision

    def pod(self, index):
        """The newest of a Worker's pods."""
        label = "training.kubeflow.org/replica-index"
        return [
            each for each in self.pods.values() if each.manifest["metadata"]["labels"][label] == str(index)
        ][-1]

    def holder(self, rank):
        return self.assigned[self.state.attempt.number, rank][0]

    def reasons(self):
        return {event.reason for event in self.events}

    # The parts, one step each.

    def restart_operator(self):
        self.contacts, self.credential, self.listening_since = {}, "", self.now
        self.departed = {}
        self.views = self.views[-1:]
        for pod in self.pods.values():
            pod.inbox.clear()

    def publish(self):
        view = [pod.observe() for pod in self.pods.values()]
        if view != self.views[-1]:
            self.views.append(view)

    def decide(self, lag=0):
        self.publish()
        del self.views[: max(0, len(self.views) - 1 - lag)]
        known = {pod.metadata.uid for pod in self.views[0]}
        self.departed |= {uid: contact for uid, contact in self.contacts.items() if uid not in known}
        self.contacts = {uid: contact for uid, contact in self.contacts.items() if uid in known}
        observed = plan.Observed(
            self.views[0],
            self.services(),
            agents=self.contacts,
            departed=self.departed,
            listening_since=at(self.listening_since),
            credential=self.credential,
            nodes=self.observe_nodes(),
            is_cut_off=self.is_cut_off,
        )
        return plan.plan(self.job, observed, at(self.now), self.config)

    def observe_nodes(self):
        faults = {node: device_fault(marks) for node, marks in self.node_annotations.items()}
        return plan.Nodes(
            created_at=dict.fromkeys(self.nodes or (), at(self.nodes_created)),
            unhealthy=self.unhealthy_nodes,
            cordoned=self.cordoned_nodes,
            labelled=self.labelled_nodes,
            device_faults={node: fault for node, fault in faults.items() if fault},
            heartbeats=self.heartbeats,
            may_patch=self.may_patch_nodes,
        )

    def renew_leases(self, *nodes):
        """As their kubelets do, every ten seconds."""
        self.heartbeats |= dict.fromkeys(nodes, at(self.now // 10 * 10))

    def services(self):
        return []

    def store(self, decided):
        self.job = replace(self.job, status=read_status({"status": write_status(decided.status)}))
        assert self.status == decided.status, "status must survive being stored"
        self.events += decided.events

    def direct(self, decided):
        for pod in self.pods.values():
            if pod.uid in decided.orders and not pod.cut_off:
                pod.inbox.append(decided.orders[pod.uid])

    def carry_out(self, action):
        match action:
            case plan.CreateCredential():
                self.credential = "0123456789"
            case plan.CreatePod(replica, name, bans) if name not in self.pods:
                self.made += 1
                uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, str(self.made)))
                self.pods[name] = Pod(render_pod(self.job, replica, self.config, name, bans), uid, self.now)
            case plan.PatchNode(node, labels, annotations):
                self.labelled_nodes |= set(labels.values())
                self.node_annotations.setdefault(node, {}).update(annotations)
            case plan.DeleteChild(model.Pod() as seen) if (
                pod := self.pods.get(seen.name)
            ) and pod.uid == seen.metadata.uid:
                self.delete(pod)
            case plan.StopPod(seen) if (pod := self.pods.get(seen.name)) and not pod.cut_off:
                self.end_pod(pod, 137)
        self.publish()

    def delete(self, pod, disruption=""):
        pod.deleted = pod.deleted if pod.deleting else self.now
        pod.deleting, pod.disruption = True, pod.disruption or disruption
        if pod.exit or pod.phase == "Failed" or not pod.node:
            self.remove(pod)

    def remove(self, pod):
        pod.deleting = True
        if not pod.finalizers:
            del self.pods[pod.name]

    def end_pod(self, pod, code, reason="Error"):
        pod.phase, pod.agent = "Failed" if code else "Succeeded", None
        pod.exit = model.Terminated(exit_code=code, reason=reason)
        if pod.uid in self.contacts:
            self.contacts[pod.uid] = self.contacts[pod.uid]._replace(connected=False)

    def kubelet(self, pod):
        if pod.cut_off:
            return
        if not pod.node and self.nodes is not None:
            taken = {each.node for each in self.pods.values() if not each.exit and each.phase != "Failed"}
            closed = {*taken, *self.cordoned_nodes, *avoided_by(pod)}
            pod.node = next((node for node in self.nodes if node not in closed), "")
            pod.no_node = "" if pod.node else "Unschedulable"
        elif not pod.node:
            fits = sum(bool(each.node and not each.exit) for each in self.pods.values()) < self.room
            pod.node, pod.no_node = (f"node{self.made}-{pod.uid[:2]}", "") if fits else ("", "Unschedulable")
        elif pod.deleting and not pod.agent:
            self.remove(pod)
        elif pod.deleting:
            self.terminate(pod)
        elif pod.phase == "Pending" and pod.node in self.rejecting_nodes:
            self.reject(pod)
        elif pod.phase == "Pending":
            pod.phase, pod.started, pod.agent = "Running", self.now, Agent(self.ranks_per_pod)
        elif pod.agent:
            pod.agent.change(ready=True)

    def reject(self, pod):
        pod.phase, pod.reason = "Failed", "UnexpectedAdmissionError"
        pod.message = "Pod was rejected: Allocate failed due to no healthy devices present"

    def terminate(self, pod):
        agent = pod.agent
        agent.change(leaving=True)
        agent.signalled_at = self.now if agent.signalled_at is None else agent.signalled_at
        lingers = agent.report.progress.step is not None or self.job.ai_master
        answer = seconds_to_answer(self.job.save_grace, is_held=bool(self.job.ai_master))
        patience = max(answer, agent.order.linger_seconds) if lingers else 0
        if self.now >= agent.signalled_at + patience:
            agent.stop(agent.signalled_at + self.job.save_grace)

    def agent(self, pod):
        agent = pod.agent
        if agent is None:
            return
        if pod.inbox and agent.obey(pod.inbox.pop(0), self.now):
            self._note_start(pod)
        probed = agent.assignment.probed_pods if agent.assignment else {}
        agent.change(unreachable_nodes=[node for node in probed if node in self.dead_nodes])
        report = agent.speak(self.now)
        if not pod.cut_off and any(each.metadata.uid == pod.uid for each in self.views[0]):
            self.contacts[pod.uid] = LastReport(report, at(self.now))
        if not agent.running and (report.leaving or agent.order.exit_code is not None):
            self.end_pod(pod, 143 if agent.order.exit_code is None else agent.order.exit_code)

    def _note_start(self, pod):
        number, given = pod.agent.report.attempt, pod.agent.assignment
        assert number <= self.state.attempt.number, "an attempt is stored before any agent hears of it"
        group = (given.world_size, given.master_host, given.master_port)
        for rank in pod.agent.running:
            assert (number, rank) not in self.assigned, "a rank of an attempt has one process"
            self.assigned[number, rank] = pod, group
        for (other, _), (_, others_group) in () if self.job.ai_master else self.assigned.items():
            assert (other == number) == (others_group[1:] == group[1:]), "an attempt has a store of its own"
            assert other != number or others_group == group

    # Whole steps, for tests that tell a story.

    def operate(self):
        decided = self.decide()
        self.store(decided)
        assert self.decide().status == self.status, "planning twice on one view must change nothing more"
        self.direct(decided)
        for action in decided.actions:
            self.carry_out(action)

    def settle(self, seconds=0, step=0.5, each_step=lambda: None):
        """Let every part act until nothing is left to do, for this long."""
        until = self.now + seconds
        for _ in range(10):
            self.round()
        while self.now < until:
            self.now += step
            each_step()
            self.round()
        for _ in range(10):
            self.round()
        return self

    def round(self):
        for pod in list(self.pods.values()):
            self.kubelet(pod)
            for _ in range(1 + len(pod.inbox)):
                self.agent(pod)
        self.operate()

    def power_off(self, pod):
        """Cut its node off from the operator and from its peers."""
        self.dead_nodes |= {pod.node} - {""}
        for each in self.pods.values():
            if each.node in self.dead_nodes:
                each.cut_off = True
                each.inbox.clear()

    def end_rank(self, rank, **how):
        self.holder(rank).agent.end(rank, self.now, **how)

    def end_ranks(self, **how):
        for pod in self.pods.values():
            for rank in list(pod.agent.running if pod.agent else ()):
                pod.agent.end(rank, self.now, **how)

    def train(self, step=None):
        for pod in self.pods.values():
            if pod.agent and pod.agent.running:
                pod.agent.progress(
                    stepped_at=self.now - pod.agent.began_at + 0.001, has_stepped=True, step=step
                )

    def edit(self, manifest):
        self.job = replace(_created(manifest), status=self.status)


def supervised(workers=2, *, retry=None, fewest=None, most=None, policy=None, **options):
    annotations = {f"torchrelay/{flag.replace('_', '-')}": value for flag, value in options.items()}
    return job(
        worker=role(["python", "train.py"], workers),
        annotations={"torchrelay/supervise": "true", **annotations},
        runPolicy={"backoffLimit": retry, **(policy or {})},
        elasticPolicy={"minReplicas": fewest, "maxReplicas": most or workers} if fewest else None,
    )


def training(workers=2, *, ranks_per_pod=1, **settings):
    """Its first attempt has taken a step."""
    world = World(supervised(workers, **settings), ranks_per_pod).settle()
    world.train()
    assert (world.status.state, world.state.attempt.number) == ("Running", 1)
    return world.settle()
