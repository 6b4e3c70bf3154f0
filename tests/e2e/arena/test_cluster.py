"""What only a cluster has: all-or-nothing, volumes, Arena's own jobs, and users."""

import json
import re
from contextlib import closing
from itertools import takewhile

import pytest

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.manifests import job, role
from torchrelay import Client, PyTorchJobBuilder, TorchrelayError
from torchrelay.jobspec.arena import digest
from torchrelay.kube import Api, Unreachable
from torchrelay.kube.resources import JOBS
from torchrelay.kube.transport import Transport

EVERYTHING = "pytorchjobs,pods,services,deployments,replicasets,configmaps"


def leftovers(cluster):
    return set(cluster.objects(EVERYTHING)) - {"kube-root-ca.crt"}


def create(cluster, *objects):
    cluster.kubectl(
        "create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    )


def everything(cluster):
    (cluster.folder / "c").write_text("x")
    files = {f"{cluster.folder}/c": "/etc/a/c", __file__: "/etc/b/c"}
    builder = PyTorchJobBuilder().name("train").image(BASE_IMAGE).command("exec sleep 600").worker_count(2)
    return (
        builder.config_files(files)
        .enable_tensorboard()
        .data_dirs({str(cluster.folder): "/logs"})
        .log_dir("/logs")
    )


def test_deleting_the_job_removes_all_that_was_made_for_it(cluster):
    cluster.client.submit(everything(cluster).build())
    until(lambda: len(cluster.objects("pods")) == 3)
    assert [
        each.get("immutable") for each in cluster.objects("configmaps", "--selector=release").values()
    ] == [True] * 2
    cluster.arena("delete", "train")
    cluster.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
    until(lambda: not leftovers(cluster))


def test_a_refused_file_makes_nothing(cluster):
    cluster.kubectl("create", "quota", "none", "--hard=configmaps=1")
    until(
        lambda: cluster.objects("resourcequotas")["none"].get("status", {}).get("used") == {"configmaps": "1"}
    )
    with pytest.raises(TorchrelayError, match="exceeded quota"):
        cluster.client.submit(everything(cluster).build())
    assert not leftovers(cluster)


@pytest.mark.parametrize(("writes", "failure"), [(1, Unreachable("no answer")), (3, KeyboardInterrupt())])
def test_a_failure_half_way_leaves_nothing(cluster, monkeypatch, writes, failure):
    real_request, made = Api.request, []

    def fail_before_the_answer_arrives(self, method, path, **options):
        answer = real_request(self, method, path, **options)
        if method == "POST" and "/namespaces/" in path and "dryRun" not in options.get("params", {}):
            made.append(answer)
            if len(made) == writes:
                raise failure
        return answer

    monkeypatch.setattr(Api, "request", fail_before_the_answer_arrives)
    with pytest.raises((TorchrelayError, KeyboardInterrupt)):
        cluster.client.submit(everything(cluster).build())
    assert cluster.objects("pytorchjobs") == {}
    cluster.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
    until(lambda: not leftovers(cluster))


def test_a_missing_priority_class_is_refused(idle_cluster):
    assert "no priority class 'urgent'" in idle_cluster.submit("--priority=urgent", "true", code=1).stderr
    assert not leftovers(idle_cluster)


@pytest.mark.exclusive  # Taints every node.
def test_a_claim_and_a_toleration(cluster):
    (cluster.folder / "data").write_text("from the claim")
    storage = {"accessModes": ["ReadWriteMany"], "storageClassName": cluster.namespace}
    volume = storage | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(cluster.folder)}}
    claim = storage | {"resources": {"requests": {"storage": "1Gi"}}}
    create(
        cluster,
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": cluster.namespace},
            "spec": volume,
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "corpus.v2"},
            "spec": claim,
        },
    )
    cluster.lab.kubectl("taint", "nodes", "--all", "gpu=yes:NoSchedule")
    try:
        cluster.submit("--data=corpus.v2:/data", "--toleration=gpu=yes:NoSchedule,Equal", "cat /data/data")
        assert cluster.arena("logs", "train", "-f").stdout.strip() == "from the claim"
    finally:
        cluster.lab.kubectl("taint", "nodes", "--all", "gpu-")


