"""Copy a snapshot beside the next forward and backward pass, while its tensors stay as they are.

Parameters and optimizer state normally change only in `optimizer.step()`, which waits for the copy. A script
can also change them by hand, even unseen by autograd. So their row sums are taken at the boundary and go into
their checksums: a copy that has met a change fails those, and is never loaded.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any, Callable, Collection, Mapping

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchrelay.train.runtime.digests import row_sums
from torchrelay.train.runtime.gradients import untraced
from torchrelay.train.runtime.ranks import local_of
from torchrelay.train.runtime.sigterm import leave_signals_to_main_thread
from torchrelay.train.snapshots.file import TensorEntry, bytes_of

SMALLEST_COPY_BYTES = 16 << 20
"""Less than this is copied in a few milliseconds."""
_NICENESS, _SHARE_OF_A_BUSY_CORE = 10, 0.1
_CLONED_SHARE = 1 / 8


def late_keys(tensors: Mapping[str, torch.Tensor], trained: Collection[str]) -> set[str]:
    """Return the tensors that can be copied late, or none if that would gain little.

    On a GPU it is none, as such a copy has not been tested there.
    """
    local = {key: local_of(each) for key, each in tensors.items()}
    if any(each.device.type != "cpu" for each in local.values()):
        return set()
    keys = {key for key in trained if local[key].is_contiguous()}
    late, whole = (sum(local[key].nbytes for key in each) for each in (keys, local))
    return keys if late >= SMALLEST_COPY_BYTES and whole - late <= _CLONED_SHARE * whole else set()


class HeldTensors:
    """The tensors of a boundary. Those in `late` stay live, and the others are cloned."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], late: Collection[str]) -> None:
        self._sums = {key: row_sums(bytes_of(tensors[key])) for key in late}
        self.tensors = {
            key: each if key in late or not late else each.clone() for key, each in tensors.items()
        }

    def entries(self) -> dict[str, TensorEntry]:
        return {key: TensorEntry.of(each, self._sums.get(key)) for key, each in self.tensors.items()}

    def have_changed(self) -> bool:
        return not all(sums.equal(row_sums(bytes_of(self.tensors[key]))) for key, sums in self._sums.items())


class BackgroundCopy:
    """Runs one copy at a time in a thread of low priority, and holds every optimizer's step until it ends."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._hook: Any = None
        self._started_at, self._awaited_at = 0.0, float("inf")

    def start(self, copy: Callable[[], None]) -> None:
        def run() -> None:
            leave_signals_to_main_thread()
            os.nice(_NICENESS)  # On Linux it applies to this thread alone.
            copy()

        self._hook = self._hook or register_optimizer_step_pre_hook(untraced(lambda _: self.wait()))
        self._started_at, self._awaited_at = time.monotonic(), float("inf")
        self._thread = threading.Thread(target=run, name="torchrelay-snapshots", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if thread := self._thread:
            self._awaited_at = time.monotonic()
            thread.join()
            self._thread = None

    def seconds_of_training(self, since: float) -> float:
        """Return how long the training has stood still for a snapshot that began at `since`.

        In the thread, that includes the share that it took of a core that the training wanted.
        """
        now = time.monotonic()
        if threading.current_thread() is not self._thread:
            return now - since
        overlap = min(now, self._awaited_at) - self._started_at
        return now - since - overlap + _SHARE_OF_A_BUSY_CORE * max(0, overlap - time.thread_time())

    def close(self) -> None:
        self.wait()
        if self._hook:
            self._hook.remove()
