"""The order for each agent. Orders follow from the status, so no agent hears of what is not stored."""

from dataclasses import replace

import msgspec

from torchrelay.model.status import SUCCEEDED
from torchrelay.model.supervision import Attempt
from torchrelay.plan.builder import pod_key
from torchrelay.plan.supervised import handover, hangs, snapshots
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.protocol.messages import Assignment, Order, status_digest

_SIGTERM_EXIT_CODE = 143


def agent_orders(group: Group, *, dump_stacks: bool) -> dict[str, Order]:
    """Return the order for each agent that has reported, by pod UID."""
    attempt, status = group.state.attempt, group.builder.status
    of_members = _orders_of_members(group, attempt, dump_stacks) if attempt else {}
    found, interval, is_finished = {}, group.heartbeat_seconds, status.finished
    for pod in group.pods:
        if contact := group.contact(pod):
            # An agent that is in no attempt, or was cut off in an earlier one, stops any ranks that it has.
            order = of_members.get(pod_key(pod)) or Order(contact.report.attempt, heartbeat_seconds=interval)
            if group.builder.is_marked(pod) and not (order.linger_seconds and not is_finished):
                order = replace(order, assignment=None, exit_code=_SIGTERM_EXIT_CODE)
            elif is_finished:
                order = replace(order, assignment=None, exit_code=0 if status.holds(SUCCEEDED) else 1)
            found[pod.metadata.uid] = order
    if writer := _status_writer(group):
        text = msgspec.json.encode(status).decode()
        if status_digest(text) != group.builder.observed.agents[writer].report.status_digest:
            found[writer] = replace(found[writer], status=text)
    return found


def _status_writer(group: Group) -> str:
    """Return the UID of the pod that is to write the status to the job's record, if any.

    A local job's is written as the job is deleted.
    """
    able = (
        (pod.name, pod.metadata.uid)
        for pod in (() if group.builder.config.local else group.pods)
        if (contact := group.contact(pod)) and contact.report.status_digest is not None
        if contact.connected and not group.is_silent(pod)
    )
    return min(able, default=("", ""))[1]


def _orders_of_members(group: Group, attempt: Attempt, dump_stacks: bool) -> dict[str, Order]:
    members, interval = attempt.ranks_by_member, group.heartbeat_seconds
    if not group.is_training:
        grace = attempt.grace_seconds if group.phase is Phase.STOPPING else 0
        suffices = bool(grace) and handover.snapshot_suffices(group)
        stop = Order(
            attempt.number, grace_seconds=grace, snapshot_suffices=suffices, heartbeat_seconds=interval
        )
        return dict.fromkeys(members, stop)
    job, hooks, last_cause = group.job, group.builder.hooks, group.state.last_cause
    world_size, reason = attempt.world_size, last_cause.message if last_cause else ""
    if group.state.pending_failure:
        reason += f"; {snapshots.FINAL_SAVE.message}"
    linger = hooks.linger_seconds(group)
    if linger is None:
        linger = handover.allowance(group) if group.phase is Phase.HANDOVER else 0
    addresses = [hooks.master_address(group, attempt, pod_rank) for pod_rank in (0, 1)]
    found, created_at, training_since = {}, job.metadata.creation_timestamp, group.state.training_since
    takes_snapshots, probes = snapshots.are_allowed(group), _probes(group)
    for pod_rank, (key, member) in enumerate(zip(members, group.members, strict=True)):
        host, port = addresses[pod_rank > 0]
        assignment = Assignment(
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
            takes_snapshots=takes_snapshots,
            discard_snapshots=group.state.discard_snapshots,
            has_unsaved_snapshot=bool(group.state.snapshot_step),
            stops_at_once=bool(group.state.pending_failure),
            node=member.pod.spec.node_name if member.pod else "",
            probed_pods=probes.get(pod_rank, {}),
        )
        found[key] = Order(
            attempt.number,
            assignment,
            dump_stacks=dump_stacks,
            linger_seconds=linger,
            heartbeat_seconds=interval,
            warning="" if pod_rank else hangs.timeout_warning(group),
        )
    return found


def _probes(group: Group) -> dict[int, dict[str, str]]:
    """Return whom each member probes. The nodes form a ring, and the first pod of each probes two others."""
    first: dict[str, tuple[int, str]] = {}
    for pod_rank, member in enumerate(group.members):
        if member.pod and member.pod.status.pod_ip:
            first.setdefault(member.pod.spec.node_name, (pod_rank, member.pod.status.pod_ip))
    nodes = list(first)
    return {
        first[node][0]: {other: first[other][1] for other in (before, after) if other != node}
        for before, node, after in zip(nodes[-1:] + nodes[:-1], nodes, nodes[1:] + nodes[:1], strict=True)
    }
