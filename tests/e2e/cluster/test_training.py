"""The main job: the example on two real nodes."""

import subprocess

import pytest
import yaml

from tests.support import CHECKOUT, DIGITS
from tests.support.digits import assert_trained


@pytest.mark.soak
@pytest.mark.own_operator
def test_the_example_trains_on_two_nodes_and_kubectl_shows_its_states(cluster):
    manifest = yaml.safe_load((CHECKOUT / "examples/digits.yaml").read_text())
    pod = manifest["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]
    cluster.lab.image(pod["containers"][0]["image"], "python", str(DIGITS))
    pod["containers"][0]["workingDir"] = str(CHECKOUT)
    apart = {
        "labelSelector": {"matchLabels": {"job-name": "digits"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}

    cluster.operator.kill()
    cluster.apply(manifest)
    command = ["kubectl", "--namespace", cluster.namespace, "get", "pytorchjobs", "--watch"]
    env = cluster.lab.env | {"HOME": str(cluster.folder)}
    states = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as table:
        try:
            assert table.stdout.readline().split() == ["NAME", "STATE", "AGE"]
            table.stdout.readline()  # The watch is on before the job has a state.
            cluster.operator.start()
            while not {"Succeeded", "Failed"} & set(states):
                states.append(table.stdout.readline().split()[1])
        finally:
            table.kill()

    assert list(dict.fromkeys(states)) == ["Created", "Running", "Succeeded"]
    instances = cluster.job("digits").instances
    assert len({each.node for each in instances}) == 2
    assert_trained(
        "".join(cluster.cli("logs", "digits", "-f", "-i", each.name).stdout for each in instances), 2
    )
