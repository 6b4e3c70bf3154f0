"""Every rank is alive, and none gets on."""

from collections import Counter

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.causes import containers, symptoms
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.explain.wording import count
from torchrelay.model.duration import short_duration

_MOVING_SECONDS = 15
"""Status lags by a few seconds, and no pause as short as this counts as a stall."""


def is_stalled(facts: Facts) -> bool:
    attempt = facts.live_attempt
    quiet = [each.quiet_seconds for each in facts.pulses or () if each.quiet_seconds is not None]
    return bool(attempt and attempt.stalled_since) and min(quiet, default=_MOVING_SECONDS) >= _MOVING_SECONDS


def stalled(facts: Facts) -> Finding | None:
    attempt = facts.live_attempt
    if attempt is None or not is_stalled(facts):
        return None
    phase = next((f" in phase {each.phase}" for each in facts.pulses or () if each.phase), "")
    since = "" if facts.step is None else f" since step {facts.step}"
    pause = f"no progress{since} for {facts.ago(attempt.stalled_since)}{phase}"
    output = facts.log.text.rpartition(f"torchrelay: attempt {attempt.number} starts")[2]
    if known := symptoms.shared_memory(facts, output):
        return containers.headed(known, f"there has been {pause}")

    limit = facts.job.options.hang_after
    if limit:
        advice = f"--hang-after restarts it after {short_duration(limit)}; until then, look at all ranks"
    else:
        advice = (
            "it has no --hang-after, so nothing ends this; look at all ranks, then start it again with one"
        )
    finding = Finding(kinds.STALL, pause, (), advice, facts.command("stacks"))
    odd, asked = facts.odd, len(facts.positions)
    places = Counter(each.frames[0] for each in facts.positions if each.frames and each != odd)
    others = [f"{count(number, 'rank')} at {place}" for place, number in places.most_common(2)]
    partly = (
        f"Only {asked} of its {attempt.world_size} ranks were asked" if 0 < asked < attempt.world_size else ""
    )
    if odd is None:
        finding = finding._replace(cause=f"{pause}, and no rank stands out") if asked else finding
        return finding.with_evidence(*others, partly)
    where = odd.problem or f"is at {odd.frames[0]}"
    finding = finding._replace(
        cause=f"{pause}; rank {odd.rank} on {odd.node} {where}", rank=odd.rank, pod=odd.pod, node=odd.node
    )
    return finding.with_evidence(*symptoms.telling_frames(odd.frames[::-1]), *others, partly)
