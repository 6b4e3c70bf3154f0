"""Rules for faults: a failed job, a supervised job's restart, and a failed container or lost node.

A supervised job's status has the cause that the planner recorded. For any other job, its pods' status is the
only evidence.
"""

import math

from torchrelay.dialects.registry import DIALECTS
from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import control, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts, latest
from torchrelay.explain.failure import failure_of
from torchrelay.explain.history_view import AFTER_DIVERGENCE
from torchrelay.explain.pod_selection import failed_container
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model import status as reasons
from torchrelay.model import supervision as causes
from torchrelay.model.history import AttemptRecord
from torchrelay.model.pod import FAILED, Pod
from torchrelay.model.safe_text import count, lines_of, short_list
from torchrelay.model.status import JobFailure
from torchrelay.model.supervision import Cause
from torchrelay.model.units import short_duration

_ROUTINE = ("PodReplaced", "PyTorchJobFailed", "JobFailed")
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
_SUPERVISE = "'submit --supervise' or 'run' would replace the pod and go on"
CRASH_LOOP_SECONDS = 60
"""How long a restarted container must run before it counts as healthy."""
_FORCE_DELETE = "if the node will not be back, force-delete the pod now"
_TERMINATING_SECONDS = 10
_BUS_ERROR_CODE = 135
_SIGNALS = {134: "SIGABRT", _BUS_ERROR_CODE: "SIGBUS", 137: "SIGKILL", 139: "SIGSEGV", 143: "SIGTERM"}


def job_failed(facts: Facts) -> Finding:
    condition, failure = facts.job.status.current, failure_of(facts.job.status)
    description, cause = failure.message, facts.state.last_cause
    is_invalid = condition and condition.reason == DIALECTS[facts.job.api_version].INVALID_REASON
    if is_invalid and not failure.reason and (finding := control.invalid(facts, description)):
        return finding
    if failure.reason == reasons.STOPPED and facts.job.metadata.deleting:
        before = f"Before that, {cause.message}" if cause else ""
        ending = "it had not finished" if description == reasons.DELETED_CAUSE else description
        return Finding(kinds.STOPPED, ending, (before,))
    if failure.reason == reasons.STOPPED:
        return Finding(
            kinds.STOPPED, f"it was stopped: {description}", (), "start it again; its output is kept"
        )
    if failure.reason == reasons.DEADLINE_EXCEEDED:
        return _deadline(facts, description)
    if cause and failure.is_last_cause:
        more = f"If the fault is transient, start it again with a --retry above {facts.job.retry_limit}"
        is_spent = failure.reason == reasons.RETRIES_USED_UP
        return recorded_cause(facts, cause, description).with_evidence(more if is_spent else "")
    finding = _pod_failure(facts, facts.suspect, description) if facts.suspect else None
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
        return Finding(kinds.EVICTED, cause, (_SUPERVISE,), "start it again")
    if failure.pod_reason == "OOMKilled" or (event and event.reason == "OOMKilled"):
        finding = symptoms.out_of_memory(facts).with_symptom(description)
    elif failure.container == SYNC_CONTAINER or SYNC_CONTAINER in evidence.split():
        finding = _failed_sync(facts).with_symptom(description)
    elif failure.pod_reason == "Evicted":
        finding = Finding(kinds.EVICTED, description, (_SUPERVISE,), "start it again")
    else:
        advice = "start it again with --clean-task-policy None, which keeps the pods and their logs"
        is_crash = failure.exit_code is not None or failure.reason == reasons.BACKOFF_LIMIT_EXCEEDED
        finding = Finding(kinds.CRASH if is_crash else kinds.UNKNOWN, description, (), advice)
    return finding.with_evidence(evidence)


def recorded_cause(facts: Facts, cause: Cause, description: str) -> Finding:
    """Explain a recorded cause. `description` is its message, with whatever the job's status adds."""
    records = facts.state.history.attempts if facts.state.history else ()
    record = next((each for each in reversed(records) if each.number == cause.attempt), None)
    tail = record.tails[0].text if record and record.tails else ""
    logs = _logs_command(facts, cause)
    if "Original Traceback" in cause.error and (inner := symptoms.last_error(cause.traceback)):
        # torch wraps a DataLoader worker's error in a whole traceback.
        description = description.replace(cause.error, f"{inner}, in a worker")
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
        finding = symptoms.out_of_memory(facts).with_symptom(description)
    elif cause.container == SYNC_CONTAINER:
        finding = _failed_sync(facts).with_symptom(description)
    elif known := symptoms.recognise(facts, cause.signal, tail, cause.traceback, cause.error):
        finding = known.with_symptom(description)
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
        return recorded_cause(facts, cause, cause.message).with_evidence(saving)
    if state.last_cause and state.not_before and state.not_before > facts.now:
        left = short_duration(math.ceil((state.not_before - facts.now).total_seconds()))
        pause = f"It backs off, as it has made no progress, and tries again in {left}"
        return recorded_cause(facts, state.last_cause, state.last_cause.message).with_evidence(pause)
    return None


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


def lost_node(facts: Facts) -> Finding | None:
    pod = facts.suspect
    if pod is None or pod.ended:
        return None
    node = pod.spec.node_name
    is_down = any(each.name == node and not each.is_ready for each in facts.nodes or ())
    if not (is_down or pod.is_cut_off):
        return None
    return Finding(
        kinds.LOST_NODE,
        f"node {node} has stopped answering, and pod {pod.name} is on it",
        (
            "Kubernetes evicts such a pod after five minutes, by default",
            "" if facts.job.supervised else _SUPERVISE,
        ),
        _FORCE_DELETE,
        facts.kubectl("delete", "pod", pod.name, "--force"),
        subject=node,
        pod=pod.name,
        node=node,
    )


