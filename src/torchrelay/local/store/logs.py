"""Write and read a container's log. Each record is `<Unix time> <F or P> <bytes>`; P marks a partial line.

It is rotated through the segments NAME, NAME.1, NAME.2 and so on. None is ever renamed, so a reader that has
finished one knows the next.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from torchrelay.local.store import disk

SEGMENT_BYTES = 32 << 20
KEPT_SEGMENTS = 4

_FOLLOW_PAUSE_SECONDS = 0.05
_BATCH_BYTES = 1 << 16


class LogChunk(NamedTuple):
    time: float
    text: bytes
    """Lines that were written at once. The first may have begun earlier, and the last may go on."""


class LogWriter:
    """Appends to a log. A full disk loses output, but never blocks or ends the training that made it."""

    def __init__(self, path: Path, reserve: disk.BallastFile, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._path = path
        self._reserve = reserve
        self._segment_bytes = segment_bytes
        self._number = max(_segment_numbers(path), default=0)
        self._size = 0
        self._dropped_bytes = 0
        self._is_mid_line = False
        with suppress(OSError):
            self._write(b"")

    def append(self, output: bytes, now: float) -> None:
        if not self._try_to_append(output, now):
            if not self._dropped_bytes:
                notice = f"the disk of {self._path.parent} is full; output is dropped until it has room"
                with suppress(OSError), self._reserve.borrowed(len(notice)):
                    self._write_notice(notice, now)
            self._dropped_bytes += len(output)

    def _try_to_append(self, output: bytes, now: float) -> bool:
        """Append the output, or return False if there is no room for it."""
        if disk.free_bytes(self._path.parent) < disk.LOW_BYTES + len(output):
            return False
        try:
            if self._dropped_bytes:
                if disk.is_full(self._path.parent):
                    return False
                self._write_notice(f"{self._dropped_bytes:,} bytes of output were dropped here", now)
                self._dropped_bytes = 0
            if self._size >= self._segment_bytes:
                self._rotate()
            self._write(_records(output, now))
        except OSError as error:
            return not disk.is_no_space(error)
        self._is_mid_line = not output.endswith(b"\n")
        return True

    def _write_notice(self, text: str, now: float) -> None:
        line = b"\n" * self._is_mid_line + os.fsencode(f"torchrelay: {text}\n")
        self._write(b"\n" + _records(line, now))  # The last record may be torn.
        self._is_mid_line = False

    def _rotate(self) -> None:
        _segment(self._path, self._number + 1).touch()
        self._number += 1
        if self._number >= KEPT_SEGMENTS:
            _segment(self._path, self._number - KEPT_SEGMENTS).unlink(missing_ok=True)

    def _write(self, records: bytes) -> None:
        with _segment(self._path, self._number).open("ab") as file:
            file.write(records)
            self._size = file.tell()


def remove(path: Path) -> None:
    for number in reversed(_segment_numbers(path)):  # Or a follower would take this for a rotation.
        _segment(path, number).unlink(missing_ok=True)


def read(
    path: Path, *, tail: int | None = None, since: float = 0, more_may_come: Callable[[], bool] = bool
) -> Iterator[LogChunk]:
    """Yield the log's last `tail` lines that are not older than `since`, and on while `more_may_come()`."""
    for batch in _read_records(path, tail, since, more_may_come):
        for moment, burst in groupby(filter(None, map(_parse, batch)), attrgetter("time")):
            if moment >= since:
                yield LogChunk(moment, b"".join(each.text for each in burst))


def _read_records(
    path: Path, tail: int | None, since: float, more_may_come: Callable[[], bool]
) -> Iterator[list[bytes]]:
    with ExitStack() as stack:
        files = {}
        for number in _segment_numbers(path):
            with suppress(FileNotFoundError):
                files[number] = stack.enter_context(_segment(path, number).open("rb"))
        if not files:
            return
        if tail is not None:
            _seek_last_lines(list(files.values()), tail)
        if since:
            for file in files.values():
                _seek_time(file, since)
        number, rest = min(files), b""
        while True:
            # Asked before reading, so that the last output is never missed.
            file, going_on = files[number], more_may_come()
            is_removed = not os.fstat(file.fileno()).st_nlink
            has_successor = is_removed or _segment(path, number + 1).exists()
            while batch := file.read(_BATCH_BYTES):
                *records, rest = (rest + batch).split(b"\n")
                yield records
            if not has_successor:
                if not going_on:
                    return
                time.sleep(_FOLLOW_PAUSE_SECONDS)
                continue
            file.close()
            later = [each for each in (*files, *_segment_numbers(path)) if each > number]
            if not later:
                return
            number, rest = min(later), b""
            if number not in files:
                files[number] = stack.enter_context(_segment(path, number).open("rb"))


def _seek_last_lines(files: list[BinaryIO], count: int) -> None:
    """Position the segments so that only `count` lines are left to read."""
    to_pass: int | None = None  # Ends of lines still to go back over. None until a record is seen.
    for file in reversed(files):
        if to_pass is not None and to_pass < 0:
            file.seek(0, os.SEEK_END)
            continue
        start = 0
        for end, record in _records_backwards(file):
            if (chunk := _parse(record)) is None:
                continue
            ends_line = chunk.text.endswith(b"\n")
            if to_pass is None:
                to_pass, ends_line = count, True  # An unfinished last line counts too.
            to_pass -= ends_line
            if to_pass < 0:
                start = end
                break
        file.seek(start)


def _records_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each whole record, last first, with the offset that follows it."""
    position = end = file.seek(0, os.SEEK_END)
    held, is_whole = b"", False
    while position:
        size = min(position, _BATCH_BYTES)
        position = file.seek(position - size)
        records = (file.read(size) + held).split(b"\n")
        held = records.pop(0) if position else b""
        for record in reversed(records):
            if is_whole:
                yield end, record
            end -= len(record) + is_whole
            is_whole = True


def _seek_time(file: BinaryIO, since: float) -> None:
    """Bisect forward to shortly before the first record that is not older than `since`."""
    low, high = file.tell(), file.seek(0, os.SEEK_END)
    while high - low > _BATCH_BYTES:
        middle = file.seek((low + high) // 2)
        file.readline()
        start, chunk = file.tell(), _parse(file.readline())
        if chunk and chunk.time < since:
            low = start
        else:
            high = middle
    file.seek(low)


def _segment(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.{number}") if number else path


def _segment_numbers(path: Path) -> list[int]:
    suffixes = (each.name.removeprefix(path.name)[1:] or "0" for each in path.parent.glob(f"{path.name}*"))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def _records(output: bytes, now: float) -> bytes:
    *lines, rest = output.split(b"\n")
    records = [b"%.6f F %s\n" % (now, line) for line in lines]
    if rest:
        records.append(b"%.6f P %s\n" % (now, rest))
    return b"".join(records)


def _parse(record: bytes) -> LogChunk | None:
    try:
        stamp, kind, text = record.split(b" ", 2)
        return LogChunk(float(stamp), text + b"\n" if kind == b"F" else text)
    except ValueError:
        return None  # Torn by a full disk.
