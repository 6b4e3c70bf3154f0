"""A container's log: one record a line, `<Unix time> <F or P> <bytes>`. P marks a line that goes on."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

_FOLLOW_PAUSE_SECONDS = 0.05
_FIRST_LOOK_BYTES = 1 << 16
_BATCH_BYTES = 1 << 16


class Piece(NamedTuple):
    time: float
    text: bytes
    """Lines that were written at once. The first may have begun earlier, and the last may go on."""


def append(path: Path, output: bytes, now: float) -> None:
    """A full disk loses output, but never blocks or ends the training that made it."""
    *lines, rest = output.split(b"\n")
    records = [b"%.6f F %s\n" % (now, line) for line in lines]
    if rest:
        records.append(b"%.6f P %s\n" % (now, rest))
    with suppress(OSError), path.open("ab") as file:
        file.write(b"".join(records))


def read(path: Path, *, tail: int | None = None, more_may_come: Callable[[], bool] = bool) -> Iterator[Piece]:
    """The log from its last `tail` lines on, for as long as `more_may_come()`."""
    with path.open("rb") as file:
        to_skip = 0 if tail is None else _seek_last_lines(file, tail)
        rest = b""
        while True:
            # Asked before reading, so that the last output is never missed.
            going_on = more_may_come() and os.fstat(file.fileno()).st_nlink > 0
            while batch := file.read(_BATCH_BYTES):
                *records, rest = (rest + batch).split(b"\n")
                pieces = filter(None, map(_parse, records))
                while to_skip > 0 and (piece := next(pieces, None)):
                    to_skip -= piece.text.endswith(b"\n")
                for moment, burst in groupby(pieces, attrgetter("time")):
                    yield Piece(moment, b"".join(each.text for each in burst))
            if not going_on:
                return
            time.sleep(_FOLLOW_PAUSE_SECONDS)


def _seek_last_lines(file: BinaryIO, count: int) -> int:
    """Go to somewhere before them. Returns how many lines before."""
    size, distance = os.fstat(file.fileno()).st_size, _FIRST_LOOK_BYTES
    while True:
        if file.seek(max(size - distance, 0)):
            file.readline()
        start = file.tell()
        excess = _count_lines(file) - count
        if excess > 0 or distance >= size:
            file.seek(start)
            return excess
        distance *= 4


def _count_lines(file: BinaryIO) -> int:
    complete, unfinished = 0, False
    for piece in filter(None, (_parse(record[:-1]) for record in file if record.endswith(b"\n"))):
        unfinished = not piece.text.endswith(b"\n")
        complete += not unfinished
    return complete + unfinished


def _parse(record: bytes) -> Piece | None:
    try:
        stamp, kind, text = record.split(b" ", 2)
        return Piece(float(stamp), text + b"\n" if kind == b"F" else text)
    except ValueError:
        return None  # Torn by a full disk.
