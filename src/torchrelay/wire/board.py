"""How far a rank has come: a few bytes that it shares with its agent, so telling costs no system call."""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path
from typing import NamedTuple

BOARD_VARIABLE = "TORCHRELAY_BOARD"

_COUNT = struct.Struct("q")
_PHASE = struct.Struct("d64s")
_STEP, _SAVED_STEP, _OPTIMIZER_STEPS, _PHASE_CHANGES, _PHASE_AT = range(0, 40, 8)
_SIZE = _PHASE_AT + _PHASE.size


class Reading(NamedTuple):
    step: int | None
    saved_step: int | None
    optimizer_steps: int
    phase_changes: int
    phase: str
    phase_limit: float


class Board:
    """The rank writes and the agent reads. Steps are stored plus one, so that zeroes mean "none yet"."""

    def __init__(self, path: str) -> None:
        with Path(path).open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), _SIZE)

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
        _COUNT.pack_into(self._memory, _STEP, step + 1)

    def set_saved_step(self, step: int) -> None:
        _COUNT.pack_into(self._memory, _SAVED_STEP, step + 1)

    def count_optimizer_step(self) -> None:
        _COUNT.pack_into(self._memory, _OPTIMIZER_STEPS, self._count(_OPTIMIZER_STEPS) + 1)

    def set_phase(self, name: str, limit_seconds: float = 0) -> None:
        """An empty name ends the phase."""
        _PHASE.pack_into(self._memory, _PHASE_AT, limit_seconds, name.encode(errors="replace"))
        _COUNT.pack_into(self._memory, _PHASE_CHANGES, self._count(_PHASE_CHANGES) + 1)

    def read(self) -> Reading:
        step, saved_step = self._count(_STEP), self._count(_SAVED_STEP)
        limit, name = _PHASE.unpack_from(self._memory, _PHASE_AT)
        return Reading(
            step - 1 if step > 0 else None,
            saved_step - 1 if saved_step > 0 else None,
            self._count(_OPTIMIZER_STEPS),
            self._count(_PHASE_CHANGES),
            name.rstrip(b"\0").decode(errors="ignore"),
            limit,
        )

    def close(self) -> None:
        self._memory.close()

    def _count(self, offset: int) -> int:
        return int(_COUNT.unpack_from(self._memory, offset)[0])
