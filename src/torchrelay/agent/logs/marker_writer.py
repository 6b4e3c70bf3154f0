"""Write output to the pod's log, with the fewest `log_markers` that identify the source of every line."""

from __future__ import annotations

import math
import time
from typing import Callable

from torchrelay.protocol.log_markers import (
    MAX_MARKED_LINES,
    SETTLE_SECONDS,
    LinesMarker,
    LogSource,
    SourceMarker,
    checksum,
    format_marker,
    quote,
)

_REMINDER_LINES = 500
"""The source marker is repeated after this many lines, for readers of only the log's end."""


class MarkerWriter:
    def __init__(
        self,
        write: Callable[[int, bytes], None],
        *,
        is_ordered: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`is_ordered` means that both streams are one file, so that no `LinesMarker` is needed."""
        self._write = write
        self._is_ordered = is_ordered
        self._clock = clock
        self._default: LogSource | None = None
        self._default_since = self._default_wrote_at = -math.inf
        self._announced: set[int] = set()
        """The files on which the default source has been marked."""
        self._unfinished: dict[int, LogSource] = {}
        """By file, the source that has begun a line."""
        self._lines = 0

    def write(self, stream: int, source: LogSource, data: bytes) -> None:
        if self._unfinished.get(self._file(stream)) == source:
            end = data.find(b"\n") + 1 or len(data)
            self._put(stream, source, quote(data[:end]))
            data = data[end:]
        if not data:
            return
        if source == self._default:
            self._put(stream, source, self._reminder(stream, source) + quote(data))
        elif self._can_become_default(source):
            marker = format_marker(SourceMarker(source, self._default))
            self._default, self._default_since = source, self._clock()
            self._announced, self._lines = {self._file(stream)}, 0
            self._put(stream, source, marker + quote(data))
        else:
            self._put(stream, source, _mark_lines(stream, source, data))

    def _can_become_default(self, source: LogSource) -> bool:
        default = self._default
        if default is None or self._is_ordered:
            return True
        # A runtime logs a line when it ends, so until then its source has not been silent.
        for stream in [file for file, each in self._unfinished.items() if each == default]:
            if default.attempt >= source.attempt:
                return False
            self._put(stream, default, format_marker(SourceMarker(default, default)))
        return self._clock() - self._default_wrote_at >= SETTLE_SECONDS

    def _reminder(self, stream: int, default: LogSource) -> bytes:
        file = self._file(stream)
        could_overtake = file not in self._announced and self._clock() - self._default_since < SETTLE_SECONDS
        if not (could_overtake or file in self._unfinished or self._lines >= _REMINDER_LINES):
            return b""
        self._announced.add(file)
        self._lines = 0
        return format_marker(SourceMarker(default, default))

    def _put(self, stream: int, source: LogSource, data: bytes) -> None:
        self._write(stream, data)
        self._lines += data.count(b"\n")
        if self._default in (source, self._unfinished.get(self._file(stream), source)):
            self._default_wrote_at = self._clock()
        if data.endswith(b"\n"):
            self._unfinished.pop(self._file(stream), None)
        else:
            self._unfinished[self._file(stream)] = source

    def _file(self, stream: int) -> int:
        return 0 if self._is_ordered else stream


def _mark_lines(stream: int, source: LogSource, data: bytes) -> bytes:
    *whole, rest = data.split(b"\n")
    lines = [line + b"\n" for line in whole] + ([rest] if rest else [])
    parts = []
    for start in range(0, len(lines), MAX_MARKED_LINES):
        some = lines[start : start + MAX_MARKED_LINES]
        unfinished_bytes = 0 if some[-1].endswith(b"\n") else len(rest.rstrip(b"\r"))
        marker = LinesMarker(source, stream, list(map(checksum, some)), unfinished_bytes)
        parts += [format_marker(marker), quote(b"".join(some))]
    return b"".join(parts)
