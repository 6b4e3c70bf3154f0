"""Split a log's bytes into timestamps, text, lines and the agent's markers, however they arrive."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec

from torchrelay.model.meta import Record
from torchrelay.protocol.log_markers import MAX_BYTES, PREFIX, LinesMarker, SourceMarker, parse_marker

_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:\d\d) ")
_TIME = msgspec.json.Decoder(datetime)
_LONGEST_STAMP = 36
_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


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
    marker: SourceMarker | LinesMarker | None = None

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
