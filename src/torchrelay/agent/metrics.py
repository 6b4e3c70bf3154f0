"""Collect one attempt's speed, logged numbers and step profiles, for the report's `Progress`."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Sequence

from torchrelay.agent.rank_process import RankProcess
from torchrelay.agent.step_profile import StepHistory
from torchrelay.protocol import series
from torchrelay.protocol.messages import Progress, Series
from torchrelay.protocol.ring_buffer import StepSplit

_RATE_SECONDS = 20
_STALL_STEPS = 3


class MetricsCollector:
    def __init__(self) -> None:
        self._speed = SpeedEstimator()
        self._histories: dict[int, StepHistory] = {}
        self._series: dict[int, dict[str, series.Points]] = {}
        """By rank, and then by name."""

    def add_to(self, progress: Progress, ranks: Sequence[RankProcess]) -> Progress:
        for process in ranks:
            rank = process.directory.rank
            if process.step_splits:
                history = self._histories.setdefault(rank, StepHistory(rank))
                history.add(StepSplit(*each) for each in process.step_splits.read_new())
            if process.logged_values:
                self._add_values(self._series.setdefault(rank, {}), process.logged_values.read_new())
        by_name: dict[str, series.Points] = {}
        for logged in self._series.values():
            by_name.update((name, points) for name, points in logged.items() if name not in by_name)
        return replace(
            progress,
            total_steps=max((each.snapshot.total_steps or 0 for each in ranks), default=0) or None,
            steps_per_second=self._speed.update(progress),
            series=[Series(name, series.format_points(points)) for name, points in by_name.items()],
            profiles=[each.profile for each in self._histories.values() if each.profile],
        )

    @staticmethod
    def _add_values(logged: dict[str, series.Points], records: list[tuple[int, float, bytes]]) -> None:
        new: dict[str, series.Points] = {}
        for step, value, padded in records:
            new.setdefault(padded.rstrip(b"\0").decode(errors="ignore"), []).append((step, value))
        for name, points in new.items():
            if name in logged or len(logged) < series.MAX_SERIES:
                logged[name] = series.downsampled(series.extended(logged.get(name, []), points))


class SpeedEstimator:
    """Estimates the steps a second over the last 20 s, or over the last step if that took longer."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()
        self._counts_reported_steps = False

    def update(self, progress: Progress) -> float | None:
        """Return None until start-up is over, and 0 once the steps have stopped."""
        samples, is_reported = self._samples, bool(progress.step)
        step = progress.step or progress.optimizer_steps
        # While the reported step stays 0, the time of an optimizer step is not reported.
        stepped_at = progress.elapsed if progress.step == 0 else progress.stepped_at
        if is_reported != self._counts_reported_steps or (samples and step < samples[-1][1]):
            samples.clear()
        self._counts_reported_steps = is_reported
        has_begun = progress.began_at is not None and step != progress.first_step
        if has_begun and stepped_at is not None and not (samples and step == samples[-1][1]):
            samples.append((stepped_at, step))
        while len(samples) > 2 and samples[-1][0] - samples[1][0] >= _RATE_SECONDS:
            samples.popleft()
        if len(samples) < 2 or (seconds := samples[-1][0] - samples[0][0]) <= 0:
            return None
        longest_pause = max(_RATE_SECONDS, _STALL_STEPS * seconds / (len(samples) - 1))
        if progress.elapsed - samples[-1][0] > longest_pause:
            return 0
        return float(f"{(samples[-1][1] - samples[0][1]) / seconds:.4g}")
