"""How a Session answers SIGTERM: with a last save, or with a snapshot that the next attempt takes over.

Before such a snapshot, it saves while the training goes on. So if the pods' memory is lost after all, the job
loses only the steps of the time for which a last save would have stopped it.
"""

from __future__ import annotations

import time
from enum import IntEnum

from torchrelay.train.runtime.config import save_grace
from torchrelay.train.runtime.reporting import snapshot_suffices
from torchrelay.train.runtime.sigterm import SigtermHandler
from torchrelay.train.snapshots.session import SessionSnapshots

_SHARE_OF_GRACE = 1 / 4
"""How long the training may go on. It slows the save down, and a second save must still fit."""


class StopAction(IntEnum):
    """What the ranks do at a boundary after SIGTERM. The highest of their choices wins."""

    SAVE_AND_EXIT = 0
    SAVE_AND_TRAIN_ON = 1
    SNAPSHOT_AND_EXIT = 2


class PlannedStop:
    def __init__(self, sigterm: SigtermHandler, snapshots: SessionSnapshots) -> None:
        self._sigterm, self._snapshots = sigterm, snapshots
        self._has_saved: bool | None = None
        """Whether the last save that ended after SIGTERM succeeded. None if there was none."""

    def may_train_on(self) -> bool:
        """Return whether this rank has been told to stop, but has time to train beside a save."""
        if not (self._sigterm.received and self._may_use_memory()):
            return False
        return time.monotonic() - self._sigterm.received_at < _SHARE_OF_GRACE * (save_grace() or 0)

    def choose(self) -> StopAction:
        if self._has_saved and self._may_use_memory():
            return StopAction.SNAPSHOT_AND_EXIT
        if self._has_saved is None and self.may_train_on():
            return StopAction.SAVE_AND_TRAIN_ON
        return StopAction.SAVE_AND_EXIT

    def note_save(self, *, succeeded: bool) -> None:
        if self._sigterm.received:
            self._has_saved = succeeded

    def _may_use_memory(self) -> bool:
        return snapshot_suffices() and self._snapshots.are_faster_than_a_save
