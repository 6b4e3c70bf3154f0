"""A rank's progress, in memory that it shares with its agent, so that reporting costs no system call."""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path
from time import monotonic
from typing import NamedTuple

PROGRESS_VARIABLE = "TORCHRELAY_BOARD"


class StepTimes(NamedTuple):
    """Times are by the machine's monotonic clock. Zero means never."""

    first_reported_at: float = 0
    first_step: float = 0
    began_at: float = 0
    """The end of the step after that one. It is part of the start-up, since it compiles and allocates."""
    advanced_at: float = 0
    """The last change of the reported step or phase."""
    first_optimizer_step_at: float = 0
    last_optimizer_step_at: float = 0
    saving_seconds: float = 0
    redone_seconds: float = 0
    step_to_beat: float = 0
    """The highest step of earlier attempts. This is the only field that the agent writes."""


_NUMBER = struct.Struct("d")
_TIMES = struct.Struct("d" * len(StepTimes._fields))
_OFFSETS = {name: index * _NUMBER.size for index, name in enumerate(StepTimes._fields)}
_COUNT = struct.Struct("q")
_PHASE = struct.Struct("d64s")
_STEP, _UNUSED, _OPTIMIZER_STEPS, _PHASE_CHANGES, _PHASE_AT = range(0, 40, 8)
_TEXT_BYTES = 1024
_SLOT = struct.Struct(f"q{_TEXT_BYTES}s")
_RECORD_BYTES = _COUNT.size + 2 * _SLOT.size
"""A count of writes, and two slots that take turns, so that the one being read is whole."""
# A rank and its agent may be of different releases, so fields are only ever added at the end.
# The oldest agents' files end after the timer.
_SAVES = _PHASE_AT + _PHASE.size
_TIMER_AT = _SAVES + _RECORD_BYTES
_SAVE_FAILURES = _TIMER_AT + _TIMES.size
_COLLECTIVE_TIMEOUT = _SAVE_FAILURES + _RECORD_BYTES
_SNAPSHOT_STEP = _COLLECTIVE_TIMEOUT + _COUNT.size
_FROM_SNAPSHOT = _SNAPSHOT_STEP + _COUNT.size
_SNAPSHOT_SUFFICES = _FROM_SNAPSHOT + _COUNT.size
_TOTAL_STEPS = _SNAPSHOT_SUFFICES + _COUNT.size
_SIZE = _TOTAL_STEPS + _COUNT.size


class ProgressSnapshot(NamedTuple):
    step: int | None
    saved_step: int | None
    optimizer_steps: int
    phase_changes: int
    phase: str
    phase_limit: float
    saved_place: str = ""
    failed_save_step: int | None = None
    """The step of the latest save, if that save failed."""
    failed_save_reason: str = ""
    collective_timeout: float = 0
    """That of the default process group, in seconds. 0 if it has none."""
    snapshot_step: int | None = None
    from_snapshot: bool = False
    total_steps: int | None = None


