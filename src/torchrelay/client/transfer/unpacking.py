"""Unpack an untrusted tar stream."""

import os
import posixpath
import shutil
import tarfile
from pathlib import Path, PurePath
from typing import IO

from torchrelay.model.errors import TorchrelayError

_END = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 1 << 20


def unpack(stream: IO[bytes], root: Path) -> list[str]:
    """Unpack the archive's one file or directory as `root`, a new path. Return the names that were skipped.

    Links are made last, so nothing is written through one, and none leads outside `root`. Of the modes only
    the executable bit is kept.
    """
    watched = _TrackedStream(stream)
    links: dict[tuple[str, ...], str] = {}
    left_out = []
    with tarfile.open(fileobj=watched, mode="r|", bufsize=1 << 16) as archive:  # type: ignore[call-overload]
        for member in archive:
            parts = safe_parts(member.name)[1:]
            path = root.joinpath(*parts)
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.isreg():
                _write(archive.extractfile(member), path, member.mode)
            elif member.islnk():
                with root.joinpath(*safe_parts(member.linkname)[1:]).open("rb") as original:
                    _write(original, path, member.mode)
            elif member.issym() and _stays_inside(parts, member.linkname):
                links[parts] = posixpath.normpath(member.linkname)
            else:
                left_out.append("/".join(parts) or member.name)
        end = archive.offset + len(_END)
    while watched.read(_CHUNK_BYTES):
        pass
    # tarfile takes a stream that stops between two members for a whole one.
    if watched.size < end or watched.last != _END or not root.exists():
        raise tarfile.ReadError("it stops short")
    for parts, target in links.items():
        path = root.joinpath(*parts)
        if any(root.joinpath(*parts[:depth]).is_symlink() for depth in range(1, len(parts))):
            raise _unsafe_path("/".join(parts))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)
    return left_out


def safe_parts(name: str) -> tuple[str, ...]:
    """Split a relative name into its parts, or raise if it could escape, also by this system's separators."""
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or any(
        part == ".." or "\0" in part or PurePath(part).name != part for part in parts
    ):
        raise _unsafe_path(name)
    return parts


def _stays_inside(parts: tuple[str, ...], target: str) -> bool:
    """Return whether a link stays in the copy. Normalised, it climbs only at its start, so its text tells."""
    steps = posixpath.normpath(target).split("/")
    is_plain = all(step in (".", "..") or (step and PurePath(step).name == step) for step in steps)
    return is_plain and "\0" not in target and steps.count("..") < len(parts)


def _write(content: IO[bytes] | None, path: Path, mode: int) -> None:
    assert content
    path.parent.mkdir(parents=True, exist_ok=True)
    permissions = 0o777 if mode & 0o100 else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _unsafe_path(name: str) -> TorchrelayError:
    return TorchrelayError(f"the job sent {name[:200]!r}, which lies outside the copy; nothing was kept")


class _TrackedStream:
    """Records a stream's size and its last bytes."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.size = 0
        self.last = b""
        self._stream = stream

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.size, self.last = self.size + len(data), (self.last + data[-len(_END) :])[-len(_END) :]
        return data
