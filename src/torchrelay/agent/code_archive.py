"""Unpack the working directory that `torchrelay run` uploaded."""

from __future__ import annotations

import io
import os
import tarfile
import zlib
from pathlib import Path


def unpack(chunks_directory: Path, destination: Path) -> None:
    try:
        # A projected volume keeps its own bookkeeping under names such as `..data`.
        chunks = sorted(file for file in chunks_directory.iterdir() if not file.name.startswith("."))
        joined = io.BytesIO(b"".join(chunk.read_bytes() for chunk in chunks))
        with tarfile.open(fileobj=joined, mode="r:gz") as archive:
            for member in archive:
                _extract(archive, member, destination.resolve())
    except (OSError, EOFError, ValueError, RuntimeError, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"the job's code cannot be unpacked into {destination}: {error}") from error


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    """Extract one member, never outside `root`. Older tarfile modules would follow a link out of it."""
    named = root / member.name
    if member.isdir():
        _inside(root, named, member).mkdir(parents=True, exist_ok=True)
        return
    target = _inside(root, named.parent, member) / named.name
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        target.unlink()
    if member.issym():
        target.symlink_to(member.linkname)
    elif content := archive.extractfile(member):
        target.write_bytes(content.read())
        target.chmod(0o755 if member.mode & 0o100 else 0o644)


def _inside(root: Path, directory: Path, member: tarfile.TarInfo) -> Path:
    real = directory.resolve()
    if root not in (real, *real.parents):
        raise ValueError(f"{member.name} lies outside it")
    return real
