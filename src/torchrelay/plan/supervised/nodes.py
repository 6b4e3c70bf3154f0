"""Ban the nodes on which a supervised job had faults, and lift the bans again."""

from datetime import datetime, timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan import node_bans
from torchrelay.plan.builder import pod_key
from torchrelay.plan.supervised import causes
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.protocol import failures

_AVOID_FOR = timedelta(minutes=2)
"""How long a lost node is avoided. By then Kubernetes has tainted it, if it is dead."""
_FIRST_WAIT = timedelta(seconds=30)
_MAX_DOUBLINGS = 5

_MAY_BE_HARDWARE = (
    kinds.DEVICE_FAULT,
    kinds.SIGNAL,
    kinds.EXCEPTION,
    kinds.EXIT,
    kinds.HANG,
    kinds.CONNECTION_LOST,
)


def avoid(group: Group, node: str) -> None:
    """Keep new pods off the node for a while."""
    avoided = group.state.avoided_nodes
    if node and not group.builder.config.local and len(avoided) < node_bans.MAX_NODES:
        group.update(avoided_nodes=avoided | {node: group.now + _AVOID_FOR})


def leave_faulty_nodes(group: Group, cause: Cause) -> None:
    """Replace the pods on nodes with a device fault, and after a fault those on cordoned nodes.

    A health monitor may only cordon a broken node. So may an administrator a good one, which is why a
    cordon alone stops no training.
    """
    if group.builder.config.local:
        return
    faulty = {
        member.pod.spec.node_name
        for member in group.members
        if member.pod and any(each.reason == failures.DEVICE_FAULT for each in member.endings)
    }
    faulty |= {cause.node} if cause.kind == kinds.DEVICE_FAULT and cause.node else set()
    if faulty:
        group.update(faulty_nodes=_newest(group.state.faulty_nodes | dict.fromkeys(faulty, group.now)))
    may_be_hardware = cause.kind in _MAY_BE_HARDWARE and not failures.is_permanent(cause.error)
    for _, pod in group.builder.members:
        node = pod.spec.node_name
        if node in faulty:
            replace_pod(group, pod, f"node {node} has a device fault")
        elif may_be_hardware and node in group.builder.observed.nodes.cordoned:
            replace_pod(group, pod, f"node {node} is cordoned, and may have caused the fault")


def replace_pod(group: Group, pod: Pod, reason: str) -> None:
    group.builder.mark_for_deletion(pod)
    group.builder.record_event(WARNING, "PodReplaced", f"A pod is replaced: {reason}.", pod_key(pod))


def lift_bans(group: Group) -> None:
    """End the bans that have expired, and those without which the job cannot run."""
    builder, state = group.builder, group.state
    unhealthy = builder.observed.nodes.unhealthy
    for until in state.avoided_nodes.values():
        builder.requeue_at(until)
    lifted = {node for node, until in state.avoided_nodes.items() if until <= group.now} - unhealthy.keys()
    group.update(avoided_nodes={k: v for k, v in state.avoided_nodes.items() if k not in lifted})
    if not lifted and group.phase is Phase.ASSEMBLING:
        _allow_needed_nodes(group)


def allow(group: Group, nodes: list[str]) -> None:
    """Lift the bans on nodes without which the job cannot run."""
    builder, state = group.builder, group.state
    had_faults = (node for node in nodes if node in builder.observed.nodes.device_faults)
    group.update(
        avoided_nodes={k: v for k, v in state.avoided_nodes.items() if k not in nodes},
        faulty_nodes={k: v for k, v in state.faulty_nodes.items() if k not in nodes},
        allowed_nodes=_newest(state.allowed_nodes | dict.fromkeys(had_faults, group.now)),
    )
    names = causes.one_line(", ".join(nodes))
    message = f"No other node takes the job's pods, so they may use {names} again."
    builder.record_event(NORMAL, "NodeAllowed", message, str(state.node_faults))


def ban_backoff(group: Group) -> timedelta:
    """Return how long the job waits before it goes back to a banned node."""
    return _FIRST_WAIT * (1 << min(group.state.node_faults, _MAX_DOUBLINGS))


def recreate_unschedulable(group: Group) -> None:
    """Replace each pod that waits for a node under outdated bans, as its affinity cannot be changed."""
    waiting = [pod for _, pod in group.builder.members if is_unschedulable(pod)]
    mark = node_bans.bans_digest(node_bans.current(group.builder)) if waiting else ""
    for pod in waiting:
        if pod.metadata.labels.get(node_bans.BANS_LABEL, "") != mark:
            group.builder.mark_for_deletion(pod)


def _allow_needed_nodes(group: Group) -> None:
    """Lift one ban for each pod that the job lacks, once those have waited long enough for another node.

    The wait doubles with each fault of a node, so that a broken one does not use up the job's retries while
    a good one is busy or booting.
    """
    builder = group.builder
    if not (banned := node_bans.banned_nodes(builder)):
        return
    wait = ban_backoff(group)
    deadlines = [
        pod.metadata.creation_timestamp + wait
        for _, pod in builder.members
        if pod.metadata.creation_timestamp and is_unschedulable(pod)
    ]
    for deadline in deadlines:
        builder.requeue_at(deadline)
    lacking = sum(map(builder.has_passed, deadlines)) - (group.job.size - group.job.smallest_size)
    # A node that has yet to end a deleted pod is not back.
    down = {pod.spec.node_name for pod in group.pods if builder.is_marked(pod)}
    usable = [node for node in banned if node not in down and node not in builder.observed.nodes.unhealthy]
    if usable and lacking > 0:
        allow(group, usable[:lacking])


def is_unschedulable(pod: Pod) -> bool:
    return not pod.spec.node_name and any(reason == "Unschedulable" for reason, _ in pod.problems())


def _newest(nodes: dict[str, datetime]) -> dict[str, datetime]:
    """Return as many of the newest entries as the status holds."""
    return dict(sorted(nodes.items(), key=lambda each: each[::-1])[-node_bans.MAX_NODES :])
