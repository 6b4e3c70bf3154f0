import json

import pytest

from tests.support import until


@pytest.fixture
def gpu_nodes(cluster):
    """Three nodes that advertise four GPUs each. Their labels and GPUs are taken back afterwards."""
    assert cluster.exclusive, "mark the test exclusive"
    lab = cluster.lab

    def advertise(count):
        for node in lab.node_names:
            amounts = {"nvidia.com/gpu": count}
            patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
            lab.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", patch)

    advertise("4")
    until(lambda: [node.total_gpus - node.unhealthy_gpus for node in cluster.client.nodes()] == [4, 4, 4])
    yield cluster
    advertise("0")
    lab.kubectl("label", "nodes", "--all", "gpu_node-", "ssd_node-")
