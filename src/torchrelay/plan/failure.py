"""When a lost pod is replaced, and when the job has failed."""

from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.dialects.kubedl.names import ANNOTATION_LAST_FAILOVER
from torchrelay.model import pod as phases
from torchrelay.model import status as reasons
from torchrelay.model.job import MAIN_CONTAINER, Replica
from torchrelay.model.pod import Pod
from torchrelay.model.status import FAILED, NORMAL, RESTARTING, WARNING, JobFailure, Retries
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.replicas import is_lost
from torchrelay.plan.restarts import FIRST_SIGNAL_CODE, fails_over, is_replaceable

_MAX_DETAIL = 300


class _Loss(NamedTuple):
    replica: Replica
    pod: Pod | None

    @property
    def exit_code(self) -> int | None:
        ending = self.pod.exit_of(MAIN_CONTAINER) if self.pod else None
        return (ending.exit_code or None) if ending else None  # A lost pod's 0 is only an answer to SIGTERM.

    @property
    def failure(self) -> JobFailure:
        return pod_failure(self.pod) if self.pod else _deletion(self.replica.name)

    def __str__(self) -> str:
        return self.failure.message


def conclude(builder: PlanBuilder, vanished: list[Replica]) -> bool:
    """Fail the job, or dismiss the pods to replace. A pod that fails the job is kept, for its logs."""
    losses = [_Loss(replica, None) for replica in vanished]
    losses += [_Loss(replica, pod) for replica, pod in builder.members if is_lost(builder, pod)]
    kubedl = builder.job.kubedl
    if kubedl:
        losses = [
            loss for loss in losses if not _is_left_to_ai_master(builder, loss, monitored=kubedl.monitored)
        ]
    # A deletion or a signal is a cause, while a peer's error is often its echo.
    losses.sort(key=lambda loss: loss.exit_code is not None and loss.exit_code < FIRST_SIGNAL_CODE)
    _count_retries(builder, newly_lost=len(losses))

    for loss in losses:
        policy = loss.replica.role.restart_policy
        if not (fails_over(policy, loss.pod) if kubedl else is_replaceable(policy, loss.exit_code)):
            return fail(builder, loss.failure, WARNING if policy == "ExitCode" else NORMAL)
    if cause := _past_backoff_limit(builder):
        last = losses[0].failure if losses else JobFailure("", "")
        message = f"{cause}; {last.message}" if losses else cause
        return fail(builder, replace(last, reason=reasons.BACKOFF_LIMIT_EXCEEDED, message=message))
    if late := deadline_exceeded(builder):
        return fail(builder, late)

    for loss in losses:
        if loss.pod:
            builder.mark_for_deletion(loss.pod)
        message = f"PyTorchJob {builder.job.name} is restarting: {loss}."
        builder.transition(RESTARTING, message, WARNING, subject=str(builder.status.retries.pod_failures))
        if kubedl:
            subject = str(builder.status.retries.pod_failures)
            builder.record_event(
                NORMAL, "FailOverSucceeded", f"Pod {loss.replica.name} is replaced.", subject
            )
            record_failover(builder)
    return False


def record_failover(builder: PlanBuilder) -> None:
    builder.annotate({ANNOTATION_LAST_FAILOVER: builder.now.strftime("%Y-%m-%dT%H:%M:%SZ")})


def _is_left_to_ai_master(builder: PlanBuilder, loss: _Loss, *, monitored: bool) -> bool:
    if loss.pod is None or loss.pod.metadata.deleting:
        return False
    builder.record_event(WARNING, "PodFailed", f"The job's {loss}.", loss.pod.metadata.uid)
    if monitored:
        message = f"PyTorchJob {builder.job.name} waits for its AIMaster: {loss}."
        builder.transition(RESTARTING, message, WARNING, loss.pod.metadata.uid)
    return monitored


def fail(builder: PlanBuilder, failure: JobFailure, event_type: str = NORMAL) -> bool:
    if not builder.status.finished:
        builder.update_status(failure=failure)
    builder.transition(FAILED, f"PyTorchJob {builder.job.name} has failed: {failure.message}.", event_type)
    return True


def pod_failure(pod: Pod) -> JobFailure:
    """Return what has become of a pod that is lost."""
    if pod.metadata.deleting:
        return _deletion(pod.name)
    for container in sorted(pod.containers, key=lambda each: each.name != MAIN_CONTAINER):
        if (ending := container.state.terminated) and ending.exit_code and not pod.status.reason:
            who = f"pod {pod.name}" + (
                "" if container.name == MAIN_CONTAINER else f", container {container.name},"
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
        already = before.counted.get(pod_key(pod), 0)
        seen = (
            max(already, _restarts_of(pod, builder.names.WAITER_NAME))
            if replica.role.restart_policy != "Never"
            else already
        )
        restarts += seen - already
        if seen:
            counted[pod_key(pod)] = seen
    builder.update_status(
        retries=Retries(
            container_restarts=restarts, pod_failures=before.pod_failures + newly_lost, counted=counted
        )
    )


def _restarts_of(pod: Pod, waiter: str) -> int:
    """An init container's crash loop counts too, but not a wait for the Master that has yet to end."""
    if pod.ended:
        return 0
    waiting = pod.phase == phases.PENDING
    return sum(each.restart_count for each in pod.containers if not (waiting and each.name == waiter))


def _past_backoff_limit(builder: PlanBuilder) -> str | None:
    """As for a batch Job: the restart that reaches the limit fails it, and so does a failure past it."""
    limit, retries = builder.job.policy.backoff_limit, builder.status.retries
    restarts, failures = retries.container_restarts, retries.pod_failures
    if limit is None or (restarts < max(limit, 1) and restarts + failures <= limit):
        return None
    return (
        f"it reached its backoff limit of {limit} (container restarts: {restarts}, pod failures: {failures})"
    )


def deadline_exceeded(builder: PlanBuilder) -> JobFailure | None:
    seconds, started = builder.job.policy.active_deadline_seconds, builder.status.start_time
    if seconds is None or started is None or not builder.due(started + timedelta(seconds=seconds)):
        return None
    return JobFailure(reasons.DEADLINE_EXCEEDED, f"it ran past its deadline of {seconds} s")
