"""Record Kubernetes events in the background, each once, so that they never delay a job."""

import asyncio
import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import NamedTuple

from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import ApiError, KubeError, Unreachable
from torchrelay.kube.async_client import AsyncApi, wait_until
from torchrelay.kube.request import Backoff
from torchrelay.kube.resources import EVENTS
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.status import Event
from torchrelay.operator.informers.jobs import JobKey, key_of

log = logging.getLogger("torchrelay.operator.recorder")  # Users filter on this documented name.

_BACKLOG_PER_JOB = 2000
_REMEMBERED_PER_JOB = 50_000
_MAX_MESSAGE = 1024
_SENDERS = 2
_LONGEST_DELAY = timedelta(seconds=10)
"""How long an event may be held back, so that pod writes get ahead of the events about them."""
_ATTEMPTS = 12


class _PendingEvent(NamedTuple):
    job: JobKey
    uid: str
    event: Event
    moment: datetime


class EventRecorder:
    """Deduplicates, logs and sends events.

    Jobs are served round-robin, and each one's events stay in order. They wait while `is_busy()`.
    """

    def __init__(self, api: AsyncApi, is_busy: Callable[[], bool] = lambda: False) -> None:
        self._api = api
        self._is_busy = is_busy
        self._ready_jobs: asyncio.Queue[str] = asyncio.Queue()
        self._backlogs: dict[str, deque[_PendingEvent]] = {}
        self._recorded: dict[str, set[int]] = {}

    def record(self, job: Job, events: Iterable[Event]) -> None:
        uid = job.metadata.uid
        for event in events:
            recorded = self._recorded.setdefault(uid, set())
            if hash(event) in recorded or len(self._backlogs.get(uid, ())) >= _BACKLOG_PER_JOB:
                continue
            if len(recorded) >= _REMEMBERED_PER_JOB:
                recorded.clear()
            recorded.add(hash(event))
            if uid not in self._backlogs:
                self._backlogs[uid] = deque()
                self._ready_jobs.put_nowait(uid)
            key = key_of(job)
            self._backlogs[uid].append(_PendingEvent(key, uid, event, datetime.now(timezone.utc)))
            log.info("event", extra={"job": key, "reason": event.reason, "message_": event.message})

    def forget(self, job_uid: str) -> None:
        self._recorded.pop(job_uid, None)

    async def run(self) -> None:
        await asyncio.gather(*(self._send_backlogs() for _ in range(_SENDERS)))

    async def _send_backlogs(self) -> None:
        while True:
            uid = await self._ready_jobs.get()
            pending = self._backlogs[uid].popleft()
            await wait_until(partial(self._is_due, pending))
            await self._send(_render(pending))
            if self._backlogs[uid]:
                self._ready_jobs.put_nowait(uid)
            else:
                del self._backlogs[uid]

    def _is_due(self, pending: _PendingEvent) -> bool:
        return not self._is_busy() or datetime.now(timezone.utc) >= pending.moment + _LONGEST_DELAY

    async def _send(self, event: Manifest) -> None:
        path, backoff = EVENTS.path(event["metadata"]["namespace"]), Backoff()
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                await self._api.request("POST", path, body=event)
                return
            except KubeError as error:
                status = error.status if isinstance(error, ApiError) else None
                if not (attempts_left and (isinstance(error, Unreachable) or status in (429, 503))):
                    if status != 409:
                        log.warning("event lost", extra={"name_": event["metadata"]["name"], "error": error})
                    return
                await asyncio.sleep(backoff.next_delay(error))


def _render(pending: _PendingEvent) -> Manifest:
    job, event, moment = pending.job, pending.event, pending.moment.replace(microsecond=0)
    # The name comes from the content, so neither a retry nor a restarted operator repeats anything.
    digest = hashlib.sha256(repr((pending.uid, event)).encode()).hexdigest()[:16]
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{job.name[:200].rstrip('.-')}.{digest}", "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": job.api_version,
            "kind": DIALECTS[job.api_version].KIND,
            "name": job.name,
            "namespace": job.namespace,
            "uid": pending.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_MAX_MESSAGE],
        "source": {"component": "torchrelay"},
        "firstTimestamp": moment,
        "lastTimestamp": moment,
        "count": 1,
    }
