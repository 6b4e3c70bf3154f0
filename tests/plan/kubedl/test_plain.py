"""KubeDL's rules for a job that is not elastic, and the objects of any."""

import json

import pytest

from tests.plan.kubedl.world import KubeDLWorld, elastic
from tests.plan.scenes import at
from tests.support.kubedl import MONITORED, READY, RESTART_PODS, kubedl_job
from tests.support.manifests import env_of, role
from torchrelay import plan
from torchrelay.dialects.registry import to_job
from torchrelay.plan.render import render_pod, render_service, render_tensorboard

HOST = {"kubedl.io/network-mode": "host"}


def running(policy=None, **fields):
    world = KubeDLWorld(
        kubedl_job(**{"master": role(), "worker": role(replicas=2, policy=policy)} | fields)
    ).settle()
    assert (world.status.state, world.status.current.reason) == ("Running", "JobRunning")
    return world


def pods_of(manifest):
    job = to_job(manifest)
    return [render_pod(job, replica) for replica in job.replicas()]


def test_each_role_waits_for_the_one_before_it_and_the_master_for_the_ready_mark():
    world = KubeDLWorld(kubedl_job(ai_master=role(), master=role(), worker=role())).settle(5)
    assert (list(world.uids()), world.status.state) == (["aimaster-0"], "Created")
    assert "RANK" not in env_of(world.named("aimaster-0").manifest["spec"]["containers"][0])
    world.room = 1
    assert list(world.annotate(READY).settle(5).uids()) == ["aimaster-0", "master-0"]
    world.room = 3
    assert list(world.settle().uids()) == ["aimaster-0", "master-0", "worker-0"]
    assert {name: each.active for name, each in world.status.replica_statuses.items()} == {
        "AIMaster": 1,
        "Master": 1,
        "Worker": 1,
    }


def test_success_needs_the_master_and_every_worker():
    world = running(modelVersion={"storage": {"localStorage": {"path": "/m"}}})
    for name in ("master-0", "worker-0", "worker-1"):
        assert world.status.state == "Running"
        world.end_pod(world.named(name), 0)
        world.settle()
    assert world.status.current.reason == "JobSucceeded"
    assert world.status.model_output_node == world.named("master-0").node


@pytest.mark.parametrize(("code", "state"), [(0, "Succeeded"), (137, "Failed")])
def test_an_ai_masters_end_is_the_jobs(code, state):
    world = running(ai_master=role(policy="ExitCode"), annotations=READY)
    world.end_pod(world.named("aimaster-0"), code)
    assert world.settle().status.state == state
    for pod in world.pods.values():
        world.end_pod(pod, 0)
    assert not any(each.active for each in world.settle().status.replica_statuses.values())


@pytest.mark.parametrize(
    ("policy", "code", "reason", "fails_over"),
    [
        *[("ExitCode", code, "Error", True) for code in (130, 137, 138, 143)],
        ("ExitCode", 1, "OOMKilled", True),
        ("ExitCode", 1, "Error", False),
        pytest.param("ExitCode", 139, "Error", False, id="Kubeflow would retry a segmentation fault"),
        ("OnFailure", 137, "Error", False),
        ("Never", 137, "Error", False),
    ],
)
def test_only_exit_code_fails_over_and_only_for_some_ends(policy, code, reason, fails_over):
    world = running(policy)
    failed = world.named("worker-1")
    world.end_pod(failed, code, reason)
    world.settle()
    assert (world.status.state, world.named("worker-1") is failed) == (
        ("Running", False) if fails_over else ("Failed", True)
    )
    expected = {"JobRestarting", "FailOverSucceeded"} if fails_over else {"JobFailed"}
    assert expected | {"PodFailed", "ExitedWithCode"} <= world.reasons()
    assert ("kubedl.io/last-failover-timestamp" in world.annotations) is fails_over


def test_with_error_monitoring_a_failed_pod_waits_for_the_ai_masters_decision():
    world = running("ExitCode", ai_master=role(), annotations=READY | MONITORED)
    failed = world.named("worker-1")
    world.end_pod(failed, 137)
    assert (world.settle(5).status.state, world.named("worker-1")) == ("Restarting", failed)
    assert world.annotate({RESTART_PODS: '{"Worker": [1]}'}).settle().status.state == "Running"
    assert world.named("worker-1") is not failed


def test_cleaning_running_pods_leaves_the_others():
    world = running("Never", cleanPodPolicy="Running")
    world.end_pod(world.named("worker-1"), 1)
    assert (list(world.settle().uids()), world.service) == (["worker-1"], None)


