"""Rules for a hang: every rank is alive, and none makes progress."""

from collections import Counter

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import containers, control, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.model.text import count
from torchrelay.model.units import short_duration

_MOVING_SECONDS = 15
"""Status lags by a few seconds, and no pause as short as this counts as a stall."""
_PAUSE_SECONDS = 60
_PHASE_SECONDS = 600


def is_moving(facts: Facts) -> bool:
    return facts.quiet_seconds is not None and facts.quiet_seconds < _MOVING_SECONDS


def is_stalled(facts: Facts) -> bool:
    attempt = facts.live_attempt
    return bool(attempt and attempt.stalled_since) and not is_moving(facts)


def unnoticed(facts: Facts) -> Finding | None:
    """Report a stall that the status lacks, because the operator is down, unreachable or too old."""
    quiet, cut_off = facts.quiet_seconds or 0, control.unreachable(facts)
    too_old = "" if facts.state.history else "Its operator or its CRD is too old to record stalls"
    reason = control.expired_lease(facts) or (cut_off.cause.capitalize() if cut_off else too_old)
    has_phase = any(each.phase for each in facts.ranks or ())
    if not reason or quiet < (_PHASE_SECONDS if has_phase else _PAUSE_SECONDS):
        return None
    cause = f"{_pause(facts, short_duration(quiet))}, and no operator judges whether that is a stall"
    advice = "look at all ranks, and have the operator checked with 'doctor'"
    return Finding(kinds.STALL, cause, (reason,), advice, facts.command("stacks"))


def stalled(facts: Facts) -> Finding | None:
    attempt = facts.live_attempt
    if attempt is None or not is_stalled(facts):
        return None
    pause = _pause(facts, facts.ago(attempt.stalled_since))
    if known := symptoms.shared_memory(facts, facts.log.text):
        return containers.with_description(known, f"there has been {pause}")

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


def _pause(facts: Facts, length: str) -> str:
    phase = next((f" in phase {each.phase}" for each in facts.ranks or () if each.phase), "")
    since = "" if facts.step is None else f" since step {facts.step}"
    return f"no progress{since} for {length}{phase}"
