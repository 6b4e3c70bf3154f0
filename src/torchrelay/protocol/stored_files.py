"""The files of a large project, which reach its pods by way of the job's output.

Each is stored under its SHA-256, in a directory that all jobs with that `--output` share. The shipped archive
holds their index.
"""

from __future__ import annotations

from typing import NamedTuple

INDEX_FILE = ".torchrelay-files.json"
"""In the archive: a list of `StoredFile`."""
CHUNK_BYTES = 1 << 20


class StoredFile(NamedTuple):
    path: str
    """Relative to the working directory."""
    digest: str
    size: int
    executable: bool


def store_for(output: str) -> str:
    """Return the directory or URL that holds them, given a job's TORCHRELAY_OUTPUT."""
    location = output[len("file://") :] if output.startswith("file://") else output
    return f"{location.rstrip('/').rpartition('/')[0]}/.torchrelay-files"
