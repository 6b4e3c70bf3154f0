"""Resolve the path of a `cp`, and fetch it from a pod or a URL."""

import os
import posixpath
import shutil
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torchrelay.client.backend import Backend, Write
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.lookup import find_instance
from torchrelay.client.transfer.destination import Destination
from torchrelay.client.transfer.unpacking import safe_parts, unpack
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.text import short_list

Notify = Callable[[str], None]


def copy_from(
    backend: Backend,
    get_job: Callable[[], JobInfo],
    instance: str | None,
    path: str,
    target: str,
    notify: Notify,
) -> Path:
    """Copy `path` to `target`, and return the path of the copy. `get_job` returns the job's current state."""
    job = get_job()
    if "\0" in path + target or not target:
        raise TorchrelayError("PATH or DEST cannot be a file's name; check them")

    def fetch(source: str, destination: Destination) -> None:
        if "://" in source:
            return download(source, destination.staged)
        chosen = choose_instance(job, instance)
        try:
            _receive(partial(backend.send_files, job, chosen, source, notify), destination.staged, notify)
        except TorchrelayError:
            # A pod that ends takes the copy with it, but not the volume.
            if not (chosen and chosen.is_running):
                raise
            later = choose_instance(get_job(), instance)
            if later and later.is_running and later.pod.metadata.uid == chosen.pod.metadata.uid:
                raise
            destination.reset()
            _receive(partial(backend.send_files, job, later, source, notify), destination.staged, notify)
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
                    return destination.commit(job.name if name in ("", ".", "..") else name)
    except OSError as error:
        raise TorchrelayError(
            f"cannot write {target} ({error.strerror}); fix that, or choose another"
        ) from error
    raise NotFound(f"{', and '.join(missing)}; 'get {job.name}' shows its output and last checkpoint")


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
    return next((each for each in trainers if each.is_running), trainers[0] if trainers else None)


def _receive(send: Callable[[Write], None], staged: Path, notify: Notify) -> None:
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
