"""Ban the nodes on which a supervised job had faults, and lift the bans again.

Kueue's topology-aware scheduling chooses nodes by the templates in its Workload, and knows nothing of a
pod's bans. So a job that it has pinned to a banned node is requeued, with the bans in its templates. Kueue
makes a new Workload only if a container changes, so they go into a variable too.
"""

from datetime import datetime, timedelta

import msgspec

from torchrelay.model import kueue
from torchrelay.model import supervision as kinds
from torchrelay.model.job import Role
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, SUSPENDED, WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan import node_bans
from torchrelay.plan.builder import pod_key
from torchrelay.plan.supervised import causes
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Deferrals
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
_REQUEUED_AT = "torchrelay/requeued-at"
"""An annotation on the pod templates. Kueue removes it when it stops the job."""
_STOP_TIMEOUT = timedelta(minutes=1)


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


def _allow(group: Group, nodes: list[str]) -> None:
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


def _ban_backoff(group: Group) -> timedelta:
    """Return how long the job waits before it goes back to a banned node."""
    return _FIRST_WAIT * (1 << min(group.state.node_faults, _MAX_DOUBLINGS))


def recreate_unschedulable(group: Group) -> None:
    """Replace each pod that waits for a node under outdated bans, as its affinity cannot be changed."""
    waiting = [pod for _, pod in group.builder.members if _is_unschedulable(pod)]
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
    wait = _ban_backoff(group)
    deadlines = [
        pod.metadata.creation_timestamp + wait
        for _, pod in builder.members
        if pod.metadata.creation_timestamp and _is_unschedulable(pod)
    ]
    for deadline in deadlines:
        builder.requeue_at(deadline)
    lacking = sum(map(builder.has_passed, deadlines)) - (group.job.size - group.job.smallest_size)
    # A node that has yet to end a deleted pod is not back.
    down = {pod.spec.node_name for pod in group.pods if builder.is_marked(pod)}
    usable = [node for node in banned if node not in down and node not in builder.observed.nodes.unhealthy]
    if usable and lacking > 0:
        _allow(group, usable[:lacking])


def _is_unschedulable(pod: Pod) -> bool:
    return not pod.spec.node_name and any(reason == "Unschedulable" for reason, _ in pod.problems())


def _newest(nodes: dict[str, datetime]) -> dict[str, datetime]:
    """Return as many of the newest entries as the status holds."""
    return dict(sorted(nodes.items(), key=lambda each: each[::-1])[-node_bans.MAX_NODES :])


def requeue_if_pinned_to_ban(group: Group) -> Deferrals:
    """Give up the admission if the job cannot run on it. An elastic job that can train keeps it."""
    builder, job = group.builder, group.job
    if group.phase is not Phase.ASSEMBLING or not kueue.is_pinned(job) or job.traits.has_fixed_pod_sets:
        return Deferrals()
    # Kueue can stop the job and admit it again between two plans, so this waits for no suspension.
    for pod in group.pods:
        if pod.metadata.labels.get(node_bans.TEMPLATE_BANS_LABEL, "") != node_bans.template_bans_digest(job):
            builder.mark_for_deletion(pod)
    if (deadline := _stop_deadline(group)) and group.now < deadline:
        builder.requeue_at(deadline)
        return Deferrals.of_roles(job.roles)
    waiting = sum(_is_unschedulable(pod) for _, pod in builder.members)
    unknown = sorted({*node_bans.banned_nodes(builder)} - {*node_bans.template_bans(job)})
    if unknown and waiting > job.size - job.smallest_size:
        _write_bans(group, requeued_at=group.now.isoformat())
        message = (
            f"The job goes back to its queue, for nodes other than {causes.one_line(', '.join(unknown))}."
        )
        builder.record_event(WARNING, "Requeued", message, str(job.metadata.generation))
    return Deferrals()


def lift_bans_while_queued(group: Group) -> None:
    """End the bans that may be what keeps the job from being admitted, after the usual wait."""
    builder, state = group.builder, group.builder.status.current
    # Until the pods have gone, an edit would release the quota that they still use.
    if group.pods or not (node_bans.template_bans(group.job) and state and state.type == SUSPENDED):
        return
    deadline = (state.last_transition_time or group.now) + _ban_backoff(group)
    builder.requeue_at(deadline)
    if builder.has_passed(deadline):
        unhealthy = builder.observed.nodes.unhealthy
        if usable := [node for node in node_bans.banned_nodes(builder) if node not in unhealthy]:
            _allow(group, usable)
    if sorted(node_bans.banned_nodes(builder)) != node_bans.template_bans(group.job):
        _write_bans(group, requeued_at=None)


def _stop_deadline(group: Group) -> datetime | None:
    """Return until when to wait for Kueue to stop a requeued job. Until then, new pods would be pinned."""
    annotations = group.job.chief.role.template.get("metadata", {}).get("annotations", {})
    try:
        return msgspec.convert(annotations.get(_REQUEUED_AT), datetime) + _STOP_TIMEOUT
    except (msgspec.ValidationError, TypeError):
        return None


def _write_bans(group: Group, requeued_at: str | None) -> None:
    mark = {"metadata": {"annotations": {_REQUEUED_AT: requeued_at}}}
    roles = {
        role.key: {"template": mark | {"spec": replacing_patch(role.pod_spec, _with_bans(group, role))}}
        for role in group.job.roles.values()
    }
    group.builder.patch_spec({"pytorchReplicaSpecs": roles})


def _with_bans(group: Group, role: Role) -> Manifest:
    """Return the role's pod spec with the current bans in place of the earlier ones."""
    banned, main = sorted(node_bans.banned_nodes(group.builder)), role.main_container
    env = [each for each in main.get("env", ()) if each["name"] != node_bans.BANS_VARIABLE]
    env += [{"name": node_bans.BANS_VARIABLE, "value": ",".join(banned)}] if banned else []
    containers = [
        merge_patch(each, {"env": env or None}) if each is main else each
        for each in role.pod_spec["containers"]
    ]
    spec = node_bans.without_bans(role.pod_spec, node_bans.template_bans(group.job))
    pod: Manifest = {"metadata": {"labels": {}}, "spec": spec | {"containers": containers}}
    node_bans.add_bans(pod, node_bans.current(group.builder), is_required=True)
    return dict(pod["spec"])
