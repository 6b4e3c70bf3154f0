"""Events reach the server, once, whatever it first says."""

import asyncio
import json
from datetime import timedelta

import pytest
from msgspec.structs import replace

from tests.kube.servers import PATIENCE, Server, hang_up, refuse, reply
from tests.support.manifests import job, role
from torchrelay.dialects import registry
from torchrelay.kube import static_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.model.status import NORMAL, Event
from torchrelay.operator.events import EventRecorder


def test_an_event_outlasts_throttling_and_an_outage_under_one_name(monkeypatch):
    monkeypatch.setattr("torchrelay.kube.request.FIRST_DELAY_SECONDS", 0.001)
    manifest = job(master=role())
    manifest["metadata"]["namespace"] = "ns"
    subject = replace(registry.to_job(manifest), api_version="training.kubedl.io/v1alpha1")
    first, second = (Event(type=NORMAL, reason=reason, message="") for reason in ("First", "Second"))

    async def scenario(server):
        async with AsyncApi(static_config(server.url)) as api:
            recorder = EventRecorder(api)
            recorder.record(subject, [first, first, second])
            running = asyncio.create_task(recorder.run())
            while server.script:
                await asyncio.sleep(0.002)
            running.cancel()

    with Server() as server:
        throttled = refuse(429, headers={"Retry-After": "0"})
        server.will(*[throttled] * 7, refuse(429), hang_up, refuse(409), reply({}))
        asyncio.run(asyncio.wait_for(scenario(server), PATIENCE))
    sent = [json.loads(request.body) for request in server.requests]
    assert [each["reason"] for each in sent] == ["First"] * 10 + ["Second"]
    assert len({each["metadata"]["name"] for each in sent}) == 2
    assert sent[0]["involvedObject"]["apiVersion"] == subject.api_version


@pytest.mark.parametrize("is_overdue", [False, True], ids=["until the writes are done", "but not for ever"])
def test_an_event_waits_behind_a_backlog_of_writes(monkeypatch, is_overdue):
    monkeypatch.setattr("torchrelay.operator.events._LONGEST_DELAY", timedelta(hours=not is_overdue))
    manifest = job(master=role())
    manifest["metadata"]["namespace"] = "ns"
    sent_when_asked = []

    def is_busy():
        sent_when_asked.append(len(server.requests))
        return is_overdue or len(sent_when_asked) < 4

    async def scenario():
        async with AsyncApi(static_config(server.url)) as api:
            recorder = EventRecorder(api, is_busy)
            recorder.record(registry.to_job(manifest), [Event(type=NORMAL, reason="First", message="")])
            running = asyncio.create_task(recorder.run())
            while server.script:
                await asyncio.sleep(0.002)
            running.cancel()

    with Server() as server:
        server.will(reply({}))
        asyncio.run(asyncio.wait_for(scenario(), PATIENCE))
    assert sent_when_asked == [0] * (1 if is_overdue else 4)
