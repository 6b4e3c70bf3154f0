"""Copy a file or a directory from this machine to a job's output, one of its volumes, or a claim."""

import json
import posixpath
import stat
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchrelay.client.backend import Backend
from torchrelay.client.info import JobInfo
from torchrelay.client.lookup import find_instance
from torchrelay.client.transfer.copy import through_any_pod, translated_driver_errors
from torchrelay.client.transfer.progress import ProgressBar
from torchrelay.client.transfer.tar_stream import STAGING_PREFIX
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.safe_text import short_list

_CHUNK_BYTES = 1 << 20

# For any Python 3. Nothing is moved into place until all has arrived, and is known to fit there.
_RECEIVE = f"""\
import json, os, shutil, sys, tempfile
source, target = sys.stdin.buffer, sys.argv[1]
name, is_into = json.loads(source.readline().decode())
final = os.path.join(target, name) if name and (is_into or os.path.isdir(target)) else target
home = final
while not os.path.isdir(home):
    home = os.path.dirname(home)
scratch, moves = tempfile.mkdtemp(prefix={STAGING_PREFIX!r}, dir=home), []
try:
    for line in iter(source.readline, b"\\n"):
        path, left, mode = json.loads(line.decode())
        place, draft = os.path.normpath(os.path.join(final, path)), None
        if os.path.lexists(place) and os.path.isdir(place) != (left is None):
            sys.exit(place + " is in the way")
        if left is not None:
            draft = os.path.join(scratch, str(len(moves)))
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                for data in iter(lambda: source.read(min(left, 1 << 20)), b""):
                    left -= file.write(data)
        moves.append((draft, place))
    for draft, place in moves:
        os.makedirs(os.path.dirname(place) if draft else place, exist_ok=True)
        if draft:
            os.replace(draft, place)
    print(json.dumps(final))
except OSError as error:
    sys.exit(str(error))
finally:
    shutil.rmtree(scratch)
"""


class _Entry(NamedTuple):
    path: str
    """Relative to the source."""
    size: int | None
    """None for a directory."""
    mode: int


def upload(
    backend: Backend,
    job: JobInfo,
    instance: str | None,
    given: str,
    path: str,
    notify: Callable[[str], None],
) -> str:
    """Copy `given` to `path` as `cp -r` would, and return where it is. A relative one is in the output."""
    if "\0" in path:
        raise TorchrelayError("PATH cannot be a file's name; check it")
    is_into, output = path.endswith("/") or not path, backend.output(job.manifest).removeprefix("file://")
    if not (path.startswith("/") or output):
        raise TorchrelayError(
            f"job {job.name} has no --output; give a path on a volume, as in {job.name}:/path"
        )
    source, target = Path(given), posixpath.join(output, path).rstrip("/") or "/"
    name = "" if f"/{given}".rstrip("/").endswith(("/.", "/..")) else source.name  # `DIR/.` is its content.
    try:
        entries = _list(source, notify)
    except OSError as error:
        raise NotFound(f"cannot read {error.filename} ({error.strerror}); fix that") from None
    with closing(ProgressBar()) as bar:
        bar.total = sum(each.size or 0 for each in entries)
        if "://" in target:
            return _to_url(source, entries, target, name, is_into, bar)
        feed = partial(_framed, source, entries, [name, is_into], bar)
        send = partial(backend.write_files, job, path=target, notify=notify, script=_RECEIVE, feed=feed)
        return str(json.loads(send(find_instance(job, instance)) if instance else through_any_pod(job, send)))


def _list(source: Path, notify: Callable[[str], None]) -> list[_Entry]:
    """List the directories and files. A link to a file counts as that file."""
    entries, left_out = [], []

    def add(path: str) -> None:
        file = source / path
        status = file.stat() if path == "." or file.is_file() else file.lstat()
        if stat.S_ISREG(status.st_mode):
            entries.append(_Entry(path, status.st_size, 0o777 if status.st_mode & stat.S_IXUSR else 0o666))
        elif stat.S_ISDIR(status.st_mode):
            entries.append(_Entry(path, None, 0))
            for child in sorted(file.iterdir()):
                add(child.relative_to(source).as_posix())
        else:
            left_out.append(path)

    add(".")
    if not entries:
        raise TorchrelayError(f"{source} is neither a file nor a directory; name another")
    if left_out:
        notify(f"special files and links to no file are left out: {short_list(left_out)}")
    return entries


def _framed(source: Path, entries: list[_Entry], heading: object, bar: ProgressBar) -> Iterator[bytes]:
    yield json.dumps(heading).encode() + b"\n"
    for entry in entries:
        yield json.dumps(entry).encode() + b"\n"
        if left := entry.size:
            try:
                with (source / entry.path).open("rb") as file:
                    while data := file.read(min(left, _CHUNK_BYTES)):
                        left -= len(data)
                        yield data
                        bar.advance(len(data))
            except OSError as error:
                raise TorchrelayError(
                    f"cannot read {source / entry.path} ({error.strerror}); fix that"
                ) from None
            if left:
                raise TorchrelayError(
                    f"{source / entry.path} shrank as it was read, so nothing was copied; try again"
                )
    yield b"\n"


def _to_url(source: Path, entries: list[_Entry], url: str, name: str, is_into: bool, bar: ProgressBar) -> str:
    with translated_driver_errors(url, "write to"):
        from fsspec.core import url_to_fs

        storage, root = url_to_fs(url, use_listings_cache=False)
        below = f"/{name}" if name and (is_into or storage.isdir(root)) else ""
        for entry in (each for each in entries if each.size is not None):
            path = "" if entry.path == "." else f"/{entry.path}"
            storage.put_file(str(source / entry.path), f"{root}{below}{path}")
            bar.advance(entry.size or 0)
    return url + below
