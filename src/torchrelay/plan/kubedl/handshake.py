"""The checkpoint handshake: a request, its completion or its deadline, and then a new generation.

    request ──> InProgress ──> Succeeded or Failed ──> published, with the generation raised

Status holds the round. The annotations follow from it, so a lost write or a new operator changes nothing.
"""

from datetime import timedelta

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import kubedl
from torchrelay.dialects.kubedl.dialect import Shape, generation_patch, read_json
from torchrelay.model.errors import InvalidJob
from torchrelay.model.kubedl import FAILED, IN_PROGRESS, SUCCEEDED, CheckpointRequest
from torchrelay.model.meta import Record
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.plan.actions import RemoveFinalizer
from torchrelay.plan.builder import PlanBuilder

_REQUESTED = kubedl.ANNOTATION_CHECKPOINT_REQUESTED_VERSION
_COMPLETED = kubedl.ANNOTATION_CHECKPOINT_COMPLETED_VERSION
_MAX_CONTEXT = 300


class _Version(Record, frozen=True):
    """The content of both checkpoint annotations. An AIMaster needs to give only the version."""

    version: int
    status: str = ""
    context: str = ""


def is_open(builder: PlanBuilder) -> bool:
    """Return whether a checkpoint has been requested, and has neither completed nor failed."""
    checkpoint = builder.status.checkpoint
    return checkpoint is not None and checkpoint.outcome == IN_PROGRESS


def is_pending(builder: PlanBuilder) -> bool:
    """Return whether a round is yet to be published. Until it is, no other begins and no pod is restarted."""
    checkpoint = builder.status.checkpoint
    return checkpoint is not None and not checkpoint.published


def request(builder: PlanBuilder, why: str, attempt: int = 0) -> None:
    """Request a checkpoint, unless a round is pending. That round then covers this request too."""
    if is_pending(builder):
        return
    version = builder.job.metadata.generation
    checkpoint = CheckpointRequest(version=version, requested_at=builder.now, context=why, attempt=attempt)
    builder.update_status(checkpoint=checkpoint)
    builder.record_event(NORMAL, kubedl.CHECKPOINT_START_REASON, f"Checkpoint {version} is requested: {why}.")


def close(builder: PlanBuilder, outcome: str, detail: str) -> None:
    """Record the outcome of the open round, if there is one."""
    checkpoint = builder.status.checkpoint
    if checkpoint is None or not is_open(builder):
        return
    builder.update_status(checkpoint=replace(checkpoint, outcome=outcome))
    subject, detail = f"Checkpoint {checkpoint.version}", f": {detail}" if detail else ""
    if outcome == SUCCEEDED:
        builder.record_event(NORMAL, kubedl.CHECKPOINT_FINISHED_REASON, f"{subject} is complete{detail}.")
    else:
        builder.record_event(WARNING, kubedl.CHECKPOINT_FAILED_REASON, f"{subject} has failed{detail}.")


def observe(builder: PlanBuilder) -> None:
    """Mark a closed round as published once the job's annotation and generation show it."""
    checkpoint = builder.status.checkpoint
    if checkpoint and is_pending(builder) and not is_open(builder) and _is_annotated(builder, checkpoint):
        builder.update_status(checkpoint=replace(checkpoint, published=True))


def conclude(builder: PlanBuilder) -> None:
    """Close the open round if it is answered or has timed out, and update the annotations."""
    if (checkpoint := builder.status.checkpoint) and is_open(builder):
        _close_if_due(builder, checkpoint)
    checkpoint = builder.status.checkpoint
    if checkpoint is None or checkpoint.published or _is_annotated(builder, checkpoint):
        return
    job = builder.job
    builder.annotate({_REQUESTED: _annotation_value(checkpoint)})
    if is_open(builder):
        # One that is left from a copied manifest would complete this round at once.
        if (early := read_annotation(builder, _COMPLETED, _Version)) and early.version >= checkpoint.version:
            builder.annotate({_COMPLETED: None})
        return
    _raise_generation(builder)
    builder.annotate(
        {kubedl.ANNOTATION_READY_TO_START_WORKER: "true", kubedl.ANNOTATION_SCALE_STATE: "inflight"}
    )
    if job.ai_master is None:
        builder.annotate({_COMPLETED: _annotation_value(checkpoint)})


def remove_finalizers(builder: PlanBuilder) -> None:
    """Release the pods that are being deleted, and all of a finished job's, unless a round is open.

    A finished job can then be deleted without an operator.
    """
    if not is_open(builder):
        builder.actions[:0] = [
            RemoveFinalizer(pod, kubedl.FINALIZER)
            for pod in builder.observed.pods
            if kubedl.FINALIZER in pod.metadata.finalizers
            and (builder.status.finished or builder.is_deleted(pod))
        ]


def _raise_generation(builder: PlanBuilder) -> None:
    """Patch an annotation in the spec, so that the API server raises the job's generation.

    The value must change, and a manifest exported from another job may already hold the next number.
    """
    role, following = builder.job.chief.role, builder.job.metadata.generation + 1
    mark = role.template.get("metadata", {}).get("annotations", {}).get(kubedl.ANNOTATION_NEXT_GENERATION)
    builder.patch_spec(generation_patch(role.key, following + (mark == str(following))))


def _close_if_due(builder: PlanBuilder, checkpoint: CheckpointRequest) -> None:
    job = builder.job
    deadline = checkpoint.requested_at + timedelta(seconds=job.save_grace)
    is_asked = job.ai_master and _is_annotated(builder, checkpoint)
    answer = read_annotation(builder, _COMPLETED, _Version) if is_asked else None
    if answer and answer.version == checkpoint.version:
        context = " ".join(answer.context[:_MAX_CONTEXT].split()).rstrip(".")
        close(builder, FAILED if answer.status == FAILED else SUCCEEDED, context)
    elif builder.status.finished or job.suspended:
        close(builder, FAILED, f"the job {'has finished' if builder.status.finished else 'is suspended'}")
    elif builder.has_passed(deadline):
        who = "the AIMaster" if job.ai_master else "the training"
        close(builder, FAILED, f"{who} did not complete it within {job.save_grace} s; see --save-grace")
    else:
        builder.requeue_at(deadline)


def read_annotation(builder: PlanBuilder, key: str, shape: type[Shape]) -> Shape | None:
    """Return an annotation that the AIMaster writes. Warn if it is malformed."""
    try:
        return read_json(builder.job.annotations, key, shape)
    except InvalidJob as error:
        builder.record_event(WARNING, "MalformedAnnotation", str(error))
        return None


def _is_annotated(builder: PlanBuilder, checkpoint: CheckpointRequest) -> bool:
    """Return whether the job's annotation shows the checkpoint's state.

    It is parsed, since an AIMaster may write it back in a format of its own.
    """
    try:
        shown = read_json(builder.job.annotations, _REQUESTED, _Version)
    except InvalidJob:
        return False
    if shown is None or (shown.version, shown.status) != (checkpoint.version, checkpoint.outcome):
        return False
    return checkpoint.outcome == IN_PROGRESS or builder.job.metadata.generation > checkpoint.version


def _annotation_value(checkpoint: CheckpointRequest) -> str:
    fields = {
        "version": checkpoint.version,
        "status": checkpoint.outcome,
        "context": checkpoint.context,
        "timestamp": checkpoint.requested_at.replace(microsecond=0),
    }
    return msgspec.json.encode(fields).decode()
