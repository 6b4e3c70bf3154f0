"""The actions, and what the pages say when something is missing. In Chromium, by keyboard."""

import re
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.cli.history.browser import HOSTILE
from tests.support import manifests, until
from tests.support.supervised import python_role, supervised
from torchrelay.dialects.output import OUTPUT_VARIABLE


def start_counting(backend):
    script = shutil.copy(Path(__file__).with_name("counting.py"), backend.folder)
    output = [{"name": OUTPUT_VARIABLE, "value": str(backend.folder / "output")}]
    backend.apply(manifests.job(worker=python_role(backend, script, env=output), annotations=supervised()))


def confirm(tab, action):
    tab.press(action)
    tab.page.locator("dialog[open] button", has_text=action).press("Enter")


@pytest.mark.slow
def test_scale_suspend_resume_and_delete(backend, dashboard):
    start_counting(backend)
    tab, server = dashboard(backend)
    page, job = tab.page, f"jobs/{backend.namespace}/train"
    tab.open(job)
    tab.shows("h1 .state", "Running")
    tab.shows("#no-series", "No numbers have been logged")
    tab.check("no-data")
    tab.open(f"{job}/ranks")
    tab.shows("#no-ranks", "No rank has reported")
    tab.shows("#usage tbody", "train-worker-0")
    tab.check("no-ranks")

    tab.open(f"{job}/logs")
    expect(page.locator("#lines p")).to_have_count(200)
    page.locator("#lines").press("Home")
    expect(page.locator("[data-resume]")).to_be_visible()
    while_paused = page.inner_text("#lines")
    for _ in range(2):
        with page.expect_response("**/logs"):
            pass
    assert page.inner_text("#lines") == while_paused
    tab.press("Paused")
    expect(page.locator("#lines")).not_to_have_text(while_paused, use_inner_text=True)
    expect(page.locator("#lines p").last).to_be_in_viewport()

    tab.press("Delete")
    tab.check("asking")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(page.locator("dialog[open]")).to_have_count(0)

    tab.press("Scale")
    page.locator("[name=workers]").fill("999999")
    page.keyboard.press("Enter")
    tab.shows("dialog[open] [role=alert]", "outside job train's range")
    page.locator("[name=workers]").fill("2")
    page.keyboard.press("Enter")
    tab.shows("#toast", "Scaled train to 2 pods")
    for rank in (0, 1):
        tab.shows("#lines", re.compile(rf"rank {rank} of 2: line \d{{3}}"))
    tab.open(f"{job}/ranks?stacks=1")
    expect(page.locator(".stack h3")).to_have_text([re.compile("2 ranks: 0-1")])

    confirm(tab, "Suspend")
    tab.shows("h1 .state", "Suspended")
    tab.shows("#diagnosis h2", "Suspended")
    backend.until_pods({})
    confirm(tab, "Resume")
    tab.shows("h1 .state", "Running")
    assert backend.job().supervision.attempt.number == 3

    confirm(tab, "Delete")
    tab.shows("h1 .state", "Deleted")
    assert backend.client.list() == []
    tab.open("?state=Deleted")
    tab.shows("#jobs tbody tr", re.compile(r"train\s*failed\s*deleted"))
    tab.press("train")
    tab.shows("#diagnosis", "was deleted")
    until(lambda: tab.figures("#history").get("Attempts") == "3", "its last status")
    assert page.locator("#actions button").count() == 0
    assert '"name": "train"' in tab.run_command("#progress")
    tab.check("deleted")
    tab.open(f"{job}/logs?attempt=1")
    tab.shows("#lines", "rank 0 of 1")

    assert server.stop() == 130
    expect(page.locator("#offline")).to_be_visible()
    tab.shows("#lines", "rank 0 of 1")
    tab.check("offline")


def test_plain_jobs_gpus_and_hostile_urls(local, dashboard, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    local.apply(manifests.job(worker=local.role("echo 'KeyError: <b>label</b>'; exit 3", policy="Never")))
    local.until_state("Failed")
    tab, _ = dashboard(local)
    tab.shows("#jobs .verdict", "failed")
    tab.open("jobs/default/train/logs")
    tab.shows("#diagnosis", "KeyError: <b>label</b>")
    tab.open("jobs/default/train")
    tab.shows("#no-series", "Only a supervised job")
    tab.check("failed")

    tab.open("nodes")
    tab.shows("[data-label='Free GPUs']", "4 / 4")
    local.apply(
        manifests.job("holder", worker=local.role("gate never", resources={"limits": {"nvidia.com/gpu": 3}}))
    )
    tab.shows("[data-label='Free GPUs']", "1 / 4")
    tab.check("gpu-nodes")

    tab.open("jobs/default/%3Cimg src=x onerror=alert(1)%3E")
    tab.shows("#message", "job <img src=x onerror=alert(1)> not found")
    tab.check("not-found")
    tab.open("")
    tab.page.fill("[type=search]", HOSTILE)
    tab.shows("#no-jobs", "No job matches")
    tab.page.reload()
    assert tab.page.input_value("[type=search]") == HOSTILE
    tab.check("hostile-search")


@contextmanager
def relay(port, target):
    """Forward a loopback port to `target`, and cut all its connections at the end."""
    connections = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(target) as upstream:
                connections.append(self.request)
                threading.Thread(target=pump, args=(upstream, self.request), daemon=True).start()
                pump(self.request, upstream)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            for connection in connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def test_missing_permissions_and_a_lost_api_server(cluster, dashboard):
    start_counting(cluster)
    cluster.until_state("Running")
    stranger = cluster.user_with({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]})
    tab, _ = dashboard(cluster, "--config", stranger)
    tab.shows("#message", re.compile("cannot list resource.*pytorchjobs.*ask the cluster's administrator"))
    tab.check("no-permission")

    rule = {"apiGroups": ["kubeflow.org"], "resources": ["pytorchjobs"], "verbs": ["get", "list", "watch"]}
    dashboard(cluster, "--config", cluster.user_with(rule))
    job = f"jobs/{cluster.namespace}/train"
    tab.shows("#jobs .verdict", "healthy")
    for path, resource in {
        "?state=Deleted": "secrets",
        "nodes": "nodes",
        f"{job}/logs": "pods",
        job: "pods",
    }.items():
        tab.open(path)
        tab.shows("main .error:visible", f'cannot list resource "{resource}"')
    tab.shows("#timeline", "rank 0")
    tab.check("few-permissions")
    confirm(tab, "Suspend")
    tab.shows("dialog[open] [role=alert]", 'cannot patch resource "pytorchjobs"')
    assert cluster.job().state == "Running"

    api = urlsplit(cluster.lab.server)
    with relay(0, (api.hostname, api.port)) as port:
        through = {"server": f"https://127.0.0.1:{port}", "tls-server-name": api.hostname}
        dashboard(cluster, "--config", cluster.write_kubeconfig(cluster.folder / "relayed", **through))
        tab.shows("#jobs .verdict", "healthy")
    tab.shows("#stale", "The jobs may be out of date")
    tab.shows("#jobs", "train")
    tab.check("stale")
    cluster.cli("suspend", "train")
    with relay(port, (api.hostname, api.port)):
        tab.shows("#jobs .verdict", "waiting")
        expect(tab.page.locator("#stale")).to_have_count(0)
