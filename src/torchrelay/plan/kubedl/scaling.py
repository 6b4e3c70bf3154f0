"""The scale step: once it is let, it brings every pod to the job's generation and size."""

from torchrelay.dialects.kubedl import names
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import handshake

_IN_FLIGHT = "inflight"


def stale(draft: PlanBuilder) -> list[Pod]:
    return [pod for _, pod in draft.members if is_stale(draft, pod) and not pod.metadata.deleting]


def is_stale(draft: PlanBuilder, pod: Pod) -> bool:
    label = pod.metadata.labels.get(names.GENERATION_LABEL, "")
    return not label.isdecimal() or int(label) < draft.job.metadata.generation


def is_resized(draft: PlanBuilder, pod: Pod) -> bool:
    """Any edit makes a pod stale, but only a new size is a reason to stop it."""
    return pod.metadata.annotations.world_size != str(draft.job.size)


def is_in_flight(draft: PlanBuilder) -> bool:
    """Stale pods may be restarted."""
    return draft.job.annotations.get(names.ANNOTATION_SCALE_STATE) == _IN_FLIGHT and not handshake.is_pending(
        draft
    )


def is_invited(draft: PlanBuilder, *, shrinks: bool) -> bool:
    """By the AIMaster, which has then seen to a checkpoint itself. A scale-in asks for one even so."""
    annotations = draft.job.annotations
    return annotations.get(names.ANNOTATION_IMMEDIATELY_START_WORKER) == "true" or (
        annotations.get(names.ANNOTATION_READY_TO_START_WORKER) == "true" and not shrinks
    )


def begin(draft: PlanBuilder) -> None:
    if not handshake.is_pending(draft):
        draft.annotate({names.ANNOTATION_SCALE_STATE: _IN_FLIGHT})


def refresh(draft: PlanBuilder, pods: list[Pod]) -> None:
    """For pods in which nothing of an older generation runs."""
    job, generation = draft.job, str(draft.job.metadata.generation)
    size = {names.ANNOTATION_WORLD_SIZE: str(job.size)}
    draft.actions += [label_pod(pod, {names.GENERATION_LABEL: generation}, size) for pod in pods]
    if pods:
        draft.tell(
            NORMAL, "RefreshPodSucceed", f"Pods stay for generation {generation}, of world size {job.size}."
        )


def conclude(draft: PlanBuilder) -> None:
    if not is_in_flight(draft) or stale(draft):
        return
    job, generation = draft.job, str(draft.job.metadata.generation)
    draft.annotate({names.ANNOTATION_READY_TO_START_WORKER: "false", names.ANNOTATION_SCALE_STATE: "done"})
    if job.annotations.get(names.ANNOTATION_IMMEDIATELY_START_WORKER) == "true":
        draft.annotate({names.ANNOTATION_IMMEDIATELY_START_WORKER: "false"})
    for pod in draft.ai_masters:
        if is_stale(draft, pod) and not draft.is_deleted(pod):
            draft.actions.append(label_pod(pod, {names.GENERATION_LABEL: generation}))
    draft.tell(NORMAL, "ScaleSucceed", f"Generation {generation} has {job.size} trainers' pods.")
