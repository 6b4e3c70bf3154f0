"""The faults that the test cluster offers are real ones."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest

from tests.lab import SPARE, Cluster, LabError
from tests.lab.network import SWITCH, address, ip
from tests.lab.node import number_of
from tests.support import until
from tests.support.manifests import job, on_spare
from torchrelay.model.meta import controller_reference


@pytest.mark.slow
def test_a_spare_node_is_cut_off_killed_and_removed(cluster):
    lab = cluster.lab
    gateway = gateways_mac()
    with lab.spare_node() as node:
        assert gateways_mac() == gateway == "02:00:0a:58:00:01"
        taints = lab.request("GET", f"/api/v1/nodes/{node}")["spec"]["taints"]
        assert {"key": SPARE, "value": node, "effect": "NoSchedule"} in taints
        assert node not in lab.node_names
        master = cluster.role("gate never", policy="Never", pod=on_spare(node))
        worker = cluster.role("gate never", policy="Never", pod=on_spare(node, only=False))
        cluster.apply(job(master=master, worker=worker))
        cluster.until_pods({"master-0": "Running", "worker-0": "Running"})
        assert {each.node for each in cluster.job().instances} == {node}
        uid = cluster.job().chief.pod.metadata.uid

        another_workers = Cluster(lab.folder)
        another_workers.partition(node)
        assert not kubelet_answers(node)
        assert lab.pids_of(uid)
        another_workers.heal(node)
        until(lambda: kubelet_answers(node))
        another_workers.partition(node)
        another_workers.kill(node)
        assert lab.pids_of(uid) == []
    assert lab.request("GET", f"/api/v1/nodes/{node}", check=False) is None
    assert cluster.objects("pods", f"--field-selector=spec.nodeName={node}") == {}


def gateways_mac():
    [link] = json.loads(ip("-json", "link", "show", SWITCH))
    return link["address"]


def kubelet_answers(node):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address(number_of(node)), 10250)) == 0


def test_a_containers_first_process_is_killed_from_the_host(cluster):
    cluster.apply(job(master=cluster.role("sleep 600 & wait", policy="Never")))
    uid = cluster.until_state("Running").chief.pod.metadata.uid

    def programs():
        return [Path(f"/proc/{pid}/comm").read_text().strip() for pid in cluster.lab.pids_of(uid)]

    until(lambda: programs() == ["sh", "sleep"])
    assert cluster.lab.pids_of(uid, "other") == []
    os.kill(cluster.lab.pids_of(uid, "pytorch")[0], signal.SIGKILL)
    assert "137" in cluster.until_state("Failed").message


@pytest.mark.exclusive
def test_the_api_server_goes_and_comes_back_with_its_objects(idle_cluster):
    idle_cluster.kubectl("create", "configmap", "kept")
    with idle_cluster.lab.api_server_away(), pytest.raises(LabError, match="refused"):
        idle_cluster.objects("configmaps")
    assert "kept" in idle_cluster.objects("configmaps")


def test_the_admission_plug_ins_of_hardened_clusters_are_on(idle_cluster):
    cluster = idle_cluster
    node = ("--as=system:node:node1", "--as-group=system:nodes")
    with pytest.raises(LabError, match="is not allowed to modify labels"):
        cluster.kubectl(
            *node, "label", "node/node1", "node-restriction.kubernetes.io/a=b", "--dry-run=server"
        )

    cluster.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", "--user=ada")
    owner = controller_reference("v1", "Pod", "owner", "uid")
    child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "ownerReferences": [owner]}}
    until(
        lambda: cluster.kubectl("auth", "can-i", "create", "configmaps", "--as=ada", check=False) == "yes\n"
    )
    with pytest.raises(LabError, match="cannot set blockOwnerDeletion"):
        cluster.kubectl("create", "--as=ada", "-f", "-", input=json.dumps(child))
