"""The node affinity that keeps a pod off banned nodes."""

from zlib import crc32

from torchrelay.model.meta import Manifest
from torchrelay.model.node import NAME_LABEL, name_label
from torchrelay.plan.types import NO_BANS, NodeBans

BANS_LABEL = "torchrelay/node-bans"

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def bans_mark(bans: NodeBans) -> str:
    """Return the value of BANS_LABEL, which tells whether a pod was made under these bans."""
    return "" if bans == NO_BANS else format(crc32(f"{bans.by_label}{bans.by_name}".encode()), "08x")


def keep_off(pod: Manifest, bans: NodeBans, *, is_required: bool) -> None:
    """Add the bans to the pod's affinity. Only a job that can lift them again may require them."""
    if bans == NO_BANS:
        return
    pod["metadata"]["labels"] = pod["metadata"]["labels"] | {BANS_LABEL: bans_mark(bans)}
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
