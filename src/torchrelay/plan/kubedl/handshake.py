"""The checkpoint handshake: a request, its completion or its deadline, and then a new generation.

    request ──> InProgress ──> Succeeded or Failed ──> published, with the generation raised

Status holds the round. The annotations follow from it, so a lost write or a new operator changes nothing.
"""

from datetime import timedelta

from msgspec.structs import replace

from torchrelay.dialects.kubedl import names
from torchrelay.dialects.kubedl.annotations import Version, read_json, write_version
from torchrelay.dialects.kubedl.dialect import generation_patch
from torchrelay.model.errors import InvalidJob
from torchrelay.model.kubedl import FAILED, IN_PROGRESS, SUCCEEDED, CheckpointRequest
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.plan.builder import PlanBuilder

_REQUESTED = names.ANNOTATION_CHECKPOINT_REQUESTED_VERSION
_COMPLETED = names.ANNOTATION_CHECKPOINT_COMPLETED_VERSION
_MAX_CONTEXT = 300


def is_open(draft: PlanBuilder) -> bool:
    checkpoint = draft.status.checkpoint
    return checkpoint is not None and checkpoint.outcome == IN_PROGRESS


def is_pending(draft: PlanBuilder) -> bool:
    """Until the generation has risen, no other round begins and no pod is restarted."""
    checkpoint = draft.status.checkpoint
    return checkpoint is not None and not checkpoint.published


def request(draft: PlanBuilder, why: str, attempt: int = 0) -> None:
    """Whatever else happens before the round ends joins it."""
    if not is_pending(draft):
        version = draft.job.metadata.generation
        draft.update(
            checkpoint=CheckpointRequest(
                version=version, requested_at=draft.now, context=why, attempt=attempt
            )
        )
        draft.tell(NORMAL, names.CHECKPOINT_START_REASON, f"Checkpoint {version} is requested: {why}.")


def close(draft: PlanBuilder, outcome: str, detail: str) -> None:
    checkpoint = draft.status.checkpoint
    if checkpoint is None or not is_open(draft):
        return
    draft.update(checkpoint=replace(checkpoint, outcome=outcome))
    detail = f": {detail}" if detail else ""
    if outcome == SUCCEEDED:
        draft.tell(
            NORMAL, names.CHECKPOINT_FINISHED_REASON, f"Checkpoint {checkpoint.version} is complete{detail}."
        )
    else:
        draft.tell(
            WARNING, names.CHECKPOINT_FAILED_REASON, f"Checkpoint {checkpoint.version} has failed{detail}."
        )


def observe(draft: PlanBuilder) -> None:
    checkpoint = draft.status.checkpoint
    if checkpoint and is_pending(draft) and not is_open(draft) and _is_shown(draft, checkpoint):
        draft.update(checkpoint=replace(checkpoint, published=True))


def conclude(draft: PlanBuilder) -> None:
    """End an open round if its time has come, and bring the annotations up to date."""
    if (checkpoint := draft.status.checkpoint) and is_open(draft):
        _close_if_due(draft, checkpoint)
    checkpoint = draft.status.checkpoint
    if checkpoint is None or checkpoint.published or _is_shown(draft, checkpoint):
        return
    job = draft.job
    draft.annotate({_REQUESTED: _text(checkpoint)})
    if is_open(draft):
        # One that is left from a copied manifest would complete this round at once.
        if (early := _completion(draft)) and early.version >= checkpoint.version:
            draft.annotate({_COMPLETED: None})
        return
    _raise_generation(draft)
    draft.annotate({names.ANNOTATION_READY_TO_START_WORKER: "true", names.ANNOTATION_SCALE_STATE: "inflight"})
    if job.ai_master is None:
        draft.annotate({_COMPLETED: _text(checkpoint)})


def _raise_generation(draft: PlanBuilder) -> None:
    """The mark must change. A manifest that was exported from another job may hold the very next number."""
    role, following = draft.job.chief.role, draft.job.metadata.generation + 1
    mark = role.template.get("metadata", {}).get("annotations", {}).get(names.ANNOTATION_NEXT_GENERATION)
    draft.change_spec(generation_patch(role.key, following + (mark == str(following))))


def _close_if_due(draft: PlanBuilder, checkpoint: CheckpointRequest) -> None:
    job = draft.job
    answer = _completion(draft) if job.ai_master and _is_shown(draft, checkpoint) else None
    if answer and answer.version == checkpoint.version:
        context = " ".join(answer.context[:_MAX_CONTEXT].split()).rstrip(".")
        close(draft, FAILED if answer.status == FAILED else SUCCEEDED, context)
    elif draft.status.finished or job.suspended:
        close(draft, FAILED, f"the job {'has finished' if draft.status.finished else 'is suspended'}")
    elif draft.due(checkpoint.requested_at + timedelta(seconds=job.save_grace)):
        who = "the AIMaster" if job.ai_master else "the training"
        close(draft, FAILED, f"{who} did not complete it within {job.save_grace} s; see --save-grace")


def _completion(draft: PlanBuilder) -> Version | None:
    try:
        return read_json(draft.job.annotations, _COMPLETED, Version)
    except InvalidJob as error:
        draft.tell(WARNING, "MalformedAnnotation", str(error))
        return None


def _is_shown(draft: PlanBuilder, checkpoint: CheckpointRequest) -> bool:
    """By its meaning, since an AIMaster may write back what it has read in a spelling of its own."""
    try:
        shown = read_json(draft.job.annotations, _REQUESTED, Version)
    except InvalidJob:
        return False
    if shown is None or (shown.version, shown.status) != (checkpoint.version, checkpoint.outcome):
        return False
    return checkpoint.outcome == IN_PROGRESS or draft.job.metadata.generation > checkpoint.version


def _text(checkpoint: CheckpointRequest) -> str:
    return write_version(checkpoint.version, checkpoint.outcome, checkpoint.context, checkpoint.requested_at)
