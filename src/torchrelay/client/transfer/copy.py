"""Copy a path from a pod or a URL: stage it beside its destination, and move it there once it is complete."""

import os
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import IO, TypeVar

from torchrelay.client.backend import Backend, ClusterError, Write
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.lookup import find_instance
from torchrelay.client.transfer.tar_stream import STAGING_PREFIX
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.safe_text import short_list

Notify = Callable[[str], None]
T = TypeVar("T")

_END = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 1 << 20


def copy_from(
    backend: Backend,
    job: JobInfo,
    get_job: Callable[[], JobInfo],
    instance: str | None,
    path: str,
    target: str,
    notify: Notify,
) -> Path:
    """Copy `path` to `target`, and return the path of the copy. `get_job` returns the job's current state."""
    if "\0" in path + target or not target:
        raise TorchrelayError("PATH or DEST cannot be a file's name; check them")

    def fetch(source: str, destination: Destination) -> None:
        if "://" in source:
            return download(source, destination.staged)
        chosen = choose_instance(job, instance)
        try:
            receive(partial(backend.send_files, job, chosen, source, notify), destination.staged, notify)
        except TorchrelayError:
            # A pod that ends takes the copy with it, but not the volume.
            if not (chosen and chosen.is_running):
                raise
            later = choose_instance(get_job(), instance)
            if later and later.is_running and later.pod.metadata.uid == chosen.pod.metadata.uid:
                raise
            destination.reset()
            receive(partial(backend.send_files, job, later, source, notify), destination.staged, notify)
        return None

    missing = []
    try:
        with Destination(target) as destination:
            for source in _candidate_paths(job.name, path, backend.output(job.manifest)):
                try:
                    fetch(source, destination)
                except NotFound as error:
                    missing.append(str(error))
                    destination.reset()
                else:
                    name = posixpath.basename(posixpath.normpath(source))
                    name = job.name if name in ("", ".", "..") else name
                    return destination.commit("." if path.endswith("/.") else name)
    except OSError as error:
        raise TorchrelayError(
            f"cannot write {target} ({error.strerror}); fix that, or choose another"
        ) from error
    is_live = job.uid and not job.deleted_as
    advice = f"'get {job.name}' shows its output and last checkpoint" if is_live else "check the path"
    raise NotFound(f"{', and '.join(missing)}; {advice}")


def _candidate_paths(job_name: str, path: str, output: str) -> list[str]:
    """Return the paths to try, in order. A relative one starts at the container's working directory."""
    path, output = path.removeprefix("file://"), output.removeprefix("file://")
    if path.startswith("/") or "://" in path:
        return [path]
    if posixpath.normpath(path) != ".":
        return [f"{output}/{path}", path] if output else [path]
    if not (output or path):
        raise TorchrelayError(f"job {job_name} has no --output; name what to copy, as in {job_name}:/path")
    return [output or path]


def choose_instance(job: JobInfo, name: str | None) -> Instance | None:
    """Return the named pod, else the first that runs, else the first, whose node may hold the volume."""
    if name:
        return find_instance(job, name)
    trainers = [each for each in job.instances if each.trains]
    return min(trainers, key=lambda each: (not each.is_running, not _will_answer(each)), default=None)


def through_any_pod(job: JobInfo, reach: Callable[[Instance | None], T]) -> T:
    """Reach a job's volumes through one of its pods, or a temporary one if that is leaving or fails."""
    chosen = choose_instance(job, None)
    if chosen and chosen.is_running:
        with suppress(ClusterError):
            if _will_answer(chosen):
                return reach(chosen)
        chosen = None
    return reach(chosen)


def _will_answer(instance: Instance) -> bool:
    return not (instance.pod.metadata.deleting or instance.pod.is_cut_off)


def receive(send: Callable[[Write], None], staged: Path, notify: Notify) -> None:
    """Unpack the archive as it arrives, so that its size costs neither memory nor more disk."""
    reader, writer = os.pipe()

    def read() -> list[str]:
        with os.fdopen(reader, "rb") as stream:
            return unpack(stream, staged)

    def write(data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(writer, rest) :]
        except BrokenPipeError:
            raise _ReaderClosed from None

    with ThreadPoolExecutor(1) as pool:
        unpacking = pool.submit(read)
        try:
            with suppress(_ReaderClosed):
                send(write)
        finally:
            os.close(writer)
    try:
        left_out = unpacking.result()
    except tarfile.TarError as error:
        raise TorchrelayError(
            f"the copy arrived damaged ({error}), and nothing was kept; try again"
        ) from error
    if left_out:
        notify(f"special files and links to elsewhere are left out: {short_list(left_out)}")


class _ReaderClosed(Exception):
    """The unpacking thread has stopped reading, and has an error to report."""


def download(url: str, staged: Path) -> None:
    """Fetch a file or directory from a URL, with this machine's credentials."""
    with translated_driver_errors(url, "copy"):
        from fsspec.core import url_to_fs

        storage, root = url_to_fs(url, use_listings_cache=False)
        root = root.rstrip("/")
        names = [root] if storage.isfile(root) else storage.find(root)
        if not names:
            raise NotFound(f"there is no {url}")
        for name in names:
            if not name.endswith("/"):  # Some tools mark a directory with an empty object.
                path = staged.joinpath(*safe_parts(name.removeprefix(root).lstrip("/")))
                path.parent.mkdir(parents=True, exist_ok=True)
                with storage.open(name, "rb") as source, path.open("wb") as file:
                    shutil.copyfileobj(source, file, 1 << 24)
        if not staged.exists():
            staged.mkdir()


@contextmanager
def translated_driver_errors(url: str, verb: str) -> Iterator[None]:
    """Turn whatever fsspec raises into one line."""
    try:
        yield
    except TorchrelayError:
        raise
    except ImportError as error:
        raise TorchrelayError(
            f"cannot read {url} ({error}); install fsspec and its driver, as with 'pip install s3fs'"
        ) from error
    except Exception as error:  # Each driver has errors of its own.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise TorchrelayError(
            f"cannot {verb} {url} ({cause}); check this machine's credentials, and try again"
        ) from error


class Destination:
    """The target of a copy.

    As for `cp -r`, an existing directory or a name ending in a slash is copied into.
    """

    def __init__(self, target: str) -> None:
        self._target = Path(target)
        self._is_directory = self._target.is_dir() or target.endswith(("/", os.sep))
        home = self._target if self._target.is_dir() else self._target.parent
        self._scratch = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=home))
        self.staged = self._scratch / "copy"

    def __enter__(self) -> "Destination":
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def reset(self) -> None:
        shutil.rmtree(self._scratch)
        self._scratch.mkdir(mode=0o700)

    def commit(self, name: str) -> Path:
        """Move the copy to its destination and return that.

        Files of the same names are replaced; others stay.
        """
        final = self._target / name if self._is_directory else self._target
        moves = list(_moves(self.staged, final))
        final.parent.mkdir(exist_ok=True)
        for staged, path in moves:
            staged.replace(path)
        return final


def _moves(staged: Path, final: Path) -> Iterator[tuple[Path, Path]]:
    is_directory, is_onto_directory = (each.is_dir() and not each.is_symlink() for each in (staged, final))
    if is_directory and is_onto_directory:
        for child in staged.iterdir():
            yield from _moves(child, final / child.name)
    elif os.path.lexists(final) and (is_directory or not (final.is_symlink() or final.is_file())):
        raise TorchrelayError(
            f"{final} is in the way, and nothing was copied; move it, or choose another DEST"
        )
    else:
        yield staged, final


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
