"""Find what really failed behind a torchrun that the command runs itself."""

from __future__ import annotations

import json
import re
import signal
from contextlib import suppress
from typing import Any

from torchrelay.agent.rank import RankFolder

_LOST_A_PEER = r"(?i)connection (closed|reset)|broken pipe|DistNetworkError|remote process exited"
# Blame goes by kind, in this order. torchrun itself sends SIGTERM, to the survivors.
_SIGNAL, _EXCEPTION, _EXIT, _TRANSPORT, _TERMINATED = range(5)


def root_failure(error: Any, folder: RankFolder) -> tuple[str, str, str] | None:
    """Its text, place and traceback, if `error` is torchrun's word that workers have failed."""
    with suppress(Exception):
        if type(error).__name__ == "ChildFailedError":
            return min(_judge(rank, failure, folder) for rank, failure in error.failures.items())[-1]
    return None


def _judge(rank: int, failure: Any, folder: RankFolder) -> tuple[int, float, tuple[str, str, str]]:
    """The kind of failure, its time and its description."""
    with suppress(OSError, ValueError):
        file = folder.exception_of(failure.pid)
        text, place, traceback = json.loads(file.read_bytes())
        first_line, newline, rest = text.partition("\n")
        described = (f"{first_line} (in torchrun's rank {rank}){newline}{rest}", place, traceback)
        return _TRANSPORT if re.search(_LOST_A_PEER, text) else _EXCEPTION, file.stat().st_mtime, described
    if failure.exitcode >= 0:
        return _EXIT, 0, (f"torchrun's rank {rank} exited with code {failure.exitcode}", "", "")
    kind = _TERMINATED if failure.exitcode == -signal.SIGTERM else _SIGNAL
    return kind, 0, (f"torchrun's rank {rank} was killed by {failure.signal_name()}", "", "")
