"""Take up a log where it was left, with no line lost or repeated. A request can only name a whole second."""

from binascii import crc32
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import chain, islice

import msgspec

from torchrelay.client.backend import LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.attribution import DOUBTFUL_LINES, Authors, Credit, Entry
from torchrelay.client.logs.lines import LogLine, Piece, pieces_of
from torchrelay.client.logs.selection import Selection
from torchrelay.client.logs.source import Source, is_whole_log
from torchrelay.client.lookup import find_again

_NEVER = datetime.fromtimestamp(0, timezone.utc)
_TIME = msgspec.json.Decoder(datetime)

_FIRST_REQUEST_LINES = 1000
"""Beyond those wanted. That mostly takes in a byline."""
_GROWTH = 16
_LONGEST_LINE = 1 << 20


class Cursor:
    def __init__(self) -> None:
        self._newest = self._time = _NEVER
        """Two streams' lines are not quite in order, so the last whole one need not be the newest."""
        self._checksum = 0
        self._at_that_time: Counter[int] = Counter()

    @property
    def since(self) -> datetime | None:
        """What to ask for."""
        return None if self._time == _NEVER else self._time - timedelta(seconds=1)

    def advance(self, pieces: Iterable[Piece]) -> Iterator[tuple[datetime, Piece]]:
        """The pieces of one answer that follow the last whole line so far, each with its line's time."""
        to_skip = self._at_that_time[self._checksum]
        time, stamp, checksum = self._time, b"", 0
        for piece in pieces:
            if piece.stamp and piece.stamp != stamp:
                time, stamp = _TIME.decode(b'"%s"' % piece.stamp[:-1]), piece.stamp
            checksum = crc32(piece.text, checksum)
            if time > self._newest:
                to_skip = 0
            if not to_skip:
                if piece.ends_line:
                    self._note(time, checksum)
                yield time, piece
            elif piece.ends_line and (time, checksum) == (self._time, self._checksum):
                to_skip -= 1
            if piece.ends_line:
                checksum = 0

    def _note(self, time: datetime, checksum: int) -> None:
        if time != self._time:
            self._at_that_time.clear()
        self._time, self._checksum, self._newest = time, checksum, max(time, self._newest)
        self._at_that_time[checksum] += 1


class PodLog:
    def __init__(
        self, source: Source, pod: Instance, selection: Selection, place: Callable[[], Credit]
    ) -> None:
        self.pod = pod
        self.credits: set[Credit] = set()
        """Of all the lines of the last answer, selected or not."""
        self.is_read_whole = False
        self._source = source
        self._selection = selection
        self._place = place
        self._authors, self._cursor = Authors(place), Cursor()
        self.size = 0
        """The bytes of the last answer, so far."""
        self._count = 0
        """Its entries."""

    @property
    def was_rotated(self) -> bool:
        return self.is_read_whole and self._authors.has_lead and not self._authors.has_beginning

    def so_far(self, job: JobInfo, tail: int | None, *, to_follow: bool) -> Iterator[LogLine]:
        """For a `tail` or a `since`, ever more of the log's end is asked for until that is enough."""
        since = self._selection.since
        if tail is None and since is None:
            self.is_read_whole = True
            yield from self._selected(self._stored(job, None, to_follow))
            return
        asked = 2 * (tail or 0) + _FIRST_REQUEST_LINES
        while True:
            entries = self._stored(job, asked, to_follow)
            # The first lines count only if they turn out to be the log's first.
            top = deque(self._selected(islice(entries, DOUBTFUL_LINES)), maxlen=tail)
            top_credits, self.credits = self.credits, set()
            first = list(islice(entries, 1))
            lines = deque(self._selected(chain(first, entries)), maxlen=tail)
            self.is_read_whole = self._authors.has_beginning or is_whole_log(
                self._count, self.size, tail=asked
            )
            if self.is_read_whole:
                lines, self.credits = deque(chain(top, lines), maxlen=tail), self.credits | top_credits
            is_enough = len(lines) == tail or (since and first and first[0].time < since)
            if self.is_read_whole or (is_enough and (self._authors.has_lead or not self._is_signed(job))):
                yield from lines
                return
            asked *= _GROWTH

    def from_now_on(self, job: JobInfo) -> Iterator[LogLine]:
        """It goes on from the last whole line, also after it has failed."""
        return self._selected(
            self._entries(job, LogOptions(follow=True, since=self._cursor.since, timestamps=True))
        )

    def _stored(self, job: JobInfo, tail: int | None, to_follow: bool) -> Iterator[Entry]:
        self._authors, self._cursor, self.size = Authors(self._place), Cursor(), 0
        self.credits, self._count = set(), 0
        entries = self._entries(job, LogOptions(tail=tail, timestamps=True), with_unfinished=not to_follow)
        return self._authors.preview(entries) if self._is_signed(job) else entries

    def _entries(self, job: JobInfo, options: LogOptions, *, with_unfinished: bool = True) -> Iterator[Entry]:
        chunks = self._source.read(
            job, partial(find_again, known=self.pod), self._selection.container, options
        )
        pieces = chain.from_iterable(pieces_of(chunks, stamped=True, signed=self._is_signed(job)))
        held = bytearray()
        for time, piece in self._cursor.advance(pieces):
            self.size += len(piece.text)
            held += piece.text
            end = len(held) if piece.ends_line or len(held) > _LONGEST_LINE else 0
            if not end and options.follow and not self._authors.awaits_claimed_lines:
                end = held.rfind(b"\r", 1) + 1  # So that progress bars move.
            if end or piece.byline:
                self._count += 1
                yield Entry(time, bytes(held[:end]), piece.byline)
                del held[:end]
        if held and with_unfinished:
            self._count += 1
            yield Entry(time, bytes(held))

    def _selected(self, entries: Iterable[Entry]) -> Iterator[LogLine]:
        for entry in entries:
            credit, text = self._authors.credit(entry), entry.text
            if not text:
                continue
            self.credits.add(credit)
            if self._selection.admits(credit, entry.time):
                is_redrawn = text.endswith(b"\r") and not entry.byline
                yield LogLine(
                    text=text if is_redrawn or text.endswith(b"\n") else text + b"\n",
                    time=entry.time,
                    pod=self.pod.name,
                    rank=credit.ranks[0] if len(credit.ranks) == 1 else None,
                    attempt=credit.attempt or None,
                )

    def _is_signed(self, job: JobInfo) -> bool:
        return job.supervised and self.pod.trains and not self._selection.container
