"""End an attempt, in two steps: stop it at the first fault, and settle the cause once all have reported."""

from collections.abc import Callable, Iterator
from datetime import timedelta

from msgspec.structs import replace

from torchrelay.model import supervision as kinds
from torchrelay.model.status import NORMAL, RESTARTING, SUCCEEDED, WARNING
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.model.units import format_indexes
from torchrelay.plan.history import accounting, excerpts
from torchrelay.plan.supervised import causes, handover, hangs, nodes, progress, retries, saves, snapshots
from torchrelay.plan.supervised.disruptions import detect_partition, find_disruption, has_exited
from torchrelay.plan.supervised.group import Group, Member, Phase
from torchrelay.protocol import failures

_UNKILLABLE_SECONDS = 60
"""A process that outlives SIGKILL by this long is stuck in its node's kernel, as after a GPU fault."""


def succeed(group: Group) -> None:
    """End the live attempt, and the job with it, as a success."""
    progress.record(group, final=True)
    saves.record(group, final=True)
    accounting.close_record(group, None)
    group.update_attempt(ended_at=group.now)
    group.update(cut_off_since=None)
    problem = max((member.report.results_problem for member in group.members if member.report), default="")
    but = problem and f", but the files of its working directory are lost: {causes.one_line(problem)}"
    group.builder.transition(SUCCEEDED, f"{group.builder.dialect.KIND} {group.job.name} has succeeded{but}.")


def stop(group: Group, cause: Cause) -> None:
    """Stop the live attempt, if there is one. If it is stopping already, only update its cause."""
    attempt = group.live_attempt
    if attempt is None:
        return
    if group.state.pending_failure:  # However its ranks end, that is no new fault.
        cause = snapshots.FINAL_SAVE
    if group.is_training:
        grace = group.job.save_grace if cause.kind in causes.GRACEFUL else 0
        group.update_attempt(stopped_at=group.now, grace_seconds=grace, paused_ranks="")
    group.update_attempt(cause=causes.root_cause(attempt.cause, cause))
    detect_partition(group)


def watch(group: Group, postpone_stop: Callable[[Group, list[Cause]], bool] = handover.postpone_stop) -> bool:
    """Stop the live attempt at a fault, and end it once it has stopped. Return whether to ask for stacks.

    `postpone_stop` returns True to let a training attempt go on in spite of its faults.
    """
    attempt = group.live_attempt
    if attempt is None:
        return False
    detect_partition(group)
    progress.record(group)
    saves.record(group)
    retries.reset_after_progress(group)
    _warn_of_no_process_group(group)
    if warning := hangs.timeout_warning(group):
        message = f"{warning[0].upper()}{warning[1:]}."
        group.builder.record_event(WARNING, "CollectiveTimeoutTooShort", message)

    if pending := group.state.pending_failure:
        group.builder.requeue_at(pending.deadline)
        if group.builder.has_passed(pending.deadline):
            stop(group, snapshots.FINAL_SAVE)

    is_paused = _record_paused_ranks(group)
    faults = list(_faults(group))
    cause, symptom = causes.root_cause(*faults, attempt.cause), None
    if group.is_training:
        if cause and postpone_stop(group, faults):
            return False
        if cause is None and not is_paused:  # Its peers may time out meanwhile.
            symptom = hangs.check(group)
            cause = _unexplained_end(group, symptom)
    if cause:
        stop(group, cause)
    if _cannot_save(group, attempt, faults):
        group.update_attempt(grace_seconds=0)
    if group.phase is Phase.STOPPING:
        _end_if_stopped(group)
    return symptom is not None


def record_members(group: Group) -> None:
    """Store which members have succeeded or been released, as that is visible only while their pods exist."""
    if group.live_attempt:
        members = list(enumerate(group.members))
        group.update_attempt(
            succeeded=format_indexes(index for index, each in members if each.has_succeeded),
            released=format_indexes(
                index
                for index, each in members
                if each.is_released or (each.pod and group.builder.is_marked(each.pod))
            ),
        )


def _record_paused_ranks(group: Group) -> bool:
    """Store which ranks wait for a debugger, and return whether any does."""
    # A new operator may have yet to hear from some.
    if group.is_training and all(member.report or member.is_idle for member in group.members):
        ranks = (rank for member in group.members for rank in member.paused_ranks)
        group.update_attempt(paused_ranks=format_indexes(ranks))
    return bool(group.live_attempt and group.live_attempt.paused_ranks)


def _faults(group: Group) -> Iterator[Cause]:
    for member in group.members:
        pod = member.pod
        for ending in member.endings:
            if failures.has_failed(ending) and not (
                ending.after_stop or failures.is_secondary_failure(ending)
            ):
                yield causes.explain(ending, pod)
        may_leave = member.has_succeeded or (group.builder.is_marked(pod) if pod else member.is_released)
        if may_leave and not _is_blamed_for_sigterm(group, member):
            continue
        if pod is None:
            rank = member.ranks[0]
            yield Cause(kind=kinds.DELETED, message=f"the pod of rank {rank} was deleted", rank=rank)
        elif cause := find_disruption(group, pod, is_member=True):
            yield excerpts.with_rank(cause, member)
        elif member.contact and member.contact.report.leaving:
            yield causes.of_pod(kinds.TERMINATED, pod, "got SIGTERM", rank=member.ranks[0])


def _is_blamed_for_sigterm(group: Group, member: Member) -> bool:
    """Return whether its SIGTERM stopped the attempt. Even if it may leave by now, its pod may show why."""
    cause = group.live_attempt and group.live_attempt.cause
    return bool(cause and cause.kind == kinds.TERMINATED and cause.rank == member.ranks[0])


