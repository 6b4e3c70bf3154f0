"""What each agent is to do. It follows from the status alone, so no agent hears of what is not stored."""

from dataclasses import replace

from torchrelay.model.status import SUCCEEDED
from torchrelay.model.supervision import Attempt
from torchrelay.plan.builder import pod_key
from torchrelay.plan.render.kubedl import master_address
from torchrelay.plan.supervised import handover, hangs
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.messages import Assignment, Order

_SIGTERM_EXIT_CODE = 143


def orders(group: Group) -> dict[str, Order]:
    """By pod UID, for the agents that have been heard."""
    attempt, status = group.state.attempt, group.builder.status
    of_members = _orders_of_members(group, attempt) if attempt else {}
    found, beat, is_finished = {}, group.heartbeat_seconds, status.finished
    for pod in group.pods:
        if contact := group.contact(pod):
            # One that is in no attempt, or was cut off in an earlier one, stops whatever it has.
            order = of_members.get(pod_key(pod)) or Order(contact.report.attempt, heartbeat_seconds=beat)
            if group.builder.is_marked(pod) and not (order.linger_seconds and not is_finished):
                order = replace(order, assignment=None, exit_code=_SIGTERM_EXIT_CODE)
            elif is_finished:
                order = replace(order, assignment=None, exit_code=0 if status.holds(SUCCEEDED) else 1)
            found[pod.metadata.uid] = order
    return found


def _orders_of_members(group: Group, attempt: Attempt) -> dict[str, Order]:
    members, beat = attempt.ranks_by_member, group.heartbeat_seconds
    if attempt.stopped_at or attempt.ended_at:
        grace = 0 if attempt.ended_at else attempt.grace_seconds
        return dict.fromkeys(members, Order(attempt.number, grace_seconds=grace, heartbeat_seconds=beat))
    job, last_cause = group.job, group.state.last_cause
    world_size, reason = attempt.world_size, last_cause.message if last_cause else ""
    linger = handover.allowance(group) if attempt.handover_until else 0
    addresses = [(attempt.master_host, attempt.master_port)] * 2
    if job.ai_master:
        # KubeDL's environment holds, and the AIMaster has until the deadline to have the ranks save.
        addresses = [
            master_address(job, job.chief._replace(rank=rank), group.builder.config) for rank in (0, 1)
        ]
        linger = (
            job.save_grace
            if group.builder.status.checkpoint and not group.builder.status.checkpoint.published
            else 0
        )
    found, created_at, training_since = {}, job.metadata.creation_timestamp, group.state.training_since
    for pod_rank, (key, member) in enumerate(zip(members, group.members, strict=True)):
        host, port = addresses[pod_rank > 0]
        place = Assignment(
            member.ranks[0],
            world_size,
            pod_rank,
            len(members),
            host,
            port,
            job.retry_limit,
            reason,
            attempt.step_to_beat,
            created_at=created_at.timestamp() if created_at else 0,
            training_since=training_since.timestamp() if training_since else None,
            reported_saves=group.state.saved_step is not None,
        )
        found[key] = Order(
            attempt.number,
            place,
            dump_stacks=group.builder.wants_stacks,
            linger_seconds=linger,
            heartbeat_seconds=beat,
            warning="" if pod_rank else hangs.timeout_warning(group),
        )
    return found
