"""Forward the ranks' output to the agent's own, on a thread, so that a stalled reader blocks only output."""

from __future__ import annotations

import fcntl
import math
import os
import re
import select
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable

from torchrelay.agent.logs.tail import OutputTail
from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.wakeup import WakeupPipe
from torchrelay.protocol.failures import ErrorScanner
from torchrelay.protocol.log_markers import (
    MAX_MARKED_LINES,
    SETTLE_SECONDS,
    LineAttributionMarker,
    LogSource,
    SourceMarker,
    checksum,
    format_marker,
    quote,
)

STDOUT, STDERR = 1, 2

_F_SETPIPE_SZ = 1031
_PIPE_BYTES = 1024 * 1024
_READ_BYTES = 64 * 1024
_TAIL_BYTES = 8 * 1024
_BATCH_SECONDS = 0.1
"""The pause between reads. It is the number of wake-ups that costs, not the bytes."""
_UNFINISHED_LINE_SECONDS = 0.25
_STALL_SECONDS = 3
_REVERSE_LOOKUP_WARNING = re.compile(
    rb"\[W[^\n]*\[c10d\] The hostname of the client socket cannot be retrieved\. err=-3\n"
)
"""torch's warning about the reverse DNS lookup that `rank.tcp_store` skips."""

_REMINDER_LINES = 500
"""The source marker is repeated after this many lines, for readers of only the log's end."""


@dataclass(eq=False)
class OutputPipe:
    """The reading end of one process's stdout or stderr."""

    file: int
    stream: int
    source: LogSource | None
    output_tail: OutputTail | None
    last_output_at: float | None = None
    tail: bytes = b""
    scanner: ErrorScanner = field(default_factory=ErrorScanner)
    unfinished: bytes = b""
    unfinished_since: float = 0


class LogForwarder:
    def __init__(
        self, secrets: SecretMasker, record: Callable[[int, LogSource, bytes], None] | None = None
    ) -> None:
        """`record` also gets all output, with its stream and source. It must not block."""
        self._record = record
        self.attempt = 0
        """The attempt that the agent's own lines belong to."""
        self._secrets = secrets
        self._markers = MarkerWriter(self._write, is_ordered=_are_one_file(STDOUT, STDERR))
        self._wakeup = WakeupPipe()
        self._lock = threading.Lock()  # Never held while writing.
        self._pipes: list[OutputPipe] = []
        self._queued: list[tuple[int, LogSource, bytes]] = []
        self._written_at = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="output", daemon=True)
        self._thread.start()

    def say(self, text: str, source: LogSource | None = None) -> None:
        """Log a line of the agent's own, or one on behalf of `source`."""
        line = f"torchrelay: {self._secrets.masked(text)}\n".encode(errors="replace")
        with self._lock:
            self._queue(STDERR, source, line)
        self._wakeup.wake()

    def add(
        self, file: int, stream: int, source: LogSource | None = None, output_tail: OutputTail | None = None
    ) -> OutputPipe:
        """Take ownership of a pipe, and forward it. Its write end must stay open until `remove`."""
        os.set_blocking(file, False)
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(file, _F_SETPIPE_SZ, _PIPE_BYTES)
        pipe = OutputPipe(file, stream, source, output_tail)
        with self._lock:
            self._pipes.append(pipe)
        self._wakeup.wake()
        return pipe

    def catch_up(self, *pipes: OutputPipe) -> None:
        """Read the pipes now, to update their `tail` and `last_output_at`."""
        with self._lock:
            for pipe in [each for each in pipes if each in self._pipes]:
                self._read(pipe)
        self._wakeup.wake()

    def remove(self, *pipes: OutputPipe) -> None:
        with self._lock:
            for pipe in [each for each in pipes if each in self._pipes]:
                self._read(pipe)
                if pipe.unfinished:
                    self._queue(pipe.stream, pipe.source, pipe.unfinished)
                self._pipes.remove(pipe)
                os.close(pipe.file)
        self._wakeup.wake()

    def close(self) -> None:
        """Flush all pipes. Return when everything is written, or the log's reader has stalled."""
        self.remove(*self._pipes)
        self._closing, self._written_at = True, time.monotonic()
        self._wakeup.wake()
        while self._thread.is_alive() and time.monotonic() < self._written_at + _STALL_SECONDS:
            self._thread.join(0.1)

    def _run(self) -> None:
        while True:
            closing = self._closing
            with self._lock:
                # In a batch stdout goes first: a traceback should follow what was printed before it.
                pipes = sorted(self._pipes, key=lambda pipe: pipe.stream)
                most = max(map(self._read, pipes), default=0)
                batch, self._queued = self._queued, []
            for stream, source, data in batch:
                if self._record:
                    self._record(stream, source, data)
                self._markers.write(stream, source, data)
            if closing:
                return
            if most >= _READ_BYTES:
                continue  # Pausing now could fill the pipe, and hold a rank up.
            if most or any(pipe.unfinished for pipe in pipes):
                self._wakeup.wait(_BATCH_SECONDS)
            else:
                self._wakeup.wait(None, [pipe.file for pipe in pipes])

    def _read(self, pipe: OutputPipe) -> int:
        """Queue the pipe's complete lines, and return the bytes read.

        A partial line is queued after a short wait, since a progress bar never ends its line.
        """
        parts = []
        with suppress(BlockingIOError):
            for _ in range(_PIPE_BYTES // _READ_BYTES):
                parts.append(os.read(pipe.file, _READ_BYTES))
                if len(parts[-1]) < _READ_BYTES:
                    break
        data, now = b"".join(parts), time.monotonic()
        if pipe.stream == STDERR:
            data = _REVERSE_LOOKUP_WARNING.sub(b"", data)
        if data:
            pipe.last_output_at, pipe.tail = now, (pipe.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            pipe.scanner.add(data)
            if pipe.output_tail is not None:
                pipe.output_tail.add(pipe.stream, data)
        held = pipe.unfinished + data
        end = held.rfind(b"\n") + 1
        if end or not pipe.unfinished:
            pipe.unfinished_since = now
        elif now - pipe.unfinished_since > _UNFINISHED_LINE_SECONDS or len(held) > _PIPE_BYTES:
            end = len(held)
        if end:
            self._queue(pipe.stream, pipe.source, held[:end])
        pipe.unfinished = held[end:]
        return len(data)

    def _queue(self, stream: int, source: LogSource | None, data: bytes) -> None:
        self._queued.append((stream, source or LogSource(self.attempt), data))

    def _write(self, stream: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(stream, rest[:_READ_BYTES]) :]
            except BlockingIOError:
                select.select([], [stream], [])
            except OSError:
                return  # Training goes on without a log.
            self._written_at = time.monotonic()


def _are_one_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False


class MarkerWriter:
    """Writes to the pod's log, with the fewest `log_markers` that identify the source of every line."""

    def __init__(
        self,
        write: Callable[[int, bytes], None],
        *,
        is_ordered: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`is_ordered` means that both streams are one file, so that no `LineAttributionMarker` is needed."""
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
        marker = LineAttributionMarker(source, stream, list(map(checksum, some)), unfinished_bytes)
        parts += [format_marker(marker), quote(b"".join(some))]
    return b"".join(parts)
