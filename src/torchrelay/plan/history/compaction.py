"""Keep the history within its size limit, by truncating old texts and summing up old records."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from torchrelay.model.history import AttemptRecord, CompactedTotals, Excerpt, History
from torchrelay.model.status import JobStatus

MAX_RECORDS = 64
_MAX_BYTES = 80 * 1024
_MAX_STATUS_BYTES = 120 * 1024
_RECENT = 3


class _DetailLimits(NamedTuple):
    characters: int
    """The most characters that each text keeps."""
    excerpts: int
    """The most excerpts of each sort that a record keeps."""


_DETAILS = (
    _DetailLimits(4000, 4),
    _DetailLimits(2000, 3),
    _DetailLimits(1000, 2),
    _DetailLimits(500, 1),
    _DetailLimits(320, 1),
)


def compact(history: History, status: JobStatus) -> History:
    """Return the history, compacted to the room that the other fields of `status` leave for it."""
    while len(history.attempts) > MAX_RECORDS:
        history = _fold_oldest(history)
    assert status.supervision
    others = _size(replace(status, supervision=replace(status.supervision, history=None)))
    room = min(_MAX_BYTES, _MAX_STATUS_BYTES - others)
    if _size(history) <= room:
        return history
    history = _shorten(history, room, slice(-_RECENT))
    history = _shorten(history, room, slice(-_RECENT, None), _DETAILS[:2])
    history = _fold(history, room, _RECENT)
    return _fold(_shorten(history, room, slice(None)), room, 1)


def truncated(record: AttemptRecord, detail: _DetailLimits = _DETAILS[0]) -> AttemptRecord:
    def cut(excerpts: tuple[Excerpt, ...]) -> tuple[Excerpt, ...]:
        return tuple(
            replace(each, text=_tail(each.text, detail.characters)) for each in excerpts[: detail.excerpts]
        )

    record = replace(record, kept_files=record.kept_files[: detail.excerpts])
    cause, tails = record.cause, cut(record.tails)
    if cause and detail == _DETAILS[-1] and tails:  # The log ends as the traceback does.
        return replace(
            record, cause=replace(cause, error="", traceback=""), tails=tails, endings=(), stacks=()
        )
    cause = cause and replace(cause, traceback=_tail(cause.traceback, detail.characters))
    return replace(record, cause=cause, tails=tails, endings=cut(record.endings), stacks=cut(record.stacks))


def _tail(text: str, characters: int) -> str:
    """Return the end of the text, in whole lines unless that would leave less than half of `characters`."""
    if len(text) <= characters:
        return text
    end = text[-characters:]
    return end[end.find("\n", 0, characters // 2) + 1 :]


def _shorten(
    history: History, room: int, which: slice, details: Sequence[_DetailLimits] = _DETAILS
) -> History:
    """Truncate records until the history fits: all by one level, oldest first, before any by two."""
    records, excess = list(history.attempts), _size(history) - room
    for detail, index in product(details, range(len(records))[which]):
        if excess <= 0:
            break
        shorter = truncated(records[index], detail)
        excess -= _size(records[index]) - _size(shorter)
        records[index] = shorter
    return replace(history, attempts=tuple(records))


def _fold(history: History, room: int, spared: int) -> History:
    """Sum up the oldest records into `earlier` until the history fits, or only `spared` are left."""
    while len(history.attempts) > spared and _size(history) > room:
        history = _fold_oldest(history)
    return history


def _fold_oldest(history: History) -> History:
    earlier, oldest = history.earlier, history.attempts[0]
    causes = dict(earlier.causes)
    if oldest.cause:
        causes[oldest.cause.kind] = causes.get(oldest.cause.kind, 0) + 1
    earlier = CompactedTotals(
        attempts=earlier.attempts + 1,
        causes=causes,
        seconds=(earlier.seconds + oldest.seconds).rounded(),
        gpu_seconds=(earlier.gpu_seconds + oldest.seconds * oldest.gpus).rounded(),
    )
    return replace(history, earlier=earlier, attempts=history.attempts[1:])


def _size(value: object) -> int:
    """Return the size in bytes as Kubernetes stores it, which escapes `<`, `>` and `&` to six bytes each."""
    text = msgspec.json.encode(value)
    return len(text) + 5 * (len(text) - len(text.translate(None, b"<>&")))
