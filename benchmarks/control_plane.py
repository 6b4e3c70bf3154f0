"""A control plane with no nodes, and the means to load and measure an operator on it.

With LAB_KEEP, that standing cluster is used instead, and whatever else runs on it is measured too.
"""

import asyncio
import json
import os
import re
import signal
import ssl
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import aiohttp

from tests.lab import Cluster
from tests.support import manifests, until
from tests.support.backends import ClusterFixture, OperatorProcess, api_path, run_cli
from torchrelay.kube import Api, find_config

CONCURRENCY = 32
_WRITES = re.compile(
    r'^apiserver_request_total{.*resource="(?:pods|services|secrets|events|pytorchjobs)"'
    r'.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*} (\S+)$',
    re.MULTILINE,
)
_REQUESTS = re.compile(r'^apiserver_request_total{.*verb="(?:POST|PUT|DELETE)".*} (\S+)$', re.MULTILINE)


def job(name, pods, **fields):
    """No scheduler takes its pods, so they stay as they were made."""
    unscheduled = {"schedulerName": "nobody"}
    master = manifests.role(["python", "train.py"], pod=unscheduled)
    worker = manifests.role(["python", "train.py"], pods - 1, pod=unscheduled)
    return manifests.job(name, master=master, worker=worker, **fields)


class ControlPlane:
    def __init__(self, lab, folder, *, is_shared):
        self.lab = lab
        self.is_shared = is_shared
        self.backend = ClusterFixture(lab, folder, exclusive=False)
        self.kubeconfig = self.backend.write_kubeconfig(folder / "kubeconfig")
        self.api = Api(find_config(str(self.kubeconfig)))
        """For looking on. It keeps its connection, as a handshake costs the server as much as a pod."""

    @contextmanager
    def namespace(self):
        name = self.backend.create_namespace()
        try:
            yield name
        finally:
            for kind in ("pytorchjobs", "pods", "services", "events"):
                until(lambda kind=kind: self._delete_some(kind, name), f"the {kind} to go", 1800)
            self.lab.request("DELETE", f"{api_path('namespaces')}/{name}")
            self.settle()

    def _delete_some(self, kind, namespace):
        self.lab.request("DELETE", api_path(kind, namespace), check=False, limit=500)
        return not self.count(kind, namespace)

    @contextmanager
    def operator(self, namespace):
        """One that has filled its caches. On a cluster of our own it sees all namespaces."""
        log = self.backend.folder / f"operator-{time.time_ns()}.log"
        scope = [f"--namespace={namespace}"] if self.is_shared else []
        operator = Operator(log, *scope)
        operator.start()
        try:
            until(lambda: "watching" in log.read_text(), "the operator to start", 300)
            yield operator
        finally:
            operator.kill()
        assert "Traceback" not in log.read_text(), log.read_text()

    def post_all(self, namespace, objects):
        """With none of the code under test. Gives the seconds that it took."""
        kinds = {"Pod": "pods", "Service": "services", "PyTorchJob": "pytorchjobs"}
        posts = iter([(api_path(kinds[each["kind"]], namespace), json.dumps(each)) for each in objects])
        headers = {"Authorization": f"Bearer {self.lab.token}", "Content-Type": "application/json"}
        tls = ssl.create_default_context(cafile=self.lab.ca_file)

        async def post(session):
            for path, body in posts:
                async with session.post(path, data=body, ssl=tls) as answer:
                    text = await answer.read()
                    assert answer.status == 201, text

        async def post_concurrently():
            async with aiohttp.ClientSession(self.lab.server, headers=headers) as session:
                began = time.monotonic()
                await asyncio.gather(*(post(session) for _ in range(CONCURRENCY)))
                return time.monotonic() - began

        return asyncio.run(post_concurrently())

    def count(self, kind, namespace):
        page = self.api.request("GET", api_path(kind, namespace), params={"limit": "1"})
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    def wait_for(self, namespace, **counts):
        """It looks seldom while much is missing, so as to take little from what it measures."""
        deadline = time.monotonic() + 1800
        for kind, wanted in counts.items():
            while (missing := wanted - self.count(kind, namespace)) > 0:
                assert time.monotonic() < deadline, f"{missing} {kind} never came"
                time.sleep(min(max(missing / 1500, 0.01), 2))

    def writes(self):
        """How many the API server has had, from anyone, to the kinds that the operator writes."""
        return self._total(_WRITES)

    def settle(self):
        """Wait for Kubernetes' own controllers to catch up. On a shared cluster they may never."""
        deadline, before = time.monotonic() + (5 if self.is_shared else 600), -100
        while (now := self._total(_REQUESTS)) - before > 5 and time.monotonic() < deadline:
            before = now
            time.sleep(1)

    def _total(self, pattern):
        return round(sum(map(float, pattern.findall(self.lab.request("GET", "/metrics")))))


class Operator(OperatorProcess):
    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def peak_mebibytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


@contextmanager
def control_plane():
    kept = os.environ.get("LAB_KEEP")
    with (
        nullcontext(Cluster(Path(kept, "lab"))) if kept else Cluster.start(nodes=0) as lab,
        lab.network(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHRELAY_HOME=folder, NO_PROXY="*"),
    ):
        if not kept:
            run_cli("install", "--crds-only", "--config", lab.kubeconfig)
        plane = ControlPlane(lab, Path(folder), is_shared=bool(kept))
        os.environ["KUBECONFIG"] = str(plane.kubeconfig)
        try:
            yield plane
        finally:
            lab.request("DELETE", f"{api_path('namespaces')}/{plane.backend.namespace}")
