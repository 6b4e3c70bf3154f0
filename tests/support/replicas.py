"""Operators that elect a leader, as processes behind one real Service."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tests.lab import GATEWAY
from tests.support import until
from tests.support.backends import OperatorProcess, api_path
from torchrelay.local.host_resources import reserve_port

_TRACED = (sys.executable, "-m", "tests.support.traced_operator")


class Replica(OperatorProcess):
    """It has probes and metrics, and notes in its JSON log each write that leaves it."""

    def __init__(self, log, *arguments):
        self._ports = [reserve_port(GATEWAY) for _ in range(3)]
        self.port, self.probe_port, self.metrics_port = (each.getsockname()[1] for each in self._ports)
        super().__init__(
            log,
            f"--advertise={GATEWAY}:{self.port}",
            f"--coordinator-bind-address={GATEWAY}:{self.port}",
            f"--health-probe-bind-address={GATEWAY}:{self.probe_port}",
            f"--metrics-bind-address={GATEWAY}:{self.metrics_port}",
            "--log-format=json",
            *arguments,
            command=_TRACED,
        )

    def __exit__(self, *problem):
        for port in self._ports:
            port.close()
        super().__exit__(*problem)

    def probe(self, path):
        """The HTTP status, or None while nothing listens."""
        try:
            with self._open(self.probe_port, path) as answer:
                return answer.status
        except HTTPError as error:
            return error.code
        except OSError:
            assert self.process.poll() is None, self.log.read_text()
            return None

    def until_ready(self):
        until(lambda: self.probe("/readyz") == 200, "the operator to be ready")

    def metric(self, name, **labels):
        """The sum of its series that have these labels, or None if there are none."""
        with self._open(self.metrics_port, "/metrics") as answer:
            families = text_string_to_metric_families(answer.read().decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    @property
    def leads(self):
        return self.metric("torchrelay_leader") == 1

    def entries(self, message=None):
        *lines, _unfinished = self.log.read_text().split("\n")
        return [each for each in map(json.loads, lines) if message in (None, each["msg"])]

    def writes(self):
        """The paths written to, but for the Lease's."""
        return [each["path"] for each in self.entries("write") if "/leases" not in each["path"]]

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _open(self, port, path):
        return build_opener(ProxyHandler({})).open(f"http://{GATEWAY}:{port}{path}", timeout=60)


class Replicas(ExitStack):
    """Nothing takes a dead or frozen one out of the Service, which is the worst that a cluster could do."""

    def __init__(self, cluster, folder, *arguments):
        super().__init__()
        self._cluster, self._folder, self._count = cluster, folder, 0
        service = {"metadata": {"name": "operator"}, "spec": {"ports": [{"port": 23450}]}}
        address = cluster.lab.request("POST", api_path("services", cluster.namespace), service)["spec"][
            "clusterIP"
        ]
        self._arguments = ["--leader-elect", f"--advertise={address}:23450", "--key-secret=key", *arguments]

    def add(self):
        self._count += 1
        replica = self.enter_context(Replica(self._folder / f"operator{self._count}.log", *self._arguments))
        replica.until_ready()
        return replica

    def pair(self):
        """The leader and the standby. The Service sends every agent to the standby."""
        leader = self.add()
        until(lambda: leader.leads, "the first to lead")
        standby = self.add()
        self.route_to(standby)
        return leader, standby

    def route_to(self, *replicas):
        request = self._cluster.lab.request
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self._cluster.namespace}/endpointslices"
        older = request("GET", path)["items"]
        for replica in replicas:
            endpoints = {
                "metadata": {
                    "generateName": "operator-",
                    "labels": {"kubernetes.io/service-name": "operator"},
                },
                "addressType": "IPv4",
                "endpoints": [{"addresses": [GATEWAY]}],
                "ports": [{"name": "", "port": replica.port}],
            }
            request("POST", path, endpoints)
        for each in older:
            request("DELETE", f"{path}/{each['metadata']['name']}")
