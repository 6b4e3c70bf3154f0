"""The commands on KubeDL's jobs, beside Kubeflow's."""

import json

import pytest

from kubeflow.pytorchjob import PyTorchJobClient
from tests.support import until
from tests.support.backends import refusal
from tests.support.manifests import job, role
from torchrelay import JobExists, JobNotFound
from torchrelay.client.kubernetes.job_resources import JOB_RESOURCES
from torchrelay.kube import Resource

KUBEDL = "training.kubedl.io"


def kubedl(name="train", **fields):
    return job(name, **fields) | {"apiVersion": f"{KUBEDL}/v1alpha1"}


@pytest.fixture(params=["local", pytest.param("idle_cluster", marks=pytest.mark.cluster)])
def storing(request):
    """A backend that need not run the jobs."""
    backend = request.getfixturevalue(request.param)
    yield backend
    with backend.client as client:
        for each in client.list():
            client.delete(each.name)


def test_both_dialects_share_the_commands_and_the_names(storing):
    held = {"torchrelay/suspend": "true"}
    theirs = kubedl(master=storing.role("gate end"), worker=storing.role("gate end"), annotations=held)
    assert storing.apply(theirs).stdout == f"pytorchjob.{KUBEDL}/train created\n"
    storing.apply(job("other", master=role(), runPolicy={"suspend": True}))
    client = storing.client

    assert {each.name for each in client.list()} == {"train", "other"}
    assert {each["metadata"]["name"] for each in client.watch(timeout=0.1)} == {"train", "other"}
    assert storing.cli("scale", "train", "--workers=3").stdout == f"pytorchjob.{KUBEDL}/train scaled\n"
    assert client.get("train").pod_names == ("train-master-0", "train-worker-0", "train-worker-1")
    client.resume("train")
    assert "torchrelay/suspend" not in client.manifest("train")["metadata"].get("annotations", {})
    assert client.suspend("train")["metadata"]["annotations"].items() >= held.items()

    with pytest.raises(JobExists):
        client.create(job(master=role()))
    assert "names a job of kubeflow.org/v1" in refusal(
        "apply", "--loglevel=error", "-f", "-", input=json.dumps(kubedl("other", master=role()))
    )

    sdk = PyTorchJobClient()
    assert [each["metadata"]["name"] for each in sdk.get(namespace=storing.namespace)["items"]] == ["other"]
    with pytest.raises(RuntimeError, match="404"):
        sdk.delete("train", namespace=storing.namespace)
    assert storing.cli("delete", "train").stdout == f"pytorchjob.{KUBEDL}/train deleted\n"


def test_permissions_on_one_kind_are_enough(idle_cluster):
    cluster = idle_cluster
    cluster.apply([kubedl(master=role()), job("other", master=role())])
    for group, mine, hidden in ((KUBEDL, "train", "other"), ("kubeflow.org", "other", "train")):
        cluster.kubectl("create", "role", mine, "--verb=*", f"--resource=pods,pytorchjobs.{group}")
        cluster.kubectl("create", "rolebinding", mine, f"--role={mine}", f"--user={mine}")
        config = cluster.write_kubeconfig(cluster.folder / mine, {"token": cluster.lab.token, "as": mine})
        listed = until(lambda: cluster.cli("--config", config, "list", code=None).stdout)  # noqa: B023
        assert [line.split()[0] for line in listed.splitlines()[1:]] == [mine]
        assert "not found in namespace" in refusal("--config", config, "wait", hidden)
        cluster.cli("--config", config, "wait", mine, "--timeout=0s", code=124)
    cluster.cli("--config", cluster.folder / "train", "delete", "train")


@pytest.mark.parametrize(("make", "lacking"), [(job, kubedl), (kubedl, job)])
def test_one_kinds_crd_is_enough(idle_cluster, monkeypatch, make, lacking):
    monkeypatch.setitem(JOB_RESOURCES, lacking()["apiVersion"], Resource("not.installed/v1", "pytorchjobs"))
    client = idle_cluster.client
    client.create(make(master=role()))
    assert [each.name for each in client.list()] == ["train"]
    assert len([*client.watch(timeout=0), *client.watch("train", timeout=0)]) == 2
    client.suspend("train")
    client.delete("train")
    for call in (client.get, client.wait, client.delete):
        with pytest.raises(JobNotFound):
            call("train")


def test_an_ai_master_is_shown_and_reached_and_a_tensorboard_is_no_instance(cluster):
    manifest = kubedl(
        master=cluster.role("gate end"),
        annotations={"aimaster": "ready", "kubedl.io/tensorboard-config": '{"logDir": "/logs"}'},
    )
    manifest["spec"]["pytorchReplicaSpecs"]["AIMaster"] = cluster.role("echo leading; gate end", name="boss")
    cluster.apply(manifest)
    cluster.until_pods({"master-0": "Running", "aimaster-0": "Running"})

    assert until(lambda: cluster.job().tensorboard) == "http://localhost:6006"
    assert cluster.cli("logs", "train", "-i", "aimaster-0").stdout == "leading\n"
    entered = cluster.cli("attach", "train", "-i", "aimaster-0", "hostname", input="")
    assert entered.stdout == "train-aimaster-0\n"
    cluster.cli("delete", "train")
