"""A pod's way from the older operator's watch to ours, with the two watches' events in every order."""

import asyncio
import queue

import pytest

from tests.kube.servers import PATIENCE, Server, chunks, event, hang_up, page, pod, refuse
from torchrelay.dialects.kubeflow import API_VERSION
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.kube import static_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.resources import PODS
from torchrelay.model.pod import Pod
from torchrelay.operator.informers.children import ChildInformer
from torchrelay.operator.informers.jobs import JobKey
from torchrelay.operator.task_group import run_together

JOB = JobKey(API_VERSION, "ns", "train")


def owned(version, labels, name="pod", uid="u", **metadata):
    found = pod(name, version, uid)
    found["metadata"] |= {
        "labels": labels,
        "ownerReferences": [KUBEFLOW.owner_reference("train", "job")],
        **metadata,
    }
    return found


OLDER = owned(9, {"group-name": "kubeflow.org"})
EDITED = owned(10, {"group-name": "kubeflow.org", "edited": "yes"})
ADOPTED = owned(11, {"group-name": "kubeflow.org", **KUBEFLOW.job_labels("train")})
DOOMED = owned(12, ADOPTED["metadata"]["labels"], deletionTimestamp="2026-01-01T00:00:00Z")
LEAVES, ARRIVES = ("older", "DELETED", OLDER), ("ours", "ADDED", ADOPTED)


@pytest.fixture
def play():
    """Gives the pod's version after each change that its job is told of, and how often it was asked for."""
    events, asked = {"ours": queue.Queue(), "older": queue.Queue()}, []

    def route(handler, answer):
        watch = "older" if "group-name" in handler.path else "ours"
        if "watch=true" in handler.path:
            chunks(then=hang_up)(handler)
            while line := events[watch].get():
                handler.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        elif "labelSelector" in handler.path:
            page(9, *[OLDER] * (watch == "older"))(handler)
        else:
            # An older release's Role lets pods be listed, but not got.
            (answer if "fieldSelector=metadata.name%3Dpod" in handler.path else refuse(403))(handler)
            asked.append(handler.path)

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.002)

    async def scenario(server, steps, changes):
        versions = []

        def on_change(job, kind, old, new):
            if (new or old).name == "pod":
                shown = children.owned_by(job, "job").get("pod")
                versions.append(shown and int(shown.metadata.resource_version))

        async with AsyncApi(static_config(server.url)) as api:
            children = ChildInformer(api, PODS, "Pod", Pod, "ns", on_change)
            parts = (*(cache.run() for cache in children.informers), children.confirm_deletions())
            running = asyncio.create_task(run_together(*parts))
            await until(lambda: versions)
            for number, step in enumerate(steps):
                if step == "asked":
                    await until(lambda: asked)
                    continue
                watch, kind, changed = step
                marker = owned(100 + number, {}, name=f"marker{number}")
                events[watch].put(event(kind, changed) + event("ADDED", marker))
                await until(lambda number=number: f"marker{number}" in children.owned_by(JOB, "job"))
            await until(lambda: len(versions) >= changes)
            running.cancel()
        return versions

    def play(steps, answer, changes):
        with Server() as server:
            server.default = lambda handler: route(handler, answer)
            try:
                return asyncio.run(asyncio.wait_for(scenario(server, steps, changes), PATIENCE)), len(asked)
            finally:
                for each in events.values():
                    each.put(None)

    return play


@pytest.mark.parametrize(
    ("steps", "answer", "versions"),
    [
        pytest.param(
            [LEAVES, "asked", ARRIVES], page(11, ADOPTED), [9, 11], id="it leaves before it arrives"
        ),
        pytest.param([LEAVES, "asked", ARRIVES], refuse(500), [9, 11], id="and the server cannot say"),
        pytest.param(
            [ARRIVES, ("older", "MODIFIED", EDITED), LEAVES], None, [9, 11], id="the older watch lags"
        ),
        pytest.param([LEAVES], page(11), [9, None], id="it was deleted"),
        pytest.param([LEAVES], page(11, owned(11, {})), [9, None], id="it lost its labels"),
        pytest.param(
            [LEAVES],
            page(11, owned(11, KUBEFLOW.job_labels("train"), uid="v")),
            [9, None],
            id="a namesake has come",
        ),
    ],
)
def test_a_pod_looks_absent_only_if_it_is(play, steps, answer, versions):
    assert play(steps, answer, len(versions))[0] == versions


def test_an_ordinary_deletion_costs_no_request(play):
    steps = [ARRIVES, LEAVES, ("ours", "MODIFIED", DOOMED), ("ours", "DELETED", DOOMED)]
    assert play(steps, refuse(404), 4) == ([9, 11, 12, None], 0)
