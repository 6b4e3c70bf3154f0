"""Upstream's own manifests, and the API server's own schema."""

import json

import pytest

from tests.support import until, upstream_file
from tests.support.manifests import env_of, job, role
from torchrelay.model.errors import InvalidJob
from torchrelay.model.schema import kubernetes_types


def static_env(name, rank, world, nproc):
    return {
        "PYTHONUNBUFFERED": "1",
        "MASTER_PORT": "23456",
        "PET_MASTER_PORT": "23456",
        "MASTER_ADDR": f"{name}-master-0",
        "PET_MASTER_ADDR": f"{name}-master-0",
        "WORLD_SIZE": world,
        "RANK": rank,
        "PET_NODE_RANK": rank,
        "PET_NPROC_PER_NODE": nproc,
        "PET_NNODES": "2",
    }


def static_pods(name, world="2", nproc="auto"):
    return {"master-0": static_env(name, "0", world, nproc), "worker-0": static_env(name, "1", world, nproc)}


ELASTIC_ENV = {
    "LOGLEVEL": "DEBUG",
    "PYTHONUNBUFFERED": "1",
    "PET_NPROC_PER_NODE": "auto",
    "PET_RDZV_ENDPOINT": "elastic-example-imagenet-worker-0:23456",
    "PET_RDZV_BACKEND": "c10d",
    "PET_NNODES": "1:3",
    "PET_MAX_RESTARTS": "100",
}
UPSTREAM = {
    "cpu-demo": ("torchrun-cpu", static_pods("torchrun-cpu", "4", "2")),
    "mnist-gloo": ("pytorch-dist-mnist-gloo", static_pods("pytorch-dist-mnist-gloo")),
    "simple": ("pytorch-simple", static_pods("pytorch-simple")),
    "elastic-imagenet": ("elastic-example-imagenet", {"worker-0": ELASTIC_ENV, "worker-1": ELASTIC_ENV}),
}


# "simple" names a namespace of its own, which only an operator of all namespaces sees.
@pytest.mark.parametrize(
    "example",
    [pytest.param(name, marks=[pytest.mark.exclusive] if name == "simple" else []) for name in UPSTREAM],
)
def test_upstreams_examples_get_the_pods_that_upstream_gives(cluster, example):
    file, (name, expected) = upstream_file(f"manifests/kubeflow-{example}.yaml"), UPSTREAM[example]
    if example == "simple":
        cluster.namespace = cluster.create_namespace("kubeflow")
    cluster.kubectl("apply", "--dry-run=server", "-f", str(file))
    cluster.cli("apply", "-f", file)
    until(lambda: len(cluster.objects("pods")) == len(cluster.objects("services")) == 2)
    pods, services = cluster.objects("pods"), cluster.objects("services")

    for rank, (replica, env) in enumerate(expected.items()):
        pod, service = pods[f"{name}-{replica}"], services[f"{name}-{replica}"]
        kind, index = replica.split("-")
        values = {
            "operator-name": "pytorchjob-controller",
            "job-name": name,
            "replica-type": kind,
            "replica-index": index,
        }
        labels = {f"training.kubeflow.org/{key}": value for key, value in values.items()}
        assert pod["metadata"]["labels"].items() >= labels.items()
        assert pod["metadata"]["labels"].get("training.kubeflow.org/job-role") == (None if rank else "master")
        assert service["metadata"]["labels"] == service["spec"]["selector"] == labels
        assert service["spec"]["clusterIP"] == "None"
        assert [(each["name"], each["port"]) for each in service["spec"]["ports"]] == [
            ("pytorchjob-port", 23456)
        ]
        for child in (pod, service):
            [owner] = child["metadata"]["ownerReferences"]
            assert (owner["name"], owner["controller"], owner["blockOwnerDeletion"]) == (name, True, True)
        [container] = pod["spec"]["containers"]
        identity = {"TORCHRELAY_JOB": f"{cluster.namespace}/{name}", "TORCHRELAY_JOB_UID": owner["uid"]}
        if env is ELASTIC_ENV:
            identity["TORCHRELAY_ELASTIC"] = "1"
        assert list(env_of(container).items()) == list((env | identity).items())
        assert pod["spec"]["restartPolicy"] == "OnFailure"
        waits = [(each["name"], each["image"]) for each in pod["spec"].get("initContainers", ())]
        assert waits == ([("init-pytorch", "alpine:3.10")] if rank and "master-0" in expected else [])


