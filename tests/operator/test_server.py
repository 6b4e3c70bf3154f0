"""The operator's probes, metrics, flags, key and Lease, against the real API server."""

import asyncio
import json
import re
import socket
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from threading import Barrier
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.lab import GATEWAY
from tests.support import CHECKOUT, until
from tests.support.backends import OperatorProcess, api_path, refusal
from tests.support.manifests import job, role
from tests.support.replicas import Replica
from tests.support.supervised import supervised
from torchrelay.install.alerts import alert_groups
from torchrelay.kube import Api, find_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.local.host_resources import reserve_port
from torchrelay.operator.coordinator_endpoint import key_in_secret, new_key
from torchrelay.operator.election import LEASE_SECONDS, RENEW_DEADLINE_SECONDS, LeaderElector, LeaseName


def test_metrics_follow_the_jobs_and_feed_every_alert(idle_cluster, tmp_path):
    cluster = idle_cluster
    with Replica(tmp_path / "log", "--webhook-server-port=9443") as operator:
        operator.until_ready()
        assert (operator.probe("/healthz"), operator.probe("/metrics")) == (200, 404)
        with socket.create_connection((GATEWAY, operator.probe_port)) as not_http:
            not_http.sendall(b"\x16\x03\x01 hello\r\n\r\n")
            assert b" 400 " in not_http.recv(100)

        unplaced = role(pod={"schedulerName": "nobody"})
        once = cluster.role("test -e tried || { touch tried; exit 3; }; gate end")
        cluster.apply(job("late", master=unplaced, activeDeadlineSeconds=1, ttlSecondsAfterFinished=0))
        cluster.apply(job("waiting", master=unplaced, annotations=supervised()))
        cluster.apply(job(master=once, annotations=supervised()))
        until(lambda: operator.metric("torchrelay_job_attempt", job_name="train") == 2)
        until(lambda: operator.metric("torchrelay_job_idle_seconds", job_name="train"))
        until(lambda: operator.metric("training_operator_jobs_deleted_total"))
        assert operator.metric("torchrelay_job_failed", job_name="late") == 1
        assert operator.metric("torchrelay_job_waiting_seconds", job_name="waiting") > 0
        assert operator.metric("torchrelay_jobs", job_namespace=cluster.namespace, state="Running") == 1
        rules = [rule["expr"] for group in alert_groups() for rule in group["rules"]]
        for name in set(re.findall(r"torchrelay_\w+", " ".join(rules))):
            assert operator.metric(name) is not None, name

        cluster.open_gate("end")
        until(lambda: operator.metric("training_operator_jobs_successful_total"))
        assert operator.metric("torchrelay_job_attempt", job_name="train") is None
        for name, count in {"created": 3, "deleted": 1, "successful": 1, "failed": 1, "restarted": 1}.items():
            for prefix, labels in (("training", {"framework": "pytorch"}), ("pytorch", {})):
                metric = f"{prefix}_operator_jobs_{name}_total"
                assert operator.metric(metric, job_namespace=cluster.namespace, **labels) == count, metric
        assert operator.metric("pytorch_operator_is_leader") == 1

        warnings = [each["msg"] for each in operator.entries() if each["level"] != "info"]
        assert [each.partition(":")[0] for each in warnings] == ["--webhook-server-port has no effect"]
        assert f"{cluster.namespace}/train" in {each["job"] for each in operator.entries("event")}


def test_the_operator_started_by_hand(idle_cluster, blocks):
    cluster = idle_cluster

    def read(port, path):
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://{GATEWAY}:{port}{path}") as page:
            return page.read().decode() or "empty"

    def entries():
        *lines, _unfinished = operator.output.split("\n")
        return [json.loads(line) | {"time": None} for line in lines]

    with reserve_port(GATEWAY) as first, reserve_port(GATEWAY) as second, reserve_port(GATEWAY) as third:
        agents, metrics, probes = (each.getsockname()[1] for each in (first, second, third))
        addresses = {"8080": metrics, "8081": probes, "ADDRESS": f"{GATEWAY}:{agents}"}
        blocks.fill(addresses, research=cluster.namespace)
        operator = blocks.start("torchrelay operator")
        until(lambda: read(probes, "/readyz"), "the operator to be ready")
        cluster.apply(job(worker=role(pod={"schedulerName": "nobody"}), elasticPolicy={"maxReplicas": 1}))
        sample = json.loads(blocks.take()) | {"time": None}
        until(lambda: sample in entries(), "the manual's line in the log")
        assert "torchrelay_leader 1" in read(metrics, "/metrics")
        assert list(cluster.objects("secrets,leases")) == ["torchrelay-operator-key", "torchrelay"]


def test_the_rule_file_has_the_manuals_alerts(blocks):
    blocks.run()
    groups = yaml.safe_load(Path("torchrelay.rules.yml").read_text())["groups"]
    listed = re.findall(r"(?m)^\| `(Torchrelay\w+)`", (CHECKOUT / "docs/guides/monitoring.md").read_text())
    assert groups == alert_groups()
    assert [rule["alert"] for group in groups for rule in group["rules"]] == listed


