"""`apply` of a file that holds other objects beside its job."""

import pytest
import yaml

from tests.support.backends import refusal
from tests.support.manifests import job, role


def other(kind, name, api_version="v1", **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


SETTINGS = other(
    "ConfigMap", "settings", data={"a.json": "{}\n", "RATE": "0.1"}, binaryData={"b": "Ynl0ZXMK"}
)
ROLE = other("Role", "reader", "rbac.authorization.k8s.io/v1", rules=[])


def reader():
    items = [{"key": "a.json", "path": "deep/first.json"}, {"key": "b", "path": "b"}]
    script = 'cat /etc/settings/deep/first.json /etc/one.bin; echo "$LR $MY_RATE"'
    trainer = role(
        ["sh", "-c", script],
        policy="Never",
        pod={"volumes": [{"name": "settings", "configMap": {"name": "settings", "items": items}}]},
        volumeMounts=[
            {"name": "settings", "mountPath": "/etc/settings"},
            {"name": "settings", "mountPath": "/etc/one.bin", "subPath": "b"},
        ],
        env=[{"name": "LR", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "RATE"}}}],
        envFrom=[{"prefix": "MY_", "configMapRef": {"name": "settings"}}],
    )
    return job(master=trainer, cleanPodPolicy="None")


def apply(backend, *documents, **options):
    return backend.cli("apply", "-f", "-", input=yaml.safe_dump_all(documents), **options)


def output_of(backend):
    backend.cli("wait", "train")
    return backend.cli("logs", "train").stdout


def test_a_local_job_uses_its_config_map_and_the_rest_is_named(local):
    done = apply(local, SETTINGS, ROLE, other("ConfigMap", "spare"), reader())
    assert done.stdout == "pytorchjob.kubeflow.org/train created\n"
    assert "unused on this machine: image\n" in done.stderr
    assert "skipped on this machine: Role reader, ConfigMap spare\n" in done.stderr
    assert output_of(local) == "{}\nbytes\n0.1 0.1\n"


@pytest.mark.parametrize(
    ("document", "problem"),
    [
        (SETTINGS | {"data": {"RATE": 0.1}}, "data.RATE: must be text"),
        (SETTINGS | {"data": {"a/b": ""}}, "data.a/b: is not a key"),
        (SETTINGS | {"binaryData": {"b": "?"}}, "binaryData.b: is not base64"),
        (SETTINGS | {"metadata": {}}, "metadata.name: is missing"),
        (reader() | {"kind": "PytorchJob"}, "kind: is 'PytorchJob', not 'PyTorchJob'"),
    ],
)
def test_a_bad_document_refuses_the_file(local, document, problem):
    assert f"document 1: {problem}" in refusal(
        "apply", "-f", "-", input=yaml.safe_dump_all([document, reader()])
    )
    assert local.client.list() == []


def test_a_cluster_gets_all_of_them_or_none(cluster):
    unknown = other("Widget", "w", "example.com/v1")
    assert "has no Widget in example.com/v1" in apply(cluster, SETTINGS, unknown, reader(), code=1).stderr
    assert "document 2: " in apply(cluster, SETTINGS, ROLE | {"rule": []}, reader(), code=1).stderr
    space = f"{cluster.namespace}-new"
    inside = SETTINGS | {"metadata": {"name": "settings", "namespace": space}, "data": {"a/b": ""}}
    refused = apply(cluster, SETTINGS, inside, other("Namespace", space), reader(), code=1)
    assert "document 2: " in refused.stderr
    made = cluster.lab.request("GET", f"/api/v1/namespaces/{space}", check=False)
    assert not made or made["status"]["phase"] == "Terminating"
    assert "settings" not in cluster.objects("configmaps")
    assert cluster.client.list() == []

    assert apply(cluster, reader(), SETTINGS, ROLE).stdout.splitlines() == [
        "configmap/settings created",
        "role.rbac.authorization.k8s.io/reader created",
        "pytorchjob.kubeflow.org/train created",
    ]
    assert output_of(cluster) == "{}\nbytes\n0.1 0.1\n"
    again = apply(cluster, SETTINGS | {"data": {"RATE": "0.2"}}, ROLE, reader()).stdout
    assert [line.split()[1] for line in again.splitlines()] == ["configured", "unchanged", "unchanged"]
    assert cluster.objects("configmaps")["settings"]["data"] == {"RATE": "0.2"}
