"""Work out which rank and attempt wrote each line of a pod's log. `protocol.log_markers` has the rules."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import chain, takewhile
from typing import NamedTuple

from torchrelay.client.logs.lines import parse_fragments
from torchrelay.protocol.log_markers import (
    MAX_MARKED_LINES,
    SETTLE_SECONDS,
    LinesMarker,
    LogSource,
    SourceMarker,
    checksum,
)

UNCERTAIN_LINES = 2 * MAX_MARKED_LINES
"""At the top of a log that has lost its beginning, this many lines may have lost their marker."""

_MAX_PREVIEW = 50_000
_MAX_PREVIEW_BYTES = 12 << 20
_NO_SOURCE = LogSource(0)


class LogEntry(NamedTuple):
    """A line of the log."""

    time: datetime
    text: bytes
    marker: SourceMarker | LinesMarker | None = None


class LineOrigin(NamedTuple):
    """The attempt and rank that wrote a line."""

    attempt: int
    """0 for none."""
    ranks: range
    """Those that may have written it: none if the agent did, and several only in a guess."""
    is_guess: bool = False


class OriginTracker:
    """Follows a log's markers. `default_origin` applies to a log that has no source marker."""

    def __init__(self, default_origin: Callable[[], LineOrigin]) -> None:
        self.has_source_marker = False
        self.has_beginning = False
        self._default_origin = default_origin
        self._current: LineOrigin | None = None
        self._marked: dict[int, LinesMarker] = {}
        self._uncertain_lines = 0

    @property
    def awaits_marked_lines(self) -> bool:
        return bool(self._marked)

    def preview(self, entries: Iterable[LogEntry]) -> Iterator[LogEntry]:
        """Read ahead to find the origin of the first lines, and return the same entries."""
        rest, seen = iter(entries), []
        markers: list[SourceMarker] = []
        until, size = None, 0
        for entry in rest:
            seen.append(entry)
            size += len(entry.text)
            if isinstance(entry.marker, SourceMarker):
                markers.append(entry.marker)
                until = until or entry.time + timedelta(seconds=SETTLE_SECONDS)
            if len(seen) > _MAX_PREVIEW or size > _MAX_PREVIEW_BYTES or (until and entry.time > until):
                break
        if markers:
            # A reminder on one stream can overtake the change on the other.
            same = takewhile(lambda each: each.source == markers[0].source, markers)
            before = next((each.after for each in same if each.after != each.source), markers[0].source)
            self._current, self.has_source_marker, self.has_beginning = (
                _origin_of(before or _NO_SOURCE),
                True,
                before is None,
            )
            if before and any(isinstance(each.marker, LinesMarker) for each in seen):
                self._uncertain_lines = UNCERTAIN_LINES
        return chain(seen, rest)

    def origin(self, entry: LogEntry) -> LineOrigin:
        """Return the origin of the entry's text. Call it for every entry, in order."""
        self._uncertain_lines -= 1
        origin = (self._marked and entry.text and self._marked_origin(entry.text)) or self._unmarked_origin()
        if isinstance(entry.marker, SourceMarker):
            self._current = _origin_of(entry.marker.source)
        elif entry.marker:
            self._marked[entry.marker.stream] = entry.marker._replace(checksums=[*entry.marker.checksums])
        return origin

    def _marked_origin(self, text: bytes) -> LineOrigin | None:
        whole = checksum(text)
        for stream, (source, _, checksums, unfinished_bytes) in self._marked.items():
            if whole in checksums:
                del checksums[: checksums.index(whole) + 1]  # Any before it were torn by the runtime.
            elif unfinished_bytes and checksums == [checksum(text[:unfinished_bytes])]:
                checksums.clear()
            else:
                continue
            if not checksums:
                del self._marked[stream]
            return _origin_of(source)
        return None

    def _unmarked_origin(self) -> LineOrigin:
        if self._current:
            return self._current._replace(ranks=range(0)) if self._uncertain_lines >= 0 else self._current
        return self._default_origin()


def since_attempt(log: bytes, attempt: int) -> bytes:
    """Return a timestamped log without its markers, and without what earlier attempts' ranks wrote."""
    fragments = list(chain.from_iterable(parse_fragments([log], stamped=True)))
    tracker = OriginTracker(lambda: LineOrigin(attempt, range(0)))
    # Equal times make the preview read to the end.
    entries = tracker.preview(LogEntry(datetime.min, each.text, each.marker) for each in fragments)
    parts, starts_line = [], True
    for fragment, origin in zip(fragments, map(tracker.origin, entries), strict=True):
        if fragment.text and not (origin.ranks and origin.attempt < attempt):
            parts.append(fragment.stamp + fragment.text if starts_line else fragment.text)
            starts_line = fragment.text.endswith(b"\n")
    return b"".join(parts)


def _origin_of(source: LogSource) -> LineOrigin:
    return LineOrigin(
        source.attempt, range(0) if source.rank is None else range(source.rank, source.rank + 1)
    )
