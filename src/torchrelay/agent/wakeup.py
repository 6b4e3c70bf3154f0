"""A self-pipe, to wake a thread that is polling file descriptors."""

from __future__ import annotations

import os
import select
from contextlib import suppress
from typing import Iterable


class WakeupPipe:
    def __init__(self) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        os.set_blocking(self.writer, False)

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.writer, b"\0")

    def wait(self, seconds: float | None, readable: Iterable[int] = (), writable: Iterable[int] = ()) -> None:
        """Block until `wake` is called or a descriptor is ready. A `wake` since the last wait counts too."""
        poll = select.poll()
        events = dict.fromkeys([self.reader, *readable], select.POLLIN)
        for file in writable:
            events[file] = events.get(file, 0) | select.POLLOUT
        for file, mask in events.items():
            poll.register(file, mask)
        if (self.reader, select.POLLIN) in poll.poll(None if seconds is None else max(seconds, 0) * 1000):
            os.read(self.reader, 65536)
