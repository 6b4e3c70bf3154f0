"""Write the pod's part of the job's record: its log, and the job's status if it is sent that.

A thread does all the writing, from a buffer of limited size, so a slow or absent store holds up no rank.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Callable

from torchrelay.agent.secrets import SecretMasker
from torchrelay.agent.storage import Storage, describe_error, storage_at
from torchrelay.protocol import records
from torchrelay.protocol.launch import AgentSettings
from torchrelay.protocol.log_markers import LogSource
from torchrelay.protocol.messages import status_digest
from torchrelay.protocol.variables import COMMIT_VARIABLE, JOB_VARIABLE

HEAD_BYTES, TAIL_BYTES = 8 << 20, 56 << 20
"""How much stays of the beginning of a pod's log, and of its end."""
_BUFFER_BYTES = 32 << 20
_SMALLEST_SEGMENT, _LARGEST_SEGMENT = 64 << 10, 1 << 20
"""A segment is written again as it grows, until it has the first size. Only a burst reaches the second."""
_WRITE_EVERY_SECONDS = 2
_WARN_AFTER_SECONDS = 30
_CLOSE_SECONDS = 10


class Recorder:
    def __init__(
        self, settings: AgentSettings, pod_uid: str, command: list[str], secrets: SecretMasker
    ) -> None:
        self.status_digest = ""
        """That of the last status that it was given."""
        self._location = f"{settings.record}/{records.pod_directory(settings.pod_name, pod_uid)}"
        self._secrets = secrets
        self._job = {
            "format": records.FORMAT,
            "job": os.environ.get(JOB_VARIABLE, ""),
            "uid": settings.job_uid,
            "command": secrets.masked(command),
            "commit": os.environ.get(COMMIT_VARIABLE, ""),
        }
        self._changed = threading.Condition()
        self._unfinished: dict[tuple[int, LogSource], tuple[bytes, float]] = {}
        self._number, self._segment, self._written_size = 0, bytearray(), 0
        self._full: deque[tuple[int, bytes]] = deque()
        self._status = ""
        self._is_closing = False
        self._head_size = self._tail_size = 0
        self._tail: deque[tuple[int, int]] = deque()
        """The number and size of each stored segment that may be removed."""
        self._problem = ""
        self._has_warned = False
        self._thread: threading.Thread | None = None

    def start(self, say: Callable[[str], None]) -> None:
        """Begin to write. Call it once the pod's packages are installed, as they may bring the driver."""
        if not self._thread:
            self._thread = threading.Thread(target=self._run, args=(say,), name="record", daemon=True)
            self._thread.start()

    def add(self, stream: int, source: LogSource, data: bytes) -> None:
        """Record some output. Lines are joined first, so that a secret in two pieces is masked too."""
        now = time.time()
        with self._changed:
            self._finish_lines(before_attempt=source.attempt)
            held = self._unfinished.pop((stream, source), (b"", 0))[0] + data
            if end := held.rfind(b"\n") + 1:
                self._append(held[:end], source, now)
            rest = held[end:]
            if len(rest) > records.LONGEST_LINE + self._secrets.longest:
                # A progress bar is cut between two states, and other text before what may begin a secret.
                rest = _as_text(self._secrets.masked, rest)
                end = rest.rfind(b"\r") + 1 or max(0, len(rest) - self._secrets.longest)
                self._append(rest[:end] + b"\n", source, now)
                rest = rest[end:]
            if rest:
                self._unfinished[stream, source] = (rest, now)

    def set_status(self, status: str) -> None:
        if status and (digest := status_digest(status)) != self.status_digest:
            with self._changed:
                self.status_digest, self._status = digest, status
                self._changed.notify()

    def close(self) -> str:
        """Write what is left, if the store takes it soon. Return a line for the log if it does not."""
        with self._changed:
            self._finish_lines(before_attempt=float("inf"))
            self._is_closing = True
            self._changed.notify()
        self.start(lambda _: None)
        assert self._thread
        self._thread.join(_CLOSE_SECONDS)
        if self._has_warned or not self._has_work():
            return ""
        return f"the end of this log is not in the job's record: {self._problem or 'its store is too slow'}"

    def _finish_lines(self, before_attempt: float) -> None:
        for stream, source in [key for key in self._unfinished if key[1].attempt < before_attempt]:
            line, moment = self._unfinished.pop((stream, source))
            line = _as_text(self._secrets.masked_at_end, _as_text(self._secrets.masked, line))
            self._append(line + b"\n", source, moment)

    def _append(self, lines: bytes, source: LogSource, moment: float) -> None:
        was_idle = not self._has_work()
        lines = _as_text(self._secrets.masked, lines) if self._secrets else lines
        self._segment += records.format_lines(lines, source, moment)
        while end := self._segment.find(b"\n", _LARGEST_SEGMENT) + 1:
            self._end_segment(end)
        if was_idle or self._full:
            self._changed.notify()

    def _end_segment(self, size: int) -> None:
        self._full.append((self._number, bytes(self._segment[:size])))
        del self._segment[:size]
        self._number, self._written_size = self._number + 1, 0
        while sum(len(data) for _, data in self._full) > _BUFFER_BYTES:
            del self._full[1]  # The first may be on its way. A reader sees the gap in the numbers.

    def _has_work(self) -> bool:
        return bool(self._full or self._status) or len(self._segment) > self._written_size

    def _run(self, say: Callable[[str], None]) -> None:
        storage, failing_since = None, None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closing or self._has_work())
                self._changed.wait_for(
                    lambda: self._is_closing or (self._full and not self._problem), _WRITE_EVERY_SECONDS
                )
                is_last = self._is_closing
            try:
                storage = storage or storage_at(self._location)
                self._write(storage)
                self._problem, self._has_warned, failing_since = "", False, None
            except Exception as error:
                self._problem = self._secrets.masked(describe_error(error))
                failing_since = failing_since or time.monotonic()
                is_lasting = time.monotonic() - failing_since > _WARN_AFTER_SECONDS
                if (is_lasting or isinstance(error, ImportError)) and not (self._has_warned or is_last):
                    self._has_warned = True
                    say(f"cannot write the job's record, and training goes on: {self._problem}")
            if is_last:
                return

    def _write(self, storage: Storage) -> None:
        with self._changed:
            if len(self._segment) >= _SMALLEST_SEGMENT:
                self._end_segment(len(self._segment))
            status, count = self._status, len(self._full)
        if status:
            storage.write(records.JOB_FILE, json.dumps({**self._job, "status": json.loads(status)}).encode())
            with self._changed:
                self._status = "" if self._status is status else self._status
        while count and self._full:
            (number, data), count = self._full[0], count - 1
            storage.write(records.segment_name(number), data)
            with self._changed:
                self._full.popleft()
            self._stay_within_limit(storage, number, len(data))
        with self._changed:
            number, data = self._number, bytes(self._segment)
        if len(data) > self._written_size:
            storage.write(records.segment_name(number), data)
            with self._changed:
                self._written_size = len(data) if number == self._number else 0

    def _stay_within_limit(self, storage: Storage, number: int, size: int) -> None:
        if self._head_size < HEAD_BYTES:
            self._head_size += size
            return
        self._tail.append((number, size))
        self._tail_size += size
        while self._tail_size > TAIL_BYTES:
            with suppress(FileNotFoundError):
                storage.remove(records.segment_name(self._tail[0][0]))
            self._tail_size -= self._tail.popleft()[1]


def _as_text(change: Callable[[str], str], output: bytes) -> bytes:
    return change(output.decode(errors="surrogateescape")).encode(errors="surrogateescape")
