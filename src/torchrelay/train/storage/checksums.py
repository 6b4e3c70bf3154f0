"""The size and checksum by which a manifest describes each file."""

from __future__ import annotations

import zlib

from torchrelay.protocol.checkpoints import Damaged
from torchrelay.train.storage.remote import Location

BLOCK_BYTES = 16 << 20  # Behind a URL, each is a request.


class Fingerprint:
    def __init__(self) -> None:
        self.size = self._checksum = 0

    def add(self, block: bytes | memoryview) -> None:
        self.size += len(block)
        self._checksum = zlib.crc32(block, self._checksum)

    def __str__(self) -> str:
        return f"{self.size} bytes, crc32 {self._checksum:08x}"


def fingerprint(path: Location) -> str:
    found = Fingerprint()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            found.add(block)
    return str(found)


def verify(checkpoint: Location, file: str, expected: str) -> None:
    """Raise Damaged if a file is missing or changed. Other errors may be the volume's, and pass on."""
    try:
        found = fingerprint(checkpoint / file)
    except FileNotFoundError:
        raise Damaged(f"{file} is missing") from None
    if not found.startswith(expected):
        raise Damaged(f"{file} fails its checksum")
