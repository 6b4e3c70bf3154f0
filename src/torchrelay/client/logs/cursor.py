"""Take up a log where it was left, with no line lost or repeated. A request can only name a whole second."""

from binascii import crc32
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone

import msgspec

from torchrelay.client.logs.pieces import Piece

_NEVER = datetime.fromtimestamp(0, timezone.utc)
_TIME = msgspec.json.Decoder(datetime)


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
