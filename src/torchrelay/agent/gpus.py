"""Read the use and memory of the ranks' GPUs from NVML, the driver's own library."""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from typing import Any, Sequence

from torchrelay.agent.rank import RankDirectory
from torchrelay.protocol.messages import GpuUse

_LIBRARY = "libnvidia-ml.so.1"
_POLL_SECONDS = 1


class GpuMonitor:
    """Polls on a thread, since NVML blocks on a GPU that has failed. Without NVML it reports nothing."""

    def __init__(self) -> None:
        self._ranks: Sequence[RankDirectory] = ()
        self._latest: tuple[Sequence[RankDirectory], list[GpuUse], float] = ((), [], 0)
        self._thread: threading.Thread | None = None

    def read(self, ranks: Sequence[RankDirectory]) -> list[GpuUse]:
        """Return the last readings of these ranks, which are the pod's running ones, if they are recent."""
        self._ranks = ranks
        if ranks and not self._thread:
            self._thread = threading.Thread(target=self._run, name="gpus", daemon=True)
            self._thread.start()
        polled, uses, polled_at = self._latest
        return uses if polled == ranks and time.monotonic() - polled_at < 10 * _POLL_SECONDS else []

    def _run(self) -> None:
        time.sleep(_POLL_SECONDS)  # The ranks' start comes first.
        with suppress(ImportError, OSError, AttributeError):
            nvml = Nvml()
            while nvml.count:
                ranks = self._ranks
                uses = [
                    nvml.use(each.rank, _gpu_of(each, index, nvml.count)) for index, each in enumerate(ranks)
                ]
                self._latest = ranks, [each for each in uses if each], time.monotonic()
                time.sleep(_POLL_SECONDS)


def _gpu_of(directory: RankDirectory, local_rank: int, count: int) -> str:
    """Return the UUID that the rank has reported, or until then the GPU of its local rank."""
    with suppress(OSError, ValueError):
        if uuid := directory.gpu.read_text():
            return uuid
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return visible[local_rank % len(visible)].strip()


class Nvml:
    """The few calls of NVML that are needed. Each returns 0 on success."""

    def __init__(self) -> None:
        import ctypes

        self._ctypes = ctypes
        self._library = ctypes.CDLL(_LIBRARY)
        count = ctypes.c_uint()
        has_failed = self._library.nvmlInit_v2() or self._library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        self.count = 0 if has_failed else count.value

    def use(self, rank: int, gpu: str) -> GpuUse | None:
        """Return the use of a GPU, given by its index or UUID."""
        ctypes, library = self._ctypes, self._library
        handle = ctypes.c_void_p()
        if gpu.isdecimal():
            has_failed = library.nvmlDeviceGetHandleByIndex_v2(int(gpu), ctypes.byref(handle))
        else:
            has_failed = not gpu or library.nvmlDeviceGetHandleByUUID(os.fsencode(gpu), ctypes.byref(handle))
        memory = None if has_failed else self._get("MemoryInfo", handle, ctypes.c_ulonglong * 3)
        if memory is None:
            return None
        total, _, used = memory
        [index] = self._get("Index", handle, ctypes.c_uint * 1) or [0]
        percent, _ = self._get("UtilizationRates", handle, ctypes.c_uint * 2) or (None, None)  # MIG has none.
        return GpuUse(rank, index, used >> 20, total >> 20, percent)

    def _get(self, name: str, handle: Any, fields: Any) -> list[int] | None:
        result = fields()
        return None if getattr(self._library, f"nvmlDeviceGet{name}")(handle, result) else list(result)
