"""A suspended job has no pods, and its deadline does not run."""

from torchrelay.dialects.kubeflow.names import RESUMED_REASON
from torchrelay.model.status import NORMAL, SUSPENDED, Event
from torchrelay.plan import conditions
from torchrelay.plan.draft import Draft


def hold(draft: Draft) -> bool:
    """Whether the job must stay without pods."""
    job = draft.job
    moment = draft.now.isoformat()
    if job.suspended and not draft.status.holds(SUSPENDED):
        draft.announce(SUSPENDED, f"PyTorchJob {job.name} is suspended.", subject=moment)
    if not draft.status.holds(SUSPENDED):
        return False

    # Resuming waits for the old pods to go, so that their ends are never taken for failures.
    if job.suspended or not all(map(draft.is_dismissed, draft.observed.pods)):
        for child in draft.children:
            draft.delete(child)
        counts = draft.status.replica_statuses
        draft.update(replica_statuses={name: each.idle() for name, each in counts.items()})
        return True

    message = f"PyTorchJob {job.name} is resumed."
    draft.status = conditions.leave_suspension(draft.status, RESUMED_REASON, message, draft.now)
    draft.update(start_time=None, replica_statuses={})
    draft.events.append(Event(type=NORMAL, reason=RESUMED_REASON, message=message, subject=moment))
    return False
