"""What is shipped of the listed paths, read from disk within the limits."""

import os
import posixpath
import stat
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from torchrelay.model.errors import TorchrelayError

MAX_BYTES = 10 * 2**20
MAX_FILES = 20_000

_FIX = "name them in .gitignore (and 'git rm --cached' those that are tracked), and mount data with --data"


class File(NamedTuple):
    content: bytes
    executable: bool


@dataclass
class Contents:
    """All by path, relative to the working folder."""

    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Each leads straight to a shipped file or folder, by a relative path."""
    stray_links: list[str] = field(default_factory=list)
    """Left out, since what they lead to is not shipped."""

    @property
    def folders(self) -> set[str]:
        return _folders_of([*self.files, *self.links])


def read_contents(root: Path, paths: Sequence[str]) -> Contents:
    """`root` has no link in it. Sockets, pipes and devices are passed over, as git does."""
    _check_count(root, paths)
    found = {path: status for path in paths if (status := _status(root, path))}
    sizes = {path: status.st_size for path, status in found.items() if stat.S_ISREG(status.st_mode)}
    _check_size(root, sizes)

    contents, room = Contents(), MAX_BYTES
    for path in sizes:
        content = _read(root, path, room + 1)
        contents.files[path] = File(content, bool(found[path].st_mode & stat.S_IXUSR))
        sizes[path], room = len(content), room - len(content)
        if room < 0:  # It has grown meanwhile.
            _check_size(root, sizes)

    targets = {root / path: path for path in (".", *sizes, *_folders_of(sizes))}
    for path in (path for path, status in found.items() if stat.S_ISLNK(status.st_mode)):
        if target := targets.get(Path(os.path.realpath(root / path))):
            contents.links[path] = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{path}"))
        else:
            contents.stray_links.append(path)
    return contents


def readable_size(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _folders_of(paths: Iterable[str]) -> set[str]:
    return {str(folder) for path in paths for folder in PurePosixPath(path).parents} - {"."}


def _status(root: Path, path: str) -> os.stat_result | None:
    try:
        return (root / path).lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unreadable(path, error) from None


def _read(root: Path, path: str, most: int) -> bytes:
    try:
        with (root / path).open("rb") as file:
            return file.read(min(most, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str, error: OSError) -> TorchrelayError:
    return TorchrelayError(
        f"{path!r} cannot be shipped ({error.strerror}); mend that, or name it in .gitignore"
    )


def _check_count(root: Path, paths: Sequence[str]) -> None:
    if len(paths) > MAX_FILES:
        counts = Counter(path.partition("/")[0] if "/" in path else "." for path in paths)
        fullest = ", ".join(f"{folder}/ ({count})" for folder, count in counts.most_common(3))
        raise TorchrelayError(
            f"{root} has {len(paths)} files to ship and the limit is {MAX_FILES}; "
            f"most are in {fullest}; {_FIX}"
        )


def _check_size(root: Path, sizes: Mapping[str, int]) -> None:
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = ", ".join(f"{path} ({readable_size(size)})" for path, size in Counter(sizes).most_common(5))
        raise TorchrelayError(
            f"{root} has {readable_size(total)} to ship, over the limit of {MAX_BYTES >> 20} MiB; "
            f"the largest files are {largest}; {_FIX}"
        )
