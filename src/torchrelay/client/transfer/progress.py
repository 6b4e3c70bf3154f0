"""A progress bar for uploads."""

import sys
import threading

from torchrelay.model.units import readable_size

_WIDTH = 30


class ProgressBar:
    """Shows on stderr if that is a terminal. Any thread may advance it."""

    def __init__(self) -> None:
        self.total = self._sent = 0
        self._showing = threading.Lock()

    def advance(self, size: int) -> None:
        with self._showing:
            self._sent = min(self._sent + size, self.total)
            if self._sent and sys.stderr.isatty():
                bar = f"[{'#' * (_WIDTH * self._sent // self.total):<{_WIDTH}}]"
                sizes = f"{readable_size(self._sent)} of {readable_size(self.total)}"
                print(f"\r{bar} {sizes:<24}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._sent and sys.stderr.isatty():
            print(file=sys.stderr)
