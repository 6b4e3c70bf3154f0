"""Tell a network partition between the operator and a job's agents from the loss of their nodes."""

from datetime import timedelta

from torchrelay.model.pod import Pod
from torchrelay.model.status import WARNING
from torchrelay.plan.render.supervised import COORDINATOR_LABEL, coordinator_digest
from torchrelay.plan.supervised.disruptions import has_exited
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures

_MAX_SILENCE_ON_LIVE_NODE = timedelta(minutes=5)


def observe(group: Group) -> None:
    """Record whether the job is cut off. While it is, silence counts only if the node is silent too."""
    state = group.state
    # Once a rank has failed, there is no training left to protect.
    endings = (ending for member in group.members for ending in member.endings)
    is_training = group.is_training and not any(map(failures.has_failed, endings))
    if is_training and (silent := _cut_off_pods(group)):
        group.update(cut_off_since=state.cut_off_since or group.now)
        # An agent that reconnects with an unchanged report does not trigger a plan.
        group.builder.requeue_at(group.now + timedelta(seconds=group.options.lost_after / 2))
        group.builder.requeue_at(group.last_heard(silent[0]) + _MAX_SILENCE_ON_LIVE_NODE)
        message = (
            "Most agents have fallen silent together, so training is left alone while their nodes are alive; "
            f"check the network between the pods and {group.builder.config.coordinator}."
        )
        group.builder.record_event(WARNING, "CoordinatorUnreachable", message, str(group.state.cut_off_since))
    elif state.cut_off_since:
        group.update(cut_off_since=None, reconnected_at=group.now if is_training else state.reconnected_at)


def _cut_off_pods(group: Group) -> list[Pod]:
    """Return the silent pods if they are a majority that the loss of one node does not explain."""
    mark = coordinator_digest(group.builder.config)
    pods = [
        pod
        for member in group.members
        if (pod := member.pod) and not (member.had_succeeded or has_exited(pod))
        if pod.metadata.labels.get(COORDINATOR_LABEL) == mark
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
