"""Describe a rank's uncaught exception, or the root cause behind a torchrun that the command runs itself."""

from __future__ import annotations

import json
import signal
import traceback
from contextlib import suppress
from typing import Any

from torchrelay.agent.rank import ExceptionInfo, RankDirectory

_TEXT_CHARACTERS = 8192
# Blame goes by kind, in this order. NCCL aborts a worker whose peer has gone, and torchrun itself sends
# SIGTERM to the survivors.
_DIVERGED, _DEVICE_FAULT, _SIGNAL, _EXCEPTION, _EXIT, _ABORTED, _SECONDARY, _TERMINATED = range(8)


def describe(error: BaseException) -> ExceptionInfo:
    described = traceback.TracebackException(type(error), error, error.__traceback__)
    # A syntax error's own lines are indented, and come before the one with its type.
    summary = "".join(line for line in described.format_exception_only() if not line.startswith("  "))
    if isinstance(error, SyntaxError) and error.filename:
        place = f"{error.filename}:{error.lineno}"
    else:
        place = f"{described.stack[-1].filename}:{described.stack[-1].lineno}" if described.stack else ""
    return ExceptionInfo(
        error=summary.strip()[:_TEXT_CHARACTERS],
        place=place,
        traceback="".join(described.format())[-_TEXT_CHARACTERS:],
        error_type=f"{type(error).__module__}.{type(error).__qualname__}",
    )


def root_failure(error: Any, directory: RankDirectory) -> ExceptionInfo | None:
    """Return the failure of the worker at fault, if `error` is torchrun's ChildFailedError."""
    with suppress(Exception):
        if type(error).__name__ == "ChildFailedError":
            return min(_classify(rank, failure, directory) for rank, failure in error.failures.items())[-1]
    return None


def _classify(rank: int, failure: Any, directory: RankDirectory) -> tuple[int, float, ExceptionInfo]:
    """Return the kind of failure, its time and its description."""
    # Every rank imports this module, and few get here.
    from torchrelay.protocol import failures
    from torchrelay.protocol.messages import RankExit

    with suppress(OSError, ValueError):
        file = directory.exception_of(failure.pid)
        raised = ExceptionInfo(*json.loads(file.read_bytes()))
        first_line, newline, rest = raised.error.partition("\n")
        described = raised._replace(error=f"{first_line} (in torchrun's rank {rank}){newline}{rest}")
        reason = failures.classified(RankExit(rank, **raised._asdict())).reason
        kinds = {failures.DIVERGED: _DIVERGED, failures.DEVICE_FAULT: _DEVICE_FAULT, failures.OWN: _EXCEPTION}
        return kinds.get(reason, _SECONDARY), file.stat().st_mtime, described
    # The workers share one stderr, so their peers' errors in it must not be taken for theirs.
    if failure.exitcode >= 0:
        exited = f"torchrun's rank {rank} exited with code {failure.exitcode}"
        return _EXIT, 0, ExceptionInfo(exited, reason=failures.OWN)
    killed = f"torchrun's rank {rank} was killed by {failure.signal_name()}"
    if failure.exitcode == -signal.SIGABRT:
        return _ABORTED, 0, ExceptionInfo(killed)  # Only stderr can tell why.
    kind = _TERMINATED if failure.exitcode == -signal.SIGTERM else _SIGNAL
    return kind, 0, ExceptionInfo(killed, reason=failures.OWN)
