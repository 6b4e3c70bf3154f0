"""The events of a job and its pods."""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from torchrelay.client.backend import SeenEvent
from torchrelay.kube import Api
from torchrelay.kube.resources import EVENTS
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.pod import Pod


def read_events(api: Api, job: Meta, pods: Sequence[Pod]) -> list[SeenEvent]:
    """Two requests, however many pods there are."""
    ours = {job.uid, *(pod.metadata.uid for pod in pods)}
    return [
        as_seen(event)
        for selector in (f"involvedObject.uid={job.uid}", "involvedObject.kind=Pod")
        for event in api.items(EVENTS.path(job.namespace), params={"fieldSelector": selector})
        if event["involvedObject"].get("uid") in ours
    ]


def as_seen(event: Manifest) -> SeenEvent:
    subject = event["involvedObject"]
    time = event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"]
    return SeenEvent(
        source=f"{subject['kind'].lower()}/{subject['name']}",
        type=event.get("type", ""),
        reason=event.get("reason", ""),
        message=event.get("message", ""),
        time=msgspec.convert(time, datetime),
    )
