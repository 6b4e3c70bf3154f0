"""When a plain job succeeds, fails or has a lost pod replaced, and the deadline and back-off of any job."""

from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.model import pod as phases
from torchrelay.model import status as reasons
from torchrelay.model.job import Replica
from torchrelay.model.pod import FIRST_SIGNAL_CODE, Pod
from torchrelay.model.safe_text import short_list
from torchrelay.model.status import (
    FAILED,
    NORMAL,
    RESTARTING,
    RUNNING,
    SUCCEEDED,
    WARNING,
    JobFailure,
    Retries,
)
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.replicas import is_lost

_MAX_NAMED_PODS = 5
_MAX_DETAIL = 300
_MAX_BACKOFF_SECONDS = 60


def check_success(builder: PlanBuilder) -> bool:
    """Make the job succeed once no Worker is left to wait for. Return whether its success is certain."""
    if not builder.hooks.has_succeeded(builder):
        return False
    deadline = _workers_deadline(builder)
    if deadline and builder.now < deadline and not deadline_exceeded(builder):
        builder.requeue_at(deadline)
        message = f"{builder.dialect.KIND} {builder.job.name} will succeed once its other pods have ended."
        builder.update_condition(RUNNING, message)
    else:
        _succeed(builder)
    return True


def _workers_deadline(builder: PlanBuilder) -> datetime | None:
    """Return until when to wait for Workers that may still be writing results, or None if there are none."""
    endings = (
        pod.exit_of(pod.main_name)
        for replica, pod in builder.members
        if pod.phase == phases.SUCCEEDED and replica.role.name == builder.job.chief.role.name
    )
    since = min((each.finished_at for each in endings if each and each.finished_at), default=None)
    if since is None or not any(_is_working(builder, pod, since) for _, pod in builder.members):
        return None
    return since + timedelta(seconds=builder.job.options.wait_for_workers)


def _is_working(builder: PlanBuilder, pod: Pod, since: datetime) -> bool:
    """Return whether the pod may still finish its work, the Master having exited at `since`.

    One that is still waiting for the Master, or has restarted without it, never will.
    """
    if pod.ended or pod.metadata.deleting or pod.exit_of(pod.main_name) or any(pod.problems()):
        return False
    main, waiter = pod.container(pod.main_name), pod.container(builder.dialect.WAITER_NAME)
    if main and main.restart_count and main.state.running:
        return (main.state.running.started_at or since) < since
    return waiter is None or waiter.state.terminated is not None


def _succeed(builder: PlanBuilder) -> None:
    counts, message = (
        builder.status.replica_statuses,
        f"{builder.dialect.KIND} {builder.job.name} has succeeded.",
    )
    done = {role: builder.status.succeeded_indexes(role) for role in counts}
    done_pods = {
        pod.name for pod in builder.observed.pods if (end := pod.exit_of(pod.main_name)) and not end.exit_code
    }
    left = [
        name
        for name, replica in builder.replicas.items()
        if replica.number not in done[replica.role.name] and name not in done_pods
    ]
    if left:
        unfinished = f"These pods had not finished: {short_list(left, _MAX_NAMED_PODS)}."
        builder.record_event(WARNING, "WorkersUnfinished", unfinished)
        message += f" {unfinished}"
    builder.transition(SUCCEEDED, message)
    builder.update_status(
        replica_statuses={
            role: replace(each.idle(), succeeded=each.succeeded + each.active)
            for role, each in counts.items()
        }
    )


class LostPod(NamedTuple):
    """A replica whose pod has failed or was deleted. `pod` is None if it has vanished."""

    replica: Replica
    pod: Pod | None

    @property
    def exit_code(self) -> int | None:
        ending = self.pod.exit_of(self.pod.main_name) if self.pod else None
        return (ending.exit_code or None) if ending else None  # A lost pod's 0 is only an answer to SIGTERM.

    @property
    def failure(self) -> JobFailure:
        return pod_failure(self.pod) if self.pod else _deletion(self.replica.name)

    def __str__(self) -> str:
        return self.failure.message


def check_failure(builder: PlanBuilder, vanished: list[Replica]) -> bool:
    """Fail a plain job, or mark its lost pods for replacement. Return whether it has failed.

    A pod that fails the job is kept, for its logs.
    """
    lost_pods = [LostPod(replica, None) for replica in vanished]
    lost_pods += [LostPod(replica, pod) for replica, pod in builder.members if is_lost(builder, pod)]
    lost_pods = [lost for lost in lost_pods if not builder.hooks.handle_lost_pod(builder, lost)]
    # A deletion or a signal is a cause, while a peer's error is often its effect.
    lost_pods.sort(key=lambda lost: lost.exit_code is not None and lost.exit_code < FIRST_SIGNAL_CODE)
    _count_retries(builder, newly_lost=len(lost_pods))

    for lost in lost_pods:
        policy = lost.replica.role.restart_policy
        if not builder.hooks.is_replaceable(lost):
            return fail(builder, lost.failure, WARNING if policy == "ExitCode" else NORMAL)
    if cause := _past_backoff_limit(builder):
        last = lost_pods[0].failure if lost_pods else JobFailure("", "")
        message = f"{cause}; {last.message}" if lost_pods else cause
        return fail(builder, replace(last, reason=reasons.BACKOFF_LIMIT_EXCEEDED, message=message))
    if late := deadline_exceeded(builder):
        return fail(builder, late)

    for lost in lost_pods:
        if lost.pod:
            builder.mark_for_deletion(lost.pod)
        message = f"{builder.dialect.KIND} {builder.job.name} is restarting: {lost}."
        builder.transition(RESTARTING, message, WARNING, subject=str(builder.status.retries.pod_failures))
        builder.hooks.record_replacement(builder, lost)
    return False


