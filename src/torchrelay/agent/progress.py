"""Combine the shared progress and the output times of a pod's ranks into the report's `Progress`."""

from __future__ import annotations

import time
from typing import Iterable, Sequence

from torchrelay.agent.rank import SET_UP_STEPS
from torchrelay.agent.rank_process import RankProcess
from torchrelay.protocol.messages import Progress, RankExit, RankProgress
from torchrelay.protocol.shared_progress import ProgressSnapshot, StepTimes


class ProgressCollector:
    """Tracks one attempt. Times that ranks do not record are only as precise as `read` is frequent."""

    def __init__(self) -> None:
        self._started_at = self._read_at = time.monotonic()
        self._started_at_unix = time.time()
        self._stepped_at: float | None = None
        self._saved_at: float | None = None
        self._ended_at: float | None = None
        self._finished_at: float | None = None
        self._advanced_at: float | None = None
        self._has_stepped = self._reports_seldom = False
        self._longest_pause = 0.0
        self._optimized_at: dict[int, float] = {}

    def read(self, ranks: Sequence[RankProcess], endings: Sequence[RankExit]) -> Progress:
        before = [process.snapshot for process in ranks]
        for process in ranks:
            process.snapshot = process.shared_progress.read()
        # Ranks write these first, so they are never older than the readings.
        timings = [process.shared_progress.timer.read() for process in ranks]
        now = time.monotonic()
        snapshots = [process.snapshot for process in ranks]
        steps = [each.step for each in snapshots if each.step is not None]
        had_stepped = self._has_stepped
        self._note_steps(zip(before, snapshots, timings), now, are_reported=bool(steps))
        if self._ended_at is None and any(rank_exit.exit_code != 0 for rank_exit in endings):
            self._ended_at = now
        if self._finished_at is None and 0 < len(ranks) <= len(endings):
            self._finished_at = now
        saved_step, saved_place = _last_save(snapshots)
        if saved_step != _last_save(before)[0]:
            self._saved_at = now
        failed_step, failed_reason = _last_failed_save(snapshots, saved_step)
        printed = [process.stdout.last_output_at for process in ranks]
        output_at = self._latest(*printed, *(process.stderr.last_output_at for process in ranks))
        if self._has_stepped and not had_stepped:  # The pauses so far were start-up.
            self._advanced_at, self._longest_pause = None, 0
        self._note_pause(max(self._latest(self._stepped_at) or 0, 0 if steps else output_at or 0))
        in_phase = max(snapshots, key=lambda each: (bool(each.phase), each.phase_limit), default=None)
        beginnings = self._beginnings(snapshots, timings, are_reported=bool(steps))
        optimized_at = min(filter(None, (each.first_optimizer_step_at for each in timings)), default=None)
        since_start = self._latest(optimized_at)
        return Progress(
            elapsed=self._latest(now) or 0,
            output_at=output_at,
            printed_at=self._latest(*printed),
            stepped_at=self._latest(self._stepped_at),
            has_stepped=self._has_stepped,
            ended_at=self._latest(self._ended_at),
            finished_at=self._latest(self._finished_at),
            step=max(steps, default=None),
            saved_step=saved_step,
            saved_place=saved_place,
            saved_at=self._latest(self._saved_at),
            failed_save_step=failed_step,
            failed_save_reason=failed_reason,
            phase=in_phase.phase if in_phase else "",
            phase_limit=in_phase.phase_limit if in_phase and in_phase.phase else 0,
            began_at=self._latest(min(filter(None, beginnings), default=None)),
            first_step=min(
                (max(int(each.first_step), 0) for each in timings if each.first_reported_at), default=None
            ),
            optimizer_steps=max((each.optimizer_steps for each in snapshots), default=0),
            training_since=None if since_start is None else self._started_at_unix + since_start,
            saving_seconds=self._longest(each.saving_seconds for each in timings),
            redone_seconds=self._longest(each.redone_seconds for each in timings),
            longest_pause=self._longest_pause,
            ranks=[
                RankProgress(each.directory.rank, each.snapshot.step, each.snapshot.optimizer_steps)
                for each in ranks
            ],
            snapshot_step=max((each.snapshot_step or 0 for each in snapshots), default=0) or None,
            from_snapshot=any(each.from_snapshot for each in snapshots),
            collective_timeout=min(
                (each.collective_timeout for each in snapshots if each.collective_timeout > 0), default=0
            ),
        )

    def _note_steps(
        self,
        changes: Iterable[tuple[ProgressSnapshot, ProgressSnapshot, StepTimes]],
        now: float,
        *,
        are_reported: bool,
    ) -> None:
        moments = []
        for index, (old, new, timing) in enumerate(changes):
            if (old.step, old.phase_changes) != (new.step, new.phase_changes):
                moments.append(timing.advanced_at)
            # Every optimizer's step is progress, though only one optimizer's are counted.
            if not are_reported and self._optimized_at.get(index, 0) != timing.last_optimizer_step_at:
                self._optimized_at[index] = timing.last_optimizer_step_at
                moments.append(timing.last_optimizer_step_at)
            self._has_stepped |= bool(new.optimizer_steps) or new.step not in (None, timing.first_step)
        if moments:
            # Whatever a rank's clock says, the change came since the last look.
            self._stepped_at = max(*moments, self._read_at)
        self._read_at = now

    def _beginnings(
        self, snapshots: list[ProgressSnapshot], timings: list[StepTimes], *, are_reported: bool
    ) -> list[float]:
        """Return when each rank finished starting up.

        For a script that reports only once an epoch, that is its first optimizer step.
        """
        self._reports_seldom |= any(
            snapshot.optimizer_steps > SET_UP_STEPS and not timing.began_at
            for snapshot, timing in zip(snapshots, timings)
        )
        if are_reported and not self._reports_seldom:
            return [each.began_at for each in timings]
        return [each.first_optimizer_step_at for each in timings]

    def _note_pause(self, advanced_at: float) -> None:
        if self._advanced_at:
            self._longest_pause = max(self._longest_pause, round(advanced_at - self._advanced_at, 4))
        self._advanced_at = advanced_at

    def _longest(self, spans: Iterable[float]) -> float:
        return self._latest(*(self._started_at + each for each in spans)) or 0

    def _latest(self, *times: float | None) -> float | None:
        """Return the latest time, in seconds since the start.

        It is clamped, since a rank can write any value and the coordinator rejects one out of range.
        """
        since_start = (min(each, time.monotonic()) - self._started_at for each in times if each is not None)
        return max((round(max(0, each), 4) for each in since_start), default=None)


def _last_save(snapshots: list[ProgressSnapshot]) -> tuple[int | None, str]:
    saves = [(each.saved_step, each.saved_place) for each in snapshots if each.saved_step is not None]
    return max(saves, default=(None, ""))


def _last_failed_save(snapshots: list[ProgressSnapshot], saved_step: int | None) -> tuple[int | None, str]:
    """Return the step and reason of the newest failed save with no later success, from the lowest rank."""
    failures = [
        (each.failed_save_step, each.failed_save_reason)
        for each in snapshots
        if each.failed_save_step is not None and (saved_step is None or each.failed_save_step > saved_step)
    ]
    return max(failures, key=lambda each: each[0]) if failures else (None, "")
