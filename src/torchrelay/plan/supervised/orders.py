"""What each agent is to do. It follows from the status alone, so no agent hears of what is not stored."""

from dataclasses import replace

from torchrelay.model.status import SUCCEEDED
from torchrelay.model.supervision import Attempt
from torchrelay.plan.draft import pod_key
from torchrelay.plan.supervised import handover
from torchrelay.plan.supervised.group import Group
from torchrelay.wire.messages import Assignment, Order

_DISMISSED_CODE = 143


def orders(group: Group) -> dict[str, Order]:
    """By pod UID, for the agents that have been heard."""
    attempt, status = group.state.attempt, group.draft.status
    of_members = _orders_of_members(group, attempt) if attempt else {}
    found = {}
    for pod in group.pods:
        if contact := group.contact(pod):
            # One that is in no attempt, or was cut off in an earlier one, stops whatever it has.
            order = of_members.get(pod_key(pod)) or Order(contact.report.attempt)
            if group.draft.is_dismissed(pod) and not (order.linger_seconds and not status.finished):
                order = replace(order, assignment=None, exit_code=_DISMISSED_CODE)
            elif status.finished:
                order = replace(order, assignment=None, exit_code=0 if status.holds(SUCCEEDED) else 1)
            found[pod.metadata.uid] = replace(order, heartbeat_seconds=group.heartbeat_seconds)
    return found


def _orders_of_members(group: Group, attempt: Attempt) -> dict[str, Order]:
    members = attempt.ranks_by_member
    if attempt.stopped_at or attempt.ended_at:
        grace = 0 if attempt.ended_at else attempt.grace_seconds
        return dict.fromkeys(members, Order(attempt.number, grace_seconds=grace))
    last_cause = group.state.last_cause
    first = Assignment(
        first_rank=0,
        world_size=attempt.world_size,
        pod_rank=0,
        pods=len(members),
        master_host=attempt.master_host,
        master_port=attempt.master_port,
        max_restarts=group.job.retry_limit,
        reason=last_cause.message if last_cause else "",
    )
    return {
        key: Order(
            attempt.number,
            replace(first, first_rank=member.ranks[0], pod_rank=pod_rank),
            dump_stacks=group.draft.wants_stacks,
            linger_seconds=handover.allowance(group) if attempt.handover_until else 0,
        )
        for pod_rank, (key, member) in enumerate(zip(members, group.members, strict=True))
    }
