"""Read one pod's log, filtered by rank, attempt and time: the lines that exist, and then new ones."""

from binascii import crc32
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple

from torchrelay.client.backend import LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.lines import (
    UNCERTAIN_LINES,
    Fragment,
    LineOrigin,
    LogEntry,
    LogLine,
    OriginTracker,
    parse_fragments,
    parse_stamp,
)
from torchrelay.client.logs.source import JobLogs, is_whole_log, records_of
from torchrelay.client.lookup import find_container, find_same_pod
from torchrelay.model.errors import NotFound, TorchrelayError

NO_ORIGIN = LineOrigin(0, range(0))

_NEVER = datetime.fromtimestamp(0, timezone.utc)

_FIRST_REQUEST_LINES = 1000
"""Beyond those wanted. That mostly takes in a marker."""
_GROWTH = 16
_LONGEST_LINE = 1 << 20


class LineFilter(NamedTuple):
    """The lines that were asked for. None matches any."""

    rank: int | None
    attempt: int | None
    replica: str | None
    container: str | None
    """None for the one that trains."""
    since: datetime | None

    def matches(self, origin: LineOrigin, time: datetime) -> bool:
        return (
            (self.rank is None or self.rank in origin.ranks)
            and self.attempt in (None, origin.attempt)
            and (self.since is None or time >= self.since)
        )

    def pods(self, job: JobInfo, *, now_only: bool) -> list[Instance]:
        """Return the pods that may have matching lines. With `now_only`, earlier attempts do not count."""
        pods = [each for each in job.instances if each.trains or self.replica]
        pods = [each for each in pods if self.replica in (None, each.replica)]
        if self.rank is not None and (now_only or not job.supervised):
            held = origins_by_pod(job)
            return [each for each in pods if self.rank in held.get(each.pod.metadata.uid, NO_ORIGIN).ranks]
        return pods

    def is_complete(self, job: JobInfo) -> bool:
        """Return whether the chosen attempt has ended."""
        latest = job.supervision and job.supervision.attempt
        return bool(self.attempt and latest and latest.number + bool(latest.ended_at) > self.attempt)

    def check(self, job: JobInfo, *, can_wait: bool) -> None:
        """Raise if the job cannot have matching lines. With `can_wait`, a later attempt may bring them."""
        if self.container and (self.rank is not None or self.attempt is not None):
            raise TorchrelayError(f"container {self.container} has no ranks or attempts; use --all for it")
        pods = self.pods(job, now_only=False)
        if self.container and pods and not any(each.pod.container(self.container) for each in pods):
            find_container(pods[0], self.container)
        if self.attempt is not None and not job.supervised:
            raise TorchrelayError(
                f"job {job.name} is not supervised, so it has no attempts; use --rank or --all"
            )
        if self.rank is not None and not job.supervised and self.rank >= len(job.pod_names):
            raise NotFound(
                f"job {job.name} has no rank {self.rank}; its pods are ranks 0 to {len(job.pod_names) - 1}"
            )
        if not job.supervised or can_wait:
            return
        latest, advice = latest_attempt(job), "" if job.finished else ", or wait for it with -f"
        if (self.attempt or self.rank is not None) and not latest:
            raise NotFound(f"job {job.name} has had no attempt; see 'why {job.name}'{advice}")
        if self.attempt and self.attempt > latest:
            raise NotFound(
                f"job {job.name} has had no attempt {self.attempt}; ask for one up to {latest}{advice}"
            )
        sizes = {each.number: each.world_size for each in records_of(job)}
        if attempt := job.supervision and job.supervision.attempt:
            sizes[latest] = attempt.world_size
        largest = max(sizes.values(), default=0) if len(sizes) == latest else 0  # Unknown after compaction.
        size = sizes.get(self.attempt, 0) if self.attempt else largest
        if self.rank is not None and 0 < size <= self.rank:
            whose = f"attempt {self.attempt} of job {job.name}" if self.attempt else f"job {job.name}"
            advice = "" if self.attempt else advice
            raise NotFound(f"{whose} has no rank {self.rank}; ask for one up to {size - 1}{advice}")


def latest_attempt(job: JobInfo) -> int:
    return job.supervision.attempt.number if job.supervision and job.supervision.attempt else 0


def origins_by_pod(job: JobInfo) -> dict[str, LineOrigin]:
    """Return each pod's ranks in the latest attempt, by pod UID. An unsupervised pod counts as one rank."""
    if not job.supervised:
        ranks = {name: range(rank, rank + 1) for rank, name in enumerate(job.pod_names)}
        return {
            each.pod.metadata.uid: LineOrigin(0, ranks.get(each.replica, range(0))) for each in job.instances
        }
    attempt = job.supervision and job.supervision.attempt
    if not attempt:
        return {}
    counts = attempt.ranks_by_member
    held = {
        key: LineOrigin(attempt.number, range(end - count, end), is_guess=True)
        for (key, count), end in zip(counts.items(), accumulate(counts.values()), strict=True)
    }
    length = len(next(iter(held)))
    uids = (each.pod.metadata.uid for each in job.instances)
    return {uid: held[uid[:length]] for uid in uids if uid[:length] in held}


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