def test_a_taken_port_stops_the_operator_only_if_it_was_asked_for(idle_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", GATEWAY)  # As in a pod, where the defaults apply.
    with socket.create_server((GATEWAY, 8080)), OperatorProcess(tmp_path / "log") as operator:
        until(lambda: "watching" in operator.log.read_text())
        assert "cannot listen on :8080" in operator.log.read_text()
        socket.create_connection((GATEWAY, 8081)).close()
        flags = [f"--coordinator-bind-address={GATEWAY}:8082", "--health-probe-bind-address=0"]
        assert "give --metrics-bind-address another" in refusal(
            "operator", *flags, "--metrics-bind-address=:8080"
        )


def test_the_lease_and_the_key_need_only_their_own_rights(idle_cluster, tmp_path):
    cluster = idle_cluster

    def grant(name, *rule):
        cluster.kubectl("create", "role", name, *rule)
        cluster.kubectl("create", "rolebinding", name, f"--role={name}", "--user=operator")

    grant("caches", "--verb=list,watch", "--resource=pytorchjobs.kubeflow.org,pods,services,deployments.apps")
    config = cluster.write_kubeconfig(tmp_path / "config", {"token": cluster.lab.token, "as": "operator"})
    flags = ["--config", config, "--leader-elect", "--leader-election-id=mine", "--key-secret=key"]
    flags += ["--key-file", tmp_path / "key.pem"]
    until(lambda: 'leases.coordination.k8s.io "mine" is forbidden' in refusal("operator", *flags))

    grant("key", "--verb=get", "--resource=secrets", "--resource-name=key")
    grant("lease", "--verb=get,update", "--resource=leases", "--resource-name=mine")
    grant("create", "--verb=create", "--resource=secrets,leases")
    until(
        lambda: cluster.kubectl("auth", "can-i", "create", "leases", "--as=operator", check=False) == "yes\n"
    )
    with Replica(tmp_path / "log", *flags) as operator:
        operator.until_ready()
        until(lambda: operator.leads)
        operator.process.terminate()
        assert operator.process.wait() == 0
    assert not cluster.objects("leases")["mine"]["spec"].get("holderIdentity")
    stored = cluster.objects("secrets")["key"]["data"]
    assert b64decode(stored["tls.key"]) + b64decode(stored["tls.crt"]) == (tmp_path / "key.pem").read_bytes()


def test_replicas_that_start_together_get_one_key(idle_cluster):
    all_found_none = Barrier(3)

    def make():
        all_found_none.wait(60)
        return new_key()

    def start(_):
        with closing(Api(find_config())) as api:
            return key_in_secret(api, idle_cluster.namespace, "key", make)

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(start, range(3)))) == 1


class Candidate(LeaderElector):
    """Its clock stands still until the test moves it, and agrees with no other."""

    def __init__(self, api, namespace, name, now):
        self.now = now
        super().__init__(api, LeaseName(namespace, "lease"), name, lambda: self.now)

    async def after(self, seconds):
        self.now += seconds
        await self.try_acquire_or_renew()
        return self.leads()


@pytest.fixture
def elect(idle_cluster):
    def elect(story):
        async def main():
            async with AsyncApi(find_config()) as api:
                await story(
                    *(Candidate(api, idle_cluster.namespace, *each) for each in (("a", 0), ("b", 10**9)))
                )

        asyncio.run(main())

    return elect


def test_a_lease_changes_hands_only_after_its_holders_term(elect, idle_cluster):
    path = f"{api_path('leases', idle_cluster.namespace)}/lease"

    async def story(a, b):
        assert await a.after(0)
        for _ in range(3):  # However fast the standby's clock runs, a renewal that it sees counts.
            assert not await b.after(1000)
            assert await a.after(RENEW_DEADLINE_SECONDS - 1)

        assert not await b.after(0)
        assert not await b.after(LEASE_SECONDS - 1)
        a.now += RENEW_DEADLINE_SECONDS
        assert not a.leads()
        assert await b.after(1)
        assert not await a.after(1000)

        idle_cluster.lab.request("DELETE", path)
        assert not await a.after(1000), "its holder knows nothing of the deletion yet"
        await b.after(1)
        assert await b.after(1)
        assert idle_cluster.lab.request("GET", path)["spec"]["holderIdentity"] == "b"

        await a.release()
        assert not await a.after(0), "only the holder can release it"
        await b.release()
        assert (await a.after(0), b.leads()) == (True, False)

    elect(story)


def test_of_two_that_reach_for_a_free_lease_one_gets_it(elect):
    async def story(*candidates):
        for _ in range(5):
            assert sorted(await asyncio.gather(*(each.after(0) for each in candidates))) == [False, True]
            for each in candidates:
                await each.release()

    elect(story)


def test_another_programs_lease_is_waited_for_as_long_as_it_says(elect, idle_cluster):
    spec = {"holderIdentity": "training-operator_1", "leaseDurationSeconds": 100}
    spec["renewTime"] = "2001-01-01T00:00:00.000000Z"
    lease = {"metadata": {"name": "lease"}, "spec": spec}
    idle_cluster.lab.request("POST", api_path("leases", idle_cluster.namespace), lease)

    async def story(a, _):
        assert [await a.after(seconds) for seconds in (0, 99, 1)] == [False, False, True]

    elect(story)