class SharedProgress:
    """A mapped file that the rank writes and the agent reads. Steps are stored plus one: 0 means none."""

    def __init__(self, path: str) -> None:
        with Path(path).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self.timer = StepTimer(self._memory, _TIMER_AT)

    @classmethod
    def create(cls, path: str) -> SharedProgress:
        Path(path).write_bytes(bytes(_SIZE))
        return cls(path)

    @classmethod
    def of_this_rank(cls) -> SharedProgress | None:
        """Open this rank's file, or return None if no agent supervises it."""
        try:
            return cls(os.environ[PROGRESS_VARIABLE])
        except (KeyError, OSError, ValueError):
            return None

    def set_step(self, step: int) -> None:
        step = int(step)  # It may be a tensor that changes in place.
        self.timer.on_step(step)
        _COUNT.pack_into(self._memory, _STEP, step + 1)

    def current_step(self) -> int:
        """Return the reported step, or else the count of optimizer steps."""
        step = self._count(_STEP)
        return step - 1 if step > 0 else self.optimizer_steps

    @property
    def optimizer_steps(self) -> int:
        return self._count(_OPTIMIZER_STEPS)

    def set_total_steps(self, total: int) -> None:
        self._set_count(_TOTAL_STEPS, total)

    def set_saved_step(self, step: int, place: str = "") -> None:
        """Record a complete save, and clear any failure. A place that is too long is left out."""
        text = place.encode(errors="replace")
        self._write_record(_SAVES, step + 1, text if len(text) <= _TEXT_BYTES else b"")
        self._write_record(_SAVE_FAILURES, 0, b"")

    def set_save_failure(self, step: int, reason: str) -> None:
        """Record that the save of `step` failed. The reason is made one line, and cut if it is too long."""
        self._write_record(_SAVE_FAILURES, step + 1, " ".join(reason.split()).encode(errors="replace"))

    def count_optimizer_step(self) -> None:
        _COUNT.pack_into(self._memory, _OPTIMIZER_STEPS, self._count(_OPTIMIZER_STEPS) + 1)

    def set_phase(self, name: str, limit_seconds: float = 0) -> None:
        """Enter a phase. An empty name ends it."""
        self.timer.on_phase(name)
        _PHASE.pack_into(self._memory, _PHASE_AT, limit_seconds, name.encode(errors="replace"))
        _COUNT.pack_into(self._memory, _PHASE_CHANGES, self._count(_PHASE_CHANGES) + 1)

    def set_collective_timeout(self, seconds: float) -> None:
        self._set_count(_COLLECTIVE_TIMEOUT, round(seconds * 1000))

    def set_snapshot_step(self, step: int | None) -> None:
        self._set_count(_SNAPSHOT_STEP, 0 if step is None else step + 1)

    def set_from_snapshot(self) -> None:
        self._set_count(_FROM_SNAPSHOT, 1)

    @property
    def snapshot_suffices(self) -> bool:
        """The agent sets it from its order, for the rank to read."""
        return bool(self._count(_SNAPSHOT_SUFFICES))

    @snapshot_suffices.setter
    def snapshot_suffices(self, value: bool) -> None:
        self._set_count(_SNAPSHOT_SUFFICES, value)

    def read(self) -> ProgressSnapshot:
        step, snapshot_step = self._count(_STEP), self._count(_SNAPSHOT_STEP)
        saved_step, place = self._read_record(_SAVES)
        failed_step, reason = self._read_record(_SAVE_FAILURES)
        limit, name = _PHASE.unpack_from(self._memory, _PHASE_AT)
        return ProgressSnapshot(
            step - 1 if step > 0 else None,
            saved_step - 1 if saved_step > 0 else None,
            self._count(_OPTIMIZER_STEPS),
            self._count(_PHASE_CHANGES),
            name.rstrip(b"\0").decode(errors="ignore"),
            limit,
            place,
            failed_step - 1 if failed_step > 0 else None,
            reason,
            self._count(_COLLECTIVE_TIMEOUT) / 1000,
            snapshot_step - 1 if snapshot_step > 0 else None,
            bool(self._count(_FROM_SNAPSHOT)),
            max(0, self._count(_TOTAL_STEPS)) or None,
        )

    def close(self) -> None:
        self._memory.close()

    def _write_record(self, offset: int, number: int, text: bytes) -> None:
        """Write to the slot that is not being read, then switch slots."""
        if len(self._memory) >= offset + _RECORD_BYTES:
            writes = self._count(offset) + 1
            _SLOT.pack_into(self._memory, _slot_at(offset, writes), number, text)
            _COUNT.pack_into(self._memory, offset, writes)

    def _read_record(self, offset: int) -> tuple[int, str]:
        if len(self._memory) < offset + _RECORD_BYTES or not (writes := self._count(offset)):
            return 0, ""
        number, text = _SLOT.unpack_from(self._memory, _slot_at(offset, writes))
        return number, text.rstrip(b"\0").decode(errors="ignore")

    def _count(self, offset: int) -> int:
        return int(_COUNT.unpack_from(self._memory, offset)[0]) if offset < len(self._memory) else 0

    def _set_count(self, offset: int, count: int) -> None:
        if offset < len(self._memory):
            _COUNT.pack_into(self._memory, offset, count)


def _slot_at(record: int, writes: int) -> int:
    return record + _COUNT.size + writes % 2 * _SLOT.size


class StepTimer:
    """Times a rank's steps and saves. The rank does this itself, since its agent polls only once a second."""

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory, self._offset = memory, offset
        self._step: int | None = None
        self._is_catching_up = True
        self._has_optimized = False
        self._saving_since: float | None = None

    def read(self) -> StepTimes:
        return StepTimes(*_TIMES.unpack_from(self._memory, self._offset))

    def set_step_to_beat(self, step: int) -> None:
        self._write("step_to_beat", step)

    def on_step(self, step: int) -> None:
        if step == self._step:
            return
        self._step, now = step, monotonic()
        self._write("advanced_at", now)
        if not self._is_catching_up:
            return
        timing = self.read()
        if not timing.first_reported_at:
            self._write("first_step", step)
            self._write("first_reported_at", now)
            return
        if not timing.began_at:
            self._write("saving_seconds", 0)
            self._write("began_at", now)
        else:
            self._write("redone_seconds", max(0, now - timing.began_at - timing.saving_seconds))
        self._is_catching_up = step < timing.step_to_beat

    def on_optimizer_step(self) -> None:
        now = monotonic()
        if not (self._has_optimized or self.read().first_optimizer_step_at):
            self._write("first_optimizer_step_at", now)
        self._has_optimized = True
        self._write("last_optimizer_step_at", now)

    def on_phase(self, name: str) -> None:
        now = monotonic()
        if self._saving_since is not None:
            self._write("saving_seconds", self.read().saving_seconds + now - self._saving_since)
        self._saving_since = now if is_saving(name) else None
        self._write("advanced_at", now)

    def _write(self, name: str, value: float) -> None:
        _NUMBER.pack_into(self._memory, self._offset + _OFFSETS[name], value)


def is_saving(phase: str) -> bool:
    return phase.partition(":")[0] == "save"
