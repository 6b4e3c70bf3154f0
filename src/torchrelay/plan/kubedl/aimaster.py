"""The AIMaster, a user's coordinator pod: it starts first, can end the job, and can have pods replaced."""

from torchrelay.dialects import kubedl
from torchrelay.model import pod as phases
from torchrelay.model.job import NO_RANK, Replica, replica_name
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, SUCCEEDED, WARNING
from torchrelay.plan import completion, pod_status, replicas
from torchrelay.plan.actions import CreatePod
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import scaling
from torchrelay.plan.kubedl.handshake import read_annotation
from torchrelay.plan.types import Deferrals

_IndexesByRole = dict[str, list[int]]


def sync(builder: PlanBuilder) -> Deferrals:
    """Keep the AIMaster's pod, end the job if that has ended, and hold the trainers until it is ready."""
    job, role = builder.job, builder.job.ai_master
    if role is None:
        for pod in builder.unranked_pods:
            builder.delete(pod)
        return Deferrals()
    if not builder.unranked_pods:
        name = replica_name(job.name, role.name, 0)
        builder.actions.append(CreatePod(Replica(name, role, 0, NO_RANK), name))
    for pod in builder.unranked_pods:
        pod_status.report_pod(builder, pod)
        if pod.metadata.deleting:
            continue
        if pod.phase == phases.SUCCEEDED:
            builder.transition(SUCCEEDED, f"PyTorchJob {job.name} has succeeded.")
        elif pod.phase == phases.FAILED:
            completion.fail(builder, completion.pod_failure(pod), WARNING)
    if job.annotations.get(kubedl.ANNOTATION_AI_MASTER) != "ready":
        message = "The trainers wait until the job has the annotation 'aimaster: ready'."
        builder.record_event(NORMAL, "WaitingForAIMaster", message)
    elif any(map(replicas.is_active, builder.unranked_pods)):
        return Deferrals()
    return Deferrals.of_roles(job.roles)


def restart_requested_pods(builder: PlanBuilder) -> list[Pod] | None:
    """Replace the pods that the AIMaster asks for, and return them. Return None if there is no request.

    The caller must hold new pods until the request is cleared, or it would hit their replacements too.
    """
    job = builder.job
    if job.ai_master is None:
        return None
    if _wants_all_restarted(builder):
        chosen, reason = builder.members, "RestartAllPods"
        builder.annotate({kubedl.ANNOTATION_IMMEDIATELY_START_WORKER: "false"})
    elif (listed := read_annotation(builder, kubedl.ANNOTATION_RESTART_PODS, _IndexesByRole)) is not None:
        indexes = {role.lower(): numbers for role, numbers in listed.items()}
        chosen = [
            each for each in builder.members if each[0].number in indexes.get(each[0].role.name.lower(), ())
        ]
        reason = "SucceedRestartPods"
        builder.annotate({kubedl.ANNOTATION_RESTART_PODS: None})
    else:
        return None
    record_failover(builder)
    for replica, pod in chosen:
        replicas.rerun(builder, replica, pod)
    if chosen:
        message = f"The AIMaster has these pods replaced: {', '.join(pod.name for _, pod in chosen)}."
        builder.record_event(NORMAL, reason, message, chosen[0][1].metadata.uid)
    return [pod for _, pod in chosen]


def record_failover(builder: PlanBuilder) -> None:
    builder.annotate({kubedl.ANNOTATION_LAST_FAILOVER: builder.now.strftime("%Y-%m-%dT%H:%M:%SZ")})


def _wants_all_restarted(builder: PlanBuilder) -> bool:
    """Return whether the AIMaster asks to restart all pods. With stale pods, the annotation means scaling."""
    job = builder.job
    return bool(
        job.kubedl
        and job.kubedl.monitored
        and job.annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true"
        and not (job.kubedl.elastic and (scaling.is_in_flight(builder) or scaling.stale_pods(builder)))
    )
