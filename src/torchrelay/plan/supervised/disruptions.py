"""Detect why a pod can no longer take part: it was evicted or deleted, failed, or lost its node.

A network partition between the operator and the agents looks like the loss of their nodes, and is told apart.
"""

import re
from datetime import datetime, timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.status import WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan.render.supervised import COORDINATOR_LABEL
from torchrelay.plan.supervised.causes import of_pod, one_line
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures
from torchrelay.protocol.launch import SETUP_FAILED
from torchrelay.protocol.log_markers import parse_marker

_CONNECT_TIMEOUT_SECONDS = 60
"""How long a new agent has to connect. It is generous, as its start time is by its node's clock."""

_OVER_OWN_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage limit")

_REJECTIONS = re.compile(r"UnexpectedAdmissionError|TopologyAffinityError|NodeAffinity|OutOf\S+")

_DISRUPTIONS = {
    "PreemptionByScheduler": (kinds.PREEMPTED, "was preempted"),
    "PreemptionByKubeScheduler": (kinds.PREEMPTED, "was preempted"),
    "Preempting": (kinds.PREEMPTED, "was preempted"),
    "DeletionByTaintManager": (kinds.EVICTED, "was evicted by a taint"),
    "DeletionByPodGC": (kinds.NODE_LOST, "was lost with its node"),
    "NodeLost": (kinds.NODE_LOST, "was lost with its node"),
}
_MAX_SILENCE_ON_LIVE_NODE = timedelta(minutes=5)


def has_exited(pod: Pod) -> bool:
    """Return whether the pod has ended, or its main container has exited beside a sidecar.

    A lone container's exit is not enough: an eviction shows only with the pod's phase, which may come later.
    """
    return pod.ended or (len(pod.status.container_statuses) > 1 and pod.exit_of(pod.main_name) is not None)


def find_disruption(group: Group, pod: Pod, *, is_member: bool) -> Cause | None:
    """Return why the pod cannot take part, or None if it can."""
    if pod.metadata.deleting or has_exited(pod):
        return _disruption(group, pod) or _failure(pod)
    if problem := group.builder.observed.nodes.unhealthy.get(pod.spec.node_name):
        return of_pod(kinds.NODE_UNHEALTHY, pod, f"must leave its node, which has {one_line(problem)}")
    if group.contact(pod) is None:
        if not _knows_coordinator(group, pod):
            what = "was made for an operator with another address or certificate"
            return of_pod(kinds.UNREACHABLE, pod, what) if group.is_silent(pod) else None
        if not is_member:
            # If no agent gets through, the network is at fault, and a new pod would not help.
            is_late = group.builder.has_passed(_connect_deadline(group, pod))
            what = "runs, but has never reached the coordinator"
            return of_pod(kinds.NODE_LOST, pod, what) if is_late and _is_any_agent_connected(group) else None
    if group.is_silent(pod):
        how = f" for at least {group.options.lost_after:g} s"
        how = ", and its peers cannot reach it" if group.is_unreachable(pod) else how
        return of_pod(kinds.NODE_LOST, pod, f"has been silent{how}")
    return None


def _disruption(group: Group, pod: Pod) -> Cause | None:
    """Return the cause if Kubernetes ended the pod: by eviction, preemption, rejection or deletion."""
    target = pod.condition("DisruptionTarget", "True")
    is_own_fault = pod.status.reason == "DeadlineExceeded" or _OVER_OWN_LIMIT.search(pod.status.message)
    reason = (target and target.reason) or ("" if is_own_fault else pod.status.reason)
    if reason and not group.builder.config.local:
        kind, what = _DISRUPTIONS.get(reason) or _ended_by_kubelet(pod)
        return of_pod(kind, pod, what + _detail(pod.status.message))
    return of_pod(kinds.DELETED, pod, "was deleted") if pod.metadata.deleting else None


def _ended_by_kubelet(pod: Pod) -> tuple[str, str]:
    if pod.status.message.startswith("Pod was rejected") or _REJECTIONS.fullmatch(pod.status.reason):
        return kinds.REJECTED, f"was rejected by its kubelet, with {pod.status.reason}"
    if pod.status.reason == "Evicted":
        return kinds.NODE_PRESSURE, "was evicted for node pressure"
    return kinds.EVICTED, "was evicted"