def test_a_job_that_arena_and_the_older_operator_made_is_seen_and_deleted(idle_cluster):
    cluster, labels = idle_cluster, {"app": "pytorchjob", "release": "old"}
    manifest = job("old", master=role(["sleep", "600"]))
    manifest["metadata"]["labels"] = labels | {"modelName": "m"}
    create(cluster, manifest)
    owner = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "name": "old",
        "uid": cluster.job("old").uid,
        "controller": True,
    }
    older = labels | {"group-name": "kubeflow.org", "job-name": "old", "pytorch-replica-type": "master"}
    made = "pytorchjob.kubeflow.org/old\nservice/old-tensorboard\nconfigmap/old-abc\nconfigmap/unrelated\n"

    def core(kind, name, labels=None, owners=(), **fields):
        return {
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"name": name, "labels": labels, "ownerReferences": owners},
            **fields,
        }

    create(
        cluster,
        core(
            "Pod",
            "old-master-0",
            older,
            [owner],
            spec={"terminationGracePeriodSeconds": 0, **role(["sleep", "600"])["template"]["spec"]},
        ),
        core(
            "Service",
            "old-tensorboard",
            labels | {"role": "tensorboard"},
            spec={"type": "NodePort", "ports": [{"port": 6006}]},
        ),
        core("ConfigMap", "old-pytorchjob", {"createdBy": "arena"}, data={"app": made}),
        core("ConfigMap", "old-abc"),
        core("ConfigMap", "unrelated"),
    )
    cluster.until_pods({"master-0": "Running"}, "old")
    shown = cluster.arena("get", "old", "--type=PyTorch").stdout
    assert "ModelName:   m\n" in shown
    assert re.search(r"  http://10\.88\.1\.1:3\d{4}\n", shown)
    assert "modelname: m\n" in cluster.arena("list", "-o", "yaml").stdout

    cluster.arena("del", "old")
    until(lambda: leftovers(cluster) == {"unrelated"})


def test_arenas_own_delete_finds_the_job_in_its_record(idle_cluster):
    """By the steps of Arena v0.15.2's workflow.DeleteJob, and after a namesake has left its record behind."""
    cluster = idle_cluster
    cluster.kubectl("create", "configmap", "train-pytorchjob")
    cluster.kubectl("label", "configmap", "train-pytorchjob", "createdBy=arena")
    cluster.submit("true")
    labels = cluster.objects("configmaps")["train-pytorchjob"]["metadata"]["labels"]
    assert labels == {"createdBy": "arena", "arena.kubeflow.org/uid": digest("admin")}
    listed = cluster.kubectl("get", "configmap", "train-pytorchjob", "-o=jsonpath={.data.app}")
    for line in listed.split("\n"):
        cluster.kubectl("delete", line)
    until(lambda: not leftovers(cluster))


def test_an_isolating_namespace_hides_other_users_jobs(idle_cluster):
    cluster = idle_cluster
    certificate, key = cluster.lab.client_certificate("ada", ["system:masters"])
    ada = [
        "--config",
        cluster.write_kubeconfig(
            cluster.folder / "ada", {"client-certificate": str(certificate), "client-key": str(key)}
        ),
    ]
    cluster.submit(*ada, "true", name="hers")
    cluster.submit("true", name="mine")
    cluster.apply(job("unmarked", master=role()))
    assert cluster.job("hers").manifest["metadata"]["labels"]["arena.kubeflow.org/uid"] == digest("ada")

    def seen(*flags):
        return {each["name"] for each in json.loads(cluster.arena("list", "-o", "json", *flags).stdout)}

    assert seen() == {"hers", "mine", "unmarked"}
    cluster.lab.kubectl("label", "namespace", cluster.namespace, "arena.kubeflow.org/isolate-user=true")
    assert (seen(), seen(*ada)) == ({"mine", "unmarked"}, {"hers", "unmarked"})
    assert "Not found" in cluster.arena("delete", "hers", code=1).stderr
    assert "not found" in cluster.cli("wait", "hers", code=None).stderr.lower()
    with closing(cluster.client.watch()) as versions:
        watched = [next(versions)]
        cluster.submit(*ada, "true", name="later")
        cluster.arena("delete", "later", *ada)
        cluster.submit("true", name="last")
        watched += takewhile(lambda each: each["metadata"]["name"] != "last", versions)
    assert {each["metadata"]["name"] for each in watched} == {"mine", "unmarked"}
    cluster.arena("delete", "last")
    cluster.kubectl("create", "configmap", "arena-config", "--from-literal=adminUsers=bob, admin")
    assert seen("--arena-namespace", cluster.namespace) == {"hers", "mine", "unmarked"}


