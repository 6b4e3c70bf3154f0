"""The scale step: once it is let, it brings every pod to the job's generation and size."""

from torchrelay.dialects.kubedl import names
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import handshake

_IN_FLIGHT = "inflight"


def stale(builder: PlanBuilder) -> list[Pod]:
    return [pod for _, pod in builder.members if is_stale(builder, pod) and not pod.metadata.deleting]


def is_stale(builder: PlanBuilder, pod: Pod) -> bool:
    label = pod.metadata.labels.get(names.GENERATION_LABEL, "")
    return not label.isdecimal() or int(label) < builder.job.metadata.generation


def is_resized(builder: PlanBuilder, pod: Pod) -> bool:
    """Any edit makes a pod stale, but only a new size is a reason to stop it."""
    return pod.metadata.annotations.world_size != str(builder.job.size)


def is_in_flight(builder: PlanBuilder) -> bool:
    """Stale pods may be restarted."""
    return builder.job.annotations.get(
        names.ANNOTATION_SCALE_STATE
    ) == _IN_FLIGHT and not handshake.is_pending(builder)


def is_invited(builder: PlanBuilder, *, shrinks: bool) -> bool:
    """By the AIMaster, which has then seen to a checkpoint itself. A scale-in asks for one even so."""
    annotations = builder.job.annotations
    return annotations.get(names.ANNOTATION_IMMEDIATELY_START_WORKER) == "true" or (
        annotations.get(names.ANNOTATION_READY_TO_START_WORKER) == "true" and not shrinks
    )


def begin(builder: PlanBuilder) -> None:
    if not handshake.is_pending(builder):
        builder.annotate({names.ANNOTATION_SCALE_STATE: _IN_FLIGHT})


def refresh(builder: PlanBuilder, pods: list[Pod]) -> None:
    """For pods in which nothing of an older generation runs."""
    job, generation = builder.job, str(builder.job.metadata.generation)
    size = {names.ANNOTATION_WORLD_SIZE: str(job.size)}
    builder.actions += [label_pod(pod, {names.GENERATION_LABEL: generation}, size) for pod in pods]
    if pods:
        builder.record_event(
            NORMAL, "RefreshPodSucceed", f"Pods stay for generation {generation}, of world size {job.size}."
        )


def conclude(builder: PlanBuilder) -> None:
    if not is_in_flight(builder) or stale(builder):
        return
    job, generation = builder.job, str(builder.job.metadata.generation)
    builder.annotate({names.ANNOTATION_READY_TO_START_WORKER: "false", names.ANNOTATION_SCALE_STATE: "done"})
    if job.annotations.get(names.ANNOTATION_IMMEDIATELY_START_WORKER) == "true":
        builder.annotate({names.ANNOTATION_IMMEDIATELY_START_WORKER: "false"})
    for pod in builder.unranked_pods:
        if is_stale(builder, pod) and not builder.is_deleted(pod):
            builder.actions.append(label_pod(pod, {names.GENERATION_LABEL: generation}))
    builder.record_event(NORMAL, "ScaleSucceed", f"Generation {generation} has {job.size} trainers' pods.")
