"""Time a rank's steps and saves. The rank does this itself, since its agent polls only once a second."""

from __future__ import annotations

import mmap
import struct
from time import monotonic
from typing import NamedTuple

_NUMBER = struct.Struct("d")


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


_ALL = struct.Struct("d" * len(StepTimes._fields))
_OFFSETS = {name: index * _NUMBER.size for index, name in enumerate(StepTimes._fields)}
TIMER_BYTES = _ALL.size


class StepTimer:
    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory, self._offset = memory, offset
        self._step: int | None = None
        self._is_catching_up = True
        self._has_optimized = False
        self._saving_since: float | None = None

    def read(self) -> StepTimes:
        return StepTimes(*_ALL.unpack_from(self._memory, self._offset))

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
