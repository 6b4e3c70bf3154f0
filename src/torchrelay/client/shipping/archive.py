"""A folder's contents as one .tar.gz, in chunks. Equal contents give equal bytes."""

import gzip
import io
import tarfile

from torchrelay.client.shipping.contents import Contents

CHUNK_BYTES = 1_000_000
"""A Secret holds 1 MiB, counted before base64."""

_TIME = 946684800  # Any fixed time would do, but zipfile refuses files from before 1980.


def pack(contents: Contents) -> list[bytes]:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
        for path in sorted(contents.folders):
            archive.addfile(_entry(path, tarfile.DIRTYPE, 0o755))
        for path, file in sorted(contents.files.items()):
            entry = _entry(path, tarfile.REGTYPE, 0o755 if file.executable else 0o644)
            entry.size = len(file.content)
            archive.addfile(entry, io.BytesIO(file.content))
        # Last, so that nothing is ever unpacked through a link.
        for path, target in sorted(contents.links.items()):
            entry = _entry(path, tarfile.SYMTYPE, 0o777)
            entry.linkname = target
            archive.addfile(entry)
    packed = gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)
    return [packed[start : start + CHUNK_BYTES] for start in range(0, len(packed), CHUNK_BYTES)]


def _entry(path: str, kind: bytes, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path)
    entry.type, entry.mode, entry.mtime = kind, mode, _TIME
    return entry
