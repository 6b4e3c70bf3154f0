"""The nodes that a job's new pods avoid, and the node affinity that keeps the pods off them.

A job avoids the nodes that it has left, and those with other jobs' device faults. A device fault is recorded
on the Node, so it outlasts the job and the operator, and goes with the machine.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from zlib import crc32

from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.model.node import (
    AVOID_UNTIL_ANNOTATION,
    DEVICE_FAULT_ANNOTATION,
    NAME_LABEL,
    DeviceFault,
    name_label,
)
from torchrelay.model.patch import merge_patch
from torchrelay.model.status import NORMAL
from torchrelay.plan.actions import NO_BANS, CreatePod, NodeBans, PatchNode
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.types import Deferrals

MAX_NODES = 64
"""The most nodes under each kind of ban, so that a status and a pod stay small."""

BANS_LABEL = "torchrelay/node-bans"
BANS_VARIABLE = "TORCHRELAY_AVOIDED_NODES"
"""Names the nodes that were banned in the job's own templates, for a queue to see."""
TEMPLATE_BANS_LABEL = "torchrelay/template-bans"

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def banned_nodes(builder: PlanBuilder) -> list[str]:
    """Return the nodes that the job avoids, in the order in which their bans would be lifted."""
    state = builder.status.supervision_state
    own_faults = sorted(state.faulty_nodes, key=state.faulty_nodes.__getitem__)
    return list(dict.fromkeys([*sorted(state.avoided_nodes), *_faulty_for_other_jobs(builder), *own_faults]))


def current(builder: PlanBuilder) -> NodeBans:
    banned, labelled = sorted(banned_nodes(builder)), builder.observed.nodes.labelled
    return NodeBans(
        by_label=tuple(node for node in banned if node in labelled),
        by_name=tuple(node for node in banned if node not in labelled),
    )


def create_pods(builder: PlanBuilder, wanted: Sequence[tuple[Replica, str]], deferrals: Deferrals) -> None:
    """Create the wanted pods that are not held, with the bans. Report any ban for another job's fault."""
    if not wanted:
        return
    bans = current(builder)
    builder.actions += [
        CreatePod(replica, name, bans) for replica, name in wanted if replica.role.name not in deferrals.roles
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
    state, nodes = builder.status.supervision_state, builder.observed.nodes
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


def bans_digest(bans: NodeBans) -> str:
    """Return the value of BANS_LABEL, which shows whether a pod was created with these bans."""
    return "" if bans == NO_BANS else format(crc32(f"{bans.by_label}{bans.by_name}".encode()), "08x")


def template_bans(job: Job) -> list[str]:
    variables = job.chief.role.main_container.get("env", ())
    return [
        node
        for each in variables
        if each["name"] == BANS_VARIABLE
        for node in each.get("value", "").split(",")
    ]


def template_bans_digest(job: Job) -> str:
    """Return the value of TEMPLATE_BANS_LABEL, which shows whether a pod has the current template's bans."""
    return bans_digest(NodeBans(by_name=tuple(template_bans(job))))


def without_bans(spec: Manifest, nodes: list[str]) -> Manifest:
    """Return a pod's spec without the required rules that `add_bans` added for these nodes."""
    of_nodes = spec.get("affinity", {}).get("nodeAffinity", {})
    if not (nodes and _REQUIRED in of_nodes):
        return spec
    by_name = _with_bans({}, NodeBans(by_name=tuple(nodes)))["matchFields"]
    terms = []
    for term in of_nodes[_REQUIRED]["nodeSelectorTerms"]:
        own = {
            kind: [rule for rule in rules if rule["key"] != NAME_LABEL and rule not in by_name]
            for kind, rules in term.items()
        }
        if any(own.values()):
            terms.append({kind: rules for kind, rules in own.items() if rules})
    required = {"nodeSelectorTerms": terms} if terms else None
    return dict(merge_patch(spec, {"affinity": {"nodeAffinity": {_REQUIRED: required}}}))


def add_bans(pod: Manifest, bans: NodeBans, *, is_required: bool) -> None:
    """Add the bans to the pod's affinity. Only a job that can lift them again may require them."""
    if bans == NO_BANS:
        return
    pod["metadata"]["labels"] = pod["metadata"]["labels"] | {BANS_LABEL: bans_digest(bans)}
    if pod["spec"].get("nodeName"):  # A kubelet would reject a pod that is both pinned to it and kept off it.
        return
    affinity = pod["spec"].get("affinity", {})
    of_nodes = affinity.get("nodeAffinity", {})
    added: Manifest
    if is_required:  # Terms are alternatives, so each of the user's gets the rules.
        terms = of_nodes.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
        added = {_REQUIRED: {"nodeSelectorTerms": [_with_bans(term, bans) for term in terms]}}
    else:
        added = {
            _PREFERRED: [*of_nodes.get(_PREFERRED, ()), {"weight": 100, "preference": _with_bans({}, bans)}]
        }
    pod["spec"]["affinity"] = affinity | {"nodeAffinity": of_nodes | added}


def _with_bans(term: Manifest, bans: NodeBans) -> Manifest:
    """Return the term with the bans' rules. A field's rule can name only one node."""
    by_label = {"key": NAME_LABEL, "operator": "NotIn", "values": [*map(name_label, bans.by_label)]}
    rules = {
        "matchExpressions": [by_label] if bans.by_label else [],
        "matchFields": [
            {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in bans.by_name
        ],
    }
    return term | {kind: [*term.get(kind, ()), *added] for kind, added in rules.items() if added}
