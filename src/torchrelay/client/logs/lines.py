"""Parse a log's bytes into timestamps and lines as they arrive, and find each line's rank and attempt.

`protocol.log_markers` has the rules for the agent's markers.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta, timezone
from itertools import chain, takewhile
from typing import NamedTuple

import msgspec

from torchrelay.model.meta import Record
from torchrelay.protocol.log_markers import (
    MAX_BYTES,
    MAX_MARKED_LINES,
    PREFIX,
    SETTLE_SECONDS,
    LineAttributionMarker,
    LogSource,
    SourceMarker,
    checksum,
    parse_marker,
)

_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) ")
_TIME = msgspec.json.Decoder(datetime)
_LONGEST_STAMP = 36
_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")

UNCERTAIN_LINES = 2 * MAX_MARKED_LINES
"""At the top of a log that has lost its beginning, this many lines may have lost their marker."""

_MAX_PREVIEW = 50_000
_MAX_PREVIEW_BYTES = 12 << 20
_NO_SOURCE = LogSource(0)


class LogLine(Record, frozen=True):
    """A line of a job's output."""

    text: bytes
    """With its newline. While following, a state of a progress bar ends in a carriage return instead."""
    time: datetime
    """When it was logged, by its node's clock."""
    pod: str
    rank: int | None = None
    """None for the agent's own lines, and where the log does not tell."""
    attempt: int | None = None
    """None before the pod's first, and in a job that is not supervised."""
    is_saved: bool = False
    """It comes from the job's history. It has no pod then, and its time is that of the attempt's end."""

    @property
    def stamp(self) -> bytes:
        """The prefix that `--timestamps` gives it."""
        return format_stamp(self.time)


class Fragment(NamedTuple):
    """A line of the log, or as much of it as has arrived."""

    stamp: bytes
    """With its space. Only a line's first fragment has one."""
    text: bytes
    marker: SourceMarker | LineAttributionMarker | None = None

    @property
    def ends_line(self) -> bool:
        return self.marker is not None or self.text.endswith(b"\n")


def format_stamp(time: datetime) -> bytes:
    """Return the timestamp that starts a line, with its space."""
    return time.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode()


def parse_stamp(stamp: bytes) -> datetime:
    return _TIME.decode(b'"%s"' % stamp[:-1])


def last_lines(lines: Iterable[LogLine], tail: int | None) -> Iterable[LogLine]:
    """Return the last `tail` lines, or all of them."""
    return lines if tail is None else deque(lines, tail)


def parse_fragments(
    chunks: Iterable[bytes], *, stamped: bool, has_markers: bool = True
) -> Iterator[list[Fragment]]:
    """Yield each chunk's fragments. Only what may be the start of a timestamp or a marker is held back."""
    held, starts_line = b"", True

    def split(raw: bytes) -> tuple[bytes, bytes]:
        found = _STAMP.match(raw) if stamped and starts_line else None
        return (found[0], raw[found.end() :]) if found else (b"", raw)

    for chunk in chunks:
        *lines, held = (held + chunk).split(b"\n")
        fragments = []
        for line in lines:
            stamp, text = split(line + b"\n")
            fragments.append(Fragment(stamp, *parse_marker(text)) if has_markers else Fragment(stamp, text))
            starts_line = True
        stamp, text = split(held)
        end = _start_of_marker(text) if has_markers else len(text)
        if end and (stamp or not (stamped and starts_line) or len(text) > _LONGEST_STAMP):
            fragments.append(Fragment(stamp, text[:end]))
            held, starts_line = text[end:], False
        yield fragments
    if held:
        yield [Fragment(*split(held))]


def strip_markers(chunks: Iterable[bytes], *, stamped: bool) -> Iterator[bytes]:
    """Yield the log without the agent's markers."""
    starts_line = True
    for fragments in parse_fragments(chunks, stamped=stamped):
        parts = []
        for stamp, text, _ in fragments:
            if text:
                parts.append(stamp + text if starts_line else text)
                starts_line = text.endswith(b"\n")
        if parts:
            yield b"".join(parts)


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield whole lines with their endings. A carriage return ends one too, so that progress bars move."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        yield from _LINE.findall(rest[:end])
        rest = rest[end:]
        if len(rest) > _LONGEST_LINE:
            yield rest + b"\n"
            rest = b""
    if rest:
        yield rest + b"\n"


def _start_of_marker(text: bytes) -> int:
    """Return where an unfinished marker may start at the end of `text`, or else the length of `text`."""
    start = text.rfind(PREFIX[:1], -MAX_BYTES)
    return start if start >= 0 and PREFIX.startswith(text[start : start + len(PREFIX)]) else len(text)


class LogEntry(NamedTuple):
    """A line of the log."""

    time: datetime
    text: bytes
    marker: SourceMarker | LineAttributionMarker | None = None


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
        self._marked: dict[int, LineAttributionMarker] = {}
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
            if before and any(isinstance(each.marker, LineAttributionMarker) for each in seen):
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