def _unexplained_end(group: Group, symptom: str | None) -> Cause | None:
    """Return a cause where no member has a fault: all ranks have ended without success, or they hang."""
    if all(member.is_idle for member in group.members):
        return _cause_without_fault(group)
    cause = hangs.explain(group, symptom) if symptom else None
    return _cause_without_fault(group) if cause and cause.kind == kinds.CONNECTION_LOST else cause


def _cause_without_fault(group: Group) -> Cause:
    """Return the cause of an attempt whose ranks only exited early, timed out or lost their peers."""
    endings = [(ending, member.pod) for member in group.members for ending in member.endings]
    secondary = [
        causes.explain(ending, pod) for ending, pod in endings if failures.is_secondary_failure(ending)
    ]
    early_exits = [causes.explain_early_exit(*each) for each in endings if not failures.has_failed(each[0])]
    timeouts = [ending for ending, _ in endings if ending.reason == failures.COLLECTIVE_TIMEOUT]
    world_size = sum(len(member.ranks) for member in group.members)
    if timeouts and not early_exits and world_size > 1:
        return causes.explain_timeout(timeouts, world_size)
    if secondary:
        return (early_exits or secondary)[0]
    return Cause(kind=kinds.TERMINATED, message="an agent stopped its ranks")


def _cannot_save(group: Group, attempt: Attempt, faults: list[Cause]) -> bool:
    """Return whether a rank has died abruptly, so that no collective save can finish."""
    # An exception counts only if it came first: after SIGTERM, it may be a rank's answer.
    spontaneous = (
        () if attempt.stopped_at else (kinds.SIGNAL, kinds.EXCEPTION, kinds.DIVERGED, kinds.DEVICE_FAULT)
    )
    fatal = (kinds.OUT_OF_MEMORY, *spontaneous)
    return any(each.kind in fatal for each in faults) or any(_has_died(group, each) for each in group.members)


def _has_died(group: Group, member: Member) -> bool:
    # A rank that has done its part often aborts in teardown, as its peers go.
    if any(ending.signal not in ("", "SIGTERM", "SIGABRT", "SIGPIPE") for ending in member.endings):
        return True
    if member.is_idle:
        return False
    if member.pod is None:
        return not member.is_released
    if has_exited(member.pod):
        return not (member.contact and member.contact.report.leaving)
    return group.is_silent(member.pod)


def _has_stopped(group: Group, member: Member) -> bool:
    """Return whether the member has nothing more to stop or to report."""
    pod = member.pod
    is_done = member.had_succeeded and not _is_blamed_for_sigterm(group, member)
    if pod is None or is_done or has_exited(pod) or group.is_silent(pod):
        return True
    # Why an agent got SIGTERM shows only on its pod.
    awaits_reason = member.contact and member.contact.report.leaving and not pod.metadata.deleting
    return member.is_idle and not awaits_reason


def _end_if_stopped(group: Group) -> None:
    """End a stopping attempt once all members have stopped. Replace the pods that take too long."""
    builder, attempt = group.builder, group.live_attempt
    assert attempt
    if attempt.cause is None:
        return
    running = [member.pod for member in group.members if member.pod and not _has_stopped(group, member)]
    deadline = group.deadline(attempt.grace_seconds + _UNKILLABLE_SECONDS, attempt.stopped_at)
    if running and not builder.has_passed(deadline):
        builder.requeue_at(deadline)
        if not group.job.suspended:
            builder.set_condition(RESTARTING, retries.restart_message(group, attempt.cause))
        return
    for pod in running:
        builder.mark_for_deletion(pod)
        nodes.avoid(group, pod.spec.node_name)
        message = f"Pod {pod.name} cannot end its ranks, and is replaced."
        builder.record_event(WARNING, "Unkillable", message, pod.metadata.uid)
    _end(group, attempt, attempt.cause)


def _end(group: Group, attempt: Attempt, cause: Cause) -> None:
    is_overdue = _has_used_up_grace(group, attempt)
    if is_overdue:
        message = (
            f"Attempt {attempt.number} used up its {attempt.grace_seconds} s to save; raise --save-grace."
        )
        group.builder.record_event(WARNING, "SaveDeadlinePassed", message)
    progress.record(group, final=True)
    saves.record(group, final=True)
    if cause.kind in causes.GRACEFUL:
        has_lost_member = any(_has_died(group, each) for each in group.members)
        cause = saves.with_lost_steps(group, cause, is_overdue=is_overdue, has_lost_member=has_lost_member)
    accounting.close_record(group, cause)
    group.update_attempt(ended_at=group.now, cause=None)
    if cause.kind in causes.PLANNED:
        message = f"Attempt {attempt.number} has ended: {cause.message}."
        group.builder.record_event(NORMAL, cause.kind, message)
    retries.after_attempt(group, replace(cause, attempt=attempt.number))
    if not (group.builder.status.finished or group.state.pending_failure):
        nodes.leave_faulty_nodes(group, cause)


def _has_used_up_grace(group: Group, attempt: Attempt) -> bool:
    allowance = timedelta(seconds=handover.allowance(group))
    began = attempt.handover_until - allowance if attempt.handover_until else attempt.stopped_at
    # A kubelet's count of the grace starts a moment before ours.
    return bool(began and 0 < attempt.grace_seconds * 0.9 <= (group.now - began).total_seconds())


def _warn_of_no_process_group(group: Group) -> None:
    if any(member.report and member.report.ungrouped_ranks for member in group.members):
        message = (
            "A rank is training with no process group, so each rank trains a model of its own; "
            "call torch.distributed.init_process_group and wrap the model, or run one rank."
        )
        group.builder.record_event(WARNING, "NoProcessGroup", message)