def fail(builder: PlanBuilder, failure: JobFailure, event_type: str = NORMAL) -> bool:
    """Mark the job as failed, and return True."""
    if not builder.status.finished:
        builder.update_status(failure=failure)
    builder.transition(
        FAILED, f"{builder.dialect.KIND} {builder.job.name} has failed: {failure.message}.", event_type
    )
    return True


def pod_failure(pod: Pod) -> JobFailure:
    """Return the failure that describes a lost pod."""
    if pod.metadata.deleting:
        return _deletion(pod.name)
    for container in sorted(pod.containers, key=lambda each: each.name != pod.main_name):
        if (ending := container.state.terminated) and ending.exit_code and not pod.status.reason:
            who = f"pod {pod.name}" + (
                "" if container.name == pod.main_name else f", container {container.name},"
            )
            message = f"{who} exited with code {ending.exit_code}{_detail(ending.reason, ending.message)}"
            return JobFailure(
                reasons.POD_FAILED, message, pod.name, container.name, ending.exit_code, ending.reason
            )
    outcome = "was ended by its node" if pod.phase == phases.SUCCEEDED else "failed"
    message = f"pod {pod.name} {outcome}{_detail(pod.status.reason, pod.status.message)}"
    return JobFailure(reasons.POD_FAILED, message, pod.name, pod_reason=pod.status.reason)


def _deletion(pod: str) -> JobFailure:
    return JobFailure(reasons.POD_FAILED, f"pod {pod} was deleted", pod, pod_reason=reasons.POD_DELETED)


def _detail(reason: str, message: str) -> str:
    parts = [part for part in (reason, " ".join(message.split())[:_MAX_DETAIL]) if part not in ("", "Error")]
    return f" ({': '.join(parts)})" if parts else ""


def _count_retries(builder: PlanBuilder, newly_lost: int) -> None:
    before = builder.status.retries
    restarts, counted = before.container_restarts, {}
    for replica, pod in builder.members:
        seen = already = before.counted.get(pod_key(pod), 0)
        if replica.role.restart_policy != "Never":
            seen = max(already, _restarts_of(pod, builder.dialect.WAITER_NAME))
        restarts += seen - already
        if seen:
            counted[pod_key(pod)] = seen
    failures = before.pod_failures + newly_lost
    builder.update_status(retries=Retries(restarts, failures, counted))


def _restarts_of(pod: Pod, waiter: str) -> int:
    """Return the restarts of the pod's containers, init containers included.

    Those of a waiter do not count while it is still waiting for the Master.
    """
    if pod.ended:
        return 0
    waiting = pod.phase == phases.PENDING
    return sum(each.restart_count for each in pod.containers if not (waiting and each.name == waiter))


def _past_backoff_limit(builder: PlanBuilder) -> str | None:
    """Return a message if the job is past its `backoffLimit`.

    As for a batch Job, that takes a container restart that reaches the limit, or a pod failure beyond it.
    """
    limit, retries = builder.job.policy.backoff_limit, builder.status.retries
    restarts, failures = retries.container_restarts, retries.pod_failures
    if limit is None or (restarts < max(limit, 1) and restarts + failures <= limit):
        return None
    return (
        f"it reached its backoff limit of {limit} (container restarts: {restarts}, pod failures: {failures})"
    )


def active_deadline(builder: PlanBuilder) -> datetime | None:
    """Return when the job's `activeDeadlineSeconds` run out."""
    seconds, started = builder.job.policy.active_deadline_seconds, builder.status.start_time
    return None if seconds is None or started is None else started + timedelta(seconds=seconds)


def deadline_exceeded(builder: PlanBuilder) -> JobFailure | None:
    """Return the job's failure if it is past its active deadline."""
    if not builder.has_passed(active_deadline(builder)):
        return None
    seconds = builder.job.policy.active_deadline_seconds
    return JobFailure(reasons.DEADLINE_EXCEEDED, f"it ran past its deadline of {seconds} s")


def backoff_seconds(earlier_starts: int) -> float:
    """Return the seconds to back off before a start, so that a crash loop does not spin.

    One restart is free.
    """
    return 0 if earlier_starts < 2 else min(1 << min(earlier_starts - 2, 10), _MAX_BACKOFF_SECONDS)
