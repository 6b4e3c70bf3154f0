"""The nodes that a job's new pods avoid: those that it has left, and those with other jobs' device faults.

A device fault is recorded on the Node, so it outlasts the job and the operator, and goes with the machine.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

from torchrelay.model.job import Replica
from torchrelay.model.node import (
    AVOID_UNTIL_ANNOTATION,
    DEVICE_FAULT_ANNOTATION,
    NAME_LABEL,
    DeviceFault,
    name_label,
)
from torchrelay.model.status import NORMAL
from torchrelay.model.supervision import Supervision
from torchrelay.plan.actions import CreatePod, NodeBans, PatchNode
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.types import Holds

MAX_NODES = 64
"""The most nodes under each kind of ban, so that a status and a pod stay small."""

_NO_STATE = Supervision()


def banned_nodes(builder: PlanBuilder) -> list[str]:
    """Return the nodes that the job avoids, in the order in which their bans would be lifted."""
    state = builder.status.supervision or _NO_STATE
    own_faults = sorted(state.faulty_nodes, key=state.faulty_nodes.__getitem__)
    return list(dict.fromkeys([*sorted(state.avoided_nodes), *_faulty_for_other_jobs(builder), *own_faults]))


def current(builder: PlanBuilder) -> NodeBans:
    banned, labelled = sorted(banned_nodes(builder)), builder.observed.nodes.labelled
    return NodeBans(
        by_label=tuple(node for node in banned if node in labelled),
        by_name=tuple(node for node in banned if node not in labelled),
    )


def create_pods(builder: PlanBuilder, wanted: Sequence[tuple[Replica, str]], holds: Holds) -> None:
    """Create the wanted pods that are not held, with the bans. Report any ban for another job's fault."""
    if not wanted:
        return
    bans = current(builder)
    builder.actions += [
        CreatePod(replica, name, bans) for replica, name in wanted if replica.role.name not in holds.roles
    ]
    if nodes := _faulty_for_other_jobs(builder):
        message = f"New pods keep off nodes on which another job had a device fault: {', '.join(nodes)}."
        builder.record_event(NORMAL, "NodeAvoided", message)


def record(builder: PlanBuilder) -> None:
    """Label the nodes that the job has left, and annotate them with its device faults for other jobs."""
    state, nodes = builder.status.supervision, builder.observed.nodes
    if not (state and nodes.may_patch):
        return
    for node in sorted({*state.avoided_nodes, *state.faulty_nodes} & nodes.created_at.keys()):
        labels = {} if node in nodes.labelled else {NAME_LABEL: name_label(node)}
        annotations = _unrecorded_fault(builder, node, state.faulty_nodes.get(node))
        if annotations or (labels and not builder.status.finished):
            builder.actions.append(PatchNode(node, labels, annotations))


def requeue_at_expiry(builder: PlanBuilder) -> None:
    """Plan again when the ban for another job's device fault expires."""
    for fault in builder.observed.nodes.device_faults.values():
        builder.requeue_at(_expiry(builder, fault))


def _expiry(builder: PlanBuilder, fault: DeviceFault) -> datetime:
    return min(fault.avoid_until, fault.at + timedelta(seconds=builder.config.device_fault_ttl))


def _faulty_for_other_jobs(builder: PlanBuilder) -> list[str]:
    """Return the nodes with another job's recent device fault, oldest first.

    They are at most half of the nodes: any script can report a fault, and a bad image does so everywhere.
    """
    state, nodes = builder.status.supervision or _NO_STATE, builder.observed.nodes
    recent = sorted(
        (fault.at, node)
        for node, fault in nodes.device_faults.items()
        if builder.now < _expiry(builder, fault)
    )
    limit = min(len(nodes.created_at) // 2, MAX_NODES)
    return [
        node
        for at, node in recent[max(len(recent) - limit, 0) :]
        if node not in state.faulty_nodes
        and not (node in state.allowed_nodes and state.allowed_nodes[node] >= at)
    ]


def _unrecorded_fault(builder: PlanBuilder, node: str, at: datetime | None) -> dict[str, str]:
    """Return the annotations that the node lacks for the job's fault. A node created since then gets none."""
    if at is None:
        return {}
    nodes, at = builder.observed.nodes, at.replace(microsecond=0)
    until, known = at + timedelta(seconds=builder.config.device_fault_ttl), nodes.device_faults.get(node)
    if until <= builder.now or nodes.created_at[node] > at or (known and known.at >= at):
        return {}
    times = {DEVICE_FAULT_ANNOTATION: at, AVOID_UNTIL_ANNOTATION: until}
    return {key: moment.strftime("%Y-%m-%dT%H:%M:%SZ") for key, moment in times.items()}
