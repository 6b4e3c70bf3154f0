"""Rules for a job with no fault: they report its progress, or a hang in which no rank makes any."""

from collections import Counter

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import control, faults, slowness, symptoms
from torchrelay.explain.diagnosis import HEALTHY, STARTING, Finding
from torchrelay.explain.facts import Facts, latest
from torchrelay.explain.history_view import history_of
from torchrelay.model import pod as phases
from torchrelay.model import supervision as causes
from torchrelay.model.history import SaveFailure
from torchrelay.model.safe_text import count, lines_of, quoted
from torchrelay.model.supervision import Attempt
from torchrelay.model.units import precise_duration, readable_rate, short_duration

_RECENT_SECONDS = 3600
_NO_PODS_SECONDS = 60
_SILENT_SECONDS = 600
_MOVING_SECONDS = 15
"""Status lags by a few seconds, and no pause as short as this counts as a stall."""
_PAUSE_SECONDS = 60
_PHASE_SECONDS = 600


def succeeded(facts: Facts) -> Finding:
    state, took = facts.state, history_of(facts.job, facts.now).seconds.total
    parts = [
        f"it took {precise_duration(took)}",
        state.attempt and state.attempt.number > 1 and f"in {state.attempt.number} attempts",
        state.step is not None and f"and reached step {state.step}",
    ]
    cause = " ".join(part for part in parts if part)
    if state.save_failure:
        cause += f", but {state.save_failure.message}"
    return Finding(kinds.DONE, cause, verdict=kinds.SUCCEEDED)


def training(facts: Facts, attempt: Attempt, shortfall: Finding | None) -> Finding:
    """Report a running attempt. `shortfall` is why an elastic job does not get more pods."""
    ranks, state, quiet = facts.ranks or (), facts.state, facts.quiet_seconds
    optimizer_steps = max((each.optimizer_steps for each in ranks), default=0)
    kind, age = kinds.TRAINING, facts.seconds_since(attempt.started_at)
    has_step = any(each.step is not None for each in ranks)
    is_recent = facts.ranks is not None and age < faults.CRASH_LOOP_SECONDS
    if has_step or optimizer_steps:
        cause = f"step {facts.step}" if has_step else f"optimizer step {optimizer_steps} of this attempt"
        cause += f", {short_duration(quiet)} ago" if quiet and quiet >= 1 else ""
    elif facts.ranks is None and state.step is not None:
        cause = f"step {state.step}, as recorded {facts.ago(state.step_recorded_at)} ago"
    elif facts.ranks is None and (recorded := state.current_progress) and recorded.step:
        cause = f"optimizer step {recorded.step}, as recorded {facts.ago(state.step_recorded_at)} ago"
    elif state.last_cause and state.idle_restarts and is_recent:
        relapse = faults.recorded_cause(facts, state.last_cause, state.last_cause.message)
        return relapse.with_evidence(f"Attempt {attempt.number} has begun, and has taken no step yet")
    else:
        kind, cause = kinds.RUNNING, f"it has reported no step in {short_duration(age)}"
    cause += next((f", now in phase {each.phase}" for each in ranks if each.phase), "")

    pods, wanted = len(attempt.ranks_by_member), facts.job.training_size
    saved = f"; saved at step {facts.saved_step}" if facts.saved_step is not None else ""
    size = f"{count(attempt.world_size, 'rank')} in {count(pods, 'pod')}"
    finding = Finding(kind, cause, (f"Attempt {attempt.number}: {size}{saved}",), verdict=HEALTHY)
    events = (latest(facts.job_events, reason) for reason in ("NoProcessGroup", "CollectiveTimeoutTooShort"))
    finding = finding.with_evidence(
        _speed(facts),
        _spares(facts, attempt),
        _cost_of_crash(facts),
        _recovery(facts, attempt),
        *(each.message for each in events if each),
    )
    if pods < wanted:
        finding = finding._replace(cause=f"{cause}, with {pods} of {wanted} pods")
    if shortfall:
        finding = finding._replace(advice=shortfall.advice, command=shortfall.command)
        finding = finding.with_evidence(f"It does not grow: {shortfall.cause}")
    if expired := control.expired_lease(facts):
        advice = "restart the operator; jobs cannot recover from faults until it runs"
        finding = finding._replace(advice=advice, command=("torchrelay", "doctor")).with_evidence(expired)
    if state.slowness and not expired:
        finding = slowness.explain(facts, state.slowness, finding)
    return _with_failed_save(facts, finding, state.save_failure) if state.save_failure else finding