def test_kubectls_output_of_a_finished_job_gives_the_same_job(cluster):
    cluster.kubectl(
        "apply", "-f", "-", input=json.dumps(job(master=role(), backoffLimit=2, nprocPerNode="1"))
    )
    cluster.cli("wait", "train")
    before = cluster.job()
    saved = cluster.kubectl("get", "pytorchjobs", "--output=yaml", "--show-managed-fields")
    cluster.cli("delete", "train")

    cluster.cli("apply", "-f", "-", input=saved)
    cluster.cli("wait", "train")
    after = cluster.job()
    assert after.uid != before.uid
    assert after.manifest["spec"] == before.manifest["spec"]
    [record] = after.manifest["metadata"]["annotations"].values()
    assert json.loads(record)["metadata"] == {"name": "train", "namespace": cluster.namespace}


def test_the_offline_schema_knows_every_field_that_the_server_does(lab):
    theirs = {}
    for api in ("api/v1", "apis/autoscaling/v2"):
        theirs |= json.loads(lab.kubectl("get", "--raw", f"/openapi/v3/{api}"))["components"]["schemas"]

    def compare(ours, server, path):
        reference = server.get("allOf", [server])[0].get("$ref", "").rpartition("/")[2]
        ours, server = kubernetes_types().get(ours.get("$ref"), ours), theirs.get(reference, server)
        assert (ours.get("format") == "quantity") == reference.endswith(".Quantity"), path
        assert ours.get("x-kubernetes-int-or-string", False) == reference.endswith(".IntOrString"), path
        assert ours.get("type") in (None, server.get("type")), path
        assert set(ours.get("required", ())) <= set(server.get("required", ())), path
        for key in ("items", "additionalProperties"):
            if key in server:
                compare(ours[key], server[key], f"{path}[]")
        for name, field in server.get("properties", {}).items():
            compare(ours["properties"][name], field, f"{path}.{name}")

    compare({"$ref": "PodTemplateSpec"}, theirs["io.k8s.api.core.v1.PodTemplateSpec"], "template")
    compare({"$ref": "MetricSpec"}, theirs["io.k8s.api.autoscaling.v2.MetricSpec"], "metric")


def test_a_field_that_only_the_cluster_knows_is_checked_and_accepted(idle_cluster, tmp_path, monkeypatch):
    """As 1.35's workloadRef is, which 1.36 replaced. Here the client forgets fields that this cluster has."""
    known = kubernetes_types()
    for type_name, field in (
        ("PodSpec", "hostAliases"),
        ("Container", "resources"),
        ("Container", "startupProbe"),
    ):
        monkeypatch.delitem(known[type_name]["properties"], field)
    file, client = tmp_path / "job.json", idle_cluster.client

    def apply(**pod):
        probe = {"tcpSocket": {"port": 80}}
        file.write_text(
            json.dumps(job(master=role(pod=pod, startupProbe=probe, resources={"limits": {"cpu": 1}})))
        )
        return client.apply(file)[0].manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]

    aliases = [{"ip": "127.0.0.1", "hostnames": ["store"]}]
    assert apply(hostAliases=aliases)["hostAliases"] == aliases
    with pytest.raises(InvalidJob, match=r"hostAliases\[0\].ip: must be text"):
        apply(hostAliases=[{"ip": 1}])
    with pytest.raises(InvalidJob, match="did you mean 'hostNetwork'"):
        apply(hostNetwrok=True)