def stuck_terminating(facts: Facts) -> Finding | None:
    """Explain a deleted pod that does not go. An unsupervised job's new pod needs its name."""
    if facts.job.supervised or not facts.lacking_roles:
        return None
    # That time is when its grace period ends.
    late = (
        each
        for each in facts.leaving
        if facts.seconds_since(each.metadata.deletion_timestamp) > _TERMINATING_SECONDS
    )
    if (pod := next(late, None)) is None:
        return None
    node, finalizers = pod.spec.node_name, pod.metadata.finalizers
    cause = f"pod {pod.name} was deleted and has not gone, so it cannot be replaced"
    finding = Finding(kinds.EVICTED, cause, subject=pod.name, pod=pod.name, node=node)
    if finalizers and (pod.ended or not node):
        advice = "check the controllers that own those finalizers"
        return finding._replace(evidence=(f"Finalizers hold it: {short_list(finalizers)}",), advice=advice)
    return finding._replace(
        kind=kinds.LOST_NODE,
        evidence=(f"Node {node} has not said that it ended", _SUPERVISE),
        advice=_FORCE_DELETE,
        command=facts.kubectl("delete", "pod", pod.name, "--force"),
    )


def container_failed(facts: Facts) -> Finding | None:
    """Explain a failed container in a job that has not finished."""
    finding = facts.suspect and _pod_failure(facts, facts.suspect)
    if not (facts.suspect and finding):
        return None
    if facts.is_about_to_fail:
        return finding._replace(verdict=kinds.FAILED)
    restarts = sum(each.restart_count for each in facts.suspect.containers)
    again = f"It has been restarted {count(restarts, 'time')}, with a growing back-off" if restarts else ""
    return finding._replace(verdict=kinds.RESTARTING).with_evidence(again)


def crash_looping(facts: Facts) -> Finding | None:
    """Explain a container that crashed recently, although it is running between two crashes."""
    pod = facts.suspect
    for container in pod.status.container_statuses if pod else ():
        running, ending = container.state.running, facts.last_exit(container.name)
        is_new = running and facts.seconds_since(running.started_at) < CRASH_LOOP_SECONDS
        if pod and running and is_new and ending and ending.exit_code:
            times = count(container.restart_count, "time")
            again = f"It has been restarted {times}, last {facts.ago(running.started_at)} ago"
            finding = _exit(facts, pod, container.name, "").with_evidence(again)
            return finding._replace(verdict=kinds.RESTARTING, pod=pod.name, node=pod.spec.node_name)
    return None


def _pod_failure(facts: Facts, pod: Pod, description: str = "") -> Finding | None:
    """Explain a failed pod. `description` is what the job's status says about it."""
    container = failed_container(pod)
    if pod.phase == FAILED and pod.status.reason not in ("", "DeadlineExceeded"):
        own = f"pod {pod.name} was ended by its node ({pod.status.reason}: {pod.status.message})"
        finding = Finding(kinds.EVICTED, description or own, (_SUPERVISE,), "start it again")
    elif container:
        finding = _exit(facts, pod, container.name, description)
    else:
        return None
    return finding._replace(pod=pod.name, node=pod.spec.node_name)


def _failed_sync(facts: Facts) -> Finding:
    output = facts.log.text if facts.log.container == SYNC_CONTAINER else ""
    return Finding(
        kinds.CODE_SYNC,
        "its code could not be fetched",
        symptoms.last_lines(output),
        "check --sync-source, and the branch and credentials in the GIT_SYNC_ variables",
        facts.command("logs", "-i", facts.suspect.name, "-c", SYNC_CONTAINER)
        if facts.suspect and output
        else (),
    )


def _exit(facts: Facts, pod: Pod, container: str, description: str) -> Finding:
    ending, output = facts.last_exit(container), facts.log.text
    signal = _SIGNALS.get(ending.exit_code, "") if ending else ""
    who = f"pod {pod.name}" + ("" if container == pod.main_name else f", container {container},")
    own = f"{who} exited with code {ending.exit_code}" if ending else f"{who} keeps failing"
    description = "; ".join(filter(None, [description, "" if pod.name in description else own]))
    if ending and ending.reason == "OOMKilled":
        return symptoms.out_of_memory(facts, container).with_symptom(description)
    if container == SYNC_CONTAINER:
        return _failed_sync(facts).with_symptom(description)
    if known := symptoms.recognise(facts, signal, output):
        return known.with_symptom(description)
    if ending and ending.reason in ("StartError", "ContainerCannotRun"):
        return Finding(
            kinds.CONTAINER_ERROR, description, (), "check the command, and that the image has its program"
        )
    error = symptoms.last_error(output)
    is_init = any(each.name == container for each in pod.status.init_container_statuses)
    return Finding(
        kinds.SETUP_FAILED if is_init else kinds.CRASH,
        f"{description}, after {error}" if error else description,
        (*symptoms.last_lines(output), f"That code stands for {signal}" if signal else ""),
        "read its output, and fix the cause",
        facts.command("logs", "-i", pod.name, *(() if container == pod.main_name else ("-c", container))),
    )
