"""Find the rank that holds the others up, or data that holds them all up.

A rank is slow if it works longer on a step than the median rank, by more than noise explains, and the median
rank waits longer by about as much. Each pod reports at its own time, so without that second sign a change in
all ranks' work would look like a difference between them. Nothing is evicted: the cause is seldom the node.
"""

import dataclasses
import math
from collections.abc import Sequence
from statistics import median, median_low

from msgspec.structs import replace

from torchrelay.model.progress import COMPUTE, DATA, DATA_BOUND, GC, SLOW_RANK, Slowness
from torchrelay.plan.supervised.group import Group
from torchrelay.protocol.messages import StepProfile

_LEAST_EXCESS = 0.05
"""Of the median rank's work."""
_LEAST_COST = 0.02
"""Of the job's time."""
_LEAST_SECONDS = 0.0025
"""On a busy host, the kernel's scheduling alone makes ranks differ by a millisecond or two."""
_STANDARD_ERRORS = 4
_ENOUGH_STEPS, _EARLY_EXCESS = 20, 2
"""With fewer steps, only a rank whose excess is this many times the median rank's work is named."""
_LOGGING_ALLOWANCE = 0.5
"""Rank 0 may spend this much of the median rank's work more between steps, where scripts log."""
_DATA_SHARE, _DATA_SECONDS = 0.25, 0.005
_HYSTERESIS = 0.6
"""A verdict stands until its signs have fallen to this share of the limits, so that it does not flap."""
_MAX_PERCENT = 10**8


def find(group: Group, known: Slowness | None) -> Slowness | None:
    """Return what slows the attempt. `known` is the last verdict on it."""
    if not all(member.report or member.had_succeeded for member in group.members):
        return known  # A new operator has yet to hear from some.
    found = judge(profiles_of(group), known)
    pod = next((each.pod for each in group.members if found and found.rank in each.ranks), None)
    return replace(found, pod=pod.name, node=pod.spec.node_name) if found and pod else found


def is_news(found: Slowness | None, known: Slowness | None) -> bool:
    """Return whether the verdict has changed, or its cost has grown much, as it does while a window fills."""
    if not (found and known):
        return found != known
    return (found.kind, found.rank) != (
        known.kind,
        known.rank,
    ) or found.cost_percent > 1.5 * known.cost_percent + 5


def profiles_of(group: Group) -> list[StepProfile]:
    return [
        profile
        for member in group.members
        if member.last_contact
        for profile in member.last_contact.report.progress.profiles
        if profile.rank in member.ranks
    ]


def judge(profiles: Sequence[StepProfile], known: Slowness | None = None) -> Slowness | None:
    profiles = [each for each in profiles if each.work > 0]
    return (_slow_rank(profiles, known) or _data_bound(profiles, known)) if profiles else None


def _slow_rank(profiles: Sequence[StepProfile], known: Slowness | None) -> Slowness | None:
    profiles = _without_logging(profiles)
    work = median_low(each.work for each in profiles)
    typical = next(each for each in profiles if each.work == work)
    known_rank = known.rank if known else None
    suspects = (each for each in profiles if each.work > work * (1 + _HYSTERESIS * _LEAST_EXCESS))
    slow = [
        each for each in suspects if _is_slow(each, typical, _HYSTERESIS if each.rank == known_rank else 1)
    ]
    if not slow:
        return None
    # Ranks that are about as slow as each other do not take turns at being named.
    worst = max(slow, key=lambda each: (each.work - work) / (_HYSTERESIS if each.rank == known_rank else 1))
    excess = worst.work - work
    by_cause = {
        COMPUTE: worst.compute - typical.compute,
        DATA: worst.data - typical.data,
        GC: worst.gc - typical.gc,
    }
    return Slowness(
        kind=SLOW_RANK,
        cause=max(by_cause, key=by_cause.__getitem__),
        cost_percent=round(100 * excess / (worst.work + worst.waiting)),
        rank=worst.rank,
        slower_percent=round(min(100 * excess / work, _MAX_PERCENT)),
        other_ranks=len(slow) - 1,
    )


def _without_logging(profiles: Sequence[StepProfile]) -> list[StepProfile]:
    """Count the time that only rank 0 spends between steps as waiting, and so not against it."""
    others = [each for each in profiles if each.rank]
    first = next((each for each in profiles if not each.rank), None)
    if not (first and others):
        return list(profiles)
    extra = min(first.between, first.compute) - median_low(each.between for each in others)
    logging = max(0, min(extra, _LOGGING_ALLOWANCE * median_low(each.work for each in others)))
    excused = dataclasses.replace(
        first,
        compute=first.compute - logging,
        waiting=first.waiting + logging,
        median_waiting=first.median_waiting + logging,
    )
    return [excused, *others]


def _is_slow(rank: StepProfile, typical: StepProfile, scale: float) -> bool:
    excess = rank.work - typical.work
    least = max(
        _LEAST_SECONDS,
        (_LEAST_EXCESS if rank.steps >= _ENOUGH_STEPS else _EARLY_EXCESS) * typical.work,
        _LEAST_COST * (rank.work + rank.waiting),
        _STANDARD_ERRORS * math.hypot(rank.error, typical.error),
    )
    waited = max(typical.waiting - rank.waiting, typical.median_waiting - rank.median_waiting)
    return excess >= scale * least and waited >= scale * excess / 2


def _data_bound(profiles: Sequence[StepProfile], known: Slowness | None) -> Slowness | None:
    if min(each.steps for each in profiles) < _ENOUGH_STEPS:
        return None
    scale = _HYSTERESIS if known and known.kind == DATA_BOUND else 1
    share = median_low(each.data / (each.work + each.waiting) for each in profiles)
    if share < scale * _DATA_SHARE or median(each.data for each in profiles) < scale * _DATA_SECONDS:
        return None
    return Slowness(kind=DATA_BOUND, cause=DATA, cost_percent=round(100 * share))
