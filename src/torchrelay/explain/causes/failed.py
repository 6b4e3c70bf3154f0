"""Rules for a job that has failed. Its status gives the reason, and the other facts the root cause."""

from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import attempts, containers, control, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, latest
from torchrelay.explain.failure import failure_of
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model import status as reasons
from torchrelay.model.status import JobFailure

_ROUTINE = ("PodReplaced", "PyTorchJobFailed", "JobFailed")


def failed(facts: Facts) -> Finding:
    condition, failure = facts.job.status.current, failure_of(facts.job.status)
    description, cause = failure.message, facts.state.last_cause
    is_invalid = condition and condition.reason == DIALECTS[facts.job.api_version].INVALID_REASON
    if is_invalid and not failure.reason and (finding := control.invalid(facts, description)):
        return finding
    if failure.reason == reasons.STOPPED:
        return Finding(
            kinds.STOPPED, f"it was stopped: {description}", (), "start it again; its output is kept"
        )
    if failure.reason == reasons.DEADLINE_EXCEEDED:
        return _deadline(facts, description)
    if cause and failure.is_last_cause:
        more = f"If the fault is transient, start it again with a --retry above {facts.job.retry_limit}"
        is_spent = failure.reason == reasons.RETRIES_USED_UP
        return attempts.fault(facts, cause, description).with_evidence(more if is_spent else "")
    finding = containers.failure(facts, facts.suspect, description) if facts.suspect else None
    return finding or _without_pod(facts, failure)


def _deadline(facts: Facts, description: str) -> Finding:
    """Explain a missed deadline, with evidence of whether the job ever trained."""
    warnings = (
        each for each in reversed(facts.job_events) if each.is_warning and each.reason not in _ROUTINE
    )
    warning, step = next(warnings, None), facts.state.step
    evidence = (
        f"It had reached step {step}" if step is not None else "",
        "No attempt ever started" if facts.job.supervised and facts.state.attempt is None else "",
        f"Its last warning: {warning.reason}: {warning.message}" if warning else "",
    )
    advice = "start it again with a longer --running-timeout, which is activeDeadlineSeconds in a manifest"
    return Finding(kinds.DEADLINE, description, evidence, advice)


def _without_pod(facts: Facts, failure: JobFailure) -> Finding:
    """Explain a failure whose pod is gone, from the events that the operator copied to the job."""
    event = latest(facts.job_events, "OOMKilled", "Error", "CrashLoopBackOff")
    description, evidence = failure.message, event.message if event else ""
    if failure.pod_reason == reasons.POD_DELETED:
        cause = f"{description}, by a person, by a drain or with its node"
        return Finding(kinds.EVICTED, cause, (containers.SUPERVISE,), "start it again")
    if failure.pod_reason == "OOMKilled" or (event and event.reason == "OOMKilled"):
        finding = containers.with_description(symptoms.out_of_memory(facts), description)
    elif failure.container == SYNC_CONTAINER or SYNC_CONTAINER in evidence.split():
        finding = containers.with_description(containers.failed_sync(facts), description)
    elif failure.pod_reason == "Evicted":
        finding = Finding(kinds.EVICTED, description, (containers.SUPERVISE,), "start it again")
    else:
        advice = "start it again with --clean-task-policy None, which keeps the pods and their logs"
        is_crash = failure.exit_code is not None or failure.reason == reasons.BACKOFF_LIMIT_EXCEEDED
        finding = Finding(kinds.CRASH if is_crash else kinds.UNKNOWN, description, (), advice)
    return finding.with_evidence(evidence)