def _failure(pod: Pod) -> Cause:
    containers = () if pod.status.reason else pod.containers
    for container in sorted(containers, key=lambda each: each.name != pod.main_name):
        ending = container.state.terminated
        if ending is None or not (ending.exit_code or container.name == pod.main_name):
            continue
        if ending.reason == "OOMKilled":
            return of_pod(
                kinds.OUT_OF_MEMORY, pod, "was killed for lack of memory", exit_code=ending.exit_code
            )
        if container.name == pod.main_name and ending.exit_code == SETUP_FAILED:
            what = f"could not be set up, and did not begin to train{_detail(ending.message)}"
            return of_pod(kinds.SETUP_FAILED, pod, what, exit_code=ending.exit_code)
        who = "its agent" if container.name == pod.main_name else f"container {container.name}"
        what = f"failed: {who} exited with code {ending.exit_code}{_detail(ending.message)}"
        return of_pod(kinds.POD_FAILED, pod, what, container=container.name, exit_code=ending.exit_code)
    return of_pod(kinds.POD_FAILED, pod, f"failed{_detail(pod.status.message)}")


def await_first_contact(group: Group, pod: Pod) -> None:
    """Plan again at a new agent's deadline to connect. Past it, warn if no agent at all has connected."""
    deadline = _connect_deadline(group, pod)
    group.builder.requeue_at(deadline)
    if group.builder.has_passed(deadline) and not _is_any_agent_connected(group):
        message = (
            f"No agent has reached the coordinator at {group.builder.config.coordinator}; "
            "check the operator's --advertise, and the network policies."
        )
        group.builder.record_event(WARNING, "CoordinatorUnreachable", message)


def _connect_deadline(group: Group, pod: Pod) -> datetime | None:
    """Return by when the pod's agent must connect, if it runs, can reach this coordinator and has not."""
    if group.contact(pod) or pod.metadata.deleting or not _knows_coordinator(group, pod):
        return None
    main = pod.container(pod.main_name)
    if not (main and main.state.running):
        return None
    timeout = max(_CONNECT_TIMEOUT_SECONDS, group.options.lost_after)
    return group.deadline(timeout, main.state.running.started_at)


def _knows_coordinator(group: Group, pod: Pod) -> bool:
    return pod.metadata.labels.get(COORDINATOR_LABEL) == group.builder.config.coordinator.digest


def _is_any_agent_connected(group: Group) -> bool:
    return any(each.connected for each in group.builder.observed.agents.values())


def _detail(text: str) -> str:
    """Return a termination message in parentheses, without the log markers that it may contain."""
    text = b"".join(
        parse_marker(line)[0] for line in text.encode(errors="replace").splitlines(keepends=True)
    ).decode()
    return f" ({one_line(text)})" if text.strip() else ""


def detect_partition(group: Group) -> None:
    """Record whether the job is cut off. While it is, silence counts only if the node is silent too."""
    state = group.state
    # Once a rank has failed, there is no training left to protect.
    is_training = group.is_training and not any(map(failures.has_failed, group.exits))
    if is_training and (silent := _cut_off_pods(group)):
        group.update(cut_off_since=state.cut_off_since or group.now)
        # An agent that reconnects with an unchanged report does not trigger a plan.
        group.builder.requeue_at(group.now + timedelta(seconds=group.options.lost_after / 2))
        group.builder.requeue_at(group.last_heard(silent[0]) + _MAX_SILENCE_ON_LIVE_NODE)
        message = (
            "Most agents have fallen silent together, so training is left alone unless their nodes are down; "
            f"check the network between the pods and {group.builder.config.coordinator}."
        )
        group.builder.record_event(WARNING, "CoordinatorUnreachable", message, str(group.state.cut_off_since))
    elif state.cut_off_since:
        group.update(cut_off_since=None, reconnected_at=group.now if is_training else state.reconnected_at)


def _cut_off_pods(group: Group) -> list[Pod]:
    """Return the silent pods if they are a majority that the loss of one node does not explain."""
    pods = [
        pod
        for member in group.members
        if (pod := member.pod) and not (member.had_succeeded or has_exited(pod))
        if _knows_coordinator(group, pod)
    ]
    # Their last heartbeats were not at one moment, and all must be counted when the first is overdue.
    since = group.now - timedelta(seconds=group.options.lost_after / 2)
    silent = [pod for pod in pods if group.last_heard(pod) <= since]
    is_overdue = group.state.cut_off_since or any(map(group.is_silent, silent))
    if not is_overdue or 2 * len(silent) <= len(pods):
        return []
    is_widespread = group.builder.observed.is_cut_off or len({pod.spec.node_name for pod in silent}) > 1
    return silent if is_widespread or _is_node_alive(group, silent[0]) else []


def _is_node_alive(group: Group, pod: Pod) -> bool:
    """Return whether the pod's kubelet has renewed its Lease since the agent fell silent, not long ago.

    The agent itself may be stuck, so one node does not get the benefit of the doubt for ever.
    """
    heartbeat, since = group.builder.observed.nodes.heartbeats.get(pod.spec.node_name), group.last_heard(pod)
    missed_at = since + timedelta(seconds=2 * group.heartbeat_seconds)
    return heartbeat is not None and heartbeat > missed_at and group.now < since + _MAX_SILENCE_ON_LIVE_NODE
