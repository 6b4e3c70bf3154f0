"""Derive the TrainJob's own status, which the SDK and Kueue read, from ours and from the pods."""

import math
from datetime import datetime, timedelta

from torchrelay.dialects import trainer
from torchrelay.model import status as states
from torchrelay.model.job import WORKER, Role
from torchrelay.model.meta import Manifest
from torchrelay.model.progress import TrainingProgress
from torchrelay.plan.actions import CreatePod, PatchJob
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.lifecycle import is_overdue
from torchrelay.plan.trainer import auxiliary

_MAX_METRICS = 256
_MAX_METRIC_LENGTH = 64


def publish(builder: PlanBuilder) -> None:
    """Write the status if it has changed."""
    published = builder.job.published_status
    wanted: Manifest = {
        "conditions": _conditions(builder) or None,
        "jobsStatus": _jobs_status(builder) or published.get("jobsStatus"),
        "trainerStatus": _trainer_status(builder, published.get("trainerStatus")),
    }
    if not builder.config.local and any(published.get(key) != value for key, value in wanted.items()):
        # A merge patch keeps what it does not name.
        stale = dict.fromkeys(published.get("trainerStatus", ()))
        progress = wanted["trainerStatus"] and stale | wanted["trainerStatus"]
        builder.actions.append(PatchJob({"status": wanted | {"trainerStatus": progress}}))


def refusal(problem: str, now: datetime) -> Manifest:
    """Return the status of a TrainJob for which no PyTorchJob can be created."""
    return {"conditions": [_condition("Failed", trainer.INVALID_REASON, problem, now)]}


def _conditions(builder: PlanBuilder) -> list[Manifest]:
    """Return one condition at most. While the job runs it has none, or the SDK would read it as Created."""
    status, current = builder.status, builder.status.current
    if current is None or _is_winding_down(builder):
        return []
    since = current.last_transition_time or builder.now
    if status.holds(states.SUCCEEDED):
        return [_condition("Complete", "AllJobsCompleted", "The job has succeeded.", since)]
    if status.holds(states.FAILED):
        if not status.failure:
            return [_condition("Failed", trainer.INVALID_REASON, current.message, since)]
        reason = "DeadlineExceeded" if status.failure.reason == states.DEADLINE_EXCEEDED else "FailedJobs"
        return [_condition("Failed", reason, f"The job has failed: {status.failure.message}.", since)]
    if status.holds(states.SUSPENDED):
        return [_condition("Suspended", "Suspended", "The job is suspended.", since)]
    return []


def _is_winding_down(builder: PlanBuilder) -> bool:
    """Return whether a finished job's pods are still ending, for no longer than their grace period.

    Its end is not published until then, since Kueue gives the quota away as soon as it is.
    """
    finished_at, published = builder.status.finished_at, builder.job.published_status.get("conditions", ())
    if finished_at is None or any(each.get("type") in ("Complete", "Failed") for each in published):
        return False
    deadline = finished_at + timedelta(seconds=builder.job.save_grace)
    pods = (*builder.observed.pods, *builder.unranked_pods)
    if builder.has_passed(deadline) or all(pod.ended or pod.is_cut_off for pod in pods):
        return False
    builder.requeue_at(deadline)
    return True


def _condition(kind: str, reason: str, message: str, since: datetime) -> Manifest:
    return {
        "type": kind,
        "status": "True",
        "reason": reason,
        "message": message,
        "lastTransitionTime": _time(since),
    }


def _jobs_status(builder: PlanBuilder) -> list[Manifest]:
    job = builder.job
    roles = {role.key: role for role in job.all_roles}
    return [_job_status(builder, roles[name]) for name in job.trainer.jobs] if job.trainer else []


def _job_status(builder: PlanBuilder, role: Role) -> Manifest:
    """Count one replicated job.

    It is active until its last pod has ended, saving included, since Kueue then gives its quota away.
    """
    status = builder.status
    is_wanted = any(isinstance(each, CreatePod) and each.replica.role is role for each in builder.actions)
    is_active = is_wanted or any(
        not (pod.ended or is_overdue(builder, pod)) for pod in auxiliary.pods_of(builder, role)
    )
    if role.name == WORKER and _is_winding_down(builder):
        succeeded = failed = False
    elif role.name == WORKER:
        is_others_fault = any(
            auxiliary.has_failed(builder, each) for each in builder.job.auxiliary_roles.values()
        )
        succeeded, failed = (
            status.holds(states.SUCCEEDED),
            status.holds(states.FAILED) and not is_others_fault,
        )
    else:
        succeeded, failed = auxiliary.has_completed(builder, role), auxiliary.has_failed(builder, role)
    counts = {
        "ready": is_active and not succeeded and auxiliary.is_ready(builder, role),
        "succeeded": succeeded,
        "failed": failed,
        "active": is_active,
        "suspended": status.holds(states.SUSPENDED) and not succeeded,
    }
    for pod in auxiliary.pods_of(builder, role):
        builder.requeue_at(pod.metadata.deletion_timestamp)
    return {"name": role.key} | {state: int(holds) for state, holds in counts.items()}


def _trainer_status(builder: PlanBuilder, published: Manifest | None) -> Manifest | None:
    progress = builder.status.supervision_state.progress
    if progress is None or progress.step is None:
        return published
    fields: Manifest = {"metrics": _metrics(progress)}
    if builder.status.holds(states.SUCCEEDED):
        fields |= {"progressPercentage": 100, "estimatedRemainingSeconds": 0}
    elif progress.percent is not None:
        fields["progressPercentage"] = max(0, int(progress.percent))
        if progress.seconds_left is not None and builder.status.holds(states.RUNNING):
            fields["estimatedRemainingSeconds"] = min(math.ceil(progress.seconds_left), 2**31 - 1)
    if published and published == fields | {"lastUpdatedTime": published.get("lastUpdatedTime")}:
        return published
    return fields | {"lastUpdatedTime": _time(builder.now)}


def _metrics(progress: TrainingProgress) -> list[Manifest]:
    values = {"step": str(progress.step)}
    if progress.steps_per_second is not None:
        values["steps_per_second"] = f"{progress.steps_per_second:.4g}"
    values |= {name: points.rpartition(":")[2] for name, points in sorted(progress.series.items())}
    metrics = [
        {"name": name[:_MAX_METRIC_LENGTH], "value": value[:_MAX_METRIC_LENGTH]}
        for name, value in values.items()
        if name and value
    ]
    return metrics[:_MAX_METRICS]


def _time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
