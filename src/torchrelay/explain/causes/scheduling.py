"""Rules for a pod that is not scheduled.

The scheduler lists each node's first objection, so most of its message is about irrelevant nodes. The nodes
themselves show which objection counts. If they cannot be read, the one that the scheduler checks last is
taken.
"""

import re
from fractions import Fraction

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import admission, startup
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, ObservedNode, Taint, latest
from torchrelay.explain.pod_selection import is_unplaced
from torchrelay.model.job import POD_GROUP_LABEL, pod_resources
from torchrelay.model.meta import Manifest, as_selector
from torchrelay.model.pod import Pod
from torchrelay.model.safe_text import count, short_list
from torchrelay.model.units import format_quantity, parse_quantity

_SCHEDULER_SECONDS = 10
_GANG_LABELS = {POD_GROUP_LABEL, "pod-group.scheduling.sigs.k8s.io/name"}
_CORDON = "node.kubernetes.io/unschedulable"
_UNHEALTHY = re.compile(r"node\.kubernetes\.io/(not-ready|unreachable|\w+-pressure|network-unavailable)")
_CONTROL_PLANE = re.compile(r"node-role\.kubernetes\.io/(control-plane|master)|CriticalAddonsOnly")
_GPU = re.compile(r"[\w.-]+/(gpu|mig-)[\w.-]*")
_FLAGS = {"cpu": "--cpu", "memory": "--memory", "nvidia.com/gpu": "--gpus"}
_USUAL = re.compile(r"untolerated taint|node affinity/selector|were unschedulable|\[NodeAffinity]")


def unplaced(facts: Facts) -> Finding | None:
    pod = facts.suspect
    if pod is None or not is_unplaced(pod) or facts.local:
        return None
    condition = pod.condition("PodScheduled", "False")
    if condition is None:
        return _no_scheduler(facts, pod)
    if condition.reason == "SchedulingGated":
        return admission.gated(facts)
    message = condition.message.partition(" preemption:")[0].removesuffix(" no new claims to deallocate,")
    finding = (
        startup.unusable_claim(facts, message)
        or (_by_nodes(facts, facts.nodes, message) if facts.nodes is not None else None)
        or _by_message(facts, message)
    )
    waiting, age = sum(map(is_unplaced, facts.pods)), facts.ago(pod.metadata.creation_timestamp)
    finding = finding._replace(pod=pod.name).with_evidence(
        f"Pods with no node: {waiting} of {len(facts.pods)}, for {age}",
        f"The scheduler: {message}",
    )
    scaling = latest(facts.pod_events, "TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp", "Nominated")
    if scaling and not scaling.is_warning and scaling.reason != "NotTriggerScaleUp":
        finding = finding._replace(verdict=kinds.WAITING, advice="wait for the node that is being added")
    return finding.with_evidence(f"The autoscaler: {scaling.message}" if scaling else "")


def _no_scheduler(facts: Facts, pod: Pod) -> Finding | None:
    """Explain a pod that no scheduler has reported on.

    A gang scheduler is silent while it gathers members.
    """
    if facts.seconds_since(pod.metadata.creation_timestamp) < _SCHEDULER_SECONDS:
        return None
    scheduler = facts.spec.get("schedulerName", "default-scheduler")
    silence = f"Scheduler {scheduler} has said nothing of pod {pod.name} in "
    silence += facts.ago(pod.metadata.creation_timestamp)
    if facts.gangs or _GANG_LABELS & pod.metadata.labels.keys():
        return admission.incomplete_gang(facts).with_evidence(silence)
    return Finding(
        kinds.NO_SCHEDULER,
        f"no scheduler named {scheduler} has looked at its pods",
        (silence,),
        "correct or drop --scheduler, or ask the administrator whether that scheduler runs",
        subject=scheduler,
        pod=pod.name,
    )


