"""The pods and services that a job gets."""

import copy

import pytest

from tests.support.manifests import env_of, job, role
from torchrelay.dialects.registry import to_job
from torchrelay.plan import CLUSTER, PlannerConfig
from torchrelay.plan.render import render_pod, render_service

IDENTITY = {"TORCHRELAY_JOB": "ml/train", "TORCHRELAY_JOB_UID": "1234"}


def pods_of(manifest, config=CLUSTER):
    found = to_job(manifest | {"metadata": manifest["metadata"] | {"namespace": "ml", "uid": "1234"}})
    return [render_pod(found, replica, config) for replica in found.replicas()]


def env(manifest, rank=0, config=CLUSTER):
    return env_of(pods_of(manifest, config)[rank]["spec"]["containers"][0])


def test_a_workers_environment_in_order():
    master = role(ports=[{"name": "pytorchjob-port", "containerPort": 29500}])
    assert list(env(job(master=master, worker=role(replicas=2), nprocPerNode="4"), rank=2).items()) == [
        ("PYTHONUNBUFFERED", "1"),
        ("MASTER_PORT", "29500"),
        ("PET_MASTER_PORT", "29500"),
        ("MASTER_ADDR", "train-master-0"),
        ("PET_MASTER_ADDR", "train-master-0"),
        ("WORLD_SIZE", "12"),
        ("RANK", "2"),
        ("PET_NODE_RANK", "2"),
        ("PET_NPROC_PER_NODE", "4"),
        ("PET_NNODES", "3"),
        *IDENTITY.items(),
    ]


def test_workers_alone_get_no_address_and_no_rank():
    assert env(job(worker=role(replicas=2))) == {
        "PYTHONUNBUFFERED": "1",
        "PET_NPROC_PER_NODE": "auto",
        "PET_NNODES": "2",
        **IDENTITY,
    }


def test_every_elastic_setting():
    policy = {
        "minReplicas": 1,
        "maxReplicas": 3,
        "rdzvBackend": "etcd",
        "rdzvHost": "etcd.ml",
        "rdzvPort": 2379,
        "rdzvId": "run",
        "rdzvConf": [{"key": "a", "value": "1"}, {"key": "b", "value": "2"}],
        "standalone": True,
        "nProcPerNode": 2,
        "maxRestarts": 0,
    }
    assert env(job(worker=role(), elasticPolicy=policy)) == {
        "PYTHONUNBUFFERED": "1",
        "PET_NPROC_PER_NODE": "2",
        "PET_RDZV_ENDPOINT": "etcd.ml:2379",
        "PET_RDZV_BACKEND": "etcd",
        "PET_NNODES": "1:3",
        "PET_MAX_RESTARTS": "0",
        "PET_RDZV_ID": "run",
        "PET_RDZV_CONF": "a=1,b=2",
        "PET_STANDALONE": "1",
        "TORCHRELAY_ELASTIC": "1",
        **IDENTITY,
    }


def test_a_range_of_one_size_is_not_elastic():
    policy = {"minReplicas": 2, "maxReplicas": 2}
    assert "TORCHRELAY_ELASTIC" not in env(job(worker=role(replicas=2), elasticPolicy=policy))


def test_an_empty_rendezvous_configuration_sets_nothing():
    assert "PET_RDZV_CONF" not in env(job(worker=role(), elasticPolicy={"rdzvConf": []}))


@pytest.mark.parametrize(("spec", "expected"), [({}, "3"), ({"nprocPerNode": "gpu"}, "gpu")])
def test_the_users_process_count_beats_the_default_and_not_the_spec(spec, expected):
    master = role(env=[{"name": "PET_NPROC_PER_NODE", "value": "3"}])
    assert env(job(master=master, **spec))["PET_NPROC_PER_NODE"] == expected


def test_locally_peers_meet_on_loopback_with_no_wait_for_dns():
    config, manifest = (
        PlannerConfig(loopback_ports=(4001, 4002)),
        job(master=role(), worker=role(), elasticPolicy={}),
    )
    found = env(manifest, 1, config)
    assert (found["MASTER_ADDR"], found["MASTER_PORT"], found["PET_RDZV_ENDPOINT"]) == (
        "127.0.0.1",
        "4001",
        "127.0.0.1:4002",
    )
    assert "initContainers" not in pods_of(manifest, config)[1]["spec"]


def test_the_template_reaches_the_pod_and_stays_as_it_was():
    metadata = {"labels": {"team": "a"}, "annotations": {"note": "b"}, "finalizers": ["example.com/c"]}
    worker = role(
        policy="ExitCode", metadata=metadata, pod={"initContainers": [{"name": "fetch", "image": "x"}]}
    )
    worker["template"]["spec"]["containers"].append({"name": "sidecar", "image": "x"})
    found = to_job(job(master=role(), worker=worker, annotations={"jobs": "own"}))
    before = copy.deepcopy(found)
    rendered = render_pod(found, list(found.replicas())[1])

    assert found == before
    assert rendered["metadata"]["annotations"] == {"note": "b"}
    assert rendered["metadata"]["finalizers"] == ["example.com/c"]
    assert rendered["metadata"]["labels"] == {
        "team": "a",
        "training.kubeflow.org/operator-name": "pytorchjob-controller",
        "training.kubeflow.org/job-name": "train",
        "training.kubeflow.org/replica-type": "worker",
        "training.kubeflow.org/replica-index": "0",
        "group-name": "kubeflow.org",
        "controller-name": "pytorch-operator",
        "job-name": "train",
        "pytorch-job-name": "train",
        "pytorch-replica-type": "worker",
        "pytorch-replica-index": "0",
    }
    fetch, waiter = rendered["spec"]["initContainers"]
    assert "env" not in fetch
    assert "nslookup train-master-0" in waiter["command"][-1]
    assert [env_of(each)["RANK"] for each in rendered["spec"]["containers"]] == ["1", "1"]
    assert rendered["spec"]["restartPolicy"] == "Never"


def test_with_no_master_worker_0_is_the_chief():
    labels = [each["metadata"]["labels"] for each in pods_of(job(worker=role(replicas=2)))]
    assert [(each.get("job-role"), each.get("training.kubeflow.org/job-role")) for each in labels] == [
        ("master", "master"),
        (None, None),
    ]


def test_a_service_names_every_port_and_none_twice():
    found = to_job(job(master=role(ports=[{"containerPort": 6006}, {"containerPort": 23456}])))
    ports = render_service(found, found.chief)["spec"]["ports"]
    assert [(each["name"], each["port"]) for each in ports] == [
        ("tcp-6006", 6006),
        ("pytorchjob-port", 23456),
    ]
