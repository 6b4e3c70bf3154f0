"""Fetch or remove a job's record, with the user's own permissions: at a URL, or as the job sees it."""

import inspect
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple

from torchrelay.client.backend import Backend, Write
from torchrelay.client.info import JobInfo
from torchrelay.client.records import pod_script
from torchrelay.client.transfer.copy import through_any_pod, translated_driver_errors
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol import records

_MOST_BYTES = 4 << 30
_READ_BYTES = 1 << 16


class RecordFile(NamedTuple):
    pod: str
    key: str
    name: str
    chunks: Callable[[], Iterator[bytes]]


@contextmanager
def fetch(
    backend: Backend,
    job: JobInfo,
    notify: Callable[[str], None],
    *,
    files: str,
    pods: str = ".*",
    skipped: Collection[str] = (),
    lines: int | None = None,
) -> Iterator[list[RecordFile]]:
    """Hold the chosen files in a temporary one, as they may not fit in memory. `skipped` has pods' UIDs."""
    location = backend.record(job.manifest)
    choice = (pods, [uid[: records.KEY_LENGTH] for uid in skipped], files, lines)
    with tempfile.TemporaryFile() as spool:

        def write(data: bytes) -> None:
            if spool.write(data) and spool.tell() > _MOST_BYTES:
                raise TorchrelayError(
                    "the record has over 4 GiB of those logs; ask for less, with -i or --tail"
                )

        def receive(send: Callable[[Write], None]) -> None:
            spool.truncate(spool.seek(0))
            send(write)

        if "://" in location:
            with translated_driver_errors(location, "read"):
                from fsspec.core import url_to_fs

                storage, root = url_to_fs(location, use_listings_cache=False)
                listed = storage.find(root, detail=True)
                sizes = {name.removeprefix(f"{root}/"): each["size"] for name, each in listed.items()}
                for path, data in pod_script.choose(
                    sizes, lambda path: storage.cat_file(f"{root}/{path}"), *choice
                ):
                    write(f"{path} {len(data)}\n".encode() + data)
        elif location:
            send = partial(
                backend.send_files, job, path=location, notify=notify, script=_script("send", *choice)
            )
            through_any_pod(job, lambda instance: receive(lambda write: send(instance, write=write)))
        yield sorted(_files_in(spool), key=lambda each: each[:3])


def remove(backend: Backend, job: JobInfo, notify: Callable[[str], None]) -> None:
    location = backend.record(job.manifest)
    if "://" not in location:
        backend.write_files(job, None, location, notify, _script("remove"), tuple)
        return
    with translated_driver_errors(location, "remove"):
        from fsspec.core import url_to_fs

        storage, root = url_to_fs(location, use_listings_cache=False)
        # One by one, since `rm` would take a name for a pattern.
        for name in storage.find(root):
            if name.startswith(f"{root}/") and ".." not in name.split("/"):
                storage.rm_file(name)


def _script(function: str, *arguments: object) -> str:
    return f"{inspect.getsource(pod_script)}\n{function}(Path(sys.argv[1]), *{arguments!r})"


def _files_in(spool: IO[bytes]) -> Iterator[RecordFile]:
    def chunks(start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, _READ_BYTES):
            spool.seek(at)
            yield spool.read(min(_READ_BYTES, end - at))

    spool.seek(0)
    while header := spool.readline(1000):
        path, _, size = header.decode(errors="replace").strip().partition(" ")
        directory, _, name = path.partition("/")
        if not (name and size.isdecimal()):
            raise TorchrelayError("the job's record arrived damaged; try again")
        pod, _, key = directory.partition("_")
        yield RecordFile(pod, key, name, partial(chunks, spool.tell(), spool.seek(int(size), 1)))
