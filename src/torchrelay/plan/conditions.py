"""Functions that update a job's `status.conditions`.

Older clients take the last entry as the state, and newer ones look for a true entry. Both must be right.
"""

from datetime import datetime

from msgspec.structs import replace

from torchrelay.model.status import (
    CREATED,
    FAILED,
    REPLICA_FAILURE,
    RESTARTING,
    RUNNING,
    SUCCEEDED,
    SUSPENDED,
    Condition,
    JobStatus,
)

_ACTIVE_STATES = (RUNNING, RESTARTING)


def set_condition(status: JobStatus, state: str, message: str, now: datetime, reason: str) -> JobStatus:
    """Return the status with `state` as its current condition. A finished job's never changes."""
    if status.finished or status.holds(state):
        return status
    now = now.replace(microsecond=0)
    others = [each for each in status.conditions if each.type != state]
    if state in _ACTIVE_STATES:
        others = [each for each in others if each.type not in _ACTIVE_STATES]
    elif state != CREATED:
        # Only a suspension gives its own reason and message to the states that it ends.
        why = {"reason": reason, "message": message} if state == SUSPENDED else {}
        others = [
            _set_false(each, now, **why) if each.status == "True" and each.type != CREATED else each
            for each in others
            if each.type != REPLICA_FAILURE
        ]
    entry = Condition(state, "True", reason, message, last_update_time=now, last_transition_time=now)
    status = replace(status, conditions=(*others, entry))
    return replace(status, completion_time=now) if state in (SUCCEEDED, FAILED) else status


def set_replica_failure(status: JobStatus, message: str, now: datetime) -> JobStatus:
    """Return the status with a ReplicaFailure condition, or without one if `message` is empty.

    It goes first in the list, as it is not the job's state.
    """
    old, now = status.replica_failure, now.replace(microsecond=0)
    others = tuple(each for each in status.conditions if each is not old)
    if not message:
        return replace(status, conditions=others)
    since = old.last_transition_time if old else now
    entry = Condition(REPLICA_FAILURE, "True", "FailedCreate", message, now, last_transition_time=since)
    return replace(status, conditions=(entry, *others))


def set_message(status: JobStatus, state: str, message: str) -> JobStatus:
    entries = (replace(each, message=message) if each.type == state else each for each in status.conditions)
    return replace(status, conditions=tuple(entries))


def leave_suspension(status: JobStatus, reason: str, message: str, now: datetime) -> JobStatus:
    """Return the status of a resumed job.

    Until its pods run it is `Created` again, so that entry goes last.
    """
    now = now.replace(microsecond=0)
    entries = [
        _set_false(each, now, reason=reason, message=message) if each.type == SUSPENDED else each
        for each in status.conditions
    ]
    return replace(status, conditions=tuple(sorted(entries, key=lambda each: each.type == CREATED)))


def _set_false(entry: Condition, now: datetime, **why: str) -> Condition:
    return replace(entry, status="False", last_update_time=now, last_transition_time=now, **why)
