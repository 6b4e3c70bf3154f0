"""A checkpoint's `manifest.json`: its format, what it holds, and checksums of its files and of itself."""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torchrelay.train.errors import FolderRefused

FORMAT = 1
"""Raise it for any change that an older release would misread, and go on reading the older formats."""

_FILE = "manifest.json"
_BLOCK_BYTES = 1 << 20


class Damaged(Exception):
    """Says which file of a checkpoint is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    job: str
    attempt: int
    world_size: int
    seed: int
    position: dict[str, Any]
    objects: dict[str, list[str]]
    """For each name, the key of every rank's pickle."""
    files: dict[str, str]
    """For each file, its fingerprint."""

    def write(self, checkpoint: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        with (checkpoint / _FILE).open("w") as file:
            json.dump({**content, "checksum": _checksum(content)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())

    @classmethod
    def read(cls, checkpoint: Path) -> Manifest:
        try:
            content = json.loads((checkpoint / _FILE).read_bytes())
        except FileNotFoundError:
            raise Damaged(f"{_FILE} is missing") from None
        except ValueError:
            content = None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise Damaged(f"{_FILE} cannot be read")
        # A manifest of ours in which only the format's digit has flipped is damaged, and not newer.
        ours = content.pop("checksum", None) == _checksum({**content, "format": FORMAT})
        if content["format"] > FORMAT and not ours:
            raise FolderRefused(
                f"{checkpoint} has format {content['format']}, and this torchrelay reads up to {FORMAT}: "
                "upgrade it, or use another folder"
            )
        if content["format"] != FORMAT or not ours:
            raise Damaged(f"{_FILE} fails its checksum")
        return cls(**{each.name: content[each.name] for each in fields(cls)})

    def verify(self, checkpoint: Path, file: str) -> None:
        """Other I/O errors pass through: they may be the volume's, and no reason to give up a checkpoint."""
        try:
            found = fingerprint(checkpoint / file)
        except FileNotFoundError:
            raise Damaged(f"{file} is missing") from None
        if found != self.files[file]:
            raise Damaged(f"{file} fails its checksum")


def fingerprint(path: Path) -> str:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            checksum = zlib.crc32(block, checksum)
    return f"{size} bytes, crc32 {checksum:08x}"


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
