"""All of a job's pods are placed, or none. Where that cannot hold, the job says so."""

from torchrelay.model.job import Role
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.plan import companions
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.gang import KIND, VOLCANO, Gang, gangs, render_pod_group

_NOT_IN_EFFECT = "GangNotInEffect"


def admit(draft: PlanBuilder) -> None:
    """Pods wait until their group exists, and under Volcano until its queue has let it in."""
    job, scheduler = draft.job, draft.site.gang_scheduler
    if draft.site.local or draft.status.finished or job.suspended:
        return
    if not scheduler:
        if job.policy.scheduling_policy:
            message = (
                "The schedulingPolicy has no effect, and pods are placed one by one; "
                "start the operator with --gang-scheduler-name."
            )
            draft.tell(WARNING, _NOT_IN_EFFECT, message)
        return
    _warn_of_other_schedulers(draft, scheduler)
    found, wanted = companions.existing(draft, KIND), []
    for gang in gangs(job):
        group = found.get(gang.name)
        is_queued = group and scheduler == VOLCANO and group.status.get("phase", "") in ("", "Pending")
        queue, placed = group.spec.get("queue") if group else None, _placed(draft, gang) if is_queued else []
        wanted.append(render_pod_group(job, draft.site, gang, queue, placed))
        if group is None or group.metadata.deleting or is_queued:
            draft.held_roles.update(role.name for role in gang.roles)
        if group and is_queued:
            message = (
                f"Pods wait until Volcano admits PodGroup {gang.name} to queue {group.spec.get('queue')}."
            )
            draft.tell(NORMAL, "WaitingForGang", message, group.metadata.uid)
    companions.converge(draft, KIND, wanted)


def disband(draft: PlanBuilder) -> None:
    """Its place in the scheduler's queue is for the next job."""
    if (draft.status.finished or draft.job.suspended) and companions.existing(draft, KIND):
        companions.converge(draft, KIND, [])
        if draft.status.finished:
            draft.tell(NORMAL, "JobTerminated", "The job has finished, and its PodGroup is deleted.")


def _placed(draft: PlanBuilder, gang: Gang) -> list[Role]:
    """Return the role of each pod that holds a node.

    A group that loses a pod can fall back to Pending. Volcano then counts its `minResources` on top of what
    these pods hold, so a job that needs over half of its queue would never be admitted again.
    """
    names = {role.name for role in gang.roles}
    return [
        replica.role
        for replica, pod in draft.members
        if replica.role.name in names and pod.spec.node_name and not (pod.ended or pod.metadata.deleting)
    ]


def _warn_of_other_schedulers(draft: PlanBuilder, scheduler: str) -> None:
    for role in draft.job.roles.values():
        if (own := role.pod_spec.get("schedulerName")) and own != scheduler:
            message = (
                f"The {role.name}'s pods name scheduler {own}, so {scheduler} cannot place them as a gang; "
                "remove schedulerName from their template."
            )
            draft.tell(WARNING, "SetPodTemplateSchedulerName", message)
