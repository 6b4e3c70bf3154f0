"""Tell a network partition between the operator and a job's agents from the loss of their nodes."""

from datetime import timedelta

from torchrelay.model.status import WARNING
from torchrelay.plan.objects.supervised import COORDINATOR_LABEL, coordinator_mark
from torchrelay.plan.supervised.departures import has_exited
from torchrelay.plan.supervised.group import Group
from torchrelay.wire import failures


def observe(group: Group) -> None:
    """Record whether the job is cut off. While it is, silence counts only for a node that is not Ready."""
    state, attempt = group.state, group.live_attempt
    # Once the training has broken off, there is nothing left to spare.
    is_training = (
        attempt is not None
        and attempt.stopped_at is None
        and not any(failures.has_failed(ending) for member in group.members for ending in member.endings)
    )
    if is_training and _are_most_silent(group):
        group.update(cut_off_since=state.cut_off_since or group.now)
        # An agent that is back with no news wakes no one.
        group.draft.due(group.now + timedelta(seconds=group.options.lost_after / 2))
        message = (
            "Most agents have fallen silent together, so training is left alone while their nodes are Ready; "
            f"check the network between the pods and {group.draft.site.coordinator}."
        )
        group.draft.tell(WARNING, "CoordinatorUnreachable", message, str(group.state.cut_off_since))
    elif state.cut_off_since:
        group.update(cut_off_since=None, reconnected_at=group.now if is_training else state.reconnected_at)


def _are_most_silent(group: Group) -> bool:
    """The silence of one node's agents is no sign of a partition, unless other jobs' are silent too."""
    mark = coordinator_mark(group.draft.site)
    pods = [
        pod
        for member in group.members
        if (pod := member.pod) and not (member.had_succeeded or has_exited(pod))
        if pod.metadata.labels.get(COORDINATOR_LABEL) == mark
    ]
    # Their last heartbeats were not at one moment, and all must be counted when the first is overdue.
    since = group.now - timedelta(seconds=group.options.lost_after / 2)
    silent = [pod for pod in pods if group.last_heard(pod) <= since]
    is_overdue = group.state.cut_off_since or any(map(group.is_silent, silent))
    is_widespread = group.draft.observed.is_cut_off or len({pod.spec.node_name for pod in silent}) > 1
    return bool(is_overdue) and is_widespread and 2 * len(silent) > len(pods)
