"""The node affinity that keeps a pod off banned nodes."""

from zlib import crc32

from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.node import NAME_LABEL, name_label
from torchrelay.model.patch import merge_patch
from torchrelay.plan.actions import NO_BANS, NodeBans

BANS_LABEL = "torchrelay/node-bans"
BANS_VARIABLE = "TORCHRELAY_AVOIDED_NODES"
"""Names the nodes that were banned in the job's own templates, for a queue to see."""
TEMPLATE_BANS_LABEL = "torchrelay/template-bans"

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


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
