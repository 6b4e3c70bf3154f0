"""A suspended job has no pods, and its deadline does not run."""

from msgspec.structs import replace

from torchrelay.model.pod import PENDING, RUNNING, Pod
from torchrelay.model.status import NORMAL, SUSPENDED, SUSPENDED_WITH
from torchrelay.plan import conditions
from torchrelay.plan.builder import PlanBuilder

_MAX_TROUBLE = 400


def hold(draft: PlanBuilder) -> bool:
    """Whether the job must stay without pods."""
    job = draft.job
    moment = draft.now.isoformat()
    if job.suspended and not draft.status.holds(SUSPENDED):
        draft.announce(SUSPENDED, f"PyTorchJob {job.name} is suspended.{_trouble(draft)}", subject=moment)
    if not draft.status.holds(SUSPENDED):
        return False

    # Resuming waits for the old pods to go, so that their ends are never taken for failures.
    if job.suspended or not all(map(draft.is_dismissed, draft.observed.pods)):
        for child in draft.children:
            draft.delete(child)
        counts = draft.status.replica_statuses
        draft.update(
            replica_statuses={
                name: replace(each.idle(), active=_still_saving(draft, name)) for name, each in counts.items()
            }
        )
        return True

    message = f"PyTorchJob {job.name} is resumed."
    draft.status = conditions.leave_suspension(draft.status, draft.names.RESUMED_REASON, message, draft.now)
    draft.update(start_time=None, replica_statuses={})
    draft.tell(NORMAL, draft.names.RESUMED_REASON, message, moment)
    return False


def _trouble(draft: PlanBuilder) -> str:
    """Say why a pod has not started, since a queue evicts a job for that."""
    for _, pod in draft.members:
        for reason, message in pod.troubles() if pod.phase == PENDING else ():
            return f"{SUSPENDED_WITH}pod {pod.name}: {reason}: {' '.join(message.split())[:_MAX_TROUBLE]}"
    return ""


def _still_saving(draft: PlanBuilder, role_name: str) -> int:
    """A queue hands the quota on when no pod is active, and a supervised job may use its whole grace."""
    if not (draft.job.supervised and role_name in draft.job.roles):
        return 0
    labels = draft.names.role_labels(draft.job.name, role_name).items()
    return sum(
        pod.phase == RUNNING and labels <= pod.metadata.labels.items() and not is_overdue(draft, pod)
        for pod in draft.observed.pods
    )


def is_overdue(draft: PlanBuilder, pod: Pod) -> bool:
    """A pod on a dead node never ends. Its deletionTimestamp is the end of its grace."""
    return pod.metadata.deletion_timestamp is not None and draft.due(pod.metadata.deletion_timestamp)
