"""Hold many pods' lines until they can be merged. Together they may not fit in memory."""

import tempfile
import threading
from collections.abc import Iterable, Iterator
from itertools import islice

import msgspec

from torchrelay.client.logs.line import LogLine
from torchrelay.model.errors import TorchrelayError

_MEMORY_BYTES = 64 << 20
_BLOCK_LINES = 256
_BLOCK = msgspec.msgpack.Decoder(list[LogLine])


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (see `close`)
        self._lock = threading.Lock()

    def keep(self, lines: Iterable[LogLine]) -> Iterator[LogLine]:
        """Takes them all now, in any thread, and gives them back on demand."""
        rest, blocks = iter(lines), []
        while block := list(islice(rest, _BLOCK_LINES)):
            blocks.append(self._write(msgspec.msgpack.encode(block)))
        return (line for start, size in blocks for line in _BLOCK.decode(self._read(start, size)))

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _write(self, data: bytes) -> tuple[int, int]:
        try:
            with self._lock:
                return self._file.seek(0, 2), self._file.write(data)
        except OSError as error:
            raise TorchrelayError(
                f"cannot hold the logs in {tempfile.gettempdir()} ({error.strerror}); try --tail or TMPDIR"
            ) from error

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)
