"""Rules for a supervised job's faults, from the cause that the planner recorded."""

import math

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import containers, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.explain.ledger import AFTER_DIVERGENCE
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model import supervision as causes
from torchrelay.model.history import AttemptRecord
from torchrelay.model.supervision import Cause
from torchrelay.model.text import lines_of
from torchrelay.model.units import short_duration

_MOVED = "nothing: its pod is replaced, at no cost in retries"
_BY_KIND = {
    causes.NODE_LOST: (kinds.LOST_NODE, f"{_MOVED}; if the node was only slow, raise --lost-after"),
    causes.NODE_UNHEALTHY: (kinds.LOST_NODE, _MOVED),
    causes.EVICTED: (kinds.EVICTED, _MOVED),
    causes.REJECTED: (kinds.EVICTED, "have the node's kubelet and device plugin checked, if this recurs"),
    causes.NODE_PRESSURE: (kinds.EVICTED, "if this recurs, request the memory and disk that the job uses"),
    causes.DELETED: (kinds.EVICTED, _MOVED),
    causes.PREEMPTED: (kinds.EVICTED, f"{_MOVED}; a higher --priority would keep it"),
    causes.TERMINATED: (kinds.STOPPED, "find out who sent the signal"),
    causes.RESIZED: (kinds.RESIZED, "nothing: it goes on at its new size, at no cost in retries"),
    causes.SUSPENDED: (kinds.SUSPENDED, ""),
    causes.UNREACHABLE: (kinds.COORDINATOR_UNREACHABLE, _MOVED),
    causes.SETUP_FAILED: (kinds.SETUP_FAILED, "correct --requirements or --output, and start it again"),
    causes.START_DEADLINE: (kinds.START_DEADLINE, "remove what holds its pods up, or raise --start-deadline"),
}


def fault(facts: Facts, cause: Cause, description: str) -> Finding:
    """Explain a recorded cause. `description` is its message, with whatever the job's status adds."""
    record = record_of(facts, cause)
    tail = record.tails[0].text if record and record.tails else ""
    logs = _logs_command(facts, cause)
    if "Original Traceback" in cause.error and (inner := symptoms.last_error(cause.traceback)):
        description = description.replace(
            cause.error, f"{inner}, in a worker"
        )  # torch wraps it in a whole traceback.
    if cause.kind in _BY_KIND:
        kind, advice = _BY_KIND[cause.kind]
        words = symptoms.last_lines(facts.log.text) if kind == kinds.SETUP_FAILED else ()
        news = tuple(line for line in words if line.removeprefix("| torchrelay: ") not in description)
        finding = Finding(kind, description, news, advice)
    elif cause.kind == causes.DEVICE_FAULT:
        where = "this machine" if facts.local else f"node {cause.node}"
        advice = f"have the GPUs of {where} checked, as with 'nvidia-smi -q'"
        finding = Finding(kinds.DEVICE_FAULT, description, (), advice, subject=cause.node)
    elif cause.kind == causes.DIVERGED:
        saved = facts.state.saved_step
        kept = "" if saved is None else f"The checkpoint of step {saved} is the last good one, and is kept"
        finding = Finding(kinds.DIVERGED, description, (kept,), AFTER_DIVERGENCE, logs)
    elif cause.kind == causes.OUT_OF_MEMORY:
        finding = containers.with_description(symptoms.out_of_memory(facts), description)
    elif cause.container == SYNC_CONTAINER:
        finding = containers.with_description(containers.failed_sync(facts), description)
    elif known := symptoms.recognise(facts, cause.signal, tail, cause.traceback, cause.error):
        finding = containers.with_description(known, description)
    elif cause.kind == causes.HANG:
        advice = "see what it waits for; if that is only slow, raise --hang-after"
        frames = symptoms.relevant_frames(lines_of(cause.traceback))
        finding = Finding(kinds.STALL, description, frames, advice, facts.command("history"))
    else:
        is_its_log = facts.suspect and facts.suspect.name == cause.pod and facts.suspect.ended
        words = symptoms.last_lines(cause.traceback or tail or (facts.log.text if is_its_log else ""))
        finding = Finding(kinds.CRASH, description, words, "read its output, and fix the cause", logs)
    finding = finding._replace(rank=cause.rank, pod=cause.pod, node=cause.node, verdict=kinds.RESTARTING)
    return finding.with_evidence(_counters(facts, record))


def restarting(facts: Facts) -> Finding | None:
    """Explain an attempt that is being stopped, or the back-off before the next."""
    state = facts.state
    if state.attempt and state.attempt.cause and not state.attempt.ended_at:
        cause = state.attempt.cause
        saving = (
            f"Its ranks have {state.attempt.grace_seconds}s to save" if state.attempt.grace_seconds else ""
        )
        return fault(facts, cause, cause.message).with_evidence(saving)
    if state.last_cause and state.not_before and state.not_before > facts.now:
        left = short_duration(math.ceil((state.not_before - facts.now).total_seconds()))
        pause = f"It backs off, as it has made no progress, and tries again in {left}"
        return fault(facts, state.last_cause, state.last_cause.message).with_evidence(pause)
    return None


def record_of(facts: Facts, cause: Cause) -> AttemptRecord | None:
    records = facts.state.history.attempts if facts.state.history else ()
    return next((each for each in reversed(records) if each.number == cause.attempt), None)


def _logs_command(facts: Facts, cause: Cause) -> tuple[str, ...]:
    if cause.rank is not None and cause.attempt:
        return facts.command("logs", "--rank", str(cause.rank), "--attempt", str(cause.attempt))
    return facts.command("logs", *(("-i", cause.pod) if cause.pod else ()))


def _counters(facts: Facts, record: AttemptRecord | None) -> str:
    state = facts.state
    parts = [
        record and f"Attempt {record.number} ended {facts.ago(record.ended_at)} ago",
        record and record.last_step is not None and f"at step {record.last_step}",
        state.saved_step is not None and f"saved at step {state.saved_step}",
        not facts.job.status.finished and f"retries used: {state.retries_used} of {facts.job.retry_limit}",
    ]
    text = ", ".join(part for part in parts if part)
    return text[:1].upper() + text[1:]
