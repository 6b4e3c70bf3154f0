"""Which of a project's files travel, and how a large project's reach its pods by way of the job's output.

Each is stored under its SHA-256, in a directory that all jobs with that `--output` share. The shipped archive
holds their index.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

INDEX_FILE = ".torchrelay-files.json"
"""In the archive: a list of `StoredFile`."""
CHUNK_BYTES = 1 << 20

_CREDENTIALS = re.compile(
    r"\.env([._-].*)?|.*\.env|\.envrc|[._]netrc|\.git-credentials|\.(pypirc|npmrc|pgpass|s3cfg|boto|vault-token)"
    r"|\.(ssh|kube|aws|azure|docker|gnupg|kaggle|huggingface)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig"
    r"|kaggle\.json|application_default_credentials\.json"
)


class StoredFile(NamedTuple):
    path: str
    """Relative to the working directory."""
    digest: str
    size: int
    executable: bool


def is_never_shipped(name: str) -> bool:
    """Return whether a file or directory of this name is always left out.

    Case is ignored, as on some disks.
    """
    name = name.lower()
    return name in (".git", "__pycache__", INDEX_FILE) or bool(_CREDENTIALS.fullmatch(name))


def is_environment(directory: str) -> bool:
    return any(os.path.lexists(f"{directory}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def store_for(output: str) -> str:
    """Return the directory or URL that holds them, given a job's TORCHRELAY_OUTPUT."""
    location = output[len("file://") :] if output.startswith("file://") else output
    return f"{location.rstrip('/').rpartition('/')[0]}/.torchrelay-files"
