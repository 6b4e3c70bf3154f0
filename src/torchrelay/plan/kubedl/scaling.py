"""KubeDL's scale step, which brings every pod to the job's generation and size."""

from torchrelay.dialects import kubedl
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import handshake

_IN_FLIGHT = "inflight"


def stale(builder: PlanBuilder) -> list[Pod]:
    """Return the pods of an older generation that are not being deleted."""
    return [pod for _, pod in builder.members if is_stale(builder, pod) and not pod.metadata.deleting]


def is_stale(builder: PlanBuilder, pod: Pod) -> bool:
    label = pod.metadata.labels.get(kubedl.GENERATION_LABEL, "")
    return not label.isdecimal() or int(label) < builder.job.metadata.generation


def is_resized(builder: PlanBuilder, pod: Pod) -> bool:
    """Return whether the pod has another world size. Any edit makes a pod stale, but only this stops it."""
    return pod.metadata.annotations.world_size != str(builder.job.size)


def is_in_flight(builder: PlanBuilder) -> bool:
    """Return whether the scale step has begun, so that stale pods may be restarted."""
    return builder.job.annotations.get(
        kubedl.ANNOTATION_SCALE_STATE
    ) == _IN_FLIGHT and not handshake.is_pending(builder)


def is_allowed(builder: PlanBuilder, *, shrinks: bool) -> bool:
    """Return whether the AIMaster allows the scale step, having taken a checkpoint itself.

    For a scale-in, `ready-to-start-worker` is not enough: a checkpoint is requested even so.
    """
    annotations = builder.job.annotations
    return annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true" or (
        annotations.get(kubedl.ANNOTATION_READY_TO_START_WORKER) == "true" and not shrinks
    )


def begin(builder: PlanBuilder) -> None:
    if not handshake.is_pending(builder):
        builder.annotate({kubedl.ANNOTATION_SCALE_STATE: _IN_FLIGHT})


def refresh(builder: PlanBuilder, pods: list[Pod]) -> None:
    """Relabel the pods with the job's generation and size. Nothing of an older generation may run in them."""
    job, generation = builder.job, str(builder.job.metadata.generation)
    size = {kubedl.ANNOTATION_WORLD_SIZE: str(job.size)}
    builder.actions += [label_pod(pod, {kubedl.GENERATION_LABEL: generation}, size) for pod in pods]
    if pods:
        builder.record_event(
            NORMAL, "RefreshPodSucceed", f"Pods stay for generation {generation}, of world size {job.size}."
        )


def conclude(builder: PlanBuilder) -> None:
    """End the scale step once no pod is stale."""
    if not is_in_flight(builder) or stale(builder):
        return
    job, generation = builder.job, str(builder.job.metadata.generation)
    builder.annotate(
        {kubedl.ANNOTATION_READY_TO_START_WORKER: "false", kubedl.ANNOTATION_SCALE_STATE: "done"}
    )
    if job.annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true":
        builder.annotate({kubedl.ANNOTATION_IMMEDIATELY_START_WORKER: "false"})
    for pod in builder.unranked_pods:
        if is_stale(builder, pod) and not builder.is_deleted(pod):
            builder.actions.append(label_pod(pod, {kubedl.GENERATION_LABEL: generation}))
    builder.record_event(NORMAL, "ScaleSucceed", f"Generation {generation} has {job.size} trainers' pods.")
