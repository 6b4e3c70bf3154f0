"""Find what really failed behind a torchrun that the command runs itself."""

from __future__ import annotations

import json
import re
import signal
from contextlib import suppress
from typing import Any

from torchrelay.agent.rank import Failure, RankFolder
from torchrelay.wire.board import DIVERGED_TYPE

_LOST_A_PEER = r"(?i)connection (closed|reset)|broken pipe|DistNetworkError|remote process exited"
# Blame goes by kind, in this order. torchrun itself sends SIGTERM, to the survivors.
_DIVERGED, _SIGNAL, _EXCEPTION, _EXIT, _TRANSPORT, _TERMINATED = range(6)


def root_failure(error: Any, folder: RankFolder) -> Failure | None:
    """Return the failure of the worker at fault, if `error` is torchrun's word that workers have failed."""
    with suppress(Exception):
        if type(error).__name__ == "ChildFailedError":
            return min(_judge(rank, failure, folder) for rank, failure in error.failures.items())[-1]
    return None


def _judge(rank: int, failure: Any, folder: RankFolder) -> tuple[int, float, Failure]:
    """The kind of failure, its time and its description."""
    with suppress(OSError, ValueError):
        file = folder.exception_of(failure.pid)
        raised = Failure(*json.loads(file.read_bytes()))
        first_line, newline, rest = raised.error.partition("\n")
        described = raised._replace(error=f"{first_line} (in torchrun's rank {rank}){newline}{rest}")
        kind = _TRANSPORT if re.search(_LOST_A_PEER, raised.error) else _EXCEPTION
        return _DIVERGED if raised.error_type == DIVERGED_TYPE else kind, file.stat().st_mtime, described
    if failure.exitcode >= 0:
        return _EXIT, 0, Failure(f"torchrun's rank {rank} exited with code {failure.exitcode}")
    kind = _TERMINATED if failure.exitcode == -signal.SIGTERM else _SIGNAL
    return kind, 0, Failure(f"torchrun's rank {rank} was killed by {failure.signal_name()}")
