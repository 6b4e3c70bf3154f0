"""Rules for a job that nothing acts on: its spec is invalid, or the operator is down or unreachable."""

from datetime import datetime

import msgspec

from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, latest
from torchrelay.model.job import Job
from torchrelay.model.safe_text import short_list
from torchrelay.model.status import RUNNING
from torchrelay.protocol import log_markers

_OPERATOR_SECONDS = 10
_LEASE_SECONDS = 60
"""Four times the Lease's duration, to allow for clock skew."""
_DOCTOR = ("torchrelay", "doctor")


def invalid(facts: Facts, problem: str = "") -> Finding | None:
    if not (problem := problem or facts.invalid):
        return None
    if facts.job.status.finished or not facts.job.status.start_time:
        advice = "correct its manifest, delete the job and apply it again"
        return Finding(
            kinds.INVALID_SPEC, f"its spec is invalid: {problem}", (), advice, facts.command("delete")
        )
    evidence = ("Its pods run on, but none is replaced and the job cannot end",)
    return Finding(kinds.INVALID_SPEC, f"its spec was made invalid: {problem}", evidence, "undo that edit")


def deleted(facts: Facts) -> Finding | None:
    metadata = facts.job.metadata
    if not metadata.deleting:
        return None
    evidence = (
        f"It was deleted {facts.ago(metadata.deletion_timestamp)} ago",
        f"Finalizers hold it: {short_list(metadata.finalizers)}" if metadata.finalizers else "",
    )
    return Finding(kinds.STOPPED, "it is being deleted", evidence, "wait for it to go", verdict=kinds.WAITING)


def managed_elsewhere(facts: Facts) -> Finding | None:
    """Explain a job that MultiKueue runs on another cluster, copying only its status."""
    status = facts.job.status
    if not (facts.manager and status.conditions) or facts.pods:
        return None
    cause = f"{facts.manager} runs it, and has no pods for it here"
    evidence, advice = (f"Its status says {status.state}",), "ask on the cluster that has its pods"
    if status.holds(RUNNING):
        return Finding(kinds.RUNNING, cause, evidence, advice, verdict=kinds.HEALTHY)
    return Finding(kinds.QUEUE, cause, evidence, advice, verdict=kinds.WAITING, subject=facts.manager)


def is_unseen(job: Job) -> bool:
    """Return whether our operator has never written the job's status, or an old CRD has dropped it."""
    return not job.status.conditions or (job.supervised and job.status.supervision is None)


def never_reconciled(facts: Facts) -> Finding | None:
    job = facts.job
    if not is_unseen(job) or facts.local:
        return None
    if facts.seconds_since(job.metadata.creation_timestamp) < _OPERATOR_SECONDS:
        return Finding(kinds.COMING_UP, "it has just been created", verdict=kinds.STARTING)
    evidence = (
        f"No operator of ours has written its status in {facts.ago(job.metadata.creation_timestamp)}",
    )
    if event := latest(facts.job_events, "OutdatedCRD"):
        command = ("torchrelay", "install", "--crds-only")
        return Finding(
            kinds.REFUSED, "the cluster's CRD is too old for it", (event.message,), "upgrade it", command
        )
    if facts.manager:
        cause = f"it is left to {facts.manager}, which has not taken it up"
        field = ".".join(
            (*DIALECTS[job.api_version].SUSPEND_PATH[:-1], "managedBy")
        )  # They lie side by side.
        advice = f"check that controller, or create the job without {field}"
        return Finding(kinds.NO_OPERATOR, cause, evidence, advice, subject=facts.manager)
    return _no_operator(facts, f"no operator has taken it up in namespace {job.namespace}", *evidence)


def operator_stopped(facts: Facts) -> Finding | None:
    """Explain a job that waits for an operator which has stopped."""
    if expired_lease(facts):
        return _no_operator(facts, "its operator has stopped")
    ended = facts.suspect_manifest.get("status", {}).get("containerStatuses", ())
    times = [each["state"].get("terminated", {}).get("finishedAt") for each in ended]
    if not (facts.pods and all(pod.ended for pod in facts.pods) and times and all(times)):
        return None
    if facts.seconds_since(msgspec.convert(max(times), datetime)) < _OPERATOR_SECONDS or facts.job.ai_master:
        return None
    return _no_operator(facts, "its pods have ended, and no operator has noticed")


def unreachable(facts: Facts) -> Finding | None:
    """Explain agents that cannot reach the coordinator.

    Their log says so at once, an event after a minute.
    """
    pod, said = facts.suspect, log_markers.last_connection_state(facts.log.text)
    if not facts.job.supervised or pod is None or facts.local:
        return None
    event = latest(facts.job_events, "CoordinatorUnreachable", "AttemptStarted")
    ended_at = facts.state.attempt and facts.state.attempt.ended_at
    if event and ended_at and event.time <= ended_at:
        event = None  # It was about that attempt, whose own cause says more.
    if said and not said.is_up:
        cause = f"its agents cannot reach the coordinator at {said.address}"
        evidence = f"Pod {pod.name} on {pod.spec.node_name}: {said.error}"
    elif not said and event and event.is_warning:
        cause, evidence = "its agents cannot reach the coordinator", event.message
    else:
        return None
    advice = (
        "check that the operator runs, that its --advertise is correct, and that no NetworkPolicy blocks it"
    )
    return Finding(kinds.COORDINATOR_UNREACHABLE, cause, (evidence,), advice, _DOCTOR, pod=pod.name)


def expired_lease(facts: Facts) -> str:
    """Return a line of evidence if the operator's Lease has expired, or else an empty string."""
    lease = facts.lease
    if lease is None or facts.seconds_since(lease.renewed_at) < _LEASE_SECONDS:
        return ""
    return f"The operator in {lease.namespace} last renewed its Lease {facts.ago(lease.renewed_at)} ago"


def _no_operator(facts: Facts, cause: str, *evidence: str) -> Finding:
    advice = "see whether one runs; 'torchrelay install' sets it up"
    if facts.lease and not expired_lease(facts):
        evidence += (f"An operator leads in {facts.lease.namespace}, so it may be for another namespace",)
    return Finding(kinds.NO_OPERATOR, cause, (*evidence, expired_lease(facts)), advice, _DOCTOR)
