"""Create the `CheckpointStore` for a path or URL."""

from __future__ import annotations

import os
import re
from pathlib import Path

from torchrelay.train.errors import FolderRefused
from torchrelay.train.runtime.config import default_directory
from torchrelay.train.storage.bucket import BucketStore
from torchrelay.train.storage.directory import DirectoryStore
from torchrelay.train.storage.remote import is_url
from torchrelay.train.storage.store import CheckpointStore

_FLATTENED_URL = re.compile(r"[a-z][a-z0-9]+:/(?!/)")  # pathlib makes one slash of two.


def store_at(
    location: str | os.PathLike[str] | None, directory: type[DirectoryStore] = DirectoryStore
) -> CheckpointStore:
    """Return the store at a path or URL, by default the job's output. It touches nothing yet."""
    text = default_directory() if location is None else os.fspath(location)
    if (flattened := _FLATTENED_URL.match(text)) and not Path(text).exists():
        raise FolderRefused(
            f"{flattened[0]}... is no path and no URL: give a URL as a string, since a Path drops a slash"
        )
    protocol, _, rest = text.partition("://")
    if is_url(text) and protocol not in ("file", "local"):
        return BucketStore(text)
    if not (path := rest if is_url(text) else text):
        raise FolderRefused(f"{text!r} is not a directory's path or a URL: give one, or run with --output")
    return directory(Path(path).expanduser().absolute())
