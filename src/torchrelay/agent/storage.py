"""Write whole files below a directory or a URL. Every call may block, so only threads make them."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from contextlib import suppress
from functools import partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import IO, Callable, Protocol

_CHUNK_BYTES = 1 << 20
_SPARE_BYTES = 1 << 20
"""What a record leaves free on its disk, where a local job also keeps its status."""


class Storage(Protocol):
    """A file appears whole or not at all. Each driver has errors of its own."""

    def write(self, name: str, data: bytes) -> None: ...

    def copy(self, source: Path, name: str, on_progress: Callable[[], None]) -> None: ...

    def read(self, name: str) -> bytes: ...

    def size(self, name: str) -> int: ...

    def remove(self, name: str) -> None: ...


def storage_at(location: str) -> Storage:
    scheme, separator, path = location.partition("://")
    if separator and scheme not in ("file", "local"):
        return _Bucket(location)
    return _Directory(Path(path or location))


def describe_error(error: Exception) -> str:
    reason = " ".join(str(error).split())[:300] or type(error).__name__
    if isinstance(error, ImportError):
        reason += "; add fsspec and its driver, such as s3fs, to the image or to --requirements"
    return reason


class _Directory:
    def __init__(self, root: Path) -> None:
        self._root = root

    def write(self, name: str, data: bytes) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        total, _, free = shutil.disk_usage(self._root)
        if total and free < len(data) + _SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._replace(name, BytesIO(data), 0o600, lambda: None)

    def copy(self, source: Path, name: str, on_progress: Callable[[], None]) -> None:
        with source.open("rb") as file:
            self._replace(name, file, source.stat().st_mode & 0o777, on_progress)

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def size(self, name: str) -> int:
        return (self._root / name).lstat().st_size

    def remove(self, name: str) -> None:
        (self._root / name).unlink()

    def _replace(self, name: str, source: IO[bytes], mode: int, on_progress: Callable[[], None]) -> None:
        target = self._root / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".torchrelay-draft-{secrets.token_hex(4)}")
        try:
            with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
                while data := source.read(_CHUNK_BYTES):
                    file.write(data)
                    on_progress()
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()


class _Bucket:
    def __init__(self, url: str) -> None:
        self._fs, self._root = import_module("fsspec.core").url_to_fs(url, use_listings_cache=False)

    def write(self, name: str, data: bytes) -> None:
        self._fs.pipe_file(f"{self._root}/{name}", data)

    def copy(self, source: Path, name: str, on_progress: Callable[[], None]) -> None:
        callback = import_module("fsspec.callbacks").Callback(hooks={"": lambda *_, **__: on_progress()})
        self._fs.put_file(str(source), f"{self._root}/{name}", callback=callback)

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(f"{self._root}/{name}"))

    def size(self, name: str) -> int:
        return int(self._fs.size(f"{self._root}/{name}"))

    def remove(self, name: str) -> None:
        self._fs.rm_file(f"{self._root}/{name}")
