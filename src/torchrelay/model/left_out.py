"""The annotation that records what `run` did not ship, so that `why` can explain a missing file.

It holds digests, as more people may read a job than its code.
"""

import hashlib
import posixpath
from collections.abc import Iterable, Mapping

ANNOTATION = "torchrelay/left-out"
_MAX_PATHS = 300


def encode(paths: Iterable[str]) -> str:
    """Return the annotation for relative paths of files and directories. The shallowest count first."""
    ordered = sorted({each.rstrip("/") for each in paths}, key=lambda each: (each.count("/"), each))
    return " ".join(map(_digest, ordered[:_MAX_PATHS]))


def find(annotations: Mapping[str, str], path: str) -> str:
    """Return the file, or the directory above it, that was left out, or else nothing."""
    digests, path = set(annotations.get(ANNOTATION, "").split()), posixpath.normpath(path)
    while path.strip("/") and _digest(path) not in digests:
        path = posixpath.dirname(path)
    return path.strip("/")


def _digest(path: str) -> str:
    return hashlib.sha256(path.encode(errors="replace")).hexdigest()[:10]
