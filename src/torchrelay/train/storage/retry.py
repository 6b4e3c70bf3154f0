"""Retries and timeouts for requests to a bucket. Drivers time out their reads, but not a stalled upload."""

from __future__ import annotations

import errno
import os
import random
import threading
import time
from typing import Any, Callable, TypeVar

from torchrelay.train.errors import CheckpointFailed, FolderRefused
from torchrelay.train.runtime.config import seconds
from torchrelay.train.runtime.reporting import say, waiting_for_storage

Result = TypeVar("Result")

RETRY_VARIABLE = "TORCHRELAY_STORAGE_PATIENCE"
_DEFAULT_LIMIT = "10m"
_MAX_SECONDS = 1800  # The other ranks wait an hour for this one.
_MIN_BACKOFF, _MAX_BACKOFF = 0.2, 10.0
_SECONDS_BETWEEN_LINES = 60
QUIET_SECONDS = 45.0
_SLOWEST_TRANSFER_SECONDS = 300.0  # For one part of an upload: 50 MB with s3fs.

# By name, since the drivers need not be installed.
_CREDENTIAL_WORDS = ("Credential", "Authentication", "ProfileNotFound")
_PERMANENT_ERRNOS = {
    errno.EDQUOT,
    errno.EEXIST,
    errno.EINVAL,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ENOSYS,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}
_JITTER = random.SystemRandom()  # The global generator is the training's, and is saved.


class StorageUnreachable(ConnectionError):
    """A transient failure of the store."""


def concerns_credentials(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or any(word in type(error).__name__ for word in _CREDENTIAL_WORDS)
        or any(getattr(error, field, None) in (401, 403) for field in ("code", "status", "status_code"))
    )


def is_transient(error: Exception) -> bool:
    """Return whether a retry may help. A driver's unknown error is taken for a lost connection."""
    if concerns_credentials(error) or isinstance(error, (FileNotFoundError, ValueError)):
        return False
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT_ERRNOS
    if isinstance(error, EOFError):
        return True
    return type(error).__module__ != "builtins" and "Validation" not in type(error).__name__


def retry_seconds() -> float:
    text = os.environ.get(RETRY_VARIABLE) or _DEFAULT_LIMIT
    try:
        limit = seconds(text, RETRY_VARIABLE)
    except ValueError as error:
        raise FolderRefused(str(error)) from None
    if limit > _MAX_SECONDS:
        raise FolderRefused(f"{RETRY_VARIABLE}={text!r} is too long: {_MAX_SECONDS // 60}m is the most")
    return limit


def retry(work: Callable[[], Result], location: str, limit: float) -> Result:
    """Repeat `work`, which must be safe to repeat, while the store at `location` is `StorageUnreachable`."""
    began = time.monotonic()
    try:
        return work()
    except StorageUnreachable as error:
        reason = str(error)
    failed_at, pause = time.monotonic(), _MIN_BACKOFF
    say_at = failed_at
    while (left := failed_at + limit - time.monotonic()) > 0:
        if time.monotonic() >= say_at:
            say(f"{location} does not answer ({reason}): trying again for up to {left:.0f} s")
            say_at = time.monotonic() + _SECONDS_BETWEEN_LINES
        with waiting_for_storage():
            time.sleep(min(left, pause * _JITTER.uniform(0.5, 1)))
            try:
                result = work()
            except StorageUnreachable as error:
                reason, pause = str(error), min(2 * pause, _MAX_BACKOFF)
                continue
        say(f"{location} answers again, after {time.monotonic() - began:.0f} s")
        return result
    raise CheckpointFailed(f"{location} has not answered for {time.monotonic() - began:.0f} s ({reason})")


class _TimedRequest(threading.Thread):
    """A request in a thread of its own. One that has timed out may yet take effect."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="torchrelay-request", daemon=True)
        self._work = work
        self.progressed_at = time.monotonic()
        self.is_abandoned = False
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error

    def ends_within(self, seconds: float) -> bool:
        while self.is_alive() and (left := self.progressed_at + seconds - time.monotonic()) > 0:
            self.join(left)
        return not self.is_alive()


def run_with_timeout(work: Callable[[], Result], location: str, *, transfer: bool) -> Result:
    """Run `work`, and raise StorageUnreachable if it stalls. A `transfer` may be slow, and gets longer."""
    request = _TimedRequest(work)
    request.start()
    try:
        limit = _SLOWEST_TRANSFER_SECONDS if transfer else QUIET_SECONDS
        if not request.ends_within(QUIET_SECONDS) and transfer:
            say(f"{location} is slow or does not answer: waiting up to {limit:g} s for each part of a file")
            with waiting_for_storage():
                request.ends_within(limit)
        if request.is_alive():
            raise StorageUnreachable(f"silent for {limit:g} s")
    finally:
        request.is_abandoned = True
    if request.error:
        raise request.error
    result: Result = request.result
    return result


def note_progress() -> None:
    """Restart the current request's timeout, or end the request if that has already passed."""
    request = threading.current_thread()
    if isinstance(request, _TimedRequest):
        if request.is_abandoned:
            raise StorageUnreachable("given up")
        request.progressed_at = time.monotonic()
