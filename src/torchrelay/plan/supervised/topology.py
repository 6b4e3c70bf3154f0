"""Requeue a job that Kueue's topology-aware scheduling has pinned to a banned node.

Kueue chooses nodes by the templates in its Workload, and knows nothing of a pod's bans. So the bans go into
the job's templates. It makes a new Workload only if a container changes, so they go into a variable too.
"""

from datetime import datetime, timedelta

import msgspec

from torchrelay.model import kueue
from torchrelay.model.job import Role
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.status import SUSPENDED, WARNING
from torchrelay.plan import node_bans
from torchrelay.plan.supervised import causes, nodes
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Holds

_REQUEUED_AT = "torchrelay/requeued-at"
"""An annotation on the pod templates. Kueue removes it when it stops the job."""
_STOP_TIMEOUT = timedelta(minutes=1)


def requeue_if_pinned_to_ban(group: Group) -> Holds:
    """Give up the admission if the job cannot run on it. An elastic job that can train keeps it."""
    builder, job = group.builder, group.job
    if group.phase is not Phase.ASSEMBLING or not kueue.is_pinned(job):
        return Holds()
    # Kueue can stop the job and admit it again between two plans, so this waits for no suspension.
    for pod in group.pods:
        if pod.metadata.labels.get(node_bans.TEMPLATE_BANS_LABEL, "") != node_bans.template_bans_digest(job):
            builder.mark_for_deletion(pod)
    if (deadline := _stop_deadline(group)) and group.now < deadline:
        builder.requeue_at(deadline)
        return Holds.of_roles(job.roles)
    waiting = sum(nodes.is_unschedulable(pod) for _, pod in builder.members)
    unknown = sorted({*node_bans.banned_nodes(builder)} - {*node_bans.template_bans(job)})
    if unknown and waiting > job.size - job.smallest_size:
        _write_bans(group, requeued_at=group.now.isoformat())
        message = (
            f"The job goes back to its queue, for nodes other than {causes.one_line(', '.join(unknown))}."
        )
        builder.record_event(WARNING, "Requeued", message, str(job.metadata.generation))
    return Holds()


def lift_bans_while_queued(group: Group) -> None:
    """End the bans that may be what keeps the job from being admitted, after the usual wait."""
    builder, state = group.builder, group.builder.status.current
    # Until the pods have gone, an edit would release the quota that they still use.
    if group.pods or not (node_bans.template_bans(group.job) and state and state.type == SUSPENDED):
        return
    deadline = (state.last_transition_time or group.now) + nodes.ban_backoff(group)
    builder.requeue_at(deadline)
    if builder.has_passed(deadline):
        unhealthy = builder.observed.nodes.unhealthy
        if usable := [node for node in node_bans.banned_nodes(builder) if node not in unhealthy]:
            nodes.allow(group, usable)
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
