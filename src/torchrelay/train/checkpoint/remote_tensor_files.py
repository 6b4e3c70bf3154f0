"""The files of `torch.distributed.checkpoint`, streamed to and from a URL with no copy on a disk."""

from __future__ import annotations

import io
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Iterator

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan

from torchrelay.protocol.checkpoints import Fingerprint
from torchrelay.train.checkpoint.tensor_files import Shards, TensorWriter
from torchrelay.train.storage.remote import RemotePath
from torchrelay.train.storage.retry import note_progress

_PIECE_BYTES = 8 << 20  # A driver would buffer a whole tensor, and send it as one part.


class RemoteTensorWriter(TensorWriter):
    """Checksums files as it uploads them, which saves a download. An outage restarts the rank's file."""

    def __init__(self, checkpoint: RemotePath) -> None:
        self._remote = checkpoint.remote
        # With no file to sync, torch would sync the whole machine.
        self._storage = FileSystemWriter(Path(), sync_files=False, per_thread_copy_ahead=0)
        self._storage.fs = self._objects = _Objects(checkpoint)

    def write(self, plan: SavePlan, shards: Shards) -> tuple[list[Any], set[str]]:
        def write(fs: Any) -> tuple[list[Any], set[str]]:
            self._objects.fs = fs
            return TensorWriter.write(self, plan, shards)

        return self._remote.call(write, transfer=True)

    def finish(self, results_by_rank: list[list[Any]]) -> None:
        def finish(fs: Any) -> None:
            self._objects.fs = fs
            TensorWriter.finish(self, results_by_rank)

        self._remote.call(finish, transfer=True)

    def fingerprint(self, file: str) -> str:
        return self._objects.fingerprints[file]


class RemoteFileReader(FileSystemReader):
    def __init__(self, checkpoint: RemotePath) -> None:
        super().__init__(Path())
        self.fs: Any = _Objects(checkpoint)

    def _slice_file(self, file: IO[bytes], sinfo: Any) -> IO[bytes]:
        """Fetch a tensor in one request, since torch.load would seek back and forth in it."""
        file.seek(sinfo.offset)
        return io.BytesIO(file.read(sinfo.length))


class _Objects:
    """The file system interface that torch needs.

    Objects appear whole, so each gets its final name at once.
    """

    fs: Any

    def __init__(self, checkpoint: RemotePath) -> None:
        self._checkpoint = checkpoint
        self.fingerprints: dict[str, str] = {}

    def concat_path(self, _: object, name: str) -> RemotePath:
        return self._checkpoint / (name[: -len(".tmp")] if name.endswith(".tmp") else name)

    def exists(self, _: object) -> bool:
        return False

    def rename(self, *_: object) -> None:
        pass

    @contextmanager
    def create_stream(self, path: RemotePath, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with path.open(mode) as file:
                yield file
            return
        with path.upload(self.fs) as upload:
            stream = _Stream(upload)
            try:
                yield stream
            finally:
                if stream.failure:  # torch.save hides it behind a complaint of its own.
                    raise stream.failure
        note_progress()
        self.fingerprints[path.name] = str(stream.fingerprint)


class _Stream(io.RawIOBase):
    """A checksumming writer. Closing it leaves the upload open, for its owner to finish or discard."""

    def __init__(self, upload: Any) -> None:
        self._upload = upload
        self.fingerprint = Fingerprint()
        self.failure: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.fingerprint.size

    def write(self, data: Any) -> int:
        if self.failure:
            raise self.failure
        block = memoryview(data).cast("B")
        try:
            for start in range(0, len(block), _PIECE_BYTES):
                self._upload.write(block[start : start + _PIECE_BYTES])
                note_progress()
        except Exception as error:
            self.failure = error
            raise
        self.fingerprint.add(block)
        return len(block)
