"""Whether a pod could ever run on a node, by the scheduler's own rules."""

from collections import defaultdict
from fractions import Fraction

from torchrelay.explain.facts import ObservedNode, Taint
from torchrelay.model.meta import Manifest
from torchrelay.model.units import parse_quantity


def amounts(spec: Manifest, side: str = "requests") -> dict[str, Fraction]:
    """Return a pod's total requests or limits. A limit stands in for a missing request."""
    lasting, peak = defaultdict[str, Fraction](Fraction), defaultdict[str, Fraction](Fraction)
    for field in ("containers", "initContainers"):
        for container in spec.get(field, ()):
            given = container.get("resources", {})
            for name, amount in (given.get("limits", {}) | given.get(side, {})).items():
                if field == "containers" or container.get("restartPolicy") == "Always":
                    lasting[name] += parse_quantity(amount)
                else:
                    peak[name] = max(peak[name], parse_quantity(amount))
    return {name: max(lasting[name], peak[name]) for name in sorted({*lasting, *peak})}


def allocatable(node: ObservedNode, resource: str) -> Fraction:
    return parse_quantity(node.allocatable.get(resource, "0"))


def has_labels(node: ObservedNode, spec: Manifest) -> bool:
    return bool(spec.get("nodeSelector", {}).items() <= node.labels.items())


def affinity_terms(spec: Manifest) -> list[Manifest]:
    of_nodes = spec.get("affinity", {}).get("nodeAffinity", {})
    return list(
        of_nodes.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
    )


def meets_affinity(node: ObservedNode, spec: Manifest) -> bool:
    terms = affinity_terms(spec)
    return not terms or any(
        all(_holds(rule, node.labels) for rule in term.get("matchExpressions", ()))
        and all(_holds(rule, {"metadata.name": node.name}) for rule in term.get("matchFields", ()))
        for term in terms
    )


def untolerated(node: ObservedNode, spec: Manifest) -> list[Taint]:
    """Return the node's taints that keep the pod off it."""
    tolerations = spec.get("tolerations", ())
    return [
        taint
        for taint in node.taints
        if taint.effect != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in tolerations)
    ]


def _tolerates(toleration: Manifest, taint: Taint) -> bool:
    return (
        toleration.get("effect", "") in ("", taint.effect)
        and toleration.get("key", "") in ("", taint.key)
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
    )


def _holds(rule: Manifest, labels: dict[str, str]) -> bool:
    value, operator, values = labels.get(rule["key"]), str(rule["operator"]), rule.get("values", ())
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0
