"""Marker lines, which the agent adds to a pod's log to say who wrote the other lines. Clients remove them.

    @torchrelay rank 4 attempt 2 after rank 0 attempt 1     a SourceMarker
    @torchrelay rank 5 attempt 2 stderr q83vEjRW            a LineAttributionMarker for two lines
    @torchrelay quoted                                      after a rank's text that looks like these

A container runtime reads stdout and stderr separately, and its log shows neither a line's stream nor their
true order. So the default source changes only once the old one has been silent for SETTLE_SECONDS, and until
then other sources' lines are marked by their checksums. A marker also ends a line that was left unfinished.
"""

from __future__ import annotations

import binascii
import re
from typing import NamedTuple

PREFIX = b"@torchrelay "
MAX_BYTES = 256
MAX_MARKED_LINES = 32
SETTLE_SECONDS = 2

_STREAMS = {1: b"stdout", 2: b"stderr"}
_CHECKSUM_BYTES = 4
_SOURCE = rb"(?:agent|rank (\d{1,9})) attempt (\d{1,10})"
_WORDS = _SOURCE + rb"(?: after " + _SOURCE + rb"| (stdout|stderr) ((?:[\w+/]{4})+)(?: (\d{1,9}))?)?"
_MARKER = re.compile(PREFIX + _WORDS + rb"\n")
_QUOTED = PREFIX + b"quoted"
_LOOKALIKE = re.compile(PREFIX + rb"(?:quoted|" + _WORDS + rb")\r?(?=\n)")


class LogSource(NamedTuple):
    """The process that wrote a line."""

    attempt: int
    """0 before the pod's first attempt."""
    rank: int | None = None
    """None for the agent, and for what it runs before the ranks."""


class SourceMarker(NamedTuple):
    """Sets the default source: that of all later lines that no `LineAttributionMarker` covers."""

    source: LogSource
    after: LogSource | None
    """The previous default, for a reader who lacks the log's beginning. None at that beginning."""


class LineAttributionMarker(NamedTuple):
    """Attributes the next lines on one stream to a source, by their checksums."""

    source: LogSource
    stream: int
    checksums: list[bytes]
    unfinished_bytes: int = 0
    """If the last line is unfinished, how many bytes its checksum covers."""


def checksum(line: bytes) -> bytes:
    """Return a line's checksum. It leaves out the line ending, which a runtime may rewrite."""
    return binascii.b2a_base64(binascii.crc32(line.rstrip(b"\r\n")).to_bytes(4, "big"))[:_CHECKSUM_BYTES]


def format_marker(marker: SourceMarker | LineAttributionMarker) -> bytes:
    words = [_name(marker.source)]
    if isinstance(marker, LineAttributionMarker):
        words += [_STREAMS[marker.stream], b"".join(marker.checksums)]
        words += [b"%d" % marker.unfinished_bytes] if marker.unfinished_bytes else []
    elif marker.after:
        words += [b"after", _name(marker.after)]
    return PREFIX + b" ".join(words) + b"\n"


def quote(text: bytes) -> bytes:
    """Escape the lines that would parse as markers, as when a job prints another job's log."""
    return _LOOKALIKE.sub(lambda found: found[0] + _QUOTED, text)


def parse_marker(line: bytes) -> tuple[bytes, SourceMarker | LineAttributionMarker | None]:
    """Split a line into its text and the marker that ends it, if any."""
    start = line.rfind(PREFIX)
    if start < 0:
        return line, None
    if line[start:] == _QUOTED + b"\n":
        return line[:start] + b"\n", None
    found = _MARKER.fullmatch(line, start)
    if not found:
        return line, None
    rank, attempt, rank_before, attempt_before, stream, sums, unfinished = found.groups()
    source = _source(attempt, rank)
    if not stream:
        return line[:start], SourceMarker(
            source, _source(attempt_before, rank_before) if attempt_before else None
        )
    checksums = [sums[at : at + _CHECKSUM_BYTES] for at in range(0, len(sums), _CHECKSUM_BYTES)]
    return line[:start], LineAttributionMarker(
        source, 1 if stream == _STREAMS[1] else 2, checksums, int(unfinished or 0)
    )


def _name(source: LogSource) -> bytes:
    return b"%s attempt %d" % (b"agent" if source.rank is None else b"rank %d" % source.rank, source.attempt)


def _source(attempt: bytes, rank: bytes | None) -> LogSource:
    return LogSource(int(attempt), int(rank) if rank else None)


# The agent also logs the state of its connection to the coordinator, which a report cannot carry. Those lines
# stay in the log, and end in a reason code in brackets. `why` reads only that, so the words may change.
CONNECTED_LINE = "connected to the coordinator [CoordinatorConnected]"

_CONNECTION_CODE = re.compile(r"\[(?:CoordinatorConnected|CoordinatorUnreachable (\S+): (.*))]")
_OLDER_AGENTS_LINE = re.compile(
    r"torchrelay: (?:connected to the coordinator|cannot connect to the coordinator at (\S+), [^:]*: (.*))"
)


class ConnectionState(NamedTuple):
    is_up: bool
    address: str = ""
    error: str = ""


def unreachable_line(address: str, error: str) -> str:
    return (
        f"cannot connect to the coordinator, and will keep trying [CoordinatorUnreachable {address}: {error}]"
    )


def last_connection_state(log: str) -> ConnectionState | None:
    """Return the last connection state in a pod's log, if there is one."""
    if not (found := _CONNECTION_CODE.findall(log) or _OLDER_AGENTS_LINE.findall(log)):
        return None
    address, error = found[-1]
    return ConnectionState(not address, address, error)