def _by_nodes(facts: Facts, nodes: tuple[ObservedNode, ...], message: str) -> Finding | None:
    """Explain from the nodes why none takes the pod. Return None if they do not show it."""
    spec = facts.spec
    labelled = [node for node in nodes if _has_labels(node, spec)]
    candidates = [node for node in labelled if _meets_affinity(node, spec)]
    if not candidates:
        return _selector(spec, nodes, by_affinity=bool(labelled)) if nodes else None
    candidates = [node for node in candidates if not _is_control_plane(node, spec)] or candidates
    needs = pod_resources(spec)
    for resource in sorted(needs, key=lambda each: not _GPU.fullmatch(each)):
        largest = max(_allocatable(node, resource) for node in candidates)
        if largest < needs[resource]:
            return _too_large(resource, needs[resource], largest)
        candidates = [node for node in candidates if _allocatable(node, resource) >= needs[resource]]
    barred = {node.name: taints for node in candidates if (taints := _untolerated(node, spec))}
    if len(barred) == len(candidates):
        closest = min(barred.values(), key=len)
        finding = _tainted(closest, [name for name, taints in barred.items() if taints == closest])
        return finding.with_evidence(f"Nodes that would fit it: {short_list(barred)}")
    resource = _insufficient_resource(message) or ""
    if not needs.get(resource):
        return None
    usable = [node for node in candidates if node.name not in barred]
    capacity = sum(_allocatable(node, resource) // needs[resource] for node in usable)
    total = _amount(resource, sum((_allocatable(node, resource) for node in usable), Fraction()))
    finding = _no_free_capacity(facts, resource, capacity).with_evidence(
        f"It may use {count(len(usable), 'node')}, with {total} in all: "
        f"room for {count(capacity, 'such pod')}"
    )
    names = (_format_taint(taint) for taints in barred.values() for taint in taints)
    return finding.with_evidence(
        f"Taints keep it off {short_list(barred)}: {short_list(names)}" if barred else ""
    )


def _by_message(facts: Facts, message: str) -> Finding:
    """Explain from the scheduler's message alone."""
    spec = facts.spec
    objections = re.split(r", (?=\d+ )", message.partition("available: ")[2].rstrip(". "))
    taints = [
        Taint(key=key, value=value, effect="")
        for key, value in re.findall(r"untolerated taint \{([^:]+): ?([^}]*)}", message)
        if not _CONTROL_PLANE.fullmatch(key)
    ]
    resource = _insufficient_resource(message)
    # A node that is set aside tends to have one name in its label and its taint. Newer schedulers name none.
    wanted = {*spec.get("nodeSelector", ()), *pod_resources(spec)}
    related = [each for each in taints if each.key in wanted]
    if related and (resource is None or _GPU.fullmatch(resource)):
        return _tainted(related[:1], [])
    if resource:
        hint = "Some nodes have taints that it does not tolerate; those that it needs may be among them"
        return _no_free_capacity(facts, resource, None).with_evidence(
            hint if taints or "taint(s)" in message else ""
        )
    if re.search(r"(?i)gang|pod ?group|sibling pods|can possibly be ass", message):
        return admission.incomplete_gang(facts)
    other = next((each for each in objections if not _USUAL.search(each)), None)
    if other is None and re.search(r"affinity/selector|\[NodeAffinity]", message):
        finding = _selector(spec, (), by_affinity=not spec.get("nodeSelector"))
        if taints or "taint(s)" in message or "were unschedulable" in message:
            advice = f"{finding.advice}; a tainted one needs --toleration"
            return finding._replace(cause=f"{finding.cause}, unless it is tainted or cordoned", advice=advice)
        return finding
    if other is None and "were unschedulable" in message:
        return _tainted([Taint(key=_CORDON, effect="")], [])
    if other is None and taints:
        return _tainted(taints[:1], [])
    return Finding(
        kinds.TAINT if other is None else kinds.UNSCHEDULABLE,
        f"no node takes its pods: {other or message.rstrip('. ')}",
        advice="add --toleration for the taint" if other is None else "change what the scheduler objects to",
        command=facts.kubectl("describe", "pod", facts.suspect.name if facts.suspect else ""),
    )


def _insufficient_resource(message: str) -> str | None:
    """Return the insufficient resource. Of several, prefer GPUs: the jobs that hold them use up the rest."""
    resources = [each.rstrip(".") for each in re.findall(r"Insufficient ([\w./-]+)", message)]
    return min(resources, key=lambda each: not _GPU.fullmatch(each), default=None)


def _is_control_plane(node: ObservedNode, spec: Manifest) -> bool:
    return any(_CONTROL_PLANE.fullmatch(each.key) for each in _untolerated(node, spec))


def _selector(spec: Manifest, nodes: tuple[ObservedNode, ...], *, by_affinity: bool) -> Finding:
    if by_affinity:
        rules = [
            " ".join([rule["key"], rule["operator"], ",".join(rule.get("values", ()))]).strip()
            for term in _affinity_terms(spec)
            for rule in (*term.get("matchExpressions", ()), *term.get("matchFields", ()))
        ]
        cause = f"no node meets its node affinity ({short_list(rules)})"
        advice = "correct affinity.nodeAffinity in its template, or label a node"
        return Finding(kinds.SELECTOR, cause, (), advice, ("kubectl", "get", "nodes", "--show-labels"))
    labels = spec.get("nodeSelector", {})
    found = {key: sorted({node.labels[key] for node in nodes if key in node.labels}) for key in labels}
    evidence = [
        f"Nodes have {key}={short_list(values, 5)}" if values else f"No node has a label {key}"
        for key, values in found.items()
        if nodes and labels[key] not in values
    ]
    return Finding(
        kinds.SELECTOR,
        f"no node has the label{'s' * (len(labels) > 1)} {as_selector(labels)}",
        tuple(evidence[:2]),
        "start it again with another --selector, or label a node",
        ("kubectl", "get", "nodes", "-L", ",".join(labels)),
        subject=as_selector(labels),
    )


def _tainted(taints: list[Taint], nodes: list[str]) -> Finding:
    """Explain untolerated taints. For a cordon or an unhealthy node, do not advise a toleration."""
    where = "the nodes that it fits"
    if unhealthy := next(filter(None, (_UNHEALTHY.fullmatch(each.key) for each in taints)), None):
        advice = "wait for them, or ask the administrator"
        command = ("kubectl", "describe", "node", nodes[0]) if nodes else ("kubectl", "get", "nodes")
        return Finding(kinds.LOST_NODE, f"{where} are unhealthy ({unhealthy[1]})", (), advice, command)
    if any(each.key == _CORDON for each in taints):
        advice = "wait for the maintenance to end, or ask the administrator to uncordon one"
        command = ("kubectl", "uncordon", nodes[0]) if nodes else ("kubectl", "get", "nodes")
        return Finding(kinds.CORDONED, f"{where} are cordoned", (), advice, command)
    names = [_format_taint(each) for each in taints]
    return Finding(
        kinds.TAINT,
        f"{where} have the taint{'s' * (len(names) > 1)} {short_list(names)}, which it does not tolerate",
        advice=f"if they are meant for it, start it again with --toleration {' --toleration '.join(names)}",
        subject=names[0],
    )


def _too_large(resource: str, need: Fraction, largest: Fraction) -> Finding:
    asks, flag = f"each pod asks for {_amount(resource, need)}", _FLAGS.get(resource, "--device")
    if largest:
        cause = f"{asks}, and the largest node that it may use has {_amount(resource, largest)}"
        advice = f"start it again with a lower {flag}, and more --workers if need be"
    else:
        cause = f"{asks}, and no node that it may use has any"
        advice = f"drop {flag}, choose other nodes with --selector, or have the device plugin checked"
    return _shortage(resource, cause, advice)


def _no_free_capacity(facts: Facts, resource: str, capacity: int | None) -> Finding:
    need, job = pod_resources(facts.spec).get(resource), facts.job
    asks = _amount(resource, need) if need else resource
    fewest = job.smallest_size if job.supervised else job.size
    if capacity is not None and capacity < fewest:
        cause = (
            f"it needs {fewest} pods of {asks}, and its nodes have room for only {capacity} even when empty"
        )
        advice = f"start it again with --workers {capacity}; 'run --workers {capacity}:{job.size}' can grow"
    else:
        cause = f"no node that it may use has {asks} free"
        advice = f"wait for other jobs to end, or ask for less with {_FLAGS.get(resource, '--device')}"
    return _shortage(resource, cause, advice)


def _shortage(resource: str, cause: str, advice: str) -> Finding:
    kind = kinds.TOO_FEW_GPUS if _GPU.fullmatch(resource) else kinds.TOO_FEW_RESOURCES
    is_nvidia = _FLAGS.get(resource) == "--gpus"
    command = ("torchrelay", "top", "node", "--details") if is_nvidia else ("kubectl", "describe", "nodes")
    return Finding(kind, cause, (), advice, command, subject=resource)


def _amount(resource: str, amount: Fraction) -> str:
    if resource == "memory":
        return f"{round(float(amount / 2**30), 2):g}Gi of memory"
    noun = {"cpu": "CPU", "nvidia.com/gpu": "GPU"}.get(resource)
    return (
        f"{float(amount):g} {noun}{'s' * (amount != 1)}" if noun else f"{format_quantity(amount)} {resource}"
    )


def _format_taint(taint: Taint) -> str:
    """Format a taint as --toleration takes it."""
    return taint.key + (taint.value and f"={taint.value}") + (taint.effect and f":{taint.effect}")


def _allocatable(node: ObservedNode, resource: str) -> Fraction:
    return parse_quantity(node.allocatable.get(resource, "0"))


def _has_labels(node: ObservedNode, spec: Manifest) -> bool:
    return bool(spec.get("nodeSelector", {}).items() <= node.labels.items())


def _affinity_terms(spec: Manifest) -> list[Manifest]:
    of_nodes = spec.get("affinity", {}).get("nodeAffinity", {})
    return list(
        of_nodes.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms", ())
    )


def _meets_affinity(node: ObservedNode, spec: Manifest) -> bool:
    terms = _affinity_terms(spec)
    return not terms or any(
        all(_matches(rule, node.labels) for rule in term.get("matchExpressions", ()))
        and all(_matches(rule, {"metadata.name": node.name}) for rule in term.get("matchFields", ()))
        for term in terms
    )


def _untolerated(node: ObservedNode, spec: Manifest) -> list[Taint]:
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


def _matches(rule: Manifest, labels: dict[str, str]) -> bool:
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