def test_a_user_with_rights_to_jobs_and_pods_alone_can_work(cluster):
    cluster.kubectl("create", "role", "trainer", "--verb=*", "--resource=pytorchjobs,pods,pods/log")
    cluster.kubectl("create", "rolebinding", "trainer", "--role=trainer", "--user=bob")
    bob = [
        "--config",
        cluster.write_kubeconfig(cluster.folder / "bob", {"token": cluster.lab.token, "as": "bob"}),
    ]
    until(lambda: cluster.arena(*bob, "list", code=None).returncode == 0)
    cluster.submit(*bob, "echo done")
    assert cluster.arena(*bob, "logs", "train", "-f").stdout == "done\n"
    for command in (["get", "train"], ["list", "-o", "json"], ["delete", "train"]):
        assert "train" in cluster.arena(*bob, *command).stdout


def test_arenas_settings_file_gives_the_namespace_and_pull_secrets(idle_cluster, monkeypatch):
    other = idle_cluster.create_namespace()
    (idle_cluster.folder / "config").write_text(f"# mine\r\nnamespace = {other}\r\nimagePullSecrets=a, b\r\n")
    monkeypatch.setenv("ARENA_CONFIG", str(idle_cluster.folder / "config"))
    idle_cluster.submit("true")
    spec = idle_cluster.client.manifest("train", namespace=other)["spec"]
    assert spec["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["imagePullSecrets"] == [
        {"name": "a"},
        {"name": "b"},
    ]


def test_logviewer_needs_the_dashboard(cluster):
    cluster.submit("true")
    cluster.arena("wait", "train")
    assert "install the dashboard" in cluster.arena("logviewer", "train", code=1).stderr
    cluster.kubectl("create", "service", "nodeport", "kubernetes-dashboard", "--tcp=443")
    port, space = (
        cluster.objects("services")["kubernetes-dashboard"]["spec"]["ports"][0]["nodePort"],
        cluster.namespace,
    )
    assert (
        f"\n10.88.1.1:{port}/#!/log/{space}/train-master-0/pytorch?namespace={space}\n"
        in cluster.arena("logviewer", "train").stdout
    )


@pytest.mark.parametrize("jobs", [20, pytest.param(1000, marks=[pytest.mark.soak, pytest.mark.timeout(900)])])
def test_listing_many_jobs_takes_no_more_requests_than_one(idle_cluster, monkeypatch, jobs):
    client = Client()
    requests, real_fetch = [], Transport.fetch
    monkeypatch.setattr(
        Transport, "fetch", lambda self, request: requests.append(request.target) or real_fetch(self, request)
    )

    def first_pages(count):
        requests.clear()
        assert len(client.list()) == count
        return [target for target in requests if "continue=" not in target]

    manifest = client.submit(PyTorchJobBuilder().name("job").image("i").command("true").build(), dry_run=True)
    client.backend.create(manifest)
    for_one = first_pages(1)
    names = [f"job{number}" for number in range(1, jobs)]
    for name in names:
        client.backend.create(manifest | {"metadata": manifest["metadata"] | {"name": name}})
    try:
        assert first_pages(jobs) == for_one
    finally:
        for name in names:  # To delete them all in one request can outlast the API server's 60 s.
            client.backend.api.request("DELETE", JOBS.path(idle_cluster.namespace, name))
