"""Keep the history within its share of the status: old texts get shorter, and old records are added up."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from torchrelay.model.history import AttemptRecord, Earlier, Excerpt, History
from torchrelay.model.status import JobStatus

MAX_RECORDS = 64
_MAX_BYTES = 80 * 1024
_MAX_STATUS_BYTES = 120 * 1024
_RECENT = 3


class _Detail(NamedTuple):
    characters: int
    """Of each text."""
    excerpts: int
    """Of each sort."""


_DETAILS = (_Detail(4000, 4), _Detail(2000, 3), _Detail(1000, 2), _Detail(500, 1), _Detail(320, 1))


def fit(history: History, status: JobStatus) -> History:
    """`status` holds `history`. Its other fields come first, as they grow with the job's size."""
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


def truncated(record: AttemptRecord, detail: _Detail = _DETAILS[0]) -> AttemptRecord:
    def cut(excerpts: tuple[Excerpt, ...]) -> tuple[Excerpt, ...]:
        return tuple(
            replace(each, text=_end(each.text, detail.characters)) for each in excerpts[: detail.excerpts]
        )

    record = replace(record, kept_files=record.kept_files[: detail.excerpts])
    cause, tails = record.cause, cut(record.tails)
    if cause and detail == _DETAILS[-1] and tails:  # The log ends as the traceback does.
        return replace(
            record, cause=replace(cause, error="", traceback=""), tails=tails, endings=(), stacks=()
        )
    cause = cause and replace(cause, traceback=_end(cause.traceback, detail.characters))
    return replace(record, cause=cause, tails=tails, endings=cut(record.endings), stacks=cut(record.stacks))


def _end(text: str, characters: int) -> str:
    """In whole lines, unless that would leave less than half."""
    if len(text) <= characters:
        return text
    end = text[-characters:]
    return end[end.find("\n", 0, characters // 2) + 1 :]


def _shorten(history: History, room: int, which: slice, details: Sequence[_Detail] = _DETAILS) -> History:
    """All of them by one degree, oldest first, before any by two."""
    records, excess = list(history.attempts), _size(history) - room
    for detail, index in product(details, range(len(records))[which]):
        if excess <= 0:
            break
        shorter = truncated(records[index], detail)
        excess -= _size(records[index]) - _size(shorter)
        records[index] = shorter
    return replace(history, attempts=tuple(records))


def _fold(history: History, room: int, spared: int) -> History:
    while len(history.attempts) > spared and _size(history) > room:
        history = _fold_oldest(history)
    return history


def _fold_oldest(history: History) -> History:
    earlier, oldest = history.earlier, history.attempts[0]
    causes = dict(earlier.causes)
    if oldest.cause:
        causes[oldest.cause.kind] = causes.get(oldest.cause.kind, 0) + 1
    earlier = Earlier(
        attempts=earlier.attempts + 1,
        causes=causes,
        seconds=(earlier.seconds + oldest.seconds).rounded(),
        gpu_seconds=(earlier.gpu_seconds + oldest.seconds * oldest.gpus).rounded(),
    )
    return replace(history, earlier=earlier, attempts=history.attempts[1:])


def _size(value: object) -> int:
    """As Kubernetes stores it, with six bytes for each character that HTML cares about."""
    text = msgspec.json.encode(value)
    return len(text) + 5 * (len(text) - len(text.translate(None, b"<>&")))
