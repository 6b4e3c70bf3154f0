"""How far a rank has come: a few bytes that it shares with its agent, so telling costs no system call."""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

from torchrelay.wire.stopwatch import STOPWATCH_BYTES, Stopwatch

BOARD_VARIABLE = "TORCHRELAY_BOARD"

_COUNT = struct.Struct("q")
_PHASE = struct.Struct("d64s")
_STEP, _SAVED_STEP, _OPTIMIZER_STEPS, _PHASE_CHANGES, _PHASE_AT = range(0, 40, 8)
# Ranks may run an older release than their agent, so fields are only ever added at the end.
_SAVES = _PHASE_AT + _PHASE.size
_PLACE_BYTES = 1024
_SAVE = struct.Struct(f"q{_PLACE_BYTES}s")
_SAVE_AT = (_SAVES + _COUNT.size, _SAVES + _COUNT.size + _SAVE.size)
_STOPWATCH_AT = _SAVE_AT[-1] + _SAVE.size
_SIZE = _STOPWATCH_AT + STOPWATCH_BYTES


class Reading(NamedTuple):
    step: int | None
    saved_step: int | None
    optimizer_steps: int
    phase_changes: int
    phase: str
    phase_limit: float
    saved_place: str = ""


class Board:
    """The rank writes and the agent reads. Steps are stored plus one, so that zeroes mean "none yet"."""

    def __init__(self, path: str) -> None:
        with Path(path).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        # An older agent's board has no room for it.
        self.stopwatch = Stopwatch(
            self._memory if len(self._memory) >= _SIZE else bytearray(_SIZE), _STOPWATCH_AT
        )

    @classmethod
    def create(cls, path: str) -> Board:
        Path(path).write_bytes(bytes(_SIZE))
        return cls(path)

    @classmethod
    def of_this_rank(cls) -> Board | None:
        """None when no agent is watching."""
        try:
            return cls(os.environ[BOARD_VARIABLE])
        except (KeyError, OSError, ValueError):
            return None

    def set_step(self, step: int) -> None:
        self.stopwatch.on_step(int(step))  # It may be a tensor that changes in place.
        _COUNT.pack_into(self._memory, _STEP, step + 1)

    def set_saved_step(self, step: int, place: str = "") -> None:
        """Two records take turns, so the one being read is whole. A place that is too long is left out."""
        if len(self._memory) >= _STOPWATCH_AT:
            saves, text = self._count(_SAVES) + 1, place.encode(errors="replace")
            fitting = text if len(text) <= _PLACE_BYTES else b""
            _SAVE.pack_into(self._memory, _SAVE_AT[saves % 2], step + 1, fitting)
            _COUNT.pack_into(self._memory, _SAVES, saves)
        _COUNT.pack_into(self._memory, _SAVED_STEP, step + 1)

    def count_optimizer_step(self) -> None:
        self.stopwatch.on_optimizer_step()
        _COUNT.pack_into(self._memory, _OPTIMIZER_STEPS, self._count(_OPTIMIZER_STEPS) + 1)

    def set_phase(self, name: str, limit_seconds: float = 0) -> None:
        """An empty name ends the phase."""
        self.stopwatch.on_phase(name)
        _PHASE.pack_into(self._memory, _PHASE_AT, limit_seconds, name.encode(errors="replace"))
        _COUNT.pack_into(self._memory, _PHASE_CHANGES, self._count(_PHASE_CHANGES) + 1)

    def read(self) -> Reading:
        step, saved_step, place = self._count(_STEP), self._count(_SAVED_STEP), b""
        if len(self._memory) >= _STOPWATCH_AT and (saves := self._count(_SAVES)):
            saved_step, place = _SAVE.unpack_from(self._memory, _SAVE_AT[saves % 2])
        limit, name = _PHASE.unpack_from(self._memory, _PHASE_AT)
        return Reading(
            step - 1 if step > 0 else None,
            saved_step - 1 if saved_step > 0 else None,
            self._count(_OPTIMIZER_STEPS),
            self._count(_PHASE_CHANGES),
            name.rstrip(b"\0").decode(errors="ignore"),
            limit,
            place.rstrip(b"\0").decode(errors="ignore"),
        )

    def close(self) -> None:
        self._memory.close()

    def _count(self, offset: int) -> int:
        return int(_COUNT.unpack_from(self._memory, offset)[0])