def test_pods_have_kubedls_labels_and_environment():
    spot = {
        "spotReplicaSpec": {"spotReplicaNumber": 1, "priorityClassName": "cheap", "labels": {"spot": "yes"}}
    }
    master, first, last = pods_of(kubedl_job(master=role(), worker=role(replicas=2) | spot))
    shared = {"group-name": "training.kubedl.io", "job-name": "train"}
    assert master["metadata"]["labels"] == shared | {
        "replica-type": "master",
        "replica-index": "0",
        "job-role": "master",
    }
    assert last["metadata"]["labels"] == shared | {
        "replica-type": "worker",
        "replica-index": "1",
        "spot": "yes",
    }
    assert [pod["spec"].get("priorityClassName") for pod in (master, first, last)] == [None, None, "cheap"]
    assert [pod["spec"]["restartPolicy"] for pod in (master, last)] == ["Never", "OnFailure"]
    for pod, address, rank in ((master, "localhost", "0"), (last, "train-master-0", "2")):
        [container] = pod["spec"]["containers"]
        assert env_of(container) == {
            "MASTER_PORT": "23456",
            "MASTER_ADDR": address,
            "RANK": rank,
            "PYTHONUNBUFFERED": "0",
            "WORLD_SIZE": "3",
            "TORCHRELAY_JOB": f"{pod['metadata']['namespace']}/train",
            "TORCHRELAY_JOB_UID": pod["metadata"]["ownerReferences"][0]["uid"],
        }
        assert container["terminationMessagePolicy"] == "FallbackToLogsOnError"
        assert ("ports" in container, "initContainers" in pod["spec"]) == (pod is master, False)


def test_with_no_master_the_first_worker_takes_its_place():
    world = KubeDLWorld(kubedl_job(worker=role(replicas=2))).settle()
    env = env_of(world.named("worker-1").manifest["spec"]["containers"][0])
    assert (env["MASTER_ADDR"], env["RANK"], world.service["metadata"]["name"]) == (
        "train-worker-0",
        "1",
        "train-worker-0",
    )


@pytest.mark.parametrize(
    ("kind", "init_containers", "policy"),
    [
        ({"agents": False}, ["warmup", "master-waiter"], "OnFailure"),
        ({}, ["warmup", "master-waiter"], "Never"),
        ({"ai_master": False}, ["warmup"], "Never"),
    ],
)
def test_elastic_workers_pull_their_image_and_read_the_size_from_their_pod(kind, init_containers, policy):
    manifest = elastic(**kind)
    main = manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]
    main["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    spec = pods_of(manifest)[-1]["spec"]
    assert ([each["name"] for each in spec["initContainers"]], spec["restartPolicy"]) == (
        init_containers,
        policy,
    )
    warmup = spec["initContainers"][0]
    assert (warmup["image"], warmup["resources"]) == (main["image"], main["resources"])
    assert env_of(warmup) == {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": "all"}
    [size] = (each for each in spec["containers"][0]["env"] if each["name"] == "WORLD_SIZE")
    assert size["valueFrom"]["fieldRef"]["fieldPath"] == "metadata.annotations['kubedl.io/world-size']"


def test_on_the_hosts_network_the_service_follows_the_masters_port_and_no_one_pings_it():
    manifest = elastic(agents=False, annotations=HOST)
    pods, job = pods_of(manifest), to_job(manifest)
    ports = [pod["spec"]["containers"][0]["ports"][0] for pod in pods]
    assert all(20000 <= port["hostPort"] == port["containerPort"] < 30000 for port in ports)
    assert len({port["hostPort"] for port in ports}) == 3
    assert [env_of(pod["spec"]["containers"][0])["MASTER_PORT"] for pod in pods] == [
        str(ports[0]["hostPort"]),
        "23456",
        "23456",
    ]
    assert (pods[0]["spec"]["hostNetwork"], pods[0]["spec"]["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    service = render_service(job, job.chief)["spec"]
    assert ("clusterIP" in service, service["ports"][0]["targetPort"]) == (False, "pytorchjob-port")
    assert "nc -z" in pods[1]["spec"]["initContainers"][1]["command"][-1]


def test_tensorboard_reads_what_the_master_does_without_its_gpus_and_goes_after_its_ttl():
    settings = {
        "logDir": "/logs",
        "ttlSecondsAfterJobFinished": 30,
        "ingressSpec": {"host": "h", "pathPrefix": "tb"},
    }
    master = role(
        resources={"limits": {"nvidia.com/gpu": 8}},
        volumeMounts=[{"name": "logs", "mountPath": "/logs"}],
        pod={"volumes": [{"name": "logs", "hostPath": {"path": "/l"}}]},
    )
    manifest = kubedl_job(master=master, annotations={"kubedl.io/tensorboard-config": json.dumps(settings)})
    manifest["metadata"]["namespace"] = "team"
    world = KubeDLWorld(manifest).settle()
    pod = render_tensorboard(world.job)
    [container] = pod["spec"]["containers"]
    assert (pod["kind"], pod["metadata"]["name"]) == ("Pod", "train-tensorboard-0")
    assert (container["volumeMounts"][0]["name"], "gpu" in str(container["resources"])) == ("logs", False)
    assert "127.0.0.1" in container["command"]
    assert not any(isinstance(each, plan.ApplyChild) for each in world.decide().actions)
    allowed = plan.plan(world.job, plan.Observed(), at(0), plan.PlannerConfig(tensorboard_ingresses=True))
    [ingress] = (each.manifest for each in allowed.actions if isinstance(each, plan.ApplyChild))
    assert (
        ingress["spec"]["rules"][0]["http"]["paths"][0]["path"]
        == container["command"][-1]
        == "/tb/team/train"
    )

    world.end_pod(world.named("master-0"), 0)
    assert "kubedl.io/tensorboard-config" in world.settle(29).annotations
    assert "kubedl.io/tensorboard-config" not in world.settle(2).annotations
