"""Diagnose a job, by applying the rules in `causes` in order."""

from collections.abc import Callable

from torchrelay.dialects.hardening import ISTIO_INJECT, ISTIO_SIDECAR
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import admission, control, faults, progress, scheduling, startup
from torchrelay.explain.diagnosis import Diagnosis, Finding
from torchrelay.explain.facts import Facts
from torchrelay.model import status as states
from torchrelay.model import supervision as causes
from torchrelay.model.pod import PENDING
from torchrelay.model.safe_text import count, sanitize
from torchrelay.protocol.messages import started_over

_MAX_SUMMARY = 700
_MAX_LINE = 300
_MAX_EVIDENCE = 7
_PHRASES = {kinds.FAILED: "has failed", kinds.SUCCEEDED: "has succeeded"}


def explain(facts: Facts) -> Diagnosis:
    """Return the diagnosis of the first rule that applies, with its strings sanitized."""
    job, finding = facts.job, _with_faulty_nodes(facts, _find(facts))
    finding = _with_full_disk(facts, _with_starting_over(facts, finding))
    finding = _with_mesh_sidecar(facts, finding)
    verdict = kinds.FAILED if job.status.holds(states.FAILED) else finding.verdict
    evidence = [line for line in finding.evidence if line][:_MAX_EVIDENCE]
    if facts.unread:
        evidence.append(f"Could not read: {', '.join(dict.fromkeys(facts.unread))}")
    return Diagnosis(
        name=job.name,
        namespace=job.namespace,
        state=_line(job.status.state),
        verdict=verdict,
        kind=finding.kind,
        summary=sanitize(f"job {job.name} {_phrase(facts, finding, verdict)}: {finding.cause}", _MAX_SUMMARY),
        evidence=tuple(map(_line, evidence)),
        advice=_line(finding.advice),
        command=tuple(map(_line, finding.command)),
        subject=_line(finding.subject),
        step=facts.step,
        rank=finding.rank,
        pod=_line(finding.pod),
        node=_line(finding.node),
    )


def _find(facts: Facts) -> Finding:
    status = facts.job.status
    if status.holds(states.FAILED):
        return faults.job_failed(facts)
    if status.finished:
        return progress.succeeded(facts)
    outside = (
        control.deleted,
        control.invalid,
        admission.suspended_or_queued,
        control.managed_elsewhere,
        control.never_reconciled,
        admission.initializing,
    )
    if finding := _first(facts, *outside):
        return _with_lost_steps(facts, finding)
    if attempt := facts.live_attempt:
        # Status says that it runs for as long as nobody hears otherwise.
        finding = None if facts.ranks else faults.lost_node(facts)
        if not facts.ranks and (facts.ranks == () or all(pod.ended for pod in facts.pods)):
            finding = finding or _first(facts, control.operator_stopped, control.unreachable)
        is_short = len(attempt.ranks_by_member) < facts.job.training_size
        shortfall = _first(facts, _pod_obstacle, admission.missing_pods) if is_short else None
        finding = finding or _first(facts, progress.paused, progress.stalled, progress.unrecorded_stall)
        return finding or progress.training(facts, attempt, shortfall)
    rules = (
        faults.restarting,
        faults.stuck_terminating,
        _blocked_pod,
        control.operator_stopped,
        faults.container_failed,
        control.unreachable,
    )
    return _first(facts, *rules) or admission.missing_pods(facts) or progress.without_attempt(facts)


def _first(facts: Facts, *rules: Callable[[Facts], Finding | None]) -> Finding | None:
    return next(filter(None, (rule(facts) for rule in rules)), None)


def _with_starting_over(facts: Facts, finding: Finding) -> Finding:
    """Put the last attempt that started over first in the evidence, whatever else has happened since."""
    records = facts.state.history.attempts if facts.state.history else ()
    record = next((each for each in reversed(records) if each.kept_files), None)
    if record is None:
        return finding
    return finding._replace(
        evidence=(f"Attempt {record.number} {started_over(record.kept_files[:1])}", *finding.evidence),
        advice=finding.advice or "make the script load its last checkpoint as it starts, or use a Session",
    )


