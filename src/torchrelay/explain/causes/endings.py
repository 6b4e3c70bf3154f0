"""Why a job has failed. Its status tells the story; the rest says what lay behind it."""

import re

from torchrelay.dialects.arena.marks import SYNC_CONTAINER
from torchrelay.dialects.naming import NAMES
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import attempts, containers, control, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, latest

_ROUTINE = ("PodReplaced", "PyTorchJobFailed", "JobFailed")


def failed(facts: Facts) -> Finding:
    condition = facts.job.status.current
    message = condition.message if condition else ""
    told = re.fullmatch(r"(?s)PyTorchJob \S+ (has failed|was stopped): (.*?)\.?", message)
    story = told[2] if told else message.removesuffix(".") or "its status gives no reason"
    is_invalid = condition and condition.reason == NAMES[facts.job.api_version].INVALID_REASON
    if is_invalid and not told and (finding := control.invalid(facts, story)):
        return finding
    if told and told[1] == "was stopped":
        return Finding(kinds.STOPPED, f"it was stopped: {story}", (), "start it again; its output is kept")
    if story.startswith("it ran past its deadline") or "than specified deadline" in story:
        return _deadline(facts, story)
    cause = facts.state.last_cause
    if cause and cause.message in message:
        return attempts.fault(facts, cause, story)
    finding = containers.failure(facts, facts.suspect, story) if facts.suspect else None
    return finding or _without_pod(facts, story)


def _deadline(facts: Facts, story: str) -> Finding:
    """One that never trained needs something else than more time."""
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
    return Finding(kinds.DEADLINE, story, evidence, advice)


def _without_pod(facts: Facts, story: str) -> Finding:
    """What the operator repeated on the job outlives the pod, for as long as events do."""
    note = latest(facts.job_events, "OOMKilled", "Error", "CrashLoopBackOff")
    evidence = note.message if note else ""
    if story.endswith("was deleted"):
        cause = f"{story}, by a person, by a drain or with its node"
        return Finding(kinds.EVICTED, cause, (containers.SUPERVISE,), "start it again")
    if "OOMKilled" in story or (note and note.reason == "OOMKilled"):
        finding = containers.headed(symptoms.out_of_memory(facts), story)
    elif f"container {SYNC_CONTAINER}" in story + evidence:
        finding = containers.headed(containers.failed_sync(facts), story)
    elif "(Evicted" in story:
        finding = Finding(kinds.EVICTED, story, (containers.SUPERVISE,), "start it again")
    else:
        advice = "start it again with --clean-task-policy None, which keeps the pods and their logs"
        is_crash = "exited with code" in story or "backoff limit" in story
        finding = Finding(kinds.CRASH if is_crash else kinds.UNKNOWN, story, (), advice)
    return finding.with_evidence(evidence)
