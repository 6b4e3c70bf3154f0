"""The success policy of a plain job."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from torchrelay.model import pod as phases
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import Pod
from torchrelay.model.status import RUNNING, SUCCEEDED, WARNING
from torchrelay.plan import failure
from torchrelay.plan.builder import PlanBuilder

_MAX_NAMED_PODS = 5


def conclude(builder: PlanBuilder) -> bool:
    """Make the job succeed once no Worker is left to wait for. Return whether its success is certain."""
    if not builder.hooks.has_succeeded(builder):
        return False
    deadline = _workers_deadline(builder)
    if deadline and builder.now < deadline and not failure.deadline_exceeded(builder):
        builder.requeue_at(deadline)
        message = f"PyTorchJob {builder.job.name} will succeed once its other pods have ended."
        builder.update_condition(RUNNING, message)
    else:
        _succeed(builder)
    return True


def _workers_deadline(builder: PlanBuilder) -> datetime | None:
    """Return until when to wait for Workers that may still be writing results, or None if there are none."""
    endings = (
        pod.exit_of(MAIN_CONTAINER)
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
    if pod.ended or pod.metadata.deleting or pod.exit_of(MAIN_CONTAINER) or any(pod.problems()):
        return False
    main, waiter = pod.container(MAIN_CONTAINER), pod.container(builder.dialect.WAITER_NAME)
    if main and main.restart_count and main.state.running:
        return (main.state.running.started_at or since) < since
    return waiter is None or waiter.state.terminated is not None


def _succeed(builder: PlanBuilder) -> None:
    counts, message = builder.status.replica_statuses, f"PyTorchJob {builder.job.name} has succeeded."
    done = {role: builder.status.succeeded_indexes(role) for role in counts}
    done_pods = {
        pod.name
        for pod in builder.observed.pods
        if (end := pod.exit_of(MAIN_CONTAINER)) and not end.exit_code
    }
    left = [
        name
        for name, replica in builder.replicas.items()
        if replica.number not in done[replica.role.name] and name not in done_pods
    ]
    if left:
        more = f" and {len(left) - _MAX_NAMED_PODS} more" if len(left) > _MAX_NAMED_PODS else ""
        unfinished = f"These pods had not finished: {', '.join(left[:_MAX_NAMED_PODS])}{more}."
        builder.record_event(WARNING, "WorkersUnfinished", unfinished)
        message += f" {unfinished}"
    builder.transition(SUCCEEDED, message)
    builder.update_status(
        replica_statuses={
            role: replace(each.idle(), succeeded=each.succeeded + each.active)
            for role, each in counts.items()
        }
    )
