"""Scale a supervised elastic KubeDL job, whose agents restart the ranks in the pods that they have."""

from torchrelay.model import supervision as kinds
from torchrelay.model.kubedl import FAILED, SUCCEEDED
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan import supervised
from torchrelay.plan.builder import pod_key
from torchrelay.plan.kubedl import handshake, scaling
from torchrelay.plan.supervised import attempts, causes, handover, membership, progress
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Holds, WatchResult


def watch(group: Group) -> WatchResult:
    return (_watch_with_ai_master if group.job.ai_master else _watch_alone)(group)


def _watch_with_ai_master(group: Group) -> WatchResult:
    """Watch the attempt, but stop it for a planned change only once the AIMaster has had the ranks save."""
    builder, attempt = group.builder, group.live_attempt
    dump_stacks = attempts.watch(group, postpone_stop=_postpone_for_checkpoint)
    if attempt and group.is_training:
        _resize(group, attempt)
    is_unsaved = group.is_training and not _is_restarting(group)
    holds = Holds(
        pods=frozenset(attempt.ranks_by_member if attempt and is_unsaved else ()),
        next_attempt=handshake.is_pending(builder) or bool(scaling.stale(builder)),
    )
    if group.phase is Phase.ASSEMBLING:
        _refresh(group)
    return WatchResult(dump_stacks, holds)


def _watch_alone(group: Group) -> WatchResult:
    """Watch the attempt like any supervised job's, and answer the handshake from the agents' reports."""
    result = supervised.watch(group)
    builder, attempt = group.builder, group.state.attempt
    checkpoint = builder.status.checkpoint
    if attempt and (checkpoint is None or checkpoint.attempt < attempt.number):
        cause = group.state.last_cause if attempt.ended_at else attempt.cause
        if cause and cause.kind in causes.SAVED_FOR and (attempt.stopped_at or attempt.handover_until):
            handshake.request(builder, cause.message, attempt.number)
    checkpoint = builder.status.checkpoint
    if attempt and attempt.ended_at and checkpoint and checkpoint.attempt == attempt.number:
        handshake.close(builder, *_outcome(group))
    if scaling.is_in_flight(builder) or group.phase is Phase.ASSEMBLING:
        _refresh(group)
    return result


def _postpone_for_checkpoint(group: Group, faults: list[Cause]) -> bool:
    """Request a checkpoint if all faults are graceful and every rank still runs. Return whether it did."""
    attempt = group.live_attempt
    assert attempt
    if not faults or any(each.kind not in causes.GRACEFUL for each in faults) or _is_restarting(group):
        return False
    if not handover.is_intact(group):
        return False
    handshake.request(group.builder, faults[0].message, attempt.number)
    return True


def _resize(group: Group, attempt: Attempt) -> None:
    builder = group.builder
    pods = [member.pod for member in group.members if member.pod]
    cause = membership.check_resize(group)
    if _is_restarting(group):
        message = f"its pods move on to generation {group.job.metadata.generation}"
        attempts.stop(group, cause or Cause(kind=kinds.RESIZED, message=message))
        attempts.watch(group)
        return
    wanted = {pod_key(pod) for _, pod in builder.members}
    shrinks = any(pod_key(pod) not in wanted for pod in pods)
    if any(scaling.is_stale(builder, pod) for pod in pods) and scaling.is_allowed(builder, shrinks=shrinks):
        scaling.begin(builder)
    elif cause:
        handshake.request(builder, cause.message, attempt.number)


def _is_restarting(group: Group) -> bool:
    builder = group.builder
    return scaling.is_in_flight(builder) and any(
        member.pod and scaling.is_stale(builder, member.pod) for member in group.members
    )


def _refresh(group: Group) -> None:
    if not handshake.is_pending(group.builder):
        scaling.refresh(group.builder, scaling.stale(group.builder))


def _outcome(group: Group) -> tuple[str, str]:
    """Return the outcome of the checkpoint, and the reason.

    A script that reports steps says what it has saved. Of any other, only its answer to SIGTERM is known.
    """
    reports = progress.of_members(group)
    if steps := [each.step for each in reports if each.step is not None]:
        saved = max((each.saved_step for each in reports if each.saved_step is not None), default=None)
        if saved is not None and saved >= max(steps):
            return SUCCEEDED, f"saved at step {saved}"
        if not any(each.has_stepped for each in reports):
            return SUCCEEDED, "no step was taken since the last one"
        return FAILED, f"the training stopped at step {max(steps)} without saving it"
    endings = [ending for member in group.members for ending in member.endings]
    answered = {each.rank for each in endings if each.exit_code is not None and not each.error}
    if len(answered) == sum(len(member.ranks) for member in group.members):
        return SUCCEEDED, "every rank answered SIGTERM and exited"
    return FAILED, "the script did not answer SIGTERM; save with torchrelay.train.Session"
