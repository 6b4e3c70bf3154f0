"""Arena's own documents, and our page on moving from it, on three real nodes."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.lab import BASE_IMAGE
from tests.support import DIGITS, until, upstream_file
from tests.support.backends import api_path
from tests.support.digits import assert_trained
from tests.support.sync_servers import commit, git_daemon
from torchrelay import Client, LogOptions, PyTorchJobBuilder


@pytest.fixture
def repository_url(cluster, tmp_path):
    commit(tmp_path / "git/mnist-pytorch.git", {"mnist.py": DIGITS.read_text()})
    with git_daemon(cluster.host, tmp_path / "git") as address:
        yield f"git://{address}/mnist-pytorch.git"


def until_kubelets_know_their_labels(cluster):
    """The scheduler may learn of a label first, and the kubelet then rejects the pod for good."""
    request, pods = cluster.lab.request, api_path("pods", cluster.namespace)

    def admits(node):
        labels = request("GET", f"{api_path('nodes')}/{node}")["metadata"]["labels"]
        container = {"name": "probe", "image": BASE_IMAGE, "command": ["true"]}
        spec = {"nodeName": node, "nodeSelector": labels, "restartPolicy": "Never", "containers": [container]}
        name = request("POST", pods, {"metadata": {"generateName": "probe-"}, "spec": spec})["metadata"][
            "name"
        ]

        def phase():
            return request("GET", f"{pods}/{name}")["status"]["phase"]

        until(lambda: phase() in ("Succeeded", "Failed"), f"{node} to judge a pod")
        return phase() == "Succeeded"

    for node in cluster.lab.node_names:
        until(partial(admits, node), f"{node} to know its labels")


@pytest.mark.soak
@pytest.mark.exclusive
def test_the_node_selector_document_command_for_command(gpu_nodes, repository_url):
    cluster, text = gpu_nodes, upstream_file("sources/arena-node-selectors.txt").read_text()
    for number, node in zip((208, 209, 210), cluster.lab.node_names, strict=True):
        text = text.replace(f"cn-huhehaote.172.16.0.{number}", node)
    text = re.sub(r"(?<=--sync-source=)\S+", repository_url, text)
    cluster.lab.image(re.search(r"--image=(\S+)", text)[1])
    commands = re.findall(r"^➜ ((?:.*\\\n)*.*)", text, re.MULTILINE)
    assert len(commands) == 6

    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{cluster.lab.env['PATH']}"}
    run = partial(subprocess.run, shell=True, env=env, check=True, capture_output=True, text=True)
    for command in commands[:-2]:
        run(command)
    until_kubelets_know_their_labels(cluster)
    submitted, shown = map(run, commands[-2:])
    assert submitted.stdout == "pytorchjob.kubeflow.org/pytorch-selector created\n"
    assert submitted.stderr.splitlines() == [
        "INFO[0000] The Job pytorch-selector has been submitted successfully",
        f"INFO[0000] You can run `arena get pytorch-selector --type pytorchjob -n {cluster.namespace}` "
        "to check the job status",
    ]
    assert "Status:      PENDING" in shown.stdout

    until(lambda: list(cluster.pods("pytorch-selector").values()) == ["Running"] * 2)
    assert {each.node for each in cluster.job("pytorch-selector").instances} <= {"node1", "node2"}
    output = b"".join(line for _, line in cluster.client.follow_all("pytorch-selector"))
    cluster.arena("wait", "pytorch-selector")
    assert_trained(output.decode(), 2)


@pytest.mark.soak
@pytest.mark.exclusive
def test_the_builder_documents_example_with_a_selector(gpu_nodes, repository_url):
    gpu_nodes.lab.kubectl("label", "node", "node3", "ssd_node=true")
    until_kubelets_know_their_labels(gpu_nodes)
    gpu_nodes.lab.image("example.invalid/pytorch-with-tensorboard:1")
    client = Client(kubeconfig=None, namespace=gpu_nodes.namespace)
    job = (
        PyTorchJobBuilder()
        .name("pytorch-test")
        .gpu_count(1)
        .sync_mode("git")
        .sync_source(repository_url)
        .image("example.invalid/pytorch-with-tensorboard:1")
        .command(["python /root/code/mnist-pytorch/mnist.py --backend gloo"])
        .node_selectors({"ssd_node": "true"})
        .build()
    )
    client.submit(job)

    output = b"".join(client.logs("pytorch-test", options=LogOptions(follow=True)))
    done = client.wait("pytorch-test")
    assert (done.status, done.chief.node, done.requested_gpus) == ("SUCCEEDED", "node3", 1)
    assert_trained(output.decode(), 1)
    assert [each.name for each in client.list()] == ["pytorch-test"]
    client.delete("pytorch-test")
    assert client.list() == []


def test_the_manuals_submit_and_builder(cluster, blocks, tmp_path, capsys):
    script = "import os; print('rank {RANK} of {WORLD_SIZE}'.format_map(os.environ))"
    commit(tmp_path / "git/mnist.git", {"train.py": script})
    with git_daemon(cluster.host, tmp_path / "git") as address:
        blocks.fill({"https://example.com/team": f"git://{address}"}, IMAGE=BASE_IMAGE)
        blocks.step("arena submit")
        assert blocks.step("arena logs").endswith("rank 0 of 2\n")
        cluster.until_state("Succeeded", "mnist")
        assert "Status:      SUCCEEDED" in blocks.step("arena get")
        blocks.step("arena delete")

        blocks.python()
    assert capsys.readouterr().out.endswith("SUCCEEDED\n")
    assert list(cluster.objects("pytorchjobs")) == ["pytorch-test"]


def test_get_explains_a_selector_that_matches_no_node(cluster):
    cluster.submit("--selector=gpu_node=ture", "true")
    until(lambda: (chief := cluster.job().chief) and chief.problems)
    assert (
        "Problems:\n  no node has the labels gpu_node=ture; label one" in cluster.arena("get", "train").stdout
    )


@pytest.mark.exclusive
def test_top_shows_who_holds_the_gpus(gpu_nodes):
    cluster = gpu_nodes
    cluster.submit("--gpus=1", "--selector=kubernetes.io/hostname=node1", "sleep 600", name="small")
    cluster.submit(
        "--gpus=2", "--workers=2", "--selector=kubernetes.io/hostname=node2", "sleep 600", name="large"
    )
    cluster.submit("--gpus=5", "sleep 600", name="unplaced")
    until(lambda: [cluster.job(name).status for name in ("small", "large")] == ["RUNNING"] * 2)

    lines = cluster.arena("top", "job").stdout.splitlines()
    assert lines[0].split() == [
        "NAME",
        "STATUS",
        "TRAINER",
        "AGE",
        "GPU(Requested)",
        "GPU(Allocated)",
        "NODE",
    ]
    assert [(row[0], *row[4:]) for row in map(str.split, lines[1:4])] == [
        ("unplaced", "5", "0", "N/A"),
        ("large", "4", "4", "10.88.2.1"),
        ("small", "1", "1", "10.88.1.1"),
    ]
    assert lines[4:] == ["", "Total Allocated/Requested GPUs of Training Jobs: 5/5"]
    one = cluster.arena("top", "job", "large", "-i", "large-worker-0").stdout
    assert re.search(
        r"-\n  large-worker-0 +Running +2 +10.88.2.1 +N/A +N/A +N/A\n\nGPUs:\n.*of Job: 4/4\n$", one
    )
    assert re.search(
        r"\nGPUs:\n.*\n.*\n  small-master-0 +10.88.1.1 +1 +N/A", cluster.arena("get", "small", "-g").stdout
    )

    assert cluster.arena("top", "node").stdout.splitlines() == [
        "NAME   IPADDRESS  ROLE    STATUS  GPU(Total)  GPU(Allocated)",
        "node1  10.88.1.1  <none>  Ready   4           1",
        "node2  10.88.2.1  <none>  Ready   4           4",
        "node3  10.88.3.1  <none>  Ready   4           0",
        "-" * 99,
        "Allocated/Total GPUs of nodes which own resource nvidia.com/gpu In Cluster:",
        "5/12 (41.7%)",
    ]
    assert "large-worker-0  Running  2" in cluster.arena("top", "node", "node2", "-d").stdout
    data = json.loads(cluster.arena("top", "node", "node1", "-m=e", "-o", "json").stdout)
    [node] = data.pop("gpuExclusiveNodes")
    assert data == {"normalNodes": [], "gpuShareNodes": [], "gpuTopologyNodes": []}
    assert node["instances"] == [
        {"name": "small-master-0", "namespace": cluster.namespace, "status": "Running", "requestGPUs": 1}
    ]
