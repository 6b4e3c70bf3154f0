"""Read the names, sizes and records of the checkpoints under a directory or URL, in one pass."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from torchrelay.client.transfer import sending
from torchrelay.client.transfer.copy import translated_driver_errors
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol.checkpoints import DISCARDED, MANIFEST_FILE, RECORD_FILE, REPLACED, UNFINISHED

_PREFIXES = ("checkpoint-", REPLACED)
_RECORDS = (MANIFEST_FILE, RECORD_FILE)

# For any Python 3. A running job prunes by renaming, so a checkpoint that has gone meanwhile is left out.
_SCRIPT = f"""\
import json, os, sys
def describe(checkpoint):
    for directory, _, names in os.walk(os.path.join(root, checkpoint)):
        for name in names:
            path = os.path.join(directory, name)
            if os.path.isfile(path):
                status, text = os.stat(path), ""
                if name in {_RECORDS!r}:
                    with open(path, "rb") as file:
                        text = file.read().decode("utf-8", "replace")
                yield os.path.relpath(path, root), [status.st_size, status.st_mtime, text]
def search(directory, depth):
    for name in os.listdir(os.path.join(root, directory)):
        child = os.path.join(directory, name)
        if name.startswith(".") or not os.path.isdir(os.path.join(root, child)):
            continue
        try:
            if name.startswith({_PREFIXES!r}):
                os.listdir(os.path.join(root, child))
                found = dict(describe(child))
                os.stat(os.path.join(root, child))
                files.update(found)
            elif depth:
                search(child, depth - 1)
        except FileNotFoundError:
            pass
        except PermissionError:
            if name.startswith({_PREFIXES!r}):
                raise
root, files = sys.argv[1], dict()
try:
    if os.path.isdir(root):
        search("", DEPTH)
except OSError as error:
    sys.exit(str(error))
json.dump(files, sys.stdout)
"""


class FileStat(NamedTuple):
    size: int
    modified_at: float | None
    text: str = ""
    """Only of a record."""


@dataclass(frozen=True)
class FileTree:
    """An in-memory listing of a path, with the methods of `Path` that `protocol.checkpoints` uses."""

    location: str
    files: dict[str, FileStat]
    """Those at or below it, by their relative paths."""

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "FileTree":
        below = {
            path[len(name) + 1 :]: file
            for path, file in self.files.items()
            if path == name or path.startswith(f"{name}/")
        }
        return FileTree(f"{self.location.rstrip('/')}/{name}", below)

    @property
    def name(self) -> str:
        return posixpath.basename(self.location)

    def iterdir(self) -> list["FileTree"]:
        children: dict[str, dict[str, FileStat]] = {}
        for path, file in self.files.items():
            name, _, rest = path.partition("/")
            children.setdefault(name, {})[rest] = file
        return [
            FileTree(f"{self.location.rstrip('/')}/{name}", files) for name, files in children.items() if name
        ]

    def read_bytes(self) -> bytes:
        if "" not in self.files:
            raise FileNotFoundError(self.location)
        return self.files[""].text.encode()

    def directories(self) -> Iterator["FileTree"]:
        """Yield this directory and those below it, but none of a checkpoint."""
        yield self
        for child in self.iterdir():
            if not child.name.startswith((".", *_PREFIXES)):
                yield from child.directories()


def read_tree(
    location: str,
    depth: int,
    notify: Callable[[str], None] = print,
    run: Callable[..., None] = sending.run_here,
) -> FileTree:
    """Read a URL with this machine's credentials, or a path through `run`, `depth` directories deep."""
    if "://" in location:
        with translated_driver_errors(location, "list"):
            return FileTree(location, _read_url(location, depth))
    output = bytearray()
    run(location, notify, output.extend, _SCRIPT.replace("DEPTH", str(depth)))
    try:
        return FileTree(location, msgspec.json.decode(output, type=dict[str, FileStat]))
    except msgspec.DecodeError as error:
        raise TorchrelayError(f"the listing of {location} arrived damaged ({error}); try again") from error


def _read_url(url: str, depth: int) -> dict[str, FileStat]:
    from fsspec.core import url_to_fs

    storage, root = url_to_fs(url, use_listings_cache=False)
    root = root.rstrip("/")
    files: dict[str, FileStat] = {}

    def add(directory: str) -> None:
        for path, info in storage.find(directory, detail=True).items():
            with suppress(FileNotFoundError):
                text = storage.cat_file(path) if posixpath.basename(path) in _RECORDS else b""
                name = path.lstrip("/").removeprefix(root.lstrip("/")).lstrip("/")
                files[name] = FileStat(info["size"], _modified_at(info), text.decode(errors="replace"))

    def search(directory: str, depth: int) -> None:
        # A save is marked before its first file and a removal before its first deletion, so marks that are
        # read before and after the files explain every partial checkpoint.
        add(f"{directory}/{UNFINISHED}")
        with suppress(FileNotFoundError):
            for entry in storage.ls(directory, detail=True):
                child = entry["name"].rstrip("/")
                name = posixpath.basename(child)
                if entry["type"] != "directory" or child == directory or name.startswith("."):
                    continue
                if name.startswith(_PREFIXES):
                    add(child)
                elif depth:
                    search(child, depth - 1)
        for marks in (UNFINISHED, DISCARDED):
            add(f"{directory}/{marks}")

    search(root, depth)
    return files


def _modified_at(info: dict[str, Any]) -> float | None:
    """Return a file's modification time. fsspec's drivers differ in its key and its type."""
    moment = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    return (
        moment.timestamp() if isinstance(moment, datetime) else moment if isinstance(moment, float) else None
    )
