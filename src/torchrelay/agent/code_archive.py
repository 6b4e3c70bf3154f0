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
    if member.isdir():
        _inside(root, root / member.name, member.name).mkdir(parents=True, exist_ok=True)
        return
    target = new_file(root, member.name)
    if member.issym():
        target.symlink_to(member.linkname)
    elif content := archive.extractfile(member):
        target.write_bytes(content.read())
        target.chmod(0o755 if member.mode & 0o100 else 0o644)


def new_file(root: Path, name: str) -> Path:
    """Return a free path for a file inside `root`, a resolved path."""
    named = root / name
    target = _inside(root, named.parent, name) / named.name
    target.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(target):
        target.unlink()
    return target


def _inside(root: Path, directory: Path, name: str) -> Path:
    real = directory.resolve()
    if root not in (real, *real.parents):
        raise ValueError(f"{name} lies outside it")
    return real
