"""Read the matching lines of one pod's log: those that exist, and then new ones."""

from binascii import crc32
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import chain, islice

from torchrelay.client.backend import LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.attribution import UNCERTAIN_LINES, LineOrigin, LogEntry, OriginTracker
from torchrelay.client.logs.line_filter import LineFilter
from torchrelay.client.logs.lines import Fragment, LogLine, parse_fragments, parse_stamp
from torchrelay.client.logs.source import JobLogs, is_whole_log
from torchrelay.client.lookup import find_same_pod

_NEVER = datetime.fromtimestamp(0, timezone.utc)

_FIRST_REQUEST_LINES = 1000
"""Beyond those wanted. That mostly takes in a marker."""
_GROWTH = 16
_LONGEST_LINE = 1 << 20


class Cursor:
    """Resumes a log with no line lost or repeated, although a request can only name a whole second."""

    def __init__(self) -> None:
        self._newest = self._time = _NEVER
        """Two streams' lines are not quite in order, so the last whole one need not be the newest."""
        self._checksum = 0
        self._at_that_time: Counter[int] = Counter()

    @property
    def since(self) -> datetime | None:
        """The time to request from."""
        return None if self._time == _NEVER else self._time - timedelta(seconds=1)

    def advance(self, fragments: Iterable[Fragment]) -> Iterator[tuple[datetime, Fragment]]:
        """Yield a response's fragments that follow the last whole line so far, each with its line's time."""
        to_skip = self._at_that_time[self._checksum]
        time, stamp, checksum = self._time, b"", 0
        for fragment in fragments:
            if fragment.stamp and fragment.stamp != stamp:
                time, stamp = parse_stamp(fragment.stamp), fragment.stamp
            checksum = crc32(fragment.text, checksum)
            if time > self._newest:
                to_skip = 0
            if not to_skip:
                if fragment.ends_line:
                    self._note(time, checksum)
                yield time, fragment
            elif fragment.ends_line and (time, checksum) == (self._time, self._checksum):
                to_skip -= 1
            if fragment.ends_line:
                checksum = 0

    def _note(self, time: datetime, checksum: int) -> None:
        if time != self._time:
            self._at_that_time.clear()
        self._time, self._checksum, self._newest = time, checksum, max(time, self._newest)
        self._at_that_time[checksum] += 1


class PodLog:
    def __init__(
        self,
        source: JobLogs,
        pod: Instance,
        line_filter: LineFilter,
        default_origin: Callable[[], LineOrigin],
    ) -> None:
        self.pod = pod
        self.origins: set[LineOrigin] = set()
        """Of all the lines of the last answer, selected or not."""
        self.is_read_whole = False
        self._source = source
        self._filter = line_filter
        self._default_origin = default_origin
        self._tracker, self._cursor = OriginTracker(default_origin), Cursor()
        self.size = 0
        """The bytes of the last answer, so far."""
        self._count = 0
        """Its entries."""

    @property
    def was_rotated(self) -> bool:
        return self.is_read_whole and self._tracker.has_source_marker and not self._tracker.has_beginning

    def read_existing(self, job: JobInfo, tail: int | None, *, to_follow: bool) -> Iterator[LogLine]:
        """Yield the lines so far.

        For a `tail` or a `since`, request more and more of the log's end as needed.
        """
        since = self._filter.since
        if tail is None and since is None:
            self.is_read_whole = True
            yield from self._selected(self._stored(job, None, to_follow))
            return
        asked = 2 * (tail or 0) + _FIRST_REQUEST_LINES
        while True:
            entries = self._stored(job, asked, to_follow)
            # The first lines count only if they turn out to be the log's first.
            top = deque(self._selected(islice(entries, UNCERTAIN_LINES)), maxlen=tail)
            top_origins, self.origins = self.origins, set()
            first = list(islice(entries, 1))
            lines = deque(self._selected(chain(first, entries)), maxlen=tail)
            self.is_read_whole = self._tracker.has_beginning or is_whole_log(
                self._count, self.size, tail=asked
            )
            if self.is_read_whole:
                lines, self.origins = deque(chain(top, lines), maxlen=tail), self.origins | top_origins
            is_enough = len(lines) == tail or (since and first and first[0].time < since)
            if self.is_read_whole or (
                is_enough and (self._tracker.has_source_marker or not self._has_markers(job))
            ):
                yield from lines
                return
            asked *= _GROWTH

    def read_new(self, job: JobInfo) -> Iterator[LogLine]:
        """Yield new lines from the last whole line on. It can be called again after a failure."""
        return self._selected(
            self._entries(job, LogOptions(follow=True, since=self._cursor.since, timestamps=True))
        )

    def _stored(self, job: JobInfo, tail: int | None, to_follow: bool) -> Iterator[LogEntry]:
        self._tracker, self._cursor, self.size = OriginTracker(self._default_origin), Cursor(), 0
        self.origins, self._count = set(), 0
        entries = self._entries(job, LogOptions(tail=tail, timestamps=True), with_unfinished=not to_follow)
        return self._tracker.preview(entries) if self._has_markers(job) else entries

    def _entries(
        self, job: JobInfo, options: LogOptions, *, with_unfinished: bool = True
    ) -> Iterator[LogEntry]:
        chunks = self._source.read(
            job, partial(find_same_pod, known=self.pod), self._filter.container, options
        )
        fragments = chain.from_iterable(
            parse_fragments(chunks, stamped=True, has_markers=self._has_markers(job))
        )
        held = bytearray()
        for time, fragment in self._cursor.advance(fragments):
            self.size += len(fragment.text)
            held += fragment.text
            end = len(held) if fragment.ends_line or len(held) > _LONGEST_LINE else 0
            if not end and options.follow and not self._tracker.awaits_marked_lines:
                end = held.rfind(b"\r", 1) + 1  # So that progress bars move.
            if end or fragment.marker:
                self._count += 1
                yield LogEntry(time, bytes(held[:end]), fragment.marker)
                del held[:end]
        if held and with_unfinished:
            self._count += 1
            yield LogEntry(time, bytes(held))

    def _selected(self, entries: Iterable[LogEntry]) -> Iterator[LogLine]:
        for entry in entries:
            origin, text = self._tracker.origin(entry), entry.text
            if not text:
                continue
            self.origins.add(origin)
            if self._filter.matches(origin, entry.time):
                is_redrawn = text.endswith(b"\r") and not entry.marker
                yield LogLine(
                    text=text if is_redrawn or text.endswith(b"\n") else text + b"\n",
                    time=entry.time,
                    pod=self.pod.name,
                    rank=origin.ranks[0] if len(origin.ranks) == 1 else None,
                    attempt=origin.attempt or None,
                )

    def _has_markers(self, job: JobInfo) -> bool:
        return job.supervised and self.pod.trains and not self._filter.container
