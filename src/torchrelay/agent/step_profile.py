"""Sum up a rank's recent steps in robust statistics, which evaluations, saves and logging do not move."""

from __future__ import annotations

import math
from collections import deque
from itertools import takewhile
from typing import Callable, Iterable, NamedTuple, Sequence

from torchrelay.protocol.messages import StepProfile
from torchrelay.protocol.ring_buffer import StepSplit

_WARM_UP_STEPS = 2
_FEWEST_STEPS = 5
_SLOWDOWN = 3
"""After a few steps that take this many times as long, the earlier ones no longer count."""
_WINDOWS = (32, 64, 128, 320)
"""Each figure comes from the shortest that is precise enough, so noise costs time and raises no alarm."""
_SHORTEST_WINDOW_SECONDS = 1.5
_PRECISION = 0.015
"""The standard error to aim for, as a share of the rank's work."""
_TRIMMED = 2
_BURSTS, _BURST_STEPS = 4, 24
"""The fewest bursts, and the fewest steps that they span, to count as regular."""
_MAX_SECONDS = 10**6


class _Estimate(NamedTuple):
    value: float
    error: float


class StepHistory:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._steps: deque[StepSplit] = deque(maxlen=_WINDOWS[-1])
        self._count = 0
        self.profile: StepProfile | None = None
        """None until there are enough steps."""

    def add(self, steps: Iterable[StepSplit]) -> None:
        before = self._count
        for step in steps:
            self._count += 1
            if self._count > _WARM_UP_STEPS and all(abs(each) < _MAX_SECONDS for each in step):
                self._steps.append(step)
        if self._count > before and self._steps:
            self._drop_before_slowdown()
            self.profile = summarize(self._rank, list(self._steps))

    def _drop_before_slowdown(self) -> None:
        seconds = [each.data + each.compute + each.waiting + each.gc for each in self._steps][-_WINDOWS[0] :]
        if min(seconds[-_FEWEST_STEPS:]) > (limit := _SLOWDOWN * _median(seconds)):
            slow = sum(1 for _ in takewhile(lambda each: each > limit, reversed(seconds)))
            self._steps = deque(list(self._steps)[-slow:], _WINDOWS[-1])


def summarize(rank: int, steps: Sequence[StepSplit]) -> StepProfile | None:
    """Return a rank's typical step, from its steps in order."""
    usual_batches = _median([each.batches for each in steps[-_WINDOWS[0] :]])
    # A step that took more batches had an evaluation or the start of an epoch in it.
    steps = [each for each in steps if each.batches <= usual_batches]
    recent = steps[-_WINDOWS[0] :]
    work = _median([each.data + each.compute + each.gc for each in recent] or [0])
    seconds = work + _median([each.waiting for each in recent] or [0])
    if len(steps) < _FEWEST_STEPS or not seconds > 0:
        return None
    windows = [each for each in _WINDOWS if each * seconds >= _SHORTEST_WINDOW_SECONDS] or [_WINDOWS[-1]]

    def estimate(values: list[float], estimator: Callable[[list[float]], _Estimate]) -> _Estimate:
        for window in windows:
            result = estimator(values[-window:])
            if result.error <= _PRECISION * work or window >= len(values):
                break
        return result

    # Compute takes in whatever else a script does now and then. Data and collections come in bursts.
    compute = estimate([each.compute for each in steps], _by_median)
    data, collecting = (
        _or_regular_bursts(values, estimate(values, _by_trimmed_mean))
        for values in ([each.data for each in steps], [each.gc for each in steps])
    )
    waits = [each.waiting for each in steps]
    waiting = _or_regular_bursts(waits, _by_trimmed_mean(waits[-windows[0] :]))
    between = estimate([each.between for each in steps], _by_median)
    error = math.sqrt(compute.error**2 + data.error**2 + collecting.error**2)
    figures = (
        data.value,
        compute.value,
        waiting.value,
        collecting.value,
        between.value,
        error,
        _median(waits[-windows[0] :]),
    )
    return StepProfile(rank, len(steps), *(round(max(0, each), 5) for each in figures))


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]


def _by_median(values: list[float]) -> _Estimate:
    """The noise is taken from successive differences, so that a change of speed does not count as noise."""
    deviation = _median([abs(later - earlier) for earlier, later in zip(values, values[1:])]) / 0.954
    return _Estimate(_median(values), 1.253 * deviation / math.sqrt(len(values)))


def _by_trimmed_mean(values: list[float]) -> _Estimate:
    kept = sorted(values)[:-_TRIMMED]
    mean, winsorized = sum(kept) / len(kept), kept + kept[-1:] * _TRIMMED
    return _Estimate(mean, math.sqrt(sum((each - mean) ** 2 for each in winsorized)) / len(kept))


def _or_regular_bursts(values: list[float], usual: _Estimate) -> _Estimate:
    """Return the mean over the last few bursts instead, if they come at even intervals and it shows more.

    A DataLoader that falls behind stalls once in every `num_workers` steps, which is neither noise nor rare.
    """
    limit = 1.5 * sum(values) / len(values)
    bursts = [index for index, each in enumerate(values) if each > limit]
    earliest = [index for index in bursts[: 1 - _BURSTS] if index <= bursts[-1] - _BURST_STEPS][-1:]
    bursts = [index for index in bursts if earliest and index >= earliest[0]]
    gaps = [later - earlier for earlier, later in zip(bursts, bursts[1:])]
    if not gaps or max(*gaps, len(values) - 1 - bursts[-1]) > min(gaps) + 1:
        return usual
    total, sizes = sum(values[bursts[0] + 1 : bursts[-1] + 1]), [values[index] for index in bursts[1:]]
    if sum(sizes) < 0.8 * total or max(sizes) > 2 * min(sizes):
        return usual
    mean = total / sum(gaps)
    return max(usual, _Estimate(mean, mean / 10), key=lambda each: each.value - 4 * each.error)
