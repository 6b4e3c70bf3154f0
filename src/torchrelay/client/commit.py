"""Find the git commit of the project that a job runs."""

import re
import subprocess
from contextlib import suppress

_SECONDS = 5


def current_commit() -> str:
    """Return the working directory's commit, with `-dirty` if a tracked file differs, or else nothing."""
    with suppress(OSError, subprocess.SubprocessError):
        # A repository's settings start no program.
        filters = _git("config", "-z", "--name-only", "--get-regexp", r"^filter\.").split("\0")[:-1]
        settings = [word for name in ("core.fsmonitor", *filters) for word in ("-c", f"{name}=")]
        status = _git(*settings, "status", "--porcelain=v2", "--branch", "-uno", "--ignore-submodules")
        if found := re.search(r"(?m)^# branch\.oid ([0-9a-f]+)$", status):
            return found[1] + ("-dirty" if re.search(r"(?m)^[^#]", status) else "")
    return ""


def _git(*words: str) -> str:
    return subprocess.run(
        ["git", "--no-optional-locks", *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="surrogateescape",
        timeout=_SECONDS,
    ).stdout
