"""What a pod's agent is told of its trainer's devices."""

import json

import pytest

from tests.plan.supervised.world import World
from tests.support.manifests import job, role
from torchrelay.plan.local import gpus_of
from torchrelay.plan.render import render_pod


def with_sidecar(resources):
    worker = role(["python", "train.py"], 2, resources=resources)
    sidecar = {"name": "reward-model", "image": "server", "resources": {"limits": {"nvidia.com/gpu": 1}}}
    worker["template"]["spec"]["containers"].append(sidecar)
    return World(job(worker=worker, annotations={"torchrelay/supervise": "true"})).settle().job


@pytest.mark.parametrize(
    ("resources", "gpus", "is_counted"),
    [
        ({}, 0, False),
        ({"limits": {"cpu": "4", "hugepages-2Mi": "1Gi", "rdma/hca": 1, "example.com/gpu": 0}}, 0, False),
        ({"limits": {"nvidia.com/gpu": 4, "example.com/nic": 1}}, 4, False),
        ({"limits": {"nvidia.com/gpu": 4}, "claims": [{"name": "compute-domain"}]}, 4, False),
        ({"limits": {"amd.com/gpu": "8"}}, 8, False),
        ({"limits": {"habana.ai/gaudi": 8}}, 8, False),
        ({"limits": {"nvidia.com/a100": 8}}, 0, True),
        ({"limits": {"nvidia.com/gpu.shared": 2}}, 0, True),
        ({"limits": {"nvidia.com/mig-1g.10gb": 2}}, 0, True),
        ({"claims": [{"name": "gpus"}]}, 0, True),
    ],
)
def test_only_the_trainers_own_devices_count(resources, gpus, is_counted):
    owner = with_sidecar(resources)
    trainer = render_pod(owner, owner.chief)["spec"]["containers"][0]
    words = [*trainer["command"], *(each.get("value", "") for each in trainer["env"])]
    [settings] = (json.loads(word) for word in words if word.startswith('{"job_uid"'))
    assert (settings["gpus"], settings["counts_gpus"]) == (gpus, is_counted)


def test_a_local_pod_gets_no_gpu_for_a_sidecar():
    owner = with_sidecar({"limits": {"nvidia.com/gpu": 2}})
    assert [gpus_of(owner, each, "0123") for each in owner.replicas()] == ["01", "23"]
