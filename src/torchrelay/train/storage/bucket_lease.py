"""An exclusive lease on a store with no rename and no conditional write, held by rank 0.

It needs listings that show every finished write. Each candidate writes its record before it looks for
others, so of two at least one sees the other and withdraws. Only a heartbeat tells whether a holder lives.
"""

from __future__ import annotations

import itertools
import random
import secrets
import threading
import time
from contextlib import suppress

from torchrelay.protocol.checkpoints import DISCARDED, checkpoints_in
from torchrelay.train.runtime.environment import AttemptInfo
from torchrelay.train.runtime.reporting import say
from torchrelay.train.storage.lease import (
    DEAD_AFTER_SECONDS,
    LeaseRecord,
    lease_path,
    leases_in,
    require_vacant,
    superseded,
)
from torchrelay.train.storage.remote import RemotePath

HEARTBEAT_SECONDS = 3.0  # Every write costs money, and some stores allow an object only one a second.
_POLL_SECONDS = 0.5
_LONGEST_BACKOFF = 0.5
_SECONDS_TO_RELEASE = 5.0
_RECORD, _HEARTBEAT = "holder-", "pulse-"


class BucketLease:
    generation: int
    run: str

    def __init__(self, root: RemotePath, attempt: AttemptInfo) -> None:
        self._root = root
        while not self._try_to_acquire(attempt):
            time.sleep(random.SystemRandom().uniform(0, _LONGEST_BACKOFF))
        self._candidate.hold()

    def require_newest(self, root: RemotePath | None = None) -> None:
        """Raise Superseded after a takeover. `root` is for a caller that wants no retries."""
        root = root or self._root
        record = lease_path(root, self.generation) / self._candidate.record.name
        if leases_in(root)[:1] != [self.generation] or not record.exists():
            raise superseded(root)

    def release(self) -> None:
        """Stop the heartbeat. The record stays, to tell who came last."""
        self._candidate.release()

    def _try_to_acquire(self, attempt: AttemptInfo) -> bool:
        """Return False if someone else tried meanwhile."""
        root, holder = self._root, None
        used = [name.generation for each in (root, root / DISCARDED) for name in checkpoints_in(each)]
        leases = leases_in(root)
        for other in LeaseCandidate.all_for(lease_path(root, leases[0])) if leases else []:
            if holder := LeaseRecord.read(other.record):
                require_vacant(attempt, holder, root, other.is_alive)
            if not other.record.exists():  # Withdrawn, so it is about to try again.
                return False
        self.generation = 1 + max([0, *leases, *used])
        lease, record = lease_path(root, self.generation), LeaseRecord.following(holder, attempt)
        self._candidate, self.run = LeaseCandidate.make(lease, record), record.run
        records = [each.record for each in LeaseCandidate.all_for(lease)]
        if records == [self._candidate.record] and leases_in(root)[:1] == [self.generation]:
            return True
        self._candidate.withdraw()
        if not records and not leases_in(root):
            raise OSError("the store's listings do not show what has been written")
        return False


class LeaseCandidate:
    """One attempt's two objects in a lease: its record, and a heartbeat for as long as it holds that."""

    def __init__(self, record: RemotePath) -> None:
        self.record = record
        self._heartbeat = record.with_name(record.name.replace(_RECORD, _HEARTBEAT))
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="torchrelay-heartbeat", daemon=True)

    @classmethod
    def all_for(cls, lease: RemotePath) -> list[LeaseCandidate]:
        return [cls(each) for each in lease.iterdir() if each.name.startswith(_RECORD)]

    @classmethod
    def make(cls, lease: RemotePath, record: LeaseRecord) -> LeaseCandidate:
        candidate = cls(lease / f"{_RECORD}{secrets.token_hex(8)}")
        candidate._heartbeat.touch()  # First, or a competitor would take it for a released one.
        candidate.record.write_bytes(record.encode())
        return candidate

    def hold(self) -> None:
        self._thread.start()

    def release(self) -> None:
        """Stop the heartbeat. An outage does not hold up the exit."""
        self._released.set()
        self._thread.join(_SECONDS_TO_RELEASE)

    def withdraw(self) -> None:
        self.record.unlink()
        self._heartbeat.unlink()

    def is_alive(self) -> bool:
        """Watch the heartbeat. It counts looks and not time, so that an outage is not taken for death."""
        try:
            last = self._heartbeat.read_bytes()
            say(f"waiting up to {DEAD_AFTER_SECONDS:g} s to see if {self.record.parent.parent} is in use")
            for _ in range(round(DEAD_AFTER_SECONDS / _POLL_SECONDS)):
                time.sleep(_POLL_SECONDS)
                if self._heartbeat.read_bytes() != last:
                    return True
        except FileNotFoundError:
            pass
        return False

    def _beat(self) -> None:
        for count in itertools.count():
            if self._released.wait(HEARTBEAT_SECONDS):
                break
            with suppress(OSError):
                if not self.record.without_retries.exists():  # A beat would bring the removed lease back.
                    break
                self._heartbeat.without_retries.write_bytes(b"%d" % count)
        with suppress(OSError):
            self._heartbeat.without_retries.unlink()
