"""Writes events in the background, each once, so that they never hold up a job."""

import asyncio
import hashlib
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone

from torchrelay.dialects import kubeflow
from torchrelay.kube import ApiError, KubeError
from torchrelay.kube.aio import AsyncApi
from torchrelay.kube.resources import EVENTS
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.status import Event

log = logging.getLogger(__name__)

_BACKLOG = 10_000
_REMEMBERED_PER_JOB = 50_000
_MAX_MESSAGE = 1024


class Recorder:
    def __init__(self, api: AsyncApi) -> None:
        self._api = api
        self._backlog: asyncio.Queue[Manifest] = asyncio.Queue(_BACKLOG)
        self._recorded: dict[str, set[str]] = {}

    def record(self, job: Meta, events: Iterable[Event]) -> None:
        for event in events:
            # The name comes from the content, so a restarted operator repeats nothing either.
            digest = hashlib.sha256(repr((job.uid, event)).encode()).hexdigest()[:16]
            recorded = self._recorded.setdefault(job.uid, set())
            if digest in recorded:
                continue
            if len(recorded) >= _REMEMBERED_PER_JOB:
                recorded.clear()
            with suppress(asyncio.QueueFull):
                self._backlog.put_nowait(_render(job, event, digest))
                recorded.add(digest)
                log.info(
                    "event: job=%s/%s reason=%s message=%r",
                    job.namespace,
                    job.name,
                    event.reason,
                    event.message,
                )

    def forget(self, job_uid: str) -> None:
        self._recorded.pop(job_uid, None)

    async def run(self) -> None:
        while True:
            event = await self._backlog.get()
            try:
                await self._api.request("POST", EVENTS.path(event["metadata"]["namespace"]), body=event)
            except KubeError as error:
                if not (isinstance(error, ApiError) and error.status == 409):
                    log.warning("event lost: name=%s error=%s", event["metadata"]["name"], error)


def _render(job: Meta, event: Event, digest: str) -> Manifest:
    now = datetime.now(timezone.utc).replace(microsecond=0)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{job.name[:200].rstrip('.-')}.{digest}", "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": kubeflow.API_VERSION,
            "kind": kubeflow.KIND,
            "name": job.name,
            "namespace": job.namespace,
            "uid": job.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message[:_MAX_MESSAGE],
        "source": {"component": "torchrelay"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
