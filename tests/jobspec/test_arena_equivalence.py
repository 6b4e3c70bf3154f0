"""The same arguments give the objects that Arena v0.15.2 made, less the differences that the manual lists."""

import json

import pytest

from tests.support import until, upstream_file
from torchrelay.jobspec.sync import GIT_IMAGE, RSYNC_IMAGE


def as_text(value):
    """Kubernetes reads the quantity 1 and "1" alike."""
    return {key: {name: str(amount) for name, amount in amounts.items()} for key, amounts in value.items()}


def expected_job(theirs, case):
    """Arena's job with each deliberate difference applied."""
    roles = theirs["spec"]["pytorchReplicaSpecs"]
    if case == "policy":
        roles["Master"]["restartPolicy"] = "OnFailure"
        for role in roles.values():
            role["template"]["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = theirs["metadata"][
                "name"
            ]
    if case == "tensorboard":
        theirs["metadata"]["annotations"] |= {
            "torchrelay/tensorboard-logdir": "/data/logs",
            "torchrelay/tensorboard-image": "example.invalid/tb:1",
        }
    for role in roles.values():
        [container] = role["template"]["spec"]["containers"]
        container["resources"] = as_text(container["resources"])
        for sync in role["template"]["spec"].get("initContainers", ()):
            sync["image"] = GIT_IMAGE if case == "selector" else RSYNC_IMAGE
            if command := sync.pop("command", None):
                sync["rsync"] = [command[1], "--", *command[2:]]
    return theirs


def comparable_job(ours):
    for role in ours["spec"]["pytorchReplicaSpecs"].values():
        for sync in role["template"]["spec"].get("initContainers", ()):
            shell, flag, _script, *arguments = sync.pop("command")
            assert (shell, flag) == ("sh", "-c")
            if arguments:
                sync["rsync"] = arguments[1:]
    return ours


def essentials(manifest):
    metadata = {key: manifest["metadata"].get(key, {}) for key in ("name", "labels", "annotations")}
    for role in manifest["spec"]["pytorchReplicaSpecs"].values():
        role["template"]["spec"]["volumes"].sort(
            key=lambda volume: volume["name"]
        )  # Their order means nothing.
    return {"metadata": metadata, "spec": manifest["spec"]}


@pytest.mark.parametrize("case", ["minimal", "data", "policy", "resources", "selector", "tensorboard"])
def test_the_same_arguments_give_equivalent_objects(cluster, case):
    recorded = json.loads(upstream_file(f"arena-output/{case}.json").read_text())
    theirs = {each["kind"]: each for each in recorded["objects"]}
    cluster.kubectl("create", "priorityclass", "high", "--value=1000", check=False)
    cluster.arena(*recorded["arguments"])

    ours = comparable_job(cluster.objects("pytorchjobs")[case])
    assert essentials(ours) == essentials(expected_job(theirs.pop("PyTorchJob"), case))
    until(lambda: len(cluster.objects("pods", "--selector=job-name")) == len(cluster.job(case).pod_names))
    assert list(cluster.objects("configmaps", "--selector=release")) == []
    if theirs:
        check_tensorboard(cluster, theirs["Deployment"], theirs["Service"])


def check_tensorboard(cluster, their_deployment, their_service):
    [deployment] = until(lambda: cluster.objects("deployments")).values()
    [service] = until(lambda: cluster.objects("services", "--selector=role=tensorboard")).values()
    watched = {
        "training.kubeflow.org/operator-name": "pytorchjob-controller",
        "training.kubeflow.org/job-name": "tensorboard",
    }
    for made in (deployment, service):
        assert made["metadata"]["name"] == their_deployment["metadata"]["name"]
        assert made["metadata"]["labels"] == their_deployment["metadata"]["labels"] | watched
        assert made["metadata"]["ownerReferences"][0]["uid"] == cluster.job("tensorboard").uid

    [beside] = deployment["spec"]["template"]["spec"].pop("affinity")["podAffinity"].popitem()[1]
    their_deployment["spec"]["template"]["spec"].pop("affinity")
    their_deployment["spec"]["template"]["spec"]["containers"][0]["command"][-1] = "127.0.0.1"
    assert deployment["spec"]["template"]["spec"]["containers"][0]["resources"].pop("requests")
    assert deployment["spec"] == their_deployment["spec"]
    selector = ",".join(f"{key}={value}" for key, value in beside["labelSelector"]["matchLabels"].items())
    assert list(cluster.objects("pods", f"--selector={selector}")) == ["tensorboard-master-0"]

    del their_service["spec"]["ports"][0]["nodePort"]
    their_service["spec"].pop("externalTrafficPolicy", None)
    their_service["spec"]["type"] = "ClusterIP"
    assert service["spec"].items() >= their_service["spec"].items()
