"""A script that raises CUDA's ECC error wherever the test says that the GPU is broken."""

import pytest

from tests.support import manifests, until
from tests.support.supervised import Training, python_role, supervised

SCRIPT = """
import os, time
from pathlib import Path
from torchrelay.protocol.shared_progress import SharedProgress
board, step = SharedProgress.of_this_rank(), 0
while not Path("finish").exists():
    board.set_step(step := step + 1)
    if Path("broken-" + os.environ["NODE"]).exists():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    time.sleep(0.1)
"""
NODE = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}


@pytest.mark.slow
def test_a_job_finishes_on_the_other_nodes_and_why_names_the_broken_one(cluster):
    with cluster.lab.spare_node() as node:
        training = Training(cluster, retry=0, victims={"pod": manifests.on_spare(node, only=False)})
        training.inflict("ecc")
        assert training.assert_recovers("DeviceFault", retries_used=0, replaced=True).node == node
        assert node not in {each.node for each in cluster.job().instances if not each.pod.metadata.deleting}
        assert f"avoided after a device fault: {node}" in cluster.cli("why", "train").stdout


@pytest.mark.slow
@pytest.mark.own_operator
def test_the_next_job_keeps_off_that_node_until_an_administrator_clears_it(cluster):
    cluster.operator.kill()
    cluster.operator.arguments.append("--device-fault-ttl=2h")
    cluster.operator.start()
    script = cluster.folder / "train.py"
    script.write_text(SCRIPT)

    def start(name):
        role = python_role(cluster, script, env=[NODE], pod=manifests.on_spare(node, only=False))
        cluster.apply(manifests.job(name, worker=role, annotations=supervised()))
        return cluster.until_state("Running", name).instances[0].node

    with cluster.lab.spare_node() as node:
        assert start("first") == node
        (cluster.folder / f"broken-{node}").touch()
        until(lambda: "ago, avoided for 1h more" in cluster.cli("top", "node", node).stdout)
        cluster.cli("delete", "first")
        cluster.operator.kill()
        cluster.operator.start()
        assert start("second") != node
        assert "matchFields" not in str(cluster.objects("pods")["second-worker-0"]["spec"]["affinity"])

        (cluster.folder / f"broken-{node}").unlink()
        cluster.kubectl("annotate", "node", node, "torchrelay/avoid-until-")
        assert "DEVICE FAULT" not in cluster.cli("top", "node", node).stdout
        assert start("third") == node


def test_an_elastic_job_shrinks_meanwhile(cluster):
    script, size = cluster.folder / "train.py", len(cluster.lab.node_names)
    script.write_text(SCRIPT)
    ours = {"matchLabels": {"training.kubeflow.org/job-name": "train"}}
    apart = [{"labelSelector": ours, "topologyKey": "kubernetes.io/hostname"}]
    pod = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}
    cluster.apply(
        manifests.job(
            worker=python_role(cluster, script, replicas=size, pod=pod, env=[NODE]),
            annotations=supervised(),
            elasticPolicy={"minReplicas": 1, "maxReplicas": size},
            backoffLimit=0,
        )
    )

    def world_size():
        state = cluster.job().supervision
        return state and state.attempt and state.attempt.world_size

    until(lambda: world_size() == size)
    node = cluster.job().instances[0].node
    (cluster.folder / f"broken-{node}").touch()
    until(lambda: world_size() == size - 1)
    smaller = f"with {size - 1} of {size} pods"
    shown = until(lambda: smaller in (text := cluster.cli("why", "train").stdout) and text)
    assert f"on {node} had a device fault" in shown
    cluster.open_gate("finish")
    assert cluster.client.wait("train", timeout=60).succeeded


def test_a_local_job_uses_its_retries_in_place(local):
    script = local.folder / "train.py"
    script.write_text(SCRIPT)
    (local.folder / "broken-here").touch()
    role = python_role(local, script, env=[{"name": "NODE", "value": "here"}])
    local.apply(manifests.job(worker=role, annotations=supervised(), backoffLimit=2))
    local.cli("wait", "train", code=1)
    assert local.job().supervision.attempt.number == 3
    shown = local.cli("why", "train").stdout
    assert "have the GPUs of this machine checked" in shown
    assert "a --retry above 2" in shown
