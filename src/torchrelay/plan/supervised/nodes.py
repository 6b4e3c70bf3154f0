"""Which nodes a job leaves and keeps off, and when it may go back to them."""

from datetime import timedelta

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan.draft import pod_key
from torchrelay.plan.supervised import causes
from torchrelay.plan.supervised.group import Group
from torchrelay.wire import failures

_AVOID_FOR = timedelta(minutes=2)
"""By then Kubernetes has marked a dead node itself."""
_MAX_AVOIDED = 64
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
    if node and not group.draft.site.local and len(avoided) < _MAX_AVOIDED:
        group.update(avoided_nodes=avoided | {node: group.now + _AVOID_FOR})


def leave_after(group: Group, cause: Cause) -> None:
    """Replace the pods on nodes with a device fault, and after a fault those on cordoned nodes.

    A health monitor may only cordon a broken node. So may an administrator a good one, which is why a
    cordon alone stops no training.
    """
    if group.draft.site.local:
        return
    faulty = {
        member.pod.spec.node_name
        for member in group.members
        if member.pod and any(each.reason == failures.DEVICE_FAULT for each in member.endings)
    }
    faulty |= {cause.node} if cause.kind == kinds.DEVICE_FAULT and cause.node else set()
    if faulty:
        known = group.state.faulty_nodes | dict.fromkeys(faulty, group.now)
        newest = sorted(known, key=lambda node: (known[node], node))[-_MAX_AVOIDED:]
        group.update(faulty_nodes={node: known[node] for node in newest})
        _remake_unplaced(group)
    may_be_hardware = cause.kind in _MAY_BE_HARDWARE and not failures.is_permanent(cause.error)
    for _, pod in group.draft.members:
        node = pod.spec.node_name
        if node in faulty:
            replace_pod(group, pod, f"node {node} has a device fault")
        elif may_be_hardware and node in group.draft.observed.cordoned_nodes:
            replace_pod(group, pod, f"node {node} is cordoned, and may have caused the fault")


def replace_pod(group: Group, pod: Pod, reason: str) -> None:
    group.draft.dismiss(pod)
    group.draft.tell(WARNING, "PodReplaced", f"A pod is replaced: {reason}.", pod_key(pod))


def lift_bans(group: Group) -> None:
    """End the bans that have expired, and those without which the job cannot run."""
    draft, state = group.draft, group.state
    unhealthy = draft.observed.unhealthy_nodes
    lifted = {node for node, until in state.avoided_nodes.items() if draft.due(until)} - unhealthy.keys()
    group.update(avoided_nodes={k: v for k, v in state.avoided_nodes.items() if k not in lifted})
    needed = [] if lifted else _needed_nodes(group)
    if needed:
        group.update(
            avoided_nodes={k: v for k, v in state.avoided_nodes.items() if k not in needed},
            faulty_nodes={k: v for k, v in state.faulty_nodes.items() if k not in needed},
        )
        names = causes.one_line(", ".join(needed))
        message = f"No other node takes the job's pods, so they may use {names} again."
        draft.tell(NORMAL, "NodeAllowed", message, str(state.node_faults))
    if lifted or needed:
        _remake_unplaced(group)


def _needed_nodes(group: Group) -> list[str]:
    """Return a banned node for each pod that the job lacks, once those have waited long enough for another.

    The wait doubles with each fault of a node, so that a broken one does not use up the job's retries while
    a good one is busy or booting.
    """
    draft, state = group.draft, group.state
    if group.live_attempt or not (state.avoided_nodes or state.faulty_nodes):
        return []
    wait = _FIRST_WAIT * 2 ** min(state.node_faults, _MAX_DOUBLINGS)
    waiting = sum(
        draft.due(pod.metadata.creation_timestamp + wait)
        for _, pod in draft.members
        if pod.metadata.creation_timestamp and any(reason == "Unschedulable" for reason, _ in pod.troubles())
    )
    lacking = waiting - (group.job.size - group.job.smallest_size)
    # A node that has yet to end a deleted pod is not back.
    down = {pod.spec.node_name for pod in group.pods if draft.is_dismissed(pod)}
    banned = [*sorted(state.avoided_nodes), *sorted(state.faulty_nodes, key=state.faulty_nodes.__getitem__)]
    usable = [node for node in banned if node not in down and node not in draft.observed.unhealthy_nodes]
    return list(dict.fromkeys(usable))[: max(lacking, 0)]


def _remake_unplaced(group: Group) -> None:
    """A pod's affinity cannot be changed, so one that has no node yet is made anew."""
    for _, pod in group.draft.members:
        if not pod.spec.node_name:
            group.draft.dismiss(pod)
