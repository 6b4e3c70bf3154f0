"""Record work that is at risk or lost: failed saves, stops that did not save, and starting over."""

from datetime import datetime, timezone

from msgspec.structs import replace

from torchrelay.model.history import SaveFailure
from torchrelay.model.safe_text import count
from torchrelay.model.status import WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan.history import accounting
from torchrelay.plan.supervised import causes, handover, progress, snapshots
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol import failures
from torchrelay.protocol.messages import MAX_KEPT_FILES, Report, started_over

_MAX_PATH = 1000


def record(group: Group, *, final: bool = False) -> None:
    _record_failure(group, final=final)
    _record_starting_over(group)


def _record_starting_over(group: Group) -> None:
    """Record when the job began to train, and warn if its ranks started over and kept older files.

    Ranks need that time to recognise the job's own checkpoints.
    """
    reports = [each.report for each in group.last_contacts]
    began = [at for each in reports if (at := each.progress.training_since)]
    if began and not group.state.training_since:
        group.update(training_since=datetime.fromtimestamp(min(began), timezone.utc))
    record = group.history.attempts[-1]
    reported = (path[-_MAX_PATH:] for each in reports for path in each.kept_files)
    kept = tuple(dict.fromkeys(reported))[:MAX_KEPT_FILES] or record.kept_files
    if kept != record.kept_files and (len(kept) >= len(record.kept_files)):
        accounting.amend_record(group, kept_files=kept)
    if kept and not record.kept_files:
        group.builder.record_event(WARNING, "StartedOver", f"Attempt {record.number} {started_over(kept)}.")


def _record_failure(group: Group, *, final: bool) -> None:
    """Keep `save_failure` current. Only the first of a run of failures, and its end, cause a write."""
    attempt, known = group.live_attempt, group.state.save_failure
    assert attempt
    reports = [each.report.progress for each in group.last_contacts]
    saved = max((each.saved_step for each in reports if each.saved_step is not None), default=-1)
    failed = [
        SaveFailure(step=step, reason=causes.one_line(each.failed_save_reason))
        for each in reports
        if (step := each.failed_save_step) is not None and step > saved
    ]
    failure = max(failed, key=lambda each: each.step, default=None)
    if failure is None:
        # A new operator may not have heard yet from the member that failed.
        if known and (known.step <= saved or len(reports) == len(group.members)):
            group.update(save_failure=None)
    elif known is None or final or group.state.step_recorded_at == group.now:
        group.update(save_failure=failure)
        accounting.amend_record(group, save_failure=failure)
        if known is None:
            progress.record(group, final=True)  # So that status names the last checkpoint that it has.
            group.builder.record_event(
                WARNING, "SaveFailed", f"In attempt {attempt.number}, {failure.message}."
            )


def with_lost_steps(group: Group, cause: Cause, *, is_overdue: bool, has_lost_member: bool) -> Cause:
    """Add to the cause of a planned stop how many steps it left unsaved, and why."""
    attempt, failure = group.live_attempt, group.state.save_failure
    assert attempt
    reports = [each.report for each in group.last_contacts]
    is_kept = handover.snapshot_suffices(group) and not snapshots.reason_to_discard(
        group, cause, has_recurred=False
    )
    lost = _unsaved_steps(reports, counts_snapshots=is_kept)
    # A member that was never heard may be the one that saved.
    if lost <= 0 or (len(reports) < len(group.members) and not failure):
        return cause
    failed = [each for report in reports for each in report.endings if failures.has_failed(each)]
    culprit = min(failed, key=failures.is_secondary_failure, default=None)
    if failure:
        why = failure.message
    elif is_overdue:
        why = f"its {attempt.grace_seconds} s to save ran out"
    elif _ended_on_a_snapshot(reports) and not has_lost_member:
        if cause.kind in causes.SAVED_FOR:
            return cause
        why = "the ranks had left them in memory, for an attempt that was to follow"
    elif culprit:
        why = f"rank {culprit.rank} {causes.describe(culprit)[1]}"
    elif has_lost_member:
        why = "a pod was lost before the ranks had saved"
    else:
        why = "the script reported no save after SIGTERM"
    loss = f"lost {count(lost, 'step')}"
    group.builder.record_event(WARNING, "StepsLost", f"Attempt {attempt.number} {loss} as it stopped: {why}.")
    return replace(cause, message=f"{cause.message}, and the stop {loss}: {why}", lost_steps=lost)


def _ended_on_a_snapshot(reports: list[Report]) -> bool:
    has_raised = any(each.error for report in reports for each in report.endings)
    return not has_raised and all(each.progress.snapshot_step == each.progress.step for each in reports)


def _unsaved_steps(reports: list[Report], *, counts_snapshots: bool) -> int:
    """Count the steps since the attempt's last save or snapshot, or else since it began."""
    reported = [each.progress for each in reports]
    began_from = min((each.first_step for each in reported if each.first_step is not None), default=None)
    if any(each.from_snapshot for each in reported):  # Storage never had that step.
        began_from = 0
    safe = [step for step in (began_from, *(each.saved_step for each in reported)) if step is not None]
    safe += [each.snapshot_step for each in reported if counts_snapshots and each.snapshot_step]
    return max(each.step or 0 for each in reported) - max(safe) if safe else 0
