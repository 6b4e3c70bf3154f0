"""Choose, send and remove a record's files. Its source also runs in a pod, under any Python 3.

Anyone who can write to the output may have made the record, so no link is followed, and only plain files of
the expected names and sizes are read.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_LARGEST_FILE = 2 << 20
_PATH = re.compile(r"([a-z0-9.-]{1,253})_([0-9a-f]{8})/(job\.json|log-[0-9]{6})")


def choose(
    sizes: Mapping[str, int],
    read: Callable[[str], bytes],
    pods: str,
    skipped: list[str],
    files: str,
    lines: int | None,
) -> Iterator[tuple[str, bytes]]:
    """Yield the files that match the patterns `pods` and `files`, a pod's last segment first.

    `skipped` has pods' keys. With `lines`, a pod's files end once they have that many.
    """
    counts: dict[str, int] = {}
    for path in sorted(sizes, reverse=True):
        parts = _PATH.fullmatch(path)
        if not (parts and re.fullmatch(pods, parts[1]) and re.fullmatch(files, parts[3])):
            continue
        has_enough = lines is not None and counts.get(parts[2], 0) >= lines
        if not (parts[2] in skipped or has_enough or sizes[path] > _LARGEST_FILE):
            with suppress(FileNotFoundError):  # The agent removes old segments.
                data = read(path)[:_LARGEST_FILE]
                counts[parts[2]] = counts.get(parts[2], 0) + data.count(b"\n")
                yield path, data


def send(root: Path, pods: str, skipped: list[str], files: str, lines: int | None) -> None:
    """Write each chosen file, after a line with its path and size."""

    def read(path: str) -> bytes:
        with os.fdopen(os.open(root / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(_LARGEST_FILE) or b""

    sizes = {}
    for pod in (each for each in (root.iterdir() if _is_record(root) else ()) if _is_directory(each)):
        for file in pod.iterdir():
            with suppress(FileNotFoundError):
                status = file.lstat()
                if stat.S_ISREG(status.st_mode):
                    sizes[f"{pod.name}/{file.name}"] = status.st_size
    for path, data in choose(sizes, read, pods, skipped, files, lines):
        sys.stdout.buffer.write(f"{path} {len(data)}\n".encode() + data)


def remove(root: Path) -> None:
    if _is_record(root):
        shutil.rmtree(root)
    with suppress(OSError):
        root.parent.rmdir()


def _is_record(root: Path) -> bool:
    return _is_directory(root.parent) and _is_directory(root)


def _is_directory(path: Path) -> bool:
    try:
        return stat.S_ISDIR(path.lstat().st_mode)
    except FileNotFoundError:
        return False