def without_attempt(facts: Facts) -> Finding:
    """Report a job with no attempt: an unsupervised one, or one whose pods are still starting."""
    job, pod = facts.job, facts.suspect
    started = sum(each.phase != phases.PENDING for each in facts.pods)
    if pod and pod.phase == phases.PENDING:
        return _starting(
            facts, f"{started} of {job.size} pods run, and pod {pod.name} {_pending_reason(facts, pod)}"
        )
    if lacking := facts.lacking_roles:
        status = job.status
        entered = status.current.last_transition_time if status.current else None
        since = (status.start_time, facts.state.not_before, entered)
        waited = min((facts.seconds_since(each) for each in since if each), default=0)
        if waited < _NO_PODS_SECONDS or facts.pods or facts.local:
            return _starting(facts, f"{job.size - len(lacking)} of {job.size} pods have been made")
        cause = f"it has had no pods for {short_duration(waited)}, and nothing says why"
        return Finding(kinds.UNKNOWN, cause, (), "check the operator", ("torchrelay", "doctor"))
    if job.supervised:
        finding = _starting(facts, "its pods run, and are installing or importing what the script needs")
        return finding.with_evidence(*quoted(lines_of(facts.log.text)[-1:]))
    return faults.crash_looping(facts) or _running(facts)


def _with_failed_save(facts: Facts, finding: Finding, failure: SaveFailure) -> Finding:
    saved = facts.state.saved_step
    at_risk = "It has no checkpoint" if saved is None else f"Its last checkpoint is of step {saved}"
    return finding._replace(
        kind=kinds.SAVE_FAILED,
        verdict=kinds.DEGRADED,
        cause=failure.message,
        evidence=(
            f"{at_risk}, and a stop would lose all steps since",
            f"Now: {finding.cause}",
            *finding.evidence,
        ),
        advice="fix the storage, and let a save succeed before you suspend or resize the job",
        command=facts.command("logs"),
    )


def _running(facts: Facts) -> Finding:
    running = sum(each.phase == phases.RUNNING for each in facts.pods)
    cause = f"{running} of {count(len(facts.pods), 'pod')} {'is' if running == 1 else 'are'} up"
    finding, log = Finding(kinds.RUNNING, cause, verdict=HEALTHY), facts.log
    if facts.suspect and log.written_at:
        heading = f"The last output of pod {facts.suspect.name}, {facts.ago(log.written_at)} ago:"
        finding = finding.with_evidence(heading, *quoted(lines_of(log.text)[-1:]))
    if restarts := sum(each.restart_count for pod in facts.pods for each in pod.status.container_statuses):
        ending = facts.last_exit(log.container)
        last = f", one after code {ending.exit_code} ({ending.reason})" if ending else ""
        finding = finding.with_evidence(f"Containers have been restarted {count(restarts, 'time')}{last}")
    if facts.seconds_since(log.written_at) > _SILENT_SECONDS:
        advice = "with no agent a stall cannot be told from quiet work; 'submit --supervise' adds one"
        return finding._replace(
            cause=f"{cause}, with no output for {facts.ago(log.written_at)}", advice=advice
        )
    return finding.with_evidence("It has no agent, so its step is not known")


def _starting(facts: Facts, cause: str) -> Finding:
    last = facts.state.last_cause
    if last and last.kind != causes.SUSPENDED:
        return faults.recorded_cause(facts, last, last.message).with_evidence(f"Now {cause}")
    return Finding(kinds.COMING_UP, cause, verdict=STARTING)


def _pending_reason(facts: Facts, pod: phases.Pod) -> str:
    if not pod.spec.node_name:
        return "waits for the scheduler"
    if running := [each.name for each in pod.status.init_container_statuses if each.state.running]:
        return f"runs its init container {running[-1]}"
    event = latest(facts.pod_events, "Pulling", "Pulled")
    if event and event.reason == "Pulling":
        return f"has been pulling its image for {facts.ago(event.time)}"
    return f"is being set up on {pod.spec.node_name}"


def _speed(facts: Facts) -> str:
    progress = facts.state.current_progress
    if not (progress and progress.steps_per_second):
        return ""
    left = f", and has {precise_duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return f"It runs at {readable_rate(progress.steps_per_second)}{left}"


def _spares(facts: Facts, attempt: Attempt) -> str:
    if not (wanted := facts.job.size - facts.job.training_size):
        return ""
    members = tuple(attempt.ranks_by_member)
    others = [
        pod for pod in facts.pods if not (pod.metadata.uid.startswith(members) or pod.metadata.deleting)
    ]
    return f"Spare pods that run: {sum(pod.status.phase == 'Running' for pod in others)} of {wanted}"


