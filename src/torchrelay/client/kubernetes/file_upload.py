"""Send a large project's files to the store beside the job's output, unless it has them already."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from torchrelay.client.backend import ClusterError
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.kubernetes.exec import stream_output
from torchrelay.client.kubernetes.volume_reader import HELPER_CONTAINER, program_of, render_reader, running
from torchrelay.client.transfer import tar_stream
from torchrelay.client.transfer.copy import translated_driver_errors
from torchrelay.client.transfer.progress import ProgressBar
from torchrelay.kube import Api
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import Job
from torchrelay.model.safe_text import count
from torchrelay.model.units import readable_size
from torchrelay.protocol.stored_files import CHUNK_BYTES, StoredFile

_AT_ONCE = 4

# These two run in a pod, under any Python 3.
_LIST = """\
import os, sys
os.makedirs(sys.argv[1], exist_ok=True)
for each in os.scandir(sys.argv[1]):
    if len(each.name) == 64:
        print(each.name, each.stat().st_size)
"""
_RECEIVE = """\
import hashlib, os, sys, tempfile
for line in iter(sys.stdin.buffer.readline, b"\\n"):
    name, left, digest = line.decode().split()[0], int(line.split()[1]), hashlib.sha256()
    descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=sys.argv[1])
    try:
        with open(descriptor, "wb") as file:
            for data in iter(lambda: sys.stdin.buffer.read(min(left, 1 << 20)), b""):
                left -= file.write(data)
                digest.update(data)
            file.flush()
            os.fsync(descriptor)
        if digest.hexdigest() != name:
            sys.exit("a file arrived damaged")
        os.chmod(draft, 0o644)
        os.replace(draft, os.path.join(sys.argv[1], name))
    finally:
        if os.path.exists(draft):
            os.unlink(draft)
"""


class Upload:
    """Streams the files that a store lacks."""

    def __init__(self, files: Collection[StoredFile], root: Path, notify: Callable[[str], None]) -> None:
        self._files, self._root, self._notify = {each.digest: each for each in files}, root, notify
        self._bar = ProgressBar()

    def to_url(self, store: str) -> None:
        with translated_driver_errors(store, "write to"), closing(self._bar):
            from fsspec.core import url_to_fs

            storage, root = url_to_fs(store, use_listings_cache=False)
            listed = storage.find(root, detail=True)

            def send(file: StoredFile) -> None:
                path = f"{root}/{file.digest}"
                try:
                    with storage.open(path, "wb", block_size=8 * CHUNK_BYTES) as target:
                        for chunk in self._chunks(file):
                            target.write(chunk)
                except TorchrelayError:  # It may have the right size, and the wrong content.
                    storage.rm_file(path)
                    raise

            pool = ThreadPoolExecutor(_AT_ONCE)
            try:
                sizes = {name.rpartition("/")[2]: each["size"] for name, each in listed.items()}
                list(pool.map(send, self._lacking(sizes, store)))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

    def to_volume(self, api: Api, job: Job, store: str) -> None:
        """Go through a temporary pod, which mounts the volume as the job will."""
        role = job.chief.role
        manifest = render_reader(job, role, store, "", is_writable=True)
        with translated_errors(), running(api, manifest, self._notify) as pod, closing(self._bar):
            listing = bytearray()
            run = partial(stream_output, api.config, pod, HELPER_CONTAINER, write=listing.extend)
            for lister, receiver in zip(
                *(tar_stream.commands(program_of(role), store, each) for each in (_LIST, _RECEIVE)),
                strict=True,
            ):
                code, errors = run(lister)
                if code in tar_stream.CANNOT_START:
                    continue
                sizes = {name: int(size) for name, size in map(str.split, listing.decode().splitlines())}
                if not code and (lacking := self._lacking(sizes, store)):
                    code, errors = run(receiver, chunks=self._framed(lacking))
                break
        if code:
            cause = errors.strip().rpartition("\n")[2][:300] or f"exit code {code}"
            raise ClusterError(f"cannot write the project's files to {store} ({cause}); fix that volume")

    def _lacking(self, sizes: Mapping[str, int], store: str) -> list[StoredFile]:
        lacking = [file for digest, file in self._files.items() if sizes.get(digest) != file.size]
        self._bar.total, there = sum(each.size for each in lacking), len(self._files) - len(lacking)
        self._notify(
            f"sending {count(len(lacking), 'file')}, {readable_size(self._bar.total)}, to {store}, "
            f"which has {there} already"
        )
        return lacking

    def _framed(self, files: list[StoredFile]) -> Iterator[bytes]:
        for file in files:
            yield f"{file.digest} {file.size}\n".encode()
            yield from self._chunks(file)
        yield b"\n"

    def _chunks(self, file: StoredFile) -> Iterator[bytes]:
        digest, left = hashlib.sha256(), file.size
        try:
            with (self._root / file.path).open("rb") as source:
                while data := source.read(min(left, CHUNK_BYTES)):
                    digest.update(data)
                    left -= len(data)
                    yield data
                    self._bar.advance(len(data))
        except OSError as error:
            raise TorchrelayError(f"{file.path!r} cannot be shipped ({error.strerror}); fix that") from None
        if digest.hexdigest() != file.digest:
            raise TorchrelayError(f"{file.path!r} changed while it was being shipped; try again")
