"""Objects behind an fsspec URL, with the few methods of `Path` that checkpoints need.

Nothing is answered from a cache. Every error is an OSError of one line, with no credentials in it.
"""

from __future__ import annotations

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Callable, Iterator, TypeVar, Union

from torchrelay.train.errors import FolderRefused
from torchrelay.train.storage.retry import (
    StorageUnreachable,
    concerns_credentials,
    is_transient,
    note_progress,
    retry,
    retry_seconds,
    run_with_timeout,
)

Result = TypeVar("Result")

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "az": "adlfs"}
_READ_AHEAD_BYTES = 2 << 20
_MAX_REQUEST_BYTES = 64 << 20
_REMOVALS_AT_ONCE = 16
PIECE_BYTES = 8 << 20  # A driver would buffer a larger write whole, and send it as one part.
# A password may hold a slash, unlike a port's number. Azure's `container@account` is an address.
_LOGIN = re.compile(r"(?<=://)[^/@:]*:(?!\d+/)\S*@|(?<!abfs://)(?<!abfss://)(?<=://)[^/]*@")
_QUERY = re.compile(r"\?.*", re.DOTALL)


class RemoteFileSystem:
    """The driver for one URL. It is never fsspec's cached one, which may be from before a fork."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.location = redacted(url).rstrip("/")
        self.protocol = url.partition("://")[0]
        self._idle: list[Any] = []
        self._shared: Any = None

    def connect(self) -> None:
        self._retry_seconds = retry_seconds()
        if "cache::" in self.protocol:
            raise FolderRefused(f"{self.location} would hide what other ranks write: leave out the cache")
        try:
            self.call(lambda fs: None)
        except OSError as error:
            raise FolderRefused(f"cannot keep checkpoints in {self.location}: {error}") from None
        if not self.root:
            raise FolderRefused(f"{redacted(self._url)} names no bucket or directory")

    def call(self, work: Callable[[Any], Result], *, retries: bool = True, transfer: bool = False) -> Result:
        """Run `work` on the file system, in a thread of its own. It may be repeated."""

        def request() -> Result:
            try:
                with self._file_system() as fs:
                    fs.invalidate_cache()
                    return work(fs)
            except Exception as error:
                raise self._translate(error) from None

        once = partial(run_with_timeout, request, self.location, transfer=transfer)
        return retry(once, self.location, self._retry_seconds) if retries else once()

    @contextmanager
    def _file_system(self) -> Iterator[Any]:
        """Lend out a file system.

        Only an asynchronous one is shared, and any other is dropped if it fails.
        """
        if self._shared:
            yield self._shared
            return
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = self._new_file_system()
        try:
            yield fs
        except FileNotFoundError:
            self._idle.append(fs)
            raise
        self._idle.append(fs)

    def _new_file_system(self) -> Any:
        import fsspec

        options: dict[str, Any] = {"skip_instance_cache": True}
        is_s3 = _DRIVERS.get(self.protocol) == "s3fs"
        if is_s3:  # Its two layers of retries would say nothing for minutes.
            users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"mode": "standard", "total_max_attempts": 2}, **users}
        fs, root = fsspec.core.url_to_fs(self._url, **options)
        self.root = root.rstrip("/")
        if is_s3:
            fs.retries = 1
        if fs.async_impl:
            fs.dircache.use_listings_cache = False
            self._shared = fs
        return fs

    def _translate(self, error: Exception) -> OSError:
        text = " ".join(redact_error(self._url, str(error)).split()) or type(error).__name__
        if isinstance(error, ImportError):
            package = _DRIVERS.get(self.protocol)
            fix = f"install {package}, as with --requirements" if package else text
            return OSError(f"there is no driver for {self.protocol}://: {fix}")
        if concerns_credentials(error):
            return PermissionError(
                f"the credentials are missing or refused ({text}): "
                "give the job some that can list, read, write and delete there, as with --env-from-secret"
            )
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(text)
        return StorageUnreachable(text) if is_transient(error) else OSError(text)


@dataclass(frozen=True)
class RemotePath:
    """A path in a bucket. A directory is only the objects under it, so a missing one is empty."""

    remote: RemoteFileSystem
    parts: tuple[str, ...] = ()
    retries: bool = True
    """Whether to wait out an outage, here and below."""

    def __str__(self) -> str:
        return "/".join((self.remote.location, *self.parts))

    def __truediv__(self, name: str) -> RemotePath:
        return replace(self, parts=(*self.parts, name))

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> RemotePath:
        return replace(self, parts=self.parts[:-1])

    @property
    def without_retries(self) -> RemotePath:
        return replace(self, retries=False)

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def iterdir(self) -> list[RemotePath]:
        return [self / name for name in self._entries()]

    def exists(self) -> bool:
        try:
            self._call(lambda fs: fs.info(self._key))  # fsspec's own `exists` takes any error for a no.
        except FileNotFoundError:
            return False
        return True

    def read_bytes(self) -> bytes:
        return bytes(self._call(lambda fs: fs.cat_file(self._key)))

    def read_range(self, start: int, end: int) -> bytes:
        def read(fs: Any) -> bytes:
            data: bytes = fs.cat_file(self._key, start=start, end=end)
            if len(data) != end - start:
                raise EOFError(f"{self.name} was truncated in transit")
            return data

        return self.remote.call(read, retries=self.retries, transfer=True)

    def open(self, mode: str = "rb") -> IO[bytes]:
        """Open the object for reading. An outage repeats only the request that it hits."""
        assert mode == "rb"
        size = self._call(lambda fs: fs.info(self._key)["size"])
        return io.BufferedReader(_RangeReader(self, size), _READ_AHEAD_BYTES)

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda fs: self._creating_parents(fs, lambda: fs.pipe_file(self._key, data)))

    def touch(self) -> None:
        self.write_bytes(b"")

    def copy_from(self, file: Path) -> None:
        def send(fs: Any) -> None:
            with file.open("rb") as local, self.upload(fs) as stream:
                while piece := local.read(PIECE_BYTES):
                    stream.write(piece)
                    note_progress()

        self.remote.call(send, retries=self.retries, transfer=True)

    @contextmanager
    def upload(self, fs: Any) -> Iterator[Any]:
        """Open a stream to write to.

        Use it inside `RemoteFileSystem.call`, since a retry must write it from its start.
        """
        stream = self._creating_parents(fs, lambda: fs.open(self._key, "wb"))
        try:
            yield stream
            stream.close()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            with suppress(AttributeError):
                stream.closed = True  # Or the garbage collector would publish it, over a later try's.
            raise

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda fs: fs.rm_file(self._key))

    def remove_tree(self) -> None:
        """Remove everything below. fsspec's `rm` treats names as patterns, and on S3 hides its failures."""
        files = []
        for name, kind in self._entries().items():
            if kind == "directory":
                (self / name).remove_tree()
            else:
                files.append(self / name)
        if len(files) > _REMOVALS_AT_ONCE and self._call(lambda fs: fs.async_impl):
            with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
                list(pool.map(RemotePath.unlink, files))
        else:
            for file in files:
                file.unlink()
        with suppress(OSError):
            self.without_retries._call(lambda fs: fs.isdir(self._key) and fs.rmdir(self._key))

    def abort_uploads(self) -> None:
        """Abort the multipart uploads of killed ranks. S3 charges for them, and no listing shows them."""

        def abort(fs: Any) -> None:
            if hasattr(fs, "abort_mpu"):
                bucket, prefix = fs.split_path(self._key)[:2]
                found = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in found.get("Uploads", []):
                    if f"{upload['Key']}/".startswith(f"{prefix}/"):
                        fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])

        with suppress(OSError):  # It takes permissions that nothing else needs.
            self.without_retries._call(abort)

    @property
    def _key(self) -> str:
        return "/".join((self.remote.root, *self.parts))

    def _call(self, work: Callable[[Any], Result]) -> Result:
        return self.remote.call(work, retries=self.retries)

    def _entries(self) -> dict[str, str]:
        try:
            listing = self._call(lambda fs: fs.ls(self._key, detail=True))
        except FileNotFoundError:
            return {}
        kinds = {entry["name"].strip("/"): entry["type"] for entry in listing}
        return {key.rpartition("/")[2]: kind for key, kind in kinds.items() if key != self._key.strip("/")}

    def _creating_parents(self, fs: Any, create: Callable[[], Result]) -> Result:
        """Call `create`, making parent directories if it needs them. A missing bucket is likely a typo."""
        try:
            return create()
        except FileNotFoundError:
            if not self._key.startswith("/") and not fs.exists(self._key.partition("/")[0]):
                raise
        fs.makedirs(self.parent._key, exist_ok=True)
        return create()


Location = Union[Path, RemotePath]


class _RangeReader(io.RawIOBase):
    def __init__(self, path: RemotePath, size: int) -> None:
        self._path, self._size, self._position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position, _MAX_REQUEST_BYTES))
        if count:
            buffer[:count] = self._path.read_range(self._position, self._position + count)
            self._position += count
        return count


def is_url(location: str) -> bool:
    return "://" in location


def redacted(location: str | os.PathLike[str]) -> str:
    """Return an absolute path, or a URL without its login and its query, which may be a signature."""
    text = os.fspath(location)
    if is_url(text):
        return _QUERY.sub("", _LOGIN.sub("", text))
    return text and os.path.abspath(text)  # noqa: PTH100


def redact_error(url: str, text: str) -> str:
    """Mask a URL's secrets in a driver's error, which may quote the URL whole or in pieces."""
    logins = [login[:-1].partition(":") for login in _LOGIN.findall(url)]
    passwords = [password or token for token, _, password in logins]
    pieces = [piece for each in passwords for piece in each.split("/")]
    for secret in (*_QUERY.findall(url), *passwords, *pieces):
        text = text.replace(secret, "***") if secret else text
    return text