def _cost_of_crash(facts: Facts) -> str:
    sources = facts.ranks or filter(None, [facts.state.current_progress])
    snapshot = max((each.snapshot_step or 0 for each in sources), default=0)
    if facts.step is None or snapshot <= (facts.saved_step or 0):
        return ""
    lost = count(max(0, facts.step - snapshot), "step")
    return f"A crash now would lose {lost}: it has a snapshot in memory of step {snapshot}"


def _recovery(facts: Facts, attempt: Attempt) -> str:
    state = facts.state
    cause = state.last_cause
    is_harmless = cause and cause.kind in (causes.SUSPENDED, causes.RESIZED) and not cause.lost_steps
    if cause is None or is_harmless or facts.seconds_since(attempt.started_at) > _RECENT_SECONDS:
        return ""
    cost = f" (retries used: {state.retries_used} of {facts.job.retry_limit})" if state.retries_used else ""
    records = state.history.attempts[-1:] if state.history else ()
    tier = "".join(
        ", from a snapshot in memory" if each.from_snapshot else ", from storage" * bool(each.first_step)
        for each in records
    )
    return f"It restarted {facts.ago(attempt.started_at)} ago{tier}{cost}: {cause.message}"


def is_moving(facts: Facts) -> bool:
    return facts.quiet_seconds is not None and facts.quiet_seconds < _MOVING_SECONDS


def is_stalled(facts: Facts) -> bool:
    attempt = facts.live_attempt
    return bool(attempt and attempt.stalled_since) and not is_moving(facts)


def unrecorded_stall(facts: Facts) -> Finding | None:
    """Report a stall that the status lacks, because the operator is down or unreachable."""
    quiet, cut_off = facts.quiet_seconds or 0, control.unreachable(facts)
    reason = control.expired_lease(facts) or (cut_off.cause.capitalize() if cut_off else "")
    has_phase = any(each.phase for each in facts.ranks or ())
    if not reason or quiet < (_PHASE_SECONDS if has_phase else _PAUSE_SECONDS):
        return None
    cause = f"{_describe_pause(facts, short_duration(quiet))}, and no operator judges whether that is a stall"
    advice = "look at all ranks, and have the operator checked with 'doctor'"
    return Finding(kinds.STALL, cause, (reason,), advice, facts.command("stacks"))


def paused(facts: Facts) -> Finding | None:
    if not (ranks := facts.live_attempt and facts.live_attempt.paused_ranks):
        return None
    who = f"rank {ranks} is" if ranks.isdecimal() else f"ranks {ranks} are"
    cause = f"{who} paused for a debugger, at a breakpoint or by --hold after an exception"
    return Finding(
        kinds.PAUSED, cause, (), "attach to it", facts.command("debug"), kinds.WAITING, subject=ranks
    )


def stalled(facts: Facts) -> Finding | None:
    attempt = facts.live_attempt
    if attempt is None or not is_stalled(facts):
        return None
    pause = _describe_pause(facts, facts.ago(attempt.stalled_since))
    if known := symptoms.shared_memory(facts, facts.log.text):
        return known.with_symptom(f"there has been {pause}")

    limit = facts.job.options.hang_after
    if limit:
        advice = f"--hang-after restarts it after {short_duration(limit)}; until then, look at all ranks"
    else:
        advice = (
            "it has no --hang-after, so nothing ends this; look at all ranks, then start it again with one"
        )
    finding = Finding(kinds.STALL, pause, (), advice, facts.command("stacks"))
    straggler, asked = facts.straggler, len(facts.stacks)
    places = Counter(each.frames[0] for each in facts.stacks if each.frames and each != straggler)
    others = [f"{count(number, 'rank')} at {place}" for place, number in places.most_common(2)]
    partly = (
        f"Only {asked} of its {attempt.world_size} ranks were asked" if 0 < asked < attempt.world_size else ""
    )
    if straggler is None:
        finding = finding._replace(cause=f"{pause}, and no rank stands out") if asked else finding
        return finding.with_evidence(*others, partly)
    where = straggler.problem or f"is at {straggler.frames[0]}"
    finding = finding._replace(
        cause=f"{pause}; rank {straggler.rank} on {straggler.node} {where}",
        rank=straggler.rank,
        pod=straggler.pod,
        node=straggler.node,
    )
    return finding.with_evidence(*symptoms.relevant_frames(straggler.frames[::-1]), *others, partly)


def _describe_pause(facts: Facts, length: str) -> str:
    phase = next((f" in phase {each.phase}" for each in facts.ranks or () if each.phase), "")
    since = "" if facts.step is None else f" since step {facts.step}"
    return f"no progress{since} for {length}{phase}"
