"""Pass ranks' output on to the agent's own, in a thread, so that a reader who stalls holds up only output."""

from __future__ import annotations

import fcntl
import os
import re
import select
import sys
import threading
import time
from contextlib import suppress

from torchrelay.agent.logs.marker_writer import MarkerWriter
from torchrelay.agent.logs.tail import Transcript
from torchrelay.agent.wakeup import Bell
from torchrelay.protocol.failures import Scanner
from torchrelay.protocol.log_markers import LogSource

STDOUT, STDERR = 1, 2

_F_SETPIPE_SZ = 1031
_PIPE_BYTES = 1024 * 1024
_READ_BYTES = 64 * 1024
_TAIL_BYTES = 8 * 1024
_BATCH_SECONDS = 0.1
"""The pause between reads. It is the number of wake-ups that costs, not the bytes."""
_UNFINISHED_LINE_SECONDS = 0.25
_STALL_SECONDS = 3
_OUR_OWN_DOING = re.compile(
    rb"\[W[^\n]*\[c10d\] The hostname of the client socket cannot be retrieved\. err=-3\n"
)
"""torch's remark on the look-up that `rank.store` cuts short."""


class Source:
    """The reading end of one process's stdout or stderr."""

    def __init__(
        self, file: int, stream: int, author: LogSource | None, transcript: Transcript | None
    ) -> None:
        self.file = file
        self.author = author
        self.transcript = transcript
        self.stream = stream
        self.heard_at: float | None = None
        self.tail = b""
        self.scanner = Scanner()
        self.unfinished = b""
        self.unfinished_since = 0.0


class Output:
    def __init__(self) -> None:
        self.attempt = 0
        """The one that the agent's own lines belong to."""
        self._signer = MarkerWriter(self._write, is_ordered=_are_one_file(STDOUT, STDERR))
        self._bell = Bell()
        self._lock = threading.Lock()  # Never held while writing.
        self._sources: list[Source] = []
        self._queued: list[tuple[int, LogSource, bytes]] = []
        self._written_at = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="output", daemon=True)
        self._thread.start()

    def say(self, text: str, author: LogSource | None = None) -> None:
        """A line of the agent's own, or one on behalf of `author`."""
        with self._lock:
            self._queue(STDERR, author, f"torchrelay: {text}\n".encode(errors="replace"))
        self._bell.ring()

    def add(
        self, file: int, stream: int, author: LogSource | None = None, transcript: Transcript | None = None
    ) -> Source:
        """Takes the pipe over. Someone must hold its writing end open for as long as it is a source."""
        os.set_blocking(file, False)
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(file, _F_SETPIPE_SZ, _PIPE_BYTES)
        source = Source(file, stream, author, transcript)
        with self._lock:
            self._sources.append(source)
        self._bell.ring()
        return source

    def catch_up(self, source: Source) -> None:
        """Bring its `tail` and `heard_at` up to date."""
        with self._lock:
            if source in self._sources:
                self._read(source)
        self._bell.ring()

    def remove(self, source: Source) -> None:
        with self._lock:
            if source in self._sources:
                self._read(source)
                if source.unfinished:
                    self._queue(source.stream, source.author, source.unfinished)
                self._sources.remove(source)
                os.close(source.file)
        self._bell.ring()

    def close(self) -> None:
        """Returns when all is written, or the reader has stopped taking it."""
        for source in list(self._sources):
            self.remove(source)
        self._closing, self._written_at = True, time.monotonic()
        self._bell.ring()
        while self._thread.is_alive() and time.monotonic() < self._written_at + _STALL_SECONDS:
            self._thread.join(0.1)

    def _run(self) -> None:
        while True:
            closing = self._closing
            with self._lock:
                # In a batch stdout goes first: a traceback should follow what was printed before it.
                sources = sorted(self._sources, key=lambda source: source.stream)
                most = max(map(self._read, sources), default=0)
                batch, self._queued = self._queued, []
            for stream, author, data in batch:
                self._signer.write(stream, author, data)
            if closing:
                return
            if most >= _READ_BYTES:
                continue  # Pausing now could fill the pipe, and hold a rank up.
            if most or any(source.unfinished for source in sources):
                self._bell.wait(_BATCH_SECONDS)
            else:
                self._bell.wait(None, [source.file for source in sources])

    def _read(self, source: Source) -> int:
        """Queues whole lines. The start of one waits a little for its end, but a progress bar has none."""
        parts = []
        with suppress(BlockingIOError):
            for _ in range(_PIPE_BYTES // _READ_BYTES):
                parts.append(os.read(source.file, _READ_BYTES))
                if len(parts[-1]) < _READ_BYTES:
                    break
        data, now = b"".join(parts), time.monotonic()
        if source.stream == STDERR:
            data = _OUR_OWN_DOING.sub(b"", data)
        if data:
            source.heard_at, source.tail = now, (source.tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            source.scanner.add(data)
            if source.transcript is not None:
                source.transcript.add(source.stream, data)
        held = source.unfinished + data
        end = held.rfind(b"\n") + 1
        if end or not source.unfinished:
            source.unfinished_since = now
        elif now - source.unfinished_since > _UNFINISHED_LINE_SECONDS or len(held) > _PIPE_BYTES:
            end = len(held)
        if end:
            self._queue(source.stream, source.author, held[:end])
        source.unfinished = held[end:]
        return len(data)

    def _queue(self, stream: int, author: LogSource | None, data: bytes) -> None:
        self._queued.append((stream, author or LogSource(self.attempt), data))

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
