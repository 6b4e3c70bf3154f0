"""Work out who wrote each line of one pod's log. `protocol.log_markers` has the rules."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import chain, takewhile
from typing import NamedTuple

from torchrelay.client.logs.lines import pieces_of
from torchrelay.protocol.log_markers import (
    MAX_MARKED_LINES,
    SETTLE_SECONDS,
    LinesMarker,
    LogSource,
    SourceMarker,
    checksum,
)

DOUBTFUL_LINES = 2 * MAX_MARKED_LINES
"""At the top of a log that has lost its beginning, so many may have lost their claim."""

_MAX_PREVIEW = 50_000
_MAX_PREVIEW_BYTES = 12 << 20
_NOBODY = LogSource(0)


class Entry(NamedTuple):
    """A line of the log."""

    time: datetime
    text: bytes
    byline: SourceMarker | LinesMarker | None = None


class Credit(NamedTuple):
    attempt: int
    """0 for none."""
    ranks: range
    """Those that may have written it: none if the agent did, and several only in a guess."""
    is_guess: bool = False


class Authors:
    """`place` gives the pod's attempt and ranks by the job's status, for a log that names no lead."""

    def __init__(self, place: Callable[[], Credit]) -> None:
        self.has_lead = False
        self.has_beginning = False
        self._place = place
        self._lead: Credit | None = None
        self._claims: dict[int, LinesMarker] = {}
        self._doubts = 0

    @property
    def awaits_claimed_lines(self) -> bool:
        return bool(self._claims)

    def preview(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Look ahead for who wrote the first lines. Returns the same entries."""
        rest, seen = iter(entries), []
        leads: list[SourceMarker] = []
        until, size = None, 0
        for entry in rest:
            seen.append(entry)
            size += len(entry.text)
            if isinstance(entry.byline, SourceMarker):
                leads.append(entry.byline)
                until = until or entry.time + timedelta(seconds=SETTLE_SECONDS)
            if len(seen) > _MAX_PREVIEW or size > _MAX_PREVIEW_BYTES or (until and entry.time > until):
                break
        if leads:
            # A reminder on one stream can overtake the change on the other.
            same = takewhile(lambda each: each.source == leads[0].source, leads)
            before = next((each.after for each in same if each.after != each.source), leads[0].source)
            self._lead, self.has_lead, self.has_beginning = _credit(before or _NOBODY), True, before is None
            if before and any(isinstance(each.byline, LinesMarker) for each in seen):
                self._doubts = DOUBTFUL_LINES
        return chain(seen, rest)

    def credit(self, entry: Entry) -> Credit:
        """For its text. Call it for every entry, in order."""
        self._doubts -= 1
        credit = (self._claims and entry.text and self._claimant(entry.text)) or self._unclaimed()
        if isinstance(entry.byline, SourceMarker):
            self._lead = _credit(entry.byline.source)
        elif entry.byline:
            self._claims[entry.byline.stream] = entry.byline._replace(checksums=[*entry.byline.checksums])
        return credit

    def _claimant(self, text: bytes) -> Credit | None:
        whole = checksum(text)
        for stream, (author, _, checksums, unfinished_bytes) in self._claims.items():
            if whole in checksums:
                del checksums[: checksums.index(whole) + 1]  # Any before it were torn by the runtime.
            elif unfinished_bytes and checksums == [checksum(text[:unfinished_bytes])]:
                checksums.clear()
            else:
                continue
            if not checksums:
                del self._claims[stream]
            return _credit(author)
        return None

    def _unclaimed(self) -> Credit:
        if self._lead:
            return self._lead._replace(ranks=range(0)) if self._doubts >= 0 else self._lead
        return self._place()


def since_attempt(log: bytes, attempt: int) -> bytes:
    """Return a timestamped log without its markers, and without what earlier attempts' ranks wrote."""
    pieces = list(chain.from_iterable(pieces_of([log], stamped=True)))
    authors = Authors(lambda: Credit(attempt, range(0)))
    # Equal times make the preview read to the end.
    entries = authors.preview(Entry(datetime.min, each.text, each.byline) for each in pieces)
    parts, starts_line = [], True
    for piece, credit in zip(pieces, map(authors.credit, entries), strict=True):
        if piece.text and not (credit.ranks and credit.attempt < attempt):
            parts.append(piece.stamp + piece.text if starts_line else piece.text)
            starts_line = piece.text.endswith(b"\n")
    return b"".join(parts)


def _credit(author: LogSource) -> Credit:
    return Credit(author.attempt, range(0) if author.rank is None else range(author.rank, author.rank + 1))