def _with_full_disk(facts: Facts, finding: Finding) -> Finding:
    """Name a full disk in the summary. It is the cause if nothing else is wrong."""
    if not facts.full_disk or finding.verdict == kinds.SUCCEEDED:
        return finding
    cause, advice = f"the disk of {facts.full_disk} is full", "free some space on that disk"
    if finding.verdict != kinds.HEALTHY:
        advice = ", then ".join(filter(None, (advice, finding.advice)))
        return finding._replace(cause=f"{finding.cause}; {cause}", advice=advice)
    evidence = ("It runs on, but its log is dropped and nothing can be saved there", f"Now: {finding.cause}")
    return Finding(
        kinds.DISK_FULL,
        cause,
        (*evidence, *finding.evidence),
        advice,
        verdict=kinds.DEGRADED,
        subject=facts.full_disk,
    )


def _with_faulty_nodes(facts: Facts, finding: Finding) -> Finding:
    """Name the nodes that had a device fault, even after the job has succeeded without them."""
    nodes = sorted(facts.state.faulty_nodes)
    if not nodes:
        return finding
    what = f"{'Node' if len(nodes) == 1 else 'Nodes'} avoided after a device fault"
    return finding._replace(evidence=(f"{what}: {', '.join(nodes)}", *finding.evidence))


def _with_mesh_sidecar(facts: Facts, finding: Finding) -> Finding:
    """Name Istio's proxy unless the job is known to train: a plain job that it blocks seems to run."""
    pod = next((each for each in facts.pods if each.container(ISTIO_SIDECAR)), None)
    if pod is None or finding.kind in (kinds.TRAINING, kinds.SUCCEEDED):
        return finding
    note = (
        f"Pod {pod.name} has Istio's {ISTIO_SIDECAR}, which can break the connections between ranks; "
        f"annotate the pod template with {ISTIO_INJECT}=false"
    )
    return finding._replace(evidence=(note, *finding.evidence))


def _with_lost_steps(facts: Facts, finding: Finding) -> Finding:
    """Add the steps that a suspension lost, which whoever suspended the job must know."""
    cause, attempt = facts.state.last_cause, facts.state.attempt
    if not (facts.job.suspended and cause and cause.lost_steps and attempt and attempt.ended_at):
        return finding
    loss = f"{finding.cause}, with {count(cause.lost_steps, 'step')} lost"
    return finding._replace(cause=loss).with_evidence(f"Attempt {cause.attempt}: {cause.message}")


def _pod_obstacle(facts: Facts) -> Finding | None:
    return _first(facts, faults.lost_node, scheduling.unplaced, startup.blocked)


def _blocked_pod(facts: Facts) -> Finding | None:
    """Explain what blocks a pod. If it replaces one on a lost node, report the lost node as the cause."""
    finding, cause = _pod_obstacle(facts), facts.state.last_cause
    if finding is None or cause is None or cause.kind == causes.SUSPENDED:
        return finding
    is_banned = cause.node in (*facts.state.avoided_nodes, *facts.state.faulty_nodes)
    is_lost = cause.kind in (causes.NODE_LOST, causes.NODE_UNHEALTHY)
    if cause.node and (is_banned or is_lost) and not finding.node:
        # What keeps the new pod off the lost node is an affinity of our own making.
        obstacle = "" if finding.kind == kinds.SELECTOR else f"For the new pod, {finding.cause}"
        return finding._replace(
            kind=kinds.DEVICE_FAULT if cause.kind == causes.DEVICE_FAULT else kinds.LOST_NODE,
            cause=f"it has lost node {cause.node}, and no other node takes the pod",
            evidence=(cause.message, obstacle, *finding.evidence),
            advice="wait for a node; with --workers MIN:MAX a job trains on with fewer pods",
            command=("kubectl", "get", "nodes"),
            subject=cause.node,
            node=cause.node,
        )
    return finding.with_evidence(f"Before that, {cause.message}")


def _phrase(facts: Facts, finding: Finding, verdict: str) -> str:
    if verdict == kinds.FAILED and finding.kind == kinds.STOPPED and facts.job.metadata.deleting:
        return "was deleted"
    if verdict == kinds.HEALTHY:
        return f"is {finding.kind.lower()}"
    # KubeDL calls a job Running as soon as its Master has a node.
    is_pending = facts.pods and not facts.state.attempt and all(pod.phase == PENDING for pod in facts.pods)
    if verdict == kinds.STUCK and (facts.job.status.state == states.CREATED or is_pending):
        return "cannot start"
    return _PHRASES.get(verdict, f"is {verdict}")


def _line(text: str) -> str:
    return sanitize(text, _MAX_LINE)
